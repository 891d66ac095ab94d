"""Each stage by itself: IR in, IR out."""

import functools
import operator

import pytest
import torch
from ir_programs import (
    CPU,
    S,
    T,
    assert_positive,
    assert_same_values,
    attend,
    build,
    half,
    index,
    listing,
    names,
    nodes_of,
    run,
    sample,
    shapes_of,
    tensor,
)

from fusionbackend.lowering import prims as P
from fusionbackend.lowering import transforms
from fusionbackend.lowering.ir import IRError, Recompute, Scope
from fusionbackend.lowering.ir.stages import Context, Float8Request
from fusionbackend.lowering.ir.verify import verify
from fusionbackend.lowering.symbolic.arithmetic import row_major_strides
from fusionbackend.lowering.symbolic.sizes import hint, symbol
from fusionbackend.lowering.transforms.assumptions import assume_none, split_off_check
from fusionbackend.lowering.transforms.attention.scoring import Scorer
from fusionbackend.lowering.transforms.float8.layers import RECIPES

STAGES = dict(
    transforms.OPENING + transforms.BEFORE_DIFFERENTIATION + transforms.ON_FORWARD + transforms.ON_BACKWARD
)
CHECKPOINT = Scope("checkpoint", Recompute.ALL, spares_memory=True)


def staged(name, program, **context):
    after = STAGES[name](program, Context(**context))
    verify(after)
    return after


def cases(**named):
    return pytest.mark.parametrize("case", named.values(), ids=named)


def copied(x):
    return P.copy(x, strides=row_major_strides(x.shape))


def call(function, *operands):
    def body(*inputs):
        inputs[0].builder.scope = CHECKPOINT
        return function(*inputs)

    return operands[0].builder.apply(P.call, operands, {"body": build(body, *(x.type for x in operands))})


# inline_calls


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


# attention


def heads(length=4, count=2):
    return tensor(2, count, length, 8)


def masked(shown, queries=4, keys=4, hidden=-torch.inf, **params):
    """`shown` takes the positions of the queries and of the keys, and one flag for each key."""

    def function(q, k, v, flags):
        scores = P.full_like(q, 0, (*q.shape[:3], keys))
        mask = P.broadcast_to(shown(P.positions(scores, 2), P.positions(scores, 3), flags), scores.shape)
        return attend(q, k, v, P.where(mask, scores, hidden), **params)[0]

    return build(function, heads(queries), heads(keys), heads(keys), tensor(2, 1, 1, keys, dtype=torch.bool))


def causal(query, key, flags):
    return P.ge(query, key)


def windowed(query, key, flags):
    return P.ge(query, key) & P.lt(query - key, 2)


def padded(query, key, flags):
    return P.ge(query, key) & flags


def flags_of(program):
    (node,) = nodes_of(program, P.attention)
    return node.params["extras"], node.params["causal"], node.params["window"]


@pytest.mark.parametrize(("shown", "window"), [(causal, None), (windowed, 2)])
def test_a_mask_of_positions_becomes_flags(shown, window):
    before = masked(shown, S, S)
    after = staged("attention", before)
    assert names(after) == ["attention"]
    assert flags_of(after) == ((), True, window)
    assert_same_values(before, after, s=7)


def test_a_padding_mask_becomes_lengths_under_a_check_that_refuses_holes_and_empty_rows():
    before = masked(padded)
    after, check = split_off_check(staged("attention", before, may_assume=True))
    assert flags_of(after) == (("key_lengths",), True, None)
    assert check.name == "mask_check"

    def inputs(row):
        return [*sample(before)[:3], torch.tensor([[1, 1, 1, 1], row]).bool().view(2, 1, 1, 4)]

    rows = [[1, 1, 0, 0], [1, 0, 1, 0], [0, 1, 1, 1], [0, 0, 0, 0]]
    assert [bool(*run(check.program, inputs(row))) for row in rows] == [False, True, True, True]
    assert_same_values(before, after, inputs(rows[0]))


