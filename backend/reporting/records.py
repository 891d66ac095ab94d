"""What ran where, and why anything fell back. `reporting` turns these into text and pages."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from fusionbackend.lowering.ir import Origin
from fusionbackend.reporting.reading import read
from fusionbackend.splitter import Fallback
from fusionbackend.splitter.origins import code_at


class Printable:
    # `text` sets it, so that records need not import what prints them.
    describe: ClassVar[Callable[[object], str]]

    def __str__(self) -> str:
        return Printable.describe(self)


@dataclass
class Place:
    """A line of the user's code, and its text."""

    file: str
    line: int
    module: str = ""
    code: str = ""

    @staticmethod
    def at(file: str, line: int, module: str = "") -> Place:
        return Place(file, line, module, code_at(file, line))

    @staticmethod
    def of(origin: Origin) -> Place:
        return Place.at(origin.file, origin.line, origin.module)


@dataclass
class Finding(Printable):
    """Something that makes a run slow or wrong, and what to do about it."""

    kind: str
    place: Place
    cause: str
    remedy: str
    # A rough estimate of the time that it costs, to rank findings by. None if results are wrong.
    seconds: float | None
    times: int = 1


@dataclass
class Summary(Printable):
    # Of the graphs' work. Eager ran the rest. They are None if the report does not hold the work.
    compiled_share: float | None
    inductor_share: float | None
    # The number of functions that Dynamo left to eager, and whose work is not known.
    uncounted_functions: int
    # The costliest comes first.
    findings: list[Finding]


@dataclass
class RegionReport:
    """One kernel or library call. `count` says how often the pass runs one like it."""

    executor: str
    name: str
    primitives: list[str]
    count: int = 1
    # Over all `count` launches, if `explain` has measured them.
    microseconds: float | None = None
    gigabytes_per_second: float | None = None


@dataclass
class FailureReport(Printable):
    """A region that an executor could not compile or launch, and that went to the next one."""

    executor: str
    region: str
    error: str
    source: str | None
    repro: str | None = None


@dataclass
class CheckReport(Printable):
    """One call of a pass beside eager. `verdict` is "ok", "fault", "non_finite" or "skipped"."""

    name: str
    verdict: str
    detail: str
    # Where a fault starts.
    region: str = ""
    op: str = ""
    file: str = ""
    line: int = 0
    module: str = ""
    repro: str | None = None
    # The text of that line.
    code: str = ""


@dataclass
class PassReport(Printable):
    """`name` is "mask_summary", or ends in "forward", "backward", "check" or "row_count"."""

    name: str
    regions: list[RegionReport] = field(default_factory=list)
    failures: list[FailureReport] = field(default_factory=list)
    # Why an executor left work of its kind to the next.
    declined: list[str] = field(default_factory=list)
    compile_seconds: float = 0.0
    # Whether it came from the disk cache.
    cached: bool = False
    # A pass is replayed as several CUDA graphs, and these count each one.
    graph_captures: int = 0
    graph_replays: int = 0
    # Why some call, or some part of each, ran without a CUDA graph.
    without_graph: list[str] = field(default_factory=list)
    seconds_by_stage: dict[str, float] = field(default_factory=dict)
    # What became of the rewrites that users look for, and why any was left out.
    rewrites: list[str] = field(default_factory=list)
    # A rough estimate of one call's time on a fast GPU.
    likely_seconds: float = 0.0
    # For each set of rows that it counts: how many all calls have had, and how many they have skipped.
    rows: list[int] = field(default_factory=list)
    skipped_rows: list[int] = field(default_factory=list)

    def launches(self, executor: str) -> int:
        return sum(region.count for region in self.regions if region.executor == executor)


@dataclass
class SubgraphReport(Printable):
    """`kind` is "supported" or "fallback". A supported one has fallbacks if some call of it ran in eager."""

    index: int
    kind: str
    ops: int
    fallbacks: list[Fallback] = field(default_factory=list)
    passes: list[PassReport] = field(default_factory=list)
    # What forward keeps for backward, apart from its inputs, at the sizes of the first call.
    saved_bytes: int = 0
    # Who runs a fallback: "eager" or "inductor".
    fallback_runner: str = "eager"
    checks: list[CheckReport] = field(default_factory=list)
    repros: list[str] = field(default_factory=list)
    # The bytes that its ops would move in eager in one call.
    work: int = 0
    # The calls of a supported subgraph that ran in eager.
    eager_calls: int = 0
    # The op below which backward skips no rows, with the time of one call's matmuls there.
    unskipped: list[Finding] = field(default_factory=list)


