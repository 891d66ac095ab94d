from ir_programs import S, assert_positive, assert_same_values, build, listing, names, nodes_of, tensor

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Builder, Origin, Scope
from fusionbackend.lowering.ir.rewriting import Copier, Rewriter, rewrite


def scoped(x):
    """Each node has an origin and a scope of its own name."""
    for prim in (P.exp, P.sin, P.cos):
        x.builder.origin, x.builder.scope = Origin(prim.name), Scope(prim.name)
        x = prim(x)
    return x


def places(program):
    return [(node.prim.name, node.origin.op, node.scope.name) for node in program.nodes]


def test_a_rule_that_matches_nothing_gives_a_faithful_copy():
    before = build(scoped, tensor(S, 3), values_only=True)
    after = rewrite(before, lambda *_: None)
    assert listing(after) == listing(before)
    assert after.values_only and set(after.nodes).isdisjoint(before.nodes)


def test_a_replacement_takes_the_origin_and_scope_of_its_node_and_the_original_is_untouched():
    before = build(scoped, tensor(2))
    untouched = listing(before)
    after = rewrite(before, lambda node, operands: [-P.tanh(*operands)] if node.prim is P.sin else None)
    assert places(after) == [("exp",) * 3, ("tanh", "sin", "sin"), ("neg", "sin", "sin"), ("cos",) * 3]
    assert listing(before) == untouched


def test_what_a_rule_makes_equal_is_shared_and_what_it_leaves_unused_is_dropped():
    rewriter = Rewriter(build(lambda x: P.exp(x) + P.sin(P.cos(x)), tensor(2)))
    x = rewriter[rewriter.program.inputs[0]]
    assert names(rewriter.run(lambda node, _: [P.exp(x)] if node.prim is P.sin else None)) == ["exp", "add"]


def test_effects_survive_in_their_order_although_nothing_uses_them():
    def function(x, y):
        assert_positive(y, "first")
        assert_positive(x, "second")
        return P.exp(x)

    before = build(function, tensor(2), tensor(2))
    after = rewrite(before, lambda node, operands: operands if node.prim is P.exp else None)
    assert [node.params["message"] for node in nodes_of(after, P.assertion)] == ["first", "second"]
    assert after.outputs == after.inputs[:1]


def test_a_rule_may_take_a_later_value_whose_nodes_are_then_copied_once_with_their_own_scopes():
    before = build(lambda x: [-x, P.copy(scoped(x), strides=(1,))], tensor(2))
    rewriter, asked = Rewriter(before), []

    def rule(node, operands):
        asked.append(node.prim.name)
        rewriter[before.outputs[1]]
        rewriter.builder.enter(node)

    after = rewriter.run(rule)
    assert asked == ["neg"]
    assert places(after) == [*places(before)[1:], ("neg", "", "")]
    assert_same_values(before, after)


def test_an_inlined_program_keeps_its_origins_only_if_asked_to():
    def inlined(keeps_origins):
        builder = Builder(origin=Origin("outer"), scope=Scope("outer"))
        return builder.finish(Copier(builder, keeps_origins).inline(body, [builder.input(tensor(2))]))

    body = build(scoped, tensor(2))
    assert places(inlined(True)) == places(body)
    assert places(inlined(False)) == [(name, "outer", "outer") for name in names(body)]


def test_a_long_chain_is_copied_on_demand_without_recursion():
    def function(x):
        for _ in range(3000):
            x = P.sin(x)
        return x

    before = build(function, tensor(2))
    rewriter = Rewriter(before)
    assert names(rewriter.builder.finish([rewriter[before.outputs[0]]])) == ["sin"] * 3000
