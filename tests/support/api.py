"""Describes the public API, a promise to a line, and tells which promises a change breaks.

A promise is what the user docs show: the manual, and the reference that is built from docstrings.
`python -m tests.support.api` writes the record anew, unless that would break a promise. To break
one, delete its line, and give the upgrade step in CHANGELOG.md.
"""

import ast
import dataclasses
import importlib
import inspect
import re
import sys
import textwrap
import typing

from tests.support import ROOT
from tests.support.docs import PAGES

RECORD = ROOT / "tests" / "public_api.txt"
# Each public module, and the package that it needs from an extra.
MODULES = {
    "streamkit": None,
    "streamkit.planning": None,
    "streamkit.prometheus": "prometheus_client",
    "streamkit.tensor": None,
    "streamkit.testing": None,
    "stages": None,
    "stages.kernels": None,
    "stages.opencl": None,
    "stages.ray": "ray",
    "stages.torch": "torch",
}
MADE_BY_US = {"BlockingRun", "DeviceBuffer", "DeviceEvent", "DeviceQueue", "Run", "StageContext"}
_REFUSALS = "_is_not_open", "_has_no_source", "_is_no_array"
INTERNAL_PAGES = "docs/architecture.md", "docs/contributing.md"
MANUAL = "".join((ROOT / page).read_text() for page in PAGES if page not in INTERNAL_PAGES)
MANUAL_CODE = " ".join(re.findall(r"```.*?```|`[^`]+`", MANUAL, re.S))
PROTOCOLS = re.compile(r"__(a?(iter|next|enter|exit)|await|len|getitem|or|array|dlpack\w*)__")


def describe(module_name, inherited=False):
    if module_name == "examples":
        return list(_examples())
    module, lines = importlib.import_module(module_name), []
    for name in module.__all__:
        value, label = getattr(module, name), f"{module_name} {name}"
        if inspect.isclass(value):
            lines += _of_class(label, value, inherited)
        else:
            lines += _of_function(label, value) if inspect.isfunction(value) else [label]
    return list(dict.fromkeys(lines))


def recorded(module_name):
    return [line for line in RECORD.read_text().splitlines() if line.split()[0] == module_name]


def broken(promises, present):
    signatures = dict(line.split("(", 1) for line in present if "(" in line)

    def is_kept(line):
        label, _, old = line.partition("(")
        if " needs " in line or line in present:
            return True
        return bool(old) and label in signatures and _serves(old, signatures[label])

    duties = [line for line in present if " needs " in line and line not in promises]
    known = {line.split("(")[0] for line in promises}
    new_duties = [line for line in duties if line.split(" needs ")[0] in known]
    return [line for line in promises if not is_kept(line)] + new_duties


def _serves(old, new):
    """Whether every call that fitted the old parameters means the same with the new ones."""
    old, new = _parameters(old), _parameters(new)
    for place, (name, (kind, default)) in enumerate(old.items()):
        if name not in new or (default is not None and not _is_same(default, new[name][1])):
            return False
        if kind == "positional" and (new[name][0], [*new].index(name)) != (kind, place):
            return False
        if kind == "rest" and [*new].index(name) != place:
            return False
    return all(name in old or name[0] == "*" or new[name][1] is not None for name in new)


def _is_same(old, new):
    """A default that is a dataclass may have gained fields. Its own line promises the rest."""
    return old == new or (re.match(r"\w+\(", old) and str(new).startswith(f"{old[:-1]}, "))


def _parameters(text):
    given = ast.parse(f"def f({text}: pass").body[0].args
    defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults
    found = [(a.arg, "positional", d) for a, d in zip(given.args, defaults, strict=True)]
    found += [("*", "rest", None)] * bool(given.vararg)
    found += [
        (a.arg, "keyword", d) for a, d in zip(given.kwonlyargs, given.kw_defaults, strict=True)
    ]
    found += [("**", "keyword", None)] * bool(given.kwarg)
    return {name: (kind, default and ast.unparse(default)) for name, kind, default in found}


