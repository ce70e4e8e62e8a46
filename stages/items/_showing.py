"""Items as HTML, for notebooks. Every name in it stays text."""

import base64
import html
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from stages.items._info import FrameInfo

Rgb = NDArray[np.uint8]

# These are the longest sides of a lone picture, and of one among many.
LARGE, SMALL = 640, 192
_MOST_PICTURES = 16
_COLOURS = "#e69f00", "#56b4e9", "#009e73", "#f0e442", "#d55e00", "#cc79a7"


def text(value: object) -> str:
    """A notebook would set what stands between dollar signs as mathematics, except in `code`."""
    return f"<code>{html.escape(str(value))}</code>"


def is_on_device(array: object) -> bool:
    """A simulated card's arrays pass `isinstance`, so this goes by the true type."""
    return not issubclass(type(array), np.ndarray)


def spread(count: int, most: int = _MOST_PICTURES) -> list[int]:
    """Return the places of the pictures to show, from the first to the last."""
    return [round(n) for n in np.linspace(0, count - 1, min(count, most)).tolist()]


def picture(rgb: Rgb, longest: int, pixel_aspect: float = 1.0) -> str:
    width, height = _shown_size(rgb.shape[1], rgb.shape[0], longest, pixel_aspect)
    return f'<img width="{width}" height="{height}" alt="" src="{_as_url(rgb, width, height)}">'


def figure(content: str, caption: object) -> str:
    style = "display: inline-block; margin: 2px"
    return f'<figure style="{style}">{content}<figcaption>{text(caption)}</figcaption></figure>'


def sheet(title: object, pictures: Iterable[tuple[Rgb, float]]) -> str:
    """Return small pictures side by side. Each comes with its time."""
    figures = "".join(figure(picture(rgb, SMALL), f"{time:.2f} s") for rgb, time in pictures)
    return f"<div>{text(title)}</div><div>{figures}</div>"


def tensor_sheet(title: object, tensors: Sequence[NDArray[Any]], times: Sequence[float]) -> str:
    """Show (C, H, W) tensors as RGB, or their first channel if they do not have three."""
    if not (tensors and tensors[0].size):
        return text(title)
    values = np.stack([each if len(each) == 3 else each[[0, 0, 0]] for each in tensors])
    top = np.iinfo(values.dtype).max if values.dtype.kind == "u" else 1
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    low, high = 0.0, float(top)
    if values.min() < low or values.max() > high:
        low, high = float(values.min()), float(values.max())
        title = f"{title}, shown from {low:.3g} to {high:.3g}"
    levels = ((values - low) * (255 / (high - low or 1))).round().astype(np.uint8)
    return sheet(title, zip(levels.transpose(0, 2, 3, 1), times, strict=True))


def colour_of(class_id: int) -> str:
    return _COLOURS[class_id % len(_COLOURS)]


def with_outlines(
    rgb: Rgb | None, info: FrameInfo, objects: Iterable[tuple[str, str, NDArray[Any], NDArray[Any]]]
) -> str:
    """Draw over a source frame, or over gray.

    Args:
        objects: Each has a label, a colour, the corners of its outline, and its key points.
    """
    width, height = _shown_size(info.width, info.height, LARGE, info.pixel_aspect)
    size, scale = f'width="{width}" height="{height}"', (width / info.width, height / info.height)
    shapes = [f'<rect {size} fill="#777"/>']
    if rgb is not None:
        shapes = [f'<image {size} href="{_as_url(rgb, width, height)}"/>']
    for label, colour, outline, points in objects:
        corners = " ".join(f"{x:.1f},{y:.1f}" for x, y in outline * scale)
        shapes.append(f'<polygon points="{corners}" fill="none" stroke="{colour}"/>')
        for x, y in points * scale:
            shapes.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2" fill="{colour}"/>')
        left, top = (outline * scale).min(axis=0)
        place = f'x="{max(left, 0) + 3:.0f}" y="{max(top - 4, 12):.0f}"'
        paint = f'fill="{colour}" stroke="black" paint-order="stroke"'
        shapes.append(f"<text {place} {paint}>{html.escape(label)}</text>")
    style = (
        'class="tex2jax_ignore mathjax_ignore" font-size="13" font-weight="bold" stroke-width="2"'
    )
    return f"<svg {size} {style}>{''.join(shapes)}</svg>"


def _shown_size(width: int, height: int, longest: int, pixel_aspect: float) -> tuple[int, int]:
    scale = min(1.0, longest / max(width * pixel_aspect, height))
    return max(1, round(width * pixel_aspect * scale)), max(1, round(height * scale))


def _as_url(rgb: Rgb, width: int, height: int) -> str:
    whole = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), "rgb24")
    encoder: Any = av.CodecContext.create("mjpeg", "w")
    encoder.width, encoder.height, encoder.pix_fmt = width, height, "yuvj444p"
    encoder.time_base, encoder.thread_count, encoder.qmax = Fraction(1), 1, 4
    small = whole.reformat(width, height, "yuvj444p", dst_color_range="JPEG", threads=1)
    jpeg = b"".join(map(bytes, encoder.encode(small) + encoder.encode(None)))
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
