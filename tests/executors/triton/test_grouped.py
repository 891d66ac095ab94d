"""Generated products of groups of rows, as in a mixture of experts."""

import itertools
import random

import experts
import pytest
import torch
import torch.nn.functional as F
from harness import Target
from products import generated, library_products, matrix
from torch.utils.checkpoint import checkpoint

from fusionbackend.executors.triton.products.grouped import OuterKernel
from fusionbackend.executors.triton.products.regions import ProductKernel

HALF = torch.bfloat16


def product(rows, matrices, ends):
    """In any dtype and with any strides."""
    return torch.ops.transformers.grouped_mm_fallback(rows, matrices, ends)


@pytest.mark.parametrize("seed", range(6))
def test_random_groups_layouts_and_epilogues(triton, always, seed):
    rng, most = random.Random(seed), 1500 if triton.device == "cuda" else 280
    sizes = [rng.choice([0, 1, rng.randint(2, most // 2), 128]) for _ in range(rng.randint(1, 4))]
    rows, terms = sum(sizes) + rng.randint(2, 9), rng.choice([64, rng.randint(2, most // 2)])
    columns, dtype, is_picked = rng.randint(2, most), rng.choice([torch.float16, HALF]), seed % 2

    def function(x, matrices, ends, places, bias):
        out = product(x[places] if is_picked else x, matrices, ends)
        return F.gelu(out.masked_fill(torch.arange(rows, device=x.device)[:, None] >= ends[-1], 0) + bias)

    matrices = triton.randn(len(sizes), terms, columns, dtype=dtype, grad=False) * terms**-0.5
    matrices = (matrices.mT.contiguous().mT if seed % 3 else matrices).requires_grad_()
    x, ends = (
        matrix(triton, rng, rows, terms, dtype),
        triton.tensor([*itertools.accumulate(sizes)], torch.int32),
    )
    places, bias = triton.randint(-rows, rows, rows), triton.randn(columns, dtype=dtype)
    triton.check_accuracy(function, x, matrices, ends, places, bias)
    assert library_products() == [0, 0]
    assert "gelu" in generated("grouped_matmul")[0][0]


@pytest.mark.parametrize("is_turned", [False, True])
def test_float32_experts_keep_their_accuracy_and_need_no_wait(triton, always, is_turned):
    def function(x, matrices, ends, places):
        return product(x[places], matrices.mT if is_turned else matrices, ends).sin()

    size = 1024 if triton.device == "cuda" else 40
    ends, places = triton.tensor([5, 5, 3 * size], torch.int32), triton.randint(0, size, 3 * size)
    matrices = (triton.randn(3, size, size, grad=False) * size**-0.5).requires_grad_()
    triton.check_accuracy(function, triton.randn(size, size), matrices, ends, places)
    assert library_products() == [0, 0]


def test_no_group_sees_the_rows_or_the_matrix_of_another(triton, always):
    rows, matrices = (
        triton.randn(9, 24, dtype=HALF, grad=False),
        triton.randn(3, 24, 16, dtype=HALF, grad=False),
    )
    rows[3:5], rows[8], matrices[1] = torch.inf, torch.nan, torch.nan
    operands = rows.requires_grad_(), matrices.requires_grad_(), triton.tensor([3, 5, 8], torch.int32)
    out = triton.compile(product)(*operands)
    to_rows, to_matrices = torch.autograd.grad(out, operands[:2], torch.ones_like(out))
    assert [x.isfinite().all().item() for x in (*out, *to_rows)] == (
        [True] * 3 + [False] * 2 + [True] * 4
    ) * 2
    assert [x.isfinite().all().item() for x in to_matrices] == [True, False, True]


def test_a_layer_with_changing_tokens_never_stores_their_copies(triton, always):
    compiled = triton.compile(experts.layer, dynamic=None)
    for tokens in (11, 19):
        operands = experts.operands(triton, tokens, HALF, biases=True)
        got, want = (f(*operands) for f in (compiled, experts.layer))
        leaves = [x for x in operands if x.requires_grad]
        got, want = ([y, *torch.autograd.grad(y.float().square().sum(), leaves)] for y in (got, want))
        assert all((a - b).float().norm() < 0.015 * b.float().norm() for a, b in zip(got, want))
    assert (38, 32) not in experts.saved_shapes(compiled, *operands)
    assert not any(library_products())


def test_float16_experts_in_a_checkpoint(triton, always):
    def function(*operands):
        return checkpoint(experts.layer, *operands, use_reentrant=False)

    triton.check_accuracy(function, *experts.operands(triton, 30, torch.float16))
    assert not any(library_products())


@pytest.mark.parametrize("ends", [[4, 2], [2, 7], [-1, 3]], ids=["falling", "too far", "negative"])
def test_ends_that_do_not_fit_are_an_error(always, interpreted, ends):
    with pytest.raises(Exception, match="index out of range"):
        interpreted.compile(product)(
            torch.ones(6, 8, dtype=HALF), torch.ones(2, 8, 8, dtype=HALF), torch.tensor(ends)
        )


def test_kernels_that_fail_hand_over_to_the_library(triton, always, monkeypatch):
    monkeypatch.setattr(ProductKernel, "generate", lambda *_: 1 / 0)
    monkeypatch.setattr(OuterKernel, "generate", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="triton failed on grouped"):
        triton.check_accuracy(experts.layer, *experts.operands(triton, 9, torch.float16), strict=False)


@pytest.mark.gpu
def test_a_layer_never_waits_for_the_host_and_cuda_graphs_replay_it(always):
    gpu = Target("cuda", "triton")
    compiled = gpu.compile(experts.layer, cudagraphs=True)
    for step in range(6):
        operands = experts.operands(gpu, 700, torch.float16, width=256, hidden=64)
        torch.cuda.set_sync_debug_mode("error" if step > 3 else "default")
        try:
            out = compiled(*operands)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.testing.assert_close(out, experts.layer(*operands), rtol=0.02, atol=0.05)
