"""A model's outputs, for a batch and for one frame."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, final

from numpy.typing import NDArray

from stages.items._copying import Copyable
from stages.items._frame_batch import check_slice
from stages.items._info import FrameInfo, kept_bytes
from streamkit import InputError


@final
@dataclass(frozen=True, eq=False)
class Result(Copyable):
    """One frame's row of each of the model's outputs, by name, and that frame's info."""

    outputs: dict[str, NDArray[Any]]
    info: FrameInfo

    @property
    def nbytes(self) -> int:
        """The size of the rows, and of any source frame that the info keeps."""
        return sum(row.nbytes for row in self.outputs.values()) + kept_bytes((self.info,))


@final
class ResultBatch(Copyable):
    """The results for N frames. Iterating it gives each frame's `Result`.

    Attributes:
        outputs: The model's arrays by name, each with N in front.
        infos: Each frame's info.
    """

    def __init__(self, outputs: Mapping[str, NDArray[Any]], infos: Sequence[FrameInfo]) -> None:
        self.outputs = dict(outputs)
        self.infos = tuple(infos)
        for name, array in self.outputs.items():
            if array.shape[:1] != (len(infos),):
                raise InputError(
                    f"ResultBatch: {name!r} has shape {array.shape}, for {len(infos)} frames"
                )

    @property
    def nbytes(self) -> int:
        """The size of the arrays, and of any source frames that the infos keep."""
        return sum(array.nbytes for array in self.outputs.values()) + kept_bytes(self.infos)

    def map_arrays(self, fn: Callable[[NDArray[Any]], NDArray[Any]]) -> "ResultBatch":
        """Return a copy with `fn(array)` for each output. A run moves it to a device by this."""
        return ResultBatch({name: fn(array) for name, array in self.outputs.items()}, self.infos)

    def __len__(self) -> int:
        return len(self.infos)

    def __getitem__(self, rows: slice) -> "ResultBatch":
        check_slice(self, rows)
        return ResultBatch({name: a[rows] for name, a in self.outputs.items()}, self.infos[rows])

    def __iter__(self) -> Iterator[Result]:
        for n, info in enumerate(self.infos):
            yield Result({name: array[n, ...] for name, array in self.outputs.items()}, info)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in self.outputs.items())
        return f"<ResultBatch of {len(self)}: {shapes}>"
