import importlib.util
import re
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.support.cluster import private_environment
from tests.support.docs import PAGES, code_blocks, write_example_clips
from tests.support.extras import require


def case(page, number, block):
    marks = [pytest.mark.slow] * (page != "README.md")
    return pytest.param(block, id=f"{page}-{number}", marks=marks)


@pytest.mark.parametrize(
    "block", [case(page, *each) for page in PAGES for each in enumerate(code_blocks(page))]
)
def test_every_code_block_runs_and_prints_what_it_says(block, tmp_path):
    write_example_clips(tmp_path)
    result = run(block, tmp_path)
    assert result.returncode == 0, result.stderr
    for promised in re.findall(r"# prints: (.*)", block):
        assert promised in result.stdout.splitlines()


def run(block, folder):
    how = {"cwd": folder, "capture_output": True, "text": True}
    if "stages.ray" in block:  # Ray logs and warns as it likes
        with private_environment():
            return subprocess.run([sys.executable, "-c", block], **how)
    if "stages.torch" in block and not importlib.util.find_spec("torch"):
        pytest.skip("torch is not installed")
    if "from transformers" in block:
        pytest.skip("tests/stages/prompting runs it, with a small model")
    if "supervision" in block:  # Without OpenCV, which trackers brings, it warns.
        require("trackers")
    result = subprocess.run([sys.executable, "-W", "error", "-c", block], **how)
    logged, promised = result.stderr.splitlines(), re.findall(r"# logs: (.*)\.\.\.", block)
    assert len(logged) == len(promised), result.stderr
    assert all(map(str.startswith, logged, promised))
    return result


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES)
def test_a_guide_shows_one_way_to_run_and_cards_only_on_their_own_road(page):
    text = (ROOT / page).read_text()
    for block in code_blocks(page):
        assert "anyio.run" not in block
        assert not ("async with" in block and "_blocking" in block)
    if page.startswith(("docs/files/", "docs/cameras/")):
        assert not re.search(r"accelerators/|Device|Mlu|FPGA|Quant|Profile|simulat", text)
