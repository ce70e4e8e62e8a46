import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.examples.test_programs import BLUE, RED, records
from tests.support import ROOT
from tests.support.media import ffmpeg, write_colours
from tests.support.models import write_folder
from tests.support.web import wait_for

pytestmark = pytest.mark.slow
GREEN = (20, 200, 20)

# This is the example, with an ear for beeps in place of Whisper. It tells of each window that it
# hears and each thumbnail that it makes, and goes on from those only when it is answered.
PROGRAM = """
import sys
import numpy as np
import index_scenes

def step(*words):
    print("step", *words, flush=True)
    sys.stdin.readline()

def hear_beeps(samples):
    step("window")
    is_loud = np.abs(samples[: len(samples) // 160 * 160]).reshape(-1, 160).max(1) > 0.2
    edges = np.flatnonzero(np.diff(is_loud, prepend=False, append=False)) / 100
    return [(start, end, "beep") for start, end in edges.reshape(-1, 2).tolist()]

def write_thumbnail(video, time, path, write=index_scenes.write_thumbnail):
    step("thumbnail", time)
    write(video, time, path)

index_scenes.load_whisper = lambda name: hear_beeps
index_scenes.write_thumbnail = write_thumbnail
index_scenes.main()
"""


@pytest.fixture
def folder(tmp_path):
    """a.mkv has 70 seconds. Its sound begins 2 seconds late, and beeps at 3, 29.5 and 65."""
    (tmp_path / "in" / "deeper").mkdir(parents=True)
    colours = [RED] * 40 + [BLUE] * 60 + [GREEN] * 60 + [BLUE] * 80 + [RED] * 40
    pictures = write_colours(tmp_path / "pictures.mp4", colours, rate=4)
    beeps = "+".join(f"between(t,{start - 2},{start - 1})" for start in (3, 29.5, 65))
    sound = "-itsoffset", 2, "-f", "lavfi", "-i", f"aevalsrc='sin(3000*t)*({beeps})':d=68:s=8000"
    ffmpeg("-i", pictures, *sound, "-c:v", "copy", "-c:a", "pcm_s16le", tmp_path / "in" / "a.mkv")
    write_colours(tmp_path / "in" / "deeper" / "b.mp4", [BLUE] * 5 + [GREEN] * 5)
    (tmp_path / "in" / "bad.mp4").write_text("no video")
    write_folder(tmp_path / "tiny")
    return tmp_path


def index(folder, *arguments, kill_at=None):
    """Return its steps, its exit status and its errors."""
    code = f"import sys; sys.path.append({str(ROOT / 'examples')!r})\n{PROGRAM}"
    command = [sys.executable, "-c", code, "in", "--model", "tiny", *arguments]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    steps = []
    with subprocess.Popen(command, cwd=folder, text=True, bufsize=1, **pipes) as process:
        for line in process.stdout:
            if line.startswith("step"):
                steps.append(line[5:].strip())
                if kill_at is not None and kill_at(steps):
                    process.kill()
                else:
                    print(file=process.stdin)
        return steps, process.wait(), process.stderr.read()


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def has_rows(path, count):
    wait_for(lambda: path.exists() and path.read_bytes().count(b"\n") == count)
    return True


def test_an_index_that_is_killed_twice_ends_as_one_that_never_was(folder):
    _, status, errors = index(folder, "--output", "whole")
    assert (status, errors.count("failed: "), "bad.mp4" in errors) == (1, 1, True), errors
    scenes = records(folder / "whole" / "scenes.jsonl")
    assert [(scene["source"], scene["time"], scene["end"]) for scene in scenes] == [
        *(("a.mkv", *span) for span in [(0, 10), (10, 25), (25, 40), (40, 60), (60, 70)]),
        *(("deeper/b.mp4", *span) for span in [(0, 0.5), (0.5, 1)]),
    ]
    for scene, colour in zip(scenes, [RED, BLUE, GREEN, BLUE, RED, BLUE, GREEN], strict=True):
        assert np.argmax(scene["embedding"]) == np.argmax(colour)
        with Image.open(folder / "whole" / scene["thumbnail"]) as thumbnail:
            assert thumbnail.size == (320, 160)
            assert thumbnail.getpixel((9, 9)) == pytest.approx(colour, abs=6)
    said = [(n, p["start"], p["end"]) for n, scene in enumerate(scenes) for p in scene["speech"]]
    assert np.allclose(said, [(0, 3, 4), (2, 29.5, 30.5), (4, 65, 66)], atol=0.02)

    own = folder / "index" / "videos" / "a.mkv"
    speech, cuts = own / "speech.jsonl.partial", own / "scenes.jsonl.partial"
    assert index(folder, kill_at=lambda steps: len(steps) == 3 and has_rows(speech, 2))[1] == -9
    steps, status, _ = index(folder, kill_at=lambda s: s[-1].endswith("50.0") and has_rows(cuts, 3))
    assert (steps.count("window"), status) == (2, -9)
    with cuts.open("a") as file:
        file.write('{"source": "a.m')  # as if it had been killed in the middle of a line
    steps, _, _ = index(folder)
    assert steps == [f"thumbnail {time}" for time in (50.0, 65.0, 0.25, 0.75)]
    assert files_in(folder / "index") == files_in(folder / "whole")

    steps, status, errors = index(folder, "--longest", "1")
    assert (steps, status, "begun with other settings" in errors) == ([], 1, True)
    assert json.loads((folder / "index" / "settings.json").read_bytes())["longest"] == 60
