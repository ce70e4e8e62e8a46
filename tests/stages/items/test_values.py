import copy
import dataclasses
import pickle

import numpy as np
import pytest

from stages import Format, FrameInfo, Infer, Resize, Tile
from streamkit import Map, Source
from tests.support.media import flat_frame

LIVE = {"wall_time": 1.5, "sender_time": 2.5, "connection": 3}


@pytest.mark.parametrize("first", [Map(copy.copy), Map(lambda f: f.crop((0, 0, 8, 8))), Tile(8, 8)])
async def test_values_and_times_reach_a_models_result(first):
    frame = flat_frame(16, 16, 90, info=FrameInfo(source="a", width=16, height=16, **LIVE))
    tag = Map(lambda f: f.with_values(zone="door", n=1).with_values(n=2))
    pipeline = Source([frame]) | tag | first | Resize(4, 4) | Format() | Infer(np.negative)
    info = pickle.loads(pickle.dumps((await pipeline.collect())[0])).infos[0]
    assert info.values == {"zone": "door", "n": 2}
    assert {name: getattr(info, name) for name in LIVE} == LIVE
    assert frame.info.values == {}


def test_values_cannot_be_changed_and_leave_an_info_hashable():
    info = flat_frame(2, 2, 0).with_values(boxes=np.zeros(4)).info
    with pytest.raises(TypeError):
        info.values["boxes"] = None
    assert copy.deepcopy(info) in {info}


def test_an_info_that_was_pickled_with_fewer_fields_gets_the_defaults():
    info = FrameInfo(source="a", index=4, width=2, height=2)
    names = [each.name for each in dataclasses.fields(info)]
    old = object.__new__(FrameInfo)
    old.__setstate__(info.__getstate__()[: names.index("others") + 1])
    assert (old, old.values, old.connection) == (info, {}, 0)
