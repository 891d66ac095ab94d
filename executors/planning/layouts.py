"""Estimates of the memory order that suits each value, and what libraries want of their operands."""

from collections.abc import Sequence

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Program, Value
from fusionbackend.lowering.prims import Strided
from fusionbackend.lowering.symbolic.arithmetic import row_major_strides
from fusionbackend.lowering.symbolic.sizes import Shape, hint
from fusionbackend.lowering.symbolic.strides import dense_strides, densified, memory_order, reshaped_strides


def strides_of_source(view: Node, strides: Shape) -> Shape | None:
    """The strides that a view's operand needs for the view to have the given ones."""
    source = view.inputs[0]
    if view.prim is P.permute:
        return tuple(strides[dim] for dim in P.inverse_permutation(view.params["dims"]))
    return reshaped_strides(view.output.shape, strides, source.shape) if view.prim is P.reshape else None


def is_matrix(layout: Strided) -> bool:
    """Whether cuBLAS can use the last two dimensions as they lie."""
    (rows, columns), (row_step, column_step) = layout.shape[-2:], layout.strides[-2:]
    row_major = (column_step == 1 or columns == 1) and (rows == 1 or hint(row_step) >= hint(columns))
    column_major = (row_step == 1 or rows == 1) and (columns == 1 or hint(column_step) >= hint(rows))
    return row_major or column_major


def suits(node: Node, position: int, layout: Strided) -> bool:
    """Whether a library takes an operand in this layout without copying it first."""
    if node.prim is P.matmul:
        return position == 2 or is_matrix(layout)
    if node.prim is P.write_rows:
        return is_matrix(layout)
    if node.prim in P.ATTENTION:
        is_bias = position == len(node.inputs) - len(P.attended(node)) + 3
        stretched = any(stride == 0 and size != 1 for size, stride in zip(layout.shape, layout.strides))
        return (layout.strides[-1] == 1 or layout.shape[-1] == 1) and (is_bias or not stretched)
    return True


def library_strides(node: Node, operands: Sequence[Shape | None]) -> list[Shape] | None:
    """The strides that a library gives its results, where they follow from its operands'."""
    if node.prim in P.ATTENTION:
        return _attention_strides(node, operands)
    if node.prim in (P.convolution, P.convolution_backward, P.pool, P.pool_backward):
        rank = node.output.rank
        channels_last = (0, *range(2, rank), 1)
        orders = [memory_order(x.shape, s) for x, s in zip(node.inputs, operands) if s and x.rank == rank]
        order = channels_last if channels_last in orders else range(rank)
        return [dense_strides(value.shape, order) for value in node.outputs]
    return None


def _attention_strides(node: Node, operands: Sequence[Shape | None]) -> list[Shape]:
    """Results lie like the query, key and value, or for some kernels with positions outside heads."""
    attended, kernel = P.attended(node), node.params["kernel"]
    fixed = kernel == "efficient" or (kernel == "cpu" and node.prim is P.attention_backward)
    models = zip(attended[:3], operands[-len(attended) :])
    orders = [
        (0, 2, 1, 3) if fixed or not strides else memory_order(x.shape, strides) for x, strides in models
    ]
    orders = [(*(dim for dim in order if dim != 3), 3) for order in orders] + [(0, 1, 2, 3)]
    return [() if x.type.opaque else dense_strides(x.shape, order) for x, order in zip(node.outputs, orders)]


def natural_strides(program: Program, input_strides: Sequence[Shape | None]) -> dict[Value, Shape]:
    """For each value, dense strides in the order of the data that most of it comes from."""
    natural: dict[Value, Shape] = {}
    # The element count of that data, which a broadcast does not add to.
    weight: dict[Value, int] = {}
    for value, strides in zip(program.inputs, input_strides, strict=True):
        natural[value] = densified(value.shape, strides) if strides else row_major_strides(value.shape)
        weight[value] = hint(value.numel)
    for node in program.nodes:
        main = max(node.inputs, key=weight.__getitem__, default=None)
        predicted = library_strides(node, [natural[operand] for operand in node.inputs])
        for position, value in enumerate(node.outputs):
            weight[value] = hint(value.numel)
            follows = main is not None and node.prim.kind is not Kind.LIBRARY
            if predicted and not value.type.opaque:
                natural[value] = predicted[position]
            elif main and follows:
                natural[value] = _following(node, value, main, natural[main])
                if node.prim.kind in (Kind.VIEW, Kind.POINTWISE):
                    weight[value] = min(weight[value], weight[main])
            else:
                natural[value] = row_major_strides(value.shape)
    return natural


def _following(node: Node, value: Value, main: Value, strides: Shape) -> Shape:
    if node.prim is P.copy:
        return node.params["strides"]
    if isinstance(node.prim, P.View):
        layout = node.prim.restride(Strided(main.shape, strides), **node.params)
        return densified(value.shape, layout.strides) if layout else row_major_strides(value.shape)
    if main.rank != value.rank or node.prim is P.gather:
        return row_major_strides(value.shape)
    return dense_strides(value.shape, memory_order(main.shape, strides))
