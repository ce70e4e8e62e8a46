"""Finds the line where a program uses a copy's host array before it has waited for the copy.

numpy cannot report the use of a plain array, so this reads the source code that follows the copy,
as far as the first statement that might wait for it. Whatever is in doubt counts as no use.
"""

import ast
import builtins
import functools
import inspect
import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamkit.device._syntax import (
    called_by,
    evaluated_nodes,
    may_leave,
    may_wait,
    parse,
    statements_after,
    statements_at,
)

_REDUCTIONS = "all", "any", "argmax", "argmin", "max", "mean", "min", "std", "sum", "var"
_READING_METHODS = {*_REDUCTIONS, "astype", "copy", "flatten", "item", "tobytes", "tolist"}
_NUMPY_READERS = *_REDUCTIONS, "allclose", "array", "array_equal", "concatenate", "copy", "stack"
_READING_FUNCTIONS = (
    *(getattr(np, name) for name in _NUMPY_READERS),
    *(bytes, float, int, max, min, print, sorted, sum),
)
# Another call cannot change what a name of one of these types stands for.
_STABLE = np.ndarray, int, ModuleType, FunctionType, type(np.copyto)
_UNKNOWN: Any = object()
_MOST_NESTED_CALLS = 2


@dataclass(frozen=True, slots=True)
class EarlyUse:
    """A use of a copy's host array that no wait comes before.

    Attributes:
        place: The file and the line.
        is_certain: False if the program gets there only in another round of a loop.
    """

    place: str
    writes: bool
    is_certain: bool


def find_early_use(frame: FrameType, array: NDArray[Any], reads_too: bool) -> EarlyUse | None:
    """Return the first write of `array`, or read of it, after the copy that `frame` is queuing."""
    path = frame.f_code.co_filename
    source = "".join(linecache.getlines(path, frame.f_globals))
    nested = statements_at(source, frame.f_lineno)
    awaits = [n for n in ast.walk(nested[-1]) if isinstance(n, ast.Await)] if nested else []
    if len(awaits) != 1 or not called_by(awaits[0]).endswith(".copy") or may_leave(nested[-1]):
        return None
    names = {**vars(builtins), **frame.f_globals, **_local_variables(frame)}
    scan = _Scan(path, source, names, array, reads_too, depth=0)
    scan.forget_assigned(nested[-1])
    queue = called_by(awaits[0]).removesuffix(".copy")
    return scan.first_use(statements_after(nested, queue), queue)


def _local_variables(frame: FrameType) -> dict[str, Any]:
    variables = dict(snapshot := frame.f_locals)
    # Before Python 3.13 the frame keeps this snapshot, which would hold on to device memory.
    if type(snapshot) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        snapshot.clear()
    return variables


