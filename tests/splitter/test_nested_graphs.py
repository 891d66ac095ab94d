"""`cond`, and regions that are compiled once however often they are called."""

import pytest
import torch
import torch.nn.functional as F
from harness import observe, only_graph
from torch.compiler import nested_compile_region
from torch.utils.checkpoint import checkpoint

import fusionbackend
from fusionbackend.compiling import derivation


def by_data(x, w):
    y, z = torch.cond(x.sum() > 0, lambda a: ((a @ w).sin(), a + 1), lambda a: (a.cos(), a * 2), (x.exp(),))
    return y * z


def by_size(x, w):
    return torch.cond(x.shape[0] > 4, lambda a: a @ w * a.shape[0], lambda a: a - w[0], (x,))


def twice_nested(x, w):
    def inner(a):
        return torch.cond(w.sum() > 0, lambda b: b @ w, lambda b: b.tanh(), (a,))

    return torch.cond(x.sum() > 0, inner, lambda a: a * w[1], (x,)) + 1


BRANCHING = {
    "by data": by_data,
    "by size": by_size,
    "nested": twice_nested,
    "in a checkpoint": lambda x, w: checkpoint(by_data, x.sin(), w, use_reentrant=False),
}


def by_hand(test, then, otherwise, operands):
    return (then if test else otherwise)(*operands)


@pytest.mark.parametrize("name", BRANCHING)
def test_cond_takes_one_branch(target, name, monkeypatch):
    function = BRANCHING[name]
    compiled = target.compile(function, dynamic=None)
    for rows, shift in ((3, 1), (3, -1), (5, 1), (6, -1), (4, 1)):
        x, w = (target.randn(rows, 4, grad=False) / 4 + shift).requires_grad_(), target.randn(4, 4)
        got = observe(compiled, (x, w))
        with monkeypatch.context() as patch:
            patch.setattr(torch, "cond", by_hand)
            want = observe(function, (x, w))
        # Eager's `cond` gives zeros to an operand that the branch does not use.
        for run in (got, want):
            run["gradients"] = [
                torch.zeros_like(a) if g is None else g for a, g in zip((x, w), run["gradients"])
            ]
        assert got.pop("facts") == want.pop("facts")
        torch.testing.assert_close(got, want, rtol=1e-4, atol=2e-5)
    assert {len(graph.subgraphs) for graph in fusionbackend.reports()} == {1}


def test_the_branch_that_is_not_taken_does_not_run(native):
    def function(x, index):
        return torch.cond(index < 3, lambda a: a[index[None]].log(), lambda a: a[:1] * 0, (x,))

    x = native.tensor([-1.0, 0.0, 2.0], grad=True)
    native.compile(function)(x, native.tensor(7)).sum().backward()
    assert x.grad.tolist() == [0, 0, 0]


def test_backward_repeats_a_branchs_dropout(native):
    x = native.tensor([1.0] * 64, grad=True)
    y = native.compile(lambda x: torch.cond(x.sum() > 0, lambda a: F.dropout(a), lambda a: -a, (x,)))(x)
    y.sum().backward()
    assert torch.equal(x.grad, y) and 0 < y.count_nonzero() < 64


def test_a_fallback_in_a_branch_is_reported_at_its_own_line(cpu):
    def spectrum(a):
        return torch.fft.fft(a).abs()

    compiled = cpu.compile(lambda x: torch.cond(x.sum() > 0, spectrum, torch.abs, (x,)) + 1, strict=False)
    x = cpu.tensor([1.0, 2.0])
    torch.testing.assert_close(compiled(x), spectrum(x) + 1)
    assert "fft" in only_graph().fallbacks[0].code


def block(x, w, b):
    return x + F.gelu(F.layer_norm(x, x.shape[-1:]) @ w + b)


def stack_of(layer, wrap=lambda layer, *args: layer(*args)):
    def model(x, *weights):
        for w, b in zip(weights[::2], weights[1::2]):
            x = wrap(layer, x, w, b)
        return x.sum(1)

    return model


def weights_for(target, layers):
    return [x for _ in range(layers) for x in (target.randn(8, 8), target.randn(8))]


def checkpointed(layer, *args):
    return checkpoint(layer, *args, use_reentrant=False)


@pytest.fixture
def derived(monkeypatch):
    """The node count of each program that is differentiated."""
    counts, derive = [], derivation.derive

    def counting(lowered, *args, **named):
        counts.append(len(lowered.program.nodes))
        return derive(lowered, *args, **named)

    monkeypatch.setattr(derivation, "derive", counting)
    return counts


def test_a_repeated_region_is_derived_and_planned_once(target, derived, monkeypatch):
    planned, compile_pass = [], fusionbackend.executors.planning.planner.compile_pass
    monkeypatch.setattr(
        fusionbackend.executors.planning.planner,
        "compile_pass",
        lambda name, *args: planned.append(name) or compile_pass(name, *args),
    )
    model = stack_of(nested_compile_region(block))
    compiled = target.compile(model, dynamic=True)
    for rows in (3, 5):
        target.check(stack_of(block), target.randn(rows, 8), *weights_for(target, 5), compiled=compiled)
    # The last layer's cotangent is stretched, and gets a plan of its own.
    assert len(derived) == 1 and len(planned) <= 3
    assert [each.launches("nested") for each in only_graph().subgraphs[0].passes] == [5, 5]


@pytest.mark.parametrize("outside", [True, False])
def test_regions_and_checkpoints_save_only_the_layers_inputs(native, outside):
    model = (
        stack_of(nested_compile_region(block), checkpointed)
        if outside
        else stack_of(nested_compile_region(lambda *args: checkpointed(block, *args)))
    )
    native.check(stack_of(block), native.randn(4, 8), *weights_for(native, 3), compiled=native.compile(model))
    assert only_graph().subgraphs[0].saved_bytes == 2 * 4 * 8 * 4


def test_each_call_of_a_region_draws_its_own_numbers(target):
    region = nested_compile_region(lambda x: F.dropout(x * 1))
    x = target.tensor([1.0] * 256, grad=True)
    a, b = target.compile(lambda x: (checkpointed(region, x), checkpointed(region, x)))(x)
    (a + 3 * b).sum().backward()
    assert torch.equal(x.grad, a + 3 * b) and 64 < (a != b).sum() < 192


def test_an_input_that_no_used_result_needs_gets_no_gradient(cpu):
    def pair(x, w):
        return x.sin(), w.cos()

    def model(layer):
        return lambda x, w: layer(layer(x, w)[0], w)[0]

    cpu.check(
        model(pair), cpu.randn(3), cpu.randn(3), compiled=cpu.compile(model(nested_compile_region(pair)))
    )


def test_a_fallback_in_a_region_costs_only_that_op(cpu):
    model = stack_of(nested_compile_region(block))
    compiled = cpu.compile(model, fallback_ops="gelu")
    cpu.check(stack_of(block), cpu.randn(4, 8), *weights_for(cpu, 2), compiled=compiled)
    assert [each.op for each in only_graph().fallbacks] == ["gelu"] * 2


def test_passes_with_bodies_come_from_the_cache(native):
    def model(x, *weights):
        return by_data(stack_of(region)(x, *weights).expand(4, 4), weights[0][:4, :4])

    region, arguments, runs = nested_compile_region(block), (native.randn(4, 8), *weights_for(native, 2)), []
    for _ in range(2):
        torch._dynamo.reset()
        runs.append(observe(native.compile(model), arguments)["gradients"])
    torch.testing.assert_close(*runs)
    assert [each.cached for each in fusionbackend.reports()[1].subgraphs[0].passes] == [True, True]
