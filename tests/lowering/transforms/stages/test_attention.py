"""The stage `attention` by itself: IR in, IR out."""

import pytest
import torch
from ir_programs import S, T, assert_same_values, attend, build, listing, names, nodes_of, run, sample, tensor
from stage_programs import cases, causal, heads, masked, staged

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.transforms.assumptions import split_off_check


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
