"""The kernels again in plain float64, written from their definitions."""

import math

import numpy as np

LUMA_SHARES = {
    "bt601": (0.299, 0.587, 0.114),
    "bt709": (0.2126, 0.7152, 0.0722),
    "bt2020": (0.2627, 0.6780, 0.0593),
    "smpte240m": (0.212, 0.701, 0.087),
    "fcc": (0.30, 0.59, 0.11),
}


def _filter(x, interpolation, antialias):
    x, a = abs(x), -0.5 if antialias else -0.75
    if interpolation == "bilinear":
        return max(0.0, 1 - x)
    if x <= 1:
        return (a + 2) * x**3 - (a + 3) * x**2 + 1
    return a * x**3 - 5 * a * x**2 + 8 * a * x - 4 * a if x < 2 else 0.0


def _weights(size, count, step, interpolation, antialias):
    """Row i holds the weight of every input in output i."""
    matrix = np.zeros((count, size))
    widening = max(step, 1) if antialias else 1
    for i in range(count):
        centre = min((i + 0.5) * step, size)
        for j in range(math.floor(centre - 2 * widening) - 1, math.ceil(centre + 2 * widening) + 1):
            if 0 <= j < size or not antialias:
                weight = _filter((j + 0.5 - centre) / widening, interpolation, antialias)
                matrix[i, min(max(j, 0), size - 1)] += weight
    return matrix / matrix.sum(axis=1, keepdims=True)


def resize(y, uv, width, height, interpolation="bilinear", antialias=True):
    """Stretch NV12. Chroma moves by the same factor as luma, which matters at odd sizes."""
    steps = y.shape[0] / height, y.shape[1] / width

    def plane(values, rows, columns):
        down = _weights(values.shape[0], rows, steps[0], interpolation, antialias)
        across = _weights(values.shape[1], columns, steps[1], interpolation, antialias)
        return (down @ values.astype(np.float64) @ across.T).clip(0, 255)

    half = (height + 1) // 2, (width + 1) // 2
    chroma = np.stack([plane(uv[:, lane::2], *half) for lane in (0, 1)], axis=2)
    return plane(y, height, width), chroma.reshape(half[0], -1)


def to_rgb(y, uv, matrix="bt601", color_range="limited"):
    """Return HWC RGB in 0..255, by inverting the matrix that defines Y, Cb and Cr."""
    red, green, blue = LUMA_SHARES[matrix]
    luma = np.array([red, green, blue])
    forward = np.array(
        [luma, ([0, 0, 1] - luma) / (2 - 2 * blue), ([1, 0, 0] - luma) / (2 - 2 * red)]
    )
    black, y_span, c_span = (16, 219, 224) if color_range == "limited" else (0, 255, 255)
    rows, columns = np.indices(y.shape) // 2
    coded = [
        (y.astype(np.float64) - black) / y_span,
        (uv[rows, 2 * columns].astype(np.float64) - 128) / c_span,
        (uv[rows, 2 * columns + 1].astype(np.float64) - 128) / c_span,
    ]
    return (np.stack(coded, axis=2) @ np.linalg.inv(forward).T).clip(0, 1) * 255


def largest_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual.astype(np.float64) - expected).max()


def psnr(actual, expected):
    assert actual.shape == expected.shape
    error = np.mean((actual.astype(np.float64) - expected) ** 2)
    return 10 * math.log10(255**2 / max(error, 1e-12))
