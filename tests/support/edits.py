"""Films whose shots are known, because the ffmpeg program has edited them."""

import numpy as np
from PIL import Image

from tests.support.media import ffmpeg

WIDTH, HEIGHT = 192, 108


def write_scenery(path, seed):
    """Write a picture that is four times as wide as a frame, with detail of every size."""
    chance, size = np.random.default_rng(seed), (4 * WIDTH, 2 * HEIGHT)
    layers = [
        Image.fromarray(chance.integers(0, 256, (rows, 4 * rows, 3), np.uint8)).resize(size)
        for rows in (3, 9, 27, 81)
    ]
    picture = (np.mean(layers, axis=0) - 128) * 1.5 + 118
    Image.fromarray(picture.clip(0, 255).astype(np.uint8)).save(path)
    return path


def view(scene, frames=50, left="n/2", then="null"):
    """Return the filters for a shot of one of the sceneries. The camera drifts by default."""
    crop = f"crop={WIDTH}:{HEIGHT}:x='{left}':y=40"
    return f"[{scene}]{crop},trim=end_frame={frames},format=yuv420p,{then},setsar=1,settb=1/25"


def write_edit(path, *shots, join=None, after="null", options=()):
    """Put the shots one after another, or through the filter `join`. A tone rises meanwhile."""
    inputs = []
    for seed in range(4):
        scenery = path.parent / f"scenery-{seed}.bmp"
        inputs += "-loop", 1, "-i", scenery if scenery.exists() else write_scenery(scenery, seed)
    inputs += "-f", "lavfi", "-i", "aevalsrc=0.5*sin(300*t*t):s=8000"
    graph = "".join(f"{shot}[s{n}];" for n, shot in enumerate(shots))
    graph += "".join(f"[s{n}]" for n in range(len(shots))) + (join or f"concat={len(shots)}")
    coding = "-r", 25, "-shortest", "-preset", "veryfast", "-crf", 18, "-threads", 1, *options
    ffmpeg(
        "-y",
        *inputs,
        "-filter_complex",
        f"{graph},{after}[v]",
        "-map",
        "[v]",
        "-map",
        "4",
        *coding,
        path,
    )
    return path
