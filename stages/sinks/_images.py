"""Frames as image files, with an index."""

import itertools
import os
import re
from collections.abc import Collection
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, Never, final

import av
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from stages._arguments import one_of
from stages.items._frame import Frame
from stages.items._frame_batch import FrameBatch, frames_of
from stages.items._picture import Picture
from stages.media.io._target import NUMBER
from stages.media.write._encoding import check_quality, quantiser_for
from stages.media.write._partial_file import (
    PartialFile,
    checked_path,
    has_data,
    log_kept,
    refuse_to_replace,
)
from stages.sinks._json_lines import fields_of, lines_of
from stages.sinks._resume import RowKey, StoredRows, check_resumes, file_to_resume, write_all
from streamkit import ArgumentError, Sink, StageContext

_INDEX = "index.jsonl"
_OURS = re.compile(r"frame_(\d{6,})\.(jpg|png)(\.partial)?")


@final
class ImageSink(Sink[Frame | FrameBatch]):
    """Writes frame_000000.jpg and so on into a folder, and lists them in its index.jsonl.

    Each line of the index has the image's "file", and its info's fields. It is the index that is
    partial until a good end, and an unfinished run is moved to the subfolder `unfinished-1`. See
    `JsonLinesSink` for the fields, partial files and resuming.

    Args:
        format: "jpg" or "png". A PNG has 16 bits a sample if the frame has more than 8 and is
            gray, RGB or in full range.
        quality: Of a JPEG, from 0 to 100, much as in libjpeg. The default is 90.
        overwrite: Remove such files of an earlier run first. Otherwise they fail the run at its
            start; or, if that run was left unfinished, they are moved into a subfolder.
        resume: Add to the images of an earlier run, and pass over the frames that it has.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        format: Literal["jpg", "png"] = "jpg",
        quality: float | None = None,
        overwrite: bool = False,
        resume: bool = False,
    ) -> None:
        self._folder = checked_path("ImageSink", folder)
        if NUMBER.search(self._folder.name) and self._folder.suffix in (".jpg", ".jpeg", ".png"):
            raise ArgumentError(
                f"ImageSink: needs a folder, not the pattern {self._folder.name!r}; it numbers the "
                "files itself, and format= chooses their kind"
            )
        self._format = one_of("ImageSink", "format", format, ("jpg", "png"))
        if quality is not None and format == "png":
            raise ArgumentError("ImageSink: a PNG is lossless, and takes no quality")
        check_quality("ImageSink", quality := 90 if quality is None else quality)
        self._quantiser = quantiser_for(quality)
        self._overwrite = overwrite
        self._resume = one_of("ImageSink", "resume", resume, (True, False))

    def stopped_at(self) -> dict[str, float]:
        """Return the time of each source's latest image in the folder that a run would resume.

        This reads the whole index, so it blocks. It changes nothing.
        """
        check_resumes("ImageSink", self._resume)
        rows, _ = _read_index(self._folder.absolute(), self._overwrite)
        return rows.last_times()

    async def work(self, context: StageContext[Frame | FrameBatch, Never]) -> None:
        writer = _ImageWriter(
            self._folder.absolute(), self._format, self._quantiser, self._overwrite
        )
        context.queue.defer(writer.index.close)
        await context.queue.run(writer.open, self._resume)
        await write_all(context, writer.append, writer.stored)
        await context.queue.run(writer.index.commit)


def _images_in(folder: Path) -> dict[str, int]:
    """Return the number of each file that has a name of ours, by that name."""
    matches = map(_OURS.fullmatch, os.listdir(folder))
    return {match[0]: int(match[1]) for match in matches if match}


def _read_index(folder: Path, overwrite: bool) -> tuple[StoredRows, set[str]]:
    """Return the rows that a run would resume, and the names of their images."""
    listed: set[str] = set()
    if (found := file_to_resume(folder / _INDEX, overwrite)) is None:
        return StoredRows(), listed
    images = _images_in(folder)

    def note_image(record: Any) -> None:
        name = record.get("file") if isinstance(record, dict) else None
        if not isinstance(name, str) or name not in images:
            raise ValueError(f"names the file {name!r}, which is no image in that folder")
        listed.add(name)

    is_partial = found.name != _INDEX
    return StoredRows.read("ImageSink", found, is_partial=is_partial, visit=note_image), listed


class _ImageWriter:
    def __init__(self, folder: Path, suffix: str, quantiser: int, overwrite: bool) -> None:
        self.index = PartialFile(folder / _INDEX, overwrite=overwrite)
        self.stored = StoredRows()
        self._folder = folder
        self._suffix, self._quantiser = suffix, quantiser
        self._overwrite = overwrite
        self._reformatter = VideoReformatter()
        self._count = 0

    def open(self, resume: bool) -> None:
        self._folder.mkdir(exist_ok=True)
        was_unfinished = self.index.partial.exists()
        if resume:
            self.index.lock()
            self.stored, listed = _read_index(self._folder, self._overwrite)
            if self.stored.path is not None:
                self._resume(listed)
                return
        self.index.refuse_to_replace()
        self.index.lock()
        images = _images_in(self._folder)
        if self._overwrite:
            self.index.truncate(0)
            for name in (_INDEX, *images):  # the index first, since it vouches for them
                (self._folder / name).unlink(missing_ok=True)
        elif images and not was_unfinished:
            refuse_to_replace(self._folder / min(images))
        elif images or has_data(self.index.partial):
            subfolder = self._move_to_subfolder(images)
            self.index.set_aside(subfolder / _INDEX)

    def append(self, item: Frame | FrameBatch) -> None:
        frames = list(frames_of("ImageSink", item))
        with self.stored.passing_over(RowKey.of(frame.info) for frame in frames) as is_new:
            for frame in itertools.compress(frames, is_new):
                self._write(frame)

    def _resume(self, listed: set[str]) -> None:
        images = _images_in(self._folder)
        self._count = max((images[name] + 1 for name in listed), default=0)
        # A kill can leave the next image without its line, and that one is written again. Any
        # later image is not ours to replace.
        if later := [name for name, number in images.items() if number > self._count]:
            self._move_to_subfolder(later)
        for name, number in images.items():
            if number == self._count:
                (self._folder / name).unlink()
        self.stored.continue_in(self.index)

    def _move_to_subfolder(self, names: Collection[str]) -> Path:
        """The index is moved last. So a subfolder without one is a move that was cut short."""
        taken = {_INDEX, self.index.partial.name, *names}
        for number in itertools.count(1):
            subfolder = self._folder / f"unfinished-{number}"
            if not os.path.lexists(subfolder):
                subfolder.mkdir()
            if subfolder.is_dir() and taken.isdisjoint(os.listdir(subfolder)):
                break
        log_kept(self._folder, subfolder)
        for name in names:
            os.rename(self._folder / name, subfolder / name)
        return subfolder

    def _write(self, frame: Frame) -> None:
        name = f"frame_{self._count:06d}.{self._suffix}"
        file = PartialFile(self._folder / name, overwrite=True)
        try:
            file.open()
            file.append(self._encode(frame))
            file.commit(durably=False)
        finally:
            file.close()
        self.index.append(lines_of([{"file": name, **fields_of(frame.info)}]))
        self._count += 1

    def _encode(self, frame: Frame) -> bytes:
        encoder: Any = av.CodecContext.create("png" if self._suffix == "png" else "mjpeg", "w")
        if self._suffix == "png":
            picture = _for_png(frame._picture())
        else:
            picture = self._for_jpeg(frame)
            encoder.qmin = encoder.qmax = self._quantiser
        encoder.width, encoder.height, encoder.pix_fmt = (
            frame.width,
            frame.height,
            picture.format.name,
        )
        encoder.time_base, encoder.thread_count = Fraction(1), 1
        return b"".join(map(bytes, encoder.encode(picture) + encoder.encode(None)))

    def _for_jpeg(self, frame: Frame) -> av.VideoFrame:
        # At an odd size, libswscale's 4:2:0 would shift the colours by up to a pixel.
        is_420 = frame._format.is_420 and not (frame.width % 2 or frame.height % 2)
        return self._reformatter.reformat(
            av.VideoFrame.from_numpy_buffer(frame.to_rgb(), "rgb24"),
            format="yuvj420p" if is_420 else "yuvj444p",
            dst_colorspace=Colorspace.ITU601,
            dst_color_range=ColorRange.JPEG,
            threads=1,
        )


def _for_png(picture: Picture) -> av.VideoFrame:
    """Deep gray and deep RGB get 16 bits a sample, also once a resize has made them YUV."""
    is_video = picture.format.model == "yuv" and picture.color_range == "limited"
    if is_video or picture.format.bits == 8:
        return av.VideoFrame.from_numpy_buffer(picture.to_rgb(), "rgb24")
    rgb = picture.to_rgb(16)
    if picture.format.model == "gray":
        return av.VideoFrame.from_ndarray(rgb[:, :, 0].copy(), "gray16be")
    return av.VideoFrame.from_ndarray(rgb, "rgb48be")
