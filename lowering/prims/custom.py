"""Attaches a VJP rule from outside the package to the result of a lowering."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import fusionbackend.lowering.prims as P
from fusionbackend.lowering.ir import Kind, Primal, Primitive, TensorType, Value, require, same_shape
from fusionbackend.lowering.trees import leaves, map_leaves


@dataclass(frozen=True, eq=False)
class _Arguments:
    """An op's arguments, with `Value` itself in the place of each tensor."""

    args: Any
    kwargs: Any


class CustomGradient(Primitive):
    """Its value is that of its first operand. The others are the op's tensors, which the rule reaches."""

    kind = Kind.MOVEMENT

    def __init__(self, name: str, rule: Callable[..., Any]) -> None:
        super().__init__(name)
        self._rule = rule

    def around(self, lowering: Callable[..., Any]) -> Callable[..., Any]:
        def lower(call: Any, *args: Any, **kwargs: Any) -> Value:
            result = P.reshape(call.cast(lowering(call, *args, **kwargs)), shape=call.out.shape)
            template = _Arguments(*map_leaves((args, kwargs), lambda x: Value if isinstance(x, Value) else x))
            return self(P.stop_gradient(result), *leaves((args, kwargs), Value), arguments=template)

        return lower

    def infer(self, result: TensorType, *_: TensorType, arguments: _Arguments) -> TensorType:
        return result

    def reference(self, result: torch.Tensor, *_: torch.Tensor, arguments: _Arguments) -> torch.Tensor:
        return result.clone()

    def fold_values(self, result: Value, *_: Value, arguments: _Arguments) -> Value:
        return result

    def vjp(self, primal: Primal, g: Value, arguments: _Arguments) -> list[Value | None]:
        tensors = iter(primal.inputs[1:])
        args, kwargs = map_leaves(
            (arguments.args, arguments.kwargs), lambda x: next(tensors) if x is Value else x
        )
        returned = self._rule(g, *args, **kwargs)
        cotangents = list(returned) if isinstance(returned, list | tuple) else [returned]
        require(
            len(cotangents) == len(primal.inputs) - 1, f"{self.name} must give one cotangent for each tensor"
        )
        for cotangent, x in zip(cotangents, primal.inputs[1:]):
            require(not cotangent or same_shape(cotangent.shape, x.shape), f"{self.name} gives a wrong shape")
        return [None, *(each and P.convert(each, x.dtype) for each, x in zip(cotangents, primal.inputs[1:]))]
