"""Pipelines: descriptions that can be run, and the sources that they start at."""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    ExitStack,
    contextmanager,
)
from typing import TYPE_CHECKING, Any, Generic, Never, Self, TypeVar

import anyio

from streamkit._arguments import whole
from streamkit._errors import ArgumentError
from streamkit.device._device import Device
from streamkit.device._queue import DeviceQueue
from streamkit.flow._blocking import BlockingContextManager, BlockingRun, wait_blocking
from streamkit.flow._context import StageContext
from streamkit.flow._joints import declared
from streamkit.flow._pipeline_base import PipelineBase
from streamkit.flow._run import Run, RunContextManager
from streamkit.flow._stage import Stage, check_is_stage
from streamkit.flow.engine._graph import Graph
from streamkit.flow.engine._node import Node
from streamkit.flow.engine._options import OnError, Options
from streamkit.flow.engine._source_node import SourceNode
from streamkit.observe._stats import Stats, printable
from streamkit.observe._trace import Trace

T_co = TypeVar("T_co", covariant=True)
Next = TypeVar("Next")


class Pipeline(PipelineBase, Generic[T_co]):
    """An immutable description of a source and its stages, giving items of type T.

    A pipeline can be run many times, and several times at once.

    Order is kept within a source, except by `Map(ordered=False)` and between the branches of a
    `Route`. Context variables reach the stages' functions, on threads too.

    A link is full at 16 frames or 3 MB, by each item's `nbytes`, and always takes one item. A
    blocking source reads up to 16 items or 12 MB ahead, and a file's decoders up to 32 MB for each
    core. A result's memory is reused only once no view of it is alive.
    """

    def __or__(self, stage: Stage[T_co, Next]) -> "Pipeline[Next]":
        check_is_stage(self._label(), self._is_sink(), stage)
        return _Extended(self, stage)

    def open(
        self,
        device: Device | None = None,
        *,
        keep_on_device: bool = False,
        trace: Trace | None = None,
    ) -> AbstractAsyncContextManager[Run[T_co]]:
        """Run the pipeline for the length of an `async with` block.

        Leaving the block cancels what is unfinished and waits until nothing is left of the run.
        To let it finish, iterate to the end, or await `wait` or `drain` first.

        Args:
            device: By default the host, which all such runs share.
            keep_on_device: Leave results in device memory, where they count against it.
            trace: Records what each stage and queue does.
        """
        if device is not None and not isinstance(device, Device):
            raise ArgumentError(f"open: device must be a Device, not {device!r}")
        if trace is not None and not isinstance(trace, Trace):
            raise ArgumentError(f"open: trace must be a Trace, not {trace!r}")
        return RunContextManager(self, device, keep_on_device, trace)

    def open_blocking(
        self, device: Device | None = None, *, trace: Trace | None = None
    ) -> AbstractContextManager[BlockingRun[T_co]]:
        """Like `open`, for a plain `with` and `for`. It runs an event loop on its own thread."""
        return BlockingContextManager(self.open(device, trace=trace))

    async def run(
        self,
        device: Device | None = None,
        *,
        trace: Trace | None = None,
        progress: bool | int = False,
    ) -> Stats:
        """Run to the end, throwing any results away, and return the statistics.

        Args:
            progress: Show a bar of the frames that reach the end. A number is how many will.
        """
        with ExitStack() as stack:
            show = None
            if progress is not False:
                total = None if progress is True else whole("run", "progress", progress, least=0)
                show = stack.enter_context(progress_bar(total))
            async with self.open(device, trace=trace) as run:
                run._require_no_feeding("run")
                ended = False
                while not ended:
                    due = anyio.current_time() + 0.1 if show else math.inf
                    with anyio.CancelScope(deadline=due):
                        async for item in run:
                            del item
                        ended = True
                    if show is not None:
                        show(run.stats())
        return run.stats()

    async def collect(
        self, device: Device | None = None, *, trace: Trace | None = None
    ) -> list[T_co]:
        """Run to the end and return all the results."""
        async with self.open(device, trace=trace) as run:
            run._require_no_feeding("collect")
            return [item async for item in run]

    def run_blocking(
        self,
        device: Device | None = None,
        *,
        trace: Trace | None = None,
        progress: bool | int = False,
    ) -> Stats:
        """Like `run`, but not awaited. It runs an event loop on its own thread.

        So it also works where a loop is running, as in a notebook, and holds that loop meanwhile.
        Ctrl-C cancels the run, and is raised once nothing is left of it.
        """
        return wait_blocking(lambda: self.run(device, trace=trace, progress=progress))

    def collect_blocking(
        self, device: Device | None = None, *, trace: Trace | None = None
    ) -> list[T_co]:
        """Like `collect`, but not awaited. See `run_blocking`."""
        return wait_blocking(lambda: self.collect(device, trace=trace))

    def __repr__(self) -> str:
        return f"<Pipeline {self._label()}>"

    if not TYPE_CHECKING:  # Type checkers must go on refusing these.

        def _is_not_open(self, *_):
            raise TypeError(
                f"{self._label()} only describes the work. In a script, write `with "
                "pipeline.open_blocking() as run: for item in run`, and in async code, `async with "
                "pipeline.open() as run: async for item in run`"
            )

        # A `for` loop falls back on `__getitem__`. With `__iter__`, it would pass for an Iterable.
        __aiter__ = __getitem__ = _is_not_open
        __enter__ = __exit__ = __aenter__ = __aexit__ = _is_not_open

    def _output_type(self) -> Any:
        return (declared(type(self), Pipeline) or (Any,))[0]


