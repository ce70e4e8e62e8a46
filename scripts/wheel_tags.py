"""Checks that a wheel's platform tag is true, by the headers of the library inside it."""

import re
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

LIBRARY = "stages/kernels/c/libstreamkit-kernels.so"

_ELF_MACHINES = {62: "x86_64", 183: "aarch64"}
_MACH_MACHINES = {0x01000007: "x86_64", 0x0100000C: "arm64"}
_LOAD_DYLIB, _CODE_SIGNATURE, _BUILD_VERSION = 0x0C, 0x1D, 0x32
_PE_AMD64, _PE_IS_DLL = 0x8664, 0x2000


def check_tag(wheel: Path) -> str:
    """Return what the library's headers say. Raise `ValueError` if the tag says otherwise."""
    tag = wheel.stem.rpartition("-")[2]
    with zipfile.ZipFile(wheel) as archive:
        if LIBRARY not in archive.namelist():
            raise ValueError(f"{wheel.name} has no kernels")
        library = archive.read(LIBRARY)
    if library.startswith(b"\x7fELF"):
        found, description = _elf(library, wheel)
    elif library.startswith(b"\xcf\xfa\xed\xfe"):
        found, description = _mach_o(library)
    elif library.startswith(b"MZ"):
        found, description = _pe(library)
    else:
        found, description = None, "of no known format"
    if found != tag:
        raise ValueError(f"the kernels in {wheel.name} are for {found}: {description}")
    return description


def _elf(library: bytes, wheel: Path) -> tuple[str | None, str]:
    """auditwheel knows which libraries and symbol versions each manylinux tag allows."""
    machine = _ELF_MACHINES.get(struct.unpack_from("<H", library, 18)[0])
    command = [sys.executable, "-m", "auditwheel", "show", str(wheel)]
    report = subprocess.run(command, capture_output=True, text=True)
    found = re.search(r'platform tag: "(\w+)"', " ".join(report.stdout.split()))
    if found is None:
        return None, f"ELF for {machine}, which auditwheel refuses: {report.stderr[-300:]}"
    return found[1], f"ELF for {machine}, which auditwheel finds to be {found[1]}"


def _mach_o(library: bytes) -> tuple[str | None, str]:
    processor, _, _, count = struct.unpack_from("<4I", library, 4)
    machine = _MACH_MACHINES.get(processor)
    at, oldest, is_signed, needs = 32, 0, False, []
    for _ in range(count):
        command, size, first, second = struct.unpack_from("<4I", library, at)
        if command == _BUILD_VERSION and first == 1:  # The first is the platform, and 1 is macOS.
            oldest = second
        elif command == _LOAD_DYLIB:
            needs.append(library[at + first : at + size].rstrip(b"\0").decode())
        is_signed |= command == _CODE_SIGNATURE
        at += size
    major, minor = oldest >> 16, oldest >> 8 & 0xFF
    signature = "signed" if is_signed else "not signed"
    description = f"Mach-O for {machine} and macOS {major}.{minor}, {signature}, needs {needs}"
    # Apple's own processors load no code that is not signed.
    loads = needs == ["/usr/lib/libSystem.B.dylib"] and (is_signed or machine == "x86_64")
    return f"macosx_{major}_{minor}_{machine}" if loads else None, description


def _pe(library: bytes) -> tuple[str | None, str]:
    (header,) = struct.unpack_from("<I", library, 0x3C)
    machine, characteristics = struct.unpack_from("<H16xH", library, header + 4)
    needs = sorted({name.decode() for name in re.findall(rb"[\w.-]+\.dll(?=\0)", library, re.I)})
    is_ours = machine == _PE_AMD64 and characteristics & _PE_IS_DLL
    loads = is_ours and set(needs) <= {"ntdll.dll", "ucrtbase.dll"}
    return "win_amd64" if loads else None, f"PE for machine {machine:#x}, needs {needs}"
