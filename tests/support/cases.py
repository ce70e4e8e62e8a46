"""Chooses which cases of each test to run, so that the suite fits its time on two slow cores."""

import random
from collections import defaultdict


def _by_test(items):
    tests = defaultdict(list)
    for item in items:
        tests[item.nodeid.partition("[")[0]].append(item)
    return tests


def on_loops_in_turn(items):
    """Give an async test's cases to asyncio and trio in turn. One with few runs them on both."""
    for name, cases in _by_test(items).items():
        on_each_loop = defaultdict(list)
        for item in cases:
            params = item.callspec.params if hasattr(item, "callspec") else {}
            on_each_loop[str(params.get("anyio_backend"))].append(item)
        pairs = list(zip(on_each_loop["asyncio"], on_each_loop["trio"], strict=False))
        if len(pairs) < 3 or 2 * len(pairs) != len(cases):
            yield from cases
            continue
        # In their own order, every second case would tie a loop to one value of a parameter.
        random.Random(name).shuffle(pairs)
        yield from (pair[number % 2] for number, pair in enumerate(pairs))


def few_of_each_sweep(items):
    for cases in _by_test(items).values():
        yield from some_of_each(cases, 3) if cases[0].get_closest_marker("sweep") else cases


def some_of_each(items, count):
    """Keep at most `count` cases of each test, the same ones on every run."""
    for name, cases in _by_test(items).items():
        yield from random.Random(name).sample(cases, min(count, len(cases)))
