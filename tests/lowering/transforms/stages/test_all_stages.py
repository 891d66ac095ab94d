"""What holds of every stage."""

import functools

import pytest
import torch
from ir_programs import assert_positive, build, half, listing, names, nodes_of, tensor
from stage_programs import (
    SIBLINGS,
    STAGES,
    TABLE,
    call,
    causal,
    copied,
    loss,
    masked,
    scattered,
    siblings,
    spread,
    staged,
    sum_of_products,
)

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Scope
from fusionbackend.lowering.ir.stages import Context, Float8Request
from fusionbackend.lowering.transforms.attention.scoring import Scorer
from fusionbackend.lowering.transforms.float8.layers import RECIPES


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
