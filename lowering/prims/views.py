"""Primitives that only change how coordinates map to elements, so that strides can express them."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

import fusionbackend.lowering.prims as P
from fusionbackend.lowering.ir import Kind, Node, Primal, Primitive, TensorType, Value, require
from fusionbackend.lowering.symbolic.arithmetic import delinearize, linearize, nonnegative, row_major_strides
from fusionbackend.lowering.symbolic.sizes import Shape, Size, hint, product
from fusionbackend.lowering.symbolic.strides import reshape_groups, reshaped_strides
from fusionbackend.lowering.unsupported import Reason, Unsupported


class Strided(NamedTuple):
    """Where a tensor's elements lie in a buffer."""

    shape: Shape
    strides: Shape
    offset: Size = 0


class View(Primitive):
    kind = Kind.VIEW

    def infer(self, *operands: Any, **params: Any) -> TensorType:
        raise NotImplementedError

    def source_coordinates(self, *shape_and_coordinates: Any, **params: Any) -> Shape:
        """The operand's coordinates for those of the result."""
        raise NotImplementedError

    def restride(self, *layout: Any, **params: Any) -> Strided | None:
        """The result's place in the operand's buffer, if it has one."""
        raise NotImplementedError

    def write_through(self, *base_and_update: Any, **params: Any) -> Value:
        """The operand after the result has been overwritten."""
        raise NotImplementedError


def viewed(layout: Strided | None, views: Iterable[Node]) -> Strided | None:
    """`layout` after a chain of view nodes, unless one of them needs a copy."""
    for node in views:
        assert isinstance(node.prim, View)
        layout = layout and node.prim.restride(layout, **node.params)
    return layout


class Reshape(View):
    def infer(self, x: TensorType, shape: Shape) -> TensorType:
        require(product(x.shape) == product(shape), "the element count changes")
        return x.with_shape(shape)

    def reference(self, x: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        return x.reshape(shape)

    def vjp(self, primal: Primal, g: Value, shape: Shape) -> list[Value]:
        return [reshape(g, shape=primal.inputs[0].shape)]

    def fold(self, x: Value, shape: Shape) -> Value | None:
        if x.shape == shape:
            return x
        if inner := x.made_by(reshape):
            return reshape(inner.inputs[0], shape=shape)
        return None

    def source_coordinates(self, source: Shape, at: Shape, shape: Shape) -> Shape:
        result: list[Size] = [0] * len(source)
        for old_dims, new_dims in reshape_groups(source, shape):
            strides = row_major_strides([shape[dim] for dim in new_dims])
            index = linearize(tuple(at[dim] for dim in new_dims), strides)
            for dim, coordinate in zip(old_dims, delinearize(index, tuple(source[d] for d in old_dims))):
                result[dim] = coordinate
        return tuple(result)

    def restride(self, x: Strided, shape: Shape) -> Strided | None:
        strides = reshaped_strides(x.shape, x.strides, shape)
        return None if strides is None else Strided(shape, strides, x.offset)

    def write_through(self, base: Value, update: Value, shape: Shape) -> Value:
        return reshape(update, shape=base.shape)


class Restate(View):
    """The same tensor, with sizes in another form that one of Dynamo's guards makes equal.

    Only lowering, which has torch's word for that, may make a new one.
    """

    def infer(self, x: TensorType, shape: Shape) -> TensorType:
        require(list(map(hint, x.shape)) == list(map(hint, shape)), "the sizes differ")
        return x.with_shape(shape)

    def reference(self, x: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        return x.view(shape)

    def vjp(self, primal: Primal, g: Value, shape: Shape) -> list[Value]:
        return [restate(g, shape=primal.inputs[0].shape)]

    def fold(self, x: Value, shape: Shape) -> Value | None:
        if inner := x.made_by(restate):
            return restate(inner.inputs[0], shape=shape)
        return x if x.shape == shape else None

    def source_coordinates(self, source: Shape, at: Shape, shape: Shape) -> Shape:
        return at

    def restride(self, x: Strided, shape: Shape) -> Strided:
        return Strided(shape, x.strides, x.offset)

    def write_through(self, base: Value, update: Value, shape: Shape) -> Value:
        return restate(update, shape=base.shape)


def inverse_permutation(dims: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(dims)), key=dims.__getitem__))


def _permuted(items: Sequence[Any], dims: Sequence[int]) -> tuple[Any, ...]:
    return tuple(items[dim] for dim in dims)


class Permute(View):
    def infer(self, x: TensorType, dims: tuple[int, ...]) -> TensorType:
        require(sorted(dims) == list(range(len(x.shape))), "not a permutation")
        return x.with_shape(_permuted(x.shape, dims))

    def reference(self, x: torch.Tensor, dims: tuple[int, ...]) -> torch.Tensor:
        return x.permute(dims)

    def vjp(self, primal: Primal, g: Value, dims: tuple[int, ...]) -> list[Value]:
        return [permute(g, dims=inverse_permutation(dims))]

    def fold(self, x: Value, dims: tuple[int, ...]) -> Value | None:
        if dims == tuple(range(x.rank)):
            return x
        if inner := x.made_by(permute):
            return permute(inner.inputs[0], dims=_permuted(inner.params["dims"], dims))
        return None

    def source_coordinates(self, source: Shape, at: Shape, dims: tuple[int, ...]) -> Shape:
        return _permuted(at, inverse_permutation(dims))

    def restride(self, x: Strided, dims: tuple[int, ...]) -> Strided:
        return Strided(_permuted(x.shape, dims), _permuted(x.strides, dims), x.offset)

    def write_through(self, base: Value, update: Value, dims: tuple[int, ...]) -> Value:
        return permute(update, dims=inverse_permutation(dims))


