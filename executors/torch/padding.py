"""Pads matrices whose rows are not a multiple of 16 bytes, on which cuBLAS is several times slower."""

from collections.abc import Sequence, Set

from fusionbackend.executors.planning.layouts import natural_strides
from fusionbackend.executors.torch.layouts import TORCH_LAYOUTS
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Program, Value, rewrite
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION
from fusionbackend.lowering.ir.matching import chain_to, operand_of, unstretched
from fusionbackend.lowering.symbolic.sizes import Shape, hint

ALIGNED_LENGTH = 8
# The copies pay only if each element then takes part in this many products.
_LEAST_REUSE = 256


def pad_matmuls(program: Program, input_strides: Sequence[Shape | None], owned: Set[Node]) -> Program:
    candidates = {node for node in owned if node.prim is P.matmul and _might_gain(node)}
    if not candidates:
        return program
    natural = natural_strides(program, input_strides, lambda _: TORCH_LAYOUTS)

    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        if node not in candidates:
            return None
        a, b, *addend = operands
        a_by_rows, b_by_rows = (natural[operand][1] == 1 for operand in node.inputs[:2])
        # Only a dimension that is innermost somewhere affects alignment.
        rows = _shortfall(a.shape[0]) * (not a_by_rows)
        inner = _shortfall(a.shape[1]) * (a_by_rows or not b_by_rows)
        columns = _shortfall(b.shape[1])
        padded = [
            _padded(a, rows, inner),
            _padded(b, inner, columns),
            *(_padded_addend(x, rows, columns) for x in addend),
        ]
        result = P.narrow(P.matmul(*padded, **node.params), 0, 0, a.shape[0])
        return [P.narrow(result, 1, 0, b.shape[1])]

    return rewrite(program, rule)


def _might_gain(node: Node) -> bool:
    sizes = (*node.inputs[0].shape, node.output.shape[-1])
    is_large = min(map(hint, sizes)) >= _LEAST_REUSE
    return (
        len(sizes) == 3 and node.inputs[0].dtype in LOW_PRECISION and is_large and any(map(_shortfall, sizes))
    )


def _shortfall(size: object) -> int:
    return -size % ALIGNED_LENGTH if isinstance(size, int) else 0


def _padded_addend(x: Value, rows: int, columns: int) -> Value:
    """A bias stays a vector. A factor could not, since its padding has to be zeros."""
    source, (padded, cuts) = unstretched(x), chain_to(x, P.narrow)
    is_corner = all((cut.params["start"], cut.params["step"]) == (0, 1) for cut in cuts)
    if is_corner and padded.shape == (x.shape[0] + rows, x.shape[1] + columns):  # An earlier term of a sum.
        return padded
    compact = _padded(source, rows * (source.shape[0] != 1), columns * (source.shape[1] != 1))
    return P.broadcast_to(compact, (x.shape[0] + rows, x.shape[1] + columns))


def _padded(x: Value, rows: int, columns: int) -> Value:
    if source := operand_of(x, P.permute):  # A matrix and its transpose share one padded copy.
        return P.transpose(_padded(source, columns, rows))
    return P.pad(P.pad(x, 0, 0, rows), 1, 0, columns)
