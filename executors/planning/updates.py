"""Orders the steps that update inputs, so that those for one tensor fuse and can work in place.

An optimizer takes each op through all its tensors, which leaves them too far apart for fusion to see.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from fusionbackend.executors.interface import Region
from fusionbackend.executors.planning.fusion import HOLDING_LIMIT, WINDOW
from fusionbackend.lowering.ir import Value


def with_updates_delayed(regions: Sequence[Region], updates: Mapping[Value, Value]) -> Sequence[Region]:
    """A late step runs just before its result is read, or else after the last reader of what it replaces."""
    if not updates:
        return regions
    readers: dict[Value, list[int]] = defaultdict(list)
    for position, region in enumerate(regions):
        for value in region.reads:
            readers[value].append(position)
    late = _late_ones(regions, updates, readers)
    ordered: dict[Region, None] = {}
    # The late steps that must run before a buffer is read, before one is overwritten, and after a step.
    makers: dict[Value, Region] = {}
    late_readers: dict[Value, list[Region]] = defaultdict(list)
    followers: dict[Region, list[Region]] = defaultdict(list)

    def run(first: Region) -> None:
        pending = [first]
        while pending:
            region = pending[-1]
            before = [makers[value] for value in region.reads if value in makers]
            before += [
                x for new in region.writes if new in updates for x in late_readers.pop(updates[new], ())
            ]
            if before := [each for each in before if each not in ordered and each is not region]:
                pending += reversed(before)
            else:
                ordered[pending.pop()] = None
                pending += followers.pop(region, ())

    for region in regions:
        if region not in late:
            run(region)
            continue
        (result,) = region.writes
        makers[result] = region
        for value in region.reads:
            late_readers[value].append(region)
        if not readers[result]:
            followers[regions[readers[updates[result]][-1]]].append(region)
    return list(ordered)


def _late_ones(
    regions: Sequence[Region], updates: Mapping[Value, Value], readers: Mapping[Value, list[int]]
) -> set[Region]:
    """The updates, and the steps that only serve them, whose next reader is out of fusion's sight."""
    serving: set[int] = set()
    for position, region in reversed(list(enumerate(regions))):
        result, *others = region.writes
        can_move = not (others or region.is_ordered) and region.executor.fuses_node(region.roots[0])
        if can_move and (result in updates or (readers[result] and serving.issuperset(readers[result]))):
            serving.add(position)
    late: set[Region] = set()
    # Waiting holds no memory for inputs, their new values, and the results of steps that wait too.
    free = set(updates)
    for position in sorted(serving):
        region = regions[position]
        (result,) = region.writes
        later = [x for value in {result, updates.get(result, result)} for x in readers[value] if x > position]
        held = sum(x.likely_bytes for x in region.reads if x.node and x not in free)
        if later and min(later) > position + WINDOW and held * HOLDING_LIMIT <= result.likely_bytes:
            late.add(region)
            free.add(result)
    return late
