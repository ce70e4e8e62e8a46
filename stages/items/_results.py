"""A model's outputs, for a batch and for one frame."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, final

from numpy.typing import NDArray

from stages.items._clip_batch import ClipInfo
from stages.items._copying import Copyable
from stages.items._frame_batch import check_slice
from stages.items._info import NO_VALUES, FrameInfo, Infos, kept_bytes
from streamkit import InputError


@final
@dataclass(frozen=True, eq=False)
class Result(Copyable):
    """One frame's or one clip's row of each of the model's outputs, by name, and its info.

    Attributes:
        input_size: The (width, height) of the pictures that the model was given, if that is known.
        metadata: What an ONNX file says of its model, such as the names of its classes.
    """

    outputs: dict[str, NDArray[Any]]
    info: FrameInfo
    input_size: tuple[int, int] | None = None
    metadata: Mapping[str, str] = field(default=NO_VALUES, repr=False)

    @property
    def span(self) -> tuple[float, float]:
        """The times of a clip's first and last frames. For one frame, both are its own."""
        info = self.info
        return info.span if isinstance(info, ClipInfo) else (info.time, info.time)

    @property
    def nbytes(self) -> int:
        """The size of the rows, and of any source frame that the info keeps."""
        return sum(row.nbytes for row in self.outputs.values()) + kept_bytes((self.info,))


@final
class ResultBatch(Copyable):
    """The results for N frames or clips. Iterating it gives the `Result` of each.

    Attributes:
        outputs: The model's arrays by name, each with N in front.
        infos: Each frame's info, or each clip's `ClipInfo`.
        input_size: The (width, height) of the pictures that the model was given, if that is known.
        metadata: What an ONNX file says of its model.
    """

    # A batch from an older pickle has neither of these.
    input_size: tuple[int, int] | None = None
    metadata: Mapping[str, str] = NO_VALUES

    def __init__(
        self,
        outputs: Mapping[str, NDArray[Any]],
        infos: Sequence[FrameInfo],
        *,
        input_size: tuple[int, int] | None = None,
        metadata: Mapping[str, str] = NO_VALUES,
    ) -> None:
        self.input_size, self.metadata = input_size, metadata
        self.outputs = dict(outputs)
        self.infos: Sequence[FrameInfo] = Infos.of(infos)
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
        outputs = {name: fn(array) for name, array in self.outputs.items()}
        return ResultBatch(outputs, self.infos, input_size=self.input_size, metadata=self.metadata)

    def __len__(self) -> int:
        return len(self.infos)

    def __getitem__(self, rows: slice) -> "ResultBatch":
        check_slice(self, rows)
        outputs = {name: array[rows] for name, array in self.outputs.items()}
        return ResultBatch(
            outputs, self.infos[rows], input_size=self.input_size, metadata=self.metadata
        )

    def __iter__(self) -> Iterator[Result]:
        for n, info in enumerate(self.infos):
            rows = {name: array[n, ...] for name, array in self.outputs.items()}
            yield Result(rows, info, self.input_size, self.metadata)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in self.outputs.items())
        return f"<ResultBatch of {len(self)}: {shapes}>"
