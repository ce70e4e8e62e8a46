"""Installs the project in each way that a user can, and runs the README's example elsewhere."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from tests.support.docs import code_blocks, write_example_clips  # noqa: E402

REPORT = """
import pathlib, stages, streamkit, sys
from stages import kernels
for package in (stages, streamkit):
    folder = pathlib.Path(package.__file__).parent
    assert folder.is_relative_to(sys.prefix) and (folder / "py.typed").exists(), folder
print("native" if "numpy" not in kernels.implementations().values() else "fallback")
"""


def check(way, requirement, expected, folder, **environment):
    venv = folder / "venv"
    python = venv / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    pip = [python, "-m", "pip", "--quiet", "--no-cache-dir"]
    subprocess.run([*pip, "install", requirement], check=True, env=os.environ | environment)
    program = code_blocks("README.md")[0] + REPORT
    result = subprocess.run([python, "-c", program], cwd=folder, capture_output=True, text=True)
    lines, warnings = result.stdout.splitlines(), result.stderr.count("kernels are not available")
    if result.returncode or lines[-1] != expected or warnings != (expected == "fallback"):
        sys.exit(f"{way}: expected the {expected} kernels\n{result.stdout}{result.stderr}")
    print(f"{way}: the example ran on the {expected} kernels")
    subprocess.run([*pip, "uninstall", "--yes", "streamkit-video"], check=True)


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    write_example_clips(folder)
    subprocess.run(
        [sys.executable, "-m", "build", "-o", folder, ROOT], check=True, stdout=subprocess.DEVNULL
    )
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    check("wheel", wheel, "native", folder)
    check("sdist", sdist, "native", folder)
    check("git", f"git+{ROOT.as_uri()}", "native", folder)
    check("sdist with no compiler", sdist, "fallback", folder, CC="no-such-compiler")
