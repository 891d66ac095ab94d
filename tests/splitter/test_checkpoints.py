"""Checkpoints that hold a fallback, selective ones, and the memory budget."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from harness import only_graph, peak_bytes
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fusionbackend
from fusionbackend.errors import OptionError

aten = torch.ops.aten
ROWS, WIDTH = 64, 16
ACTIVATION = ROWS * WIDTH * 4


def block(x, w, middle=torch.tanh):
    return x + F.gelu(middle(F.silu(x @ w) @ w)) @ w


def spectrum(x):
    return torch.fft.irfft(torch.fft.rfft(x) * 0.5)


def model_of(layer, layers=4, **settings):
    def model(x, w):
        for _ in range(layers):
            x = checkpoint(layer, x, w / 4, use_reentrant=False, **settings)
        return x

    return model


def selective(policy):
    return {"context_fn": functools.partial(create_selective_checkpoint_contexts, policy)}


def matmuls():
    passes = only_graph().subgraphs[0].passes
    return [sum(region.count for region in each.regions if "matmul" in region.primitives) for each in passes]


def test_a_fallback_costs_one_op_and_the_checkpoint_still_saves_memory(native):
    model = model_of(functools.partial(block, middle=spectrum), layers=8)
    compiled = native.compile(model, strict=False, fallback="eager", dynamic=None, cudagraphs="off")
    for rows in (8, 12, 1024):
        x, w = native.randn(rows, WIDTH), native.randn(WIDTH, WIDTH)
        native.check(model, x, w, compiled=compiled, tolerance={"rtol": 1e-3, "atol": 1e-2})
    subgraphs = fusionbackend.reports()[-1].subgraphs
    assert {each.ops for each in subgraphs if each.kind == "fallback"} == {3}
    ours, eager = (peak_bytes(lambda f=f: f(x, w).sum().backward(), native.device) for f in (compiled, model))
    assert ours <= 1.1 * eager


def test_dropout_is_repeated_around_a_fallback(native):
    def layer(x):
        return F.dropout(spectrum(F.dropout(x)))

    x = native.randn(4, 16)
    y = native.compile(lambda x: checkpoint(layer, x, use_reentrant=False), strict=False, fallback="eager")(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad * x, y)


def test_a_checkpoint_inside_another_compiles(native):
    native.check(model_of(model_of(block, 2), 2), native.randn(ROWS, WIDTH), native.randn(WIDTH, WIDTH))
    assert only_graph().subgraphs[0].saved_bytes <= 2 * ACTIVATION


@pytest.mark.parametrize(
    ("kept", "saved", "repeated"), [([], 0, 2), ([aten.mm.default], 2, 0), ([aten.tanh.default], 1, 1)]
)
def test_a_selective_checkpoint_keeps_what_its_policy_says(native, kept, saved, repeated):
    model = model_of(block, 1, **selective(kept))
    native.check(model, native.randn(ROWS, WIDTH), native.randn(WIDTH, WIDTH))
    assert only_graph().subgraphs[0].saved_bytes // ACTIVATION == saved
    assert matmuls() == [3, 6 + repeated]


def every_other_matmul():
    """The policy counts, as torchtitan's does."""
    counts = {False: 0, True: 0}

    def policy(context, op, *args, **kwargs):
        counts[context.is_recompute] += op is aten.mm.default and args[1].shape == (WIDTH, WIDTH)
        is_kept = op is aten.mm.default and counts[context.is_recompute] % 2
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def test_a_wrapped_module_with_a_policy_that_counts(native):
    class Block(torch.nn.Module):
        def forward(self, x, w):
            return block(x, w)

    layers = [
        checkpoint_wrapper(Block(), context_fn=every_other_matmul, preserve_rng_state=False) for _ in range(2)
    ]

    def model(x, w):
        return layers[1](layers[0](x, w / 4), w / 4)

    compiled = native.compile(model, dynamic=None)
    native.check(model, native.randn(ROWS, WIDTH), native.randn(WIDTH, WIDTH), compiled=compiled)
    assert only_graph().subgraphs[0].saved_bytes // ACTIVATION == 3 and matmuls() == [6, 14]
    native.check(model, native.randn(9, WIDTH), native.randn(WIDTH, WIDTH), compiled=compiled)


