"""Compiles the kernels when a wheel is built. Without a compiler, the wheel goes without them.

Run as a script, it builds them elsewhere with more flags: `hatch_build.py OUT.so -fsanitize=...`.
"""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARY = "stages/kernels/c/libstreamkit-kernels.so"

# No -march: the library picks its instruction set when it runs. No fused multiply-add: every
# implementation must round alike.
FLAGS = ["-std=c11", "-O3", "-fPIC", "-shared", "-fvisibility=hidden", "-ffp-contract=off"]


def compile_kernels(output: Path, extra: list[str]) -> None:
    sources = sorted((Path(__file__).parent / LIBRARY).parent.glob("*.c"))
    compiler = shlex.split(os.environ.get("CC") or "cc")
    flags = [*FLAGS, *shlex.split(os.environ.get("CFLAGS", "")), *extra]
    output.unlink(missing_ok=True)  # never ship a stale one, nor write into one that is loaded
    subprocess.run([*compiler, *flags, *map(str, sources), "-o", str(output)], check=True)


class KernelBuild(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        try:
            compile_kernels(Path(self.root, LIBRARY), [])
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"Building without the native kernels: {error}")
            return
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["tag"] = f"py3-none-{platform}"
        build_data["pure_python"] = False
        build_data["artifacts"].append(LIBRARY)


if __name__ == "__main__":
    compile_kernels(Path(sys.argv[1]), sys.argv[2:])
