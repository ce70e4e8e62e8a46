"""Prints pip constraints that hold every dependency at the lowest version that we declare."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [line for lines in project["optional-dependencies"].values() for line in lines]
pins = set()
for requirement in project["dependencies"] + extras:
    if found := re.match(r"([\w-]+)(?:\[.*\])?>=([\d.]+)", requirement):
        pins.add(f"{found[1]}=={found[2]}")
print(*sorted(pins), sep="\n")
