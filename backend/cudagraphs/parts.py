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
    runs: list[list[Step]] = []
    made: set[str] = set()
    freed = room = 0
    for step, before in zip(plan.steps, alive):
        is_full = not runs or len(runs[-1]) == _MOST_STEPS or freed > _MOST_FREED_BYTES
        if spare_memory and not is_full:
            is_full = _allocated_bytes([*runs[-1], step], sizes) > room
        if is_full or step.obstacle or runs[-1][0].obstacle:
            runs.append([])
            made, freed, room = set(), 0, int(limit) - before
        runs[-1].append(step)
        made.update(step.allocations)
        freed += sum(sizes[name] for name in step.released if name not in made)
    return [_part(steps) for steps in runs]


def _allocated_bytes(steps: list[Step], sizes: Counter[str]) -> int:
    """A part starts by allocating its lasting buffers and its workspace."""
    ends = (end for _, end in lay_out_temporaries(steps, sizes).values())
    return sum(sizes[name] for name in _part(steps).lasting) + max(ends, default=0)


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
