"""The stage `chain_products` by itself: IR in, IR out."""

import pytest
import torch
from ir_programs import S, assert_same_values, build, half, names, nodes_of, tensor
from stage_programs import cases, staged, sum_of_products

from fusionbackend.lowering import prims as P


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
