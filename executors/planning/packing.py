"""Brings independent steps together so that they can share a launch, without raising the peak of memory.

One sweep moves steps up to earlier ones. A second does the same from the end, and so moves steps down.
"""

import itertools
from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Protocol

from fusionbackend.executors.interface import Region
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.lowering.ir import Value

# How many of the latest groups a step tries, and how far it may move. They keep the work linear.
_TRIES, _FURTHEST = 8, 2048
# A larger temporary never lives longer for the sake of a launch.
_LARGEST_HELD = 8 << 20
# By how many bytes the peak may grow.
_SLACK = 1 << 20


class Packer(Protocol):
    def may_pack(self, region: Region) -> bool:
        """A quick test, which most steps that will stay alone should fail."""

    def kind(self, region: Region) -> Hashable:
        """Steps of one kind are the best company for each other."""

    def join(self, group: list[Region], others: list[Region]) -> bool:
        """Add `others` to `group`, if one launch can run them all."""


def grouped(
    regions: Sequence[Region], placement: Placement, needed: Collection[Value], packer: Packer
) -> list[list[Region]]:
    """Groups of independent steps, in an order that can run."""
    groups = _Sweep([[region] for region in regions], placement, needed, packer, is_reversed=False).run()
    return _Sweep(groups[::-1], placement, needed, packer, is_reversed=True).run()[::-1]


class _Memory:
    """The bytes alive during each group that a sweep has placed."""

    def __init__(self, spans: dict[Value, tuple[int, int]], count: int, size: Callable[[Value], int]) -> None:
        self._size = size
        opened, closed = [0] * (count + 2), [0] * (count + 2)
        for buffer, (first, last) in spans.items():
            opened[first + 1] += size(buffer)
            closed[last + 1] += size(buffer)
        between = list(itertools.accumulate(more - less for more, less in zip(opened, closed)))
        self._unmoved = [before + more for before, more in zip(between, opened[1:])]
        # During a step a result may take its operand's memory, so only this much is sure to be reached.
        self._limit = max(between) + _SLACK
        self._alive: list[int] = []

    def stay(self, position: int) -> None:
        self._alive.append(self._unmoved[position])

    def has_room(self, place: int, opened: Sequence[Value], closed: Sequence[Value]) -> bool:
        more, less = (sum(map(self._size, each)) for each in (opened, closed))
        if more <= _SLACK // 256:  # Even next to the peak.
            return True
        later = max(self._alive[place + 1 :], default=0) if more > less else 0
        return max(self._alive[place], later - less) + more <= self._limit

    def move(self, place: int, opened: Sequence[Value], closed: Sequence[Value]) -> None:
        more, less = (sum(map(self._size, each)) for each in (opened, closed))
        self._alive[place] += more
        if more != less:
            self._alive[place + 1 :] = [alive + more - less for alive in self._alive[place + 1 :]]


class _Sweep:
    """A buffer is opened by the first group that touches it in the sweep's order, and closed by the last."""

    def __init__(
        self,
        groups: list[list[Region]],
        placement: Placement,
        needed: Collection[Value],
        packer: Packer,
        is_reversed: bool,
    ) -> None:
        self._groups, self._packer = groups, packer
        # An input and its new value are one memory, so that whatever reads the old one stays ahead.
        home = placement.updates.get
        self._written = [
            {home(x, x) for region in group for x in region.writes if x in needed} for group in groups
        ]
        self._touched = [
            written.union(home(x, x) for region in group for x in region.reads)
            for group, written in zip(groups, self._written)
        ]
        self._spans: dict[Value, tuple[int, int]] = {}
        for position, touched in enumerate(self._touched):
            self._spans.update({x: (self._spans.get(x, (position,))[0], position) for x in touched})
        returned = {home(x, x) for x in map(placement.buffer_of, placement.program.outputs)}
        inputs = set(placement.program.inputs)
        self._lasting = returned | inputs
        from_start, to_end = (returned, inputs) if is_reversed else (inputs, returned)
        for x, (first, last) in self._spans.items():
            self._spans[x] = (-1 if x in from_start else first, len(groups) if x in to_end else last)
        # The caller may hold the inputs, as it does weights, or leave them to be freed, as saved values are.
        sizes = (lambda x: x.likely_bytes * (x not in inputs), lambda x: x.likely_bytes)
        self._memories = [_Memory(self._spans, len(groups), size) for size in sizes]
        self._placed: list[list[Region]] = []
        # For each buffer, the place at which it is opened, and the last at which it is touched and written.
        self._opened_at = {x: -1 for x, (first, _) in self._spans.items() if first < 0}
        self._touched_at: dict[Value, int] = {}
        self._written_at: dict[Value, int] = {}
        self._latest: deque[int] = deque(maxlen=_TRIES)
        self._latest_of_kind: dict[Hashable, int] = {}
        self._barrier = -1

    def run(self) -> list[list[Region]]:
        for position, group in enumerate(self._groups):
            may_pack = self._packer.may_pack(group[0])
            place = self._move(position) if may_pack else None
            if place is None:
                place = len(self._placed)
                self._placed.append(group)
                for memory in self._memories:
                    memory.stay(position)
                if may_pack:
                    self._latest.append(place)
                elif group[0].is_barrier or group[0].is_ordered:
                    self._barrier = place
            if may_pack:
                self._latest_of_kind[self._packer.kind(group[0])] = place
            for buffer in self._touched[position]:
                self._opened_at[buffer] = min(self._opened_at.get(buffer, place), place)
                self._touched_at[buffer] = max(self._touched_at.get(buffer, place), place)
            self._written_at.update(dict.fromkeys(self._written[position], place))
        return self._placed

    def _move(self, position: int) -> int | None:
        """Add a group to one that has been placed, and return the place."""
        group, touched, end = self._groups[position], self._touched[position], len(self._placed)
        after = max(
            self._barrier,
            end - _FURTHEST,
            *(self._written_at.get(buffer, -1) for buffer in touched),
            *(self._touched_at.get(buffer, -1) for buffer in self._written[position]),
        )
        last_used = [buffer for buffer in touched if self._spans[buffer][1] == position]
        for place in dict.fromkeys(
            [self._latest_of_kind.get(self._packer.kind(group[0]), -1), *self._latest]
        ):
            if place <= after:
                continue
            opened = [buffer for buffer in touched if self._opened_at.get(buffer, end) > place]
            closed = [buffer for buffer in last_used if self._touched_at.get(buffer, -1) <= place]
            if any(x.likely_bytes > _LARGEST_HELD and x not in self._lasting for x in opened):
                continue
            has_room = all(memory.has_room(place, opened, closed) for memory in self._memories)
            if has_room and self._packer.join(self._placed[place], group):
                for memory in self._memories:
                    memory.move(place, opened, closed)
                return place
        return None
