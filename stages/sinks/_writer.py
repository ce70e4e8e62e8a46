"""A video from pictures and sound, with plain calls."""

import threading
import weakref
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, Self, final

from stages._advice import advising
from stages._arguments import integer, is_number, one_of
from stages.media.write._encoding import Encoding
from stages.media.write._timing import FrameClock, exact_rate
from stages.media.write._video_file import Destination, VideoFile, VideoTarget
from stages.sinks._stills import Layout, samples_of, stills_of
from streamkit import ArgumentError, ClosedError, Device

_MOST_FPS, _MOST_SAMPLE_RATE = 1000, 768_000


def checked_rate(owner: str, fps: float | None) -> Fraction | None:
    if fps is None:
        return None
    if not (is_number(fps) and 0.001 <= fps <= _MOST_FPS):
        raise ArgumentError(f"{owner}: fps must be a number from 0.001 to {_MOST_FPS}, not {fps!r}")
    return fps if isinstance(fps, Fraction) else exact_rate(float(fps))


@final
@advising(
    {
        "release": "use close(), or a with block",
        "append_data": "use write(pictures)",
        "isOpened": "a file that cannot be written raises an error",
    },
    "write VideoWriter(path, fps=30). The first picture sets the size, the path's ending the "
    "codec, and FFmpeg's settings go in options={'crf': 23}",
)
class VideoWriter:
    """Writes pictures and sound as MP4, MOV, Matroska, WebM or GIF. Every call blocks.

    The first picture sets the size and the colours, and later ones are converted to those. An odd
    size is made even by repeating the last line. The file gets its name at `close`, or at a good
    end of `with`. After an error, NAME.partial has all that was written.

    The sound is AAC, or Opus in WebM. Frames keep their matrix, range, transfer, primaries and
    pixel aspect, so to keep HDR, decode with `tone_map=False`. Without loss, more than 10 bits, or
    RGB of more than 8, need Matroska. A GIF gets the best 256 colours for each picture, no sound,
    and at most 50 frames a second. Finishing writes the file a second time, to put its index first,
    so the disk needs room for both.

    Args:
        target: A path, or a binary file, which need not seek and is written at the end.
        fps: Show the pictures at this rate. By default frames keep their own times, and arrays are
            shown at 25 a second.
        quality: From 0 to 100. The default is the encoder's own, which is about 70.
        lossless: Keep every value of the pictures as it is. Browsers may not play such a file.
        codec: FFmpeg's name for the encoder. By default H.264, or VP9 in WebM.
        pixel_format: FFmpeg's name for what is stored. By default RGB becomes "yuv420p", and YUV
            keeps its subsampling; either gets 10 bits if it has more than 8.
        options: The encoder's own options, such as {"preset": "veryfast"}.
        format: "mp4", "mov", "mkv", "webm" or "gif", if the name does not say.
        threads: The cores that the encoder may keep busy. By default, all that the process may use.
        overwrite: Replace the path if it exists.

    Raises:
        OutputExistsError: The path exists, or something else is writing it.
    """

    def __init__(
        self,
        target: VideoTarget,
        *,
        fps: float | None = None,
        quality: float | None = None,
        lossless: bool = False,
        codec: str | None = None,
        pixel_format: str | None = None,
        options: Mapping[str, object] | None = None,
        format: str | None = None,
        threads: int | None = None,
        overwrite: bool = False,
    ) -> None:
        owner = "VideoWriter"
        destination = Destination.checked(owner, target, format, overwrite)
        encoding = Encoding.checked(
            owner,
            destination.container,
            quality=quality,
            lossless=lossless,
            codec=codec,
            pixel_format=pixel_format,
            options=options,
        )
        threads = Device().threads if threads is None else integer(owner, "threads", threads)
        self._clock = FrameClock(checked_rate(owner, fps))
        self._file = VideoFile(destination, encoding, threads, rate=self._clock.rate)
        self._lock = threading.Lock()
        # A writer that is never closed still leaves all its frames, in the partial file.
        self._give_up = weakref.finalize(self, self._file.close)
        try:
            self._file.open()
        except BaseException:
            self._give_up()
            raise

    def write(self, pictures: Any, *, layout: Layout | None = None) -> None:
        """Add a picture, or many. The caller may change its array as soon as this returns.

        Args:
            pictures: A `Frame` or a batch; a numpy array, a torch tensor or a PIL image; or any
                iterable of those. An array is RGB or gray, in uint8, uint16 or floats from 0 to 1.
                One with four axes is several pictures.
            layout: "nhwc" if the channels come last, or "nchw". By default the shape tells.
        """
        one_of("VideoWriter", "layout", layout, (None, "nhwc", "nchw"))
        for still in stills_of(self._file.encoding, pictures, layout):
            with self._lock:
                self._check_open()
                self._file.add(still, self._clock.place(still.info), self._clock.gap)

    def write_audio(self, samples: Any, rate: int) -> None:
        """Add sound after that so far. It starts with the first picture, whenever that is written.

        Args:
            samples: (channels, samples), as `VideoReader.audio` gives, or (samples,). They are
                floats from -1 to 1, or int16.
            rate: The samples a second.
        """
        rate = integer("VideoWriter", "rate", rate, most=_MOST_SAMPLE_RATE)
        if (container := self._file.encoding.container).sound_encoder is None:
            raise ArgumentError(f"VideoWriter: a {container.name} has no sound")
        with self._lock:
            self._check_open()
            self._file.sound.add_samples(samples_of("VideoWriter", samples), rate)

    def close(self) -> None:
        """Finish the file, and give it its name.

        Raises:
            InputError: No picture was written.
        """
        with self._lock:
            try:
                if self._give_up.alive:
                    self._file.finish()
            finally:
                self._give_up()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            with self._lock:
                self._give_up()

    def _check_open(self) -> None:
        if not self._give_up.alive:
            raise ClosedError("VideoWriter: it has been closed")
