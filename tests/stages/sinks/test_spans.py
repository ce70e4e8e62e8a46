import json

import numpy as np

from stages import Clips, Decode, Format, Infer, JsonLinesSink, NpySink, Resize
from tests.support.media import write_clip

CLIPS = Resize(8, 6, batch_size=3) | Format() | Clips(4, step=3, batch_size=2)
ROWS = [(n, n / 10, [n / 10, (n + 3) / 10]) for n in (0, 3, 6)]


def rows_in(path):
    return [
        (r["index"], r["time"], r["span"]) for r in map(json.loads, path.read_text().splitlines())
    ]


async def test_a_clips_line_has_its_span_and_is_written_once(tmp_path):
    video = write_clip(tmp_path / "a.mp4", frames=11)
    rest = (
        CLIPS
        | Infer(lambda x: x.mean((2, 3, 4)))
        | JsonLinesSink(tmp_path / "a.jsonl", resume=True)
    )
    await (Decode(video, end=0.55) | rest).run()
    assert rows_in(tmp_path / "a.jsonl") == ROWS[:1]
    await (Decode(video) | rest).run()
    assert rows_in(tmp_path / "a.jsonl") == ROWS


async def test_clips_are_stored_as_one_array_with_their_spans(tmp_path):
    clips = Decode(write_clip(tmp_path / "a.mp4", frames=11)) | CLIPS
    await (clips | NpySink(tmp_path / "a.npy", infos=True)).run()
    assert np.array_equal(np.load(tmp_path / "a.npy"), np.concatenate(await clips.collect()))
    assert rows_in(tmp_path / "a.npy.jsonl") == ROWS
