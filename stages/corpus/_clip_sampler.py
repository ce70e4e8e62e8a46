"""Draws a clip from one video, as torch tensors. Only `stages.torch` imports this."""

import os
import random
import zlib
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, final

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from stages.items._info import Geometry
from stages.media._random_access import RandomAccess
from stages.media.codec._pictures import PixelOptions
from stages.media.io._passwords import quoted
from stages.media.io._source import GivenSource, VideoSource
from stages.reader._arguments import ReaderSource
from stages.reader._clips import ClipLayout, Spacing, read_clip, read_clip_sound
from stages.reader._handle import Handle
from stages.reader._lookup import checked_span
from stages.transform._specs import RenderSpec
from streamkit import ArgumentError, Device, InputError

# Videos that are given as bytes are told apart by this many of their last ones.
_TELLING_BYTES = 4096


@final
@dataclass(frozen=True, kw_only=True, repr=False)
class ClipSampler:
    """Draws a clip from each video that it is called with. `ClipDataset.sampler` makes one.

    Each call draws anew, also in forked workers. With `key=`, the draws follow from that alone.
    """

    _spacing: Spacing
    _transform: RenderSpec
    _layout: ClipLayout
    _has_geometry: bool
    _sound: tuple[int, int] | None  # the rate and the channels
    _seed: int
    _threads: int | None
    _pixels: PixelOptions
    _opening: ReaderSource  # Each video takes the place of its source, which is never opened.
    _folder: str

    def __call__(
        self, video: VideoSource, span: Any = None, *, key: object = None
    ) -> dict[str, Any]:
        """Return an item as a `ClipDataset` would, without its "label".

        The draws come from torch's generator and from the video, so processes that were forked with
        one state of that still draw differently for each.

        Args:
            span: The (start, end) in seconds within which the clip lies.
            key: If given, the draws follow from the seed and from `repr(key)` alone.
        """
        source = GivenSource(self._opening.options.owner, video)
        if key is None:
            tail = video[-_TELLING_BYTES:] if isinstance(video, bytes | bytearray) else b""
            key = draw(), source.name, zlib.crc32(tail), span
        chance = random.Random(f"{self._seed} {key!r}")
        place = chance.random()
        return self._read(video, source.name, span, place, self._transform.drawn(chance))

    def follow(
        self,
        item: Mapping[str, Any],
        *,
        boxes: ArrayLike | None = None,
        points: ArrayLike | None = None,
        masks: ArrayLike | None = None,
    ) -> dict[str, Any]:
        """Crop and flip annotations of the source frames as the item's clip was.

        Return a tensor for each that was given, by its name. They may have any axes in front, such
        as one for the frames, whose "indices" the item has.

        Args:
            item: One that was made with `geometry=True`, and has not been put in a batch.
            boxes: (..., 4) as left, top, right, bottom. They are clipped to the picture, so a box
                that is outside it gets no area.
            points: (..., 2) as x, y. Any further columns, such as a visibility, are kept. They may
                then lie outside the picture.
            masks: (..., H, W) of any size and type, which are stretched over the source frame. The
                nearest value is copied, and a letterbox's bars get 0.
        """
        if getattr(steps := item.get("geometry"), "ndim", None) != 2:
            raise ArgumentError("follow: needs one item, which was made with geometry=True")
        if len(kinds := {*map(tuple, np.asarray(steps).tolist())}) > 1:
            raise InputError(f"follow: {item['source']!r} changes its size within this clip")
        geometry, sides = Geometry(*kinds.pop()), item["video"].shape
        size = sides[self._layout.index("w")], sides[self._layout.index("h")]
        moved = {}
        if boxes is not None:
            mapped = geometry.from_source(_with_columns("boxes", boxes, 4, 4))
            moved["boxes"] = mapped.clip(0, size * 2).astype(np.float32)
        if points is not None:
            moved["points"] = _with_columns("points", points, 2, None)
            moved["points"][..., :2] = geometry.from_source(moved["points"][..., :2])
        if masks is not None:
            moved["masks"] = _moved_masks(masks, geometry, item["source_size"].tolist(), size)
        return {name: torch.from_numpy(array) for name, array in moved.items()}

    def _read(
        self, video: Any, name: str, span: Any, place: float, transform: RenderSpec
    ) -> dict[str, Any]:
        owner = self._opening.options.owner
        try:
            source = GivenSource(owner, video).anchored(self._folder)
        except ArgumentError:
            source = None
        if source is None or source.is_async:
            raise ArgumentError(
                f"{owner}: {name} must be a path, a URL, bytes or a binary file, "
                f"not {quoted(video)}"
            )
        seconds = _checked_span(f"{owner}, for the span of {name}", span)
        try:
            with closing(
                Handle(replace(self._opening, source=source), self._pixels, name)
            ) as handle:
                item = handle.call(lambda opened: self._item(opened, seconds, place, transform))
        finally:  # The next clip must find the video where this one did.
            if source.start is not None and source.given.tell() != source.start:
                source.given.seek(source.start)
        return item | {"source": name}

    def _item(
        self,
        video: RandomAccess,
        span: tuple[float, float | None] | None,
        place: float,
        transform: RenderSpec,
    ) -> dict[str, Any]:
        array, infos = read_clip(
            video,
            self._spacing,
            span,
            place,
            transform,
            channels_first=self._layout == "cthw",
            cores=self._threads or share_of_cores(),
        )
        item = {
            "video": torch.from_numpy(array),
            "times": torch.tensor([info.time for info in infos], dtype=torch.float64),
        }
        if self._sound is not None:
            seconds, end = self._spacing.seconds(video), span[1] if span else None
            samples = read_clip_sound(video, infos[0].time, seconds, end, *self._sound)
            item["audio"] = torch.from_numpy(samples)
            item["has_audio"] = video.sound_format() is not None
        if self._has_geometry:
            steps = [info.geometry for info in infos]
            fields = [(s.scale_x, s.scale_y, s.offset_x, s.offset_y) for s in steps]
            item["geometry"] = torch.tensor(fields, dtype=torch.float64)
            item["indices"] = torch.tensor([-1 if i.index is None else i.index for i in infos])
            item["source_size"] = torch.tensor([infos[0].width, infos[0].height])
        return item


