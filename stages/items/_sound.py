"""What `DecodeAudio` emits."""

from dataclasses import dataclass
from typing import final

import numpy as np
from numpy.typing import NDArray

from stages.items._copying import Copyable


@final
@dataclass(frozen=True, eq=False, kw_only=True)
class Sound(Copyable):
    """A piece of one source's sound.

    Attributes:
        samples: float32 of shape (channels, samples). Sample n is at `time + n / rate`.
        time: Seconds on the clock of the source's frames. `wall_time` and `connection` are as
            those of a frame at that time.
    """

    samples: NDArray[np.float32]
    rate: int
    source: str
    time: float
    wall_time: float
    connection: int = 0

    @property
    def end(self) -> float:
        """The time of the sample after the last."""
        return self.time + int(self.samples.shape[1]) / self.rate

    @property
    def nbytes(self) -> int:
        return self.samples.nbytes