def test_a_selective_checkpoint_with_a_fallback_compiles_the_rest(cpu):
    model = model_of(functools.partial(block, middle=spectrum), 2, **selective([aten.mm.default]))
    cpu.check(model, cpu.randn(8, WIDTH), cpu.randn(WIDTH, WIDTH), strict=False, fallback="eager")
    assert {each.ops for each in only_graph().subgraphs if each.kind == "fallback"} == {3}


def test_any_other_context_runs_in_eager(cpu):
    entered = []

    @contextlib.contextmanager
    def noting(name):
        entered.append(name)
        yield

    def contexts():
        return noting("forward"), noting("again")

    compiled = cpu.compile(model_of(block, 1, context_fn=contexts), strict=False, fallback="eager")
    compiled(cpu.randn(8, WIDTH), cpu.randn(WIDTH, WIDTH)).sum().backward()
    assert entered[-2:] == ["forward", "again"]


def deep(x, w):
    for _ in range(6):
        x = block(F.dropout(x, 0.0), w / 4)
    return x


def test_a_smaller_budget_saves_less_and_computes_more(native):
    x, w, saved, work = native.randn(ROWS, WIDTH), native.randn(WIDTH, WIDTH), [], []
    for budget in (1, 0.7, 0.4, 0):
        torch._dynamo.reset()
        fusionbackend.clear_reports()
        native.check(deep, x, w, memory_budget=budget, tolerance={"rtol": 1e-3, "atol": 1e-3})
        saved.append(only_graph().subgraphs[0].saved_bytes)
        work.append(matmuls()[1])
        assert budget * saved[0] - ACTIVATION <= saved[-1] <= budget * saved[0]
    assert work == sorted(work) and work[0] == 36 < work[-1]


def test_a_budget_of_zero_does_not_bring_the_whole_peak_back(native):
    def model(x, w):
        for _ in range(4):
            x = deep(x, w).tanh()
        return x

    x, w, peaks, gradients = native.randn(1024, WIDTH), native.randn(WIDTH, WIDTH), [], []
    for budget in (1, 0.25, 0):
        compiled = native.compile(model, memory_budget=budget, cudagraphs="off")
        gradients.append(torch.autograd.grad(compiled(x, w / 4).sum(), (x, w)))
        peaks.append(peak_bytes(lambda f=compiled: torch.autograd.grad(f(x, w).sum(), w), native.device))
    torch.testing.assert_close(gradients[2], gradients[0], rtol=1e-3, atol=1e-3)
    assert max(peaks[1:]) <= 0.5 * peaks[0]


def test_torchs_own_budget_is_followed_unless_ours_is_set(cpu):
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        for options in ({}, {"memory_budget": 1}):
            cpu.check(block, cpu.randn(ROWS, WIDTH), cpu.randn(WIDTH, WIDTH), **options)
    assert [graph.subgraphs[0].saved_bytes > 0 for graph in fusionbackend.reports()] == [False, True]


def test_a_budget_leaves_random_numbers_and_kept_results_alone(native):
    def function(x, w):
        return model_of(block, 1, **selective([aten.mm.default]))(F.dropout(x), w), F.dropout(x).exp()

    x = native.randn(ROWS, WIDTH)
    y = native.compile(function, memory_budget=0)(x, native.randn(WIDTH, WIDTH))[1]
    y.sum().backward()
    torch.testing.assert_close(x.grad, torch.where(y == 1, 0, 2 * y))
    assert only_graph().subgraphs[0].saved_bytes // ACTIVATION == 2


@pytest.mark.parametrize("budget", ["half", -0.1, 2, "nan"])
def test_a_bad_budget_is_an_error(budget):
    with pytest.raises(OptionError, match="expected a number from 0 to 1"):
        fusionbackend.options.read_options({"memory_budget": budget})
