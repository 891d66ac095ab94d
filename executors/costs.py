"""Rough GPU times: enough to choose what to save, and whether the host can keep ahead of a pass."""

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION
from fusionbackend.lowering.symbolic.arithmetic import floor_div
from fusionbackend.lowering.symbolic.sizes import Size, hint, product

# The rate of a fast card, so that a slower one errs towards CUDA graphs.
BYTES_PER_PICOSECOND = 3
_NARROW_PRODUCTS_PER_PICOSECOND = 350
_WIDE_PRODUCTS_PER_PICOSECOND = 25
_FLOAT8_PRODUCTS_PER_PICOSECOND = 650
# About this many elementwise nodes share a kernel's reads and writes.
_FUSED_NODES = 8


def likely_picoseconds(node: Node) -> float:
    """A rough time for one node, before it is known what it will be fused with."""
    if node.prim.holds_programs and node.prim not in P.SCORED_ATTENTION:
        return sum(map(likely_picoseconds, node.programs[0].nodes))
    if node.prim.kind in (Kind.VIEW, Kind.SOURCE):
        return 0
    moved = sum(value.likely_bytes for value in (*node.inputs, *node.outputs))
    is_shared = node.prim.kind in (Kind.POINTWISE, Kind.MOVEMENT)
    return max(
        hint(arithmetic_picoseconds(node)), moved / BYTES_PER_PICOSECOND / (_FUSED_NODES if is_shared else 1)
    )


def arithmetic_picoseconds(node: Node) -> Size:
    if (products := products_of(node)) == 0:
        return 0
    if node.prim is P.scaled_matmul:
        return floor_div(products, _FLOAT8_PRODUCTS_PER_PICOSECOND)
    is_narrow = node.inputs[0].dtype in LOW_PRECISION
    return floor_div(
        products, _NARROW_PRODUCTS_PER_PICOSECOND if is_narrow else _WIDE_PRODUCTS_PER_PICOSECOND
    )


def products_of(node: Node) -> Size:
    if node.prim in (P.matmul, P.scaled_matmul):
        return node.output.numel * node.inputs[0].shape[-1]
    if node.prim is P.write_rows:
        return node.inputs[1].numel * node.output.shape[1]
    if node.prim in (P.grouped_matmul, P.listed_matmul):
        return node.output.numel * node.inputs[0].shape[1]
    if node.prim is P.grouped_outer:
        return node.inputs[0].numel * node.inputs[1].shape[1]
    if node.prim is P.listed_outer:
        return node.inputs[5 if node.params["picked"] == 0 else 0].shape[0] * product(node.output.shape[1:])
    if node.prim is P.convolution:
        return node.output.numel * product(node.inputs[1].shape[1:])
    if node.prim in P.ATTENTION:
        query, key, *_ = P.attended(node)
        return query.numel * key.shape[2] * (2 if node.prim is P.attention else 5)
    if node.prim in P.SCORED_ATTENTION:
        named = P.scored_operands(node).named
        return named["q"].numel * named["k"].shape[2] * (2 if node.prim is P.scored_attention else 5)
    return 0
