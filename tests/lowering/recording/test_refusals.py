"""Calls that eager refuses, although Dynamo's fake tensors let them through."""

import re

import pytest
import torch
import torch.nn.functional as F

import fusionbackend

# Each takes a matrix of 3 x 4 floats, and three labels.
REFUSED = {
    "ids in floats": lambda x, i: F.embedding(i.float(), x),
    "an index in floats": lambda x, i: x.index_select(0, i.float()),
    "a write at floats": lambda x, i: x.index_put((i.float(),), x),
    "a short index": lambda x, i: x.index_fill(0, i.int(), 1),
    "short labels": lambda x, i: F.cross_entropy(x, i.int()),
    "class weights of another dtype": lambda x, i: F.nll_loss(x, i, x[0].bfloat16()),
    "values of another dtype": lambda x, i: x.clone().index_put_((i,), x.bfloat16()),
    "slices of another dtype": lambda x, i: x.bfloat16().index_add_(0, i, x),
    "narrow slices": lambda x, i: x.index_add(0, i, x[:, :1]),
    "a vector for a matrix": lambda x, i: x.index_copy(0, i, x[0]),
    "a row for a slice": lambda x, i: x.slice_scatter(x[:1, :2], 1, 0, 2),
    "a matrix for a row": lambda x, i: x.select_scatter(x[:1], 0, 1),
    "a narrower norm": lambda x, i: F.layer_norm(x, (4,), x[0].bfloat16()),
    "a wider norm": lambda x, i: F.group_norm(x, 2, x[0].double(), x[1].double()),
    "gelu of integers": lambda x, i: F.gelu(i),
    "variance of integers": lambda x, i: i.var(),
    "decimals of integers": lambda x, i: i.round(decimals=1),
    "logistic targets in integers": lambda x, i: F.binary_cross_entropy_with_logits(x, x.long()),
    "weights wider than the loss": lambda x, i: F.binary_cross_entropy_with_logits(x[0], x[1], x),
    "targets wider than the loss": lambda x, i: torch.ops.aten.soft_margin_loss(x[0], x),
    "an addend of three dimensions": lambda x, i: torch.addmm(x[None], x[:, :3], x),
    "a cross of two dtypes": lambda x, i: torch.linalg.cross(x[:, 0], x[:, 1].double()),
    "sorting a missing dimension": lambda x, i: i.sort(1),
    "an empty range": lambda x, i: x.clone().uniform_(3, -1),
    "complex parts of two dtypes": lambda x, i: torch.view_as_real(torch.complex(x, x.double())),
}


def operands():
    return torch.randn(3, 4), torch.tensor([2, 0, 1])


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("function", REFUSED.values(), ids=REFUSED)
def test_eagers_error_is_raised(function, dynamic):
    # Newer fake kernels refuse some of these themselves, and Dynamo then raises before any backend runs.
    with pytest.raises((RuntimeError, IndexError)) as eager:
        torch.compile(function, backend="eager", dynamic=dynamic)(*operands())
    torch.compiler.reset()
    first_line = str(eager.value).splitlines()[0]
    with pytest.raises(eager.type, match=re.escape(first_line)):
        torch.compile(function, backend="fusionbackend", dynamic=dynamic)(*operands())


def test_the_report_names_the_argument():
    with pytest.raises(RuntimeError):
        torch.compile(REFUSED["short labels"], backend="fusionbackend")(*operands())
    (fallback,) = fusionbackend.reports()[0].fallbacks
    assert "`target` in torch.int32, which eager refuses" in fallback.detail


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_what_eager_accepts_still_compiles(cpu, dynamic):
    def function(x, i):
        return [
            F.embedding(i.int(), x),
            F.layer_norm(x.bfloat16(), (4,), x[0], x[1]),
            F.binary_cross_entropy_with_logits(x, x.sigmoid(), x[0], pos_weight=x[:, :1]),
            x.index_add(0, i[:1].int(), x[:1]),
            x.index_put((i,), x[0]),
            x.slice_scatter(x[:1], 0, 2),
            x.select_scatter(x[:, 0], 1, -1),
            x.sort(-2).values,
            i.round(),
        ]

    compiled = cpu.compile(function, dynamic=dynamic)
    x, i = operands()
    torch.testing.assert_close(compiled(x, i), function(x, i))
