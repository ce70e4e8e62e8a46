"""Videos with numbered frames and beeps, and what other programs find in them."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support.media import ffmpeg

RATE, BITS = 25, 12
CLOSED = ["-g", 25, "-bf", 2, "-b_strategy", 0, "-sc_threshold", 0]


def picture(n, size=(96, 64)):
    """Each of twelve upright bars shows one bit of `n`. The corner below the first is red."""
    bars = np.where(n >> np.arange(BITS) & 1, 220, 30).astype(np.uint8)
    rgb = np.tile(bars.repeat(size[0] // BITS)[None, :, None], (size[1], 1, 3))
    rgb[-size[1] // 4 :, : size[0] // 4] = (200, 40, 40)
    return rgb


def number_in(gray):
    bars = gray[2 : len(gray) // 2].reshape(-1, BITS, gray.shape[1] // BITS).mean((0, 2))
    return int((bars > 125) @ (1 << np.arange(BITS)))


def has_beep(n):
    return n % 7 == 3


def sound(frames, rate=48000, channels=1, first=0):
    """A beep of 20 ms begins with each frame that `has_beep`."""
    samples, length = np.zeros(frames * rate // RATE, np.float32), rate // 50
    beep = 0.8 * np.hanning(length) * np.sin(np.arange(length) * 2 * np.pi * 1000 / rate)
    for n in range(frames):
        if has_beep(first + n):
            samples[n * rate // RATE :][:length] = beep
    return np.tile(samples, (channels, 1))


def write_film(
    path, frames=100, audio="aac", more=CLOSED, size=(96, 64), rate=48000, channels=1, first=0
):
    """The ffmpeg program makes it, at 25 frames a second."""
    pictures, samples = Path(f"{path}.rgb"), Path(f"{path}.f32")
    pictures.write_bytes(b"".join(picture(first + n, size).tobytes() for n in range(frames)))
    samples.write_bytes(sound(frames, rate, channels, first).T.tobytes())
    inputs = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", "{}x{}".format(*size), "-i", pictures]
    if audio:
        inputs += ["-f", "f32le", "-ar", rate, "-ac", channels, "-i", samples, "-c:a", audio]
    video = [] if Path(path).suffix == ".webm" else ["-c:v", "libx264"]
    ffmpeg(*inputs, *video, "-pix_fmt", "yuv420p", "-threads", 1, *more, path)
    pictures.unlink()
    samples.unlink()
    return path


def facts(path):
    """Return what ffprobe says of the file, its video and any sound."""
    command = ["ffprobe", "-v", "error", "-of", "json", "-show_streams", "-show_format", path]
    found = json.loads(subprocess.check_output(command))
    return {"file": found["format"], **{each["codec_type"]: each for each in found["streams"]}}


def _strictly(path, *arguments):
    command = ["ffmpeg", "-v", "error", "-nostdin", "-copyts", "-i", path, *arguments, "-"]
    result = subprocess.run(list(map(str, command)), capture_output=True)
    faults = [line for line in result.stderr.splitlines() if b"mmco: unref short" not in line]
    assert (result.returncode, faults) == (0, []), result.stderr
    return result.stdout


def watch(path):
    """Return the time of each frame that the ffmpeg program shows, by its number."""
    times, pictures = Path(f"{path}.times"), ["-an", "-fps_mode", "passthrough"]
    stamps = [*pictures, "-enc_time_base", "1:90000", "-y", "-f", "framecrc", times]
    raw = _strictly(
        path,
        *stamps,
        *pictures,
        "-enc_time_base",
        "1:90000",
        "-s",
        "96x64",
        "-f",
        "rawvideo",
        "-pix_fmt",
        "gray",
    )
    lines = [line.split(",") for line in times.read_text().splitlines() if line[0] != "#"]
    times.unlink()
    numbers = map(number_in, np.frombuffer(raw, np.uint8).reshape(-1, 64, 96))
    shown = {n: int(line[2]) / 90000 for n, line in zip(numbers, lines, strict=True)}
    assert len(shown) == len(lines)
    return shown


def listen(path):
    """Return when each beep begins, by the ffmpeg program."""
    timing = "aresample=8000:async=1:min_hard_comp=0.002:first_pts=0"
    raw = _strictly(path, "-vn", "-af", f"pan=mono|c0=c0,{timing}", "-f", "f32le")
    energy = np.frombuffer(raw, np.float32) ** 2
    loud = np.flatnonzero(energy > 0.01)
    groups = np.split(loud, np.flatnonzero(np.diff(loud) > 200) + 1) if loud.size else []
    return [np.average(group, weights=energy[group]) / 8000 - 0.01 for group in groups]


def assert_plays(path, numbers, *, with_sound=True, step=1):
    """It shows just these frames, evenly from 0, and each beep is within 5 ms of its frame."""
    shown, numbers = watch(path), list(numbers)
    assert list(shown) == numbers
    assert [*shown.values()] == pytest.approx(
        [n * step / RATE for n in range(len(numbers))], abs=0.001
    )
    assert ("audio" in facts(path)) == with_sound
    if with_sound:
        passed = [n + k for n in numbers for k in range(step)]
        expected = [place / RATE for place, n in enumerate(passed) if has_beep(n)]
        # Old versions of ffmpeg play all of the last packet, even where the file says not to.
        heard = [time for time in listen(path) if time < len(passed) / RATE - 0.005]
        assert heard == pytest.approx(expected, abs=0.005)


def by_opencv(path):
    """Return the frames' numbers and their rate."""
    cv2 = pytest.importorskip("cv2")
    capture, numbers = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1]), []
    while (frame := capture.read()[1]) is not None:
        numbers.append(number_in(frame[:, :, 1]))
    rate = capture.get(cv2.CAP_PROP_FPS)
    capture.release()
    return numbers, rate


def raw_frames(path, pixel_format, dtype=np.uint8):
    raw = _strictly(
        path, "-an", "-fps_mode", "passthrough", "-f", "rawvideo", "-pix_fmt", pixel_format
    )
    return np.frombuffer(raw, dtype)
