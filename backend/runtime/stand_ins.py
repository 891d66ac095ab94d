"""Small autograd nodes that give a tensor a history other than its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from fusionbackend.errors import FusionBackendError


class _StandIns(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(x.new_empty_strided(x.shape, (0,) * x.dim()) for x in tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return cotangents


def stand_ins(tensors: list[Tensor]) -> list[Tensor]:
    """Tensors that pass their gradients on to these, without keeping an activation's memory alive."""
    inner = [position for position, tensor in enumerate(tensors) if not tensor.is_leaf]
    if inner:
        for position, stand_in in zip(inner, _StandIns.apply(*(tensors[position] for position in inner))):
            tensors[position] = stand_in
    return tensors


class _WithHistory(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, history: Tensor, memory: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return memory[0].detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, None]:
        return cotangent, None


def with_history_of(history: Tensor, tensor: Tensor) -> Tensor:
    """An alias of `tensor` whose gradient goes to `history`."""
    with torch.enable_grad():
        return _WithHistory.apply(history, [tensor])


class _NoDerivative(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, why: str, results: Sequence[Tensor | None], *_: Tensor
    ) -> tuple[Tensor | None, ...]:
        ctx.why = why
        return tuple(None if result is None else result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *_: Tensor | None) -> NoReturn:
        raise FusionBackendError(ctx.why)


def without_derivative(
    why: str, results: Sequence[Tensor | None], sources: Sequence[Tensor]
) -> list[Tensor | None]:
    """`results`, which depend on `sources` in a way that it is an error to differentiate."""
    return list(_NoDerivative.apply(why, results, *sources))
