"""Merges regions greedily, by the bytes of memory traffic that each merge saves."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fusionbackend.executors.interface import Region
from fusionbackend.lowering.ir import Value

# How far back a region looks for a partner. It keeps the work linear, and buffers short-lived.
WINDOW = 24
# A merge that delays a region may hold this many bytes longer for each byte of traffic that it saves.
HOLDING_LIMIT = 16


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
    return _with_late_ones_delayed(steps), refusals


def _with_late_ones_delayed(steps: list[Region]) -> list[Region]:
    waiting: list[Region] = []
    ordered: list[Region] = []
    for step in steps:
        if due := [late for late in waiting if any(value in step.reads for value in late.writes)]:
            ordered += due
            waiting = [late for late in waiting if late not in due]
        (waiting if step.runs_late else ordered).append(step)
    return ordered + waiting


class _Neighbour(NamedTuple):
    """An earlier step as a later one sees it."""

    place: int
    feeds: bool
    # Whether it must run before some step between them, which the later one must follow.
    feeds_indirectly: bool


def _neighbours(steps: list[Region], position: int) -> Iterator[_Neighbour]:
    """The steps within the window before `position`, nearest first."""
    reads, follows_effects = set(steps[position].reads), steps[position].is_ordered
    read_by_ancestors: set[Value] = set()
    for index in reversed(range(max(position - WINDOW, 0), position)):
        earlier, writes = steps[index], steps[index].writes
        if earlier.is_barrier:
            return
        is_ordered = follows_effects and earlier.is_ordered
        neighbour = _Neighbour(
            index, not reads.isdisjoint(writes), is_ordered or not read_by_ancestors.isdisjoint(writes)
        )
        yield neighbour
        if neighbour.feeds or neighbour.feeds_indirectly:
            read_by_ancestors.update(earlier.reads)
            follows_effects |= earlier.is_ordered


def _merged(earlier: Region, later: Region, is_delayed: bool) -> tuple[Region, int] | str:
    outcome = earlier.merged(later)
    if (
        is_delayed
        and not isinstance(outcome, str)
        and outcome[1] * HOLDING_LIMIT < _held(earlier, set(later.reads))
    ):
        return "the producer's operands would have to be kept for longer"
    return outcome


def _merge_best(steps: list[Region], position: int, refusals: list[str]) -> int | None:
    """Merge the step at `position` with its best earlier partner, and return where the result is."""
    later = steps[position]
    if not later.executor.fuses_node(later.roots[0]):
        return None
    ancestors: set[int] = set()
    merges: list[tuple[Region, int, int]] = []
    reasons = []
    for index, feeds, feeds_indirectly in _neighbours(steps, position):
        earlier = steps[index]
        if earlier.executor is later.executor and (
            feeds or index == position - 1 or any(value in earlier.reads for value in later.reads)
        ):
            outcome = (
                "another step lies between them"
                if feeds_indirectly
                else _merged(earlier, later, bool(ancestors))
            )
            if not isinstance(outcome, str):
                merges.append((*outcome, index))
            elif feeds:
                reasons.append(f"{earlier.name} -> {later.name}: {outcome}")
        if feeds or feeds_indirectly:
            ancestors.add(index)
    if not merges:
        refusals += reasons
        return None
    merged, _, index = max(merges, key=lambda merge: merge[1])
    between = range(index + 1, position)
    before = [steps[i] for i in between if i in ancestors]
    steps[index : position + 1] = [*before, merged, *(steps[i] for i in between if i not in ancestors)]
    return index + len(before)
