"""Splices videos of one shot each into films whose boundaries are known.

A film has cuts, fades through black or white, and dissolves. Some of its shots have a flash or a
fast pan. A fade's boundary is its blankest frame, and a dissolve's is the first frame that has more
of the new shot than of the old.
"""

import json
import random
import subprocess
from pathlib import Path

import cv2
import numpy as np

from stages import Resize, VideoReader

WIDTH, HEIGHT, FPS = 640, 360, 25


def films_of(videos, folder, count, shots=40):
    """Return the path of each film, and its (frame, kind) for each boundary. They are made once."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    films = []
    for seed in range(count):
        path = Path(folder, f"film-{seed}.mp4")
        if not (truth := path.with_suffix(".json")).exists():
            truth.write_text(json.dumps(write_film(path, videos, shots, random.Random(seed))))
        films.append((path, json.loads(truth.read_text())))
    return films


def write_film(path, videos, shots, chance):
    """The film is coded with x264's own choice of keyframes, and has a tone for its sound."""
    pictures = f"-f rawvideo -pix_fmt rgb24 -s {WIDTH}x{HEIGHT} -r {FPS} -i -"
    rest = "-f lavfi -i sine=r=48000 -shortest -preset veryfast -pix_fmt yuv420p -y"
    command = ["ffmpeg", "-v", "error", *pictures.split(), *rest.split(), path]
    boundaries, written, video, shot = [], 0, None, None
    with subprocess.Popen(command, stdin=subprocess.PIPE) as encoder:
        for _ in range(shots):
            video = chance.choice([other for other in videos if other != video])
            following = shot_of(video, chance)
            if shot is not None:
                kind, length = chance.choice(["cut"] * 3 + ["fade", "dissolve"]), 0
                if kind == "fade":
                    fade(shot, following, chance)
                elif kind == "dissolve":
                    shot, length = dissolve(shot, following, chance)
                encoder.stdin.write(shot)
                written += len(shot)
                boundaries.append((written + length // 2, kind))
            shot = following
        encoder.stdin.write(shot)
    return boundaries


def shot_of(video, chance):
    """A short video is played back and forth."""
    length, pans = chance.randint(60, 120), chance.random() < 0.25
    zoom = chance.uniform(2.2, 3) if pans else chance.uniform(1, 1.8)
    size = round(WIDTH * zoom), round(HEIGHT * zoom)
    with VideoReader(video, transform=Resize(*size, fit="crop"), on_damage="skip") as reader:
        last = len(reader) - 1
        places = np.arange(length) + chance.randint(0, max(0, last - length))
        frames = reader.frames(last - abs(places % (2 * last) - last)).array
    room = size[0] - WIDTH
    left, top = np.full(length + 1, chance.randint(0, room)), chance.randint(0, size[1] - HEIGHT)
    if pans:  # It crosses from one side to the other, at up to a third of the picture a frame.
        progress = (np.arange(length + 1) - chance.randint(15, length - 35)) / chance.randint(8, 20)
        left = (room * (1 - np.cos(np.pi * progress.clip(0, 1))) / 2).round().astype(int)
    shot = np.empty((length, HEIGHT, WIDTH, 3), np.uint8)
    step = chance.choice([1, -1])
    for n, frame in enumerate(frames):
        view = frame[top : top + HEIGHT, left[n] : left[n] + WIDTH][:, ::step]
        shot[n] = cv2.blur(view, (1 + (left[n + 1] - left[n]) // 2, 1))  # The shutter is half open.
    if chance.random() < 0.25:
        start, strength = chance.randint(15, length - 20), chance.uniform(0.4, 1.2)
        for n in range(chance.randint(1, 4)):
            light = strength * 0.6**n
            shot[start + n] = cv2.convertScaleAbs(shot[start + n], None, 1 + 2 * light, 150 * light)
    return shot


def fade(before, after, chance):
    blank = np.full_like(after[0], chance.choice([0, 0, 0, 255]))
    for frames, first in ((before[::-1], 1), (after, 0)):
        length = chance.randint(5, 15)
        for n in range(length):
            share = min(1, (n + first) / length)
            frames[n] = cv2.addWeighted(frames[n], share, blank, 1 - share, 0)


def dissolve(before, after, chance):
    """Mix the end of `before` into `after`. Return the rest of it, and how many are mixed."""
    length = 2 * chance.randint(3, 14)
    for n in range(length):
        share = (n + 0.5) / length
        after[n] = cv2.addWeighted(after[n], share, before[n - length], 1 - share, 0)
    return np.ascontiguousarray(before[:-length]), length
