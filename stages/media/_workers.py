"""Shares the jobs of one call among threads that live only as long as the call."""

import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

Job = TypeVar("Job")


def spread(
    work: Callable[[Job, Callable[[], bool]], None], jobs: Iterator[Job], threads: int
) -> None:
    """Call `work(job, has_failed)` for each job, on the caller's thread and `threads - 1` more.

    Jobs are drawn one at a time, so only those in hand take memory. The first error is raised
    once all the threads have ended; `work` should poll `has_failed`, and give up if so.
    """
    lock, errors = threading.Lock(), list[BaseException]()

    def serve() -> None:
        try:
            while not errors:
                with lock:
                    job = next(jobs, None)
                if job is None:
                    return
                work(job, lambda: bool(errors))
                del job
        except BaseException as error:
            errors.append(error)

    others: list[threading.Thread] = []
    try:
        for _ in range(threads - 1):
            thread = threading.Thread(target=serve, name="streamkit-reader", daemon=True)
            thread.start()
            others.append(thread)
        serve()
        for thread in others:
            thread.join()
    except BaseException as error:  # Ctrl-C came while it waited, or no thread could be started.
        errors.insert(0, error)
        for thread in others:
            thread.join()
    try:
        if errors:
            raise errors[0]
    finally:
        errors.clear()  # The traceback would otherwise tie the error into a cycle.
