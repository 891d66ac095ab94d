"""What the executors that make one library call for each node have in common."""

from fusionbackend.executors.interface import Executor, Region
from fusionbackend.executors.torch.layouts import TORCH_LAYOUTS
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION
from fusionbackend.lowering.symbolic.arithmetic import floor_div
from fusionbackend.lowering.symbolic.sizes import Size, product

_NARROW_PRODUCTS_PER_PICOSECOND = 350
_WIDE_PRODUCTS_PER_PICOSECOND = 25


class UnfusedExecutor(Executor):
    fuses = False
    layouts = TORCH_LAYOUTS

    def picoseconds(self, region: Region, moved_bytes: Size) -> Size:
        """Arithmetic bounds the calls that multiply matrices, and memory bounds the rest."""
        node = region.roots[0]
        if (products := _products(node)) == 0:
            return super().picoseconds(region, moved_bytes)
        is_narrow = node.inputs[0].dtype in LOW_PRECISION
        rate = _NARROW_PRODUCTS_PER_PICOSECOND if is_narrow else _WIDE_PRODUCTS_PER_PICOSECOND
        return floor_div(products, rate)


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
