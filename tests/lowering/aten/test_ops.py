"""Each lowering against eager, forward and backward, on every executor."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import cotangent_for, only_graph

NAN, INF = float("nan"), float("inf")

UNARY = """neg abs sign floor ceil trunc round frac reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p
sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc sigmoid relu isnan isinf nan_to_num"""
ACTIVATIONS = "silu gelu elu selu softplus mish logsigmoid leaky_relu hardtanh relu6 hardswish hardsigmoid"
BINARY = (
    "add sub mul div maximum minimum fmax fmin atan2 fmod remainder eq ne lt le gt ge logical_and logical_xor"
)

# Functions of x (4, 6), y (4, 6) and w (6,).
FUNCTIONS = {
    "scalars": lambda x, y, w: (
        2 - x,
        3 / y,
        torch.add(x, w, alpha=0.3),
        x**2,
        x**3,
        2**x,
        x.abs() ** y,
        x**0,
    ),
    "rounding division": lambda x, y, w: (x.div(y, rounding_mode="floor"), x.div(0.3, rounding_mode="trunc")),
    "clamps": lambda x, y, w: (x.clamp(-0.5, 0.5), x.clamp(min=y), x.clamp(y, w), x.clamp_max(0)),
    "ternary": lambda x, y, w: (x.addcmul(y, w, value=2), x.addcdiv(y, w), x.lerp(y, 0.7), x.lerp(y, w)),
    "selection": lambda x, y, w: (torch.where(x > y, x, w), x.masked_fill(w > 0, -3), x.tril(1), y.triu()),
    "gated": lambda x, y, w: (F.glu(x), F.gelu(y, approximate="tanh"), F.prelu(x, w), F.threshold(x, 0.1, 5)),
    "sums": lambda x, y, w: (x.sum(), x.sum(0), y.mean(1, keepdim=True), w.sum(0, dtype=torch.float64)),
    "extremes": lambda x, y, w: (x.amax(1), x.amin(), *y.max(1), *y.min(0), w.max(), x.argmax(), y.argmin(1)),
    "moments": lambda x, y, w: (x.var(1), y.std(0, correction=0), *torch.var_mean(x), x.logsumexp(1)),
    "vector norms": lambda x, y, w: (
        x.norm(),
        x.norm(1, dim=0),
        y.norm(3, dim=1),
        w.norm(INF),
        F.normalize(y),
    ),
    "logic": lambda x, y, w: ((x > 1).any(), (x > -1).all(1), (y > 0).sum(0), ~(x > y) & (w < 0) | (y > 1)),
    "softmax": lambda x, y, w: (x.softmax(-1), y.softmax(0), x.log_softmax(1), w.softmax(0, torch.float64)),
    "scans and orders": lambda x, y, w: (x.cumsum(1), *y.sort(1, descending=True), *x.topk(2, 0)),
    "views": lambda x, y, w: (x.T * 2, x.view(2, 12) + 1, x[1:, ::2].sin(), x[-1] * w, y[None, :, 2].exp()),
    "pieces": lambda x, y, w: [part * 2 for part in (*x.split(4, 1), *y.chunk(3), *w.unbind())],
    "windows": lambda x, y, w: (x.diagonal(1) * 2, x.diagonal(-1) * 2, y.unfold(1, 3, 2) * 2),
    "joins": lambda x, y, w: (torch.cat([x, y, w[None]]), torch.stack([x, y], -1), torch.cat([w] * 12)),
    "pads": lambda x, y, w: (F.pad(x, (1, 2, -1, 3), value=2.5), F.pad(w, (0, -2))),
    "reorders": lambda x, y, w: (
        x.flip(0, 1),
        x.roll(2, 1),
        y.roll(-5),
        w.repeat(2, 3),
        x.repeat_interleave(2, 0),
    ),
    "scatters": lambda x, y, w: (x.select_scatter(w, 0, -1), x.slice_scatter(y[:, :3], 1, 1, step=2)),
    "pooling": lambda x, y, w: (
        F.max_pool2d(x[None], 3, 2, 1),
        F.avg_pool2d(y[None], 2, ceil_mode=True),
        *F.adaptive_max_pool1d(x, 4, return_indices=True),
        F.adaptive_avg_pool2d(y[None], (3, 4)),
    ),
    "edge pads": lambda x, y, w: (F.pad(x, (2, 3), "reflect"), F.pad(y[None], (-1, 2, 3, 0), "replicate")),
    "ranks": lambda x, y, w: (*x.kthvalue(2), *y.median(0), *x.cummax(1), torch.bucketize(x, w.sort()[0])),
    "rarer functions": lambda x, y, w: (
        x.hypot(y),
        x.logaddexp(w),
        x.xlogy(y.abs()),
        x.copysign(y),
        x.sinc(),
        y.prod(1),
        w.abs().lgamma(),
    ),
    "special functions": lambda x, y, w: (
        x.sigmoid().logit(),
        x.logit(0.1),
        torch.special.entr(y.abs()),
        torch.special.log_ndtr(x),
        y.i0(),
        x.ldexp(w),
        *y.frexp(),
        torch.special.legendre_polynomial_p(x.detach(), w.detach().abs().ceil()),
    ),
    "medians": lambda x, y, w: (x.median(), x.round().add(x * 0).median(), y.where(y > 0, NAN).nanmedian()),
    "distances": lambda x, y, w: (
        *(torch.cdist(x[None], y[:3], p) for p in (0, 0.5, 1, 2, INF)),
        torch.cdist(x, y, compute_mode="use_mm_for_euclid_dist"),
        F.pdist(y),
        x.renorm(2, 0, 2.0),
    ),
    "bilinear": lambda x, y, w: F.bilinear(x[:, :2], x[:, 2:], y.view(3, 2, 4), w[:3]),
    "resampling": lambda x, y, w: (
        F.grid_sample(x[None, None], y.view(1, 3, 4, 2), align_corners=True),
        F.grid_sample(x[None, None].detach(), y.view(1, 3, 4, 2), "bicubic", "border", False),
        F.affine_grid(w.view(1, 2, 3), [1, 1, 3, 4], align_corners=False),
        F.max_unpool2d(*F.max_pool2d(x[None], 2, return_indices=True), 2),
        F.fractional_max_pool2d(y[None], 2, (2, 3), _random_samples=w.detach()[:2].sigmoid().view(1, 1, 2)),
        F.fold(x[None], (3, 4), 2),
    ),
    "list ops": lambda x, y, w: (
        *torch._foreach_mul([x, w], [2, 3]),
        *torch._foreach_norm([x, w]),
        *torch._foreach_addcmul([x], [y], [y], 0.5),
    ),
    "factories": lambda x, y, w: (
        x + torch.arange(6, device=x.device),
        torch.arange(0.5, 2, 0.25, device=x.device),
        torch.full_like(x.T, 2.5),
        x.new_zeros(3),
        w * torch.tensor([1.0, 2, 3, 4, 5, 6], device=x.device),
        torch.eye(3, device=x.device),
    ),
    "products": lambda x, y, w: (
        x @ y.T,
        x @ w,
        w @ w,
        F.linear(x, y, w[:4]),
        torch.einsum("ab,cb->ca", x, y),
    ),
    "scaled products": lambda x, y, w: (
        torch.addmm(w[:4], x, y.T, beta=0.5, alpha=2),
        torch.baddbmm(w[:2], x.view(2, 2, 6), y.view(2, 6, 2)),
    ),
    "layer norms": lambda x, y, w: (
        F.layer_norm(x, (6,), w, y[0]),
        F.rms_norm(x, (6,), w),
        F.layer_norm(y, (4, 6)),
    ),
    "group norm": lambda x, y, w: F.group_norm(x.view(2, 6, 2), 2, w, y[0]),
    "losses": lambda x, y, w: (
        F.mse_loss(x, y),
        F.l1_loss(x, y, reduction="sum"),
        F.smooth_l1_loss(x, y, beta=0.5),
        F.huber_loss(x, y, reduction="none"),
        F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=w.detach().abs()),
    ),
}

# Functions of x (5, 4, 3) and of i (4,), which holds a repeat.
INDEXING = {
    "advanced": lambda x, i: (x[i], x[:, i], x[i, i], x[i, :, i % 3], x[None, ..., -(i % 3)], x[:, [2, 0]]),
    "embedding": lambda x, i: (F.embedding(i.view(2, 2), x[..., 0]), F.embedding(i, x[:, 1], padding_idx=3)),
    "select": lambda x, i: (x.index_select(1, i), x.gather(0, i.view(1, 4, 1).expand(2, 4, 3))),
    "one for each row": lambda x, i: x[..., 0].T.gather(1, i[:, None]),
    "add": lambda x, i: (x.index_add(1, i, x, alpha=2), x.index_put((i,), x[0], accumulate=True)),
    "scatter": lambda x, i: (
        x.scatter_add(0, i.view(1, 4, 1).expand(2, 4, 3), x[:2]),
        x.scatter(0, i.view(1, 4, 1), 7.0),
        x.index_copy(0, i[:2], x[3:]),
    ),
    "put": lambda x, i: (x.put(i, x[0, :, 0], accumulate=True), x.put(-1 - i[:2], x[0, 0, :2])),
    "cross entropy": lambda x, i: (
        F.cross_entropy(x[..., 0].T, i),
        F.cross_entropy(x[..., 1].T, i, ignore_index=3, reduction="none"),
        F.cross_entropy(x[..., 2].T, i, weight=x[:, 0, 0].detach().abs(), label_smoothing=0.1),
        F.cross_entropy(x.permute(2, 0, 1), i.expand(3, 4), reduction="sum"),
    ),
}


def corners(target):
    return target.tensor([0.0, -0.0, 1.0, -1.0, 0.3, -2.5, 2.5, 3.0, -3.0, 30.0, NAN, INF, -INF])


def test_unary_values_at_corners(target):
    functions = [getattr(torch, name) for name in UNARY.split()]
    target.check(lambda x: [function(x) for function in functions], corners(target))


def test_binary_values_at_corners(target):
    functions = [getattr(torch, name) for name in BINARY.split()]
    x = corners(target)
    target.check(lambda a, b: [function(a, b) for function in functions], x[:, None].clone(), x)


@pytest.mark.parametrize("name", ACTIVATIONS.split())
def test_activation_with_gradient_at_corners(target, name):
    function = getattr(F, name)
    target.check(lambda x: function(x), corners(target)[:-3].clone().requires_grad_())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(target, name):
    target.check(FUNCTIONS[name], target.randn(4, 6), target.randn(4, 6), target.randn(6))


@pytest.mark.parametrize("name", INDEXING)
def test_indexing(target, name):
    target.check(INDEXING[name], target.randn(5, 4, 3), target.tensor([3, 0, 3, 1]))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_integer_arithmetic_with_every_mix_of_signs(target, dtype):
    def function(a, b):
        quotients = a // b, a % b, a.div(b, rounding_mode="trunc"), a.fmod(b), a // -4, a / b
        return *quotients, a * 100, -a, a.abs(), a.sign(), a & b, a ^ 5, ~a, a**2, a.sum(), a.amax(), a * 0.5

    target.check(
        function, target.tensor([7, -7, 7, -7, -6, 0], dtype), target.tensor([2, 2, -2, -2, 3, 5], dtype)
    )


def test_floor_division_whose_quotient_overflows(cpu):
    a, b = cpu.tensor([-8.5, 8.5, INF, 7.0] * 16), cpu.tensor([1.2e-38, 1.2e-38, 2.0, 2.0] * 16)
    want = cpu.tensor([-INF, INF, NAN, 3.0] * 16)
    torch.testing.assert_close(cpu.compile(lambda a, b: a // b)(a, b), want, equal_nan=True)


@pytest.mark.parametrize(
    ("strides", "compiles"), [((1, 2), True), ((8, 2), True), ((1, 1), False), ((0, 1), False)]
)
def test_a_new_tensor_compiles_unless_its_elements_overlap(cpu, strides, compiles):
    made = cpu.compile(lambda x: x.new_empty_strided((2, 3), strides), strict=False)(cpu.randn(1))
    assert made.stride() == strides
    assert [fallback.reason.value for fallback in only_graph().fallbacks] == (
        [] if compiles else ["aliasing"]
    )


def test_variance_with_a_fractional_correction(cpu):
    cpu.check(lambda x: (x.var(1, correction=1.5), x.std(correction=-0.25)), cpu.randn(4, 6))


def test_promotion_and_casts(target):
    def function(x, n):
        casts = x.long(), x.bool(), x.to(torch.int8), x - x.bfloat16().float(), x.half(), n.bfloat16()
        return *casts, x.half() * n, n + x.sum(), (n > 3) + (x > 0), (n > 3) + 1, torch.where(n > 3, 1.5, -2)

    x, n = target.tensor([1.001, 57.3, -100.7, 0.0]), target.tensor([3, 4, 5, 8], torch.int32)
    target.check(function, x, n, tolerance={"rtol": 0, "atol": 0})


def test_gradients_at_ties_and_zeros(target):
    def function(a, b, c, d, e, z):
        ties = a.clamp(0, 2), torch.maximum(b, torch.zeros_like(b)), c.amax(0), d.max(0).values, e.max()
        return *ties, z.abs(), z.norm(), z.pow(z), z.std()

    tied = [target.tensor([0.0, 2.0, -1.0, 2.0], grad=True) for _ in range(5)]
    target.check(function, *tied, target.tensor([0.0, 0.0], grad=True))


@pytest.mark.parametrize("function", [torch.logit, torch.special.entr, torch.special.ndtri])
def test_functions_of_probabilities_outside_their_range(target, function):
    target.check(lambda x: function(x), target.tensor([-1.0, 0.0, 0.3, 1.0, 2.0, NAN], grad=True))


def test_softmax_of_rows_with_infinities(target):
    rows = [[-INF] * 9, [INF] + [0.0] * 8, [NAN] + [1.0] * 8, [-INF] * 8 + [2.0], [-3e38] * 9]
    target.check(lambda x: (x.softmax(1), x.log_softmax(1), x.logsumexp(1), x.amax(1)), target.tensor(rows))


def test_unpooling_keeps_eagers_layout(native):
    x = native.randn(2, 3, 4, 4, grad=False).to(memory_format=torch.channels_last).requires_grad_()
    native.check(lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), x)


def test_empty_and_scalar_tensors(target):
    def function(none, some, one):
        rows = none.reshape(0, 6)
        empties = rows * 2, rows.sum(0), rows.T @ rows, torch.cat([rows, some]), rows.softmax(0)
        empties += (rows.logsumexp(0),)
        return *empties, one * some, one.sum(), one.softmax(0), one.exp()

    target.check(function, target.randn(2, 0, 3), target.randn(2, 6), target.randn())


def test_every_label_ignored(target):
    labels = target.tensor([-100] * 3)
    target.check(lambda x, labels: F.cross_entropy(x, labels), target.randn(3, 5), labels)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_convolution_then_batch_norm(target, memory_format):
    def function(x, weight, bias, scale, mean, variance):
        y = F.conv2d(x, weight, bias, padding=1)
        return y, F.batch_norm(y, mean, variance, scale, bias, training=True).relu()

    x = (
        target.randn(2, 3, 5, 5, dtype=torch.float64)
        .detach()
        .to(memory_format=memory_format)
        .requires_grad_()
    )
    parameters = [target.randn(*shape, dtype=torch.float64) for shape in ((4, 3, 3, 3), (4,), (4,))]
    target.check(
        function, x, *parameters, *(target.randn(4, dtype=torch.float64, grad=False) for _ in range(2))
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("data", ["offset", "outlier", "constant"])
def test_norms_over_many_elements_keep_their_precision(target, dtype, data):
    def function(x, w, b):
        return F.batch_norm(x, None, None, w, b, training=True), F.group_norm(x, 2, w, b)

    x = target.randn(6, 4, 9, 10, grad=False) * (data != "constant") + 100 * (data != "outlier")
    x[0, :, 0, 0] += 3000 * (data == "outlier")
    w, b = (target.randn(4, dtype=dtype) for _ in range(2))
    target.check_accuracy(function, x.to(dtype).requires_grad_(), w, b)


SMALLEST_NORMS = {
    "layer": lambda x: F.layer_norm(x, (2,)),
    "batch": lambda x: F.batch_norm(x.T, x.new_zeros(20), x.new_ones(20), training=True),
    "group": lambda x: F.group_norm(x, 1),
}


@pytest.mark.parametrize("norm", SMALLEST_NORMS)
def test_the_gradient_of_a_norm_of_two_numbers_is_not_lost_in_rounding(target, norm):
    function, x = (
        SMALLEST_NORMS[norm],
        (target.randn(20, 2, grad=False) + target.tensor([9.0, -9.0])).bfloat16(),
    )
    gradients = []
    for each, leaf in ((target.compile(function), x.requires_grad_()), (function, x.double())):
        gradients += torch.autograd.grad(out := each(leaf), leaf, cotangent_for(out))
    torch.testing.assert_close(gradients[0].double(), gradients[1], rtol=2**-8, atol=1e-14)


def test_the_gradient_of_a_shared_power_is_rounded_once(target):
    x, power = (
        target.randn(30, 5, dtype=torch.bfloat16, grad=False),
        target.randn(30, 1, dtype=torch.bfloat16),
    )
    (got,) = torch.autograd.grad(target.compile(torch.ldexp)(x, power).sum(), power)
    exact = (x.double() * power.double().exp2() * math.log(2)).sum(1, keepdim=True)
    torch.testing.assert_close(got.double(), exact, rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_cosine_has_no_gradient_for_a_vector_of_one_repeated_number(target, dtype):
    def function(a, b):
        return F.cosine_similarity(a, b, dim=0)

    a, b = target.randn(2, 50, dtype=dtype), (target.randn(1, 50, dtype=dtype).abs() + 1).detach()
    target.check_accuracy(function, a, b.requires_grad_())
    (got,) = torch.autograd.grad(target.compile(function)(a, b).sum(), b)
    torch.testing.assert_close(got, torch.zeros_like(got), rtol=0, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_cosine_of_a_vector_of_zeros_is_eagers(target, dtype, dynamic):
    def function(a, b, eps):
        with torch.autocast(target.device, dtype):
            mixed = F.cosine_similarity(a, b)
        return torch.nn.CosineSimilarity()(a, b), F.cosine_similarity(x1=a, x2=b, eps=eps), mixed

    a, b = (target.tensor(x, dtype) for x in ([[0, 0], [0, 2], [0, 0.25]], [[0, 1], [0, 4], [0, 1]]))
    target.check(function, a, b, 0.5, dynamic=dynamic)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("dynamic", [False, True])
def test_convolutions_in_low_precision(native, memory_format, dynamic):
    def function(x, w, bias, point):
        y = F.conv2d(x, w, bias, stride=2, padding=(2, 1), dilation=(2, 1))
        pooled = F.adaptive_avg_pool2d(y, 1)
        volume = F.conv3d(x[:, :, None], w[:, :, None], bias)
        return y.tanh(), F.conv2d(y, point), F.conv2d(pooled, point, bias), F.conv2d(x, w[:1]), volume

    x, w = (
        native.randn(*shape, dtype=torch.bfloat16, grad=False)
        .to(memory_format=memory_format)
        .requires_grad_()
        for shape in ((2, 8, 11, 9), (16, 8, 3, 3))
    )
    rest = (native.randn(*shape, dtype=torch.bfloat16) for shape in ((16,), (16, 16, 1, 1)))
    native.check_accuracy(function, x, w, *rest, dynamic=dynamic)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["softmax", "layer norms", "gated", "losses", "moments", "products"])
def test_low_precision_is_as_accurate_as_eager(target, name, dtype):
    tensors = [target.randn(*shape, dtype=dtype) for shape in ((4, 6), (4, 6), (6,))]
    target.check_accuracy(FUNCTIONS[name], *tensors)


@pytest.mark.parametrize("index", [5, -1])
@pytest.mark.parametrize(
    "function",
    [F.embedding, lambda i, x: F.cross_entropy(x[:1], i), lambda i, x: x.index_add(0, i, x[:1])],
    ids=["embedding", "label", "index_add"],
)
@pytest.mark.parametrize("executors", ["torch", "triton"])
def test_an_index_out_of_range_is_an_error(cpu, function, index, executors):
    compiled = cpu.compile(lambda i, x: function(i, x), executors=executors)
    compiled(cpu.tensor([4]), cpu.randn(5, 5))
    with pytest.raises(Exception, match=r"out of (range|bounds)"):
        compiled(cpu.tensor([index]), cpu.randn(5, 5))
