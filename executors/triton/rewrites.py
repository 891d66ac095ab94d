"""Rewrites that give nodes a form that fills the GPU, and that keep indices checked."""

from collections.abc import Sequence, Set

from fusionbackend.executors.planning.layouts import natural_strides
from fusionbackend.executors.planning.placement import unrolled_length
from fusionbackend.executors.triton import depthwise
from fusionbackend.executors.triton.attention.lists import with_lists
from fusionbackend.executors.triton.attention.regions import (
    ATTENTION_LAYOUTS,
    tilings_for,
    with_channels_together,
)
from fusionbackend.executors.triton.codegen import schedule as tuning
from fusionbackend.executors.triton.maxima import ScaleMaxima
from fusionbackend.executors.triton.products import groups
from fusionbackend.executors.triton.products.thin import in_parts
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Program, Value, rewrite
from fusionbackend.lowering.ir.dtypes import highest, lowest
from fusionbackend.lowering.ir.matching import base_of
from fusionbackend.lowering.symbolic.arithmetic import (
    ceil_div,
    exact_quotient,
    nonnegative,
    row_major_strides,
)
from fusionbackend.lowering.symbolic.sizes import Shape, Size, hint, product
from fusionbackend.lowering.symbolic.strides import memory_order


def prepare(
    program: Program,
    input_strides: Sequence[Shape | None],
    owned: Set[Node],
    processors: int,
    shared_bytes: int,
) -> Program:
    natural = natural_strides(program, input_strides, lambda _: ATTENTION_LAYOUTS)
    whole, maxima = _read_whole(program), ScaleMaxima(program)

    def rule(node: Node, operands: list[Value]) -> Sequence[Value] | None:
        if node in owned and node.prim in P.SCORED_ATTENTION and "tiles" in node.params["extras"]:
            operands = with_channels_together(node, operands, dict(zip(program.inputs, input_strides)))
            return with_lists(node, operands, tilings_for(node, shared_bytes), processors)
        if node in owned and node.prim is P.scatter:
            if (copies := _copies_for(node)) > 1:
                return [_scattered_over_copies(copies, *operands)]
            # The kernel updates its base in place, so a base that is not in memory anyway gets a buffer.
            base, *rest = operands
            if not _is_in_memory(base):
                base = P.copy(base, strides=row_major_strides(base.shape))
            return [P.scatter(base, *rest, **node.params)]
        if node in owned and node.prim in (P.gather, P.pick) and node.output not in whole:
            return [_with_indices_checked(node, *operands)]
        if node in owned and (partial := maxima.of_rows(node, operands, natural)):
            parts = tuning.split_count(1, hint(partial.numel), processors)
            (largest,) = _split_rows(node, partial, parts) if parts > 1 else [P.amax(partial, dims=(1,))]
            return [P.reshape(largest, shape=node.output.shape)]
        if node in owned and node.prim.kind is Kind.REDUCTION:
            strides = natural[node.inputs[0]]
            return _in_two_stages(node, operands[0], strides, processors, maxima.least_parts(node, strides))
        return None

    return rewrite(program, rule)


def prepare_skeletons(
    program: Program,
    input_strides: Sequence[Shape | None],
    owned: Set[Node],
    convolutions: Set[Node],
    processors: int,
) -> Program:
    """Give products, and the `convolutions` whose layout suits, the forms that their kernels take."""

    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        if node not in chosen:
            return None
        if node in convolutions:
            return [depthwise.as_depthwise(node, operands, natural, processors)]
        if node.prim is P.thin_product:
            return [in_parts(*operands, processors=processors)]
        return [groups.with_lists(node, operands)]

    chosen = {node for node in owned if node.prim in (P.thin_product, P.grouped_matmul, P.grouped_outer)}
    if convolutions:
        natural = natural_strides(program, input_strides, lambda _: ATTENTION_LAYOUTS)
        chosen.update(node for node in convolutions if depthwise.has_channels_together(node, natural))
    return rewrite(program, rule) if chosen else program


def _read_whole(program: Program) -> set[Value]:
    """The values of which some kernel will compute every element."""
    whole = set(program.outputs)
    for node in reversed(program.nodes):
        if node.prim in (P.gather, P.pick):
            whole.update(node.inputs[1:])
        elif node.prim.kind in (Kind.LIBRARY, Kind.SCATTER) or (
            node.prim is not P.narrow and not whole.isdisjoint(node.outputs)
        ):
            whole.update(node.inputs)
    return whole


