"""Estimates of the memory order that suits each value."""

from collections.abc import Callable, Sequence

from fusionbackend.executors.interface import Layouts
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


def natural_strides(
    program: Program, input_strides: Sequence[Shape | None], layouts_of: Callable[[Node], Layouts]
) -> dict[Value, Shape]:
    """For each value, dense strides in the order of the data that most of it comes from."""
    natural: dict[Value, Shape] = {}
    # The element count of that data, which a broadcast does not add to.
    weight: dict[Value, int] = {}
    for value, strides in zip(program.inputs, input_strides, strict=True):
        natural[value] = densified(value.shape, strides) if strides else row_major_strides(value.shape)
        weight[value] = hint(value.numel)
    for node in program.nodes:
        main = max(node.inputs, key=weight.__getitem__, default=None)
        predicted = layouts_of(node).forecast(node, [natural[operand] for operand in node.inputs])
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
