"""Builds the sdist, and from it a wheel with the kernels for each platform. Then checks them all.

It runs on Linux, and needs the extra "dist": python scripts/dist.py
"""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from hatch_build import TARGETS  # noqa: E402
from scripts.wheel_tags import check_tag  # noqa: E402


def build(kind: str, source: Path, folder: Path, tag: str = "") -> Path:
    command = [sys.executable, "-m", "build", "--no-isolation", kind, "--outdir", folder, source]
    environment = os.environ | {"STREAMKIT_PLATFORM": tag}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{result.stdout}{result.stderr}error: {tag or 'the sdist'} cannot be built")
    (built,) = folder.glob(f"*-{tag}.whl" if tag else "*.tar.gz")
    return built


def check_contents(wheel: Path) -> None:
    """Exit if the wheel lacks a file of the packages, such as one that .gitignore hides."""
    with zipfile.ZipFile(wheel) as archive:
        packed = set(archive.namelist())
    files = [file for package in ("stages", "streamkit") for file in ROOT.glob(f"{package}/**/*.*")]
    wanted = {
        file.relative_to(ROOT).as_posix()
        for file in files
        if "__pycache__" not in file.parts and not file.name.startswith(".")
    }
    if missing := wanted - packed:
        sys.exit(f"error: {wheel.name} lacks {', '.join(sorted(missing))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="a folder; by default dist")
    parser.add_argument("--only", nargs="+", choices=TARGETS, default=TARGETS, metavar="TAG")
    args = parser.parse_args()

    # Nothing reaches the output folder until everything has passed its checks.
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        files = [build("--sdist", ROOT, scratch)]
        with tarfile.open(files[0]) as archive:
            archive.extractall(scratch / "source", filter="data")
        (source,) = (scratch / "source").iterdir()
        for tag in args.only:
            files.append(build("--wheel", source, scratch, tag))
            check_contents(files[-1])
            print(f"{tag}: {check_tag(files[-1])}", flush=True)
        subprocess.run([sys.executable, "-m", "twine", "check", "--strict", *files], check=True)
        args.out.mkdir(parents=True, exist_ok=True)
        for file in files:
            print("wrote", shutil.copy(file, args.out))


if __name__ == "__main__":
    main()
