"""Folds what identical layers repeat into one row, and the recompiles of a function into one entry."""

import dataclasses
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fusionbackend.reporting.records import FrameReport, GraphReport, KernelTime, Profile, SubgraphReport
from fusionbackend.splitter import Fallback

PHASES = ("forward", "backward", "optimizer", "other")
NOT_COMPILED = "not compiled here"
# This many numbered modules with modules of their own count as layers.
_FEWEST_LAYERS = 3
# A module with less of the time and of the saved memory gets no row.
_LEAST_SHARE = 0.005
# Dynamo writes `a.b`, `a[0]` or `a._modules['b']`.
_PART = re.compile(r"""(?:_modules)?\[(['"]?)(.*?)\1\](?=[.[]|$)|([^.[]+)""")
_SUMS = ("calls", "seconds", "moved_bytes", "flops", "seconds_for_bytes", "seconds_for_flops")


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


def _by_phase() -> dict[str, float]:
    return defaultdict(float)


@dataclass
class Share:
    """The part of a profile that one module or one kind of kernel has."""

    name: str
    depth: int = 0
    seconds: dict[str, float] = field(default_factory=_by_phase)
    saved: int = 0
    # If it stands for several layers, the seconds of each.
    layers: dict[int, dict[str, float]] = field(default_factory=lambda: defaultdict(_by_phase))

    @property
    def total(self) -> float:
        return sum(self.seconds.values())


def by_kind(profile: Profile) -> list[Share]:
    shares: dict[str, Share] = {}
    for kernel in profile.kernels:
        shares.setdefault(kernel.kind, Share(kernel.kind)).seconds[kernel.phase] += kernel.seconds
    return sorted(shares.values(), key=lambda share: -share.total)


def _parts_of(module: str) -> list[str]:
    return [key or name for _, key, name in _PART.findall(module)]


def _folded_paths(profile: Profile) -> dict[str, list[str]]:
    """The parts of each module's name, with a star for the number of a layer."""
    modules = [*(each.place.module for each in profile.kernels), *(each.module for each in profile.saved)]
    paths = {module: _parts_of(module) for module in modules}
    for depth in range(max(map(len, paths.values()), default=0)):
        numbered = [path for path in paths.values() if path[depth:] and re.fullmatch(r"\d{1,9}", path[depth])]
        numbers = defaultdict(set)
        for path in (path for path in numbered if path[depth + 1 :]):
            numbers[tuple(path[:depth])].add(path[depth])
        for path in numbered:
            layers = numbers[tuple(path[:depth])]
            path[depth] = "*" if len(layers) >= _FEWEST_LAYERS and path[depth] in layers else path[depth]
    return paths


@dataclass
class _Branch:
    share: Share
    children: dict[str, "_Branch"] = field(default_factory=dict)

    def along(self, names: Iterable[str]) -> Iterator[Share]:
        branch = self
        for name in names:
            branch = branch.children.setdefault(name, _Branch(Share(name)))
            yield branch.share


def by_module(profile: Profile) -> list[Share]:
    """A tree, row by row. Its roots are the graphs, and the work outside them, which goes by op."""
    paths, top = _folded_paths(profile), _Branch(Share(""))
    for kernel in profile.kernels:
        module = kernel.place.module
        names = [kernel.graph, *paths[module]] if kernel.graph else [NOT_COMPILED, kernel.name]
        shares = list(top.along(names))
        for share in (top.share, *shares):
            share.seconds[kernel.phase] += kernel.seconds
        numbers = (x for x in zip(shares[1:], _parts_of(module)) if x[0].name == "*" != x[1])
        if kernel.graph and (outermost := next(numbers, None)):
            outermost[0].layers[int(outermost[1])][kernel.phase] += kernel.seconds
    for each in profile.saved:
        for share in (top.share, *top.along([each.graph, *paths[each.module]])):
            share.saved += each.size
    rows = list(_rows(top, top.share))
    for row in (row for row in rows if row.depth == 0 and row.name != NOT_COMPILED):
        row.name = f"graph at {os.path.basename(row.name)}"
    return rows


def _rows(top: _Branch, whole: Share) -> Iterator[Share]:
    pending = [(top, -1)]
    while pending:
        branch, depth = pending.pop()
        share = branch.share
        # A list of layers, or a wrapper, has nothing of its own.
        while depth > 0 and len(branch.children) == 1 and not share.layers:
            (child,) = branch.children.values()
            if (child.share.seconds, child.share.saved) != (share.seconds, share.saved):
                break
            branch, share = child, dataclasses.replace(child.share, name=f"{share.name}.{child.share.name}")
        is_seen = share.total > _LEAST_SHARE * whole.total or share.saved > _LEAST_SHARE * whole.saved
        if depth >= 0 and is_seen:
            count = f" (x{len(share.layers)})" * bool(share.layers)
            yield dataclasses.replace(share, name=share.name + count, depth=depth)
        pending += ((x, depth + 1) for x in sorted(branch.children.values(), key=lambda x: x.share.total))


def fold_kernels(profile: Profile) -> list[KernelTime]:
    """The longest comes first."""
    paths, groups = _folded_paths(profile), defaultdict(list)
    for each in profile.kernels:
        module = ".".join(paths[each.place.module])
        groups[module, each.name, each.kind, each.phase, each.graph, each.place.file, each.place.line].append(
            each
        )
    return sorted(
        (_summed(group, module) for (module, *_), group in groups.items()), key=lambda x: -x.seconds
    )


def _summed(group: Sequence[KernelTime], module: str) -> KernelTime:
    sums: dict[str, Any] = {name: sum(getattr(each, name) for each in group) for name in _SUMS}
    return dataclasses.replace(group[0], place=dataclasses.replace(group[0].place, module=module), **sums)
