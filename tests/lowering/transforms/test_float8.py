"""The `fp8` switch: its numbers, what it keeps and fuses, and which layers it takes."""

import copy
import functools
import warnings
from unittest import mock

import pytest
import rows
import torch
import torch.nn.functional as F
from float8 import RECIPES, by_hand, distances, passes, products, results_of, told
from harness import kernel_counts, needs, only_graph
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusionbackend
from fusionbackend.compiling import float8 as switch
from fusionbackend.executors.triton.codegen import formulas
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.transforms.float8 import products as expansion
from fusionbackend.lowering.transforms.rows import skipping
from fusionbackend.runtime.boundary import CompiledSubgraph

BF16 = torch.bfloat16
EACH_RECIPE = pytest.mark.parametrize("recipe", RECIPES)
ROW_IF_LONG = pytest.mark.parametrize("recipe", ["tensor", pytest.param("row", marks=pytest.mark.long)])
small = pytest.mark.usefixtures("any_width")
# Rounding to FP8 costs each result 0.035 or more. Rounding it to bfloat16 costs a tenth of this.
CLOSE = 0.012
IN_FP8 = "in FP8 by the tensor recipe, emulated on the CPU"


class Block(nn.Module):
    def __init__(self, width=32, hidden=48):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.RMSNorm(width),
            nn.Linear(width, hidden),
            nn.Linear(hidden, width, False),
        )

    def forward(self, x):
        return x + self.down(F.silu(self.up(self.norm(x))))


class Gated(nn.Module):
    def __init__(self, width=32, hidden=64):
        super().__init__()
        self.norm, self.down = nn.RMSNorm(width), nn.Linear(hidden, width, False)
        self.gate, self.up = (nn.Linear(width, hidden, False) for _ in range(2))

    def forward(self, x):
        normed = self.norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def leaves_of(model, *inputs):
    return [x for x in (*inputs, *model.parameters()) if x.requires_grad]


def assert_like_by_hand(compiled, function, recipe, leaves, *arguments):
    want = results_of(function, leaves, *arguments, inside=lambda: by_hand(recipe))
    got = results_of(compiled, leaves, *arguments)
    assert [(x.dtype, x.stride()) for x in got] == [
        (x.dtype, y.stride()) for x, y in zip(want, [want[0], *leaves])
    ]
    assert distances(got, want).max() < CLOSE


def assert_as_accurate_as_by_hand(compiled, function, recipe, leaves, *arguments):
    """Where last bits differ, some roundings fall the other way, and only the errors can be compared."""
    exact = results_of(function, leaves, *arguments)
    allowed = distances(results_of(function, leaves, *arguments, inside=lambda: by_hand(recipe)), exact)
    errors = distances(results_of(compiled, leaves, *arguments), exact)
    assert (errors < 1.5 * allowed + 0.004).all() and errors.max() > 0.03, (errors, allowed)


@small
@pytest.mark.parametrize(
    ("recipe", "dtype"), [("tensor", BF16), ("tensor", torch.float32), ("row", BF16), ("row", torch.float16)]
)
def test_a_layer_and_both_gradients_run_in_fp8(triton, recipe, dtype):
    layer, x = nn.Linear(32, 48).to(triton.device, dtype), triton.randn(2, 24, 32, dtype=dtype)
    assert_like_by_hand(triton.compile(layer, fp8=recipe), layer, recipe, leaves_of(layer, x), x)
    assert products() == [(1, 0), (2, 0)]


@small
@ROW_IF_LONG
def test_any_number_of_tokens(triton, recipe):
    layer = nn.Linear(32, 16, bias=False).to(triton.device, BF16)
    compiled = triton.compile(layer, fp8=recipe, dynamic=None)
    for tokens in (7, 45, 32, 2, 1):
        x = triton.randn(tokens, 32, dtype=BF16)
        assert_like_by_hand(compiled, layer, recipe, leaves_of(layer, x), x)
    assert products() == [(1, 0), (2, 0)] * 3


