"""Primitives that make values from nothing: constants, positions and random numbers."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

import fusionbackend.lowering.prims as P
from fusionbackend.lowering.ir import Builder, Kind, Node, Operand, Primitive, TensorType, Value, require
from fusionbackend.lowering.ir.matching import base_of
from fusionbackend.lowering.prims.philox import philox_uniform
from fusionbackend.lowering.symbolic.sizes import Expr, Shape, Size


class Constant(Primitive):
    """A 0-d tensor that holds a number or a size."""

    kind = Kind.SOURCE

    def __call__(self, builder: Builder, value: float | Expr, dtype: torch.dtype, device: Any) -> Value:
        if not isinstance(value, Expr):
            value = _representable(value, dtype)
        return builder.apply(self, (), {"value": value, "dtype": dtype, "device": device})[0]

    def infer(self, value: Any, dtype: torch.dtype, device: torch.device) -> TensorType:
        return TensorType((), dtype, device)

    def reference(self, value: float, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.full((), value, dtype=dtype, device=device)


def _representable(value: float, dtype: torch.dtype) -> float:
    """`value` after the rounding or wrapping that a cast to `dtype` causes."""
    if value in (0, 1):
        return (float if dtype.is_floating_point else bool if dtype is torch.bool else int)(value)
    exact = torch.float64 if isinstance(value, float) else torch.int64
    return torch.tensor(value, dtype=exact, device="cpu").to(dtype).item()


class Iota(Primitive):
    """0, 1, ..., size - 1."""

    kind = Kind.SOURCE

    def __call__(self, builder: Builder, size: Size, device: torch.device) -> Value:
        return builder.apply(self, (), {"size": size, "device": device})[0]

    def infer(self, size: Size, device: torch.device) -> TensorType:
        return TensorType((size,), torch.int64, device)

    def reference(self, size: int, device: torch.device) -> torch.Tensor:
        return torch.arange(size, device=device)


@dataclass(frozen=True, eq=False)
class TensorData:
    """A tensor that the user's code spelled out."""

    tensor: torch.Tensor

    def __repr__(self) -> str:
        return f"<{self.tensor.numel()} values>"

    def digest(self) -> tuple[Any, ...]:
        """Its part of a program's fingerprint."""
        tensor = self.tensor
        content = tensor.cpu().contiguous().view(-1).view(torch.uint8).tolist()
        return tensor.shape, tensor.dtype, tensor.device, hashlib.sha256(bytes(content)).hexdigest()


class Literal(Primitive):
    kind = Kind.LIBRARY

    def infer(self, data: TensorData) -> TensorType:
        return TensorType(tuple(data.tensor.shape), data.tensor.dtype, data.tensor.device)

    def reference(self, data: TensorData) -> torch.Tensor:
        return data.tensor.clone()


class Uninitialised(Primitive):
    """A buffer whose every element will be overwritten."""

    kind = Kind.LIBRARY
    shareable = False

    def __call__(self, builder: Builder, type: TensorType) -> Value:
        return builder.apply(self, (), {"shape": type.shape, "dtype": type.dtype, "device": type.device})[0]

    def infer(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> TensorType:
        return TensorType(shape, dtype, device)

    def reference(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    def is_repeatable(self, node: Node) -> bool:
        return False


class Seed(Primitive):
    """A draw from torch's generator. A program shares one for each device."""

    kind = Kind.LIBRARY

    def infer(self, device: torch.device) -> TensorType:
        return TensorType((), torch.int64, device)

    def reference(self, device: torch.device) -> torch.Tensor:
        return torch.randint(2**63 - 1, (), device=device)

    def is_repeatable(self, node: Node) -> bool:
        return False


class Uniform(Primitive):
    """Values in [0, 1) that depend only on the seed, the stream and the row-major index."""

    kind = Kind.MOVEMENT

    def infer(self, seed: TensorType, shape: Shape, stream: int) -> TensorType:
        require(seed.shape == () and seed.dtype is torch.int64, "the seed must be one int64")
        return TensorType(shape, torch.float32, seed.device)

    def reference(self, seed: torch.Tensor, shape: tuple[int, ...], stream: int) -> torch.Tensor:
        return philox_uniform(seed, shape, stream)


constant = Constant("constant")
iota = Iota("iota")
literal = Literal("literal")
uninitialised = Uninitialised("uninitialised")
seed = Seed("seed")
uniform = Uniform("uniform")


def full(builder: Builder, value: float | Expr, type: TensorType) -> Value:
    return P.broadcast_to(constant(builder, value, type.dtype, type.device), type.shape)


def full_like(like: Value, value: float | Expr, shape: Sequence[Size] | None = None) -> Value:
    return full(like.builder, value, like.type if shape is None else like.type.with_shape(shape))


def positions(like: Value, dim: int) -> Value:
    """Each coordinate along `dim`, shaped to broadcast against `like`."""
    shape = tuple(size if axis == dim else 1 for axis, size in enumerate(like.shape))
    return P.reshape(iota(like.builder, like.shape[dim], like.device), shape=shape)


def constant_value(value: Operand) -> Any:
    """The number or size that fills `value`, or None."""
    if not isinstance(value, Value):
        return value
    node = base_of(value).made_by(constant)
    return node.params["value"] if node else None
