"""The model's input array, which the decoding threads write into."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from stages._arguments import MAX_SIDE
from stages._limits import beyond_limit
from stages.items._frame_run import FrameRun
from stages.items._pixel_format import YUV420, YUV444
from stages.kernels._patches import PatchJob, write_patches
from stages.media._video_info import VideoInfo
from stages.prompting._recipe import Patches, Recipe
from stages.prompting._sizes import Size
from stages.transform._formatting import colour_table
from stages.transform._renderer import Renderer
from stages.transform._specs import RenderSpec, ResizeSpec

FEWER_FRAMES = "give a lower fps or num_frames"


class Pixels:
    """Takes each frame from its decoded planes to its final places. Any thread may `write`.

    Only a few resized frames, at their source's depth, stand between the two.

    Args:
        video: Its first frame decides the size. A later one of another size is stretched to that.
        indices: The frames, in any order and with any repeats.
        limit: The most bytes that the array may have.

    Attributes:
        array: (1, T, C, H, W), or for patches (patches, values).
        grid: The number of patches in time, down and across, or None if there are no patches.
        times: The time of each frame that has been written, by its index.

    Raises:
        ValueError: The processor cannot take such a video, or the array would be too large.
    """

    def __init__(
        self, recipe: Recipe, video: VideoInfo, indices: Sequence[int], limit: int
    ) -> None:
        self._recipe, self._pixel_format = recipe, video.pixel_format
        picture = Size(video.width, video.height)
        self._scaled = picture if recipe.sizing is None else recipe.sizing.of(picture, len(indices))
        self._first_size: Size | None = None
        if recipe.stretch is not None:
            # A first resize that keeps all the detail which the second can show is left out.
            sides = zip(self._scaled, picture, recipe.stretch, strict=True)
            if any(first < min(source, 2 * last) for first, source, last in sides):
                self._first_size = self._scaled
            self._scaled = recipe.stretch
        self._size = width, height = recipe.crop or self._scaled
        self._check_sizes()
        if (patches := recipe.patches) is None:
            self.grid, shape = None, (1, len(indices), 3, height, width)
            self.array = self._slots = _allocate(shape, len(indices), self._size, limit)
        else:
            side, frames, _ = patches
            indices = [*indices, *[indices[-1]] * (-len(indices) % frames)]
            self.grid = steps, down, across = len(indices) // frames, height // side, width // side
            cut = steps, down * across, 3, frames, side, side
            self._slots = _allocate(cut, len(indices), self._size, limit)
            self.array = self._slots.reshape(steps * down * across, -1)
        self.times: dict[int, float] = {}
        self._renderers: dict[tuple[int, int], list[Renderer]] = {}  # by the size of the source
        self._places: dict[int, list[int]] = defaultdict(list)
        for place, index in enumerate(indices):
            self._places[index].append(place)

    def write(self, indices: list[int], run: FrameRun) -> None:
        renderers, remaining = self._renderers_for(Size(*run.stack.size)), iter(indices)
        renderer = renderers[-1]
        for piece in _resized(run, renderers):
            for n, info in enumerate(piece.infos):
                self.times[index := next(remaining)], frame = info.time, piece[n : n + 1]
                for place in self._places[index]:
                    if (patches := self._recipe.patches) is None:
                        renderer.format([(frame, self._slots[:, place])])
                    else:
                        self._write_patches(renderer, frame, patches, place)

    def _write_patches(
        self, renderer: Renderer, frame: FrameRun, patches: Patches, place: int
    ) -> None:
        step, slot = divmod(place, patches.frames)
        picture = frame.picture(0)
        if picture.format in (YUV420, YUV444):
            y, uv, full_chroma = picture.for_kernels()
            colours = colour_table(self._recipe.format, picture.matrix, picture.color_range)
            write_patches(
                PatchJob(y, uv, colours, self._slots[step], slot, patches.merge, full_chroma)
            )
            return
        # The patch kernel reads only 8-bit YUV.
        (width, height), side, merge = self._size, patches.side, patches.merge
        tensor = np.empty((1, 3, height, width), np.float32)
        renderer.format([(frame, tensor)])
        cut = tensor.reshape(3, -1, merge, side, width // (merge * side), merge, side)
        self._slots[step, :, :, slot] = cut.transpose(1, 4, 2, 5, 0, 3, 6).reshape(
            -1, 3, side, side
        )

    def _renderers_for(self, size: Size) -> list[Renderer]:
        if size not in self._renderers:
            recipe, repeats = self._recipe, _repeats_chroma(self._pixel_format, size)
            spec = partial(ResizeSpec, interpolation=recipe.interpolation, full_chroma=True)
            steps: list[ResizeSpec | None]
            if self._first_size is not None:
                steps = [spec(*self._first_size, repeats_chroma=repeats)]
                steps.append(spec(*self._size, scaled=self._scaled))
            elif size == self._scaled == self._size and all(repeats):
                steps = [None]
            else:
                steps = [spec(*self._size, scaled=self._scaled, repeats_chroma=repeats)]
            self._renderers[size] = [Renderer(RenderSpec(step, recipe.format)) for step in steps]
        return self._renderers[size]

    def _check_sizes(self) -> None:
        scaled, patches = self._scaled, self._recipe.patches
        shown = f"its frames would be {scaled.width}x{scaled.height}"
        if min(scaled) < 1 or max(self._size) > MAX_SIDE:
            raise ValueError(f"{shown}, and a side must be from 1 to {MAX_SIDE}")
        if self._size.width > scaled.width or self._size.height > scaled.height:
            raise ValueError(f"{shown}, and padding them to the crop_size is not supported")
        if patches is not None and any(n % (patches.side * patches.merge) for n in scaled):
            raise ValueError(f"{shown}, which is no whole number of patch groups; set do_resize")


def _resized(run: FrameRun, renderers: list[Renderer]) -> Iterator[FrameRun]:
    if not renderers or renderers[0].transform.resize is None:
        yield run
        return
    for piece in renderers[0].pieces(run):
        yield from _resized(renderers[0].resize(piece), renderers[1:])


def _repeats_chroma(pixel_format: str, picture: Size) -> tuple[bool, bool]:
    """Whether FFmpeg's RGB repeats each chroma sample across, and down, or else interpolates.

    A processor resizes that RGB. At sharp coloured edges the two ways are several levels apart.
    """
    down = pixel_format in ("yuv420p", "yuvj420p", "yuva420p") and picture.height % 2 == 0
    is_subsampled = "420" in pixel_format or "422" in pixel_format
    return down or (is_subsampled and picture.width % 2 == 0), down


def _allocate(shape: tuple[int, ...], frames: int, size: Size, limit: int) -> NDArray[np.float32]:
    if excess := beyond_limit(4 * math.prod(shape), limit, FEWER_FRAMES):
        raise ValueError(f"{frames:,} frames of {size.width}x{size.height} {excess}")
    return np.empty(shape, np.float32)