@small
@pytest.mark.long
@EACH_RECIPE
def test_maxima_of_long_rows_and_columns_are_taken_in_parts(triton, recipe):
    def scaled(x, weight):
        return F.linear(x * 2, weight)

    for tokens, width in ((1031, 32), (16, 4352)):
        x, weight = (triton.randn(count, width, dtype=BF16) for count in (tokens, 16))
        assert_like_by_hand(triton.compile(scaled, fp8=recipe), scaled, recipe, [x, weight], x, weight)


@pytest.mark.gpu
@small
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize("sizes", [(16, 16, 32), (100, 80, 176), (512, 384, 1024)], ids=str)
def test_both_layouts_are_right_for_every_tile(dtype, sizes):
    tokens, width, outputs = sizes
    x, weight = (
        torch.randn(n, width, device="cuda", dtype=dtype, requires_grad=True) for n in (tokens, outputs)
    )

    def twice(x, weight):
        """In a checkpoint, one kernel stores the weight both ways."""
        return checkpoint(lambda: F.linear(x, weight).relu(), use_reentrant=False)

    compiled = torch.compile(twice, backend="fusionbackend", options={"fp8": True, "strict": True})
    got = results_of(compiled, [x, weight], x, weight)
    want = results_of(twice, [x, weight], x, weight, inside=lambda: by_hand("tensor"))
    assert distances(got, want).max() < 2 * CLOSE


@small
def test_operands_lie_as_the_library_wants_without_a_copy_by_torch(triton, monkeypatch):
    def multiply(a, b, *others, is_fast, out):
        assert a.is_contiguous() and b.T.is_contiguous() and out.is_contiguous()
        assert not (b.shape[0] % 16 or b.shape[1] % 16)
        calls.append(out.shape)
        return real(a, b, *others, is_fast=is_fast, out=out)

    calls, real = [], P.multiply_scaled
    monkeypatch.setattr(P, "multiply_scaled", multiply)
    monkeypatch.setattr("fusionbackend.executors.torch.float8.with_strides", None)
    monkeypatch.setattr(
        fusionbackend.extend, "is_extended", lambda: True
    )  # The cache could not hold `multiply`.
    # This weight lies as those of GPT-2 do, and the input in columns.
    weight, x = triton.randn(32, 48, dtype=BF16), triton.randn(32, 21, dtype=BF16)
    got = results_of(triton.compile(lambda: x.T @ weight, fp8=True), [x, weight])
    want = results_of(lambda: F.linear(x.T, weight.T), [x, weight], inside=lambda: by_hand("tensor"))
    assert distances(got, want).max() < CLOSE and len(calls) == 3


@small
@ROW_IF_LONG
def test_siblings_share_one_product(triton, recipe):
    model, x = Gated().to(triton.device, BF16), triton.randn(48, 32, dtype=BF16)
    assert_as_accurate_as_by_hand(triton.compile(model, fp8=recipe), model, recipe, leaves_of(model, x), x)
    assert products() == [(2, 0), (4, 0)]


@small
def test_maxima_and_transposes_join_the_kernels_around_them(triton, unpacked):
    model, x = Block().to(triton.device, BF16), triton.randn(64, 32, dtype=BF16)
    triton.compile(model, fp8=True)(x).backward(torch.ones_like(x))
    # Each matrix takes a kernel for its scale and one for its cast, in one layout or both. Only the weights
    # and the given cotangent need a third to find their maxima.
    assert kernel_counts() == [13, 13]


@small
@pytest.mark.parametrize(
    ("case", "kept"), [("trained", 256 * 64), ("frozen", 0), ("autocast", (256 + 128) * 64)]
)
def test_backward_keeps_one_byte_of_each_element_that_it_needs(native, case, kept):
    """Under autocast eager keeps a copy of the weight, so the weight itself may change before backward."""
    layer = nn.Linear(64, 128, bias=False).to(native.device).requires_grad_(case != "frozen")
    with torch.autocast(native.device, BF16, enabled=case == "autocast"):
        native.compile(lambda x: layer(x * 2), fp8=True)(native.randn(256, 64))
    assert 0 < only_graph().subgraphs[0].saved_bytes - kept <= 16


