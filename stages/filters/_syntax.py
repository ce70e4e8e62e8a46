"""Reads FFmpeg's text for a filter graph. PyAV adds and links filters, but has no parser."""

import difflib
import itertools
import re
from typing import NamedTuple

import av.filter

_LABELS = r"(?:\s*\[[^\[\]]+\])*"
_FILTER = re.compile(
    rf"""
    (?P<inputs>{_LABELS})
    \s*(?P<name>\w+(?:@\w+)?)\s*
    (?:=\s*(?P<arguments>(?:\\.|'[^']*'|\s*[^\\'\[\],;\s]|\s+(?=[\\']))*+))?
    (?P<outputs>{_LABELS})
    \s*(?P<separator>[,;]|\Z)
    """,
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_ESCAPED_OR_QUOTED = re.compile(r"\\(.)|'([^']*)'", re.DOTALL)
# Frames carry times but no rate, so these filters have one only after a filter that sets it.
_USE_RATE = {"decimate", "dejudder", "detelecine", "estdif", "loop", "telecine", "tpad"}
_SET_RATE = {"fps", "framerate", "minterpolate"}
NEEDS_RATE = "needs a constant frame rate; state it first, as with 'fps=30000/1001,'"


class FilterText(NamedTuple):
    """One filter of a graph.

    Attributes:
        name: The kind of filter, and then any "@" and the name of this instance.
        arguments: With the graph's level of quoting removed. The filter reads the next level.
        inputs: The labels of its first inputs. `outputs` are those of its first outputs.
        is_chained: A comma follows, so its other outputs go to the next filter's other inputs.
    """

    name: str
    arguments: str
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    is_chained: bool = True

    @property
    def kind(self) -> str:
        return self.name.partition("@")[0]

    def __str__(self) -> str:
        return f"{self.name}={self.arguments}" if self.arguments else self.name


def parse_graph(text: str) -> tuple[FilterText, ...]:
    """Raise ValueError for bad syntax, or for a filter that this FFmpeg lacks or cannot run."""
    filters: list[FilterText] = []
    place = 0
    while not filters or filters[-1].is_chained or text[place:].strip():
        if (found := _FILTER.match(text, place)) is None:
            if rest := text[place:].strip():
                advice = "; give only what follows -vf" if rest.startswith("-") else ""
                raise ValueError(f"cannot read a filter from {rest!r}{advice}")
            raise ValueError("a filter is missing at the end")
        arguments = _ESCAPED_OR_QUOTED.sub(r"\1\2", found["arguments"] or "")
        inputs, outputs = (
            tuple(re.findall(r"\[([^\]]+)\]", found[side])) for side in ("inputs", "outputs")
        )
        is_chained, place = found["separator"] == ",", found.end()
        filters.append(FilterText(found["name"], arguments, inputs, outputs, is_chained))
        _check_exists(filters[-1].kind)
    _check_rate_is_known(filters)
    return tuple(filters)


def _check_rate_is_known(filters: list[FilterText]) -> None:
    for text in itertools.takewhile(lambda text: text.kind not in _SET_RATE, filters):
        is_in_formula = text.kind == "setpts" and re.search(r"\b(FR|FRAME_RATE)\b", text.arguments)
        if text.kind in _USE_RATE or is_in_formula:
            raise ValueError(f"{text.kind} {NEEDS_RATE}")


def _check_exists(kind: str) -> None:
    if kind not in (known := av.filter.filters_available):
        close = difflib.get_close_matches(kind, known, 1)
        advice = f"; did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"PyAV's FFmpeg has no filter {kind!r}{advice}")
