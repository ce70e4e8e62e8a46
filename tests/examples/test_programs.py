import json
import subprocess
import sys

import av
import numpy as np
import pytest

from tests.support import ROOT
from tests.support.extras import require
from tests.support.media import write_clip, write_colours
from tests.support.models import COLOURS, write_folder

pytestmark = pytest.mark.slow


def example(name, *arguments, cwd):
    command = [sys.executable, ROOT / "examples" / name, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


@pytest.mark.parametrize("name", [path.name for path in (ROOT / "examples").glob("*.py")])
def test_help(name, tmp_path):
    assert example(name, "--help", cwd=tmp_path).stdout.startswith("usage:")


def test_video_to_tensors_on_generated_clips(tmp_path):
    result = example("video_to_tensors.py", "--size", 32, "--fpga", cwd=tmp_path)
    assert np.load(tmp_path / "out/tensors.npy").shape == (150, 32, 32, 16)
    assert "150/150" in result.stderr
    assert "bottleneck: " in result.stdout


def test_video_to_tensors_on_one_video_and_on_bad_input(tmp_path):
    write_clip(tmp_path / "my clip.mp4", frames=9)
    assert example("video_to_tensors.py", "my clip.mp4", cwd=tmp_path).returncode == 0
    for arguments, message in [(["my clip.mp4"], "exists"), (["no.mp4", "--overwrite"], "no such")]:
        result = example("video_to_tensors.py", *arguments, cwd=tmp_path)
        assert (result.returncode, message in result.stderr) == (1, True)
        assert "Traceback" not in result.stderr
    assert np.load(tmp_path / "out/tensors.npy").shape == (9, 224, 224, 6)


def test_camera_capacity(tmp_path):
    """A model that takes 30 ms for any batch serves one batch in each 40 ms frame period."""
    costs = "--batch-ms", 30, "--frame-ms", 0
    result = example("camera_capacity.py", *costs, "--most", 3, "--seconds", 2, cwd=tmp_path)
    assert "batch 1: 1 cameras\nbatch 2: 2 cameras\nbatch 4: 3 cameras" in result.stdout
    assert "3 1080p cameras fit the mlu profile, at batch size 4" in result.stdout
    assert (tmp_path / "out/camera_capacity.png").read_bytes().startswith(b"\x89PNG")


RED, BLUE = (200, 20, 20), (20, 20, 200)


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_classify_video(tmp_path):
    write_colours(tmp_path / "a.mp4", [RED] * 5 + [BLUE] * 5)
    model = ["--model", write_folder(tmp_path / "tiny")]
    result = example("classify_video.py", "a.mp4", *model, "--report", "r.html", cwd=tmp_path)
    assert "bottleneck: " in result.stdout, result.stderr
    rows = records(tmp_path / "labels.jsonl")
    assert [(row["frame"]["time"], row["labels"][0]["label"]) for row in rows] == [
        (n / 10, "red" if n < 5 else "blue") for n in range(10)
    ]
    assert "Infer: queue 1" in (tmp_path / "r.html").read_text(encoding="utf-8")
    assert (tmp_path / "r.trace.json").exists()
    result = example("classify_video.py", "no.mp4", *model, "--overwrite", cwd=tmp_path)
    assert ("no such file" in result.stderr, "Traceback" in result.stderr) == (True, False)


def test_detect_objects_draws_on_the_original_frames(tmp_path):
    require("supervision")
    write_colours(tmp_path / "a.mp4", [BLUE] * 3, size=(400, 200))
    model = ["--model", write_folder(tmp_path / "tiny", detects=True)]
    result = example("detect_objects.py", "a.mp4", *model, "--size", 64, 64, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    with av.open(str(tmp_path / "boxes.mp4")) as container:
        pictures = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    assert [picture.shape for picture in pictures] == [(200, 400, 3)] * 3
    rows, columns = np.nonzero(pictures[2][..., 1] > pictures[2][..., 0] + 80.0)
    box = [columns.min(), rows.min(), columns.max(), rows.max()]
    assert box == pytest.approx([100, 50, 300, 150], abs=2)  # The line straddles the edge.


def test_fuse_views(tmp_path):
    write_colours(tmp_path / "a.mp4", [(150, 140, 0)] * 10)
    write_colours(tmp_path / "b.mp4", [(0, 140, 150)] * 25, rate=25)
    model = ["--model", write_folder(tmp_path / "tiny")]
    result = example("fuse_views.py", "a.mp4", "b.mp4", *model, "--size", 32, cwd=tmp_path)
    assert "device_to_host=1" in result.stdout, result.stderr
    rows = records(tmp_path / "fused.jsonl")
    assert [row["label"] for row in rows] == [COLOURS[1]] * 2  # which neither view shows most
    assert [(view["source"], view["time"]) for view in rows[1]["views"]] == [
        ("a.mp4", 0.5),
        ("b.mp4", 0.52),
    ]
