"""Reverse-mode differentiation of a program by the primitives' VJP rules."""

import enum
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Builder, Node, Primal, Program, Value, require, same_type


def active_values(nodes: Sequence[Node], sources: Collection[Value]) -> set[Value]:
    """The values that have a gradient path to one of `sources`."""
    active = set(sources)
    extend_active(active, nodes)
    return active


def extend_active(active: set[Value], nodes: Sequence[Node]) -> None:
    for node in nodes:
        operands, results = node.prim.differentiable(node)
        if not active.isdisjoint(operands):
            active.update(result for result in results if result.dtype.is_floating_point)


def reaching(nodes: Sequence[Node], results: Collection[Value]) -> set[Value]:
    """The values that one of `results` has a gradient path to."""
    reached = set(results)
    for node in reversed(nodes):
        operands, outputs = node.prim.differentiable(node)
        if not reached.isdisjoint(outputs):
            reached.update(operand for operand in operands if operand.dtype.is_floating_point)
    return reached


class Way(enum.Flag):
    """Where the cotangent of a `shortcut` goes. With both ways, only the residuals mean anything."""

    SHORT = enum.auto()
    LONG = enum.auto()


@dataclass
class Adjoint:
    """A backward program. Its inputs are the cotangents, then the forward values that it reads."""

    program: Program
    # The forward value behind each of those last inputs.
    residuals: dict[Value, Value]
    # The sources that get a gradient, in the order of the program's outputs.
    reached: list[Value]


def differentiate(
    forward: Program,
    sources: Sequence[Value],
    seeded: Sequence[Value],
    rename: Mapping[Value, Value] | None = None,
    way: Way = Way.SHORT,
) -> Adjoint:
    """The gradients of `sources`, given a cotangent for each value in `seeded` and for no other.

    `rename` maps each forward value to the equal one that the forward pass will really compute.
    """
    active = active_values(forward.nodes, sources)
    builder = Builder(values_only=True)
    cotangents: dict[Value, Value] = {}
    stand_ins: dict[Value, Value] = {}

    def accumulate(value: Value, cotangent: Value) -> None:
        require(same_type(value.type, cotangent.type), f"a cotangent of {value.type} is {cotangent.type}")
        earlier = cotangents.get(value)
        if earlier is None or P.constant_value(earlier) == 0:
            cotangents[value] = cotangent
        elif P.constant_value(cotangent) != 0:
            cotangents[value] = earlier + cotangent

    def stand_in(value: Value) -> Value:
        value = rename[value] if rename else value
        if value not in stand_ins:
            stand_ins[value] = Value(value.type, builder)
        return stand_ins[value]

    for value in seeded:
        accumulate(value, builder.input(value.type))
    for node in reversed(forward.nodes):
        incoming = [cotangents.pop(result, None) for result in node.outputs]
        if not any(incoming):
            continue
        builder.enter(node)
        paths = node.prim.differentiable(node)[0]
        needs = tuple(operand in active and operand in paths for operand in node.inputs)
        if node.prim is P.shortcut:
            needs = tuple(needed and (Way.SHORT if i else Way.LONG) in way for i, needed in enumerate(needs))
        primal = Primal(tuple(map(stand_in, node.inputs)), tuple(map(stand_in, node.outputs)), needs)
        outgoing = node.prim.vjp(primal, *incoming, **node.params)
        for operand, needed, cotangent in zip(node.inputs, needs, outgoing, strict=True):
            if needed and cotangent:
                accumulate(operand, cotangent)

    reached = [source for source in sources if source in cotangents]
    program = builder.finish((cotangents[source] for source in reached), forward.symbols)
    read = {*program.outputs, *(operand for node in program.nodes for operand in node.inputs)}
    residuals = {placeholder: value for value, placeholder in stand_ins.items() if placeholder in read}
    program.inputs += residuals
    return Adjoint(program, residuals, reached)