@dataclass
class GraphReport(Printable):
    """One graph from Dynamo. `file` and `line` are where its first op is."""

    index: int
    file: str = ""
    line: int = 0
    subgraphs: list[SubgraphReport] = field(default_factory=list)
    # Why an executor that was asked for is not in use, by name.
    unavailable_executors: dict[str, str] = field(default_factory=dict)
    # The time to record, split and lower it. Each pass has the time of the later stages.
    lowering_seconds: float = 0.0
    calls: int = 0
    # What each call loses by waits for the GPU, and by fast paths that it misses.
    losses: list[Finding] = field(default_factory=list)
    # The text of its first line.
    code: str = ""

    @property
    def fallbacks(self) -> list[Fallback]:
        return [fallback for subgraph in self.subgraphs for fallback in subgraph.fallbacks]

    def to_dict(self) -> dict[str, Any]:
        def plain(items: list[tuple[str, Any]]) -> dict[str, Any]:
            fields = dict(items)
            reason = fields.get("reason")
            return fields | {"reason": reason.value, "advice": reason.advice} if reason else fields

        return dataclasses.asdict(self, dict_factory=plain)

    @staticmethod
    def from_dict(fields: dict[str, Any]) -> GraphReport:
        """Fields that an older release did not write get their defaults. An error names the field."""
        return read(GraphReport, fields, "graph")


@dataclass
class BreakReport:
    """A graph break. The cause and the hint are Dynamo's."""

    place: Place
    cause: str
    hint: str


@dataclass
class TraceReport:
    """One time that Dynamo took up a function. `outcome` is "compiled", "skipped", "limit" or "failed"."""

    outcome: str
    seconds: float = 0.0
    # The indices of the graphs that it gave.
    graphs: list[int] = field(default_factory=list)
    breaks: list[BreakReport] = field(default_factory=list)
    # For a recompile, the condition of the trace before it that no longer held, and the line behind that.
    guard: str = ""
    place: Place = field(default_factory=lambda: Place("", 0))


@dataclass
class FrameReport:
    """A function as Dynamo sees it. What follows a graph break is a function of its own."""

    name: str
    place: Place
    traces: list[TraceReport] = field(default_factory=list)
    # The calls that ran in eager because of the recompile limit. Only the `report` switch counts them all.
    eager_calls: int = 0


@dataclass
class WaitReport:
    """A line that read a tensor's values on the host `count` times, within the first `steps` of a run."""

    place: Place
    method: str
    count: int = 0
    steps: int = 0
    # The calls of all graphs in those steps.
    graph_calls: int = 0


@dataclass
class KernelTime:
    """What one line's kernel or library call takes in a step. `graph` is empty if it is not compiled here."""

    name: str
    # "matmul", "attention", "convolution", "elementwise", "communication", "transfer" or "other".
    kind: str
    # "forward", "backward", "optimizer" or "other".
    phase: str
    # The file and line at which its graph starts.
    graph: str
    place: Place
    calls: float = 0.0
    seconds: float = 0.0
    # These are 0 where they are not known.
    moved_bytes: float = 0.0
    flops: float = 0.0
    # What those would take at the rates of the device's best copy and matmul.
    seconds_for_bytes: float = 0.0
    seconds_for_flops: float = 0.0


@dataclass
class SavedMemory:
    """The bytes of a module's results that backward needs, when the most are held."""

    graph: str
    module: str
    size: int


@dataclass
class Profile(Printable):
    """Its times are for one step, which holds the batches between two updates of the weights."""

    device: str
    # How many the kernels' times are the mean of.
    steps: int
    batches: int
    step_seconds: float
    # For the rest of the step, the device runs nothing.
    busy_seconds: float
    kernels: list[KernelTime] = field(default_factory=list)
    saved: list[SavedMemory] = field(default_factory=list)
