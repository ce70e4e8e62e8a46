import numpy as np
import pytest

from stages import Decode, Format, Frame, Resize, Tile
from streamkit import ArgumentError, Source
from tests.support.media import flat_frame, noise_frame, write_clip


@pytest.mark.parametrize(
    ("size", "overlap", "lefts", "tops"),
    [
        ((100, 40), 0, [0, 40, 60], [0, 20]),
        ((100, 40), 10, [0, 30, 60], [0, 10, 20]),
        ((81, 21), 0, [0, 40], [0]),
        ((7, 45), 2, [0], [0, 18, 24]),
    ],
)
async def test_tiles_cover_the_frame_with_its_own_colours(size, overlap, lefts, tops):
    source = Source([noise_frame(*size)])
    (whole,) = await (source | Format()).collect()
    tiles = await (source | Tile(40, 20, overlap=overlap) | Format()).collect()
    corners = [tile.infos[0].geometry.to_source([0, 0]).astype(int).tolist() for tile in tiles]
    assert corners == [[left, top] for top in tops for left in lefts]
    covered = np.zeros(size[::-1], bool)
    for tile, (left, top) in zip(tiles, corners, strict=True):
        place = slice(top, top + tile.height), slice(left, left + tile.width)
        assert np.array_equal(tile.array[0], whole.array[0][place])
        covered[place] = True
    assert covered.all()


async def test_a_box_found_on_a_letterboxed_tile_maps_back_to_the_frame():
    y = np.full((300, 500), 16, np.uint8)
    y[210:250, 340:400] = 235
    stages = Tile(200, 120, overlap=40) | Resize(100, 100, fit="letterbox") | Format(color="gray")
    boxes = []
    for batch in await (Source([Frame(y, flat_frame(500, 300, 0).uv)]) | stages).collect():
        rows, columns = np.nonzero(batch.array[0, ..., 0] > 0.5)
        if len(rows) == 20 * 30:
            box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            boxes += batch.infos[0].geometry.to_source([box]).tolist()
    assert boxes == [[340, 210, 400, 250]] * 2


async def test_decoded_frames_are_tiled_without_a_copy(tmp_path):
    pipeline = Decode(write_clip(tmp_path / "a.mp4", 2), keep_frame=True) | Tile(32, 48)
    tiles = await pipeline.collect()
    assert [(tile.info.index, tile.uv.shape) for tile in tiles] == [
        (n, (24, 32)) for n in (0, 0, 1, 1)
    ]
    assert all(np.shares_memory(tile.y, tile.info.frame.y) for tile in tiles)


@pytest.mark.parametrize(
    "bad", [{"width": 31}, {"overlap": 3}, {"overlap": 32}, {"height": 0}], ids=str
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(ArgumentError, match=rf"^Tile: {next(iter(bad))} must"):
        Tile(**{"width": 32, "height": 32, **bad})
