import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from stages import Format, Resize, kernels
from stages.kernels import _library
from streamkit import ArgumentError, Source
from tests.support.media import flat_frame

needs_a_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")


@pytest.fixture
def library_at(monkeypatch):
    def use(path):
        monkeypatch.setattr(_library, "PATH", path)
        monkeypatch.setattr(_library, "_loaded", None)

    return use


@needs_a_compiler
def test_the_native_kernels_are_built_and_chosen():
    assert "portable" in kernels.available()
    best = kernels.available()[0]
    expected = dict.fromkeys(_library.OPERATIONS, "avx2" if best == "avx512" else best)
    expected |= {"resize": best, "format": best}
    assert kernels.implementations() == expected
    with kernels.force(best):
        assert kernels.implementations() == expected


@needs_a_compiler
@pytest.mark.skipif(sys.platform != "linux", reason="asks Linux what the processor has")
def test_avx512_is_used_where_the_processor_has_it():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    has_it = flags >= {"avx512f", "avx512bw", "avx512vbmi", "avx512_vnni"}
    assert ("avx512" in kernels.available()) == has_it


def test_forcing_lasts_for_the_block():
    before = kernels.implementations()
    with kernels.force("numpy"):
        assert kernels.implementations() == dict.fromkeys(_library.OPERATIONS, "numpy")
    assert kernels.implementations() == before
    with pytest.raises(ArgumentError, match="not 'neon9'"), kernels.force("neon9"):
        pass


def test_forcing_by_environment(monkeypatch):
    monkeypatch.setenv("STREAMKIT_KERNELS", "numpy")
    assert kernels.implementations()["resize"] == "numpy"
    monkeypatch.setenv("STREAMKIT_KERNELS", "fast")
    with pytest.raises(ArgumentError, match="STREAMKIT_KERNELS must be one of"):
        kernels.implementations()


async def test_without_the_library_numpy_works_and_says_so_once(library_at, tmp_path, caplog):
    library_at(tmp_path / "absent.so")
    pipeline = Source([flat_frame(8, 8, 235)] * 3) | Resize(4, 4) | Format(dtype="uint8")
    assert [batch.array.min() for batch in await pipeline.collect()] == [255] * 3
    assert kernels.available() == ("numpy",)
    assert caplog.text.count("native kernels are not available") == 1


@needs_a_compiler
@pytest.mark.parametrize(("abi", "concat"), [(_library.ABI, "portable"), (-1, "numpy")])
def test_symbols_are_probed_one_by_one_and_a_stale_library_is_refused(
    library_at, tmp_path, abi, concat
):
    functions = {
        "abi": abi,
        "runs_portable": 1,
        "runs_avx2": 0,
        "concat_portable": 0,
        "resize_avx2": 0,
    }
    source = "".join(
        f"int sk_{name}(void) {{ return {value}; }}" for name, value in functions.items()
    )
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "part.so"]
    subprocess.run(command, input=source, text=True, check=True)
    library_at(tmp_path / "part.so")
    assert kernels.implementations() == dict.fromkeys(_library.OPERATIONS, "numpy") | {
        "concat": concat
    }


def test_importing_loads_neither_the_library_nor_av_too_early():
    code = (
        "import sys, streamkit; assert 'av' not in sys.modules and 'stages' not in sys.modules;"
        "import stages.kernels._library as library; assert library._loaded is None"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.skipif("asan" not in os.environ.get("LD_PRELOAD", ""), reason="needs `make asan`")
def test_the_sanitizer_would_see_an_overrun():
    assert ctypes.CDLL(str(_library.PATH)).sk_abi() == _library.ABI
    code = f"""
import numpy as np
from stages.kernels import _library
_library.PATH = {str(_library.PATH)!r}
source, target = np.zeros(4096, np.uint8), np.zeros(4095, np.uint8)
_library.natives()["concat", "portable"]([(a.ctypes.data, 4, 4, 1024) for a in (target, source)])
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "heap-buffer-overflow" in result.stderr
