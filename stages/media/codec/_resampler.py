"""Converts sound to float32 of another rate and layout."""

from collections.abc import Iterator
from fractions import Fraction

import av
import numpy as np
from av.filter import Graph
from numpy.typing import NDArray

Samples = NDArray[np.float32]
"""Of shape (channels, samples)."""


class Resampler:
    """Takes frames like `first`.

    PyAV's own resampler starts threads that last until the garbage collector finds it, and a
    forked child that collects it waits for them for ever. This is the same graph with no threads.
    """

    def __init__(self, first: av.AudioFrame, layout: av.AudioLayout, rate: int) -> None:
        graph = self._graph = Graph()
        graph.threads = 1
        source = graph.add_abuffer(
            sample_rate=first.sample_rate,
            format=first.format.name,
            layout=first.layout.name,
            time_base=Fraction(1, first.sample_rate),
        )
        wanted = f"sample_fmts=flt:sample_rates={rate}:channel_layouts={layout.name}"
        # FFmpeg adds up the channels of floats unscaled, so a mix could be three times too loud.
        mixer = graph.add("aresample", "rematrix_maxval=1")
        sink = graph.add("abuffersink")
        graph.link_nodes(source, mixer, graph.add("aformat", wanted), sink).configure()

    def convert(self, frame: av.AudioFrame | None) -> Iterator[Samples]:
        """Give the samples that are ready after `frame`. None means that there are no more."""
        self._graph.push(frame)
        while True:
            try:
                converted = self._graph.pull()
            except (av.BlockingIOError, av.EOFError):
                return
            assert isinstance(converted, av.AudioFrame)
            yield np.asarray(converted.to_ndarray(), np.float32).reshape(converted.samples, -1).T
