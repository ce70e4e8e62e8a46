"""The user's choices for a video encoder, and the encoder and pixel format that they lead to."""

import contextlib
import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

import av

from stages._arguments import is_number, one_of
from stages._errors import ArgumentError, InputError
from stages.items._pixel_format import PixelFormat
from stages.media.write._containers import Container

# Each encoder's rate factor at the qualities 0 and 100. Quality 70 is near its own default.
_RATE_FACTORS = {
    "libx264": (51, 11),
    "libx264rgb": (51, 11),
    "libx265": (51, 18),
    "libvpx-vp9": (63, 18),
    "libsvtav1": (63, 23),
}
_BY_QUANTISER = ("mjpeg", "mpeg4", "mpeg2video")
_LOSSLESS: dict[str, dict[str, str]] = {
    "libx264": {"qp": "0"},
    "libx264rgb": {"qp": "0"},
    "libx265": {"x265-params": "log-level=error:lossless=1"},
    "libvpx-vp9": {"lossless": "1"},
    "ffv1": {},
    "png": {},
}
_USUAL_OPTIONS = {"libx265": {"x265-params": "log-level=error"}, "libvpx-vp9": {"row-mt": "1"}}


class EncodingArguments(TypedDict, total=False):
    """These mean the same as in `VideoWriter`."""

    quality: float | None
    lossless: bool
    codec: str | None
    pixel_format: str | None
    options: Mapping[str, object] | None


@dataclass(frozen=True)
class Encoding:
    """See `VideoWriter` for the meaning of each.

    Attributes:
        owner: The class that the user called, for error messages.
    """

    owner: str
    container: Container
    quality: float | None
    lossless: bool
    codec: str | None
    pixel_format: str | None
    options: Mapping[str, str]

    @classmethod
    def checked(
        cls,
        owner: str,
        container: Container,
        *,
        quality: float | None = None,
        lossless: bool = False,
        codec: str | None = None,
        pixel_format: str | None = None,
        options: Mapping[str, object] | None = None,
    ) -> "Encoding":
        encoder = _encoder(owner, codec or container.video_encoders[0])
        name = encoder.name
        if one_of(owner, "lossless", lossless, (True, False)) and name not in _LOSSLESS:
            raise ArgumentError(f"{owner}: {name} cannot be lossless; {', '.join(_LOSSLESS)} can")
        if quality is not None:
            check_quality(owner, quality)
            if lossless:
                raise ArgumentError(f"{owner}: quality and lossless do not go together; give one")
            if name not in (*_RATE_FACTORS, *_BY_QUANTISER):
                raise ArgumentError(f"{owner}: {name} takes no quality, only options of its own")
        if pixel_format is not None:
            one_of(owner, f"pixel_format for {name}", pixel_format, _formats_of(name))
        texts = {str(key): str(value) for key, value in (options or {}).items()}
        supported = encoder.supported_options
        known = {option.name for option in (*supported.generic, *supported.private)}
        if (key := min(texts.keys() - known, default=None)) is not None:
            name_alone = key.lstrip("-").removesuffix(":v")  # as the ffmpeg program writes it
            close = difflib.get_close_matches(name_alone, known, 1)
            advice = "".join(f"; did you mean {match!r}?" for match in close)
            if name_alone in ("vf", "filter"):
                advice = "; put a VideoFilter before the sink"
            raise ArgumentError(f"{owner}: {name} has no option {key!r}{advice}")
        return cls(owner, container, quality, lossless, codec and name, pixel_format, texts)

    def choose(self, own: PixelFormat) -> tuple[str, str]:
        """Return the encoder and its pixel format, for pictures that come in the format `own`."""
        encoders = self.container.video_encoders if self.codec is None else (self.codec,)
        if self.lossless:
            for encoder in encoders:
                for name in _exact_formats(own):
                    if name in _formats_of(encoder) and self.pixel_format in (None, name):
                        return encoder, name
            raise InputError(
                f"{self.owner}: {encoders[0]} cannot hold {own.name} pictures without loss as "
                f"{self.pixel_format or 'they are'}; an .mkv file with no codec or pixel_format can"
            )
        formats = _formats_of(encoders[0])
        kept = [name for name in _usual_formats(own) if name in formats]
        is_jpeg = formats[0].startswith("yuvj")  # It takes the other formats only in full range.
        usual = "pal8" if encoders[0] == "gif" else formats[0] if is_jpeg or not kept else kept[0]
        return encoders[0], self.pixel_format or usual

    def options_for(self, encoder: str) -> dict[str, str]:
        chosen = _LOSSLESS[encoder] if self.lossless else {}
        if self.quality is not None and encoder in _RATE_FACTORS:
            worst, best = _RATE_FACTORS[encoder]
            chosen = {"crf": str(round(worst + (best - worst) * self.quality / 100))}
        elif self.quality is not None:
            chosen = dict.fromkeys(("qmin", "qmax"), str(quantiser_for(self.quality)))
        return {**_USUAL_OPTIONS.get(encoder, {}), **chosen, **self.options}


def check_quality(owner: str, quality: float) -> None:
    if not (is_number(quality) and 0 <= quality <= 100):
        raise ArgumentError(f"{owner}: quality must be a number from 0 to 100, not {quality!r}")


def quantiser_for(quality: float) -> int:
    """Return the step of FFmpeg's JPEG and MPEG encoders that is like libjpeg at this quality."""
    percent = 5000 / max(1, quality) if quality < 50 else 200 - 2 * quality
    return min(31, max(1, round(percent / 10)))


def _encoder(owner: str, codec: str) -> Any:
    with contextlib.suppress(ValueError, TypeError):
        if (encoder := av.CodecContext.create(codec, "w")).type == "video":
            return encoder
    advice = "a cut is copied wherever it can be" if codec == "copy" else "there is a default"
    raise ArgumentError(
        f"{owner}: codec must be a video encoder of FFmpeg's, not {codec!r}; {advice}, so you can "
        "leave it out"
    )


def _formats_of(encoder: str) -> list[str]:
    return [each.name for each in av.Codec(encoder, "w").video_formats or ()] or ["yuv420p"]


def _exact_formats(own: PixelFormat) -> list[str]:
    """Return the formats that hold every sample as it is."""
    if own.model == "yuv":
        return [own.name]
    packed = ["gbrp", "rgb24", "bgr0"] if own.bits == 8 else ["rgb48be"] * (own.bits == 16)
    return [own.name, *packed]


def _usual_formats(own: PixelFormat) -> list[str]:
    """Return the formats for lossy coding, best first. RGB gets 4:2:0, which all players show."""
    family = own._replace(bits=8).name if own.model == "yuv" else "yuv420p"
    families = [family, *(["yuv420p"] if family == "yuv420p" else ["yuv444p", "yuv420p"])]
    return [f"{name}10le" for name in families if own.bits > 8] + families
