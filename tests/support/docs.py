import re

from tests.support import ROOT
from tests.support.media import write_clip
from tests.support.models import write_folder

PAGES = ["README.md", *sorted(p.relative_to(ROOT).as_posix() for p in ROOT.glob("docs/**/*.md"))]


def code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def definitions_of(page, containing):
    (block,) = (block for block in code_blocks(page) if containing in block)
    namespace = {"__name__": "docs"}
    exec(block, namespace)
    return namespace


def write_example_clips(folder):
    """Make the videos and the model that the docs' examples name."""
    for name in ("street", "left", "right"):
        write_clip(folder / f"{name}.mp4", frames=20, size=(320, 180))
    write_folder(folder / "model")
    detr = write_folder(folder / "detr", detects=True)
    (detr / "config.json").write_text('{"id2label": {"0": "person", "1": "car"}}')
