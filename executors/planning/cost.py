"""A rough estimate of GPU time: enough to tell whether the host can keep ahead of it."""

from fusionbackend.executors.interface import Region
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION
from fusionbackend.lowering.symbolic.arithmetic import floor_div
from fusionbackend.lowering.symbolic.sizes import Size, hint, product, total

# The rates of a fast card, so that a slower one errs towards CUDA graphs.
_BYTES_PER_PICOSECOND = 3
_NARROW_PRODUCTS_PER_PICOSECOND = 350
_WIDE_PRODUCTS_PER_PICOSECOND = 25


def picoseconds(region: Region, moved: Size) -> Size:
    """`moved` is its `moved_bytes`."""
    root = region.roots[0]
    if (products := _products(root)) != 0:
        is_narrow = root.inputs[0].dtype in LOW_PRECISION
        rate = _NARROW_PRODUCTS_PER_PICOSECOND if is_narrow else _WIDE_PRODUCTS_PER_PICOSECOND
        return floor_div(products, rate)
    return floor_div(moved, _BYTES_PER_PICOSECOND)


def moved_bytes(region: Region) -> Size:
    """As if it wrote each result once, and read once as much of each buffer as it can have a use for."""
    partial = (P.narrow, P.gather, P.pick)
    used = (x for node in region.nodes for x in (node.outputs if node.prim in partial else node.inputs))
    reach = max((x.numel for x in used), key=hint, default=0)
    read = (min(x.numel, reach, key=hint) * x.dtype.itemsize for x in region.reads)
    return total([*read, *(root.output.numel * root.output.dtype.itemsize for root in region.roots)])


def _products(node: Node) -> Size:
    if node.prim is P.matmul:
        return node.output.numel * node.inputs[0].shape[-1]
    if node.prim is P.write_rows:
        return node.inputs[1].numel * node.output.shape[1]
    if node.prim is P.convolution:
        return node.output.numel * product(node.inputs[1].shape[1:])
    if node.prim in P.ATTENTION:
        query, key, *_ = P.attended(node)
        return query.numel * key.shape[2] * (2 if node.prim is P.attention else 5)
    return 0
