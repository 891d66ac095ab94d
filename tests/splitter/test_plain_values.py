"""Python values and nested regions in a graph cost no fallback, and splitting takes linear work."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from harness import only_graph
from torch.utils.checkpoint import checkpoint

import fusionbackend
from fusionbackend import Reason
from fusionbackend.lowering.ir import Builder
from fusionbackend.lowering.symbolic import sizes


def kinds():
    return [subgraph.kind for subgraph in only_graph().subgraphs]


def test_sizes_may_be_read_inside_a_checkpoint(target):
    def block(x):
        rows, length, width = x.shape
        heads = x.view(*x.shape[:-1], 2, width // 2).transpose(1, 2)
        return heads.reshape(rows, -1).sin() * (length if heads.stride(-1) == 1 else x.dim())

    def function(x):
        return checkpoint(block, x, use_reentrant=False)

    compiled = target.compile(function, dynamic=None)
    for length in (3, 5, 7):
        target.check(function, target.randn(2, length, 6), compiled=compiled)
    assert len(fusionbackend.reports()) == 2


def test_a_question_about_the_card_splits_nothing(cpu, monkeypatch):
    card = type("Card", (), {"major": 9, "minor": 0})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device=None: card)

    def function(x):
        y = x.sin()
        return y * (2 if torch.cuda.get_device_capability() >= (8, 0) else 3)

    cpu.check(function, cpu.randn(3))
    assert kinds() == ["supported"]


class Recipe(NamedTuple):
    scale: object
    inner: object = None


@torch.compiler.allow_in_graph
def apply_recipe(x, recipe):
    return torch.special.bessel_j0(x) * recipe.inner.scale


@pytest.mark.parametrize("holds_a_tensor", [False, True])
def test_a_record_of_settings_leaves_later_ops_compiled(cpu, holds_a_tensor):
    def function(x):
        recipe = Recipe(True, Recipe(x.cos() if holds_a_tensor else 2.0))
        return apply_recipe(x.sin(), recipe).exp()

    cpu.check(function, cpu.randn(3, grad=False), strict=False)
    assert kinds() == ["supported", "fallback", "supported"]
    assert Reason.GLOBAL_STATE not in [each.reason for each in only_graph().fallbacks]


@pytest.mark.parametrize(
    ("nesting", "dynamic"),
    [("plain", False), ("plain", True), ("checkpoint inside", True), ("checkpoint around", False)],
)
def test_a_nested_compile_region_is_compiled_and_trains(native, nesting, dynamic):
    def layer(x, w):
        return x + F.gelu(F.layer_norm(x, (6,), eps=1e-5) @ w)

    @torch.compiler.nested_compile_region
    def region(x, w):
        return checkpoint(layer, x, w, use_reentrant=False) if nesting == "checkpoint inside" else layer(x, w)

    def function(x, first, second):
        for w in (first, second, first):
            x = (
                checkpoint(region, x, w, use_reentrant=False)
                if nesting == "checkpoint around"
                else region(x, w)
            )
        return x

    native.check(function, native.randn(4, 6), native.randn(6, 6), native.randn(6, 6), dynamic=dynamic)


def write_rows(x):
    y = x * 2
    for row in y.unbind(0):
        row.add_(1)
    return y


def write_through_windows(x):
    for _ in range(len(x)):
        x = x * 2
        x.unfold(1, 2, 2).add_(1)
    return x


def growth(monkeypatch, owner, name, weigh, work):
    """By what factor the calls of a function grow when the problem grows fourfold."""
    counts, original = [], getattr(owner, name)

    def counting(*args):
        result = original(*args)
        counts[-1] += weigh(result)
        return result

    monkeypatch.setattr(owner, name, counting)
    for size in (16, 64):
        counts.append(0)
        work(size)
    return counts[1] / counts[0]


@pytest.mark.parametrize("function", [write_rows, write_through_windows])
def test_writes_are_lowered_with_linear_work(cpu, monkeypatch, function):
    def work(rows):
        cpu.check(function, cpu.randn(rows, 4, grad=False), strict=False, fallback="eager")

    assert growth(monkeypatch, Builder, "apply", lambda _: 1, work) < 4.5


def test_the_backward_of_a_cat_of_symbolic_lengths_has_small_expressions(cpu, monkeypatch):
    pieces = [cpu.randn(2 + length) for length in range(64)]
    outputs = {
        count: cpu.compile(lambda xs: torch.cat(xs).sin(), dynamic=True)(pieces[:count]) for count in (16, 64)
    }

    def work(count):
        gradients = torch.autograd.grad(outputs[count].sum(), pieces[:count])
        torch.testing.assert_close(gradients, tuple(piece.cos() for piece in pieces[:count]))

    assert growth(monkeypatch, sizes, "from_terms", lambda size: len(sizes.terms_of(size)), work) < 6
