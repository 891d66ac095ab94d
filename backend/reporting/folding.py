"""Folds what identical layers repeat into one row."""

from collections.abc import Sequence

from fusionbackend.reporting.records import SubgraphReport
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
