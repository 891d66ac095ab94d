"""Differentiates the programs that nodes hold. Each becomes a forward and a backward, derived once."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.autodiff.passes import Passes
from fusionbackend.lowering.autodiff.vjp import active_values, reaching
from fusionbackend.lowering.ir import Builder, Node, Program, Recompute, Value
from fusionbackend.lowering.ir.rewriting import Copier, Rewriter
from fusionbackend.lowering.symbolic.arithmetic import row_major_strides
from fusionbackend.lowering.unsupported import Reason, Unsupported


class BodyPasses(NamedTuple):
    """A body's passes, with every stage applied."""

    passes: Passes
    forward: Program
    # For cotangents of all the `differentiable` results, and None if there are none.
    backward: Program | None
    differentiable: list[int]
    # The input that each of backward's outputs is the gradient of.
    receivers: list[int]


# Takes a body, and for each of its inputs whether it needs a gradient.
Deriver = Callable[[Program, tuple[bool, ...]], BodyPasses]


def can_be_shared(node: Node, needs: Sequence[bool]) -> bool:
    """Whether a call gives eager's gradients and memory even if its body is one step to autodiff."""
    body = node.params["body"]
    sources = {value for value, needed in zip(body.inputs, needs) if needed}
    active = active_values(body.nodes, sources)
    if node.scope.recompute is Recompute.ALL and not all(x.prim.is_repeatable(x) for x in body.nodes):
        return False
    # An input that gets no gradient in eager must not get one of zeros.
    return not body.has_effect and all(
        sources <= reaching(body.nodes, [result]) for result in body.outputs if result in active
    )


def differentiate_bodies(program: Program, needs_gradient: Sequence[bool], derive: Deriver) -> Program:
    """Replace each call and branch by one that only computes values, and a rule that runs its backward."""
    active = active_values(program.nodes, [x for x, needed in zip(program.inputs, needs_gradient) if needed])
    routines: dict[object, _Routine] = {}

    def rule(node: Node, operands: list[Value]) -> Sequence[Value] | None:
        needs = tuple(operand in active for operand in node.inputs)
        if node.prim is P.branch:
            bodies = [derive(_with_symbols(body, program), needs[1:]) for body in node.programs]
            return _branch(operands, needs, bodies)
        if node.prim is not P.call:
            return None
        if (key := (node.params["body"], needs)) not in routines:
            routines[key] = _Routine(derive(_with_symbols(key[0], program), needs))
        return routines[key].call(operands)

    return Rewriter(program).run(rule)


def _with_symbols(body: Program, outer: Program) -> Program:
    """A body is a pass of its own, which is given the sizes that it uses."""
    return dataclasses.replace(body, symbols=outer.symbols)


class _Routine:
    def __init__(self, body: BodyPasses) -> None:
        self._body, forward = body, body.forward
        self._count = count = len(body.passes.source.outputs)
        self._saved = forward.outputs[count:]
        self._forward = dataclasses.replace(forward, outputs=[x for x in forward.outputs if x.node])
        if body.backward:
            builder = Builder()
            types = [forward.outputs[position].type for position in body.differentiable]
            cotangents, _ = ([builder.input(type) for type in types] for _ in range(2))
            for position in body.receivers:
                builder.input(forward.inputs[position].type)
            saved = [builder.input(value.type) for value in self._saved]
            self._rule = builder.finish(builder.apply(P.routine, saved + cotangents, {"body": body.backward}))

    def call(self, operands: Sequence[Value]) -> list[Value]:
        body, forward = self._body, self._forward
        outputs = operands[0].builder.apply(P.routine, operands, {"body": forward})
        results = list(outputs[: self._count])
        if body.backward:
            given = dict(zip([*forward.inputs, *forward.outputs], [*operands, *outputs]))
            others = [*(operands[position] for position in body.receivers), *(given[x] for x in self._saved)]
            _attach(results, body.differentiable, others, self._rule, len(body.receivers))
        return results


def _branch(operands: list[Value], needs: Sequence[bool], bodies: Sequence[BodyPasses]) -> list[Value]:
    """Backward runs the branch's forward again, since what that would save depends on the branch."""
    count = len(bodies[0].passes.source.outputs)
    forwards = [Copier(Builder(values_only=True)) for _ in bodies]
    programs = []
    for copier, body in zip(forwards, bodies):
        copier.add_inputs(body.forward.inputs)
        outputs = copier.inline(body.forward, copier.builder.inputs)[:count]
        programs.append(copier.builder.finish(outputs, body.forward.symbols))
    builder = operands[0].builder
    results = list(builder.apply(P.branch, list(map(P.stop_gradient, operands)), _branches(programs)))
    receivers = [position for position, needed in enumerate(needs[1:]) if needed]
    differentiable = [i for i, result in enumerate(results) if result.dtype.is_floating_point]
    if not (receivers and differentiable):
        return results
    if not all(node.prim.is_repeatable(node) for body in bodies for node in body.forward.nodes):
        raise Unsupported("backward cannot run a branch of cond again", Reason.HIGHER_ORDER_OP)
    rule = Builder()
    cotangents, _ = ([rule.input(results[i].type) for i in differentiable] for _ in range(2))
    for position in receivers:
        rule.input(operands[1 + position].type)
    given = [rule.input(operand.type) for operand in operands]
    backwards = [_recomputing(body, differentiable, receivers) for body in bodies]
    gradients = rule.apply(P.branch, given + cotangents, _branches(backwards))
    others = [*(operands[1 + position] for position in receivers), *operands]
    _attach(results, differentiable, others, rule.finish(gradients), len(receivers))
    return results


def _branches(programs: Sequence[Program]) -> dict[str, Program]:
    return dict(zip(("then", "otherwise"), programs))


def _recomputing(body: BodyPasses, differentiable: Sequence[int], receivers: Sequence[int]) -> Program:
    """From a body's inputs and these results' cotangents to the gradients. A missing one is zero."""
    builder, forward = Builder(values_only=True), body.forward
    inputs = [builder.input(value.type) for value in forward.inputs]
    cotangents = {position: builder.input(forward.outputs[position].type) for position in differentiable}
    gradients = {}
    if body.backward:
        saved = Copier(builder).inline(forward, inputs)[len(body.passes.source.outputs) :]
        operands = [*saved, *(cotangents[position] for position in body.differentiable)]
        gradients = dict(zip(body.receivers, Copier(builder).inline(body.backward, operands)))
    outputs = (gradients.get(i) or P.full_like(inputs[i], 0) for i in receivers)
    return builder.finish((P.copy(x, strides=row_major_strides(x.shape)) for x in outputs), forward.symbols)


def _attach(
    results: list[Value],
    differentiable: Sequence[int],
    others: Sequence[Value],
    rule: Program,
    receivers: int,
) -> None:
    attached = P.with_gradient_rule(
        [results[i] for i in differentiable], others, rule, range(receivers), once=True
    )
    for position, value in zip(differentiable, attached):
        results[position] = value
