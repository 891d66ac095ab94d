"""What ran where, and why anything fell back."""

import dataclasses
import textwrap
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from fusionbackend.splitter import Fallback


@dataclass
class RegionReport:
    """One kernel or library call. `count` says how often the pass runs one like it."""

    executor: str
    name: str
    primitives: list[str]
    count: int = 1


@dataclass
class FailureReport:
    """A region that an executor could not compile or launch, and that went to the next one."""

    executor: str
    region: str
    error: str
    source: str | None

    def __str__(self) -> str:
        return f"{self.executor} failed on {self.region}: {_one_line(self.error[:300])}"


@dataclass
class PassReport:
    """`name` is "forward", "backward", "mask_check", "general_forward" or "general_backward"."""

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

    def launches(self, executor: str) -> int:
        return sum(region.count for region in self.regions if region.executor == executor)

    def __str__(self) -> str:
        parts = []
        for executor in dict.fromkeys(region.executor for region in self.regions):
            names: Counter[str] = Counter()
            for region in self.regions:
                names[region.name] += region.count * (region.executor == executor)
            listed = ", ".join(
                name if count == 1 else f"{name} x{count}" for name, count in names.most_common() if count
            )
            text = f"{executor} ({self.launches(executor)}): {listed}"
            parts.append(textwrap.fill(text, 110, initial_indent="  ", subsequent_indent="    "))
        parts += [f"  {note}" for note in (*self.declined, *self.failures)]
        if self.graph_captures:
            parts.append(f"  CUDA graphs: {self.graph_captures} captured, {self.graph_replays} replayed")
        parts += [f"  without a CUDA graph: {_one_line(why)}" for why in self.without_graph]
        origin = "read from the cache" if self.cached else "compiled"
        return "\n".join([f"{self.name}, {origin} in {self.compile_seconds:.2f} s", *parts])


@dataclass
class SubgraphReport:
    """`kind` is "supported" or "fallback". A supported one has fallbacks if some call of it ran in eager."""

    index: int
    kind: str
    ops: int
    fallbacks: list[Fallback] = field(default_factory=list)
    passes: list[PassReport] = field(default_factory=list)
    # What forward keeps for backward, apart from its inputs, at the sizes of the first call.
    saved_bytes: int = 0

    def __str__(self) -> str:
        title = f"subgraph {self.index}: {self.kind}, {_count(self.ops, 'op')}"
        if self.saved_bytes:
            title += f", saves {self.saved_bytes:,} bytes for backward"
        reasons = Counter(map(describe_fallback, self.fallbacks))
        lines = [text if count == 1 else f"{text} (x{count})" for text, count in reasons.items()]
        return "\n".join([title, *(textwrap.indent(part, "  ") for part in [*lines, *map(str, self.passes)])])


@dataclass
class GraphReport:
    """One graph from Dynamo. `file` and `line` are where its first op is."""

    index: int
    file: str = ""
    line: int = 0
    subgraphs: list[SubgraphReport] = field(default_factory=list)
    # Why an executor that was asked for is not in use, by name.
    unavailable_executors: dict[str, str] = field(default_factory=dict)

    @property
    def fallbacks(self) -> list[Fallback]:
        return [fallback for subgraph in self.subgraphs for fallback in subgraph.fallbacks]

    def to_dict(self) -> dict[str, Any]:
        def plain(items: list[tuple[str, Any]]) -> dict[str, Any]:
            return {key: value.value if key == "reason" else value for key, value in items}

        return dataclasses.asdict(self, dict_factory=plain)

    def __str__(self) -> str:
        place = f" ({_one_line(self.file)}:{self.line})" if self.file else ""
        counts = f"{_count(len(self.subgraphs), 'subgraph')}, {_count(len(self.fallbacks), 'fallback')}"
        notes = [f"{name} is not in use: {why}" for name, why in self.unavailable_executors.items()]
        parts = [textwrap.indent(part, "  ") for part in [*notes, *map(str, self.subgraphs)]]
        return "\n".join([f"fusionbackend graph {self.index}{place}: {counts}", *parts])


def describe_fallback(fallback: Fallback) -> str:
    place = f" at {fallback.file}:{fallback.line}" if fallback.file else ""
    return _one_line(f"{fallback.op}{place}: {fallback.detail} [{fallback.reason.value}]")


def _one_line(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
