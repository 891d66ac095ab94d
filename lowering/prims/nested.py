"""Primitives that hold a program."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch

from fusionbackend.lowering.ir import (
    Kind,
    Node,
    Primal,
    Primitive,
    Program,
    TensorType,
    Value,
    live_nodes,
    require,
)
from fusionbackend.lowering.ir.rewriting import Copier


class Call(Primitive):
    """The results of `body` for the operands. An activation checkpoint is one."""

    kind = Kind.LIBRARY
    shareable = False
    holds_programs = True

    def infer(self, *operands: TensorType, body: Program) -> list[TensorType]:
        require(list(operands) == [value.type for value in body.inputs], "the operands do not fit the body")
        return [value.type for value in body.outputs]

    def prune(self, node: Node, needed: Container[Value]) -> None:
        body = node.params["body"]
        outputs = [inner for inner, outer in zip(body.outputs, node.outputs) if outer in needed]
        nodes = live_nodes(body.nodes, outputs)
        read = {*outputs, *(operand for each in nodes for operand in each.inputs)}
        node.outputs = tuple(value for value in node.outputs if value in needed)
        node.inputs = tuple(outer for inner, outer in zip(body.inputs, node.inputs) if inner in read)
        node.params = {"body": Program([value for value in body.inputs if value in read], nodes, outputs)}


class CustomGradient(Primitive):
    """Its value is that of its first operand, and its gradients come from `rule`.

    That takes the cotangent and the other operands, and returns cotangents for the `receivers` among those.
    """

    kind = Kind.MOVEMENT
    holds_programs = True

    def infer(self, result: TensorType, *operands: TensorType, rule: Program, receivers: Any) -> TensorType:
        require(
            [result, *operands] == [value.type for value in rule.inputs], "the operands do not fit the rule"
        )
        fits = [operands[position] for position in receivers] == [value.type for value in rule.outputs]
        require(fits, "the VJP rule gives a wrong shape")
        return result

    def reference(self, result: torch.Tensor, *_: torch.Tensor, **params: Any) -> torch.Tensor:
        return result.clone()

    def fold_values(self, result: Value, *_: Value, **params: Any) -> Value:
        return result

    def vjp(self, primal: Primal, g: Value, rule: Program, receivers: tuple[int, ...]) -> list[Value | None]:
        operands = primal.inputs[1:]
        cotangents = dict(zip(receivers, Copier(g.builder, keeps_origins=False).inline(rule, [g, *operands])))
        return [None, *map(cotangents.get, range(len(operands)))]


call = Call("call")
custom_gradient = CustomGradient("custom_gradient")
