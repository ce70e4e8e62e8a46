"""A pinned queue makes all its calls on one thread of its own."""

import threading

import pytest

from streamkit import Device
from tests.support.parts import Boom


@pytest.mark.parametrize("profile", ["host", "mlu"])
async def test_set_up_calls_and_clean_up_share_a_thread_that_then_ends(profile):
    device, seen = Device(profile), []

    def note(step):
        return lambda: seen.append((step, threading.current_thread()))

    async with device.queue(setup=note("set up")) as pinned, device.queue() as other:
        pinned.defer(note("clean up"))
        for _ in range(3):
            await pinned.run(note("call"))
            assert await other.run(threading.current_thread) is not seen[0][1]
    assert [step for step, _ in seen] == ["set up", "call", "call", "call", "clean up"]
    (thread,) = {thread for _, thread in seen}
    assert not thread.is_alive()


async def test_a_failed_set_up_fails_its_call_and_is_tried_again():
    failures = [Boom()]

    def set_up():
        if failures:
            raise failures.pop()

    async with Device().queue(setup=set_up) as queue:
        with pytest.raises(Boom):
            await queue.run(abs, -1)
        assert await queue.run(abs, -2) == 2
