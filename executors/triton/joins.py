"""Lets the kernel that reduces a piece of a cat write that piece into its slice, so that it is read once."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Sequence

from fusionbackend.executors.interface import Region, name_after_ops
from fusionbackend.executors.planning.fusion import WINDOW
from fusionbackend.executors.planning.layouts import strides_of_source
from fusionbackend.executors.planning.writer import FunctionWriter
from fusionbackend.executors.triton.codegen import schedule as tuning
from fusionbackend.executors.triton.codegen.body import Body
from fusionbackend.executors.triton.kernel import Kernel, Root, misfit
from fusionbackend.executors.triton.launch.launcher import InTurn
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Value
from fusionbackend.lowering.ir.matching import chain_to
from fusionbackend.lowering.prims import Strided
from fusionbackend.lowering.symbolic.arithmetic import running_totals
from fusionbackend.lowering.symbolic.sizes import Shape, hint
from fusionbackend.lowering.symbolic.strides import memory_order


class _Slice(Root):
    """The part of a root's buffer that `piece` fills. The nodes `between` them only rearrange and cast."""

    def __init__(self, whole: Root, piece: Value, layout: Strided, between: Sequence[Node]) -> None:
        super().__init__(whole.node, whole.placement)
        self.count = piece.numel
        self._piece, self._layout, self._between = piece, layout, between

    def add_to(self, body: Body) -> None:
        body.nodes.update(dict.fromkeys(self._between))
        casts = [node.output.dtype for node in self._between if node.prim is P.convert]
        body.add_slice(self.node.output, self._layout, self._piece, self._visiting_order(), casts)

    def _visiting_order(self) -> Shape:
        """That of the piece's own reductions, unless neighbouring threads would then store far apart."""
        shape, choices = self._piece.shape, (self.placement.natural[self._piece], self._layout.strides)
        own, stored = ([dim for dim in memory_order(shape, x) if shape[dim] != 1] for x in choices)
        return choices[own[-1:] != stored[-1:]]


class _SliceKernel(Kernel):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel.executor, kernel.members)
        self.roots = _roots_of([kernel])


class Join(Region):
    """Kernels that each fill some slices of one buffer. None reads what another writes."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self.kernels = kernels
        first = kernels[0]
        self.executor, self.placement, self.device = first.executor, first.placement, first.device
        self.roots = _roots_of(kernels)
        self.reads = {buffer: None for kernel in kernels for buffer in kernel.reads}
        self.name = name_after_ops(self.nodes)

    @functools.cached_property
    def nodes(self) -> Sequence[Node]:
        return list({node: None for kernel in self.kernels for node in kernel.nodes})

    @property
    def source(self) -> str | None:
        return "\n\n".join(kernel.source or "" for kernel in self.kernels).strip() or None

    def emit(self, writer: FunctionWriter) -> None:
        """No operand is overwritten, since a rescue after a later launch needs them all."""
        sources = [kernel.generated for kernel in self.kernels]
        results = [value for value in self.writes if any(value in each.buffers for each in sources)]
        for value in results:
            writer.allocate(value)
        arguments = ", ".join(f"({each.arguments(writer, self.device)})" for each in sources)
        launchers = InTurn([kernel.launcher for kernel in self.kernels])
        writer.attempt(self, launchers, self.name, arguments, results)


def with_joins(regions: Sequence[Region]) -> list[Region]:
    steps: list[Region] = []
    for region in regions:
        if not (isinstance(region, Kernel) and _join_last(steps, region)):
            steps.append(region)
    return steps


def _join_last(steps: list[Region], cat: Kernel) -> bool:
    """Append `cat` to the steps together with those that reduce its pieces, if that pays."""
    if not (slices := _slices_of(cat)):
        return False
    waiting = dict(_reductions_that_can_wait(steps, cat))
    if not waiting:
        return False
    pieces = [Kernel(cat.executor, [each]) for each in slices]
    kernels, taken = _merged_with(list(waiting), pieces)
    saved = (
        sum(_read_bytes([x]) for x in taken) + _read_bytes(pieces) - sum(_read_bytes([x]) for x in kernels)
    )
    if not taken or saved <= 0 or not _are_independent(kernels):
        return False
    kernels = _side_by_side(kernels)
    if not tuning.pays_to_join(saved, len(kernels) - len(taken) - 1):
        return False
    start, later = min(map(steps.index, taken)), {step for each in taken for step in waiting[each]}
    rest = [step for step in steps[start:] if step not in taken]
    joined = Join(kernels) if len(kernels) > 1 else _SliceKernel(kernels[0])
    steps[start:] = [*(x for x in rest if x not in later), joined, *(x for x in rest if x in later)]
    return True


def _slices_of(kernel: Kernel) -> list[_Slice]:
    """One for each piece, if the kernel stores a cat and nothing else."""
    whole, placement = kernel.members[0], kernel.placement
    root, buffers = whole.node, placement.buffers
    if len(kernel.members) > 1 or whole.matrix or root.output in placement.updates:
        return []
    through = (P.permute, P.reshape, P.convert, P.copy)
    cat = root
    after: list[Node] = []
    if root.prim in through:
        base, after = chain_to(root.inputs[0], *through, until=buffers)
        if base.node is None or base in buffers:
            return []
        cat, after = base.node, [*after, root]
    strides = buffers[root.output]
    for node in reversed(after):
        if strides is not None and node.prim in (P.permute, P.reshape):
            strides = strides_of_source(node, strides)
    if cat.prim is not P.cat or strides is None:
        return []
    dim, slices = cat.params["dim"], []
    for piece, start in zip(cat.inputs, running_totals([x.shape[dim] for x in cat.inputs])):
        steps, between = strides, [cat, *after]
        # Beneath its views, a piece has the shape and the order of its reductions.
        for view in reversed(chain_to(piece, P.permute, P.reshape, until=buffers)[1]):
            if (inner := strides_of_source(view, steps)) is None:
                break
            piece, steps, between = view.inputs[0], inner, [view, *between]
        slices.append(_Slice(whole, piece, Strided(piece.shape, steps, start * strides[dim]), between))
    return slices


def _reductions_that_can_wait(steps: Sequence[Region], cat: Kernel) -> Iterator[tuple[Kernel, list[Region]]]:
    """The recent reductions that feed `cat` and could run with it, and the steps that must then follow it."""
    for index in reversed(range(max(len(steps) - WINDOW, 0), len(steps))):
        step = steps[index]
        if step.is_barrier:
            return
        if not isinstance(step, Kernel) or isinstance(step, _SliceKernel):
            continue
        if not (step.fixed_domain and _feeds(step, cat)):
            continue
        moved: list[Region] = [step]
        for other in steps[index + 1 :]:
            if any(_feeds(each, other) for each in moved):
                moved.append(other)
        is_pinned = any(x.is_ordered or not cat.placement.updates.keys().isdisjoint(x.writes) for x in moved)
        if not (is_pinned or _would_hold_much(moved, cat) or any(_feeds(each, cat) for each in moved[1:])):
            yield step, moved[1:]


def _would_hold_much(steps: Sequence[Region], cat: Kernel) -> bool:
    """Steps that wait keep their operands alive, such as each chunk of a loss's logits."""
    held = {x for step in steps for x in step.reads if x.node and x not in cat.reads}
    held.difference_update(*(step.writes for step in steps))
    return sum(x.likely_bytes for x in held) > sum(x.likely_bytes for x in cat.writes)


