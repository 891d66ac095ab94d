"""Generated matmuls, with the elementwise work on their results as an epilogue."""

import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from harness import Target
from ir_programs import build, half
from products import generated, matrix
from torch.utils.checkpoint import checkpoint

import fusionbackend
from fusionbackend.executors import TorchExecutor, compile_pass
from fusionbackend.executors.planning.writer import FunctionWriter
from fusionbackend.executors.triton.executor import TritonExecutor, _Card
from fusionbackend.executors.triton.products import choice
from fusionbackend.executors.triton.products.regions import ProductKernel
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.transforms import siblings

HALF = torch.bfloat16
GPU = Target("cuda", "cudnn,triton")
# Each takes the product, a matrix of its shape, a row and a column.
STEPS = [
    lambda z, like, row, column: z + row,
    lambda z, like, row, column: z * column,
    lambda z, like, row, column: z - like,
    lambda z, like, row, column: F.silu(like) * z,
    lambda z, like, row, column: F.gelu(z),
    lambda z, like, row, column: z.relu().square(),
    lambda z, like, row, column: z.float().tanh().to(z.dtype) + z,
    lambda z, like, row, column: torch.where(like > 0, z, row),
    lambda z, like, row, column: z + like.flip(1),
    lambda z, like, row, column: z.tril(3),
]


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_layouts_and_epilogues(triton, always, monkeypatch, seed):
    if seed % 3 == 2:
        monkeypatch.setattr(choice, "tile_time", lambda body: (bool(body.later), -body.tile.at_once))
    rng, most = random.Random(seed), 1500 if triton.device == "cuda" else 300
    rows, depth, columns = rng.randint(2, most), rng.randint(2, most // 2), rng.randint(2, most)
    dtype, steps = rng.choice([torch.float16, HALF]), rng.sample(STEPS, rng.randint(1, 3))
    has_addend, keeps_product = rng.random() < 0.3, rng.random() < 0.3

    def function(a, b, like, row, column):
        product = z = torch.addmm(row, a, b) if has_addend else a @ b
        for step in steps:
            z = step(z, like, row, column)
        return (z, product) if keeps_product else z

    a, b = matrix(triton, rng, rows, depth, dtype), matrix(triton, rng, depth, columns, dtype, depth**-0.5)
    others = (triton.randn(*shape, dtype=dtype) for shape in ((rows, columns), (columns,), (rows, 1)))
    triton.check_accuracy(function, a, b, *others)
    assert len(generated()[0]) == 1


def gated(x, gate, up, down):
    return x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def weights_of(target, width=72, hidden=264):
    shapes = [(hidden, width), (hidden, width), (width, hidden)]
    return [torch.nn.Parameter(target.randn(*shape, dtype=HALF, grad=False) / 8) for shape in shapes]


def test_a_gated_block_with_changing_rows(triton, always, monkeypatch):
    monkeypatch.setattr(siblings, "_MATMUL_BYTES", 0)
    compiled, weights = triton.compile(gated, dynamic=None), weights_of(triton)
    for length in (30, 70, 3):
        triton.check_accuracy(gated, triton.randn(2, length, 72, dtype=HALF), *weights, compiled=compiled)
    assert generated() == [["matmul_mul_silu", "matmul_add"], ["matmul_mul_silu", "matmul_linear"]] * 2


def test_a_checkpoint_under_autocast_repeats_its_dropout(triton, always):
    def block(x, w):
        return F.dropout(F.gelu(F.linear(x, w)), 0.25)

    def function(x, w):
        with torch.autocast(triton.device, HALF):
            return checkpoint(block, x, w, use_reentrant=False)

    x, w = triton.randn(140, 64), triton.randn(136, 64)
    out = triton.compile(function)(x, w)
    with torch.autocast(triton.device, HALF):
        whole = F.gelu(F.linear(x, w))
    want = whole * ((out != 0) | (whole == 0)) / 0.75
    torch.testing.assert_close(out, want, rtol=0.02, atol=0.02)
    got, expected = (torch.autograd.grad(y.square().sum(), (x, w)) for y in (out, want))
    assert all((a - b).norm() < 0.01 * b.norm() for a, b in zip(got, expected))
    assert all(generated())


def test_operands_that_turn_out_not_to_be_aligned(triton, always):
    function = lambda a, b: (a @ b).relu()  # noqa: E731
    compiled, flat = triton.compile(function), triton.randn(140 * 72 + 1, dtype=HALF, grad=False)
    for start in (0, 1):
        a = flat[start : start + 140 * 72].view(140, 72)
        triton.check_accuracy(function, a, triton.randn(72, 40, dtype=HALF, grad=False), compiled=compiled)
    assert generated() == [["matmul_relu"]]


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (z := a @ b) + z.flip(1),
        lambda a, b: (z := a @ b) * z[:1],
        lambda a, b: (a @ b).softmax(1),
        lambda a, b: (a[:, 1:] @ b[1:]).relu(),
        lambda a, b: (a.float() @ b.float()).relu(),
        lambda a, b: (z := a @ b) + z @ b,
    ],
    ids=["other columns", "other rows", "a reduction", "not aligned", "float32", "read in between"],
)
def test_what_a_tile_cannot_do_alone_stays_with_the_library(triton, always, function):
    triton.check_accuracy(function, *(triton.randn(72, 72, dtype=HALF, grad=False) for _ in "ab"))
    (forward,) = fusionbackend.reports()[0].subgraphs[0].passes
    assert ("torch", "matmul") in [(x.executor, x.name) for x in forward.regions]


