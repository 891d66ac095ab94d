"""Which nodes work on each row by itself, and where their operands and results have those rows."""

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Value
from fusionbackend.lowering.symbolic.sizes import Shape, Size
from fusionbackend.lowering.symbolic.strides import reshape_groups
from fusionbackend.lowering.transforms.rows.sets import Dims, Embedded, Rows

PRODUCTS = (P.matmul, P.thin_product, P.grouped_matmul, P.grouped_outer)
_ALONG_DIMS = (P.narrow, P.splice, P.cat, P.flip, P.pick, P.sum, P.amax, P.amin, P.softmax_stats)


def operand_dims(node: Node, dims: Dims) -> list[Dims | None] | None:
    """None for an operand that serves all rows alike, and in place of the list if rows meet in the node."""
    prim, params = node.prim, node.params
    if prim is P.grouped_matmul:
        return [dims, None, None] if dims == (0,) else None
    if prim in PRODUCTS and node.output.rank == 2 and len(dims) == 1:
        factors: list[Dims | None] = [dims, None] if dims == (0,) else [None, dims]
        return [*factors, *[dims] * len(node.inputs[2:])]
    if prim is P.permute:
        return [tuple(params["dims"][dim] for dim in dims)]
    if prim is P.reshape:
        before = _regrouped(dims, node.output.shape, node.inputs[0].shape)
        return [before] if before else None
    if prim is P.broadcast:
        stretched = {node.inputs[0].shape[dim] == 1 for dim in dims}
        return None if len(stretched) > 1 else [None if True in stretched else dims]
    is_across = prim in _ALONG_DIMS and set(params.get("dims") or [params["dim"]]).isdisjoint(dims)
    return (
        [dims] * len(node.inputs) if is_across or prim.kind is Kind.POINTWISE or prim is P.restate else None
    )


def result_dims(node: Node, position: int, dims: Dims) -> Dims | None:
    after: Dims | None = dims
    if node.prim is P.permute:
        after = tuple(map(node.params["dims"].index, dims))
    elif node.prim is P.reshape:
        after = _regrouped(dims, node.inputs[0].shape, node.output.shape)
    before = operand_dims(node, after) if after else None
    return after if before and before[position] == dims else None


def _regrouped(dims: Dims, old: Shape, new: Shape) -> Dims | None:
    groups = {before[0]: (before, after) for before, after in reshape_groups(old, new) if before}
    result: Dims = ()
    while dims:
        before, after = groups.get(dims[0], ((), ()))
        if not after or dims[: len(before)] != before:
            return None
        dims, result = dims[len(before) :], result + after
    return result


def embedded(node: Node, rows: Rows) -> Embedded | None:
    """If a node takes a slice of the rows or puts one in, the set of the slice as one of the whole."""
    if node.prim not in (P.narrow, P.splice) or node.params["dim"] not in rows.dims:
        return None
    dim, part = node.params["dim"], node.output if node.prim is P.narrow else node.inputs[1]
    cut = (rows.dims.index(dim), node.params["start"], part.shape[dim], node.params["step"])
    return Embedded(rows.members, sizes_at(node.inputs[0], rows.dims), cut)


def sizes_at(value: Value, dims: Dims) -> Shape:
    return tuple(value.shape[dim] for dim in dims)


def with_rows(shape: Shape, dims: Dims, count: Size) -> Shape:
    """The shape of `count` rows of a tensor. It keeps the rank, so that nodes keep their parameters."""
    return tuple(count if dim == dims[0] else 1 if dim in dims else size for dim, size in enumerate(shape))
