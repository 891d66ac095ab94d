"""Primitives that hold a program."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Sequence
from typing import Any

import torch

import fusionbackend.lowering.prims as P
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
from fusionbackend.lowering.symbolic.sizes import Size


class Nested(Primitive):
    kind = Kind.LIBRARY
    holds_programs = True

    def acts(self, node: Node) -> bool:
        return any(program.has_effect for program in node.programs)


class Call(Nested):
    """The results of `body` for the operands. A checkpoint is one, and so is a repeated region."""

    shareable = False

    def infer(self, *operands: TensorType, body: Program, is_repeated: bool = False) -> list[TensorType]:
        return _results_of(body, operands)

    def found_sizes(self, node: Node) -> Sequence[Size]:
        return [size for inner in node.params["body"].nodes for size in inner.prim.found_sizes(inner)]

    def prune(self, node: Node, needed: Container[Value]) -> None:
        if node.params.get("is_repeated"):  # Other nodes share the body.
            return
        body = node.params["body"]
        outputs = [inner for inner, outer in zip(body.outputs, node.outputs) if outer in needed]
        nodes = live_nodes(body.nodes, outputs)
        read = {*outputs, *(operand for each in nodes for operand in each.inputs)}
        node.outputs = tuple(value for value in node.outputs if value in needed)
        node.inputs = tuple(outer for inner, outer in zip(body.inputs, node.inputs) if inner in read)
        node.params = {"body": Program([value for value in body.inputs if value in read], nodes, outputs)}


class Routine(Nested):
    """A body that is planned once as a pass of its own, however many nodes hold it. It has no gradient."""

    shareable = False

    def infer(self, *operands: TensorType, body: Program) -> list[TensorType]:
        return _results_of(body, operands)

    def differentiable(self, node: Node) -> tuple[Sequence[Value], Sequence[Value]]:
        return (), ()

    def is_repeatable(self, node: Node) -> bool:
        return all(inner.prim.is_repeatable(inner) for inner in node.params["body"].nodes)


class Branch(Nested):
    """The results of `then` if its first operand is true, and else those of `otherwise`, for the rest."""

    def infer(self, test: TensorType, *operands: TensorType, then: Program, otherwise: Program) -> Any:
        require(test.shape == () and test.dtype is torch.bool, "the condition is not one boolean")
        results = _results_of(then, operands)
        require(results == _results_of(otherwise, operands), "the results of the branches differ")
        return results

    def is_repeatable(self, node: Node) -> bool:
        return all(inner.prim.is_repeatable(inner) for body in node.programs for inner in body.nodes)


class CustomGradient(Nested):
    """Its `count` results are its first operands, and gradients come from `rule`.

    That takes their cotangents, themselves and the other operands, and returns the cotangents of the
    `receivers` among those others. With `once`, the rule's own derivative would be wrong.
    """

    def infer(
        self, *operands: TensorType, count: int, rule: Program, receivers: tuple[int, ...], once: bool
    ) -> list[TensorType]:
        results, others = operands[:count], operands[count:]
        fits = _results_of(rule, [*results, *operands]) == [others[position] for position in receivers]
        require(fits, "the VJP rule gives a wrong shape")
        return list(results)

    def differentiable(self, node: Node) -> tuple[Sequence[Value], Sequence[Value]]:
        others = node.inputs[node.params["count"] :]
        return [others[position] for position in node.params["receivers"]], node.outputs

    def reference(self, *operands: torch.Tensor, count: int, **params: Any) -> Any:
        results = [result.clone() for result in operands[:count]]
        return results if count > 1 else results[0]

    def acts(self, node: Node) -> bool:
        return False

    def fold_values(self, *operands: Value, count: int, **params: Any) -> tuple[Value, ...]:
        return operands[:count]

    def vjp(
        self, primal: Primal, *given: Value | None, count: int, rule: Program, receivers: Any, once: bool
    ) -> list[Value | None]:
        builder, others = primal.output.builder, primal.inputs[count:]
        cotangents = [g or P.full(builder, 0, result.type) for g, result in zip(given, primal.outputs)]
        copier = Copier(builder, keeps_origins=False)
        gradients = dict(zip(receivers, copier.inline(rule, [*cotangents, *primal.outputs, *others])))
        return [*[None] * count, *map(gradients.get, range(len(others)))]


def _results_of(body: Program, operands: Sequence[TensorType]) -> list[TensorType]:
    require(list(operands) == [value.type for value in body.inputs], "the operands do not fit the body")
    return [value.type for value in body.outputs]


def with_gradient_rule(
    results: Sequence[Value], operands: Sequence[Value], rule: Program, receivers: Sequence[int], once: bool
) -> tuple[Value, ...]:
    """See `CustomGradient`. Operands that neither get a gradient nor are read are left out."""
    count = len(results)
    read = {*rule.outputs, *(value for node in rule.nodes for value in node.inputs)}
    kept = [i for i, value in enumerate(rule.inputs[2 * count :]) if value in read or i in receivers]
    inputs = [*rule.inputs[: 2 * count], *(rule.inputs[2 * count + i] for i in kept)]
    params = {
        "count": count,
        "rule": dataclasses.replace(rule, inputs=inputs),
        "receivers": tuple(map(kept.index, receivers)),
        "once": once,
    }
    given = [*map(P.stop_gradient, results), *(operands[i] for i in kept)]
    return results[0].builder.apply(custom_gradient, given, params)


call = Call("call")
routine = Routine("routine")
branch = Branch("branch")
custom_gradient = CustomGradient("custom_gradient")
