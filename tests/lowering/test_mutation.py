"""Views, in-place ops and writes to inputs."""

import pytest
import torch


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
