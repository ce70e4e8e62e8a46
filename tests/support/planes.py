"""Lossless clips of noise in any pixel format, and what their samples mean in float64."""

import re

import av
import numpy as np

from tests.support.reference import LUMA_SHARES

HLG = {"color_trc": 18, "color_primaries": 9, "colorspace": 9}
PQ = HLG | {"color_trc": 16}


def depth_of(name):
    return av.VideoFormat(name).components[0].bits


def noise_planes(name, width, height, seed=0):
    """Return random samples for each plane of a planar format."""
    random, bits = np.random.default_rng(seed), depth_of(name)
    dtype = np.uint8 if bits == 8 else np.uint16
    planes = av.VideoFrame(width, height, name).planes
    return [random.integers(0, 2**bits, (p.height, p.width), dtype) for p in planes]


def picture_of(name, planes, width=None):
    """A packed format's one plane is (H, W, samples)."""
    picture = av.VideoFrame(width or planes[0].shape[1], len(planes[0]), name)
    for target, samples in zip(picture.planes, planes, strict=True):
        rows = np.zeros((target.height, target.line_size), np.uint8)
        data = np.ascontiguousarray(samples).view(np.uint8).reshape(target.height, -1)
        rows[:, : data.shape[1]] = data
        target.update(rows)
    return picture


def write_pictures(path, pictures, codec=None, options=None, rotation=0, **tags):
    """Write raw video to a .nut file, or FFV1, which keeps colour tags, to a .mkv file."""
    if pictures[0].format.name == "gbrp" and path.suffix == ".mkv":  # FFV1 takes it only packed.
        pictures = [picture.reformat(format="bgr0") for picture in pictures]
    first = pictures[0]
    with av.open(str(path), "w") as container:
        codec = codec or ("rawvideo" if path.suffix == ".nut" else "ffv1")
        stream = container.add_stream(codec, 25, options, width=first.width, height=first.height)
        stream.codec_context.pix_fmt, stream.codec_context.thread_count = first.format.name, 1
        if rotation:
            stream.set_display_rotation(rotation)
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        for n, picture in enumerate(pictures):
            picture.pts = n
            container.mux(stream.encode(picture))
        container.mux(stream.encode())
    return path


def write_noise(path, name, size=(37, 23), frames=1, **keywords):
    """Write a clip, and return its path and the planes of each frame."""
    planes = [noise_planes(name, *size, seed) for seed in range(frames)]
    return write_pictures(path, [picture_of(name, each) for each in planes], **keywords), planes


def per_pixel(name, planes):
    """Repeat each chroma sample for the pixels that it covers."""
    (height, width), form = planes[0].shape, av.VideoFormat(name)
    rows, columns = np.indices((height, width))
    where = rows // (2 // form.chroma_height(2)), columns // (2 // form.chroma_width(2))
    return [planes[0], *(plane[where] for plane in planes[1:3])]


def rgb_of(name, planes, matrix="bt601", color_range="limited"):
    """Return HWC RGB in 0..1 by ITU-T H.273. Each plane has a sample for every pixel."""
    bits, samples = depth_of(name), np.stack(planes, axis=2).astype(np.float64)
    if re.match("gbr|gray", name):
        return samples[:, :, [2, 0, 1] if len(planes) == 3 else [0, 0, 0]] / (2**bits - 1)
    if color_range == "limited":
        coded = (samples / 2 ** (bits - 8) - (16, 128, 128)) / (219, 224, 224)
    else:
        coded = (samples - (0, 2 ** (bits - 1), 2 ** (bits - 1))) / (2**bits - 1)
    return (coded @ np.linalg.inv(_to_ycbcr(matrix)).T).clip(0, 1)


def nv12_of(name, planes, color_range="limited"):
    """Return Y, and (U, V) averaged over each 2x2 pixels, as 8-bit levels that are not rounded."""
    planes, bits = per_pixel(name, planes), depth_of(name)
    if re.match("gbr|gray", name):
        levels = 255 * rgb_of(name, planes) @ _to_ycbcr("bt601").T + (0, 128, 128)
    elif color_range == "limited":
        levels = np.stack(planes, axis=2) / 2 ** (bits - 8)
    else:
        centred = np.stack(planes, axis=2) - np.array([0, 2 ** (bits - 1), 2 ** (bits - 1)])
        levels = centred * 255 / (2**bits - 1) + (0, 128, 128)
    height, width = planes[0].shape
    uv = [
        [levels[y : y + 2, x : x + 2, 1:].mean((0, 1)) for x in range(0, width, 2)]
        for y in range(0, height, 2)
    ]
    return levels[:, :, 0].clip(0, 255), np.reshape(uv, (len(uv), -1)).clip(0, 255)


def _to_ycbcr(matrix):
    red, _, blue = luma = np.array(LUMA_SHARES[matrix])
    return np.array([luma, ([0, 0, 1] - luma) / (2 - 2 * blue), ([1, 0, 0] - luma) / (2 - 2 * red)])