@small
@EACH_RECIPE
def test_autocast_gives_float32_gradients(native, recipe):
    def run(x):
        with torch.autocast(native.device, BF16):
            return layer(x)

    layer, x = nn.Linear(32, 48).to(native.device), native.randn(48, 32, dtype=BF16)
    assert_like_by_hand(native.compile(run, fp8=recipe), run, recipe, leaves_of(layer, x), x)


@small
@EACH_RECIPE
def test_a_checkpoint_keeps_only_scales_and_changes_no_gradient(native, recipe):
    model, x = Block().to(native.device), native.randn(64, 32)
    want = results_of(native.compile(model, fp8=recipe), leaves_of(model, x), x)
    compiled = native.compile(lambda x: checkpoint(model, x, use_reentrant=False), fp8=recipe)
    assert distances(results_of(compiled, leaves_of(model, x), x), want).max() < 1e-3
    scales = 4 if recipe == "tensor" else 2 * 64 + 48 + 32
    assert fusionbackend.reports()[1].subgraphs[0].saved_bytes <= 8 * scales
    assert products()[2:] == [(2, 0), (5, 0)]
    if native.device == "cpu":  # There each maximum is a region. One of scales alone follows an `lt`.
        counts = ({x.name: x.count for x in passes()[i].regions} for i in (1, 3))
        plain, again = (each["amax"] - each.get("lt", 0) for each in counts)
        assert plain == again > 0


@small
def test_lora_runs_its_frozen_weight_in_fp8_and_keeps_its_adapters(triton):
    def adapted(x):
        return (F.linear(x, weight) + F.linear(F.linear(x.float(), down), up) * 2).to(BF16)

    weight, x = triton.randn(64, 64, dtype=BF16, grad=False), triton.randn(64, 64, dtype=BF16)
    down, up = triton.randn(4, 64), triton.randn(64, 4)
    assert_like_by_hand(triton.compile(adapted, fp8=True), adapted, "tensor", [x, down, up], x)
    assert [count for count, _ in products()] == [1, 1]
    assert any("as those of routers and adapters do" in line for line in told())


@small
def test_gradients_accumulate(native, monkeypatch):
    monkeypatch.setattr("fusionbackend.runtime.accumulation.LEAST_BYTES", 0)
    model, batches = Gated().to(native.device), [native.randn(24, 32) for _ in range(3)]
    compiled = native.compile(model, fp8=True, add_into_grad=True)
    each = [torch.autograd.grad(compiled(x).square().sum(), list(model.parameters())) for x in batches]
    for x in batches:
        compiled(x).square().sum().backward()
    assert distances([x.grad for x in model.parameters()], map(sum, zip(*each))).max() < 1e-6
    assert "adding_backward" in [each.name for each in passes()]


@small
@EACH_RECIPE
@pytest.mark.parametrize("form", ["logits", "loss", "checkpoint"])
def test_skipped_rows(native, monkeypatch, recipe, form):
    def loss_of(x, labels):
        hidden = checkpoint(model, x, use_reentrant=False) if form == "checkpoint" else model(x)
        logits = F.linear(hidden, head)
        loss = F.cross_entropy(logits, labels)
        return (loss,) if form == "loss" else (loss, logits)

    monkeypatch.setattr(skipping, "_ON_CPU", (2, 1))
    monkeypatch.setattr(skipping, "_ON_GPU", (8, 1))
    model, head, x = Block().to(native.device), native.randn(23, 32), native.randn(96, 32)
    labels = native.randint(0, 23, 96).masked_fill(torch.arange(96, device=native.device) % 5 > 0, -100)
    compiled = native.compile(loss_of, fp8=recipe, skip_rows=True)
    functions = (lambda *given, f=f: f(*given)[0] for f in (compiled, loss_of))
    assert_as_accurate_as_by_hand(*functions, recipe, leaves_of(model, x, head), x, labels)
    assert max(rows.skipped()) > 0.5
    assert products() == [(2, 1), (4 + (form == "checkpoint"), 2)]


