"""Merges regions greedily, by the bytes of memory traffic that each merge saves."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from fusionbackend.executors.interface import Region
from fusionbackend.lowering.ir import Value

# How far back a region looks for a partner. It keeps the work linear, and buffers short-lived.
_WINDOW = 24
# A merge that delays a region may hold this many bytes longer for each byte of traffic that it saves.
_HOLDING_LIMIT = 16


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


def with_updates_delayed(regions: Sequence[Region], updates: Mapping[Value, Value]) -> list[Region]:
    """Move each update of an input to where its old or new value is next read, if that is out of sight.

    An optimizer takes each op through all its tensors, so the steps for one tensor lie far apart.
    """
    next_reader: dict[Value, int] = {}
    last_reader: dict[Value, Region] = {}
    late: set[Region] = set()
    for position, region in reversed(list(enumerate(regions))):
        new, *others = region.writes
        if (
            new in updates
            and not others
            and region.executor.fuses_node(region.roots[0])
            and not region.is_ordered
        ):
            readers = [next_reader[value] for value in (new, updates[new]) if value in next_reader]
            held = sum(x.likely_bytes for x in region.reads if x.node and x not in updates)
            if readers and min(readers) > position + _WINDOW and held * _HOLDING_LIMIT <= new.likely_bytes:
                late.add(region)
        next_reader.update(dict.fromkeys(region.reads, position))
        last_reader.update({value: region for value in region.reads if value not in last_reader})

    ordered: dict[Region, None] = {}
    # The late regions that must run before a buffer is read, and before an input is overwritten.
    makers: dict[Value, Region] = {}
    readers_of: dict[Value, list[Region]] = {}
    # Those that can overwrite their input once a region has run.
    followers: dict[Region, list[Region]] = {}

    def run(first: Region) -> None:
        pending = [first]
        while pending:
            region = pending[-1]
            before = [makers[value] for value in region.reads if value in makers]
            before += [x for new in region.writes if new in updates for x in readers_of.pop(updates[new], ())]
            if before := [each for each in before if each not in ordered and each is not region]:
                pending += reversed(before)
            else:
                ordered[pending.pop()] = None
                pending += followers.pop(region, ())

    for region in regions:
        if region not in late:
            run(region)
            continue
        (new,) = region.writes
        makers[new] = region
        for value in region.reads:
            readers_of.setdefault(value, []).append(region)
        if new not in next_reader:
            followers.setdefault(last_reader[updates[new]], []).append(region)
    return list(ordered)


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
    for index in reversed(range(max(position - _WINDOW, 0), position)):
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
        and outcome[1] * _HOLDING_LIMIT < _held(earlier, set(later.reads))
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