class _Scan:
    """Goes through one function's statements, with what is known of its names' values."""

    def __init__(
        self,
        path: str,
        source: str,
        names: dict[str, Any],
        array: NDArray[Any],
        reads_too: bool,
        depth: int,
    ) -> None:
        self._path = path
        self._names = names | dict.fromkeys(_shared_names(source), _UNKNOWN)
        self._array = array
        self._reads_too = reads_too
        self._depth = depth

    def first_use(self, statements: Iterator[tuple[ast.stmt, bool]], queue: str) -> EarlyUse | None:
        for statement, is_certain in statements:
            if may_wait(statement, queue):
                break
            for node in evaluated_nodes(statement):
                if use := self._use_by(node):
                    return EarlyUse(use.place, use.writes, is_certain)
            if may_leave(statement):
                break
            self.forget_assigned(statement)
            if any(isinstance(node, ast.Call) for node in ast.walk(statement)):
                self._names = {
                    name: value
                    for name, value in self._names.items()
                    if type(value) in _STABLE or _is_reader(value)
                }
        return None

    def forget_assigned(self, statement: ast.stmt) -> None:
        for node in ast.walk(statement):
            if not isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
                continue
            if isinstance(node, ast.Subscript) and type(self._value(node.value)) is np.ndarray:
                continue
            while isinstance(node, ast.Attribute | ast.Subscript):
                node = node.value
            if isinstance(node, ast.Name):
                self._names.pop(node.id, None)

    def _use_by(self, node: ast.AST) -> EarlyUse | None:
        read: list[ast.expr] = []
        written: list[ast.expr] = []
        match node:
            case ast.Assign(targets=[ast.Subscript() as part], value=value):
                if type(self._value(part.value)) is np.ndarray:
                    read, written = [value], [part]
            case ast.AugAssign(target=target, value=value):
                written = [target]
                read = [value] if type(self._value(target)) is np.ndarray else []
            case ast.BinOp(left=left, right=right):
                read = [left, right]
            case ast.UnaryOp(operand=operand):
                read = [operand]
            case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                pass
            case ast.Compare(left=left, comparators=[right]):
                read = [left, right]
            case ast.Subscript(ctx=ast.Load()):
                read = [node] if getattr(self._value(node), "shape", None) == () else []
            case ast.Call(func=ast.Attribute(value=owner, attr=method), keywords=keywords) if (
                self._overlaps(owner)
            ):
                always_reads = method in _READING_METHODS and all(k.arg != "copy" for k in keywords)
                read, written = [owner] * always_reads, [owner] * (method in ("fill", "sort"))
            case ast.Call(func=func, args=args, keywords=keywords):
                function = self._value(func)
                if type(function) is FunctionType and not _is_reader(function):
                    return self._use_inside(function, args)
                if function is np.copyto:
                    read, written = args[1:2], args[:1]
                elif _is_reader(function) and all(k.arg != "copy" for k in keywords):
                    read, written = args, [k.value for k in keywords if k.arg == "out"]
        writes = any(map(self._overlaps, written))
        if writes or (self._reads_too and any(map(self._overlaps, read))):
            return EarlyUse(f"{self._path}:{getattr(node, 'lineno', 0)}", writes, True)
        return None

    def _use_inside(self, function: FunctionType, args: list[ast.expr]) -> EarlyUse | None:
        """Return the first use in a plain function that is given the array."""
        if self._depth == _MOST_NESTED_CALLS or not any(map(self._overlaps, args)):
            return None
        code = function.__code__
        source = "".join(linecache.getlines(code.co_filename, function.__globals__))
        definition = (statements_at(source, code.co_firstlineno) or [None])[-1]
        if not isinstance(definition, ast.FunctionDef) or definition.name != code.co_name:
            return None
        if inspect.isgeneratorfunction(function) or ast.Starred in map(type, args):
            return None
        names = {**vars(builtins), **function.__globals__}
        names |= dict.fromkeys(code.co_varnames + code.co_cellvars + code.co_freevars, _UNKNOWN)
        names |= zip(code.co_varnames[: code.co_argcount], map(self._value, args), strict=False)
        scan = _Scan(code.co_filename, source, names, self._array, self._reads_too, self._depth + 1)
        return scan.first_use(((statement, True) for statement in definition.body), queue="")

    def _overlaps(self, node: ast.expr) -> bool:
        value = self._value(node)
        return type(value) is np.ndarray and np.shares_memory(value, self._array)

    def _value(self, node: ast.expr) -> Any:
        """Return the value of `node` if that takes none of the program's code, or `_UNKNOWN`."""
        match node:
            case ast.Constant(value=value):
                return value
            case ast.Name(id=name):
                return self._names.get(name, _UNKNOWN)
            case ast.Attribute(value=owner, attr=name):
                return inspect.getattr_static(self._value(owner), name, _UNKNOWN)
            case ast.Tuple(elts=members):
                return tuple(map(self._value, members))
            case ast.Slice(lower=lower, upper=upper, step=step):
                return slice(*(part and self._value(part) for part in (lower, upper, step)))
            case ast.Subscript(value=owner, slice=key):
                return _item_of(self._value(owner), self._value(key))
        return _UNKNOWN


def _item_of(owner: Any, key: Any) -> Any:
    """Return `owner[key]`. An element of an array is returned as a view without axes."""
    parts = key if type(key) is tuple else (key,)
    try:
        if type(owner) in (list, tuple, dict) and type(key) in (int, str):
            return owner[key]
        if type(owner) is np.ndarray and all(type(p) in (int, slice) or p is ... for p in parts):
            return owner[parts if ... in parts else (*parts, ...)]
    except (LookupError, TypeError, ValueError):
        pass
    return _UNKNOWN


def _is_reader(function: object) -> bool:
    return type(function) is np.ufunc or any(function is known for known in _READING_FUNCTIONS)


@functools.lru_cache(maxsize=16)
def _shared_names(source: str) -> frozenset[str]:
    """Return the names that a function other than their own may assign."""
    declarations = (n for n in ast.walk(parse(source)) if isinstance(n, ast.Global | ast.Nonlocal))
    return frozenset(name for declaration in declarations for name in declaration.names)
