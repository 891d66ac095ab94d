"""Nodes that hold programs, scopes, and effects."""

import ast

import pytest
import torch
from harness import only_graph
from torch.utils.checkpoint import checkpoint

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Builder, IRError, TensorType
from fusionbackend.lowering.ir.fingerprint import fingerprint
from fusionbackend.lowering.ir.printer import format_program
from fusionbackend.lowering.ir.verify import verify
from fusionbackend.lowering.symbolic.sizes import symbol

ROWS = TensorType((symbol("s0", 4), 3), torch.float32, torch.device("cpu"))


def names(program):
    return [node.prim.name for node in program.nodes]


def calling(body, keep=(0, 1)):
    inner, outer = Builder(), Builder()
    program = inner.finish(body(inner.input(ROWS), inner.input(ROWS)))
    results = outer.apply(P.call, [outer.input(ROWS), outer.input(ROWS)], {"body": program})
    return outer.finish([results[position] for position in keep], ("s0",))


def assert_positive(x, message):
    return P.assertion(P.reshape(P.gt(P.sum(x, dims=(0, 1)), 0), shape=()), message=message)


def two_results(x, y):
    return P.exp(x), P.sin(y)


def test_the_verifier_looks_inside():
    program = calling(lambda x, y: (P.cos(P.exp(x)), y + y))
    verify(program)
    program.nodes[0].params["body"].nodes.reverse()
    with pytest.raises(IRError, match="before its definition"):
        verify(program)


def test_a_body_cannot_read_the_values_around_it():
    program = calling(two_results)
    program.nodes[0].params["body"].nodes[0].inputs = (program.inputs[0],)
    with pytest.raises(IRError, match="before its definition"):
        verify(program)


def test_operands_must_fit_the_body():
    outer, body = Builder(), calling(two_results).nodes[0].params["body"]
    with pytest.raises(IRError, match="do not fit the body"):
        outer.apply(P.call, [outer.input(ROWS), outer.input(ROWS.with_shape((4, 3)))], {"body": body})


def test_a_body_is_printed_as_a_nested_function():
    text = format_program(calling(two_results))
    assert [type(x) for x in ast.parse(text).body[0].body] == [ast.FunctionDef, ast.Assign, ast.Return]
    assert "= call(a0, a1, body=body)" in text


def test_the_fingerprint_covers_the_body():
    assert fingerprint(calling(two_results)) == fingerprint(calling(two_results))
    assert fingerprint(calling(two_results)) != fingerprint(calling(lambda x, y: (P.exp(x), P.cos(y))))


def test_dead_code_is_removed_inside_a_body():
    program = calling(two_results, keep=[1])
    verify(program)
    (call,) = program.nodes
    assert names(call.params["body"]) == ["sin"] and call.inputs == (program.inputs[1],)
    assert calling(two_results, keep=[]).nodes == []


def test_an_effect_keeps_its_call_alive():
    def body(x, y):
        assert_positive(y, "y")
        return two_results(x, y)

    program = calling(body, keep=[])
    verify(program)
    assert program.has_effect and names(program.nodes[0].params["body"])[-1] == "assertion"
    assert "exp" not in names(program.nodes[0].params["body"])


def test_sizes_with_equal_hints_are_not_equal():
    builder = Builder()
    a, b = (builder.input(ROWS.with_shape(shape)) for shape in ((4, symbol("s0", 5)), (symbol("s1", 5), 4)))
    with pytest.raises(IRError, match="matmul"):
        P.matmul(a, b)
    with pytest.raises(IRError, match="operands differ"):
        builder.apply(P.add, [a, P.transpose(b)], {})


def test_sizes_that_guards_make_equal_can_meet(target):
    def function(x, y):
        return torch.cat([x, x]).view(-1, 2)[:, 0] * y[::2] + x

    compiled = target.compile(function, dynamic=True)
    for count in (5, 8, 3):
        target.check(function, target.randn(count), target.randn(2 * count), compiled=compiled)


def guarded(x):
    torch._assert_async(x.sum() > 0, "the sum is not positive")
    y = x.exp()
    torch._assert_async((y < 100).all(), "a value is too large")
    return y * 2


def in_checkpoint(x):
    return checkpoint(guarded, x, use_reentrant=False)


@pytest.mark.parametrize("function", [guarded, in_checkpoint])
def test_assertions_stay_in_the_subgraph(target, function):
    target.check(function, target.tensor([1.0, 2.0], grad=True))
    assert len(only_graph().subgraphs) == 1


@pytest.mark.parametrize("function", [guarded, in_checkpoint])
def test_assertions_fail_in_eagers_order(cpu, function):
    compiled = cpu.compile(function)
    for values, message in (([-20.0, 9.0], "the sum is not positive"), ([1.0, 9.0], "a value is too large")):
        with pytest.raises(RuntimeError, match=message):
            compiled(cpu.tensor(values, grad=True))


def test_an_assertion_runs_even_if_no_result_needs_its_operand(cpu):
    def function(x, y):
        torch._assert_async(y.sum() > 0, "y is not positive")
        return x + 1

    with pytest.raises(RuntimeError, match="y is not positive"):
        cpu.compile(function)(cpu.randn(2), cpu.tensor([-1.0]))
