"""What forward keeps for backward."""

import pytest
import torch
import torch.nn.functional as F
from harness import only_graph
from torch.utils.checkpoint import checkpoint

import fusionbackend


def saved_bytes(cpu, function, *args):
    cpu.compile(function)(*args)
    return only_graph().subgraphs[0].saved_bytes


def test_a_pointwise_chain_saves_only_its_inputs(cpu):
    assert (
        saved_bytes(cpu, lambda a, b: (F.silu(a) * b).tanh().exp() * 2, cpu.randn(64, 64), cpu.randn(64, 64))
        == 0
    )


def test_the_cut_takes_the_narrow_side_of_a_cast(cpu):
    x, w = cpu.randn(64, 32, dtype=torch.bfloat16), cpu.randn(32, 128, dtype=torch.bfloat16)
    assert saved_bytes(cpu, lambda x, w: (x @ w).float().sin().cos().sum(), x, w) == 64 * 128 * 2


def test_cross_entropy_keeps_no_copy_of_the_logits(cpu):
    logits, labels = cpu.randn(16, 4000, dtype=torch.bfloat16), cpu.randint(0, 4000, 16)
    assert saved_bytes(cpu, lambda x, y: F.cross_entropy(x.float(), y), logits, labels) <= 16 * 16


def test_dropout_keeps_its_seed_and_not_its_mask(cpu):
    assert saved_bytes(cpu, lambda x: F.dropout(x, 0.3) * 2, cpu.randn(64, 64)) == 8


def test_a_checkpoint_keeps_only_what_crosses_its_border(cpu):
    def block(x, w):
        return ((x @ w).tanh() @ w.T).sin()

    def function(x, w):
        return checkpoint(block, checkpoint(block, x, w, use_reentrant=False), w, use_reentrant=False) * 2

    cpu.check(function, cpu.randn(8, 4), cpu.randn(4, 256), tolerance={"rtol": 1e-3, "atol": 1e-3})
    assert only_graph().subgraphs[0].saved_bytes == 8 * 4 * 4


@pytest.mark.parametrize(
    ("activation", "bytes_each"),
    [
        (F.relu, 4),
        (torch.relu_, 4),
        (lambda x: F.threshold(x, 0.5, -1.0), 4),
        (lambda x: F.threshold(x, 0.5, 2.0), 5),
    ],
    ids=["relu", "in place", "low fill", "high fill"],
)
def test_a_mask_is_not_saved_beside_a_result_that_implies_it(triton, activation, bytes_each):
    function = lambda x, w, shift: activation(x @ w + shift) @ w.T  # noqa: E731
    shift = triton.randn(16, 64)
    shift.data[0, 0] = torch.nan
    x = triton.randn(16, 8)
    x.data[1], shift.data[1, :2] = 0, triton.tensor([0, 0.5])
    for is_cached in (False, True):
        torch._dynamo.reset()
        fusionbackend.clear_reports()
        triton.check(function, x, triton.randn(8, 64), shift)
        (subgraph,) = only_graph().subgraphs
        assert (subgraph.saved_bytes, subgraph.passes[0].cached) == (16 * 64 * bytes_each, is_cached)


def test_an_implied_mask_serves_a_later_backward_and_a_second_derivative(triton):
    function = lambda x, w: ((x @ w + x[:, :1]).relu() @ w.T).sin()  # noqa: E731
    operands = triton.randn(16, 8, dtype=torch.float64), triton.randn(8, 64, dtype=torch.float64)

    def derivatives(call):
        first = torch.autograd.grad(call(*operands).sum(), operands, create_graph=True)
        return first, torch.autograd.grad(sum(each.square().sum() for each in first), operands)

    triton.compile(function)(*operands)
    torch._dynamo.reset()  # Forward now comes from the cache, and backward is derived to match it.
    torch.testing.assert_close(derivatives(triton.compile(function)), derivatives(function))
    assert fusionbackend.reports()[-1].subgraphs[0].saved_bytes == 16 * (64 + 8) * 8
