"""The stage `inline_calls` by itself: IR in, IR out."""

from ir_programs import S, assert_positive, assert_same_values, build, names, nodes_of, tensor
from stage_programs import CHECKPOINT, call, staged

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Scope


def test_nested_calls_are_inlined_and_only_their_nodes_have_their_scope():
    def outer(x):
        return P.sin(*call(P.exp, x)), P.cos(x)

    before = build(lambda x: P.mul(*call(outer, -x)), tensor(S, 3))
    after = staged("inline_calls", before)
    assert names(after) == ["neg", "exp", "sin", "cos", "mul"]
    assert [node.scope for node in after.nodes] == [Scope(), *[CHECKPOINT] * 3, Scope()]
    assert_same_values(before, after, s=5)


def test_the_effect_of_a_call_whose_results_are_unused_is_inlined_in_its_turn():
    def function(x):
        assert_positive(x, "before")
        call(lambda x: assert_positive(x, "inside") or P.exp(x), x)
        assert_positive(x, "after")
        return x

    after = staged("inline_calls", build(function, tensor(2)))
    assert [node.params["message"] for node in nodes_of(after, P.assertion)] == ["before", "inside", "after"]
    assert {"call", "exp"}.isdisjoint(names(after))
