"""Questions about the order in which a function's statements run, answered from its source."""

import ast
import functools
import itertools
from collections.abc import Iterator

_LOOPS = ast.For, ast.While
# What is inside these may never be evaluated.
_CONDITIONAL = (
    *(ast.BoolOp, ast.IfExp, ast.Lambda),
    *(ast.DictComp, ast.GeneratorExp, ast.ListComp, ast.SetComp),
)


@functools.lru_cache(maxsize=256)
def statements_at(source: str, line: int) -> tuple[ast.stmt, ...]:
    """Return the statements that cover `line`, outermost first, or none if there is no source."""
    return tuple(
        node
        for node in ast.walk(parse(source))
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
    )


@functools.lru_cache(maxsize=16)
def parse(source: str) -> ast.Module:
    """Return the tree of `source`, which is empty if the file has since been broken."""
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def statements_after(nested: tuple[ast.stmt, ...], queue: str) -> Iterator[tuple[ast.stmt, bool]]:
    """Yield what runs after the innermost of `nested`, as far as that is plain to see.

    Each statement comes with False if only another round of a loop would run it.
    """
    for parent, child in reversed(list(itertools.pairwise(nested))):
        blocks = getattr(parent, "body", []), getattr(parent, "orelse", [])
        if not (block := next((each for each in blocks if child in each), None)):
            return
        place = block.index(child)
        yield from ((statement, True) for statement in block[place + 1 :])
        if isinstance(parent, _LOOPS):
            if isinstance(parent, ast.For):
                # Each round assigns the loop's variable.
                yield ast.Assign([parent.target], ast.Constant(None), lineno=parent.lineno), False
            yield from ((statement, False) for statement in block[:place])
            if may_wait(parent, queue):
                return
        elif not isinstance(parent, ast.With):
            return


def evaluated_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yield `node`, and each part of it that is evaluated whenever `node` is."""
    yield node
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.expr | ast.keyword) and not isinstance(child, _CONDITIONAL):
            yield from evaluated_nodes(child)


def may_wait(statement: ast.stmt, queue: str) -> bool:
    """Whether `statement` may wait for the work on a queue, or look whether that is done.

    Args:
        queue: The queue, as the source spells it.
    """
    others = f"{queue}.copy", f"{queue}.launch", "device.allocate", "device.empty", ".sleep"
    return any(
        isinstance(node, ast.AsyncFor | ast.AsyncWith | ast.Yield | ast.YieldFrom)
        or (isinstance(node, ast.Await) and not called_by(node).endswith(others))
        or (isinstance(node, ast.comprehension) and node.is_async)
        or (isinstance(node, ast.Attribute) and node.attr == "done")
        for node in ast.walk(statement)
    )


def may_leave(statement: ast.stmt) -> bool:
    """Whether the statement after `statement` may be jumped over."""
    jumps = ast.Return, ast.Raise, ast.Break, ast.Continue
    return any(isinstance(node, jumps) for node in ast.walk(statement))


def called_by(node: ast.Await) -> str:
    """Return the function whose call is awaited, as the source spells it, or "" if it is none."""
    return ast.unparse(node.value.func) if isinstance(node.value, ast.Call) else ""
