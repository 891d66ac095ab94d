"""Complex tensors compile as pairs of reals where rotary embeddings need them, and otherwise fall back."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from harness import assert_as_accurate, only_graph
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fusionbackend
from fusionbackend import Reason

as_complex, as_real = torch.view_as_complex, torch.view_as_real


def write_after_conjugating(x, z, i):
    x = x * 1
    conjugate = as_complex(x).conj()
    x.add_(1)
    return as_real(conjugate * z)


# Functions of x (4, 3, 2), z (4, 3), which is complex, and i (2,).
FUNCTIONS = {
    "products": lambda x, z, i: (as_real(as_complex(x) * z), as_real(z * x[..., 0]), as_real(2 * z.mul(1j))),
    "sums": lambda x, z, i: (as_real(z + as_complex(x)), as_real(x[0, :, 0] - z), as_real(-z + 1)),
    "conjugates": lambda x, z, i: (
        as_real(z.conj()[1:] * z[:1]),
        z.conj().real * 2,
        as_real(z.conj_physical()),
    ),
    "a write under a conjugate": write_after_conjugating,
    "polar": lambda x, z, i: (
        as_real(torch.polar(torch.ones_like(x), x)),
        as_real(torch.polar(x[..., 0], x[0, :, 1])),
        as_real(torch.polar(x.relu(), x)),
    ),
    "parts": lambda x, z, i: (z.real * z.imag, torch.imag(torch.complex(x[..., 1], z.real)) * 2),
    "indexing": lambda x, z, i: [
        as_real(y * 2) for y in (z[1], z[..., 1:], z[i], z[None, :, i], z[i, ..., None])
    ],
    "views": lambda x, z, i: [
        as_real(y * 2)
        for y in (
            z.view(1, -1, 2),
            z.transpose(-1, 0).reshape(z.shape),
            z.unsqueeze(-1).expand(-1, -1, 2).permute(-1, 0, 1),
            z[:1].squeeze(0).repeat(2, 1).flatten(),
            torch.narrow(z, -1, 1, 2).contiguous(),
        )
    ],
    "layouts": lambda x, z, i: (
        as_real(z.transpose(0, 1) * 2).flatten(1),
        as_real(as_complex(x.transpose(0, 1)) * 2),
    ),
    "moves": lambda x, z, i: (as_real(z.to(x.device) * 2), as_real(z.to(torch.complex128) * x[..., 0])),
    "views of inputs": lambda x, z, i: (as_real(z[1:]), as_real(as_complex(x)[0])),
}
# Something in each has no form for pairs.
FALLBACKS = {
    "magnitude": lambda x, z, i: (as_complex(x) * z).abs(),
    "write": lambda x, z, i: as_real((z * 2).mul_(z)),
    "dtype view": lambda x, z, i: (z * 2).view(torch.float32),
    "copied conjugate": lambda x, z, i: as_real(z.conj().clone()),
    "negative view": lambda x, z, i: z.conj().imag * 2,
    "scaled sum": lambda x, z, i: as_real(torch.add(z, z, alpha=2)),
    "cast": lambda x, z, i: as_real(x.to(torch.complex64)),
    "strides": lambda x, z, i: as_real(z.as_strided((2, 2), z.stride()) * 2),
}


def operands(target, rows=4):
    return (
        target.randn(rows, 3, 2),
        as_complex(target.randn(rows, 3, 2, grad=False)).clone().requires_grad_(),
        target.tensor([2, 0]),
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(target, name):
    target.check(FUNCTIONS[name], *operands(target))


@pytest.mark.long
@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_with_changing_sizes(cpu, name):
    compiled = cpu.compile(FUNCTIONS[name], dynamic=True)
    for rows in (4, 6):
        cpu.check(FUNCTIONS[name], *operands(cpu, rows), compiled=compiled)
    assert len(fusionbackend.reports()) == 1


@pytest.mark.parametrize("name", FALLBACKS)
def test_other_complex_ops_fall_back(cpu, name):
    cpu.check(FALLBACKS[name], *operands(cpu), strict=False)
    assert Reason.UNSUPPORTED_TENSOR in {fallback.reason for fallback in only_graph().fallbacks}


def test_every_complex_fallback_names_the_op_that_caused_it(cpu):
    def function(x, z, i):
        turned = as_real(z * z)
        return turned, torch.fft.rfft(x).real

    cpu.check(function, *operands(cpu), strict=False)
    culprit = f"fft_rfft test_complex_pairs.py:{function.__code__.co_firstlineno + 2} has no rule"
    details = {fallback.op: fallback.detail for fallback in only_graph().fallbacks}
    assert "mul" in details and all(culprit in detail for detail in details.values())


def test_complex_results_and_conjugate_inputs(native):
    def function(x, z):
        product = as_complex(x) * z
        return product, product.conj()[1:], z[0]

    x, z, _ = operands(native)
    got, want = native.compile(function)(x, z.conj()), function(x, z.conj())
    assert [(y.stride(), y.is_conj()) for y in got] == [(y.stride(), y.is_conj()) for y in want]
    assert got[1].data_ptr() == got[0][1:].data_ptr() and got[2].data_ptr() == z.data_ptr()
    gradients = (torch.autograd.grad(sum((y + 1j).abs().sum() for y in ys), (x, z)) for ys in (got, want))
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*gradients)


def test_a_buffer_that_is_stored_again_stays_the_same_tensor(native):
    x, z, _ = operands(native)
    state = {"turns": z}

    def function(x):
        state["turns"] = state["turns"].to(x.device)
        return as_real(as_complex(x) * state["turns"])

    torch.testing.assert_close(native.compile(function)(x), function(x))
    assert state["turns"] is z


def test_a_write_reaches_a_complex_input(native):
    def function(z):
        as_real(z)[..., 1].mul_(2)
        return as_real(z * z)

    native.check(function, operands(native)[1].detach())


KEEPING_MATMULS = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])


class Block(nn.Module):
    """Attention with rotary positions, as Llama's reference code has it."""

    def __init__(self, checkpoints):
        super().__init__()
        self.checkpoints = checkpoints
        self.norm, self.qkv, self.out = nn.RMSNorm(32), nn.Linear(32, 96, bias=False), nn.Linear(32, 32)
        angles = torch.outer(torch.arange(24.0), 100 ** -torch.linspace(0, 1, 4))
        self.freqs_cis = torch.polar(torch.ones_like(angles), angles)

    def attend(self, x, freqs_cis):
        def rotated(y):
            pairs = as_complex(y.to(freqs_cis.real.dtype).reshape(*y.shape[:-1], -1, 2))
            turns = freqs_cis.view(1, pairs.shape[1], 1, pairs.shape[-1])
            return as_real(pairs * turns).flatten(3).type_as(y)

        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 4, 8)).unbind(2)
        heads = (y.transpose(1, 2) for y in (rotated(q), rotated(k), v))
        return self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))

    def forward(self, x, start):
        freqs_cis = self.freqs_cis.to(x.device)[start : start + x.shape[1]]
        if self.checkpoints == "selective":
            return x + checkpoint(self.attend, x, freqs_cis, use_reentrant=False, context_fn=KEEPING_MATMULS)
        if self.checkpoints:
            return x + checkpoint(self.attend, x, freqs_cis, use_reentrant=False)
        return x + self.attend(x, freqs_cis)


def results(call, block, x, start):
    y = call(x, start)
    return dict(enumerate((y, *torch.autograd.grad(y.square().sum(), (x, *block.parameters())))))


@pytest.mark.parametrize("checkpoints", [False, True, "selective"])
def test_a_llama_block_with_changing_lengths(native, checkpoints):
    block = Block(checkpoints).to(native.device)
    compiled = native.compile(block, dynamic=None)
    for length, start in ((5, 0), (7, 2), (9, 4)):
        x = native.randn(2, length, 32)
        got, want = results(compiled, block, x, start), results(block, block, x, start)
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
    assert len(fusionbackend.reports()) == 2


def test_a_llama_block_under_autocast(native):
    block, x = Block(checkpoints=False).to(native.device), native.randn(2, 9, 32)
    block.freqs_cis = block.freqs_cis.to(native.device)
    with torch.autocast(native.device, torch.bfloat16):
        got, want = results(native.compile(block), block, x, 0), results(block, block, x, 0)
    wide = copy.deepcopy(block).double()
    assert_as_accurate(got, want, results(wide, wide, x.double(), 0))