def draw() -> str:
    """Torch seeds its generator for each worker of a loader, from the one in the main process."""
    return f"draw {int(torch.randint(1 << 62, (), device='cpu'))}"


def share_of_cores() -> int:
    """Divide the machine's cores among the loader workers of all its ranks."""
    loader = torch.utils.data.get_worker_info()
    workers: int = 1 if loader is None else loader.num_workers
    return max(1, Device().threads // (workers * int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def _checked_span(owner: str, span: Any) -> tuple[float, float | None] | None:
    if span is None:
        return None
    try:
        start, end = span.tolist() if hasattr(span, "tolist") else span
    except (TypeError, ValueError):
        raise ArgumentError(f"{owner}: it must be (start, end), not {quoted(span)}") from None
    return checked_span(owner, start, end)


def _with_columns(name: str, given: ArrayLike, least: int, most: int | None) -> NDArray[np.float32]:
    array = np.asarray(given).astype(np.float32)
    array = array.reshape(0, least) if array.shape == (0,) else array
    if not (array.ndim and least <= array.shape[-1] <= (most or array.shape[-1])):
        raise ArgumentError(f"follow: {name} must be (..., {least}), not {array.shape}")
    return array


def _moved_masks(
    given: ArrayLike, geometry: Geometry, source: list[int], size: tuple[int, int]
) -> NDArray[Any]:
    masks = np.asarray(given)
    if masks.ndim < 2 or 0 in masks.shape[-2:]:
        raise ArgumentError(f"follow: masks must be (..., H, W), not {masks.shape}")
    steps = (geometry.scale_x, geometry.offset_x), (geometry.scale_y, geometry.offset_y)
    for axis, (scale, offset), whole, count in zip((-1, -2), steps, source, size, strict=True):
        own = masks.shape[axis]
        places = np.floor((np.arange(count) + 0.5 - offset) / scale * own / whole + 1e-9)
        masks = masks.take(places.astype(int), axis, mode="clip")
        np.moveaxis(masks, axis, 0)[(places < 0) | (places >= own)] = 0
    return masks