def _stretched_dims(source: Shape, shape: Shape) -> tuple[int, ...]:
    return tuple(dim for dim, (old, new) in enumerate(zip(source, shape)) if old == 1 and new != 1)


class Broadcast(View):
    """Stretches dimensions whose size is the constant 1. The rank stays."""

    def infer(self, x: TensorType, shape: Shape) -> TensorType:
        require(len(shape) == len(x.shape), "the rank changes")
        require(all(a == 1 or a == b for a, b in zip(x.shape, shape)), "a size is not 1")
        return x.with_shape(shape)

    def reference(self, x: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        return x.expand(shape)

    def vjp(self, primal: Primal, g: Value, shape: Shape) -> list[Value]:
        return [P.sum_widely(g, _stretched_dims(primal.inputs[0].shape, shape))]

    def fold(self, x: Value, shape: Shape) -> Value | None:
        if not _stretched_dims(x.shape, shape):
            return x
        if inner := x.made_by(broadcast):
            return broadcast(inner.inputs[0], shape=shape)
        return None

    def source_coordinates(self, source: Shape, at: Shape, shape: Shape) -> Shape:
        return tuple(0 if size == 1 else coordinate for size, coordinate in zip(source, at))

    def restride(self, x: Strided, shape: Shape) -> Strided:
        stretched = _stretched_dims(x.shape, shape)
        strides = tuple(0 if dim in stretched else stride for dim, stride in enumerate(x.strides))
        return Strided(shape, strides, x.offset)

    def write_through(self, base: Value, update: Value, shape: Shape) -> Value:
        raise Unsupported("writes through an expanded tensor", Reason.ALIASING)


def replaced(items: Shape, dim: int, item: Size) -> Shape:
    return (*items[:dim], item, *items[dim + 1 :])


class Narrow(View):
    """`size` elements of one dimension, `step` apart."""

    def __call__(self, x: Value, dim: int, start: Size, size: Size, step: Size = 1) -> Value:
        return super().__call__(x, dim=dim, start=start, size=size, step=step)

    def infer(self, x: TensorType, dim: int, start: Size, size: Size, step: Size) -> TensorType:
        beyond = start + (size - 1) * step - x.shape[dim]
        is_outside = nonnegative(size - 1) and (nonnegative(-start - 1) or nonnegative(beyond))
        require(not is_outside, "out of range")
        return x.with_shape(replaced(x.shape, dim, size))

    def reference(self, x: torch.Tensor, dim: int, start: int, size: int, step: int) -> torch.Tensor:
        return x[(slice(None),) * dim + (slice(start, start + size * step, step),)]

    def vjp(self, primal: Primal, g: Value, dim: int, start: Size, size: Size, step: Size) -> list[Value]:
        return [P.splice(P.full_like(primal.inputs[0], 0), g, dim=dim, start=start, step=step)]

    def fold(self, x: Value, dim: int, start: Size, size: Size, step: Size) -> Value | None:
        return x if size == x.shape[dim] else None

    def source_coordinates(
        self, source: Shape, at: Shape, dim: int, start: Size, size: Size, step: Size
    ) -> Shape:
        return replaced(at, dim, start + at[dim] * step)

    def restride(self, x: Strided, dim: int, start: Size, size: Size, step: Size) -> Strided:
        strides = replaced(x.strides, dim, x.strides[dim] * step)
        return Strided(replaced(x.shape, dim, size), strides, x.offset + start * x.strides[dim])

    def write_through(
        self, base: Value, update: Value, dim: int, start: Size, size: Size, step: Size
    ) -> Value:
        return P.splice(base, update, dim=dim, start=start, step=step)


reshape = Reshape("reshape")
restate = Restate("restate")
permute = Permute("permute")
broadcast = Broadcast("broadcast")
narrow = Narrow("narrow")


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes))
    return tuple(max(sizes, key=lambda size: size != 1) for sizes in columns)


def broadcast_to(x: Value, shape: Sequence[Size]) -> Value:
    """Broadcast by torch's rules."""
    shape = tuple(shape)
    if x.shape == shape:
        return x
    return broadcast(reshape(x, shape=(1,) * (len(shape) - x.rank) + x.shape), shape=shape)


def restated_as(x: Value, shape: Shape) -> Value:
    """A reshape whose element count torch has guarded, in a form that may have no proof here."""
    if x.numel == product(shape):
        return reshape(x, shape=shape)
    if list(map(hint, x.shape)) != list(map(hint, shape)) or sum(map(operator.ne, x.shape, shape)) > 1:
        groups = reshape_groups(x.shape, shape)
        x = reshape(x, shape=tuple(product(x.shape[dim] for dim in old) for old, _ in groups))
        return reshape(
            restate(x, shape=tuple(product(shape[dim] for dim in new) for _, new in groups)), shape=shape
        )
    return restate(x, shape=shape)


def move_dims(x: Value, first: Sequence[int] = (), last: Sequence[int] = ()) -> Value:
    middle = (dim for dim in range(x.rank) if dim not in first and dim not in last)
    return permute(x, dims=(*first, *middle, *last))


def transpose(x: Value, a: int = -2, b: int = -1) -> Value:
    dims = list(range(x.rank))
    dims[a], dims[b] = dims[b], dims[a]
    return permute(x, dims=tuple(dims))
