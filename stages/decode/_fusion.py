"""What a decoder emits: frames, or runs that it has resized for the `Resize` that comes next."""

from collections import deque
from collections.abc import Iterable, Iterator

from stages.items._frame import Frame
from stages.items._frame_run import FrameRun
from stages.media.codec._damage import Damage
from stages.media.codec._planned import Decoded
from stages.transform._renderer import Renderer
from streamkit import InputError

Item = Frame | FrameRun


def items_of(steps: Iterable[Decoded], renderer: Renderer | None) -> Iterator[Item | Damage | None]:
    """Resize each run while it is still in the cache, if there is a renderer to do it."""
    runs, items = deque[FrameRun](), deque[Item]()  # Nothing else keeps a picture while this waits.
    for step in steps:
        if not isinstance(step, FrameRun):
            yield step
            continue
        runs += [step] if renderer is None else renderer.pieces(step)
        del step
        while runs:
            items += _rendered(runs.popleft(), renderer)
            while items:
                yield items.popleft()


def _rendered(run: FrameRun, renderer: Renderer | None) -> Iterable[Item]:
    try:
        return run.frames() if renderer is None else [renderer.resize(run)]
    except (InputError, MemoryError):
        return run.frames()  # The `Resize` then meets the error itself, under its own policy.


def frames_in(item: Item) -> int:
    return item.stack.count if isinstance(item, FrameRun) else 1
