import subprocess
import sys

import numpy as np
import pytest

from tests.support.media import ROOT, write_clip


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