@small
def test_repeated_regions_and_second_derivatives(native):
    def penalty(function):
        (slope,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [model.up.weight, model.down.weight])

    model, x = Block().to(native.device), native.randn(21, 32)
    assert 0.01 < distances(penalty(native.compile(model, fp8=True)), penalty(model)).max() < 0.15
    assert not any(plain for _, plain in products())

    fusionbackend.clear_reports()
    region = torch.compiler.nested_compile_region(lambda x: model(x))
    compiled = native.compile(lambda x: region(region(x)), fp8=True)
    assert_as_accurate_as_by_hand(compiled, lambda x: model(model(x)), "tensor", leaves_of(model, x), x)


@small
@EACH_RECIPE
def test_zeros_and_values_of_any_size(thorough, recipe):
    compiled = thorough.compile(F.linear, fp8=recipe)

    def run(function, sizes):
        leaves = [(x * size).requires_grad_() for x, size in zip(given[:2], sizes)]
        out = function(*leaves)
        return [out.detach(), *torch.autograd.grad(out, leaves, given[2] * sizes[2])]

    given = [
        thorough.randn(*shape, dtype=BF16, grad=False).clamp(-1, 1)
        for shape in ((16, 32), (16, 32), (16, 16))
    ]
    top = torch.finfo(BF16).max
    for sizes in [(top, 1e-8, 1e-8), (1e-8, top, 1e-8), (1e-8, 1e-8, top), (1e-25, 1e10, 1e3)]:
        assert distances(run(compiled, sizes), run(F.linear, sizes)).max() < 0.1, sizes
    for sizes in [(0, 1, 1), (1, 0, 1), (1, 1, 0), (0, 0, 0), (0, top, 0)]:
        for got, want in zip(run(compiled, sizes), run(F.linear, sizes)):
            assert got.isfinite().all() and got.any() == want.any(), sizes


@small
@EACH_RECIPE
def test_no_infinity_or_nan_is_hidden(thorough, recipe):
    compiled = thorough.compile(F.linear, fp8=recipe)
    for position in range(3):
        for bad in (float("nan"), float("inf"), -float("inf")):
            x, weight, g = given = [thorough.randn(16, 16, dtype=BF16, grad=False) for _ in range(3)]
            given[position][3, 5] = bad
            leaves = [x.requires_grad_(), weight.requires_grad_()]
            outs = [function(*leaves) for function in (compiled, F.linear)]
            for got, want in zip(*([out, *torch.autograd.grad(out, leaves, g)] for out in outs)):
                assert not (got.isfinite() & ~want.isfinite()).any(), (position, bad)
                assert got.isfinite().all() == want.isfinite().all(), (position, bad)


@small
def test_scales_for_rows_keep_small_rows_beside_an_outlier(native):
    weight, x = native.randn(32, 32, grad=False), native.randn(16, 32, grad=False)
    x[0] *= 1e6
    tensor, row = (native.compile(F.linear, fp8=recipe)(x, weight)[1:] for recipe in RECIPES)
    errors = distances([tensor, row], [F.linear(x, weight)[1:]] * 2)
    assert errors[0] > 0.5 and errors[1] < 0.05


@small
def test_the_switches_are_part_of_the_caches_key(cpu):
    model, x = Block(), cpu.randn(16, 32)
    settings = [
        {},
        {"fp8": "tensor"},
        {"fp8": "row"},
        {"fp8": "tensor", "fp8_exclude": "up"},
        {"fp8": "tensor"},
    ]
    outs = []
    for options in settings:
        torch._dynamo.reset()
        outs.append(cpu.compile(model, **options)(x))
    assert [each.cached for each in passes()] == [False] * 4 + [True]
    assert len({out.sum().item() for out in outs}) == 4 and torch.equal(outs[1], outs[4])
    assert passes()[4].rewrites == passes()[1].rewrites != []


