"""Layers that are compiled alone share the summary of a mask that they get as a tensor."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fusionbackend.executors.triton.launch import launcher


class Layer(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.weight, self.factor = nn.Parameter(torch.rand(16) + 0.5), factor

    def forward(self, x, mask):
        x = x * self.weight * self.factor
        return F.scaled_dot_product_attention(x, x, x, mask)


@pytest.fixture
def summaries(monkeypatch):
    """The counts of each summary that is made, by weak reference."""
    made = []
    for kind in (launcher.Launcher, launcher.GpuLauncher):

        def launch(self, stream, programs, tensors, *rest, call=kind.__call__, **named):
            call(self, stream, programs, tensors, *rest, **named)
            if self._name == "tile_counts":
                made.append(weakref.ref(tensors[-1].untyped_storage()))

        monkeypatch.setattr(kind, "__call__", launch)
    return made


@pytest.fixture
def stack(triton):
    """Two layers that share a graph, and one with a graph of its own."""
    layers = [Layer(factor).to(triton.device, torch.bfloat16) for factor in (1, 1, None)]
    layers[2].factor = torch.ones((), dtype=torch.bfloat16, device=triton.device)
    x = triton.randn(1, 1, 130, 16, dtype=torch.bfloat16)
    mask = torch.ones(1, 1, 130, 130, dtype=torch.bool, device=triton.device).tril()
    return layers, [triton.compile(layer) for layer in layers], x, mask


def through(layers, x, mask, between=lambda: None):
    out = x
    for layer in layers:
        out = layer(out, mask)
        between()
    return out, *torch.autograd.grad(out.float().square().sum(), x)


def assert_alike(got, want):
    for ours, eagers in zip(got, want):
        assert (ours - eagers).float().norm() < 0.03 * eagers.float().norm()


def test_a_step_makes_one_summary_and_the_next_step_another(stack, summaries):
    layers, compiled, x, mask = stack
    for step in (1, 2):
        assert_alike(through(compiled, x, mask), through(layers, x, mask))
        assert len(summaries) == step
        mask.data.copy_(mask.mT.clone())  # No version counter sees this.


def test_a_write_between_layers_is_seen_in_both_passes(stack, summaries):
    layers, compiled, x, mask = stack

    def run(layers):
        own = mask.clone()
        return through(layers, x, own, lambda: own.copy_(own.mT.clone()))

    assert_alike(run(compiled), run(layers))
    assert len(summaries) == 3


def test_checkpoints_around_the_layers_share_a_second_summary(stack, summaries):
    layers, compiled, x, mask = stack
    wrapped = [lambda *given, f=f: checkpoint(f, *given, use_reentrant=False) for f in compiled]
    assert_alike(through(wrapped, x, mask), through(layers, x, mask))
    assert len(summaries) == 2


def test_a_mask_without_a_version_counter_is_summarised_for_each_layer(stack, summaries):
    layers, compiled, x, mask = stack
    with torch.inference_mode():
        mask = mask.clone()
        for ours, eagers in zip(compiled[:2], layers):
            assert_alike([ours(x, mask)], [eagers(x, mask)])
            mask.copy_(mask.mT.clone())
    assert len(summaries) == 2


def test_a_summary_goes_with_its_mask(stack, summaries):
    _, compiled, x, mask = stack
    through(compiled, x, mask.clone())
    gc.collect()
    assert [summary() for summary in summaries] == [None]


def test_a_compiled_write_through_data_between_layers_is_seen(triton, stack):
    layers, compiled, x, mask = stack
    turn = lambda own: own.data.copy_(own.mT.clone()).any()  # noqa: E731

    def run(layers, turn):
        own = mask.clone()
        return through(layers, x, own, lambda: turn(own))

    assert_alike(run(compiled, triton.compile(turn, fullgraph=False, strict=False)), run(layers, turn))