@cases(
    nothing_may_be_assumed=lambda: masked(padded),
    shifted_diagonal=lambda: masked(lambda query, key, _: P.ge(query + 1, key)),
    finite_penalty=lambda: masked(causal, hidden=-100.0),
    negative_scale=lambda: masked(causal, scale=-1.0),
    window_over_lengths_with_equal_hints=lambda: masked(windowed, S, T),
    diagonal_shifted_by_a_hint_of_zero=lambda: masked(lambda query, key, _: P.ge(query + (T - S), key), S, T),
)
def test_a_mask_that_flags_cannot_express_stays(case):
    before = case()
    assert listing(staged("attention", before)) == listing(before)


def repeated(x, dim=2):
    """Neighbouring heads are equal if `dim` is 2. If it is 1, the whole run of heads comes twice."""
    spread = P.reshape(x, shape=(*x.shape[:dim], 1, *x.shape[dim:]))
    return P.reshape(P.broadcast_to(spread, P.replaced(spread.shape, dim, 2)), shape=(2, 4, *x.shape[2:]))


def test_repeated_heads_become_grouped_ones():
    before = build(lambda q, k, v: attend(q, repeated(k), repeated(v))[0], heads(S, 4), heads(T), heads(T))
    after = staged("attention", before)
    assert "broadcast" not in names(after)
    assert [x.type for x in after.nodes[-1].inputs] == [heads(S, 4), heads(T), heads(T)]
    assert_same_values(before, after, s=3, t=5)


@cases(
    tiled=lambda q, k: attend(q, repeated(k, 1), repeated(k, 1))[0],
    only_the_keys=lambda q, k: attend(q, repeated(k), q)[0],
)
def test_heads_that_are_not_groups_stay_repeated(case):
    before = build(case, heads(count=4), heads())
    assert listing(staged("attention", before)) == listing(before)


@pytest.mark.parametrize("projected", [True, False])
def test_fused_attention_replaces_eagers_matmuls_only_after_a_projection(projected):
    def function(x, weight):
        q = P.reshape(P.matmul(x, weight) if projected else x, shape=(1, 1, 4, 8))
        flat = P.reshape(q, shape=(4, 8))
        scores = P.matmul(flat, P.transpose(flat))
        peak, total = P.peak_and_total(scores, (1,))
        eager = P.matmul(P.exp(scores - peak) / total, flat)
        return P.either(P.reshape(eager, shape=q.shape), attend(q, q, q, scale=1.0)[0])

    before = build(function, tensor(4, 8), tensor(8, 8))
    after = staged("attention", before)
    counts = [names(after).count(name) for name in ("attention", "matmul", "either")]
    assert counts == ([1, 1, 0] if projected else [0, 2, 0])
    assert_same_values(before, after)


# merge_siblings


def siblings(x, a, b):
    return P.matmul(x, a), P.matmul(x, b)


SIBLINGS = tensor(S, 4), tensor(4, 8), tensor(4, 6)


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


# chunk_losses

# The hint makes the logits large, and the tests run on a few rows.
ROWS = symbol("rows", 4096, 2)


def loss(also=lambda logits, peak: [], rows=ROWS, classes=2100, scope=None):
    def function(x, weight, bias, labels):
        x.builder.scope = scope or Scope()
        logits = P.tanh(P.matmul(x, weight, P.broadcast_to(bias, (rows, classes)))) * 30
        peak, total = P.peak_and_total(logits, (1,))
        return [P.sum(P.log(total) + peak - P.pick(logits, labels, dim=1), dims=(0,)), *also(logits, peak)]

    return build(function, tensor(rows, 4), tensor(4, classes), tensor(classes), index(rows, 1))


@cases(
    plain=lambda: loss(),
    logits_read_after_a_summary=lambda: loss(lambda logits, peak: [P.sum(logits - peak, dims=(1,))]),
    slice_of_classes=lambda: loss(lambda logits, _: [P.sum(P.narrow(logits, 1, 0, 9), dims=(1,))]),
)
def test_a_head_and_its_loss_are_computed_in_chunks_of_rows(case):
    before = case()
    after = staged("chunk_losses", before)
    assert [(hint(rows), classes) for rows, classes in shapes_of(after, P.matmul)] == [(1024, 2100)] * 4
    assert all(value.shape != (ROWS, 2100) for node in after.nodes for value in node.outputs)
    assert after.outputs[0].node.scope == Scope()
    for rows in (5, 700):
        labels = torch.randint(2100, (rows, 1))
        assert_same_values(before, after, [*sample(before, rows=rows)[:3], labels], rows=rows)


