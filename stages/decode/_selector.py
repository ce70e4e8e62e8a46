"""Numbers a source's frames, times them, and says which are wanted."""

from stages.decode._sampling import Sampler, Sampling
from stages.decode._timeline import Timeline


class Selector:
    """Serves one run of a source, across reconnections. Each sets a new `timeline`.

    Attributes:
        index: That of the next frame, if it is known.
        time: That of the latest frame.
    """

    timeline: Timeline

    def __init__(self, sampling: Sampling) -> None:
        self.sampler = Sampler(sampling)
        self.index: int | None = 0
        self.time: float | None = None

    def offer(self, stamp: int | None, is_key: bool) -> tuple[int | None, float] | None:
        """Place the next frame. Return its index and time if it is wanted."""
        index = self.index
        if index is not None:
            self.index = index + 1
        time = self.time = self.timeline.place(stamp)
        return (index, time) if self.sampler.takes(time, is_key) else None
