"""Float8 tensors and `_scaled_mm` in the user's own code, such as torchao writes."""

import copy
from typing import NamedTuple

import pytest
import torch
from float8 import E4M3, E5M2, distances, products, results_of
from harness import needs
from torch import nn

import fusionbackend

DTYPES = pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=["e4m3", "e5m2"])


def assert_same(got, want):
    assert (got.dtype, got.stride()) == (want.dtype, want.stride())
    torch.testing.assert_close(got.float(), want.float(), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(*(x.float().nan_to_num(0).signbit() for x in (got, want)))


@DTYPES
def test_casts_round_and_overflow_as_in_eager(triton, dtype):
    def casts(x, narrow):
        top = torch.finfo(dtype).max
        return x.to(dtype), x.float().clamp(-top, top).to(dtype), narrow.bfloat16(), narrow.to(E5M2)

    # Every tie between two float8 numbers is a bfloat16 number.
    x = torch.arange(1 << 16, device=triton.device).to(torch.int16).view(torch.bfloat16)[::8].contiguous()
    narrow = torch.arange(256, device=triton.device).to(torch.uint8).view(dtype)
    edges = triton.tensor([463.99997, 464, 464.00003, 61439.996, 61440, -61440])
    for given in (x, edges):
        for got, want in zip(triton.compile(casts)(given, narrow), casts(given, narrow), strict=True):
            assert_same(got, want)


@DTYPES
def test_one_kernel_both_stores_and_reads_what_it_casts(triton, dtype):
    def uses(x):
        narrow = x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
        return narrow, narrow.float() * 2, narrow.T.contiguous()

    x = triton.randn(*((48, 48) if triton.device == "cpu" else (1024, 528)), grad=False)
    for got, want in zip(triton.compile(uses)(x), uses(x), strict=True):
        assert_same(got, want)


def test_float8_tensors_move_like_others(target):
    def moves(x, index):
        narrow = x.to(E4M3)
        filled = torch.full((2, 24), -1.5, dtype=E4M3, device=x.device)
        return narrow.T.contiguous(), torch.cat([narrow, filled]), narrow[index], narrow[1:, ::2].float() * 2

    given = target.randn(20, 24, grad=False), target.tensor([3, 0, 3])
    for got, want in zip(target.compile(moves)(*given), moves(*given), strict=True):
        assert_same(got, want)


def test_check_and_repros_take_float8_tensors(cpu, tmp_path):
    cpu.compile(lambda x: (x.float() * 2).to(E5M2), check=True, repro=tmp_path)(
        cpu.randn(4, grad=False).to(E4M3)
    )
    (part,) = fusionbackend.reports()[0].subgraphs
    assert [check.verdict for check in part.checks] == ["ok"]
    assert any("float8_e4m3fn, 'cpu', memory=0, mean=" in path.read_text() for path in tmp_path.iterdir())


@pytest.mark.parametrize("by_row", [False, True], ids=["tensor", "row"])
def test_scaled_mm(target, by_row):
    def product(a, b, a_scale, b_scale, bias):
        plain = torch._scaled_mm(a, b.T, a_scale, b_scale, out_dtype=torch.bfloat16)
        biased = torch._scaled_mm(
            a, b.T, a_scale, b_scale, bias, out_dtype=torch.bfloat16, use_fast_accum=True
        )
        return plain.T.contiguous(), biased

    # The first factor has gaps between its rows.
    a, b = target.randn(32, 64, grad=False).to(E4M3)[:, :48], target.randn(16, 48, grad=False).to(E4M3)
    scales = [
        target.randn(*shape, grad=False).abs() for shape in ([(32, 1), (1, 16)] if by_row else [(), ()])
    ]
    bias = target.randn(16, dtype=torch.bfloat16, grad=False)
    got = target.compile(product)(a, b, *scales, bias)
    exact = (a.double() * scales[0]) @ (b.double().T * scales[1])
    assert distances(got, [exact.T, exact + bias]).max() < 2**-8
    assert products() == [(2, 0)]


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda a, one: torch._scaled_mm(a, a.T, one, one), "gives it in float8"),
        (lambda a, one: a @ a, "needs matmul on a float8 tensor"),
    ],
)
def test_what_does_not_lower_says_why(cpu, function, why):
    with pytest.raises(Exception, match=why):
        cpu.compile(function)(cpu.randn(16, 16, grad=False).to(E4M3), cpu.tensor(1.0))


class Settings(NamedTuple):
    factor: float


@torch.compiler.allow_in_graph
def with_settings(x, settings):
    return x * settings.factor


def test_a_function_in_the_graph_gets_named_tuples_as_torchaos_do(cpu):
    cpu.check(lambda x: with_settings(x, Settings(3.0)), cpu.randn(4))


def scaled_by_hand(a, b, scale_a, scale_b, out_dtype, **_):
    return ((a.float() * scale_a) @ (b.float() * scale_b)).to(out_dtype)


@needs("torchao")
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_a_model_that_torchao_has_converted_compiles_whole_with_its_numerics(triton, recipe, monkeypatch):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    plain = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32, bias=False))
    plain.to(triton.device, torch.bfloat16)
    model = convert_to_float8_training(
        copy.deepcopy(plain), config=Float8LinearConfig.from_recipe_name(recipe)
    )
    x = triton.randn(2, 16, 32, dtype=torch.bfloat16)
    got = results_of(triton.compile(model), [x, *model.parameters()], x)
    if triton.device == "cpu" and recipe == "rowwise":  # There eager takes no scales for rows.
        monkeypatch.setattr(torch, "_scaled_mm", scaled_by_hand)
    want = results_of(model, [x, *model.parameters()], x)
    assert distances(got, want).max() < 2**-8
    assert distances(got, results_of(plain, [x, *plain.parameters()], x)).max() > 0.03
    assert products() == [(2, 0), (4, 0)] and len(fusionbackend.reports()[0].subgraphs) == 1
