"""Ops that route, scatter or pool by positions that are data, as experts, graphs and recommenders do."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from harness import only_graph
from torch.utils.checkpoint import checkpoint

import fusionbackend


def masked_assignments(x, y, ids):
    rows = ids % 2 == 0
    written = [x * 1 for _ in range(6)]
    written[0][x > 0] = 2.5
    written[1][rows] = y[0]
    written[2][:, y[1] > 0] = y[:, :1]
    written[3].index_put_((rows,), y[:1], accumulate=True)
    # The first two positions are the only ones chosen, whatever the sizes.
    written[4][torch.arange(len(x), device=x.device).flip(0) < 2] = y[:2]
    written[5][:, torch.arange(x.shape[1], device=x.device) % 4 == 1] = y[:, :2]
    return written


def reductions(x, y, ids):
    index = ids[:, None].expand_as(y)
    ways = itertools.product(("sum", "mean", "amax", "amin", "prod"), (True, False))
    return [x.scatter_reduce(0, index, y, reduce, include_self=keeps) for reduce, keeps in ways]


def bags(x, y, ids):
    starts = torch.arange(3, device=x.device) // 2 * 3
    return (
        *(F.embedding_bag(ids, x, starts, mode=mode) for mode in ("sum", "mean", "max")),
        F.embedding_bag(ids, x, starts, mode="sum", per_sample_weights=y[:, 0]),
        F.embedding_bag(ids[:4].view(2, 2), y, mode="sum"),
    )


def interactions(x, y, ids):
    below, above = torch.tril_indices(4, 4, -1, device=x.device), torch.triu_indices(3, 4, 1, device=x.device)
    narrow = torch.tril_indices(2, 3, dtype=torch.int32, device=x.device)
    return x[below[0], below[1]], y[above[0], above[1]], x.index_select(0, narrow[0])


# Functions of x (n, m), y (n, m) and ids (n,), which repeat and are less than 4. m is 6, 7 or 8.
FUNCTIONS = {
    "masked scatter": lambda x, y, ids: (
        x.masked_scatter(x > 0, y),
        x.masked_scatter((ids > 0)[:, None].expand_as(x), y.T),
        (x * 2).masked_scatter_(y[0] > 0, y),
    ),
    "masked assignment": masked_assignments,
    "scatter reduce": reductions,
    "index reduce": lambda x, y, ids: (
        x.index_reduce(0, ids, y, "amax", include_self=False),
        x.T.index_reduce(1, ids, y.T, "mean"),
    ),
    "embedding bag": bags,
    "binary cross entropy": lambda x, y, ids: (
        F.binary_cross_entropy(x.sigmoid(), y.sigmoid()),
        F.binary_cross_entropy(x.sigmoid(), (y > 0).to(x.dtype), reduction="none"),
    ),
    "weight norm": lambda x, y, ids: (torch._weight_norm(x, y[:, :1], 0), torch._weight_norm(x, y[:1], 1)),
    "scans": lambda x, y, ids: (
        x.cumprod(1),
        y.relu().cumprod(0),
        ids.cumprod(0) * x[:, 0],
        x.logcumsumexp(1),
    ),
    "triangles": interactions,
}


def operands(target, rows=5, columns=6, dtype=torch.float32):
    ids = target.tensor([3, 0, 3, 1, 0, 3, 3][:rows])
    return target.randn(rows, columns, dtype=dtype), target.randn(rows, columns, dtype=dtype), ids


def in_a_checkpoint(function):
    return lambda *args: checkpoint(function, *args, use_reentrant=False)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(target, name):
    # nvFuser hits an internal assert on this one. The next executor must then give the right values.
    strict = (name, target.executors) != ("index reduce", "cudnn,nvfuser")
    target.check(FUNCTIONS[name], *operands(target), strict=strict)
    assert not fusionbackend.reports()[0].fallbacks


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_in_a_checkpoint_with_changing_sizes(native, name):
    function = in_a_checkpoint(FUNCTIONS[name])
    compiled = native.compile(function, dynamic=True)
    for sizes in ((5, 6), (7, 8)):
        native.check(function, *operands(native, *sizes), compiled=compiled)
    assert len(fusionbackend.reports()) == 1


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_in_low_precision(native, name):
    # On a GPU, eager has no gradient of per-sample weights in bfloat16.
    dtype = torch.float16 if (name, native.device) == ("embedding bag", "cuda") else torch.bfloat16
    native.check_accuracy(FUNCTIONS[name], *operands(native, dtype=dtype))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_under_autocast(cpu, name):
    with torch.autocast("cpu", torch.bfloat16):
        cpu.check(FUNCTIONS[name], *operands(cpu))


def test_scatter_reduce_at_ties_and_zeros(target):
    x = target.tensor([[2.0, 0], [1, 0], [5, 5], [0, 3]], grad=True)
    y = target.tensor([[2.0, 0], [2, 4], [0, 0], [3, 0], [1, 7]], grad=True)
    target.check(reductions, x, y, target.tensor([0, 0, 3, 3, 1]))


def test_scatter_reduce_of_integers(target):
    x, y = target.randint(-9, 9, 4, 3), target.randint(-9, 9, 5, 3)
    target.check(reductions, x, y, target.tensor([0, 0, 3, 3, 3]))


def test_scatter_reduce_with_an_index_smaller_than_the_tensor(target):
    def function(x, y, index):
        return [
            x.scatter_reduce(1, index.expand(2, 3), y, how, include_self=False) for how in ("mean", "amin")
        ]

    target.check(function, target.randn(4, 5), target.randn(2, 3), target.tensor([[4, 1, 4]]))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_embedding_bag_with_empty_bags_padding_and_a_last_offset(target, mode, dtype):
    def function(table, ids, offsets):
        pool = functools.partial(F.embedding_bag, ids, table, offsets, mode=mode)
        return pool(include_last_offset=True), pool(padding_idx=2), pool(padding_idx=0)

    ids, offsets = target.tensor([2, 2, 0, 4, 4, 2, 1], dtype), target.tensor([0, 0, 2, 2, 6, 7], dtype)
    target.check(function, target.randn(5, 3), ids.repeat_interleave(2)[::2], offsets)


def test_embedding_bag_with_a_sparse_gradient_falls_back(cpu):
    table = cpu.randn(5, 3)
    compiled = cpu.compile(lambda ids: F.embedding_bag(ids, table, sparse=True), strict=False)
    compiled(cpu.randint(0, 5, 2, 3)).sum().backward()
    assert table.grad.is_sparse
    assert [fallback.op for fallback in only_graph().fallbacks] == ["embedding_bag"]


def test_binary_cross_entropy_of_certainties(target):
    x = target.tensor([0.0, 0.0, 1.0, 1.0, 1e-30, 0.5], grad=True)
    labels = target.tensor([0.0, 1.0, 0.0, 1.0, 1.0, 0.25], grad=True)
    target.check(
        lambda x, labels: F.binary_cross_entropy(x, labels, labels.detach() + 1, reduction="none"), x, labels
    )


def test_cumprod_has_eagers_second_derivatives_at_zeros(native):
    def curvature(function):
        x = native.tensor([[2.0, 0, 3, 0, 5, 0], [2, 3, 0, 4, 5, 6]], grad=True)
        (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return slope, *torch.autograd.grad(slope.sum(), x)

    torch.testing.assert_close(
        curvature(native.compile(lambda x: x.cumprod(1))), curvature(lambda x: x.cumprod(1))
    )


def test_writes_under_a_mask_that_chooses_nothing(target):
    def function(x, nothing):
        return x.masked_scatter(x > 99, nothing), x.index_put((x > 99,), nothing)

    target.check(function, target.randn(3, 4), target.randn(0))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, two: x.masked_scatter(x > 0, two),
        lambda x, two: x.masked_scatter(x > 1, two[:0]),
        lambda x, two: x.index_put((x > 0,), two),
        lambda x, two: x.index_put((x < 1,), two.repeat(2)),
        lambda x, two: F.binary_cross_entropy(x, x.sigmoid()),
        lambda x, two: x.scatter_reduce(0, x.long() * 2, x, "amax"),
        lambda x, two: F.embedding_bag(x.long(), two[:, None], x.long()[:1] * 0),
    ],
)
@pytest.mark.parametrize("executors", ["torch", "triton"])
def test_data_that_eager_refuses_is_an_error(cpu, function, executors):
    good, bad, two = (
        cpu.tensor([0.0, 0.5, 0.0, 0.5]),
        cpu.tensor([0.0, 2.0, 2.0, 2.0]),
        cpu.randn(2, grad=False),
    )
    compiled = cpu.compile(function, executors=executors)
    torch.testing.assert_close(compiled(good, two), function(good, two))
    for each in (function, compiled):
        with pytest.raises(Exception, match=r"source|shape mismatch|between 0 and 1|bounds|range"):
            each(bad, two)


def grouped_by_hand(a, b, ends):
    groups = [slice(*span) for span in itertools.pairwise([0, *ends.tolist()])]
    if a.dim() == b.dim() == 2:
        return torch.stack([a[:, group] @ b[group] for group in groups])
    if a.dim() == 3:
        return grouped_by_hand(b.T, a.mT, ends).T
    products = [a[group] @ matrix for group, matrix in zip(groups, b)]
    return torch.cat([*products, a.new_zeros(len(a) - groups[-1].stop, b.shape[2])])


# The shapes as they are stored, for n grouped rows, and which operands are then transposed.
GROUPED_FORMS = {
    "2d by 3d": lambda n: ((n, 16), (3, 16, 8), False, False),
    "2d by transposed 3d": lambda n: ((n, 16), (3, 24, 16), False, True),
    "3d by 2d": lambda n: ((3, 8, 16), (n, 16), False, True),
    "2d by 2d": lambda n: ((n, 16), (n, 8), True, False),
    "3d by 3d": lambda n: ((3, n, 16), (3, 16, 8), False, False),
}


def results_of(function, a, b, ends):
    a, b = (x.detach().requires_grad_() for x in (a, b))
    product = function(a, b, ends)
    return product, *torch.autograd.grad(
        product, (a, b), torch.arange(product.numel()).view(product.shape).to(product) % 3
    )


@pytest.mark.parametrize("form", GROUPED_FORMS)
@pytest.mark.parametrize("setting", ["static", "dynamic checkpoint", "autocast"])
def test_grouped_mm(target, form, setting):
    """Small integers multiply exactly. One group is empty, and the last rows belong to none."""
    *_, turns_a, turns_b = GROUPED_FORMS[form](0)

    def multiply_with(product):
        def function(a, b, ends):
            a, b = a.mT if turns_a else a, b.mT if turns_b else b
            return product(a, b, None if form == "3d by 3d" else ends)

        return function

    function = multiply_with(lambda a, b, ends: F.grouped_mm(a, b, offs=ends))
    by_hand = multiply_with(lambda a, b, ends: a @ b if ends is None else grouped_by_hand(a, b, ends))
    is_dynamic = setting == "dynamic checkpoint"
    compiled = target.compile(in_a_checkpoint(function) if is_dynamic else function, dynamic=is_dynamic)
    for rows, ends in [(32, [5, 5, 27]), (40, [0, 33, 40])][: 1 + is_dynamic]:
        a, b = (target.randint(-2, 3, *shape).bfloat16() for shape in GROUPED_FORMS[form](rows)[:2])
        ends = target.tensor(ends, torch.int32)
        with torch.autocast(target.device, torch.bfloat16, enabled=setting == "autocast"):
            got = results_of(compiled, a, b, ends)
        torch.testing.assert_close(got, results_of(by_hand, a, b, ends), rtol=0, atol=0)


def test_grouped_mm_has_eagers_layouts_and_copies_no_weights(native):
    def function(rows, weights, ends):
        return F.grouped_mm(rows, weights.mT, offs=ends)

    rows, weights = native.randn(24, 16, dtype=torch.bfloat16), native.randn(3, 8, 16, dtype=torch.bfloat16)
    ends, compiled = native.tensor([8, 16, 24], torch.int32), native.compile(function)
    native.check(function, rows, weights, ends, compiled=compiled, tolerance={"rtol": 1e-2, "atol": 1e-2})
    product = compiled(rows, weights, ends)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as seen:
        product.backward(torch.ones_like(product))
    copied = [event.input_shapes[0] for event in seen.events() if event.name == "aten::copy_"]
    assert not [shape for shape in copied if len(shape) == 3]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_the_grouped_product_of_transformers_with_unaligned_sizes(target, dtype):
    pytest.importorskip("transformers.integrations.moe")

    def function(rows, matrices, ends):
        return torch.ops.transformers.grouped_mm_fallback(rows[:, 1:], matrices, ends)

    rows, matrices = (
        target.randint(-2, 3, *shape).to(dtype).requires_grad_() for shape in ((9, 6), (3, 5, 7))
    )
    target.check(function, rows, matrices, target.tensor([2, 2, 7]), tolerance={"rtol": 0, "atol": 0})


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"scale_factor": 2.0}, marks=pytest.mark.long),
        {"scale_factor": 1.5},
        pytest.param({"scale_factor": 1.1, "mode": "nearest-exact"}, marks=pytest.mark.long),
        {"scale_factor": (0.5, 2.5), "mode": "bilinear"},
        pytest.param(
            {"scale_factor": 1 / 3, "mode": "bicubic", "align_corners": True}, marks=pytest.mark.long
        ),
        pytest.param({"scale_factor": 0.75, "mode": "bilinear", "antialias": True}, marks=pytest.mark.long),
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_interpolation_by_a_factor_with_changing_sizes(native, settings):
    def function(x):
        y = F.interpolate(x, **settings).sin()
        return F.interpolate(y, scale_factor=1.5, mode="bilinear", recompute_scale_factor=True) * 2

    compiled = native.compile(function, dynamic=True)
    for sides in ((12, 14), (30, 21), (19, 20)):
        native.check(function, native.randn(2, 3, *sides), compiled=compiled)
    assert len(fusionbackend.reports()) == 1


def test_a_factor_whose_products_round_below_a_whole_number_falls_back(cpu):
    def function(x):
        return F.interpolate(x, scale_factor=0.29)

    compiled = cpu.compile(function, dynamic=True, strict=False)
    for length in (50, 100):
        cpu.check(function, cpu.randn(2, 3, length), compiled=compiled)
    assert only_graph().fallbacks