@small
def test_modules_are_left_out_by_name(cpu):
    model = nn.ModuleDict({"layers": nn.ModuleList(Gated() for _ in range(4))})
    run = functools.partial(functools.reduce, lambda x, layer: layer(x))
    cpu.compile(lambda x: run(model["layers"], x), fp8=True, fp8_exclude="layers.1,u*,ate")(cpu.randn(16, 32))
    assert told() == [
        f"{IN_FP8}: model.layers.{{0,2,3}}.gate, model.layers.{{0,2,3}}.down",
        "not in FP8, since fp8_exclude has 'u*': model.layers.{0,2,3}.up",
        "not in FP8, since fp8_exclude has 'layers.1': "
        "model.layers.1.gate, model.layers.1.up, model.layers.1.down",
    ]
    assert products() == [(6, 6)]


def choice_for(monkeypatch, function, *shapes, dtype=BF16):
    """What the report says of real sizes. Nothing runs, so their memory is never touched."""
    monkeypatch.setattr(CompiledSubgraph, "__call__", mock.Mock(side_effect=InterruptedError))
    given = [torch.empty(shape, dtype=dtype).requires_grad_() for shape in shapes]
    with pytest.raises(InterruptedError):
        torch.compile(
            function, backend="fusionbackend", dynamic=False, options={"fp8": True, "strict": True}
        )(*given)
    return told()


def two_layers(x, first, second):
    return F.linear(F.linear(x, first).relu(), second)


def with_adapter(x, weight, down, up):
    return F.linear(x, weight) + F.linear(F.linear(x, down), up) * 2


CHOICES = {
    "large": (F.linear, [(8192, 4096), (14336, 4096)], [IN_FP8]),
    "few tokens": (F.linear, [(64, 4096), (4096, 4096)], ["too small"]),
    "small": (F.linear, [(16384, 768), (768, 768)], ["too small"]),
    "small, before an activation": (F.linear, [(16384, 768), (3072, 768)], ["too small"]),
    "medium": (F.linear, [(2048, 2048), (8192, 2048)], [IN_FP8]),
    "medium with an adapter": (
        with_adapter,
        [(2048, 2048), (8192, 2048), (16, 2048), (8192, 16)],
        ["too small", "adapters"],
    ),
    "large with an adapter": (
        with_adapter,
        [(8192, 4096), (4096, 4096), (16, 4096), (4096, 16)],
        [IN_FP8, "adapters"],
    ),
    "router": (F.linear, [(8192, 4096), (256, 4096)], ["a side below 512"]),
    "odd": (F.linear, [(8192, 4096), (4100, 4096)], ["not a fixed multiple of 16"]),
    "attention": (lambda q, k: q @ k.mT, [(2, 4096, 4096)] * 2, ["not a linear layer"]),
    "scored": (
        lambda x, w: F.linear(x, w).log_softmax(-1)[:, 0],
        [(8192, 4096), (4096, 4096)],
        ["output head"],
    ),
    "returned": (two_layers, [(8192, 4096), (4096, 4096), (8192, 4096)], [IN_FP8, "output head"]),
    "vocabulary": (lambda x, w: F.linear(x, w).float(), [(8192, 4096), (32000, 4096)], ["output head"]),
    "tied": (lambda x, w: F.linear(w[x[:, 0].long()], w), [(8192, 1), (4096, 4096)], ["output head"]),
}


@pytest.mark.parametrize("case", CHOICES)
def test_the_report_tells_which_layers_run_in_fp8_and_why_others_do_not(monkeypatch, case):
    function, shapes, verdicts = CHOICES[case]
    lines = choice_for(monkeypatch, function, *shapes)
    assert len(lines) == len(verdicts) and all(map(str.__contains__, lines, verdicts)), lines


