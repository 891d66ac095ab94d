"""Views, in-place ops and writes to inputs."""

import pytest
import torch
from harness import peak_bytes

from fusionbackend.lowering import torch_internals


def write_through_views(x, y):
    z = x * 2
    z[1].add_(y[0])
    z.T[::2] *= y.T[1::2]
    z.view(-1)[3:9] = 0
    z[:, 2:4].sigmoid_()
    return z, z[2], z.sum()


def read_before_and_after(x, y):
    z = x + 1
    row = z[0]
    before = row + 3
    z -= y
    return before, row.exp()


def write_to_pieces(x, y):
    z = x.clone()
    z.narrow(1, 0, 3).copy_(y[:, 3:])
    z.diagonal().fill_(1.5)
    z[z > 1] = -1
    z[[0, 2], 1] += y[1, :2]
    return z


def hidden_from_autograd(x, y):
    z = x * y
    with torch.no_grad():
        z.clamp_(-0.5, 0.5)
        z[0] = y[0]
    z.detach().mul_(3)
    return z * y


def change_shape_in_place(x, y):
    z = x + y
    alias = z[1:]
    z.t_().unsqueeze_(0)
    z.add_(1)
    return z, alias * 2


def overwritten_value_gets_a_zero_gradient(x, y):
    return (x + 1).copy_(y), y.sin().zero_()


def fill_a_plain_buffer(x, y):
    buffer = torch.zeros(3, 4, 6, device=x.device)
    for step in range(3):
        buffer[step].copy_(x * step + buffer[step - 1])
    return buffer * y


def return_aliases(x, y):
    z = x + y
    return (
        x,
        x[1:].T,
        y.detach(),
        z,
        z,
        z.view(2, 12),
        z.detach(),
        z.clone(),
        x + y,
        (x * y)[None].expand(2, 4, 6),
    )


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        write_through_views,
        read_before_and_after,
        write_to_pieces,
        hidden_from_autograd,
        change_shape_in_place,
        overwritten_value_gets_a_zero_gradient,
        fill_a_plain_buffer,
        return_aliases,
    ],
)
def test_program(target, function, dynamic):
    target.check(function, target.randn(4, 6), target.randn(4, 6), dynamic=dynamic)


def test_writes_to_inputs_land_in_order(target):
    def function(state, cache, slots, x):
        state.mul_(0.5).add_(x.detach())
        cache[1].index_copy_(0, slots, state[:2])
        return state * x, cache[1], state.clone()

    state, cache = target.randn(6, 4, grad=False).T, target.randn(2, 5, 6, grad=False)
    target.check(function, state, cache, target.tensor([4, 1]), target.randn(4, 6))


def test_a_leaf_updated_under_no_grad_gets_the_gradient_of_both_uses(target):
    def function(w, x):
        early = w + x
        with torch.no_grad():
            w.clamp_(-0.5, 0.5)
        return early, w * w * x

    target.check(function, target.randn(5), target.randn(5))


def test_a_write_to_an_input_with_history_joins_that_history(target):
    def inner(h, y):
        h[0] *= y
        return h.sum(0)

    def outer(call):
        def run(x, y):
            h = x * 3
            return call(h, y), h

        return run

    target.check(outer(inner), target.randn(2, 3), target.randn(3), compiled=outer(target.compile(inner)))


def test_backward_uses_an_input_as_it_was_when_read(target):
    def function(x, count):
        y = x * (count + 1)
        count.add_(5)
        return y

    target.check(function, target.randn(3), target.randn(3, grad=False))


def test_an_output_may_be_written_to(target):
    def outer(call):
        return lambda x, w: call(x, w).mul_(2)

    inner = lambda x, w: (x @ w).view(2, 2, 5)  # noqa: E731
    target.check(outer(inner), target.randn(4, 3), target.randn(3, 5), compiled=outer(target.compile(inner)))


@pytest.mark.parametrize("victim", ["input", "output"])
def test_changing_a_tensor_that_backward_needs_is_an_error(target, victim):
    x, w = target.randn(2, 4, 3, grad=False), target.randn(3, 5)

    def function(x, w):
        y = x @ w
        return y, y.sin()

    y, z = target.compile(function)(x, w)
    (x if victim == "input" else y).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        z.sum().backward()


@pytest.mark.parametrize("executors", ["triton", "torch"])
def test_a_static_cache_is_updated_in_place(triton, executors):
    def decode(cache, position, key):
        cache.index_copy_(2, position, key)
        return key @ cache.mT

    cache, key = triton.randn(1, 2, 512, 64, grad=False), triton.randn(1, 2, 1, 64, grad=False)
    compiled, position = triton.compile(decode, executors=executors), triton.tensor([7])
    triton.check(decode, cache, position, key, compiled=compiled, tolerance={"rtol": 1e-3, "atol": 1e-3})
    version = cache._version
    assert peak_bytes(lambda: compiled(cache, position, key), triton.device) < cache.nbytes / 8
    assert torch.equal(cache[:, :, 7:8], key)
    assert cache._version > version


def test_small_new_values_of_one_dtype_are_copied_back_together(native, monkeypatch):
    def swap(a, b, c, d):
        for x, y in ((a, b), (c, d)):
            old = x.clone()
            x.copy_(y.flip(0))
            y.copy_(old.flip(0))
        return torch.cat([a + b, c + d])

    def tensors():
        return [native.tensor(x) for x in ([1, 2], [3, 4], [5.0, 6.0], [7.0, 8.0])]

    compiled, given, groups = native.compile(swap, executors="torch"), tensors(), []
    native.check(swap, *tensors(), compiled=compiled)
    copy_each = torch_internals.copy_each
    monkeypatch.setattr(torch_internals, "copy_each", lambda *x: groups.append(x[0]) or copy_each(*x))
    compiled(*given)
    assert [len(group) for group in groups] == [2, 2]
    assert all(x._version for x in given)


def test_elementwise_writes_need_no_second_tensor(triton):
    def step(weight, average, gradient):
        average.lerp_(gradient, 0.1)
        weight.sub_(average, alpha=0.5)

    tensors, compiled = [triton.randn(300, 50, grad=False) for _ in range(3)], triton.compile(step)
    triton.check(step, *tensors, compiled=compiled)
    assert peak_bytes(lambda: compiled(*tensors), triton.device) < tensors[0].nbytes / 8


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x.copy_(x.flip(0) + x.T),
        lambda x, y: (x.sub_(x[0].clone()), y.mul_(x.sum())),
        lambda x, y: (old := x.clone(), x.copy_(y), y.copy_(old))[1:],
        lambda x, y: (old := x * 1, x.add_(1), (x @ y) * old)[2],
        lambda x, y: (x.sub_(x.mean(1, keepdim=True)), y[0].copy_(y.sum(0))),
    ],
)
def test_a_write_never_spoils_a_value_that_is_still_to_be_read(fuser, function):
    fuser.check(function, *(fuser.randn(70, 70, dtype=torch.float64, grad=False) for _ in range(2)))


def test_a_value_that_backward_needs_survives_the_next_write(triton):
    function = lambda x, state: x @ state.add_(1)  # noqa: E731
    compiled, x, state = triton.compile(function), triton.randn(3, 4), triton.randn(4, 4, grad=False)
    output, seen = compiled(x, state), state.clone()
    compiled(x, state)
    torch.testing.assert_close(torch.autograd.grad(output.sum(), x)[0], torch.ones_like(x) @ seen.T)
