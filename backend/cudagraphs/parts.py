"""Cuts a plan into the parts that become graphs, and lays out each one's temporaries."""

import itertools
import operator
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from fusionbackend.executors.runtime.plan import Buffer, Plan, Step
from fusionbackend.lowering.symbolic.sizes import Size, hint
from fusionbackend.lowering.symbolic.strides import extent

# A part that misses its graph costs the host this many launches.
_MOST_STEPS = 128
# A part's inputs are freed only when it ends, so this much is held longer than without graphs.
_MOST_FREED_BYTES = 128 << 20
# It may hold this many times as much to end where nothing but a small buffer is copied.
_STRETCH, _SMALL_COPY_BYTES = 8, 1 << 20
# Where memory is to be spared, no part holds more than this share of the pass's peak without graphs.
_MOST_OF_PEAK = 1.02
# As torch's allocator aligns.
_ALIGNMENT = 512


@dataclass
class Part:
    steps: list[Step]
    # Buffers from before the part.
    reads: list[str]
    # Buffers that outlast it.
    lasting: list[str]
    # The reads that no later part needs.
    released: list[str]

    @property
    def obstacle(self) -> str | None:
        return self.steps[0].obstacle


def size_in_bytes(buffer: Buffer) -> Size:
    return extent(buffer.shape, buffer.strides) * buffer.dtype.itemsize


def cut(plan: Plan, held: Collection[str], spare_memory: bool) -> list[Part]:
    """Each step that a graph cannot hold is a part of its own. The caller keeps the `held` inputs."""
    sizes = Counter({name: hint(size_in_bytes(x)) for name, x in plan.buffers.items() if name not in held})
    added = [sum(sizes[name] for name in step.made) for step in plan.steps]
    changes = (more - sum(sizes[name] for name in step.released) for more, step in zip(added, plan.steps))
    # What is alive before each step if no graph is used.
    alive = list(itertools.accumulate(changes, initial=sum(sizes[name] for name in plan.inputs)))
    limit = _MOST_OF_PEAK * max(map(operator.add, alive, added), default=0)
    copied = _bytes_in_scratch(plan.steps, sizes)

    def end_of_part(start: int) -> int:
        """Of the places where it may end, the last that needs no copy out of scratch memory, if one does."""
        made: set[str] = set()
        freed, without_copy = 0, None
        for end, step in enumerate(plan.steps[start:], start):
            if end > start:
                without_copy = end if copied[end] <= _SMALL_COPY_BYTES else without_copy
                if step.obstacle or plan.steps[start].obstacle:
                    return end
                is_full = end - start == _MOST_STEPS or freed > _MOST_FREED_BYTES * (
                    1 if without_copy else _STRETCH
                )
                if spare_memory and not is_full:
                    is_full = _allocated_bytes(plan.steps[start : end + 1], sizes) > int(limit) - alive[start]
                if is_full:
                    return without_copy or end
            made.update(step.made)
            freed += sum(sizes[name] for name in step.released if name not in made)
        return len(plan.steps)

    ends = [0]
    while ends[-1] < len(plan.steps):
        ends.append(end_of_part(ends[-1]))
    return [_part(plan.steps[start:end]) for start, end in itertools.pairwise(ends)]


def _bytes_in_scratch(steps: Sequence[Step], sizes: Counter[str]) -> list[int]:
    """Before each step, those of the results that libraries have allocated and that a later step frees."""
    returned = {name for step in steps if not step.obstacle for name in step.returned}
    passing = returned.intersection(name for step in steps for name in step.released)

    def total(names: Sequence[str]) -> int:
        return sum(sizes[name] for name in names if name in passing)

    return list(itertools.accumulate((total(x.returned) - total(x.released) for x in steps), initial=0))


def _allocated_bytes(steps: list[Step], sizes: Counter[str]) -> int:
    """A part starts by allocating its lasting buffers and its workspace."""
    ends = (end for _, end in lay_out_temporaries(steps, sizes).values())
    return sum(sizes[name] for name in _part(steps).lasting) + max(ends, default=0)


def peak_and_rest(parts: Sequence[Part], sizes: Counter[str], alive: int = 0) -> tuple[int, int]:
    """The most bytes that the parts hold, given those that are `alive` at first, and those that they leave."""
    peak = alive
    for part in parts:
        peak = max(peak, alive + _allocated_bytes(part.steps, sizes))
        alive += sum(sizes[name] for name in part.lasting) - sum(sizes[name] for name in part.released)
    return peak, alive


def _part(steps: list[Step]) -> Part:
    made = {name: None for step in steps for name in step.made}
    released = {name for step in steps for name in step.released}
    reads = list({name: None for step in steps for name in step.reads if name not in made})
    lasting = [name for name in made if name not in released]
    return Part(steps, reads, lasting, [name for name in reads if name in released])


def lay_out_temporaries(steps: Sequence[Step], lengths: Mapping[str, int]) -> dict[str, tuple[int, int]]:
    """The bytes of a workspace that each buffer gets, if these steps both allocate and release it."""
    first = {name: index for index, step in enumerate(steps) for name in step.allocations if name in lengths}
    last = {name: index for index, step in enumerate(steps) for name in step.released if name in first}
    placed: list[tuple[int, int, str]] = []
    for name in sorted(last, key=lambda name: -lengths[name]):
        start, length = 0, max(lengths[name], 0) + -lengths[name] % _ALIGNMENT
        for begin, end, other in sorted(placed):
            if first[other] <= last[name] and first[name] <= last[other] and begin < start + length:
                start = max(start, end)
        placed.append((start, start + length, name))
    return {name: (start, end) for start, end, name in placed}
