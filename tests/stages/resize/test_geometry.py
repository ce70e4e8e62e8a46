"""What is found on a tensor maps back to the upright source frame."""

import numpy as np
import pytest
from PIL import Image

from stages import Decode, Format, Frame, Resize, Tile
from streamkit import ArgumentError, FlatMap, Source, Unbatch
from tests.support.media import flat_frame, noise_frame

BOX = [130, 100, 170, 150]


def bright_box(picture):
    rows, columns = np.nonzero(picture > 127)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.fixture
def photo(tmp_path):
    """Stored on its side. Upright, it is 240x320 with a white box."""
    image, exif = Image.new("RGB", (240, 320)), Image.Exif()
    image.paste("white", BOX)
    exif[0x0112] = 6
    image.rotate(90, expand=True).save(tmp_path / "a.jpg", exif=exif, quality=98)
    return tmp_path / "a.jpg"


@pytest.mark.parametrize("fit", ["stretch", "letterbox", "crop"])
@pytest.mark.parametrize("tiled", [False, True])
async def test_a_box_maps_back(photo, fit, tiled):
    source = Decode(photo) | Tile(160, 120, overlap=80) if tiled else Decode(photo)
    batches = await (source | Resize(201, 173, fit=fit) | Format(dtype="uint8")).collect()
    found = [
        batch.infos[0].geometry.to_source(bright_box(batch.array[0, ..., 0]))
        for batch in batches
        if batch.array.max() > 127
    ]
    assert min(abs(box - BOX).max() for box in found) <= 1


async def test_regions_are_cropped_and_batched_for_a_second_model(photo):
    def regions(row):
        (info,) = row.infos
        box = info.geometry.to_source(bright_box(row.array[0, ..., 0]))
        return [info.frame.crop(box + np.array([-1, -1, 1, 1]) * margin) for margin in (7, 20, 999)]

    first = Resize(96, 96, fit="letterbox") | Format(dtype="uint8") | Unbatch()
    second = Resize(128, 128, fit="letterbox", batch_size=4) | Format(dtype="uint8")
    (batch,) = await (Decode(photo, keep_frame=True) | first | FlatMap(regions) | second).collect()
    assert len(batch) == 3
    assert batch.infos[2].region == (0, 0, 240, 320)
    for picture, info in zip(batch.array, batch.infos, strict=True):
        assert abs(info.geometry.to_source(bright_box(picture[..., 0])) - BOX).max() <= 2


@pytest.mark.parametrize(
    ("box", "taken"),
    [
        ((2, 4, 10, 8), (2, 4, 10, 8)),
        ((3.5, 1, 6.1, 2), (2, 0, 8, 2)),
        ((-5, -5, 99, 99), (0, 0, 21, 13)),
        ((20.5, 12.5, 21, 13), (20, 12, 21, 13)),
        ((4, 4, 4, 4), (4, 4, 6, 6)),
    ],
)
def test_a_crop_is_a_view_with_even_edges(box, taken):
    frame, (left, top, right, bottom) = noise_frame(21, 13), taken
    crop = frame.crop(box)
    assert crop.info.region == taken
    assert np.shares_memory(crop.y, frame.y)
    assert np.array_equal(crop.y, frame.y[top:bottom, left:right])
    assert np.array_equal(crop.uv, frame.uv[top // 2 : (bottom + 1) // 2, left : right + right % 2])
    assert Frame(crop.y, crop.uv).crop((0, 0, 1, 1)).y[0, 0] == frame.y[top, left]
    assert crop.crop((0, 0, 99, 99)).info.region == taken


@pytest.mark.parametrize(
    "box", [(30, 0, 40, 5), (5, 5, 4, 9), (-9, 0, -3, 4), (1, 2, 3), (0, 0, np.nan, 4)]
)
def test_a_box_with_no_pixel_is_refused(box):
    with pytest.raises(ArgumentError, match=r"^crop: "):
        noise_frame(21, 13).crop(box)


async def test_the_border_of_a_letterboxed_crop_is_black():
    crop = flat_frame(64, 64, 120, 240, 20).crop((10, 20, 30, 30))
    (batch,) = await (Source([crop]) | Resize(20, 20, fit="letterbox") | Format()).collect()
    assert np.flatnonzero(batch.array[0].any(axis=(1, 2))).tolist() == list(range(5, 15))
