"""Follows attention's scores through the views between its two matmuls."""

from __future__ import annotations

from typing import NamedTuple

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Primitive, Value
from fusionbackend.lowering.ir.matching import chain_to, unstretched
from fusionbackend.lowering.symbolic.sizes import Shape, Size, hint, product
from fusionbackend.lowering.symbolic.strides import reshape_groups

REARRANGING = (P.reshape, P.restate, P.permute)


class Axes(NamedTuple):
    """The dimensions of some form of the scores."""

    shape: Shape
    # Those that make up the first matmul's batch, outermost first. Ones are left out.
    batch: tuple[int, ...]
    key: int

    @classmethod
    def of_matrices(cls, shape: Shape, key: int = 2) -> Axes:
        return cls(shape, () if shape[0] == 1 else (0,), key)

    def with_keys(self, count: Size | None) -> Shape:
        return self.shape if count is None else P.replaced(self.shape, self.key, count)


class Step(NamedTuple):
    prim: Primitive
    # Empty unless it permutes.
    dims: tuple[int, ...]
    before: Axes
    after: Axes


class Route(NamedTuple):
    """The views from the first matmul's result to a value. None of them mixes batch, queries and keys."""

    start: Axes
    steps: tuple[Step, ...] = ()

    @property
    def end(self) -> Axes:
        return self.steps[-1].after if self.steps else self.start

    def then(self, node: Node) -> Route | None:
        """The route to a node's result. None if the node mixes dimensions."""
        if node.prim not in REARRANGING:
            return self
        before = self.end._replace(shape=node.inputs[0].shape)
        shape, dims = node.output.shape, node.params.get("dims", ())
        after: Axes | None = before._replace(shape=shape)
        if node.prim is P.permute:
            after = Axes(shape, tuple(map(dims.index, before.batch)), dims.index(before.key))
        elif node.prim is P.reshape:
            after = _reshaped(before, shape)
        return after and Route(self.start, (*self.steps, Step(node.prim, dims, before, after)))

    def forwards(self, x: Value) -> Value:
        """Take the views of a tensor that has the matmul's batch and rows, and any number of columns."""
        columns = x.shape[-1]
        x = P.reshape(x, shape=self.start.with_keys(columns))
        for prim, dims, _, after in self.steps:
            x = P.permute(x, dims=dims) if dims else prim(x, shape=after.with_keys(columns))
        return x

    def backwards(self, x: Value, shape: Shape, columns: Size | None = None) -> Value:
        """Undo the views and reshape to `shape`. `columns` is for a tensor without one for each key."""
        for prim, dims, before, _ in reversed(self.steps):
            undone = P.inverse_permutation(dims)
            x = P.permute(x, dims=undone) if dims else prim(x, shape=before.with_keys(columns))
        return _stretched_last(P.reshape(x, shape=shape))

    def sizes(self) -> tuple[Size, Size, Size, Size]:
        """The batch, the heads of keys, the query heads for each of those and the queries, as written."""
        matrices, rows, _ = self.start.shape
        forms = [self.start, *(step.after for step in self.steps)]
        unrestated = [x for x in forms if product(x.shape[dim] for dim in x.batch) == matrices]
        shape, dims, _ = max(reversed(unrestated), key=lambda axes: len(axes.batch))
        outer = 0 if len(dims) == 1 and dims != (0,) else 1
        batch, heads = (product(shape[dim] for dim in part) for part in (dims[:outer], dims[outer:]))
        if self.steps and self.steps[0].prim is P.reshape:
            shape, dims, key = self.steps[0].after
            parts = [size for dim, size in enumerate(shape) if size != 1 and dim not in (*dims, key)]
            if parts and hint(parts[-1]) == max(map(hint, parts)):
                return batch, heads, product(parts[:-1]), parts[-1]
        return batch, heads, 1, rows


def _reshaped(axes: Axes, shape: Shape) -> Axes | None:
    runs: dict[int, tuple[int, ...]] = {}
    key = None
    for old, new in reshape_groups(axes.shape, shape):
        if axes.key in old:
            if len(old) != 1 or len(new) != 1:
                return None
            key = new[0]
        elif places := [axes.batch.index(dim) for dim in old if dim in axes.batch]:
            if places != list(range(places[0], places[0] + len(old))):
                return None
            runs[places[0]] = new
    batch = tuple(dim for place in sorted(runs) for dim in runs[place])
    return None if key is None else Axes(shape, batch, key)


def _stretched_last(x: Value) -> Value:
    """`x` with its views taken before its broadcast, so that it is still plainly a small tensor."""
    top, chain = chain_to(x, *REARRANGING, P.convert)
    if not top.made_by(P.broadcast):
        return x
    for node in chain:
        top = top if node.prim is P.convert else _viewed_small(top, node)
    # Casts stay after the broadcast, since they decide the dtype in which gradients are summed.
    for node in chain:
        top = P.convert(top, node.output.dtype) if node.prim is P.convert else top
    return top


def _viewed_small(operand: Value, node: Node) -> Value:
    small, x = unstretched(operand), node.output
    if node.prim is P.permute:
        return P.broadcast_to(P.permute(small, **node.params), x.shape)
    if node.prim is P.restate:
        shape = tuple(1 if old == 1 else new for old, new in zip(small.shape, x.shape))
        return P.broadcast_to(P.restate(small, shape=shape), x.shape)
    source, target = list(operand.shape), list(x.shape)
    for old, new in reshape_groups(operand.shape, x.shape):
        if all(small.shape[dim] == 1 for dim in old):
            source = [1 if dim in old else size for dim, size in enumerate(source)]
            target = [1 if dim in new else size for dim, size in enumerate(target)]
    return P.broadcast_to(P.reshape(P.broadcast_to(small, source), shape=tuple(target)), x.shape)