def _with_indices_checked(node: Node, table: Value, *indices: Value) -> Value:
    """A kernel checks only the indices that it uses, so each is first looked up in a range, into a buffer."""
    sizes = [table.shape[node.params["dim"]]] if node.prim is P.pick else table.shape

    def checked(index: Value, size: Size) -> Value:
        if (iota := base_of(index).made_by(P.iota)) and nonnegative(size - iota.output.shape[0]):
            return index
        looked_up = P.gather(P.iota(table.builder, size, table.device), index)
        return P.copy(looked_up, strides=row_major_strides(index.shape))

    return node.prim(table, *map(checked, indices, sizes), **node.params)


def _copies_for(scatter: Node) -> int:
    base, updates = scatter.inputs[:2]
    if not scatter.params["accumulate"] or base.dtype.itemsize < 4:
        return 1
    return tuning.copy_count(hint(updates.numel) // max(hint(base.numel), 1))


def _scattered_over_copies(copies: int, base: Value, updates: Value, *indices: Value) -> Value:
    """Atomics on one address take turns, so neighbouring updates go to different copies of a small table."""
    zeros = P.full_like(base, 0, (copies, *base.shape))
    order = P.reshape(P.iota(base.builder, indices[0].numel, base.device), shape=indices[0].shape)
    tables = P.copy(zeros, strides=row_major_strides(zeros.shape))
    filled = P.scatter(tables, updates, P.fmod(order, copies), *indices, accumulate=True)
    return base + P.reshape(P.sum(filled, dims=(0,)), shape=base.shape)


def _is_in_memory(base: Value) -> bool:
    base = base_of(base, P.permute)
    return base.node is None or base.node.prim in (P.matmul, P.write_rows, P.rescale)


def _in_two_stages(
    node: Node, x: Value, strides: Shape, processors: int, least_parts: int
) -> list[Value] | None:
    if unrolled_length(node, strides) is not None:
        return None
    order = [dim for dim in memory_order(x.shape, strides) if x.shape[dim] != 1]
    reduced = [dim for dim in order if dim in node.params["dims"]]
    kept = [dim for dim in order if dim not in reduced]
    length, count = (product(x.shape[dim] for dim in dims) for dims in (reduced, kept))

    def as_matrix(first: list[int], last: list[int], shape: Shape) -> Value:
        return P.reshape(P.move_dims(x, first, last), shape=shape)

    is_float_sum = node.prim is P.sum and x.dtype.is_floating_point
    if is_float_sum and order == reduced + kept and tuning.sums_in_strips(hint(length), hint(count)):
        strips = tuning.strip_count(hint(length), hint(count), processors)
        results = [P.sum(P.strip_sums(as_matrix(reduced, kept, (length, count)), strips=strips), dims=(0,))]
    elif (parts := max(tuning.split_count(hint(count), hint(length), processors), least_parts)) > 1:
        results = _split_rows(node, as_matrix(kept, reduced, (count, length)), parts)
    else:
        return None
    ranks = P.inverse_permutation(kept)
    unflattened = (P.reshape(result, shape=tuple(x.shape[dim] for dim in kept)) for result in results)
    return [P.reshape(P.permute(result, dims=ranks), shape=node.output.shape) for result in unflattened]


def _split_rows(node: Node, rows: Value, parts: int) -> list[Value]:
    count, length = rows.shape
    exact = exact_quotient(length, parts)
    # A padded part keeps its start aligned.
    part: Size = 16 * ceil_div(length, 16 * parts) if exact is None else exact
    if exact is None:
        fill = 0 if node.prim is P.sum else (highest if node.prim is P.amin else lowest)(rows.dtype)
        rows = P.pad(rows, 1, 0, part * parts - length, fill)
    pieces = P.reshape(rows, shape=(count, parts, part))
    if node.prim is not P.softmax_stats:
        return [node.prim(node.prim(pieces, dims=(2,)), dims=(1,))]
    peaks, totals = P.peak_and_total(pieces, (2,))
    peak = P.amax(peaks, dims=(1,))
    return [peak, P.sum(totals * P.exp_below(peaks, peak), dims=(1,))]
