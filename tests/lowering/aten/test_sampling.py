"""Our random numbers are not eager's, so each distribution is compared with eager's as a whole."""

import pytest
import torch

COUNT = 20_000
# Two samples of one distribution, of this size, differ by more with a chance of about 1e-7.
MOST_DISTANCE = 0.029

# Functions of x (COUNT,), which is uniform in [0, 1).
DRAWS = {
    "bernoulli": lambda x: torch.bernoulli(x * x) + x,
    "bernoulli into integers": lambda x: torch.empty_like(x, dtype=torch.int32).bernoulli_(x[:1] * 0 + 0.3),
    "exponential": lambda x: torch.empty_like(x).exponential_(2.5),
    "geometric": lambda x: torch.empty_like(x).geometric_(0.3),
    "cauchy": lambda x: torch.empty_like(x).cauchy_(1, 2),
    "log normal": lambda x: torch.empty_like(x).log_normal_(0.5, 0.7),
    "normal": lambda x: torch.normal(x * 3, x) + torch.normal(1, 0.5, x.shape, device=x.device),
    "integers": lambda x: torch.randint(-3, 4, x.shape, device=x.device),
    "wide integers": lambda x: torch.randint_like(x, 2**31, dtype=torch.int64) % 1000,
    "gumbel softmax": lambda x: torch.nn.functional.gumbel_softmax(torch.stack([x, -x], 1))[:, 0],
}


@pytest.mark.parametrize("name", DRAWS)
def test_distribution(native, name):
    x = torch.rand(COUNT, device=native.device)
    compiled = native.compile(DRAWS[name])
    got, want = compiled(x), DRAWS[name](x)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert got.isfinite().all() and not torch.equal(got, compiled(x))
    ours, eager = (
        torch.searchsorted(y.sort().values, torch.cat([got, want]), right=True) for y in (got, want)
    )
    assert (ours - eager).abs().max() / COUNT < MOST_DISTANCE


def test_a_draw_gives_its_parameters_a_gradient_of_zeros(native):
    x = torch.rand(5, device=native.device, requires_grad=True)
    native.compile(lambda x: torch.bernoulli(x) + torch.normal(x, x))(x).sum().backward()
    assert x.grad.tolist() == [0] * 5


@pytest.mark.parametrize("draw", [torch.bernoulli, lambda x: torch.normal(0.0, x)])
def test_a_parameter_out_of_range_is_an_error(cpu, draw):
    with pytest.raises(RuntimeError, match=r"between 0 and 1|std >= 0"):
        cpu.compile(lambda x: draw(x))(cpu.tensor([0.5, -0.5]))
