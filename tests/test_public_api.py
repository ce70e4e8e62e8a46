import ast
import importlib.util
import inspect
import pkgutil
import re
import subprocess
import sys

import pytest

import stages
import streamkit
from tests.support import ROOT, api
from tests.support.docs import PAGES

HEAVY = {
    *(
        "fastapi",
        "httpx2",
        "matplotlib",
        "onnx",
        "onnxruntime",
        "pandas",
        "PIL",
        "prometheus_client",
    ),
    *("pyarrow", "ray", "supervision", "torch", "tqdm", "trackers", "trio", "uvloop"),
}


def python(program):
    command = [sys.executable, "-c", program]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("module", [*api.MODULES, "examples"])
def test_every_promise_is_kept_and_recorded(module):
    if (needed := api.MODULES.get(module)) and not importlib.util.find_spec(needed):
        pytest.skip(f"{needed} is not installed")
    # Apart, since only the cluster's own fixture may import Ray into this process.
    calls = f"[api.describe({module!r}, inherited) for inherited in (True, False)]"
    result = python(f"from tests.support import api; print({calls})")
    assert result.returncode == 0, result.stderr
    present, own = ast.literal_eval(result.stdout)
    promises = api.recorded(module)
    assert api.broken(promises, present) == []
    assert own == promises, "run python -m tests.support.api"


@pytest.mark.parametrize(
    ("now", "breaks"),
    [
        ("m f(a, b=1, *, c=2, d=3)", False),
        ("m f(a=0, b=1, c=2)", False),
        ("m f(a, b=1, e=0, *, c=2, **more)", False),
        ("m f(a, b=1)", True),
        ("m f(a, b=1, *, c=3)", True),
        ("m f(a, b, *, c=2)", True),
        ("m f(x, b=1, *, c=2)", True),
        ("m f(a, *, b=1, c=2)", True),
        ("m f(a, e=0, b=1, *, c=2)", True),
        ("m f(a, b=1, *, c=2, d)", True),
        ("m f awaited(a, b=1, *, c=2)", True),
        ("m g(a, b=1, *, c=2)", True),
    ],
)
def test_which_changes_of_a_signature_break(now, breaks):
    assert bool(api.broken(["m f(a, b=1, *, c=2)"], [now])) == breaks


@pytest.mark.parametrize(
    ("old", "new", "breaks"),
    [
        ("C(a=1)", "C(a=1, b=0)", False),
        ("C(a=1)", "C(a=2, b=0)", True),
        ("(1, 2)", "(1, 2, 3)", True),
    ],
)
def test_a_default_may_gain_a_field_and_nothing_else(old, new, breaks):
    assert bool(api.broken([f"m f(c={old})"], [f"m f(c={new})"])) == breaks


def test_other_breaks():
    promises = ["m A", "m A derives from ValueError", "m A.size", "m A takes fit='crop'"]
    assert api.broken(promises, [*promises, "m B", "m B needs work"]) == []
    assert api.broken(promises, ["m A", "m A needs more"]) == [*promises[1:], "m A needs more"]


def test_no_module_is_public_by_accident():
    found = {
        module.name
        for package in (streamkit, stages)
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
        if "._" not in module.name
        and (not module.ispkg or hasattr(importlib.import_module(module.name), "__all__"))
    }
    assert found | {"streamkit", "stages"} == set(api.MODULES)


def test_every_public_class_and_function_has_a_docstring_for_the_reference():
    named = [getattr(package, name) for package in (streamkit, stages) for name in package.__all__]
    named = [each for each in named if inspect.isclass(each) or inspect.isfunction(each)]
    assert [each for each in named if not each.__doc__] == []
    reference = "".join((ROOT / page).read_text() for page in PAGES if "reference" in page)
    assert set(re.findall(r"^::: (.*)", reference, re.M)) == set(api.MODULES)


@pytest.mark.parametrize(("package", "also"), [("streamkit", {"av", "stages"}), ("stages", set())])
def test_importing_loads_no_extra(package, also):
    loaded = python(f"import sys, {package}; print(*sys.modules)").stdout.split()
    assert package in loaded
    assert (HEAVY | also) & set(loaded) == set()


@pytest.mark.parametrize(
    ("module", "extra"),
    [("stages.ray", "ray"), ("stages.torch", "torch"), ("streamkit.prometheus", "prometheus")],
)
def test_a_missing_extra_is_named(module, extra):
    result = python(f"import sys; sys.modules[{api.MODULES[module]!r}] = None; import {module}")
    assert result.stderr.endswith(f"install streamkit-video's extra {extra!r}\n")
