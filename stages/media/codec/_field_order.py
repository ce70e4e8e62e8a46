"""Finds which field of an interlaced picture is shown first."""

from typing import Any

import av
import av.filter


class FieldOrder:
    """PyAV has no getter for that flag, so a filter that passes only such pictures is asked."""

    def __init__(self) -> None:
        self._graph: Any = None
        self._kind: tuple[int, int, str] | None = None

    def is_bottom_first(self, picture: av.VideoFrame) -> bool:
        """Return False for a progressive picture."""
        if not picture.interlaced_frame:
            return False
        if (kind := (picture.width, picture.height, picture.format.name)) != self._kind:
            self._graph, self._kind = _passing_bottom_first(*kind), kind
        self._graph.vpush(picture)
        try:
            self._graph.vpull()
        except av.BlockingIOError:
            return False
        return True


def _passing_bottom_first(width: int, height: int, pixel_format: str) -> Any:
    graph: Any = av.filter.Graph()
    graph.threads = 1
    graph.link_nodes(
        graph.add("buffer", video_size=f"{width}x{height}", pix_fmt=pixel_format, time_base="1/1"),
        graph.add("select", "eq(interlace_type,BOTTOMFIRST)"),
        graph.add("buffersink"),
    ).configure()
    return graph
