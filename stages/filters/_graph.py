"""One FFmpeg filter graph, with one input and one output."""

import gc
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import av
import av.filter

from stages.filters._syntax import FilterText, parse_graph

# All the usual frame rates and containers' clocks divide this, so filters see exact times. Twice
# as many ticks, which a deinterlacer needs, still fit FFmpeg's 32 bits.
TICKS_PER_SECOND = 705_600_000


class GraphError(Exception):
    """The graph's text is at fault, whatever the pictures are."""


class _FilterPad(NamedTuple):
    filter: Any
    number: int
    label: str | None
    name: str | None = None  # for messages, in place of the filter's own


class FilterGraph:
    """Runs on the calling thread alone, and frees FFmpeg's memory as soon as it is dropped.

    Args:
        like: A picture with the size, the format and the colour tags that all will have.
        pixel_aspect: What to tell the filters, in place of the pictures' own.
        max_pixels: No filter may make a larger picture.

    Attributes:
        has_ended: It will give no more pictures, which may be so before its input ends.

    Raises:
        GraphError: A filter refuses its arguments, or the filters do not join up.
        av.FFmpegError: A picture would be too large, or the graph cannot take such pictures.
    """

    def __init__(
        self,
        filters: Sequence[FilterText],
        like: av.VideoFrame,
        pixel_aspect: float | None = None,
        max_pixels: int | None = None,
    ) -> None:
        self._max_pixels = max_pixels
        self._graph: Any = av.filter.Graph()
        self._graph.threads = 1
        self.has_ended = False
        first, last = self._add_all(filters)
        self._source = self._graph.add(
            "buffer",
            video_size=f"{like.width}x{like.height}",
            pix_fmt=like.format.name,
            time_base=f"1/{TICKS_PER_SECOND}",
            colorspace=str(int(like.colorspace)),
            range=str(int(like.color_range)),
        )
        self._sink = self._graph.add("buffersink")
        if pixel_aspect is not None:
            ratio = Fraction(pixel_aspect).limit_denominator(65535)
            setter = _FilterPad(self._graph.add("setsar", f"{ratio}:max=65535"), 0, None)
            _link(setter, first)
            first = setter
        _link(_FilterPad(self._source, 0, None), first)
        _link(last, _FilterPad(self._sink, 0, None))
        self._graph.configure()

    def __del__(self) -> None:
        # PyAV's graph lists its filters, and each refers back to it. The collector does not know
        # that this cycle holds many pictures, so it is broken here.
        for member in gc.get_referents(self._graph):
            if isinstance(member, dict | list):
                member.clear()

    def push(self, picture: av.VideoFrame | None) -> None:
        """Give the graph a picture, or None for the end of its input."""
        if not self.has_ended:
            try:
                self._source.push(picture)
            except av.EOFError:
                return  # The filters want no more, though they may have more to give.

    def pull(self) -> av.VideoFrame | None:
        """Return the next picture, or None if the graph needs more input or has ended."""
        try:
            picture = self._sink.pull()
        except av.BlockingIOError:
            return None
        except av.EOFError:
            self.has_ended = True
            return None
        assert isinstance(picture, av.VideoFrame)
        return picture

    def _add_all(self, filters: Sequence[FilterText]) -> tuple[_FilterPad, _FilterPad]:
        """Add and link the filters, and return the one input and the one output that are left."""
        inputs: list[_FilterPad] = []
        outputs: list[_FilterPad] = []
        chained: list[_FilterPad] = []
        for text in filters:
            added = self._add(text)
            for pad in _pads(text, added, "inputs"):
                if pad.label is None and chained:
                    _link(chained.pop(0), pad)
                elif (other := _take(outputs, pad.label)) is not None:
                    _link(other, pad)
                else:
                    inputs.append(pad)
            outputs += chained
            chained = []
            for pad in map(self._guarded, _pads(text, added, "outputs")):
                if (other := _take(inputs, pad.label)) is not None:
                    _link(pad, other)
                else:
                    (chained if text.is_chained and pad.label is None else outputs).append(pad)
        for side, pads in ("input", inputs), ("output", outputs):
            if len(pads) != 1:
                names = ", ".join(_name_of(pad) for pad in pads)
                found = f"{len(pads)}: {names}" if pads else "none"
                raise GraphError(f"it must leave one {side} unconnected, but leaves {found}")
        return inputs[0], outputs[0]

    def _guarded(self, output: _FilterPad) -> _FilterPad:
        """Follow `output` with a filter that changes nothing, but refuses too large a size.

        PyAV does not show the sizes that a graph has settled on, and FFmpeg allocates them at once.
        """
        if self._max_pixels is None or output.filter.outputs[output.number].type != "video":
            return output
        ratio = f"r='if(gt(w*h,{self._max_pixels}),-1,sar)':max=65535"
        guard = _FilterPad(self._graph.add("setsar", ratio), 0, None)
        _link(output, guard)
        return guard._replace(label=output.label, name=_name_of(output))

    def _add(self, text: FilterText) -> Any:
        try:
            return self._graph.add(text.kind, text.arguments or None, name=text.name)
        except av.FFmpegError as error:
            raise GraphError(f"FFmpeg refuses {str(text)!r}: {error.strerror}") from None


def _pads(text: FilterText, added: Any, side: str) -> list[_FilterPad]:
    labels, count = dict(enumerate(getattr(text, side))), len(getattr(added, side))
    if len(labels) > count:
        raise GraphError(f"{text.name} has {len(labels)} labels for its {count} {side}")
    return [_FilterPad(added, number, labels.get(number)) for number in range(count)]


def _take(pads: list[_FilterPad], label: str | None) -> _FilterPad | None:
    """Remove and return the first pad with this label."""
    for place, pad in enumerate(pads):
        if label is not None and pad.label == label:
            return pads.pop(place)
    return None


def _link(output: _FilterPad, next_input: _FilterPad) -> None:
    try:
        output.filter.link_to(next_input.filter, output.number, next_input.number)
    except av.FFmpegError:
        names = f"{_name_of(output)} to {_name_of(next_input)}"
        raise GraphError(f"cannot link {names}, since one is not for video") from None


def _name_of(pad: _FilterPad) -> str:
    return pad.name or str(pad.filter.name) if pad.label is None else f"[{pad.label}]"


def marked_as_interlaced(picture: av.VideoFrame, bottom_first: bool) -> av.VideoFrame:
    """Return the same pixels, marked as two fields in that order. PyAV has no setter."""
    return _passed_through("setfield=bff" if bottom_first else "setfield=tff", picture)


def pixel_aspect_in(picture: av.VideoFrame, before: float) -> float:
    """Return a picture's sample aspect ratio. PyAV has no getter, so a filter spells it as a size.

    That gives it to one part in 65,536, so the likely exact values are tried first: the ratio
    `before` the filters, its inverse, and a simple fraction.
    """
    size = "w='1+floor(min(sar,64)*256)':h='1+round(mod(sar*256,1)*256)'"
    spelt = _passed_through(f"crop=1:1:exact=1,scale={size}:eval=frame:flags=neighbor", picture)
    rough = Fraction((spelt.width - 1) * 256 + spelt.height - 1, 2**16)
    likely = before, 1 / before, float(rough.limit_denominator(256))
    return next((ratio for ratio in likely if abs(ratio - rough) < 2**-16), float(rough)) or 1.0


def _passed_through(text: str, picture: av.VideoFrame) -> av.VideoFrame:
    """Return what filters that hold nothing back make of one picture."""
    graph = FilterGraph(parse_graph(text), picture)
    graph.push(picture)
    result = graph.pull()
    assert result is not None
    return result
