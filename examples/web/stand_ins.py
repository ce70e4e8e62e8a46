"""Videos that stand in for cameras. They show drawings of things that DETR knows."""

import math

from PIL import Image, ImageDraw

from stages import Synthetic, VideoSink
from streamkit import Map

SIZE, SECONDS, HORIZON, RADIUS = (640, 360), 30, 270, 75


def stop_sign(pen, x, y):
    pen.line((x, y, x, HORIZON + 40), "dimgray", 8)
    pen.regular_polygon((x, y, RADIUS), 8, fill="white")
    pen.regular_polygon((x, y, RADIUS - 5), 8, fill="#c01018")
    pen.text((x, y), "STOP", "white", anchor="mm", font_size=44, stroke_width=1)


def clock(pen, x, y):
    def towards(hour, share):
        angle = hour * math.pi / 6
        return x + share * RADIUS * math.sin(angle), y - share * RADIUS * math.cos(angle)

    pen.line((x, y, x, HORIZON + 40), "black", 8)
    pen.ellipse((x - RADIUS, y - RADIUS, x + RADIUS, y + RADIUS), "ivory", "black", 6)
    for hour in range(1, 13):
        pen.text(towards(hour, 0.75), str(hour), "black", anchor="mm", font_size=17)
    pen.line([towards(10, 0.4), (x, y), towards(2, 0.62)], "black", 4)


def write_stand_in(path, things):
    """Write a video in which `things` glide from side to side, and end where they began."""

    def draw(frame):
        pen = ImageDraw.Draw(image := Image.new("RGB", SIZE, "skyblue"))
        pen.rectangle((0, HORIZON, *SIZE), "olivedrab")
        sway = 130 * math.cos(2 * math.pi * frame.info.time / SECONDS)
        for n, thing in enumerate(things):
            thing(pen, SIZE[0] / 2 + sway + 180 * (n - (len(things) - 1) / 2), 150)
        return frame.with_rgb(image)

    sink = VideoSink(path, options={"preset": "ultrafast", "g": 8})
    (Synthetic(*SIZE, seconds=SECONDS, fps=8) | Map(draw) | sink).run_blocking()
    return path


def write_stand_ins(folder):
    scenes = {"junction": [stop_sign], "square": [clock]}
    scenes |= {"station": [clock, stop_sign], "street": [stop_sign, stop_sign]}
    return [write_stand_in(folder / f"{name}.mp4", things) for name, things in scenes.items()]
