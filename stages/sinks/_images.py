"""Frames as image files, with an index."""

import os
import re
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, Never, final

import av
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from stages._arguments import one_of
from stages._errors import OutputExistsError
from stages.items._frame import Frame
from stages.items._frame_batch import FrameBatch, frames_of
from stages.sinks._json_lines import fields_of, lines_of
from stages.sinks._partial_file import PartialFile, checked_path
from streamkit import Sink, StageContext

_OURS = re.compile(r"frame_\d{6,}\.(jpg|png)(\.partial)?")


@final
class ImageSink(Sink[Frame | FrameBatch]):
    """Writes frame_000000.jpg and so on into a folder, and lists them in its index.jsonl.

    Args:
        format: "jpg" or "png".
        overwrite: Remove such files of an earlier run first. Otherwise they fail the run at its
            start, unless that run was left unfinished.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        format: Literal["jpg", "png"] = "jpg",
        overwrite: bool = False,
    ) -> None:
        self._folder = checked_path("ImageSink", folder)
        self._format = one_of("ImageSink", "format", format, ("jpg", "png"))
        self._overwrite = overwrite

    async def work(self, context: StageContext[Frame | FrameBatch, Never]) -> None:
        writer = _Writer(self._folder.absolute(), self._format, self._overwrite)
        context.queue.defer(writer.index.close)
        await context.queue.run(writer.open)
        await context.map(writer.append)
        await context.queue.run(writer.index.commit)


class _Writer:
    def __init__(self, folder: Path, suffix: str, overwrite: bool) -> None:
        self.index = PartialFile(folder / "index.jsonl", overwrite=overwrite)
        self._folder = folder
        self._suffix = suffix
        self._overwrite = overwrite
        self._reformatter = VideoReformatter()
        self._count = 0

    def open(self) -> None:
        folder = self._folder
        folder.mkdir(exist_ok=True)
        may_remove = self._overwrite or (folder / "index.jsonl.partial").exists()
        old = [path for path in folder.iterdir() if _OURS.fullmatch(path.name)]
        if old and not may_remove:
            raise OutputExistsError(f"{str(old[0])!r} exists; pass overwrite=True to replace it")
        self.index.open()
        for path in (folder / "index.jsonl", *old):  # the index first, since it vouches for them
            path.unlink(missing_ok=True)

    def append(self, item: Frame | FrameBatch) -> Any:
        for frame in frames_of("ImageSink", item):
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
        picture = av.VideoFrame.from_numpy_buffer(frame.to_rgb(), "rgb24")
        encoder: Any = av.CodecContext.create("png" if self._suffix == "png" else "mjpeg", "w")
        if self._suffix == "jpg":
            picture = self._reformatter.reformat(
                picture,
                format="yuvj420p",
                dst_colorspace=Colorspace.ITU601,
                dst_color_range=ColorRange.JPEG,
                threads=1,
            )
            encoder.qmin = encoder.qmax = 2
        encoder.width, encoder.height, encoder.pix_fmt = (
            frame.width,
            frame.height,
            picture.format.name,
        )
        encoder.time_base, encoder.thread_count = Fraction(1), 1
        return b"".join(map(bytes, encoder.encode(picture) + encoder.encode(None)))