@pytest.mark.parametrize(
    ("epilogue", "sizes", "is_chosen"),
    [
        (lambda z, x: P.maximum(z, 0) * x, (16384, 768, 3072), True),
        (lambda z, x: P.sin(z) * x, (16384, 768, 3072), False),
        (lambda z, x: z + P.flip(x, dims=(1,)), (16384, 768, 3072), False),
        (lambda z, x: z + x, (4352, 4096, 1024), False),
        (lambda z, x: z + x, (16384, 16, 3072), False),
    ],
    ids=["light", "heavy", "not vectorised", "an idle last round", "short sums"],
)
def test_the_cost_model_takes_light_epilogues_that_fill_the_card(
    triton, monkeypatch, epilogue, sizes, is_chosen
):
    monkeypatch.setattr(TritonExecutor, "_card", lambda *_: _Card())
    monkeypatch.setattr(TritonExecutor, "compile", lambda *_: {})
    monkeypatch.setattr(FunctionWriter, "write", lambda *_: None)
    (rows, depth, columns), device = sizes, torch.empty(0, device=triton.device).device
    shapes = [(rows, depth), (depth, columns), (rows, columns)]
    program = build(lambda a, b, x: epilogue(P.matmul(a, b), x), *(half(*x, device=device) for x in shapes))
    executors = [TritonExecutor(None), TorchExecutor(None)]
    compiled = compile_pass("trial", program, [(width, 1) for _, width in shapes], executors, pytest.fail)
    assert [isinstance(x, ProductKernel) for x in compiled.regions] == (
        [True] if is_chosen else [False, False]
    )


def test_a_card_uses_only_what_has_been_measured_on_it(monkeypatch):
    def forms_on(major, minor):
        card = SimpleNamespace(
            major=major, minor=minor, multi_processor_count=9, shared_memory_per_block_optin=9
        )
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
        return TritonExecutor(None)._card(torch.device("cuda", 0)).forms

    assert choice.Form.DENSE in forms_on(9, 0)
    assert not forms_on(8, 9)


def test_a_form_that_is_not_measured_keeps_the_library(triton, always, monkeypatch):
    monkeypatch.setattr(TritonExecutor, "_card", lambda *_: _Card(forms=~choice.Form.DENSE))
    triton.check_accuracy(gated, triton.randn(40, 72, dtype=HALF), *weights_of(triton))
    assert not any(generated())


def test_a_kernel_that_fails_hands_over_to_the_library(triton, always, monkeypatch):
    monkeypatch.setattr(ProductKernel, "generate", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="triton failed on matmul_"):
        triton.check_accuracy(gated, triton.randn(40, 72, dtype=HALF), *weights_of(triton), strict=False)


def test_check_agrees_with_each_kernel(triton, always):
    triton.check_accuracy(gated, triton.randn(40, 72, dtype=HALF), *weights_of(triton), check=True)
    assert all(generated())


@pytest.mark.gpu
def test_cuda_graphs_replay_it(always):
    compiled, weights = GPU.compile(gated, cudagraphs=True), weights_of(GPU, 256, 1024)
    for _ in range(6):
        x = GPU.randn(700, 256, dtype=HALF)
        got, want = (
            [y := f(x, *weights), *torch.autograd.grad(y.sum(), (x, *weights))] for f in (compiled, gated)
        )
        assert all((a - b).float().norm() < 0.01 * b.float().norm() for a, b in zip(got, want))
    assert all(generated())
    assert all(each.graph_replays for each in fusionbackend.reports()[0].subgraphs[0].passes)


@pytest.mark.gpu
def test_a_result_beyond_32_bit_indices(monkeypatch):
    monkeypatch.setattr(choice, "is_faster", lambda *_: True)
    a, b = GPU.randn(66000, 64, dtype=HALF, grad=False), GPU.randn(64, 32776, dtype=HALF, grad=False)
    out = GPU.compile(lambda a, b: (a @ b).relu())(a, b)
    assert out.numel() > 2**31
    for rows in (slice(200), slice(65400, None)):
        torch.testing.assert_close(out[rows], (a[rows] @ b).relu())
    assert any(generated()) == (torch.cuda.get_device_capability() == (9, 0))
