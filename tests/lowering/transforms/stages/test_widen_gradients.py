"""The stage `widen_gradients` by itself: IR in, IR out."""

import torch
from ir_programs import S, assert_same_values, build, half, names, run
from stage_programs import cases, copied, staged

from fusionbackend.lowering import prims as P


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
