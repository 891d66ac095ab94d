"""A group of roots that one kernel computes, and the rules for merging two groups."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

from fusionbackend.executors.interface import Executor, Region, name_after_ops
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.planning.writer import FunctionWriter
from fusionbackend.executors.triton.codegen import schedule as tuning
from fusionbackend.executors.triton.codegen.body import Body, Domain, iterated, own_domain, transposing_order
from fusionbackend.executors.triton.codegen.loops import write_kernel, write_pieces
from fusionbackend.executors.triton.codegen.packed import Member
from fusionbackend.executors.triton.codegen.source import KernelSource
from fusionbackend.executors.triton.launch.launcher import Launcher
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Value
from fusionbackend.lowering.symbolic.arithmetic import floor_div
from fusionbackend.lowering.symbolic.sizes import Size, hint


class Root:
    """One root, and what it would access in each domain that has been considered."""

    def __init__(self, node: Node, placement: Placement) -> None:
        self.node = node
        self.placement = placement
        self.domain = own_domain(node, placement)
        self.count = self.domain.rows * self.domain.columns if self.domain else iterated(node).numel
        # The matrix that it transposes, if it does.
        order = transposing_order(node, placement)
        self.matrix = Domain(*(node.output.shape[dim] for dim in order)) if order else None
        self._bodies: dict[Domain, Body] = {}

    def alone_in(self, domain: Domain) -> Body:
        if domain not in self._bodies:
            self._bodies[domain] = Body(self.placement, domain)
            self.add_to(self._bodies[domain])
        return self._bodies[domain]

    def add_to(self, body: Body) -> None:
        body.add_root(self.node)


class Kernel(Region):
    launcher: Launcher
    generated: KernelSource

    def __init__(self, executor: Executor, members: Sequence[Root]) -> None:
        self.executor = executor
        self.members = members
        self.roots = [member.node for member in members]
        self.placement = members[0].placement
        self.device = self.roots[0].output.device
        self.fixed_domain = next((member.domain for member in members if member.domain), None)
        self.domain = self.fixed_domain or Domain(1, members[0].count)
        self._loads_in: dict[Domain, dict[tuple[Value, Size], None]] = {}
        own = set(self.writes)
        self.reads = {buffer: None for buffer, _ in self._loads(self.domain) if buffer not in own}
        scatters = (root for root in self.roots if root.prim is P.scatter)
        self.reads.update((self.placement.buffer_of(root.inputs[0]), None) for root in scatters)

    @functools.cached_property
    def nodes(self) -> Sequence[Node]:
        return list({node: None for member in self.members for node in member.alone_in(self.domain).nodes})

    @functools.cached_property
    def name(self) -> str:  # type: ignore[override]
        return name_after_ops(self.nodes)

    @property
    def source(self) -> str | None:
        return self.generated.code.text(self.name) if hasattr(self, "generated") else None

    def _loads(self, domain: Domain) -> dict[tuple[Value, Size], None]:
        if domain not in self._loads_in:
            self._loads_in[domain] = {
                x: None for member in self.members for x in member.alone_in(domain).loads
            }
        return self._loads_in[domain]

    def merged(self, later: Region) -> tuple[Region, int] | str:
        assert isinstance(later, Kernel)
        members = [*self.members, *later.members]
        domain = self.fixed_domain or later.fixed_domain or self.domain
        if refusal := misfit(members, domain):
            return refusal
        if tuning.is_too_large(len(members), len({*self.reads, *later.reads})):
            return "the kernel would be too large"
        saved = self._bytes_saved(later, domain)
        return saved if isinstance(saved, str) else (Kernel(self.executor, members), saved)

    def _bytes_saved(self, later: Kernel, domain: Domain) -> int | str:
        """The reads that `later` would take from registers instead, or why it cannot or should not."""

        def size(accesses: Iterable[tuple[Value, Size]]) -> int:
            reach = hint(domain.rows * domain.columns)
            return sum(min(buffer.likely_bytes, reach * buffer.dtype.itemsize) for buffer, _ in accesses)

        stores = {store.buffer: store for m in self.members for store in m.alone_in(domain).stores}
        ours, theirs = self._loads(domain), later._loads(domain)
        handed_over = [(buffer, offset) for buffer, offset in theirs if buffer in stores]
        if any((stores[buffer].mode, stores[buffer].offset) != ("store", at) for buffer, at in handed_over):
            return "the consumer reads elements that other threads compute"
        shared = size(ours.keys() & theirs.keys())
        is_worth_it = handed_over or tuning.share_enough(shared, min(size(ours), size(theirs)))
        if not (is_worth_it or (self._only_totals and later._only_totals)):
            return "they share too little"
        return shared + size(handed_over)

    @property
    def _only_totals(self) -> bool:
        """Whether it only adds up partial sums, which takes little longer than its launch."""
        return all(buffer.made_by(P.strip_sums) for buffer in self.reads) and bool(self.fixed_domain)

    def generate(self, needed: Collection[Value], processors: int) -> None:
        """Schedule the kernel and write its source. It stores only the `needed` buffers."""
        untiled = self._body(self.domain, needed)
        if edges := self._cuts(untiled):
            self._generate_by_pieces(edges, needed)
            return
        body, schedule = self._scheduled(untiled, needed, processors)
        if schedule.looped:
            body = self._body(body.domain, needed, looped=True)
        self.variant = functools.partial(write_kernel, self.name, body)
        self.schedules = [schedule, *tuning.neighbours(schedule)]
        self.generated = self.variant(schedule)
        self._overwritable = {} if schedule.strips else body.overwritable()

    def _cuts(self, body: Body) -> list[int]:
        is_plain = not self.fixed_domain and self.roots[0].prim is not P.scatter
        is_plain &= not any(member.matrix for member in self.members)
        return tuning.cuts_of(body) if is_plain and tuning.suits_pieces(self.domain) else []

    def _generate_by_pieces(self, edges: Sequence[int], needed: Collection[Value]) -> None:
        domain = Domain(floor_div(self.domain.columns, edges[-1]), edges[-1])
        pieces = {span[0]: self._body(domain, needed, span=span) for span in itertools.pairwise(edges)}
        schedule = tuning.schedule_for_pieces(domain, edges)
        self.variant = functools.partial(write_pieces, self.name, pieces)
        self.schedules = [
            schedule,
            *(x for x in tuning.neighbours(schedule) if x.column_block <= schedule.column_block),
        ]
        self.generated = self.variant(schedule)
        self._overwritable = self._body(domain, needed).overwritable()

    def as_member(self, needed: Collection[Value], processors: int, is_small: bool) -> Member | None:
        """Its source as a branch of a pack, if it can be one without running slower."""
        untiled = self._body(self.domain, needed)
        body, own = self._scheduled(untiled, needed, processors)
        if self._cuts(untiled) or not (schedule := tuning.packed_schedule(body, own, is_small)):
            return None
        return Member(self._body(body.domain, needed, looped=True) if schedule.looped else body, schedule)

    def _scheduled(
        self, body: Body, needed: Collection[Value], processors: int
    ) -> tuple[Body, tuning.Schedule]:
        """`body` is over the kernel's own domain. The one returned may be over a tiled domain."""
        matrix = next((member.matrix for member in self.members if member.matrix), None)
        if not self.fixed_domain and (tiled := matrix or tuning.elementwise_domain(body)) != self.domain:
            body = self._body(tiled, needed)
        strips = max(
            (hint(store.buffer.shape[0]) for store in body.stores if store.mode == "strip"), default=0
        )
        return body, tuning.choose_schedule(body, strips, processors)

    def _body(
        self,
        domain: Domain,
        needed: Collection[Value],
        looped: bool = False,
        span: tuple[int, int] | None = None,
    ) -> Body:
        if len(self.members) == 1 and not (looped or span):  # Fusion has built this one already.
            body = copy.copy(self.members[0].alone_in(domain))
        else:
            body = Body(self.placement, domain, looped)
            if span:
                body.narrow_to(*span)
            for member in self.members:
                member.add_to(body)
        body.stores = [store for store in body.stores if store.buffer in needed]
        return body

    def emit(self, writer: FunctionWriter) -> None:
        generated = self.generated
        results = [value for value in self.writes if value in generated.buffers]
        for value in self.reuse_memory(writer, results, self._overwritable):
            writer.allocate(value)
        writer.attempt(self, self.launcher, self.name, generated.arguments(writer, self.device), results)

    def reuse_memory(
        self,
        writer: FunctionWriter,
        results: Sequence[Value],
        overwritable: Mapping[Value, Sequence[Value]],
        shared: Collection[Value] = (),
    ) -> list[Value]:
        """Returns the results that need new memory. Other kernels of the launch read the `shared` buffers."""
        homeless = []
        for value in results:
            if scatter := value.made_by(P.scatter):
                home = self.placement.buffer_of(scatter.inputs[0])
                is_read = home in shared or any(buffer is home for buffer, _ in self._loads(self.domain))
                writer.start_from(value, scatter.inputs[0], may_overwrite=not is_read)
            elif not any(writer.take_over(value, x) for x in overwritable.get(value, ()) if x not in shared):
                homeless.append(value)
        return homeless


def misfit(members: Sequence[Root], domain: Domain) -> str | None:
    """Why the roots cannot all run over one domain."""
    if any(member.node.prim is P.scatter for member in members):
        return "a scatter runs alone"
    if len({member.node.output.device for member in members}) > 1:
        return "they are on different devices"
    if any(member.domain for member in members) and any(member.matrix for member in members):
        return "a transpose needs square tiles"
    strips = [member.node.params["strips"] for member in members if member.node.prim is P.strip_sums]
    reduces_rows = any(member.domain and member.node.prim is not P.strip_sums for member in members)
    counts = [domain.rows * domain.columns, *([domain.rows] if reduces_rows else [])]
    fit = (member.domain == domain if member.domain else member.count in counts for member in members)
    if not all(fit) or len(set(strips)) > 1:
        return "their shapes differ"
    if strips and reduces_rows and not tuning.can_hold_row(domain.columns, len(strips)):
        return "the row and its column sums do not fit in registers"
    return None
