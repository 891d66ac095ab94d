"""Folds what identical layers repeat into one row, and the recompiles of a function into one entry."""

from collections.abc import Sequence
from typing import NamedTuple

from fusionbackend.reporting.records import FrameReport, GraphReport, SubgraphReport
from fusionbackend.splitter import Fallback


def _likeness(fallback: Fallback) -> tuple[object, ...]:
    return fallback.reason, fallback.op, fallback.detail, fallback.file, fallback.line


def fold_fallbacks(fallbacks: Sequence[Fallback]) -> list[list[Fallback]]:
    groups: dict[object, list[Fallback]] = {}
    for fallback in fallbacks:
        groups.setdefault(_likeness(fallback), []).append(fallback)
    return list(groups.values())


def fold_subgraphs(subgraphs: Sequence[SubgraphReport]) -> list[list[SubgraphReport]]:
    """Subgraphs that differ only in their modules and their times."""
    groups: dict[object, list[SubgraphReport]] = {}
    for each in subgraphs:
        passes = [
            (p.name, [(r.executor, r.name, r.count) for r in p.regions], p.failures) for p in each.passes
        ]
        faults = [check for check in each.checks if check.verdict != "ok"]
        key = (each.kind, each.ops, each.saved_bytes, list(map(_likeness, each.fallbacks)), passes, faults)
        groups.setdefault(repr(key), []).append(each)
    return list(groups.values())


def title_of(group: Sequence[SubgraphReport]) -> str:
    numbers = [str(subgraph.index) for subgraph in group]
    if len(group) == 1:
        return f"subgraph {numbers[0]}"
    shown = numbers if len(numbers) <= 4 else [*numbers[:2], "...", numbers[-1]]
    return f"subgraphs {', '.join(shown)} (x{len(group)})"


class Entry(NamedTuple):
    graph: GraphReport
    # The graphs of the function's other traces, and the function, if it has been recompiled.
    others: list[GraphReport]
    frame: FrameReport | None


def fold_recompiles(graphs: Sequence[GraphReport], frames: Sequence[FrameReport]) -> list[Entry]:
    """The trace that was called most stands for the others."""
    by_index = {graph.index: graph for graph in graphs}
    entries = {id(graph): Entry(graph, [], None) for graph in graphs}
    for frame in (frame for frame in frames if len(frame.traces) > 1):
        found = ([by_index.pop(i) for i in trace.graphs if i in by_index] for trace in frame.traces)
        if traces := [each for each in found if each]:
            shown = max(traces, key=lambda each: each[0].calls)
            others = [graph for each in traces if each is not shown for graph in each]
            entries[id(shown[0])] = Entry(shown[0], others, frame)
            for graph in others:
                del entries[id(graph)]
    return list(entries.values())
