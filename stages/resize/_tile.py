"""A large frame as overlapping windows."""

from collections.abc import Iterator
from typing import final

from stages._arguments import integer
from stages.items._frame import Frame
from streamkit import ArgumentError, InputError, Stage, StageContext
from streamkit.tensor import output_size


@final
class Tile(Stage[Frame, Frame]):
    """Emits each frame as tiles, row by row. They are views, and together cover every pixel.

    A tile's `info.geometry.to_source` maps what is found on it back to the frame. The last tile
    of a row or column is moved back to fit, so it may overlap more. A side of the frame that is
    shorter than a tile is taken whole. Chroma can only be cut at even places, so the sizes must
    be even, and on a side of odd length the last tile is one pixel larger.

    It is also a function from a frame to its tiles, for `ForEach`.
    """

    def __init__(self, width: int, height: int, *, overlap: int = 0) -> None:
        self._width = integer("Tile", "width", width)
        self._height = integer("Tile", "height", height)
        self._overlap = integer("Tile", "overlap", overlap, least=0, most=min(width, height) - 1)
        for name, value in {"width": width, "height": height, "overlap": overlap}.items():
            if value % 2:
                raise ArgumentError(f"Tile: {name} must be even, not {value}")

    def __call__(self, frame: Frame) -> Iterator[Frame]:
        if not isinstance(frame, Frame):
            raise InputError(f"Tile takes a Frame, not {type(frame).__name__}")
        for rows in self._spans(frame.height, self._height):
            for columns in self._spans(frame.width, self._width):
                yield frame.crop((columns.start, rows.start, columns.stop, rows.stop))

    async def work(self, context: StageContext[Frame, Frame]) -> None:
        async def cut(frame: Frame) -> None:
            for tile in self(frame):
                await context.emit(tile)

        await context.each(cut)

    def _spans(self, side: int, tile: int) -> list[slice]:
        even, step = side - side % 2, tile - self._overlap
        if even <= tile:
            return [slice(0, side)]
        count = output_size(even, tile, step, ceil=True)
        return [
            *(slice(n * step, n * step + tile) for n in range(count - 1)),
            slice(even - tile, side),
        ]
