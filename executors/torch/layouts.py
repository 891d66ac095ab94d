"""What cuBLAS, cuDNN and torch's own kernels want of their operands, and how they lay out their results."""

from collections.abc import Sequence

from fusionbackend.executors.interface import Layouts
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Value
from fusionbackend.lowering.prims import Strided
from fusionbackend.lowering.symbolic.arithmetic import exact_quotient
from fusionbackend.lowering.symbolic.sizes import Shape, hint
from fusionbackend.lowering.symbolic.strides import dense_strides, densified, memory_order, same_layout

_ROW_MAJOR_SOLVERS = ("matrix_exp", "pseudoinverse")


class TorchLayouts(Layouts):
    def suits(self, node: Node, position: int, layout: Strided) -> bool:
        if node.prim is P.matmul:
            return position == 2 or _is_matrix(layout)
        if node.prim is P.scaled_matmul:
            return same_layout(layout.shape, layout.strides, scaled_operand_strides(node, position))
        if node.prim in (P.grouped_matmul, P.grouped_outer):
            return position == 2 or _suits_grouped_product(layout)
        if node.prim is P.write_rows:
            return _is_matrix(layout)
        if node.prim in P.ATTENTION:
            is_bias = position == len(node.inputs) - len(P.attended(node)) + 3
            stretched = any(stride == 0 and size != 1 for size, stride in zip(layout.shape, layout.strides))
            return (layout.strides[-1] == 1 or layout.shape[-1] == 1) and (is_bias or not stretched)
        return True

    def preferred(self, node: Node, position: int) -> Shape | None:
        return scaled_operand_strides(node, position) if node.prim is P.scaled_matmul else None

    def forecast(self, node: Node, operands: Sequence[Shape | None]) -> list[Shape] | None:
        if node.prim in P.ATTENTION:
            return _attention_strides(node, operands)
        if node.prim in (P.convolution, P.convolution_backward, P.pool, P.pool_backward):
            rank = node.output.rank
            channels_last = (0, *range(2, rank), 1)
            orders = [memory_order(x.shape, s) for x, s in zip(node.inputs, operands) if s and x.rank == rank]
            order = channels_last if channels_last in orders else range(rank)
            return [dense_strides(value.shape, order) for value in node.outputs]
        if node.prim is P.rescale and operands[0]:
            return [densified(node.output.shape, operands[0])]
        if isinstance(node.prim, P.Solver) and node.prim.name not in _ROW_MAJOR_SOLVERS:
            return [_lapack_strides(value, node.inputs[0].rank) for value in node.outputs]
        return None

    def model_for(self, node: Node, position: int) -> Value | None:
        # Attention's backward wants its cotangent laid out like its output.
        return node.inputs[1] if node.prim is P.attention_backward and position == 0 else None

    def can_write(self, node: Node, layout: Strided) -> bool:
        if node.prim is P.scaled_matmul:
            return _can_swap_factors(node) and layout.strides == dense_strides(layout.shape, (1, 0))
        return node.prim is P.matmul and len(layout.shape) == 2 and _is_matrix(layout)


def scaled_operand_strides(node: Node, position: int) -> Shape:
    """The second factor of a float8 product lies in columns, and all else in rows."""
    return dense_strides(node.inputs[position].shape, (1, 0) if position == 1 else (0, 1))


def _can_swap_factors(product: Node) -> bool:
    """With scales for rows, the library takes e5m2 only as the first factor."""
    a, b, _, _, *bias = product.inputs
    is_aligned = exact_quotient(a.shape[0], P.FLOAT8_ALIGNMENT) is not None
    return is_aligned and not bias and (P.has_one_scale_each(product) or a.dtype is b.dtype)


def _is_matrix(layout: Strided) -> bool:
    """Whether cuBLAS can use the last two dimensions as they lie."""
    (rows, columns), (row_step, column_step) = layout.shape[-2:], layout.strides[-2:]
    row_major = (column_step == 1 or columns == 1) and (rows == 1 or hint(row_step) >= hint(columns))
    column_major = (row_step == 1 or rows == 1) and (columns == 1 or hint(column_step) >= hint(rows))
    return row_major or column_major


def _suits_grouped_product(layout: Strided) -> bool:
    """Groups of rows must lie in rows. The call itself copies an operand that turns out not to be aligned."""
    return _is_matrix(layout) and (len(layout.shape) == 3 or layout.strides[1] == 1 or layout.shape[1] == 1)


def _lapack_strides(result: Value, matrix_rank: int) -> Shape:
    """Matrices lie in columns."""
    rank = result.rank
    return dense_strides(
        result.shape, (*range(rank - 2), rank - 1, rank - 2) if rank == matrix_rank else range(rank)
    )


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


TORCH_LAYOUTS = TorchLayouts()