def test_the_chunks_of_a_sum_take_their_gradients_at_once():
    after = staged("chunk_losses", loss(), needs_gradient=[True, True, True, False])
    assert len(nodes_of(after, P.matmul)) == 3 * 4
    assert after.outputs[0].made_by(P.shortcut)


def test_chunks_inside_a_checkpoint_keep_its_scope():
    after = staged("chunk_losses", loss(scope=CHECKPOINT))
    assert [node.scope for node in nodes_of(after, P.matmul)] == [CHECKPOINT] * 4


@pytest.mark.parametrize("label", [-1, 2100])
def test_a_label_that_is_no_class_is_still_an_error(label):
    after = staged("chunk_losses", loss())
    with pytest.raises(IndexError, match="out of bounds"):
        run(after, [*sample(after, rows=2)[:3], torch.tensor([[0], [label]])], rows=2)


@cases(
    logits_returned=lambda: loss(lambda logits, _: [logits]),
    sum_over_rows=lambda: loss(lambda logits, _: [P.sum(logits, dims=(0,))]),
    logits_asserted_on=lambda: loss(lambda logits, _: assert_positive(logits) or []),
    few_rows=lambda: loss(rows=16),
    few_classes=lambda: loss(rows=1 << 16, classes=1023),
)
def test_logits_that_are_small_or_needed_whole_are_not_chunked(case):
    before = case()
    assert staged("chunk_losses", before) is before


def test_a_loss_is_not_chunked_for_an_executor_that_compiles_slowly():
    before = loss()
    assert staged("chunk_losses", before, compiles_quickly=False) is before


# hoist_copies


def test_each_copy_moves_to_just_after_its_source():
    before = build(lambda x: list(map(copied, [P.exp(x), P.sin(P.exp(x)), P.exp(x), x])), tensor(S, 3))
    after = staged("hoist_copies", before)
    assert names(after) == ["copy", "exp", "copy", "copy", "sin", "copy"]
    assert_same_values(before, after)


def test_copies_that_follow_their_sources_stay_there():
    before = build(lambda x: [copied(P.exp(x)), copied(P.sin(x))], tensor(2))
    assert staged("hoist_copies", before) is before


def test_a_copy_of_a_copy_moves_with_it():
    before = build(lambda x: [P.exp(x), copied(copied(x))], tensor(2))
    assert names(staged("hoist_copies", before)) == ["copy", "copy", "exp"]


# join_slices


def spread(piece, start, length=5, dim=1, fill=0, step=1):
    base = P.full_like(piece, fill, P.replaced(piece.shape, dim, length))
    return P.splice(base, piece, dim=dim, start=start, step=step)


def test_padded_slices_that_tile_a_tensor_are_joined_in_the_order_of_their_places():
    pieces = tensor(S, 2), tensor(S, 1), tensor(S, 2)
    before = build(lambda a, b, c: spread(a, 3) + spread(b, 0) + spread(c, 1), *pieces)
    after = staged("join_slices", before)
    assert names(after) == ["cat"]
    assert_same_values(before, after, s=3)


def test_a_last_slice_of_symbolic_length_is_joined_if_it_provably_ends_the_tensor():
    before = build(lambda a, b: spread(a, 0, S + 2) + spread(b, 2, S + 2), tensor(3, 2), tensor(3, S))
    after = staged("join_slices", before)
    assert names(after) == ["cat"]
    assert_same_values(before, after, s=7)


