"""Matmuls of a few rows, as in decoding."""

import pytest
import torch
import torch.nn.functional as F
from products import generated, library_products, regions

from fusionbackend.executors.triton.products.vectors import VectorKernel

HALF = torch.bfloat16


def norm(x, scale):
    return scale * (x.float() * x.float().pow(2).mean(-1, keepdim=True).add(1e-6).rsqrt()).to(x.dtype)


def block(x, residual, scale, gate, up, down, bias):
    x = x + residual
    hidden = norm(x, scale)
    return x + F.linear(F.silu(F.linear(hidden, gate)) * F.linear(hidden, up), down, bias)


def operands_of(target, rows, dtype, grad=False):
    shapes = [(rows, 1, 72), (rows, 1, 72), (72,), (43, 72), (43, 72), (72, 43), (72,)]
    return [(target.randn(*shape, dtype=dtype, grad=False) / 3).requires_grad_(grad) for shape in shapes]


@pytest.fixture(autouse=True)
def unmerged(monkeypatch):
    """Real weights are too large to be joined."""
    monkeypatch.setattr("fusionbackend.lowering.transforms.siblings._MATMUL_BYTES", 0)


@pytest.mark.parametrize(("rows", "dtype"), [(1, HALF), (3, torch.float16), (2, torch.float32)])
def test_a_gated_block_with_its_norm_and_residual_is_two_kernels(triton, always, rows, dtype):
    triton.check_accuracy(block, *operands_of(triton, rows, dtype), check=rows == 1)
    assert [x.name[:6] for x in regions()[0]] == ["matvec"] * 2


def test_forward_stores_what_backward_needs(triton, always):
    triton.check_accuracy(block, *operands_of(triton, 2, HALF, grad=True))
    assert library_products()[0] == 0


@pytest.mark.parametrize("rows", [5, 16])
def test_more_rows_use_tensor_cores(triton, always, rows):
    triton.check_accuracy(block, *operands_of(triton, rows, HALF))
    assert generated() == [["matmul_mul_silu", "matmul_add"]]


@pytest.mark.parametrize(("lengths", "kernels"), [((24, 8, 8), 1), ((24, 10, 10), 2)])
def test_weights_share_a_kernel_if_their_lengths_divide(triton, always, lengths, kernels):
    def function(x, scale, q, k, v):
        hidden = F.layer_norm(x, (40,), scale)
        return F.linear(hidden, q).softmax(-1), F.linear(hidden, k), F.linear(hidden, v).flip(-1)

    weights = (triton.randn(length, 40, dtype=HALF, grad=False) for length in lengths)
    triton.check_accuracy(
        function, *(triton.randn(*s, dtype=HALF, grad=False) for s in ((2, 40), (40,))), *weights
    )
    assert sum(x.count for x in regions()[0] if x.name.startswith("matvec")) == kernels


@pytest.mark.parametrize(("rows", "grad"), [(5, False), (16, True)])
def test_weights_that_share_more_rows_share_a_launch(triton, always, rows, grad):
    def function(x, q, k, v, bias):
        return F.linear(x, q, bias), F.linear(x, k).softmax(-1), F.linear(x, v)

    shapes = (rows, 1, 40), (32, 40), (10, 40), (21, 40), (32,)
    triton.check_accuracy(function, *(triton.randn(*shape, dtype=HALF, grad=grad) for shape in shapes))
    assert generated()[0] == ["matmul_siblings"] and library_products()[0] == 0


def written_in_place(x, w, v):
    return F.linear(x.mul_(2), w) + 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, v: (z := F.linear(x, w)) + z.flip(1),
        lambda x, w, v: (z := F.linear(x, w)) * z[:1],
        lambda x, w, v: (h := x.softmax(1)) + F.linear(h, w),
        lambda x, w, v: F.linear(x.softmax(0), w),
        lambda x, w, v: F.linear(x.T.contiguous().exp().view(2, 24), w),
        lambda x, w, v: (z := F.linear(x, w)) + F.linear(x, v * z.sum()),
        lambda x, w, v: torch.addmm(F.linear(x, w), x, v.T),
        lambda x, w, v: F.linear(x, w) * (x @ v).cumsum(1),
        written_in_place,
    ],
    ids=[
        *("other columns", "other rows", "the input again", "a sum over rows", "another order"),
        *("a weight from a result", "added to a sibling", "a later operand", "a write"),
    ],
)
def test_what_a_program_does_not_have_at_hand_is_read_from_memory(triton, always, function):
    triton.check(function, *(triton.randn(*shape, grad=False) for shape in ((2, 24), (24, 24), (24, 24))))
    assert generated("matvec")[0]


def test_a_kernel_that_fails_hands_over_to_the_library(triton, always, monkeypatch):
    monkeypatch.setattr(VectorKernel, "generate", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="triton failed on matvec"):
        triton.check_accuracy(block, *operands_of(triton, 1, HALF), strict=False)
