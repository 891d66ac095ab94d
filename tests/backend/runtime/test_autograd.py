"""The border between a compiled subgraph and torch's autograd."""

import gc
import weakref

import pytest
import torch
from harness import only_graph


def pass_names():
    return [compiled.name for compiled in only_graph().subgraphs[0].passes]


def test_each_set_of_cotangents_gets_one_backward(target):
    def function(x, y):
        return (x * 3).sum(), x.sqrt() * y

    compiled = target.compile(function)
    for chosen in ([0], [0], [1], [0, 1], [0]):
        gradients = []
        for call in (compiled, function):
            x, y = target.tensor([0.0, 4.0], grad=True), target.tensor([1.0, 2.0], grad=True)
            outputs = call(x, y)
            torch.autograd.backward(
                [outputs[i] for i in chosen], [torch.ones_like(outputs[i]) for i in chosen]
            )
            gradients.append((x.grad, y.grad))
        # With only the first output, y keeps None and sqrt's infinite slope at zero leaks no NaN.
        torch.testing.assert_close(*gradients)
    assert pass_names() == ["forward", "backward", "backward", "backward"]


@pytest.mark.parametrize(
    "use",
    [
        lambda y: y.sum(),
        lambda y: y.sum(0).sin().sum(),
        lambda y: y.T.contiguous().sin().sum(),
        lambda y: y[::2].sum(),
    ],
)
def test_cotangents_in_any_layout(target, use):
    x = target.randn(5, 7)
    got, want = (
        torch.autograd.grad(use(call(x)), x)
        for call in (target.compile(lambda x: x.exp() * 2), lambda x: x.exp() * 2)
    )
    torch.testing.assert_close(got, want)


def test_outputs_without_a_gradient_path_do_not_require_grad(target):
    target.check(
        lambda x, y: (x * y, y.sin(), x.detach() + 1, (x > 0).float()),
        target.randn(4),
        target.randn(4, grad=False),
    )


def test_gradients_are_separate_tensors_laid_out_like_their_leaves(target):
    x, y = target.randn(3, 4), target.randn(4, 3, grad=False).T.requires_grad_()
    z = target.randn(3, 4)
    target.compile(lambda x, y, z: (x + y + z).sin().sum())(x, y, z).backward()
    assert [leaf.grad.stride() for leaf in (x, y, z)] == [leaf.stride() for leaf in (x, y, z)]
    assert len({leaf.grad.data_ptr() for leaf in (x, y, z)}) == 3


def test_a_retained_graph_runs_twice_and_a_freed_one_raises(target):
    x, w = target.randn(3, 3), target.randn(3, 3)
    loss = target.compile(lambda x, w: (x @ w).sin().sum())(x, w)
    loss.backward(retain_graph=True)
    once = x.grad.clone()
    loss.backward()
    torch.testing.assert_close(x.grad, 2 * once)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_saved_tensor_hooks_may_change_the_layout(target):
    x, w = target.randn(3, 5, grad=False).T.requires_grad_(), target.randn(3, 4)
    function = lambda x, w: ((x * x) @ w).tanh().sum()  # noqa: E731
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.contiguous(), lambda t: t):
        loss = target.compile(function)(x, w)
    torch.testing.assert_close(torch.autograd.grad(loss, (x, w)), torch.autograd.grad(function(x, w), (x, w)))


def test_a_saved_output_is_freed_without_the_garbage_collector(cpu):
    compiled, x = cpu.compile(lambda x: (x @ x).exp()), cpu.randn(3, 3)
    compiled(x)
    gc.disable()
    try:
        output = weakref.ref(compiled(x))
        assert output() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_grad_nothing_is_saved(target, mode):
    layer, x = torch.nn.Linear(4, 4).to(target.device), target.randn(2, 3, 4)
    function = lambda x: torch.nn.functional.dropout(layer(x), training=False).softmax(-1).reshape(-1)  # noqa: E731
    with mode():
        torch.testing.assert_close(target.compile(function)(x), function(x))
    assert only_graph().subgraphs[0].saved_bytes == 0


def test_a_float_argument_is_never_stale(target):
    def function(x, cap, power):
        return (x * cap).clamp(max=cap + 0.25) / cap**0.5, torch.nn.functional.layer_norm(x, (3,), eps=power)

    compiled = target.compile(function, dynamic=None)
    for cap, power in ((0.5, 2.0), (1.5, 3.0), (4.0, 0.5), (2.5, 2.0)):
        target.check(function, target.tensor([-2.0, 0.5, 9.0], grad=True), cap, power, compiled=compiled)


def test_integer_arguments_and_sizes_are_run_time_values(target):
    def function(x, start):
        return x[start:] * start + x.shape[0], x.reshape(-1)[1 : x.numel() // 2], x.T.flatten().cumsum(0)

    compiled = target.compile(function, dynamic=True)
    for rows, columns, start in ((7, 3, 2), (9, 5, 4), (20, 16, 3)):
        target.check(function, target.randn(rows, columns), start, compiled=compiled)
    only_graph()


def test_saved_tensor_hooks_see_only_real_tensors(cpu):
    seen = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: seen.append(type(t)) or t.clone(), lambda t: t):
        cpu.check(lambda x, y: torch.nn.functional.cross_entropy(x, y), cpu.randn(3, 5), cpu.randint(0, 5, 3))
    assert set(seen) == {torch.Tensor}
