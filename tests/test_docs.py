import re
import subprocess
import sys

import pytest

import stages
import streamkit
from streamkit import planning, prometheus, tensor, testing
from tests.support.docs import code_blocks, write_example_clips
from tests.support.media import ROOT

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "block",
    [pytest.param(b, id=f"{page}-{n}") for page in PAGES for n, b in enumerate(code_blocks(page))],
)
def test_every_code_block_runs_and_prints_what_it_says(block, tmp_path):
    write_example_clips(tmp_path)
    command = [sys.executable, "-W", "error", "-c", block]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    for promised in re.findall(r"# prints: (.*)", block):
        assert promised in result.stdout.splitlines()


def test_every_public_name_is_in_the_docs():
    names = [
        n for m in (streamkit, tensor, planning, prometheus, testing, stages) for n in m.__all__
    ]
    text = "".join((ROOT / page).read_text() for page in PAGES)
    assert [n for n in names if not re.search(rf"`{n}\b", text)] == []
