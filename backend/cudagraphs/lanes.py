"""Spreads a graph's steps over a few streams, so that small kernels run beside large ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fusionbackend.executors.plan import Step
from fusionbackend.lowering.sizes import hint

LANES = 3
_LAUNCH_PICOSECONDS = 3_000_000
_CROSSING_PICOSECONDS = 2_000_000


class Slot(NamedTuple):
    lane: int
    # The steps in other lanes that have to finish first.
    after: tuple[int, ...]


def dependencies(steps: Sequence[Step], spans: Mapping[str, tuple[int, int]]) -> list[set[int]]:
    """For each step, earlier ones that it must follow. `spans` say where buffers lie in shared memory."""
    writer: dict[str, int] = {}
    users: dict[str, list[int]] = {}
    result = []
    for index, step in enumerate(steps):
        earlier = {writer[name] for name in step.reads if name in writer}
        for name in (*step.allocations, *step.overwritten):
            earlier.update(users.get(name, ()))
            if name in spans and name not in users:
                start, end = spans[name]
                sharers = (
                    other
                    for other in users
                    if other in spans and spans[other][0] < end and start < spans[other][1]
                )
                earlier.update(user for other in sharers for user in users[other])
            writer[name] = index
        for name in (*step.reads, *step.allocations):
            users.setdefault(name, []).append(index)
        result.append(earlier)
    return result


def assign_lanes(steps: Sequence[Step], spans: Mapping[str, tuple[int, int]]) -> list[Slot]:
    """Each step goes where it could start soonest."""
    slots: list[Slot] = []
    ends: list[int] = []
    free_at = [0] * LANES
    for step, earlier in zip(steps, dependencies(steps, spans)):
        starts = [
            max([free, *(ends[i] + _CROSSING_PICOSECONDS * (slots[i].lane != lane) for i in earlier)])
            for lane, free in enumerate(free_at)
        ]
        lane = starts.index(min(starts))
        free_at[lane] = starts[lane] + _LAUNCH_PICOSECONDS + hint(step.picoseconds)
        ends.append(free_at[lane])
        latest = {slots[i].lane: i for i in sorted(earlier) if slots[i].lane != lane}
        slots.append(Slot(lane, tuple(latest.values())))
    return slots
