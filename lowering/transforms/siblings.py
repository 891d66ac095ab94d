"""Merges matmuls that multiply one input by different weights, where that saves more than it copies."""

import itertools
from collections.abc import Sequence

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.autodiff.vjp import active_values
from fusionbackend.lowering.ir import Context, Kind, Node, Program, Rewriter, Value
from fusionbackend.lowering.ir.matching import base_of, unstretched
from fusionbackend.lowering.symbolic.sizes import Size, hint

# What a matmul costs beyond its arithmetic, and a small kernel, as the bytes that could move meanwhile.
_MATMUL_BYTES = 12_000_000
_KERNEL_BYTES = 6_000_000
_MOST_SIBLINGS = 8
# In widths of the shared input.
_WIDEST_IN_CHECKPOINTS = 3


def merge_siblings(program: Program, context: Context) -> Program:
    if not context.fuses:  # Joining the siblings' cotangents would cost a copy and its memory.
        return program
    active = active_values(program.nodes, list(itertools.compress(program.inputs, context.needs_gradient)))
    families: dict[object, list[Node]] = {}
    for node in program.nodes:
        if node.prim is P.matmul and node.output.rank == 2 and all(map(is_weight, node.inputs[1:])):
            needs = tuple(operand in active for operand in node.inputs[1:])
            if isinstance(node.output.shape[1], int) and all(map(_bias_of, node.inputs[2:])):
                families.setdefault((node.inputs[0], needs, node.scope, P.rounding_of(node)), []).append(node)
    groups = [_worth_merging(family, family[0].output in active) for family in families.values()]
    group_of = {node: group for group in groups for node in group}
    if not group_of:
        return program
    rewriter = Rewriter(program)
    return rewriter.run(lambda node, _: _merge(group_of[node], rewriter) if node in group_of else None)


def is_weight(value: Value) -> bool:
    """Whether it is an input, at most viewed and cast, and so is there before any sibling runs."""
    return base_of(value, Kind.VIEW, P.convert, P.stop_gradient).node is None


def _bias_of(addend: Value) -> Value | None:
    row = unstretched(addend)
    return row if row.shape == (1, addend.shape[1]) else None


def _is_cast(weight: Value) -> bool:
    return base_of(weight, Kind.VIEW, P.stop_gradient).node is not None


def _worth_merging(family: Sequence[Node], has_backward: bool) -> list[Node]:
    """Joining weights copies them, unless they are cast anyway, and backward joins the cotangents.

    A float8 layer casts both in any case.
    """
    group = sorted(family, key=lambda node: hint(node.output.shape[1]))[:_MOST_SIBLINGS]
    while len(group) > 1:
        copied = [node.inputs[1] for node in group if not _is_cast(node.inputs[1])]
        cost = 2 * sum(weight.likely_bytes for weight in copied)
        cost += _KERNEL_BYTES * (len(group[0].inputs) - 1) * bool(copied)
        cost += sum(node.output.likely_bytes for node in group) * has_backward
        is_cheap = cost < (len(group) - 1) * _MATMUL_BYTES * (3 if has_backward else 1)
        if (is_cheap or P.rounding_of(group[0])) and not _raises_peak(group):
            return [node for node in family if node in group]
        group.pop()
    return []


def _raises_peak(group: Sequence[Node]) -> bool:
    """A checkpoint's peak is at its widest values, and backward cannot overwrite joined ones."""
    width = sum(hint(node.output.shape[1]) for node in group)
    return group[0].scope.spares_memory and width > _WIDEST_IN_CHECKPOINTS * hint(group[0].inputs[0].shape[1])


def _merge(group: Sequence[Node], copies: Rewriter) -> list[Value]:
    """Replace all of the group, and return the result of its first."""
    x = copies[group[0].inputs[0]]
    weights = [copies[node.inputs[1]] for node in group]
    biases = [copies[bias] for node in group for addend in node.inputs[2:] if (bias := _bias_of(addend))]
    copies.builder.enter(group[0])
    weight = P.cat(*weights, dim=1)
    addend = [P.broadcast_to(P.cat(*biases, dim=1), (x.shape[0], weight.shape[1]))] if biases else []
    joined = P.matmul(x, weight, *addend, **group[0].params)
    start: Size = 0
    for node in group:
        copies.values[node.output] = P.narrow(joined, 1, start, node.output.shape[1])
        start = start + node.output.shape[1]
    return [copies[group[0].output]]
