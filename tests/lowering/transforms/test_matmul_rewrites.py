"""Merged, accumulating and chunked matmuls give eager's results with fewer kernels and bytes."""

import pytest
import torch
import torch.nn.functional as F
from harness import only_graph, peak_bytes

from fusionbackend.lowering.transforms import chunked_loss, siblings


def launches(name):
    passes = only_graph().subgraphs[0].passes
    return [sum(region.count for region in each.regions if name in region.primitives) for each in passes]


def projections(x, *weights):
    q, k, v = (F.linear(x, weight, bias) for weight, bias in zip(weights[:3], weights[3:] or [None] * 3))
    return q.sin(), k.cos(), v * k


def projection_operands(target, bias=True, dtype=torch.float32):
    shapes = [(2, 5, 16), (24, 16), (8, 16), (8, 16), *[(24,), (8,), (8,)] * bias]
    return [target.randn(*shape, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_siblings_become_one_matmul(fuser, bias, dynamic):
    x, *weights = projection_operands(fuser, bias)
    weights = list(map(torch.nn.Parameter, weights))
    compiled = fuser.compile(projections, dynamic=dynamic)
    got, want = (
        (outputs, torch.autograd.grad(outputs, [x, *weights], outputs))
        for outputs in (compiled(x, *weights), projections(x, *weights))
    )
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-3)
    assert all(gradient.is_contiguous() for gradient in got[1])
    assert launches("matmul") == [1, 2]


def test_a_sibling_without_a_cotangent_gets_no_gradient(fuser):
    operands = projection_operands(fuser)
    got, want = (
        torch.autograd.grad(call(*operands)[1].sum(), operands, allow_unused=True)
        for call in (fuser.compile(projections), projections)
    )
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert [gradient is None for gradient in got] == [False, True, False, True, True, False, True]


def test_frozen_weights_are_not_merged_with_trained_ones(fuser):
    operands = projection_operands(fuser, bias=False)
    operands[1].requires_grad_(False)
    fuser.check(projections, *operands, tolerance={"rtol": 1e-4, "atol": 1e-3})
    assert launches("matmul")[0] == 2


def test_siblings_under_autocast_get_float32_gradients_from_the_matmul(triton):
    def function(*operands):
        with torch.autocast(triton.device, torch.bfloat16):
            return projections(*operands)

    operands = projection_operands(triton, bias=False)
    triton.check_accuracy(function, *operands)
    assert launches("matmul") == [1, 2]
    assert only_graph().subgraphs[0].passes[1].launches("triton") == 1


@pytest.mark.parametrize("count", [2, 6])
def test_a_sum_of_matmuls_is_taken_in_the_matmuls(target, monkeypatch, count):
    monkeypatch.setattr(siblings, "_MATMUL_BYTES", 0)
    operands = [target.randn(*shape, dtype=torch.bfloat16) for shape in [(9, 16), *[(16, 8)] * count]]
    target.check_accuracy(lambda x, *weights: [x @ weight for weight in weights], *operands)
    assert (launches("matmul"), launches("add")) == ([count, 2 * count], [0, 0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tied_embedding_adds_its_rows_to_the_heads_gradient(triton, tmp_path, dtype):
    function = lambda table, ids: F.linear(F.embedding(ids, table).tanh(), table)  # noqa: E731
    operands = triton.randn(300, 16, dtype=dtype), triton.randint(0, 9, 2, 20)
    (triton.check if dtype is torch.float32 else triton.check_accuracy)(
        function,
        *operands,
        dump=tmp_path,
        **({"tolerance": {"rtol": 1e-4, "atol": 1e-2}} if dtype is torch.float32 else {}),
    )
    assert next(tmp_path.rglob("backward1_run.py")).read_text().count("((300, 16), (16, 1), ") == 1


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_loss, "SMALLEST_BYTES", 0)
    monkeypatch.setattr(chunked_loss, "COLUMN_MULTIPLE", 8)


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


LOSSES = {
    "plain": lambda z, y: F.cross_entropy(wide(z).flatten(0, 1), y.flatten()),
    "low precision": lambda z, y: F.cross_entropy(z.flatten(0, 1), y.flatten(), reduction="sum"),
    "shifted": lambda z, y: F.cross_entropy(
        wide(z[:, :-1]).flatten(0, 1), y[:, 1:].flatten(), reduction="none"
    ),
    "capped": lambda z, y: F.cross_entropy(wide((z / 3).tanh() * 3).flatten(0, 1), y.flatten()),
}


def head_operands(target, dtype, length=20):
    labels = target.randint(0, 123, 2, length)
    labels[0, :3] = target.tensor([122, -100, 0])
    return *(target.randn(*shape, dtype=dtype) for shape in ((2, length, 8), (123, 8), (123,))), labels


@pytest.mark.parametrize("loss", LOSSES)
def test_a_head_and_its_loss_run_in_chunks(triton, small_chunks, loss):
    function = lambda x, w, b, y: LOSSES[loss](F.linear(x, w, b), y)  # noqa: E731
    triton.check_accuracy(function, *head_operands(triton, torch.bfloat16))
    assert launches("matmul")[0] == 8
    assert only_graph().subgraphs[0].saved_bytes < 40 * 123 * 2 / 2


def test_chunks_with_symbolic_rows_and_a_tied_weight(native, small_chunks):
    table = torch.nn.Parameter(native.randn(123, 8))
    function = lambda y: LOSSES["plain"](F.linear(F.embedding(y.clamp(min=0), table), table), y)  # noqa: E731
    compiled = native.compile(function, dynamic=True)
    for length in (20, 7):
        labels = head_operands(native, torch.float32, length)[-1]
        got, want = (
            (loss, torch.autograd.grad(loss, table)) for loss in (compiled(labels), function(labels))
        )
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
    assert launches("matmul")[0] == 8


@pytest.mark.parametrize(
    "function",
    [
        lambda z, y: (LOSSES["plain"](z, y), z),
        lambda z, y: (LOSSES["plain"](z, y), z.argmax(-1)),
        lambda z, y: F.cross_entropy(z.flatten(0, 1), y.flatten(), label_smoothing=0.1),
    ],
)
def test_logits_with_another_use_stay_whole(cpu, small_chunks, function):
    cpu.check(lambda x, w, b, y: function(F.linear(x, w, b), y), *head_operands(cpu, torch.float32))
    assert launches("matmul")[0] == 1


def test_a_label_out_of_range_fails_in_chunks_too(cpu, small_chunks):
    *operands, labels = head_operands(cpu, torch.float32)
    labels[1, 1] = 123
    with pytest.raises(IndexError):
        cpu.compile(lambda x, w, b, y: LOSSES["plain"](F.linear(x, w, b), y))(*operands, labels)


def test_the_full_logits_never_exist(triton, request):
    rows, width, classes = (8192, 256, 50257) if triton.device == "cuda" else (64, 2, 4001)
    if triton.device == "cpu":
        request.getfixturevalue("small_chunks")
    x, w = (triton.randn(count, width, dtype=torch.bfloat16) for count in (rows, classes))
    labels = triton.randint(0, classes, rows)
    function = lambda x, w: F.cross_entropy(wide(F.linear(x, w)), labels)  # noqa: E731
    compiled = triton.compile(function)
    for _ in range(3 if triton.device == "cuda" else 1):
        triton.check_accuracy(function, x, w, compiled=compiled)
    peak = peak_bytes(lambda: torch.autograd.grad(compiled(x, w), (x, w)), triton.device)
    assert peak < rows * classes * 2 / 2
