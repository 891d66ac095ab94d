"""Primitives that rearrange elements in ways that strides cannot express."""

from collections.abc import Sequence

import torch

import fusionbackend.lowering.prims as P
from fusionbackend.lowering.ir import Kind, Primal, Primitive, TensorType, Update, Value, require, same_type
from fusionbackend.lowering.prims.views import replaced
from fusionbackend.lowering.symbolic.arithmetic import running_totals
from fusionbackend.lowering.symbolic.sizes import Expr, Shape, Size, total


def _agree_except(types: Sequence[TensorType], dim: int) -> bool:
    first, *others = (type.with_shape(replaced(type.shape, dim, 1)) for type in types)
    return all(same_type(first, other) for other in others)


class Cat(Primitive):
    kind = Kind.MOVEMENT

    def infer(self, *pieces: TensorType, dim: int) -> TensorType:
        require(_agree_except(pieces, dim), "the pieces differ")
        return pieces[0].with_shape(replaced(pieces[0].shape, dim, total(p.shape[dim] for p in pieces)))

    def reference(self, *pieces: torch.Tensor, dim: int) -> torch.Tensor:
        return torch.cat(pieces, dim)

    def vjp(self, primal: Primal, g: Value, dim: int) -> list[Value]:
        lengths = [piece.shape[dim] for piece in primal.inputs]
        return [P.narrow(g, dim, *span) for span in zip(running_totals(lengths), lengths)]

    def fold(self, *pieces: Value, dim: int) -> Value | None:
        """An empty constant, as in a new cache of keys, has no gradient to get."""
        kept = [x for x in pieces if x.shape[dim] != 0 or P.constant_value(x) is None] or [pieces[0]]
        return kept[0] if len(kept) == 1 else None

    def fold_values(self, *pieces: Value, dim: int) -> Value | None:
        filled = [piece for piece in pieces if piece.shape[dim] != 0] or [pieces[0]]
        return cat(*filled, dim=dim) if len(filled) < len(pieces) else None


class Splice(Update):
    """`base` with a slice replaced by `update`. Padding is a splice into a constant."""

    kind = Kind.MOVEMENT

    def infer(self, base: TensorType, update: TensorType, dim: int, start: Size, step: Size) -> TensorType:
        require(_agree_except([base, update], dim), "the update does not fit")
        P.narrow.infer(base, dim, start, update.shape[dim], step)
        return base

    def update(self, base: torch.Tensor, update: torch.Tensor, dim: int, start: int, step: int) -> None:
        P.narrow.reference(base, dim, start, update.shape[dim], step).copy_(update)

    def vjp(self, primal: Primal, g: Value, dim: int, start: Size, step: Size) -> list[Value]:
        update = primal.inputs[1]
        kept = splice(g, P.full_like(update, 0), dim=dim, start=start, step=step)
        return [kept, P.narrow(g, dim, start, update.shape[dim], step)]

    def fold_values(self, base: Value, update: Value, dim: int, start: Size, step: Size) -> Value | None:
        if update.shape[dim] == 0:
            return base
        return update if update.shape[dim] == base.shape[dim] else None


class Flip(Primitive):
    kind = Kind.MOVEMENT

    def infer(self, x: TensorType, dims: tuple[int, ...]) -> TensorType:
        return x

    def reference(self, x: torch.Tensor, dims: tuple[int, ...]) -> torch.Tensor:
        return x.flip(dims)

    def vjp(self, primal: Primal, g: Value, dims: tuple[int, ...]) -> list[Value]:
        return [flip(g, dims=dims)]


class Copy(Primitive):
    """The value in a buffer of its own with the given strides. Every output of a pass is one."""

    kind = Kind.MOVEMENT
    shareable = False

    def infer(self, x: TensorType, strides: Shape) -> TensorType:
        require(len(strides) == len(x.shape), "the strides do not fit the rank")
        return x

    def reference(self, x: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
        return torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device).copy_(x)

    def vjp(self, primal: Primal, g: Value, strides: Shape) -> list[Value]:
        return [g]


class Transfer(Primitive):
    """The value on another device."""

    kind = Kind.MOVEMENT

    def infer(self, x: TensorType, device: torch.device) -> TensorType:
        return TensorType(x.shape, x.dtype, device)

    def reference(self, x: torch.Tensor, device: torch.device) -> torch.Tensor:
        return x.to(device, copy=True)

    def vjp(self, primal: Primal, g: Value, device: torch.device) -> list[Value]:
        return [transfer(g, device=primal.inputs[0].device)]

    def fold(self, x: Value, device: torch.device) -> Value | None:
        if x.device == device:
            return x
        value = P.constant_value(x)
        return None if value is None else P.full(x.builder, value, TensorType(x.shape, x.dtype, device))


cat = Cat("cat")
splice = Splice("splice")
flip = Flip("flip")
copy = Copy("copy")
transfer = Transfer("transfer")


def pad(x: Value, dim: int, before: Size, after: Size, fill: float | Expr = 0) -> Value:
    base = P.full_like(x, fill, replaced(x.shape, dim, before + x.shape[dim] + after))
    return splice(base, x, dim=dim, start=before, step=1)
