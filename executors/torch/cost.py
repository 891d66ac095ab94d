"""A rough estimate of the GPU time of the library calls that arithmetic bounds."""

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION
from fusionbackend.lowering.symbolic.arithmetic import floor_div
from fusionbackend.lowering.symbolic.sizes import Size, product

_NARROW_PRODUCTS_PER_PICOSECOND = 350
_WIDE_PRODUCTS_PER_PICOSECOND = 25


def arithmetic_picoseconds(node: Node) -> Size | None:
    if (products := _products(node)) == 0:
        return None
    is_narrow = node.inputs[0].dtype in LOW_PRECISION
    return floor_div(
        products, _NARROW_PRODUCTS_PER_PICOSECOND if is_narrow else _WIDE_PRODUCTS_PER_PICOSECOND
    )


def _products(node: Node) -> Size:
    if node.prim is P.matmul:
        return node.output.numel * node.inputs[0].shape[-1]
    if node.prim is P.grouped_matmul:
        return node.output.numel * node.inputs[0].shape[1]
    if node.prim is P.grouped_outer:
        return node.inputs[0].numel * node.inputs[1].shape[1]
    if node.prim is P.write_rows:
        return node.inputs[1].numel * node.output.shape[1]
    if node.prim is P.convolution:
        return node.output.numel * product(node.inputs[1].shape[1:])
    if node.prim in P.ATTENTION:
        query, key, *_ = P.attended(node)
        return query.numel * key.shape[2] * (2 if node.prim is P.attention else 5)
    return 0
