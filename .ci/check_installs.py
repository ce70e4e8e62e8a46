"""Installs the project from source, with and without a compiler, and runs the README's example.

Usage: check_installs.py DIST_FOLDER, where scripts/dist.py has filled the folder. The wheels there
are for .ci/newest and .ci/windows to check.
"""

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
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    pip = [sys.executable, "-m", "pip", "--python", python, "--quiet", "--no-cache-dir"]
    subprocess.run([*pip, "install", requirement], check=True, env=os.environ | environment)
    program = code_blocks("README.md")[0] + REPORT
    result = subprocess.run([python, "-c", program], cwd=folder, capture_output=True, text=True)
    lines, warnings = result.stdout.splitlines(), result.stderr.count("kernels are not available")
    if result.returncode or lines[-1] != expected or warnings != (expected == "fallback"):
        sys.exit(f"{way}: expected the {expected} kernels\n{result.stdout}{result.stderr}")
    print(f"{way}: the example ran on the {expected} kernels")
    subprocess.run([*pip, "uninstall", "--yes", "streamkit-video"], check=True)


(sdist,) = Path(sys.argv[1]).resolve().glob("*.tar.gz")
with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    write_example_clips(folder)
    # Optimising takes most of an install's time, and the tests run on an optimised build already.
    check("git", f"git+{ROOT.as_uri()}", "native", folder, CFLAGS="-O0")
    check("sdist with no compiler", sdist, "fallback", folder, CC="no-such-compiler")
