"""The stage protocol, and stages joined into one."""

import copy
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, Never, Self, TypeVar, overload

from streamkit._arguments import without_text
from streamkit._errors import ArgumentError, JointError, UsageError
from streamkit.device._queue import DeviceQueue
from streamkit.flow._context import StageContext
from streamkit.flow._joints import check_joint, declared
from streamkit.flow._pipeline_base import PipelineBase
from streamkit.flow.engine._download import to_host
from streamkit.flow.engine._graph import Graph
from streamkit.flow.engine._node import Node
from streamkit.flow.engine._options import OnError, Options
from streamkit.flow.engine._stage_node import StageNode

In_contra = TypeVar("In_contra", contravariant=True)
Out_co = TypeVar("Out_co", covariant=True)
Next = TypeVar("Next")


class Stage(ABC, Generic[In_contra, Out_co]):
    """One step of a pipeline. Subclass it and write `work`.

    A stage is a description and may serve many runs at once, so the state of a run belongs in
    the local variables of `work`.

    Attributes:
        input_memory: Where the stage wants its input's arrays; the run makes the copies. The
            calls on a "device" stage's queue are kernels. "any" is for a stage that reads no value.
    """

    input_memory: ClassVar[Literal["host", "device", "any"]] = "host"
    _stage_options = Options()

    @abstractmethod
    async def work(self, context: StageContext[In_contra, Out_co]) -> None:
        """Serve one run: set up, take the input from `context`, and clean up."""

    @property
    def name(self) -> str:
        """The name in statistics and errors. A run adds "#2" and so on to repeats."""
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
        retries: int | None = None,
        backoff: tuple[float, float] | None = None,
        timeout: float | None = None,
    ) -> Self:
        """Return a copy with these settings changed. On `a | b` they apply to each stage.

        Args:
            name: The name in statistics and errors.
            queue: A queue to share with others, in place of the stage's own.
            on_error: When an item fails, "raise" (the default) ends the run; "skip" counts the
                item as failed and goes on; a function is given a `Failure`, and then the same.
            retries: How often to try a failed item again first, unless it has emitted something.
            backoff: The first and the longest wait before such a try, in seconds. Each is twice the
                last, and the stage passes nothing on meanwhile. By default there is no wait.
            timeout: The seconds that one try may take, not counting waits for room in the
                output. It then fails with `StageTimeoutError`.
        """
        return self._configured(
            name=name,
            queue=queue,
            on_error=on_error,
            retries=retries,
            backoff=backoff,
            timeout=timeout,
        )

    @overload
    def __or__(self, other: "Sink[Out_co]") -> "Sink[In_contra]": ...
    @overload
    def __or__(self, other: "Stage[Out_co, Next]") -> "Stage[In_contra, Next]": ...
    def __or__(self, other: "Stage[Any, Any]") -> "Stage[Any, Any]":
        check_is_stage(self.name, self._is_sink(), other)
        chain = _SinkChain(self, other) if other._is_sink() else _Chain(self, other)
        chain._output_type("", Any)
        return chain

    def __repr__(self) -> str:
        return f"<Stage {self.name}>"

    if not TYPE_CHECKING:  # Type checkers must go on refusing these.

        def _has_no_source(self, *_):
            raise JointError(
                f"{self.name} needs a source before it, such as Decode(path) or Source(items)"
            )

        __ror__ = open = open_blocking = run_blocking = collect_blocking = _has_no_source

    def _configured(self, **given: Any) -> Self:
        clone = copy.copy(self)
        clone._stage_options = self._stage_options.changed(self.name, **given)
        return clone

    def _is_sink(self) -> bool:
        return False

    def _as_sink(self) -> "Stage[In_contra, Any]":
        """Return the stage for a place that needs a sink. Most stages cannot become one."""
        return self

    def _types(self) -> tuple[Any, ...]:
        return declared(type(self), Stage) or (Any, Any)

    def _output_type(self, upstream_name: str, given: Any) -> Any:
        """Check that the stage takes the `given` type, and return the type that then comes out."""
        takes, gives = self._types()
        check_joint(upstream_name, given, self.name, takes)
        return given if gives is takes and isinstance(gives, TypeVar) else gives

    def _attach(self, graph: Graph, before: Node) -> Node:
        """Add the nodes of one run after `before`, and return the last."""
        if self.input_memory == "host":
            before = to_host(graph, before, self._stage_options)
        node = StageNode(
            graph, self.name, self._stage_options, lambda n: self.work(StageContext(n))
        )
        node.stage, node.input_memory = self, self.input_memory
        node.runs_kernels = self.input_memory == "device"
        node.uploads = node.runs_kernels and graph.memory is not None
        before.feed(node)
        return node


class Sink(Stage[In_contra, Never]):
    """A last step, which emits nothing. A pipeline that ends in one moves without iteration.

    Items reach a sink that `ends_last` at once. After `Run.drain` or `Run.wait`, a loop that takes
    no result for a second is not waited for. An error in such a sink's last step is an event at
    once, and is raised at the run's end.

    Attributes:
        ends_last: In a `Tee`, the sink learns of a source's end only once the later stages, and the
            app's loop, have finished with that source's items. So they can still give it orders.
    """

    ends_last: ClassVar[bool] = False

    def _is_sink(self) -> bool:
        return True


class StructuralStage(Stage[In_contra, Out_co]):
    """A stage such as `Fork` or `Buffer`, which only arranges nodes and runs no user code."""

    async def work(self, context: StageContext[In_contra, Out_co]) -> None:
        raise UsageError(f"{self.name} works only as a part of a pipeline")

    def _configured(self, **given: Any) -> Self:
        if refused := [key for key, value in given.items() if value is not None and key != "name"]:
            raise ArgumentError(f"{self.name}: runs no code on items, so it takes no {refused[0]}")
        return super()._configured(**given)


class _Chain(StructuralStage[Any, Any]):
    """Two stages joined with `|`."""

    def __init__(self, first: Stage[Any, Any], second: Stage[Any, Any]) -> None:
        self._first = first
        self._second = second

    def _configured(self, **given: Any) -> Self:
        if given["name"] is not None:
            raise ArgumentError(f"{self.name}: name the stages one by one")
        first, second = (
            stage if isinstance(stage, StructuralStage) and not isinstance(stage, _Chain)
            else stage._configured(**given)
            for stage in (self._first, self._second)
        )  # fmt: skip
        return type(self)(first, second)

    def _as_sink(self) -> Stage[Any, Any]:
        second = self._second._as_sink()
        return _SinkChain(self._first, second) if second._is_sink() else self

    def default_name(self) -> str:
        return f"{self._first.name} | {self._second.name}"

    def _output_type(self, upstream_name: str, given: Any) -> Any:
        return self._second._output_type(
            self._first.name, self._first._output_type(upstream_name, given)
        )

    def _attach(self, graph: Graph, before: Node) -> Node:
        return self._second._attach(graph, self._first._attach(graph, before))


class _SinkChain(_Chain, Sink[Any]):
    pass


def check_is_stage(upstream_name: str, upstream_is_sink: bool, other: object) -> None:
    if upstream_is_sink:
        raise JointError(f"nothing can follow {upstream_name}, which ends in a sink")
    if isinstance(other, Stage):
        return
    if isinstance(other, type) and issubclass(other, Stage):
        advice = f"; call it, as in {other.__name__}()"
    elif isinstance(other, PipelineBase):
        advice = "; a source comes first, and Merge joins several"
    else:
        advice = "; wrap a function in Map" if callable(other) else ""
    raise JointError(f"only a stage can follow {upstream_name}, not {without_text(other)}{advice}")
