import subprocess
import sys

from tests.support import ROOT

# Under --strict, an ignore that silences nothing is an error too.
PROGRAM = """
from collections.abc import AsyncIterator
from typing import Never, assert_type
from stages import *
from streamkit import *

def text(n: int) -> str: return ""
async def size(s: str) -> int: return 0
def show(b: TensorBatch) -> None: ...

@Transform
async def halves(items: AsyncIterator[int]) -> AsyncIterator[float]:
    async for item in items:
        yield item / 2

prepare = Resize(224, 224) | Format()
assert_type(prepare, Stage[Frame, TensorBatch])
video = Decode("a") | prepare
assert_type(video, Pipeline[TensorBatch])
assert_type(Zip(video, video) | Concat() | NpySink("a"), Pipeline[Never])
assert_type(prepare | CallbackSink(show), Sink[Frame])
assert_type(Decode("a") | Fork(prepare, prepare) | Concat(), Pipeline[TensorBatch])
assert_type(Merge(video, video) | Buffer(2) | Take(3), Pipeline[TensorBatch])
numbers = Source([1]) | Map(text) | Map(size)
assert_type(numbers | halves, Pipeline[float])
assert_type(numbers | Batcher(2), Pipeline[list[int]])
assert_type(numbers | Batcher(2) | Unbatch(), Pipeline[int])
assert_type(Inlet[int]() | Map(text), Pipeline[str])

async def main() -> None:
    assert_type(await numbers.collect(), list[int])
    async with video.open() as run:
        async for batch in run:
            assert_type(batch, TensorBatch)

Decode("a") | Concat()  # type: ignore[operator]
Resize(2, 2) | Resize(2, 2)  # type: ignore[operator]
Decode("a") | NpySink("a")  # type: ignore[operator]
Zip(Decode("a"), Decode("a")) | Concat()  # type: ignore[operator]
numbers | Map(size)  # type: ignore[arg-type]
"""


def test_a_type_checker_follows_the_types_and_rejects_wrong_joints():
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", "-c", PROGRAM]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