def test_slices_that_are_products_are_written_in_turn_into_one_buffer():
    def function(x, a, b):
        return spread(P.matmul(x, a), 3) + spread(P.matmul(x, b), 0)

    before = build(function, tensor(6, S), tensor(S, 2), tensor(S, 3))
    after = staged("join_slices", before)
    assert shapes_of(after, P.uninitialised) == [(5, 6)]
    assert [node.params["start"] for node in nodes_of(after, P.write_rows)] == [3, 0]
    assert {"add", "splice", "cat"}.isdisjoint(names(after))
    assert_same_values(before, after)


@cases(
    gap=lambda a, b, *_: spread(a, 0, 6) + spread(b, 3, 6),
    overlap=lambda a, b, *_: spread(a, 0) + spread(b, 1),
    short=lambda a, b, *_: spread(a, 0, 6) + spread(b, 2, 6),
    not_zeros=lambda a, b, *_: spread(a, 0, fill=1) + spread(b, 2),
    strided=lambda a, b, *_: spread(a, 0, step=2) + spread(b, 2),
    other_dimensions=lambda a, b, *_: spread(a, 0) + spread(P.transpose(b), 2, dim=0),
    piece_returned=lambda a, b, *_: [spread(a, 0) + spread(b, 2), spread(a, 0)],
    tiled_only_by_hints=lambda a, _, s, t: spread(a, 0, T + 2) + spread(s, 2, T + 2),
)
def test_slices_that_do_not_tile_zeros_are_not_joined(case):
    before = build(case, tensor(5, 2), tensor(5, 3), tensor(5, S), tensor(5, T))
    assert staged("join_slices", before) is before


# chain_products


def sum_of_products(x, *weights):
    """The terms are added in the opposite order to that in which they are made."""
    return functools.reduce(operator.add, reversed([P.matmul(x, weight) for weight in weights]))


@pytest.mark.parametrize(
    ("type", "terms", "dtype"),
    [
        (tensor, 2, torch.float64),
        (tensor, 4, torch.float64),
        (half, 3, torch.bfloat16),
        (half, 4, torch.float32),
    ],
)
def test_each_product_adds_to_the_last_and_a_long_narrow_sum_is_kept_in_float32(type, terms, dtype):
    before = build(sum_of_products, type(S, 3), *[type(3, 5)] * terms, values_only=True)
    after = staged("chain_products", before)
    products = nodes_of(after, P.matmul)
    assert names(after) == ["matmul"] * terms + ["convert"] * (dtype is torch.float32)
    assert [node.inputs[2:] for node in products] == [(), *(node.outputs for node in products[:-1])]
    assert {node.output.dtype for node in products} == {dtype}
    assert_same_values(before, after)


@cases(
    product_returned=lambda a, b: [P.matmul(a, b) + P.matmul(b, a), P.matmul(a, b)],
    doubled=lambda a, b: P.matmul(a, b) + P.matmul(a, b),
    product_twice=lambda a, b: P.matmul(a, b) + P.matmul(b, a) + P.matmul(a, b),
    other_term=lambda a, b: P.matmul(a, b) + a,
    has_an_addend=lambda a, b: P.matmul(a, b) + P.matmul(b, a, a),
    difference=lambda a, b: P.matmul(a, b) - P.matmul(b, a),
    widened=lambda a, b: P.matmul(a, b, dtype=torch.float32) + P.matmul(b, a, dtype=torch.float32),
)
def test_a_sum_with_any_term_but_an_unshared_plain_product_is_not_chained(case):
    before = build(case, half(3, 3), half(3, 3))
    assert staged("chain_products", before) is before


# widen_gradients


def test_a_product_that_is_only_cast_up_and_returned_is_computed_in_float32():
    before = build(lambda a, b: copied(P.widen(P.transpose(P.matmul(a, b)))), half(3, S), half(S, 5))
    after = staged("widen_gradients", before)
    assert names(after) == ["matmul", "permute", "copy"]
    assert after.nodes[0].params == {"dtype": torch.float32}
    assert_same_values(before, after)
    # Bfloat16 has no 257.
    assert run(after, [torch.ones(3, 257).bfloat16(), torch.ones(257, 5).bfloat16()], s=257)[0].eq(257).all()