def _merged_with(reductions: Sequence[Kernel], pieces: Sequence[Kernel]) -> tuple[list[Kernel], list[Kernel]]:
    """Kernels that write all the pieces, and the reductions that those have taken in."""
    hosts: dict[Kernel, Kernel] = {}
    alone = []
    for piece in pieces:
        for reduction in (each for each in reductions if _feeds(each, piece)):
            outcome = hosts.get(reduction, reduction).merged(piece)
            if not isinstance(outcome, str):
                assert isinstance(outcome[0], Kernel)
                hosts[reduction] = outcome[0]
                break
        else:
            alone.append(piece)
    return [*hosts.values(), *alone], list(hosts)


def _side_by_side(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Kernels over one domain become one, which loads what they share once."""
    joined: list[Kernel] = []
    for kernel in kernels:
        for position, other in enumerate(joined):
            members, domain = [*other.members, *kernel.members], other.fixed_domain or kernel.fixed_domain
            is_light = tuning.can_share_rows(domain, len(members), len({*other.reads, *kernel.reads}))
            if is_light and not misfit(members, domain or other.domain):
                joined[position] = Kernel(kernel.executor, members)
                break
        else:
            joined.append(kernel)
    return joined


def _roots_of(kernels: Sequence[Kernel]) -> list[Node]:
    """The root that the slices share comes once, after all that it needs."""
    members = [member for kernel in kernels for member in kernel.members]
    return list({x.node: None for x in sorted(members, key=lambda x: isinstance(x, _Slice))})


def _feeds(earlier: Region, later: Region) -> bool:
    return any(value in later.reads for value in earlier.writes)


def _are_independent(kernels: Sequence[Kernel]) -> bool:
    return not any(_feeds(first, second) for first in kernels for second in kernels)


def _read_bytes(kernels: Sequence[Kernel]) -> int:
    """What one launch would read that did the work of them all."""
    reach: Counter[Value] = Counter()
    for kernel in kernels:
        reach.update(dict.fromkeys(kernel.reads, hint(kernel.domain.rows * kernel.domain.columns)))
    return sum(min(buffer.likely_bytes, count * buffer.dtype.itemsize) for buffer, count in reach.items())