class Producer(Pipeline[T_co]):
    """The start of a pipeline. Subclass it and write `work`, as for a `Stage` with no input."""

    _stage_options = Options()

    def __init__(self, *, name: str | None = None) -> None:
        """A subclass that takes a `name` passes it here. It is then as if it were configured."""
        self._stage_options = Options().changed(type(self).__name__, name=name)

    @abstractmethod
    async def work(self, context: StageContext[Never, T_co]) -> None:
        """Serve one run: set up, emit to `context`, and clean up."""

    @property
    def name(self) -> str:
        """The source's name. A run adds "#2" and so on to repeats."""
        return self._stage_options.name or self.default_name()

    def default_name(self) -> str:
        """Return the name to use unless one is configured. Override it to say more."""
        return type(self).__name__

    def configure(
        self,
        *,
        name: str | None = None,
        queue: DeviceQueue | None = None,
        on_error: OnError | None = None,
        timeout: float | None = None,
    ) -> Self:
        """Return a copy with these settings changed.

        Args:
            name: The source's name.
            queue: A queue to share with others, in place of the source's own.
            on_error: When the source fails, "raise" (the default) ends the run; "skip" logs it
                and ends only the source; a function is given a `Failure` in place of the log.
            timeout: The seconds that the source may take to give its next item.
        """
        clone = copy.copy(self)
        clone._stage_options = self._stage_options.changed(
            self._label(), name=name, queue=queue, on_error=on_error, timeout=timeout
        )
        return clone

    def _label(self) -> str:
        kind = type(self).__name__
        return kind if self.name == kind else f"{kind}({self.name})"

    def _given_names(self) -> list[str]:
        return [self._stage_options.name] if self._stage_options.name else []

    def _build(self, graph: Graph) -> Node:
        options = self._stage_options.changed(self._label(), name=self._label())
        return SourceNode(graph, "", options, lambda n: self.work(StageContext(n)), self.name)


class _Extended(Pipeline[Any]):
    """A pipeline with one more stage at its end."""

    def __init__(self, before: Pipeline[Any], stage: Stage[Any, Any]) -> None:
        self._before = before
        self._stage = stage
        self._type = stage._output_type(before._label(), before._output_type())

    def _label(self) -> str:
        return f"{self._before._label()} | {self._stage.name}"

    def _is_sink(self) -> bool:
        return self._stage._is_sink()

    def _given_names(self) -> list[str]:
        return self._before._given_names()

    def _output_type(self) -> Any:
        return self._type

    def _build(self, graph: Graph) -> Node:
        return self._stage._attach(graph, self._before._build(graph))


@contextmanager
def progress_bar(total: int | None) -> Iterator[Callable[[Stats], None]]:
    try:
        from tqdm.auto import tqdm
    except ImportError as error:
        raise ImportError(
            "progress needs tqdm: install streamkit-video's extra 'progress'"
        ) from error

    class Bar(tqdm):  # type: ignore[misc, type-arg, unused-ignore]
        monitor_interval = 0  # or it would leave a thread

    with Bar(total=total, unit=" frames") as bar:

        def show(stats: Stats) -> None:
            bar.set_postfix_str(f"busiest: {printable(stats.bottleneck or 'none')}", refresh=False)
            bar.update(stats.stages[-1].consumed - bar.n)

        yield show
