"""The stage `scatter_onto_sums` by itself: IR in, IR out."""

from ir_programs import S, assert_same_values, build, names, tensor
from stage_programs import TABLE, cases, scattered, staged

from fusionbackend.lowering import prims as P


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
