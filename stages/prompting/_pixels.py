"""The model's input array, which the decoding threads write into."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from stages._arguments import MAX_SIDE
from stages._limits import beyond_limit
from stages.items._frame import Frame
from stages.items._picture import Picture
from stages.items._pixel_format import YUV420, YUV444
from stages.kernels._patches import PatchJob, write_patches
from stages.kernels._resize import PlaneJob, resize_planes
from stages.kernels._taps import Interpolation, Taps, make_taps
from stages.media._video_info import VideoInfo
from stages.prompting._recipe import Recipe
from stages.prompting._sizes import Size
from stages.transform._formatting import colour_table, format_picture
from streamkit.tensor import align_up


class Pixels:
    """Takes each frame from its decoded planes to its final places. Any thread may `write`.

    Only one resized frame, in planes like its source's, stands between the two.

    Args:
        video: Its first frame decides the size. A later one of another size is stretched to that.
        indices: The frames, in ascending order and with any repeats.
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
        self._places: dict[int, list[int]] = defaultdict(list)
        for place, index in enumerate(indices):
            self._places[index].append(place)

    def write(self, index: int, frame: Frame) -> None:
        self.times[index] = frame.info.time
        picture, spec = self._resized(frame), self._recipe.format
        for place in self._places[index]:
            if (patches := self._recipe.patches) is None:
                format_picture(spec, picture, self._slots[0, place])
                continue
            step, slot = divmod(place, patches.frames)
            if picture.format in (YUV420, YUV444):
                y, uv, full_chroma = picture.for_kernels()
                colours = colour_table(spec, picture.matrix, picture.color_range)
                target = self._slots[step]
                write_patches(PatchJob(y, uv, colours, target, slot, patches.merge, full_chroma))
            else:  # The patch kernel reads only 8-bit YUV.
                (width, height), side, merge = self._size, patches.side, patches.merge
                tensor = np.empty((3, height, width), np.float32)
                format_picture(spec, picture, tensor)
                cut = tensor.reshape(3, -1, merge, side, width // (merge * side), merge, side)
                by_patch = cut.transpose(1, 4, 2, 5, 0, 3, 6).reshape(-1, 3, side, side)
                self._slots[step, :, :, slot] = by_patch

    def _resized(self, frame: Frame) -> Picture:
        """Return the picture at its final size, with any tone mapping done after the resize."""
        size, own, sources = Size(frame.width, frame.height), frame._format, frame._planes
        repeats = _repeats_chroma(self._pixel_format, size)
        if size == self._scaled == self._size and all(repeats):
            return frame._picture()
        width, height = self._size
        across, down = (
            _filters(*axis, self._recipe.interpolation)
            for axis in zip(
                size, self._scaled, self._size, (own.pitch_x, own.pitch_y), repeats, strict=True
            )
        )
        y = np.empty((height, width), own.dtype)
        jobs = [PlaneJob(sources[:1], y, across[0], down[0], pairs=False, depth=own.bits)]
        if own.model != "gray":
            uv, own = np.empty((height, 2 * width), own.dtype), own._replace(pitch_x=1, pitch_y=1)
            jobs.append(PlaneJob(sources[1:], uv, across[1], down[1], pairs=True, depth=own.bits))
        resize_planes(jobs)
        planes = tuple(job.target for job in jobs)
        return Picture(planes, own, frame.color_matrix, frame.color_range).tone_mapped()

    def _check_sizes(self) -> None:
        scaled, patches = self._scaled, self._recipe.patches
        shown = f"its frames would be {scaled.width}x{scaled.height}"
        if min(scaled) < 1 or max(self._size) > MAX_SIDE:
            raise ValueError(f"{shown}, and a side must be from 1 to {MAX_SIDE}")
        if self._size.width > scaled.width or self._size.height > scaled.height:
            raise ValueError(f"{shown}, and padding them to the crop_size is not supported")
        if patches is not None and any(n % (patches.side * patches.merge) for n in scaled):
            raise ValueError(f"{shown}, which is no whole number of patch groups; set do_resize")


def _repeats_chroma(pixel_format: str, picture: Size) -> tuple[bool, bool]:
    """Whether FFmpeg's RGB repeats each chroma sample across, and down, or else interpolates.

    A processor resizes that RGB. At sharp coloured edges the two ways are several levels apart.
    """
    down = pixel_format in ("yuv420p", "yuvj420p", "yuva420p") and picture.height % 2 == 0
    is_subsampled = "420" in pixel_format or "422" in pixel_format
    return down or (is_subsampled and picture.width % 2 == 0), down


@functools.lru_cache(maxsize=16)
def _filters(
    size: int, scaled: int, kept: int, pitch: int, repeats_chroma: bool, kind: Interpolation
) -> tuple[Taps, Taps]:
    """Return the luma's and the chroma's taps for the middle `kept` of `scaled` pixels."""
    step, pairs = size / scaled, (size + 1) // 2
    luma = make_taps(size, kept, step, (scaled - kept) // 2 * step, kind, True)
    if pitch == 1:
        return luma, luma
    if not repeats_chroma:
        step = pairs / scaled
        return luma, make_taps(pairs, kept, step, (scaled - kept) // 2 * step, "bilinear", True)
    # A chroma sample weighs as much as the two luma samples that it lies under.
    places = (luma.first + luma.starts[:kept, None] + np.arange(luma.taps)) // 2
    taps = min(luma.taps // 2 + 1, pairs)
    starts = np.minimum(places[:, 0], pairs - taps)
    weights = np.zeros((len(luma.weights), align_up(taps, 8)), np.int16)
    where = np.arange(kept)[:, None], places - starts[:, None]
    np.add.at(weights, where, luma.weights[:kept, : luma.taps])
    first, offsets = int(starts.min()), np.zeros_like(luma.starts)
    offsets[:kept] = starts - first
    return luma, Taps(pairs, kept, taps, first, int(offsets.max()) + taps, offsets, weights)


def _allocate(shape: tuple[int, ...], frames: int, size: Size, limit: int) -> NDArray[np.float32]:
    if excess := beyond_limit(4 * math.prod(shape), limit, "give a lower fps or num_frames"):
        raise ValueError(f"{frames:,} frames of {size.width}x{size.height} {excess}")
    return np.empty(shape, np.float32)
