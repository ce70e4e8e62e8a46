"""What keeping statistics costs a video pipeline.

That is far less than a run's noise. So the ledgers' methods are timed where they are called, less
the timer's own cost, and their sum is compared with the process's CPU time.
"""

import argparse
import asyncio
import statistics
import time

from harness import machine, verdict

from stages import Decode, Format, Resize
from streamkit.observe._ledger import Ledger

spent = 0.0


def timed(method):
    def call(*arguments):
        global spent
        before, started = time.thread_time(), time.thread_time()
        method(*arguments)
        spent += time.thread_time() - started - (started - before)

    return call


def share(video, batch_size):
    before, started = spent, time.process_time()
    asyncio.run((Decode(video) | Resize(224, 224, batch_size=batch_size) | Format()).run())
    return (spent - before) / (time.process_time() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", help="small frames show the most")
    video = parser.parse_args().video
    print(machine())
    for name in ("switch", "time_arrival", "time_outcomes", "count_as_blocked"):
        setattr(Ledger, name, timed(getattr(Ledger, name)))
    for batch_size in (8, 1):
        cost = statistics.median(share(video, batch_size) for _ in range(5))
        print(
            f"batches of {batch_size}: {cost:.2%} of the CPU time; under 2%: {verdict(cost < 0.02)}"
        )


if __name__ == "__main__":
    main()
