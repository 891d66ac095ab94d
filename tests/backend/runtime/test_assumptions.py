"""A stage that is not attention's states an assumption, in forward or in backward."""

import pytest
from harness import only_graph

from fusionbackend.lowering import prims as P
from fusionbackend.lowering import transforms
from fusionbackend.lowering.ir.rewriting import rewrite
from fusionbackend.lowering.ir.stages import Stage
from fusionbackend.lowering.transforms.assumptions import assume_none


def assume_positive(program, context):
    def rule(node, operands):
        if node.prim.name not in ("abs", "sign"):
            return None
        (x,) = operands
        assume_none("positive", P.le(x, 0))
        return [x * 1.0 if node.prim is P.abs else P.full_like(x, 1)]

    return rewrite(program, rule) if context.may_assume else program


def function(x, y):
    return (x.abs() * y).sum(0)


@pytest.mark.parametrize(
    ("stages", "added"),
    [
        ("BEFORE_DIFFERENTIATION", ["general_forward", "general_backward"]),
        ("ON_FORWARD", ["general_forward", "general_backward"]),
        ("ON_BACKWARD", ["general_backward"]),
    ],
)
def test_a_broken_assumption_leads_to_the_general_program(target, monkeypatch, stages, added):
    monkeypatch.setattr(
        transforms, stages, [Stage("positive", assume_positive), *getattr(transforms, stages)]
    )
    x, y = target.randn(4, 3), target.randn(4, 3)
    positive = (x.detach().abs() + 1).requires_grad_()

    def kinds():
        return [each.name.rstrip("0123456789") for each in only_graph().subgraphs[0].passes]

    compiled = target.compile(function)
    target.check(function, positive, y, compiled=compiled)
    first = kinds()
    assert sorted(first) == ["backward", "forward", "positive_check"]
    for operand in (positive, x, positive, x):
        target.check(function, operand, y, compiled=compiled)
    assert kinds() == first + added
