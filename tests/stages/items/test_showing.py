"""What a notebook shows, judged by an HTML parser and by Pillow."""

import base64
import io
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from stages import Clips, Decode, Detections, Format, Frame, FrameInfo, Resize, VideoReader
from streamkit import Device, Source
from tests.support.media import ffmpeg

NAME = '<script>alert("$x$")</script>&'
LEFT, RIGHT = (220, 40, 30), (20, 60, 200)


class Shown(HTMLParser):
    def __init__(self, item):
        super().__init__()
        self.tags, self.pictures, self.text = [], [], ""
        self.feed(item._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, attributes := dict(attributes)))
        if url := attributes.get("src") or attributes.get("href"):
            data = base64.b64decode(url.removeprefix("data:image/jpeg;base64,"))
            self.pictures.append(np.asarray(Image.open(io.BytesIO(data))).astype(int))

    def handle_data(self, data):
        self.text += data

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def two_colours(time=0.0, width=1280, height=720, **more):
    rgb = np.full((height, width, 3), LEFT, np.uint8)
    rgb[:, width // 2 :] = RIGHT
    info = FrameInfo(source=NAME, time=time, width=width, height=height, **more)
    return Frame.from_rgb(rgb, info=info)


def assert_has_both_colours(picture):
    assert abs(picture[4, 4] - LEFT).max() < 8
    assert abs(picture[-4, -4] - RIGHT).max() < 8


@pytest.mark.parametrize(("aspect", "shape"), [(1, (360, 640, 3)), (2, (180, 640, 3))])
def test_a_frame_is_its_picture_in_its_shown_shape(aspect, shape):
    shown = Shown(two_colours(pixel_aspect=aspect))
    assert shown.pictures[0].shape == shape
    assert_has_both_colours(shown.pictures[0])
    assert NAME in shown.text
    assert not shown.all("script")


@pytest.mark.parametrize(
    "after",
    [
        None,
        Format(),
        Format(layout="nchw", dtype="uint8", align=4),
        Format(dtype="uint16"),
        Format(layout="nchw") | Clips(20, layout="ncthw", batch_size=2),
    ],
)
def test_a_batch_is_sixteen_pictures_from_its_first_to_its_last(after):
    pipeline = Source([two_colours(n, 64, 32) for n in range(40)]) | Resize(32, 32, batch_size=40)
    (batch,) = (pipeline if after is None else pipeline | after).collect_blocking()
    shown = Shown(batch)
    assert len(shown.pictures) == 16
    assert_has_both_colours(shown.pictures[-1])
    assert "0.00 s3.00 s" in shown.text
    assert shown.text.endswith("39.00 s")
    assert not Shown(batch[:0]).pictures


def test_normalised_tensors_are_stretched_to_be_seen():
    prepare = Format(color="gray", mean=0.3, std=0.01)
    shown = Shown((Source([two_colours()]) | prepare).collect_blocking()[0])
    assert "shown from -" in shown.text
    assert abs(shown.pictures[0][4, [4, -4], 0] - (255, 0)).max() < 4


async def test_a_batch_on_a_card_shows_only_its_text():
    pipeline = Source([two_colours()]) | Resize(32, 32)
    for each in (pipeline, pipeline | Format()):
        async with each.open(Device("mlu"), keep_on_device=True) as run:
            assert [batch._repr_html_() async for batch in run] == [None]


def test_detections_are_drawn_on_their_frame():
    frame = two_colours()
    found = Detections(
        np.array([[100, 200, 300, 400]], np.float32),
        np.array([0.9], np.float32),
        np.array([1]),
        (NAME,),
        replace(frame.info, frame=frame),
        keypoints=np.array([[[120, 220, 0.9], [0, 0, 0.1]]], np.float32),
        box_masks=(np.ones((200, 200), bool),),
    )
    shown = Shown(found)
    assert shown.all("polygon")[0]["points"] == "50.0,100.0 150.0,100.0 150.0,200.0 50.0,200.0"
    assert [(each["cx"], each["cy"]) for each in shown.all("circle")] == [("60.0", "110.0")]
    assert_has_both_colours(shown.pictures[0])
    assert abs(shown.pictures[0][150, 100] - LEFT).max() > 50
    assert f"{NAME}: 0.90" in shown.text
    assert not shown.all("script")
    assert "keep_frame=True" in Shown(replace(found, info=frame.info)).text


def test_a_reader_is_its_facts_and_a_contact_sheet(tmp_path):
    path = tmp_path / "a.mp4"
    ffmpeg("-f", "lavfi", "-i", "testsrc2=s=640x360:r=10:d=5", "-movflags", "faststart", path)
    with VideoReader(path, name=NAME, transform=Format(mean=0.5)) as video:
        shown = Shown(video)
    assert [picture.shape for picture in shown.pictures] == [(108, 192, 3)] * 8
    last = Image.fromarray(Decode(path).collect_blocking()[-1].to_rgb()).resize((192, 108))
    assert abs(shown.pictures[-1] - last).mean() < 6
    assert all(part in shown.text for part in (NAME, "4.90 s", "frame_count50", "codech264"))
    assert not shown.all("script")
    assert video._repr_html_() is None
    with VideoReader(path.read_bytes()[:-20_000]) as video:
        assert "cut short" in Shown(video).text