@small
def test_a_card_without_fp8_warns_once_and_keeps_its_precision(cpu, monkeypatch):
    monkeypatch.setattr(switch, "has_float8", lambda _: False)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA A100")
    switch._warn_once.cache_clear()
    model, x = Block(), cpu.randn(16, 32)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for function in (model, lambda x: model(x) * 2):
            torch.testing.assert_close(cpu.compile(function, fp8=True, strict=False)(x), function(x))
    (message,) = (str(each.message) for each in caught if "FP8" in str(each.message))
    assert "NVIDIA A100 has no FP8 matmuls" in message and products() == [(0, 2)] * 2
    with pytest.raises(Exception, match=r"StrictModeError: .*NVIDIA A100 has no FP8"):
        cpu.compile(model, fp8=True)(x)


def checks():
    return [check for graph in fusionbackend.reports() for part in graph.subgraphs for check in part.checks]


@small
@EACH_RECIPE
def test_check_takes_no_rounding_for_a_fault(native, recipe):
    model, x = Gated().to(native.device, BF16), native.randn(32, 32, dtype=BF16)
    compiled = native.compile(lambda x: checkpoint(model, x, use_reentrant=False), fp8=recipe, check=True)
    compiled(x).square().sum().backward()
    assert [(check.verdict, "FP8 emulated" in check.detail) for check in checks()] == [("ok", True)] * 2


@small
@pytest.mark.parametrize("fault", ["scale", "kernel"])
def test_check_finds_a_fault_beside_the_rounding(triton, monkeypatch, fault):
    if fault == "scale":
        product = expansion._product
        monkeypatch.setattr(expansion, "_product", lambda a, *x: product(a._replace(scale=a.scale * 1.3), *x))
    else:
        monkeypatch.setitem(formulas._FLOAT32, "sigmoid", "1.06 / (1.0 + tl.exp(-{0}))")
    layer, x = nn.Linear(32, 16).to(triton.device), triton.randn(16, 32)
    with pytest.warns(UserWarning, match="fault"):
        triton.compile(lambda x: layer(x.sigmoid()), fp8=True, check=True, strict=False)(x)
    assert [check.verdict for check in checks()] == ["fault"]


@pytest.mark.gpu
@small
def test_cuda_graphs_take_the_scales_of_each_call(native):
    model = Block().to(native.device, BF16)
    replayed, plain = (native.compile(copy.deepcopy(model), fp8=True, cudagraphs=x) for x in ("on", "off"))
    for size in (1, 100, 0.01, 5, 1):
        x = (native.randn(64, 32, dtype=BF16, grad=False) * size).requires_grad_()
        got, want = (results_of(each, leaves_of(each, x), x) for each in (replayed, plain))
        assert all(map(torch.equal, got, want))
    assert not any(each.without_graph for each in passes())


@pytest.mark.gpu
@needs("torchao")
@EACH_RECIPE
def test_large_layers_are_as_accurate_as_torchaos(recipe):
    """Only a GPU shows what its fast sums cost."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    with torch.device("cuda"):
        model, x = Gated(4096, 14336).to(BF16), torch.randn(16384, 4096, dtype=BF16, requires_grad=True)
    config = Float8LinearConfig.from_recipe_name(f"{recipe}wise")
    theirs, wide = (
        convert_to_float8_training(copy.deepcopy(model), config=config),
        copy.deepcopy(model).float(),
    )
    ours = torch.compile(model, backend="fusionbackend", options={"fp8": recipe, "strict": True})
    exact = results_of(lambda x: wide(x.float()).to(BF16), leaves_of(wide, x), x)
    errors = [distances(results_of(each, leaves_of(each, x), x), exact) for each in (ours, theirs)]
    print(f"{recipe}: our errors {errors[0]}, torchao's {errors[1]}")
    assert (errors[0] <= 1.1 * errors[1]).all() and products() == [(2, 0), (4, 0)]
