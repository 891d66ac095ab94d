"""Turns keys and values whose heads are repeated back into grouped ones."""

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.ir.matching import chain_to
from fusionbackend.lowering.symbolic.arithmetic import exact_quotient
from fusionbackend.lowering.symbolic.sizes import Size, index_symbol
from fusionbackend.lowering.transforms.attention.masks import laid_out


def grouped(k: Value, v: Value) -> tuple[Value, Value]:
    """Both without their repeats, if they have the same ones."""
    few_k, few_v = _without_repeats(k), _without_repeats(v)
    return (few_k, few_v) if few_k and few_v and few_k.shape[1] == few_v.shape[1] else (k, v)


def _without_repeats(x: Value) -> Value | None:
    """If each run of neighbouring heads is one head stretched, the tensor of those heads."""
    top, chain = chain_to(x, P.reshape, P.restate, P.permute, P.narrow, P.convert, P.stop_gradient)
    views = [node for node in chain if isinstance(node.prim, P.View)]
    if (stretch := top.made_by(P.broadcast)) is None:
        return None
    source, views = stretch.inputs[0], [*reversed(views), stretch]
    stretched: list[Size] = [new for old, new in zip(source.shape, stretch.output.shape) if old == 1 != new]
    for repeats in stretched:
        heads = exact_quotient(x.shape[1], repeats)
        if heads is None:
            continue
        shape = P.replaced(x.shape, 1, heads)
        axes = [index_symbol(name, size) for name, size in zip("bhsd", shape)]
        at = P.replaced(tuple(axes), 1, axes[1] * repeats + index_symbol("repeat", repeats))
        for view in views:
            assert isinstance(view.prim, P.View)
            at = view.prim.source_coordinates(view.inputs[0].shape, at, **view.params)
        if few := laid_out(source, at, axes, shape):
            for node in (node for node in chain if node not in views):
                few = node.prim(few, **node.params)
            return few
    return None
