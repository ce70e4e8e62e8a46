import os
import threading

import anyio
import pytest

from streamkit import Device
from streamkit.testing import assert_no_leaks


@pytest.mark.parametrize("kind", ["task", "thread", "descriptor", "bytes of device memory"])
async def test_each_kind_of_leak_is_found(kind):
    device, done, held = Device(), threading.Event(), []

    async def leak():
        async with assert_no_leaks(device, timeout=0):
            if kind == "task":
                tasks.start_soon(anyio.sleep_forever)
            elif kind == "thread":
                threading.Thread(target=done.wait).start()
            else:
                held.append(open(os.devnull) if kind == "descriptor" else await device.allocate(8))  # noqa: SIM115

    async with anyio.create_task_group() as tasks:
        with pytest.raises(AssertionError, match=f"^left behind: (8 )?{kind}"):
            await leak()
        tasks.cancel_scope.cancel()
    done.set()
    if kind == "descriptor":
        held[0].close()
