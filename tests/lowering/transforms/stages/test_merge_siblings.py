"""The stage `merge_siblings` by itself: IR in, IR out."""

from ir_programs import S, T, assert_same_values, build, names, nodes_of, shapes_of, tensor
from stage_programs import CHECKPOINT, SIBLINGS, cases, siblings, staged

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Scope


def test_matmuls_of_one_input_become_one_that_is_sliced():
    before = build(siblings, *SIBLINGS)
    after = staged("merge_siblings", before)
    assert names(after) == ["cat", "matmul", "narrow", "narrow"]
    assert shapes_of(after, P.matmul) == [(S, 14)]
    assert_same_values(before, after, s=3)


def test_merged_siblings_join_their_biases_and_keep_their_scope():
    def function(x, *weights):
        results = []
        for weight, bias in zip(weights[::2], weights[1::2]):
            x.builder.scope = Scope("views")
            operands = P.transpose(weight), P.broadcast_to(bias, (S, bias.numel))
            x.builder.scope = Scope("layer")
            results.append(P.matmul(x, *operands))
        return results

    before = build(function, tensor(S, 4), tensor(8, 4), tensor(8), tensor(6, 4), tensor(6))
    after = staged("merge_siblings", before, needs_gradient=[True] * 5)
    assert shapes_of(after, P.cat) == [(4, 14), (1, 14)]
    assert [node.scope.name for node in nodes_of(after, P.matmul)] == ["layer"]
    assert_same_values(before, after, s=3)


def in_scopes(*scopes):
    def function(x, *weights):
        results = []
        for x.builder.scope, weight in zip(scopes, weights):
            results.append(P.matmul(x, weight))
        return results

    return function


@cases(
    nothing_fuses=(siblings, SIBLINGS, {"fuses": False}),
    one_weight_is_frozen=(siblings, SIBLINGS, {"needs_gradient": [True, True, False]}),
    other_inputs=(lambda x, a, b: [P.matmul(x, a), P.matmul(-x, b)], SIBLINGS, {}),
    computed_weight=(lambda x, a, b: siblings(x, a, P.exp(b)), SIBLINGS, {}),
    other_scopes=(in_scopes(Scope("a"), Scope("b")), SIBLINGS, {}),
    wide_in_a_checkpoint=(in_scopes(CHECKPOINT, CHECKPOINT), SIBLINGS, {}),
    symbolic_widths=(siblings, [tensor(2, 4), tensor(4, S), tensor(4, T)], {}),
    costly_copy=(siblings, [tensor(2, 4096), *[tensor(4096, 4096)] * 2], {}),
    addend_is_no_bias=(
        lambda x, a, b, c: [P.matmul(x, a, c), P.matmul(x, b, c)],
        [tensor(4, 4)] * 4,
        {"needs_gradient": [True] * 4},
    ),
)
def test_matmuls_that_are_no_siblings_or_would_not_gain_stay_apart(case):
    function, types, context = case
    before = build(function, *types)
    assert staged("merge_siblings", before, **context) is before
