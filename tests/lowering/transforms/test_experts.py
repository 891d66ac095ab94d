"""Rows that are sorted, weighted and put back, as the tokens of a mixture of experts are."""

import experts
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusionbackend

HALF = torch.bfloat16


def backward_scatters():
    backward = fusionbackend.reports()[-1].subgraphs[-1].passes[-1]
    return any("scatter" in region.primitives for region in backward.regions)


def places(x, repeats=3):
    return torch.arange(len(x), device=x.device)[:, None].expand(-1, repeats).flatten()


def as_torchtitan_does(x, order):
    index = (order // 3)[:, None].expand(-1, x.shape[1])
    return x.scatter_add(0, index, x.gather(0, index).sin() * order[:, None])


def put_back(x, order):
    rows = x.repeat(3, 1).sin()
    return torch.zeros_like(rows).index_copy(0, order, rows), rows[order].cos()[order.argsort()]


PERMUTED = {
    "a quotient": lambda x, order: x[order // 3],
    "a remainder": lambda x, order: x.index_select(0, order % len(x)),
    "a table of places": lambda x, order: x[places(x)[order]],
    "added back": lambda x, order: x.index_add(0, order // 3, x[order // 3].sin() * order[:, None]),
    "an index for each element": as_torchtitan_does,
    "put back": put_back,
}
NOT_PERMUTED = {
    "half of the rows": lambda x, order: x[order // 6],
    "the first places": lambda x, order: x[order[: len(x)] // 3],
    "shifted": lambda x, order: x[(order - 1) // 3],
    "two orders": lambda x, order: x[(order + order.flip(0)) // 6],
    "joined": lambda x, order: x[torch.cat([order[:1] * 0, order[1:]]) // 3],
    "other columns": lambda x, order: x[(order // 3)[:, None], torch.arange(4, device=x.device) // 2],
}


@pytest.mark.parametrize("name", [*PERMUTED, *NOT_PERMUTED])
def test_only_a_whole_permutation_is_inverted(native, name):
    def function(x, keys):
        return (PERMUTED | NOT_PERMUTED)[name](x, keys.flatten().argsort(stable=True))

    compiled = native.compile(function, dynamic=name in ("a remainder", "shifted"))
    native.check(function, native.randn(5, 4), native.randint(0, 4, 5, 3), compiled=compiled)
    assert backward_scatters() == (name in NOT_PERMUTED)


def test_the_largest_few_are_no_permutation(native):
    native.check(
        lambda x, keys: x[keys.topk(5).indices // 2], native.randn(5, 4), native.randn(10, grad=False)
    )
    assert backward_scatters()


def test_second_derivatives_through_a_permutation(cpu):
    def function(x, keys):
        return PERMUTED["added back"](x, keys.argsort())

    compiled, keys = cpu.compile(function), cpu.randn(12, grad=False)
    assert torch.autograd.gradgradcheck(lambda x: compiled(x, keys), cpu.randn(4, 2, dtype=torch.float64))


@pytest.mark.parametrize("biases", [False, True], ids=["plain", "biases"])
def test_a_layer_with_changing_tokens_saves_no_results_of_experts(native, biases):
    compiled = native.compile(experts.layer, dynamic=None)
    for tokens in (11, 19):
        operands = experts.operands(native, tokens, torch.float32, biases=biases)
        native.check(experts.layer, *operands, compiled=compiled)
    assert backward_scatters() == biases
    assert experts.saved_shapes(compiled, *operands).count((38, 32)) <= 1, "only their inputs are this wide"


@pytest.mark.parametrize("weights", [HALF, torch.float32])
def test_a_layer_in_a_checkpoint_is_as_accurate_as_eager(native, weights):
    def function(*operands):
        return checkpoint(experts.layer, *operands, use_reentrant=False)

    native.check_accuracy(function, *experts.operands(native, 40, HALF, biases=True, weights=weights))


def test_a_masked_row_gives_its_weight_no_gradient_whatever_it_holds(native):
    def function(rows, matrices, weights, ends, is_masked):
        return experts.grouped(rows, matrices, ends).masked_fill(is_masked, 0) * weights

    rows, is_masked = (
        native.randn(6, 2, grad=False),
        native.tensor([[0], [1], [0], [0], [1], [1]], torch.bool),
    )
    rows[1], rows[5] = torch.inf, torch.nan
    native.check(function, rows, native.randn(2, 2, 5), native.randn(6, 1), native.tensor([2, 4]), is_masked)


def test_float16_keeps_the_order_of_its_factors(native):
    def function(rows, matrices, weights, ends):
        return experts.grouped(rows, matrices, ends) * weights * 1000

    rows, matrices = native.randn(6, 8, dtype=torch.float16), native.randn(2, 8, 16, dtype=torch.float16)
    weights = native.tensor([[1e-3]] * 6, torch.float16)
    native.check_accuracy(
        function, rows, (matrices.detach() * 30).requires_grad_(), weights, native.tensor([2, 6])
    )
