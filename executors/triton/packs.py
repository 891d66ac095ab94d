"""Which kernels may share a launch, and the step that runs them."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

from fusionbackend.executors.interface import Region, name_after_ops
from fusionbackend.executors.planning.packing import grouped
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.planning.writer import FunctionWriter
from fusionbackend.executors.triton.codegen import schedule as tuning
from fusionbackend.executors.triton.codegen.packed import MOST_ENTRIES, MOST_SCALARS, Member, write_pack
from fusionbackend.executors.triton.kernel import Kernel
from fusionbackend.executors.triton.launch.launcher import Launcher
from fusionbackend.executors.triton.launch.table import Table
from fusionbackend.lowering.ir import Node, Value
from fusionbackend.lowering.symbolic.sizes import Size, hint, total


class Pack(Region):
    """Kernels of which none reads what another writes."""

    launcher: Launcher

    def __init__(self, members: dict[Kernel, Member]) -> None:
        first = next(iter(members))
        self._members = members
        self.executor, self.placement, self.device = first.executor, first.placement, first.device
        self.roots = [root for kernel in members for root in kernel.roots]
        self.reads = Counter(buffer for kernel in members for buffer in kernel.reads)
        self.name = name_after_ops(self.nodes).replace("fused", "packed", 1)

    @functools.cached_property
    def nodes(self) -> Sequence[Node]:
        return list({node: None for kernel in self._members for node in kernel.nodes})

    @property
    def source(self) -> str | None:
        return self.generated.code.text(self.name) if hasattr(self, "generated") else None

    def moved_bytes(self) -> Size:
        return total(kernel.moved_bytes() for kernel in self._members)

    def generate(self, needed: Collection[Value], processors: int) -> None:
        self.generated = write_pack(self.name, list(self._members.values()))

    def emit(self, writer: FunctionWriter) -> None:
        generated, results, homeless = self.generated, [], []
        shared = {buffer for buffer, readers in Counter(self.reads).items() if readers > 1}
        for kernel, member in self._members.items():
            own = [value for value in kernel.writes if value in member.buffers]
            homeless += kernel.reuse_memory(writer, own, member.body.overwritable(), shared)
            results += own
        writer.allocate_together(homeless)
        tensors: dict[str, int] = {}
        addresses = map(writer.address, generated.buffers)
        table = Table([(tensors.setdefault(name, len(tensors)), offset) for name, offset in addresses])
        arguments = generated.arguments(writer, self.device, list(tensors))
        arguments += (
            f", table={writer.bind(table, 'table')}, numbers={writer.literal(tuple(generated.numbers))}"
        )
        writer.attempt(self, self.launcher, self.name, arguments, results)


@dataclass
class _Load:
    """What a group of kernels asks of its launch."""

    entries: int
    kinds: frozenset[Hashable]
    scalars: frozenset[Size | Value]
    is_small: bool

    def __add__(self, other: _Load) -> _Load:
        unions = (self.kinds | other.kinds, self.scalars | other.scalars)
        return _Load(self.entries + other.entries, *unions, self.is_small and other.is_small)

    @property
    def fits(self) -> bool:
        has_room = self.entries < MOST_ENTRIES and len(self.scalars) <= MOST_SCALARS
        return has_room and len(self.kinds) <= tuning.most_kinds(self.is_small)


class _Packer:
    def __init__(self, kernels: Sequence[Kernel], needed: Collection[Value], processors: int) -> None:
        self.members: dict[Region, Member] = {}
        # By the first kernel of each group.
        self._loads: dict[Region, _Load] = {}
        self._settings: dict[Region, Hashable] = {}
        for kernel in kernels:
            is_small = tuning.is_small(hint(kernel.moved_bytes()))
            with contextlib.suppress(Exception):  # Alone it fails again, and goes to the next executor.
                if member := kernel.as_member(needed, processors, is_small):
                    self.members[kernel] = member
                    kinds, scalars = frozenset([member.kind]), frozenset(member.scalars)
                    self._loads[kernel] = _Load(member.entries, kinds, scalars, is_small)
                    # A number from the host keeps its launch out of CUDA graphs.
                    self._settings[kernel] = frozenset(x.device for x in (*kernel.reads, *kernel.writes))

    def may_pack(self, region: Region) -> bool:
        return region in self.members

    def kind(self, region: Region) -> Hashable:
        return self.members[region].kind

    def join(self, group: list[Region], others: list[Region]) -> bool:
        load = self._loads[group[0]] + self._loads[others[0]]
        if not load.fits or self._settings[group[0]] != self._settings[others[0]]:
            return False
        self._loads[group[0]] = load
        group += others
        return True


def with_packs(
    regions: list[Region], placement: Placement, needed: Collection[Value], processors: int
) -> list[Region]:
    kernels = [region for region in regions if isinstance(region, Kernel) and not region.is_ordered]
    if len(kernels) < 2:
        return regions
    packer = _Packer(kernels, needed, processors)
    return [
        Pack({x: packer.members[x] for x in group if isinstance(x, Kernel)}) if len(group) > 1 else group[0]
        for group in grouped(regions, placement, needed, packer)
    ]
