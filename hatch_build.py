"""Compiles the kernels when a wheel is built. Without a compiler, the wheel goes without them.

If STREAMKIT_PLATFORM names one of `TARGETS`, zig compiles them for that platform, and a failure is
an error. `scripts/dist.py` builds all those wheels.

Run as a script, it builds them elsewhere with more flags: `hatch_build.py OUT.so -fsanitize=...`.
"""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# It has this name on every system, since ctypes loads it by its path.
LIBRARY = "stages/kernels/c/libstreamkit-kernels.so"
SOURCES = (Path(__file__).parent / LIBRARY).parent

# No -march: the library picks its instruction set when it runs. No fused multiply-add: every
# implementation must round alike.
FLAGS = ["-std=c11", "-O3", "-fvisibility=hidden", "-ffp-contract=off"]

# Each wheel's platform tag, and zig's name for the oldest system that the tag promises.
TARGETS = {
    "manylinux_2_17_x86_64": "x86_64-linux-gnu.2.17",
    "manylinux_2_17_aarch64": "aarch64-linux-gnu.2.17",
    "macosx_11_0_x86_64": "x86_64-macos.11.0",
    "macosx_11_0_arm64": "aarch64-macos.11.0",
    "win_amd64": "x86_64-windows-gnu",
}
ZIG_REQUIREMENT = "ziglang>=0.17.1,<0.18"

# What the kernels may call on Windows 10 and later. Left to itself, zig would first spend minutes
# on compiling the whole of MinGW's run-time library.
WINDOWS_IMPORTS = {
    "ucrtbase.dll": "_aligned_free _aligned_malloc _aligned_recalloc memcpy memmove memset",
    "ntdll.dll": "__chkstk",
}


def compile_kernels(output: Path, extra: list[str]) -> None:
    """Build the library for this machine, with its own compiler."""
    output.unlink(missing_ok=True)  # never ship a stale one, nor write into one that is loaded
    if _is_windows_x64():
        cross_compile("win_amd64", output, extra)
        return
    compiler = shlex.split(os.environ.get("CC") or "cc")
    flags = [*FLAGS, "-fPIC", "-shared", *shlex.split(os.environ.get("CFLAGS", "")), *extra]
    if sys.platform == "darwin":
        flags += ["-arch", platform.machine(), "-mmacosx-version-min=11.0"]
    subprocess.run([*compiler, *flags, *sorted(SOURCES.glob("*.c")), "-o", output], check=True)


def cross_compile(tag: str, output: Path, extra: list[str]) -> None:
    """Build the library for the platform of a wheel's tag, with zig."""
    compiler = ["cc", "-target", TARGETS[tag], "-mcpu=baseline", "-g0", *FLAGS, *extra]
    compiler += ["-include", str(SOURCES / "cross.h")]
    if tag == "win_amd64":
        _build_for_windows(compiler, output)
        return
    linker = ["-fPIC", "-shared", "-rtlib=none", "-s"]
    # Without these, a missing function would show only on loading, and the file would name the
    # folder that it was built in.
    linker += [f"-Wl,-install_name,{output.name}" if tag.startswith("macos") else "-Wl,-z,defs"]
    _zig(*compiler, *linker, *sorted(SOURCES.glob("*.c")), "-o", output)


def _build_for_windows(compiler: list[str], output: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        inputs = []
        for source in sorted(SOURCES.glob("*.c")):
            inputs.append(Path(folder, f"{source.stem}.obj"))
            _zig(*compiler, "-c", source, "-o", inputs[-1])
        for dll, functions in WINDOWS_IMPORTS.items():
            listing = Path(folder, f"{dll}.def")
            listing.write_text("\n".join([f"LIBRARY {dll}", "EXPORTS", *functions.split(), ""]))
            inputs.append(listing.with_suffix(".lib"))
            _zig("dlltool", "-m", "i386:x86-64", "-d", listing, "-l", inputs[-1])
        # In MinGW's mode, all that is not hidden is exported. Its stack probe is Windows' own.
        flags = ["-lldmingw", "-dll", "-noentry", "-Brepro", "-alternatename:___chkstk_ms=__chkstk"]
        _zig("lld-link", *flags, "-noimplib", f"-out:{output}", *inputs)


def _zig(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "ziglang", *arguments], check=True)


def _is_windows_x64() -> bool:
    """Microsoft's compiler cannot build the kernels, so zig is the local compiler there."""
    return sysconfig.get_platform() == "win-amd64"


def _local_tag() -> str:
    if sys.platform == "darwin":  # Python itself may be built for both kinds of processor.
        return f"macosx_11_0_{platform.machine()}"
    return sysconfig.get_platform().replace("-", "_").replace(".", "_")


def _wanted_tag() -> str:
    tag = os.environ.get("STREAMKIT_PLATFORM", "")
    if tag and tag not in TARGETS:
        raise ValueError(f"STREAMKIT_PLATFORM must be one of {', '.join(TARGETS)}, not {tag!r}")
    return tag


class KernelBuild(BuildHookInterface):  # type: ignore[type-arg]
    _scratch: tempfile.TemporaryDirectory[str] | None = None

    def dependencies(self) -> list[str]:
        return [ZIG_REQUIREMENT] if _wanted_tag() or _is_windows_x64() else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if tag := _wanted_tag():
            # Another platform's library must not take the place of the checkout's own.
            self._scratch = tempfile.TemporaryDirectory()
            output = Path(self._scratch.name, Path(LIBRARY).name)
            cross_compile(tag, output, [])
            build_data["force_include"][str(output)] = LIBRARY
        else:
            try:
                compile_kernels(Path(self.root, LIBRARY), [])
            except (OSError, subprocess.CalledProcessError) as error:
                self.app.display_warning(f"Building without the native kernels: {error}")
                return
            build_data["artifacts"].append(LIBRARY)
        build_data["tag"] = f"py3-none-{tag or _local_tag()}"
        build_data["pure_python"] = False

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self._scratch is not None:
            self._scratch.cleanup()


if __name__ == "__main__":
    compile_kernels(Path(sys.argv[1]), sys.argv[2:])