@cases(
    product_returned=lambda a, b: [copied(P.widen(P.matmul(a, b))), P.transpose(P.matmul(a, b))],
    product_read=lambda a, b: [copied(P.widen(P.matmul(a, b))), copied(-P.matmul(a, b))],
    cast_read=lambda a, b: copied(-P.widen(P.matmul(a, b))),
    cast_to_float64=lambda a, b: copied(P.convert(P.matmul(a, b), torch.float64)),
    has_an_addend=lambda a, b: copied(P.widen(P.matmul(a, b, a))),
    not_cast=lambda a, b: copied(P.matmul(a, b)),
)
def test_a_product_whose_rounding_something_else_sees_is_not_widened(case):
    before = build(case, half(3, 3), half(3, 3))
    assert staged("widen_gradients", before) is before


# scatter_onto_sums

TABLE = tensor(5, 3), tensor(S, 3), index(S)


def scattered(like, updates, at, fill=0, accumulate=True):
    return P.scatter(P.full_like(like, fill), updates, at, accumulate=accumulate)


@cases(left=lambda x, *rest: scattered(x, *rest) + x, right=lambda x, *rest: x + scattered(x, *rest))
def test_a_scatter_into_zeros_that_is_added_to_a_tensor_goes_into_that_tensor(case):
    before = build(case, *TABLE)
    after = staged("scatter_onto_sums", before)
    assert names(after) == ["scatter"]
    assert_same_values(before, after, s=9)


def test_a_transposed_product_is_turned_so_that_the_scatter_updates_it_directly():
    def function(a, b, *rest):
        product = P.transpose(P.matmul(a, b))
        return product + scattered(product, *rest)

    before = build(function, tensor(3, 2), tensor(2, 5), *TABLE[1:])
    after = staged("scatter_onto_sums", before)
    assert names(after) == ["permute", "permute", "matmul", "scatter"]
    assert_same_values(before, after)


@cases(
    overwrites=lambda x, *rest: x + scattered(x, *rest, accumulate=False),
    not_zeros=lambda x, *rest: x + scattered(x, *rest, fill=1),
    scatter_returned=lambda x, *rest: [x + scattered(x, *rest), scattered(x, *rest)],
    doubled=lambda *operands: scattered(*operands) + scattered(*operands),
    difference=lambda x, *rest: x - scattered(x, *rest),
    zero_only_by_hints=lambda x, *rest: x + scattered(x, *rest, fill=S - 4),
)
def test_any_other_scatter_keeps_its_base(case):
    before = build(case, *TABLE)
    assert staged("scatter_onto_sums", before) is before


# All stages


def written_out_attention(x):
    scores = P.widen(P.matmul(x, P.transpose(x)))
    peak, total = P.peak_and_total(scores, (2,))
    return P.matmul(P.convert(P.exp_below(scores, peak) * P.reciprocal(total), x.dtype), x)


ENDS = tensor(3, dtype=torch.int32)
POOLING = {"op": "avg_pool2d", "shape": (1, 2, 2), "settings": ((2,), (), 0, False, True, None)}
SORT = {"dim": 0, "descending": False, "count": None, "stable": True}
single = functools.partial(tensor, dtype=torch.float32)


def weighed(rows, matrices, ends, weights):
    return P.grouped_product(rows, matrices, ends) * weights


def rounded_product(a, b):
    return P.convert(P.matmul(a, b), torch.bfloat16)


def in_float8(a, b):
    return P.matmul(a, b, float8=RECIPES["tensor"])


def plain_scores(x):
    return Scorer(x.builder, Context()).attend(x, x, x, lambda products: products).out


@pytest.mark.parametrize("name", STAGES)
def test_a_stage_returns_the_very_program_that_has_nothing_for_it(name):
    before = build(lambda x: P.exp(P.matmul(x, x)) + x, tensor(3, 3))
    assert staged(name, before) is before


