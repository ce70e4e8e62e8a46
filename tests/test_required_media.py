import os
import subprocess
import sys

import pytest

from tests.support import ROOT

TESTS = """
import pytest
from tests.support.media import real_video

def test_absent(): real_video("absent.mp4")
def test_lacks_a_program(): real_video("present.mp4"), pytest.skip("no program")
def test_present(): real_video("present.mp4")
def test_unrelated(): pytest.skip("no video is needed")
"""


@pytest.mark.parametrize(
    ("flags", "status", "summary"),
    [([], 0, "1 passed, 3 skipped"), (["--require-media"], 1, "2 failed, 1 passed, 1 skipped")],
)
def test_skipping_a_real_video_fails_only_on_request(tmp_path, flags, status, summary):
    (tmp_path / "present.mp4").touch()
    (tmp_path / "test_it.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.conftest", tmp_path, *flags]
    variables = os.environ | {"STREAMKIT_MEDIA": str(tmp_path), "PYTEST_ADDOPTS": ""}
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert result.returncode == status, result.stdout
    assert summary in result.stdout
