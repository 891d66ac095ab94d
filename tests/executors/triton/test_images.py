"""Generated pooling and depthwise convolutions."""

import random

import pytest
import torch
import torch.nn.functional as F
from harness import kernel_counts
from products import generated, regions

from fusionbackend.executors.triton.depthwise import DepthwiseKernel
from fusionbackend.executors.triton.kernel import Kernel

HALF = torch.bfloat16


def library_calls():
    return [x.name for each in regions() for x in each if x.executor == "torch"]


def image(target, *shape, dtype=torch.float32):
    """Channels last."""
    return (
        target.randn(shape[0], *shape[2:], shape[1], dtype=dtype, grad=False).movedim(-1, 1).requires_grad_()
    )


def pools(rng, rank):
    widths = [rng.randint(1, 4 if rank == 2 else 2) for _ in range(rank)]
    steps, paddings = [rng.randint(1, 3) for _ in widths], [rng.randint(0, width // 2) for width in widths]
    maximum, mean = (F.max_pool2d, F.avg_pool2d) if rank == 2 else (F.max_pool3d, F.avg_pool3d)
    rounds_up, how = rng.random() < 0.5, (rng.random() < 0.5, rng.choice([None, None, 3]))

    def means(x):
        if not (x.is_cuda and rank == 2 and any(paddings)):
            return mean(x, widths, steps, paddings, rounds_up, *how)
        # Torch's gradient for channels-last images leaves the padding out, so eager gets another layout.
        x = x if torch.compiler.is_compiling() else x.contiguous()
        return mean(x, widths, steps, paddings, rounds_up, *how).contiguous()

    return lambda x: (
        *maximum(
            x.floor() + x - x.detach(), widths, steps, paddings, ceil_mode=rounds_up, return_indices=True
        ),
        means(x),
    )


@pytest.mark.parametrize("seed", range(8))
def test_random_pooling_with_ties(triton, seed):
    rng, rank = random.Random(seed), 2 + (seed % 4 == 3)
    shape = (2, 3, *(rng.randint(4, 9) for _ in range(rank)))
    triton.check(pools(rng, rank), image(triton, *shape) if seed % 2 else triton.randn(*shape))
    assert not library_calls()


def test_the_last_nan_wins_and_padding_never_does(triton):
    x = triton.randn(1, 2, 5, 5, grad=False)
    x[0, 0, 1, 1:3], x[0, 1, :3] = torch.nan, -torch.inf
    triton.check(lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), x.requires_grad_())


def test_changing_sizes_share_one_kernel_each_way_and_save_a_byte_a_window(triton):
    function, saved = lambda x: F.max_pool2d(x.relu(), 3, 2, 1), []
    compiled = triton.compile(function, dynamic=None)
    for height, width in ((8, 9), (11, 6), (7, 8)):
        triton.check_accuracy(
            function, x := image(triton, 2, 4, height, width, dtype=HALF), compiled=compiled
        )
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.dtype) or x, lambda x: x):
        compiled(x)
    assert set(saved) == {HALF, torch.int8}
    assert [sum(x.count for x in each) for each in regions()] == [1] * 4


def test_second_derivatives_of_pooling(triton):
    def penalty(function, x):
        (gradient,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)

    function, x = lambda x: F.avg_pool2d(F.max_pool2d(x, 2, 1), 3, 2, 1), triton.randn(2, 6, 7)
    torch.testing.assert_close(penalty(triton.compile(function), x), penalty(function, x))


def test_large_or_dilated_windows_stay_with_torch(triton):
    triton.check(
        lambda x: (F.avg_pool2d(x, 5), F.max_pool2d(x, 2, dilation=2)), triton.randn(1, 6, 6, grad=False)
    )
    assert kernel_counts() == [0]


def test_torch_can_take_over_the_pooling(triton, monkeypatch):
    monkeypatch.setattr(Kernel, "generate", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="triton failed on"):
        triton.check(pools(random.Random(1), 2), triton.randn(2, 3, 7, 8), strict=False)


@pytest.mark.parametrize("seed", range(4))
def test_random_depthwise_convolutions(triton, always, seed):
    rng, is_on_gpu = random.Random(seed), triton.device == "cuda"
    sides = [rng.randint(1, 7 if is_on_gpu else 3) for _ in range(2)]
    steps, paddings = [1, 1] if seed % 2 else [rng.randint(1, 2), 2], [rng.randrange(side) for side in sides]
    channels, dtype = rng.randint(2, 200 if is_on_gpu else 20), rng.choice([HALF, torch.float16])
    x = image(triton, 2, channels, *(rng.randint(7, 60 if is_on_gpu else 11) for _ in sides), dtype=dtype)
    weight, bias = triton.randn(channels, 1, *sides, dtype=dtype), triton.randn(channels, dtype=dtype)

    def function(x, weight, bias):
        return F.conv2d(x, weight, bias, steps, paddings, groups=channels)

    triton.check_accuracy(function, x, weight, bias)
    assert generated("depthwise")[0] == ["depthwise"]
    assert sorted(generated("depthwise")[1]) == ["depthwise"] * (seed % 2) + ["depthwise_sums"]


def separately(x, weight):
    return F.conv2d(x, weight, padding=(0, 1), groups=len(weight))


def test_an_infinity_reaches_only_the_taps_that_meet_it(triton, always):
    x, weight = image(triton, 1, 2, 2, 9, dtype=HALF).detach(), triton.randn(2, 1, 2, 3, dtype=HALF)
    x[0, 0, 0, 8] = torch.inf
    out = triton.compile(separately)(x, weight)
    (gradient,) = torch.autograd.grad(out, weight, torch.ones_like(out))
    assert (~gradient.isfinite()).nonzero().tolist() == [[0, 0, 0, 1], [0, 0, 0, 2]]


def test_images_with_their_channels_apart_stay_with_the_library(triton, always):
    triton.check_accuracy(
        separately, triton.randn(2, 4, 5, 5, dtype=HALF), triton.randn(4, 1, 2, 3, dtype=HALF)
    )
    assert not any(generated("depthwise"))


def test_torch_can_take_over_a_convolution(triton, always, monkeypatch):
    monkeypatch.setattr(DepthwiseKernel, "generate", lambda *_: 1 / 0)
    operands = image(triton, 2, 4, 5, 5, dtype=HALF), triton.randn(4, 1, 2, 3, dtype=HALF)
    with pytest.warns(UserWarning, match="triton failed on depthwise"):
        triton.check_accuracy(separately, *operands, strict=False)