@pytest.mark.parametrize("name", STAGES)
def test_a_stage_that_rewrites_keeps_assertions_and_leaves_its_input_as_it_was(name):
    square = tensor(5, 5)
    matched = {
        "inline_calls": lambda: build(lambda x: call(P.exp, x), square),
        "attention": lambda: masked(causal),
        "written_out_attention": lambda: build(written_out_attention, half(2, 64, 16)),
        "flag_plain_scores": lambda: build(plain_scores, half(1, 2, 64, 16)),
        "merge_siblings": lambda: build(siblings, *SIBLINGS),
        "choose_float8_layers": lambda: build(P.matmul, half(8192, 4096), half(4096, 4096)),
        "round_float8_layers": lambda: build(in_float8, half(16, 16), half(16, 16)),
        "multiply_in_float8": lambda: build(in_float8, half(16, 16), half(16, 16)),
        "chunk_losses": loss,
        "write_out_pooling": lambda: build(functools.partial(P.pool, **POOLING), tensor(1, 4, 4)),
        "weigh_narrow_rows": lambda: build(weighed, tensor(6, 2), tensor(3, 2, 4), ENDS, tensor(6, 1)),
        "invert_permutations": lambda: build(lambda x: P.gather(x, P.order(x, **SORT)), tensor(5)),
        "take_thin_products": lambda: build(
            lambda x, a: P.matmul(P.widen(x), a), half(64, 64), single(64, 4)
        ),
        "round_short_products": lambda: build(rounded_product, single(64, 4), single(4, 64)),
        "hoist_copies": lambda: build(lambda x: [P.exp(x), copied(x)], square),
        "join_slices": lambda: build(lambda a, b: spread(a, 0) + spread(b, 2), tensor(5, 2), tensor(5, 3)),
        "chain_products": lambda: build(sum_of_products, square, square, square),
        "widen_gradients": lambda: build(lambda x: copied(P.widen(P.matmul(x, x))), half(5, 5)),
        "scatter_onto_sums": lambda: build(lambda x, *rest: x + scattered(x, *rest), *TABLE),
    }[name]()
    builder = matched.inputs[0].builder
    builder.scope = Scope("checked")
    assert_positive(matched.inputs[0])
    before = builder.finish(matched.outputs, matched.symbols)
    untouched = listing(before)
    is_scored = lambda device: name == "written_out_attention"  # noqa: E731
    offers = {"scores_attention": is_scored, "takes_flags": bool, "generates": lambda *_: True}
    after = staged(name, before, **offers, float8=Float8Request("tensor", ()))
    assert names(after) != names(before) or any(map(P.rounding_of, after.nodes)) > any(
        map(P.rounding_of, before.nodes)
    )
    assert [node.scope.name for node in nodes_of(after, P.assertion)] == ["checked"]
    assert listing(before) == untouched


# Assumptions


def test_assumptions_move_into_a_check_that_counts_the_exceptions_and_assertions_stay():
    def function(x, y):
        assume_none("sign", P.lt(x, 0))
        assert_positive(y)
        assume_none("size", P.gt(x, 9))
        assume_none("sign", P.lt(y, 0))
        return P.exp(x)

    after, check = split_off_check(build(function, tensor(S), tensor()))
    verify(after)
    verify(check.program)
    assert names(after) == ["constant", "gt", "assertion", "exp"]
    assert check.name == "sign_size_check"
    assert not check.program.has_effect and "exp" not in names(check.program)
    for x, y, count in [([1, 2, 3], 1, 0), ([-1, -2, 10], 1, 3), ([1, 2, 3], -1, 1)]:
        assert run(check.program, [torch.tensor(x).double(), torch.tensor(y).double()], s=3) == [count]


def test_a_program_that_assumes_nothing_has_no_check():
    before = build(lambda x: assert_positive(x) or x, tensor(2))
    assert split_off_check(before) == (before, None)


def test_an_assumption_about_random_numbers_is_refused():
    def function(x):
        (seed,) = x.builder.apply(P.seed, (), {"device": CPU})
        assume_none("luck", P.lt(P.uniform(seed, shape=(2,), stream=0), 0.5))
        return x

    with pytest.raises(IRError, match="depends on random numbers"):
        split_off_check(build(function, tensor(2)))
