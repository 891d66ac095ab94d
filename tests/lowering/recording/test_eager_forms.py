"""Ops that torch traces differently from how it runs them, and corners of lowerings."""

import pytest
import torch
import torch.nn.functional as F
from harness import run_python
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fusionbackend
from fusionbackend.debugging.accuracy import MAX_ERROR_RATIO, error_ratio

attend = F.scaled_dot_product_attention


@pytest.mark.parametrize(
    "idle",
    [
        lambda x: F.dropout(x, training=False),
        lambda x: F.dropout(x, 0.0),
        lambda x: torch.dropout(x, 0.5, False),
        lambda x: F.dropout1d(x[None], training=False),
        lambda x: F.alpha_dropout(x),
    ],
)
def test_a_write_goes_through_a_dropout_that_drops_nothing(target, idle):
    def function(x):
        y = x * 2
        idle(y).add_(1)
        return y, idle(x)

    target.check(function, target.randn(3, 4))


@pytest.mark.parametrize(
    "scatter",
    [
        lambda x, s: x.select_scatter(s[1], 0, 1),
        lambda x, s: x.slice_scatter(s[:, :2], 1, 2),
        lambda x, s: x.diagonal_scatter(s[:, 0]),
    ],
)
def test_a_scatter_into_an_expanded_tensor(target, scatter):
    target.check(lambda x, s: scatter(x.expand(3, 4), s), target.randn(4), target.randn(3, 4))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_factors_that_rounding_undoes(native, mode, channels_last):
    def function(x):
        return [F.interpolate(x, scale_factor=each, mode=mode) for each in ((1.2, 1.75), 1.1, (2.1, 0.7), 2)]

    x = native.randn(2, 4, 6, 5).permute(0, 3, 1, 2) if channels_last else native.randn(2, 5, 4, 6)
    native.check(function, x)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_an_image_of_bytes_is_resized_as_by_eagers_kernel(cpu, mode, channels_last, dynamic):
    def function(x):
        settings = [{"size": 9}, {"size": (x.shape[2] + 3, 4)}, {"scale_factor": 2}, {"scale_factor": 1.5}]
        if mode != "nearest":
            settings += [{"size": 4, "antialias": True}, {"size": 9, "align_corners": True}]
        return [F.interpolate(x, mode=mode, **each) for each in settings]

    compiled = cpu.compile(function, dynamic=dynamic)
    for height in (5, 7):
        x = torch.randint(256, (2, 3, height, 6), dtype=torch.uint8)
        x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
        torch.testing.assert_close(compiled(x), function(x), rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
def test_resizing_ops_that_are_called_directly(cpu, dtype, dynamic):
    def function(x):
        aten = torch.ops.aten
        return [
            torch._C._nn.upsample_nearest2d(x, None, [1.2, 2.1]),
            torch._C._nn.upsample_bilinear2d(x, [9, 9], True, None),
            aten.upsample_bilinear2d.vec(x, None, False, scale_factors=[1.2, 1.1]),
            aten.upsample_bilinear2d(x, [9, 9], False),
            aten.upsample_nearest2d.default(x, [8, 12], 2.1, 2.1),
            aten._upsample_nearest_exact2d(x, [8, 12], None, 2.1),
            aten.upsample_nearest1d(x[0], [12], scales=2.1),
        ]

    x = torch.randint(256, (2, 3, 4, 6)).to(dtype)
    compiled = cpu.compile(function, dynamic=dynamic)
    torch.testing.assert_close(compiled(x), function(x), check_stride=True)


@pytest.mark.parametrize(("mode", "rank"), [("linear", 1), ("nearest", 1), ("trilinear", 3), ("nearest", 3)])
def test_fractional_factors_in_other_ranks(native, mode, rank):
    native.check(
        lambda x: F.interpolate(x, scale_factor=1.2, mode=mode), native.randn(2, 2, *(4, 6, 3)[:rank])
    )


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
@pytest.mark.parametrize("shape", [(2, 4, 5, 3), (2, 4, 4, 5, 3)])
def test_padding_lays_its_result_out_as_eager_does(native, mode, shape):
    x = native.randn(*shape).movedim(-1, 1)
    native.check(lambda x: F.pad(x, (1, 2) * (len(shape) - 2), mode), x)


@pytest.mark.parametrize("order", [(0, 4, 1, 2, 3), (4, 3, 2, 1, 0)], ids=["channels last", "reversed"])
def test_results_lie_as_eagers_do_where_fake_kernels_differ(native, order):
    def function(x):
        row, image = x[0, 0, 0, 0].abs() + 1, x[:, :, 0]
        return [
            *(op(x.detach(), row.detach()) for op in (torch.copysign, torch.floor_divide, torch.xlogy)),
            F.batch_norm(image, None, None, training=True),
            F.interpolate(x, scale_factor=2),
        ]

    native.check(function, native.randn(4, 4, 4, 4, 4).permute(order))


@pytest.mark.parametrize("order", [(0, 3, 1, 2), (1, 0, 2, 3)], ids=["channels last", "channels first"])
def test_shuffled_channels_lie_as_eagers_do(native, order):
    native.check(lambda x: F.channel_shuffle(x, 2), native.randn(4, 4, 4, 4).permute(order))


UNNEEDED_INDICES = [
    "F.one_hot(i, 3)",
    "x[:1].expand(3)[i]",
    "torch.ones(3, device=x.device)[i]",
    "F.cross_entropy(x[:2, None], i)",
    "x[i][:1] * 2",
    "F.embedding(i, x[:, None])[0] * 2",
    "x.expand(2, 3).gather(1, i[:, None])[0] * 2",
]


@pytest.mark.parametrize("source", UNNEEDED_INDICES)
def test_an_index_is_checked_even_if_no_kernel_needs_it(target, source):
    function = eval(f"lambda x, i: {source}")
    compiled, x = target.compile(function), target.randn(3, grad=False)
    target.check(function, x, target.tensor([0, 0]), compiled=compiled)
    if target.device == "cpu":
        with pytest.raises(Exception, match=r"out of (range|bounds)"):
            compiled(x, target.tensor([0, 7]))
    else:  # A failed assertion spoils the process's context.
        script = f"""import os, torch, torch.nn.functional as F
options = {{"executors": {target.executors!r}, "strict": True}}
compiled = torch.compile(lambda x, i: {source}, backend="fusionbackend", options=options)
try:
    compiled(torch.ones(3, device="cuda"), torch.tensor([0, 7], device="cuda")).cpu()
except RuntimeError as error:
    print("raised", error, flush=True)
    os._exit(1)  # nvFuser's destructors abort on a spoilt context."""
        assert "raised CUDA error: device-side assert" in run_python("-c", script, expect=1)


@pytest.mark.parametrize("outliers", ["corner", "row", "image"])
@pytest.mark.parametrize("norm", ["group", "batch"])
def test_outliers_cost_a_norm_no_accuracy(native, norm, outliers):
    function = {
        "group": lambda x: F.group_norm(x, 1),
        "batch": lambda x: F.batch_norm(x, None, None, training=True),
    }
    x = native.randn(4, 2, 256, 256, dtype=torch.float16, grad=False)
    x[
        {"corner": (0, ..., 0, 0), "row": (0, ..., 0, slice(None)), "image": (0, ..., slice(4), slice(None))}[
            outliers
        ]
    ] = 2000
    compiled = native.compile(function[norm])
    exact = function[norm](x.double())[0, :, 4:]
    ours, eager = (call(x)[0, :, 4:] for call in (compiled, function[norm]))
    assert error_ratio(ours, eager, exact, rtol=0) <= MAX_ERROR_RATIO


MASKS = {
    "padding": lambda shown, causal: shown,
    "minus infinity": lambda shown, causal: torch.where(shown, 0, -torch.inf),
    "window": lambda shown, causal: causal.triu(-1),
    "finite": lambda shown, causal: torch.where(shown, 0, -1e5),
}


@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_means_the_same_at_large_scores(native, mask):
    def function(q, k, v, shown):
        causal = torch.ones(6, 6, dtype=torch.bool, device=q.device).tril()
        return attend(q, k, v, MASKS[mask](shown[:, None, None], causal))

    q, k, v = (native.randn(2, 2, 6, 8, grad=False) for _ in range(3))
    native.check(function, q * 300, k * 300, v, native.tensor([[3], [6]]) > native.tensor(range(6)))


@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_a_causal_mask_with_a_scale_that_is_not_positive(native, scale):
    def function(q):
        return attend(q, q, q, torch.ones(8, 8, dtype=torch.bool, device=q.device).tril(), scale=scale)

    native.check(function, native.randn(2, 2, 8, 8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_empty_batch_with_a_mask(native, dtype):
    def function(q, shown):
        return attend(
            q, q, q, shown[:, None, None] & torch.ones(6, 6, dtype=torch.bool, device=q.device).tril()
        )

    # Where torch 2.11 picks cuDNN, eager returns None for an empty batch.
    eager = sdpa_kernel(SDPBackend.MATH)(function)
    arguments = native.randn(0, 2, 6, 8, dtype=dtype), native.randn(0, 6, grad=False) > 0
    native.check(eager, *arguments, compiled=native.compile(function))


# Whole numbers put some classes exactly at the margin.
SCORES = [[1.0, 2, 3, 0.5], [0, 1, -1, 1], [2, 2, 1, 4]]


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_a_margin_loss_of_several_labels_ends_them_at_the_first_minus_one(triton, reduction):
    def function(x, labels):
        return F.multilabel_margin_loss(x, labels, reduction=reduction), F.multilabel_margin_loss(
            x[0], labels[0]
        )

    labels = triton.tensor([[2, 0, -1, 1], [1, 1, 1, 1], [-1, 1, 2, 3]])
    triton.check(function, triton.tensor(SCORES, grad=True), labels)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_a_class_exactly_at_the_margin_has_no_gradient(target, reduction):
    def function(x, labels, weight):
        return [
            F.multi_margin_loss(x, labels, reduction=reduction),
            F.multi_margin_loss(x, labels, 2, 1.5, weight, reduction=reduction),
            F.multi_margin_loss(x[0], labels[:1], reduction=reduction),
        ]

    x = target.tensor(SCORES, grad=True)
    target.check(function, x, target.tensor([1, 3, 0]), x[2].detach())


def test_margin_losses_with_changing_sizes(cpu):
    def function(x, labels):
        return F.multi_margin_loss(x, labels[:, 0].abs()) + F.multilabel_margin_loss(x, labels)

    compiled = cpu.compile(function, dynamic=True)
    for shape in ((3, 5), (6, 4)):
        cpu.check(function, cpu.randn(*shape), torch.randint(-1, 4, shape), compiled=compiled)
    assert len(fusionbackend.reports()) == 1


def test_a_margin_loss_of_one_sample_has_no_dimension(cpu):
    def function(x, label):
        return [
            F.multi_margin_loss(x, label, reduction="none"),
            F.multilabel_margin_loss(x, label.expand(4), reduction="none"),
        ]

    x, label = torch.tensor(SCORES[0]), torch.tensor(1)
    torch.testing.assert_close(cpu.compile(function, strict=False)(x, label), function(x, label))


def test_gradients_where_the_formula_has_no_value(target):
    def function(y, x, z):
        return (
            torch.atan2(y, x),
            F.hardsigmoid(z),
            y.xlogy(x.detach()),
            torch.special.xlog1py(y, x.detach() - 1),
        )

    rows = [0.0, 0, 1, -2], [0.0, 1, 0, 3], [torch.nan, -3, 3, 1]
    leaves = [target.tensor(row, grad=True) for row in rows]
    got, want = (
        torch.autograd.grad(each(*leaves), leaves, [torch.ones_like(leaves[0])] * 4)
        for each in (target.compile(function), function)
    )
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("narrow", ["logits", "targets", "logits targets"])
def test_a_loss_of_mixed_dtypes_has_eagers_dtype(target, narrow):
    def function(x, y, weight):
        return [
            F.binary_cross_entropy_with_logits(x, y, weight, pos_weight=weight) * 2,
            F.soft_margin_loss(x, y) * 2,
            torch.normal(x.detach(), y * 0),
        ]

    x, y = target.randn(64, grad=False), target.randn(64, grad=False).sigmoid()
    x, y = (x.bfloat16() if "logits" in narrow else x), (y.bfloat16() if "targets" in narrow else y)
    operands = x.requires_grad_(), y, y.float() + 1
    got, want = target.compile(function)(*operands), function(*operands)
    # Eager rounds each step to bfloat16.
    torch.testing.assert_close(got, want, rtol=2e-2, atol=0)
    assert [each.dtype for each in got] == [y.dtype, x.dtype, x.dtype]


def test_a_dtype_that_dynamo_has_wrong_passes_through_a_checkpoint_and_a_fallback(cpu):
    def function(x, y):
        losses = F.binary_cross_entropy_with_logits(x, y, reduction="none")
        spectrum = torch.fft.rfft(losses.float()).abs()
        return spectrum, checkpoint(torch.sin, losses, use_reentrant=False) * 2, losses.kthvalue(2).values + 1

    operands = torch.zeros(8, requires_grad=True), torch.tensor([0.0, 1] * 4).bfloat16()
    compiled = cpu.compile(function, strict=False, fallback_ops="kthvalue")
    torch.testing.assert_close(compiled(*operands), function(*operands))
