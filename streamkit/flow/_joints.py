"""Checks, when two parts are joined with `|`, that the first gives the type that the second takes.

A type that is not known passes the check.
"""

import collections.abc
import inspect
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar, get_args, get_origin

from streamkit._errors import JointError


def declared(cls: type, base: type) -> tuple[Any, ...] | None:
    """Return the type arguments with which `cls` inherits from the generic `base`."""
    if cls is base:
        return tuple(getattr(base, "__parameters__", ()))
    for parent in cls.__dict__.get("__orig_bases__", cls.__bases__):
        origin = get_origin(parent) or parent
        if isinstance(origin, type) and issubclass(origin, base):
            given = dict(zip(getattr(origin, "__parameters__", ()), get_args(parent), strict=False))
            inherited = declared(origin, base) or ()
            return tuple(given.get(a, a) if isinstance(a, TypeVar) else a for a in inherited)
    return None


def signature_types(fn: Callable[..., Any]) -> tuple[Any, Any]:
    """Return the annotations of the first parameter of `fn` and of its result."""
    if not (inspect.isfunction(fn) or inspect.ismethod(fn)) or hasattr(fn, "__wrapped__"):
        return Any, Any
    try:
        hints = typing.get_type_hints(fn)
    except Exception:  # Some annotations can be resolved only by a type checker.
        return Any, Any
    first = next(iter(inspect.signature(fn).parameters), "")
    return hints.get(first, Any), hints.get("return", Any)


def check_joint(upstream_name: str, gives: Any, downstream_name: str, takes: Any) -> None:
    if not _may_fit(gives, takes):
        # A type may say, in `_made_by`, which stages give it.
        wanted = get_args(takes)[0] if _is_union(takes) else takes
        makers = getattr(wanted, "_made_by", None)
        raise JointError(
            f"{downstream_name} takes {_name(takes)}, but {upstream_name} gives {_name(gives)}"
            + (f". A {_name(wanted)} comes from {makers}" if makers else "")
        )


def _may_fit(gives: Any, takes: Any) -> bool:
    if _is_union(gives):
        return any(_may_fit(member, takes) for member in get_args(gives))
    if _is_union(takes):
        return any(_may_fit(gives, member) for member in get_args(takes))
    given, taken = _class_of(gives), _class_of(takes)
    if given is None or taken is None:
        return True
    if given is tuple and taken is tuple:
        return _tuples_may_fit(get_args(gives), get_args(takes))
    if given in (int, float, bool) and taken in (float, complex):
        return True
    try:
        if not issubclass(given, taken):
            return issubclass(taken, given)
    except TypeError:  # A protocol or a TypedDict cannot be used with issubclass.
        return True
    if given is list and taken in (list, collections.abc.Sequence, collections.abc.Iterable):
        return all(map(_may_fit, get_args(gives), get_args(takes)))
    return True


def _tuples_may_fit(gives: tuple[Any, ...], takes: tuple[Any, ...]) -> bool:
    if not gives or not takes:
        return True
    if takes[-1] is ...:
        takes = takes[:1] * len(gives)
    if gives[-1] is ...:
        gives = gives[:1] * len(takes)
    return len(gives) == len(takes) and all(map(_may_fit, gives, takes))


def _is_union(hint: Any) -> bool:
    return get_origin(hint) in (typing.Union, types.UnionType)


def _class_of(hint: Any) -> type | None:
    cls = get_origin(hint) or hint
    return cls if isinstance(cls, type) and cls is not Any else None


def _name(hint: Any) -> str:
    if _is_union(hint):
        return " or ".join(map(_name, get_args(hint)))
    if get_origin(hint) in (tuple, list):
        return f"{get_origin(hint).__name__}[{', '.join(map(_name, get_args(hint)))}]"
    return "..." if hint is ... else getattr(hint, "__name__", str(hint))
