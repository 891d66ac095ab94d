"""Merged and accumulating matmuls give eager's results with fewer kernels and bytes."""

import pytest
import torch
import torch.nn.functional as F
from harness import only_graph

from fusionbackend.lowering.transforms import siblings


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