def _of_class(label, kind, inherited):
    yield label
    bases = [base for base in kind.__mro__[1:] if _is_public(base)]
    yield from (f"{label} derives from {base.__name__}" for base in bases)
    yield from (f"{label} needs {name}" for name in _duties(kind))
    if kind.__name__ not in MADE_BY_US and not issubclass(kind, BaseException):
        yield from _of_function(label, kind)
    ours = [base for base in kind.__mro__ if base.__module__.startswith(("streamkit", "stages"))]
    names = {name for base in ours for name in _members(base)}
    if not inherited:
        names -= {name for base in bases if base in ours for name in _members(base)}
    for name in sorted(n for n in names if not n.startswith("_") or PROTOCOLS.fullmatch(n)):
        member = getattr(kind, name, None)
        if _only_advises(kind, name):
            continue
        if not (PROTOCOLS.fullmatch(name) or _is_shown(name, member, ours)):
            continue
        is_method = inspect.isfunction(member) or inspect.ismethod(member)
        if is_method and not name.startswith("_"):
            yield from _of_function(f"{label}.{name}", member)
        else:
            yield f"{label}.{name}"


def _only_advises(kind, name):
    """Whether a member is there only to say what to write in its place."""
    member = inspect.getattr_static(kind, name, None)
    is_refusal = getattr(member, "__name__", "") in _REFUSALS
    return is_refusal or type(member).__name__ == "_Absent"


def _is_shown(name, member, classes):
    """Whether the manual names a member, or the reference describes it."""
    docstrings = " ".join(kind.__doc__ or "" for kind in classes)
    is_function = inspect.isroutine(member) or isinstance(member, property)
    is_described = re.search(rf"`{name}\b|^ +(\w+, )*{name}(, \w+)*:", docstrings, re.M)
    # The reference lists a dataclass's fields in its signature.
    is_field = any(name in getattr(kind, "__dataclass_fields__", ()) for kind in classes)
    is_in_manual = re.search(rf"[`.]{name}\b", MANUAL_CODE)
    return bool(
        (is_function and inspect.getdoc(member)) or is_described or is_field or is_in_manual
    )


def _duties(kind):
    """What a user's subclass must write."""
    return sorted(name for name in getattr(kind, "__abstractmethods__", ()) if name[0] != "_")


def _is_public(kind):
    package = kind.__module__.split(".")[0]
    if package in ("streamkit", "stages"):
        return kind.__name__ in sys.modules[package].__all__
    is_error = package == "builtins" and issubclass(kind, Exception) and kind is not Exception
    return is_error or kind.__name__ == "IterableDataset"


def _members(kind):
    yield from vars(kind)
    if dataclasses.is_dataclass(kind):
        yield from (field.name for field in dataclasses.fields(kind))
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind)))):
        is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if is_set and ast.unparse(node.value) == "self":
            yield node.attr


def _of_function(label, function):
    parts, choices = [], []
    for each in inspect.signature(function).parameters.values():
        if each.name.startswith("_"):
            continue
        if each.kind is each.KEYWORD_ONLY and not any(part[0] == "*" for part in parts):
            parts.append("*")
        if each.kind is each.VAR_KEYWORD and typing.get_origin(each.annotation) is typing.Unpack:
            parts += [f"{name}=..." for name in typing.get_args(each.annotation)[0].__annotations__]
        elif each.default is not each.empty:
            text = repr(each.default)
            parts.append(f"{each.name}={'...' if text.startswith('<') else text}")
        elif each.name != "self":
            stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}
            parts.append(stars.get(each.kind, "") + each.name)
        choices += [f"{label} takes {each.name}={c!r}" for c in _literals(each.annotation)]
    awaited = " awaited" if inspect.iscoroutinefunction(function) else ""
    return [f"{label}{awaited}({', '.join(parts)})", *choices]


def _literals(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [value for inner in typing.get_args(annotation) for value in _literals(inner)]


def _examples():
    for path in sorted((ROOT / "examples").glob("*.py")):
        if path.name not in MANUAL_CODE:
            continue
        source, lines = path.read_text(), []
        yield f"examples {path.name}"
        lines += re.findall(r'add_argument\(\s*"(--[\w-]+)"', source)
        lines += re.findall(r'@app\.\w+\(\s*"(/[^"]+)"', source)
        yield from (f"examples {path.name} {line}" for line in lines if line in MANUAL_CODE)


def main():
    lines = []
    for name in (*MODULES, "examples"):
        if lost := broken(recorded(name), describe(name, inherited=True)):
            sys.exit("\n".join(["these promises are broken:", *lost]))
        lines += describe(name)
    RECORD.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
