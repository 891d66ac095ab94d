"""For ops whose gradient in eager is a formula of its own, and not the derivative of their value."""

from collections.abc import Callable, Sequence

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Builder, Value


def with_gradient(result: Value, operands: Sequence[Value], rule: Callable[..., Sequence[Value]]) -> Value:
    """`rule` takes the cotangent and the operands, and returns a cotangent for each of those."""
    builder = Builder()
    g, _, *inputs = (builder.input(value.type) for value in (result, result, *operands))
    program = builder.finish(rule(g, *inputs))
    return P.with_gradient_rule([result], operands, program, range(len(operands)), once=False)[0]
