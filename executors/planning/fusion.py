"""Merges regions greedily, by the bytes of memory traffic that each merge saves."""

from collections.abc import Iterable

from fusionbackend.executors.interface import Region
from fusionbackend.lowering.ir import Value

# How far back a region looks for a partner. It keeps the work linear, and buffers short-lived.
_WINDOW = 24
# A merge that delays a region may hold this many bytes longer for each byte of traffic that it saves.
_HOLDING_LIMIT = 16


def _writes(region: Region) -> set[Value]:
    return {value for root in region.roots for value in root.outputs}


def _held(region: Region, read_later: set[Value]) -> int:
    return sum(value.likely_bytes for value in region.reads if value.node and value not in read_later)


def fuse(regions: Iterable[Region]) -> tuple[list[Region], list[str]]:
    """The merged regions in an order that can run, and why producers were kept from their consumers."""
    steps: list[Region] = []
    refusals: list[str] = []
    for region in regions:
        steps.append(region)
        position: int | None = len(steps) - 1
        while position is not None:
            position = _merge_best(steps, position, refusals)
    return steps, refusals


def _merge_best(steps: list[Region], position: int, refusals: list[str]) -> int | None:
    """Merge the step at `position` with its best earlier partner, and return where the result is."""
    later = steps[position]
    if not later.executor.fuses:
        return None
    reads = set(later.reads)
    # Walking back: the steps that `later` depends on, and all that those read.
    ancestors: set[int] = set()
    read_by_ancestors: set[Value] = set()
    best: tuple[int, int, Region] | None = None
    reasons = []
    for index in reversed(range(max(position - _WINDOW, 0), position)):
        earlier = steps[index]
        writes = _writes(earlier)
        feeds, feeds_indirectly = not writes.isdisjoint(reads), not writes.isdisjoint(read_by_ancestors)
        is_related = feeds or index == position - 1 or not reads.isdisjoint(earlier.reads)
        if earlier.executor is later.executor and is_related:
            outcome = "another step lies between them" if feeds_indirectly else earlier.merged(later)
            if (
                ancestors
                and not isinstance(outcome, str)
                and outcome[1] * _HOLDING_LIMIT < _held(earlier, reads)
            ):
                outcome = "the producer's operands would have to be kept for longer"
            if isinstance(outcome, str):
                reasons += [f"{earlier.name} -> {later.name}: {outcome}"] * feeds
            elif best is None or outcome[1] > best[0]:
                best = (outcome[1], index, outcome[0])
        if feeds or feeds_indirectly:
            ancestors.add(index)
            read_by_ancestors.update(earlier.reads)
    if best is None:
        refusals += reasons
        return None
    _, index, merged = best
    between = range(index + 1, position)
    before = [steps[i] for i in between if i in ancestors]
    steps[index : position + 1] = [*before, merged, *(steps[i] for i in between if i not in ancestors)]
    return index + len(before)
