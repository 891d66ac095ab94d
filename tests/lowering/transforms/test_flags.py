"""Attention that is written out goes to a library if it only scales and masks in ways that flags can say."""

import math

import pytest
import torch
from harness import assert_as_accurate
from ir_programs import assert_same_values, build, index, names, nodes_of, tensor

import fusionbackend
from fusionbackend.executors.torch import TorchExecutor
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Context
from fusionbackend.lowering.symbolic.sizes import symbol
from fusionbackend.lowering.transforms.attention.flags import flag_plain_scores
from fusionbackend.lowering.transforms.attention.scoring import Scorer


def causal(scores, *_):
    return P.where(P.ge(P.positions(scores, 2), P.positions(scores, 3)), scores, -math.inf)


def in_window(scores, *_):
    return P.where(P.lt(P.positions(scores, 2) - P.positions(scores, 3), 5), causal(scores), -math.inf)


def in_documents(scores, document):
    rows, columns = (P.reshape(document, shape=shape) for shape in ((1, 1, 70, 1), (1, 1, 1, 70)))
    return P.where(P.eq(rows, columns), causal(scores), -math.inf)


def flagged(change, length=70, takes_flags=True, may_assume=True, results=lambda x: x.out, **settings):
    context = Context(may_assume=may_assume, takes_flags=lambda node: takes_flags)

    def attend(q, k, v, document):
        scorer = Scorer(q.builder, context)
        return results(scorer.attend(q, k, v, lambda scores: change(scores, document), **settings))

    program = build(attend, *[tensor(1, 2, length, 8, dtype=torch.float32)] * 3, index(1, length))
    return flag_plain_scores(program, context)


@pytest.mark.parametrize(
    ("change", "flags"),
    [
        (lambda x, _: x, (False, None, 1)),
        (lambda x, _: causal(0.5 * x / 4), (True, None, 0.125)),
        (lambda x, _: in_window(x * 0.25), (True, 5, 0.25)),
    ],
)
def test_scales_and_masks_become_flags(change, flags):
    after = flagged(change)
    (node,) = nodes_of(after, P.attention)
    assert names(after) == ["attention"]
    assert tuple(node.params[name] for name in ("causal", "window", "scale")) == flags

    def written(q, k, v, _):
        q, k, v = (P.reshape(x, shape=(2, 70, 8)) for x in (q, k, v))
        scores = change(P.reshape(P.matmul(q, P.transpose(k)), shape=(1, 2, 70, 70)), None)
        peak, total = P.peak_and_total(scores, (3,))
        weights = P.reshape(P.exp_below(scores, peak) / total, shape=(2, 70, 70))
        return P.reshape(P.matmul(weights, v), shape=(1, 2, 70, 8))

    assert_same_values(build(written, *(x.type for x in after.inputs)), after)


def test_documents_are_assumed_to_be_one_where_that_is_allowed():
    assert {"attention", "assumption"} <= set(names(flagged(in_documents)))
    assert "attention" not in names(flagged(in_documents, may_assume=False))


@pytest.mark.parametrize(
    "settings",
    [
        {"change": lambda x, _: causal(P.tanh(x))},
        {"change": lambda x, _: causal(x * -1)},
        {"change": lambda x, _: P.where(P.ne(P.positions(x, 2), P.positions(x, 3)), x, -math.inf)},
        {"change": causal, "takes_flags": False},
        {"change": causal, "length": symbol("s", 70, 2)},
        {"change": causal, "results": lambda x: [x.out, x.total]},
    ],
    ids=["cap", "negative scale", "holes", "no library", "changing length", "statistics"],
)
def test_anything_else_stays_with_the_generated_kernels(settings):
    assert "attention" not in names(flagged(**settings))


def test_grouped_heads_in_a_window_train_and_keep_their_second_derivative(triton, monkeypatch):
    monkeypatch.setattr(TorchExecutor, "takes_flags", triton.device == "cpu")

    def attend(q, k, v):
        at = torch.arange(128, device=q.device)
        k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
        hidden = (at > at[:, None]) | (at <= at[:, None] - 50)
        return (q @ k.mT / 8).masked_fill(hidden, -math.inf).softmax(-1) @ v

    def derivatives(function, operands):
        out = function(*operands)
        plain = torch.autograd.grad(out.square().sum(), operands, retain_graph=True)
        first = torch.autograd.grad(out.square().sum(), operands, create_graph=True)
        second = torch.autograd.grad(sum(x.float().square().mean() for x in first), operands)
        return dict(enumerate([out, *plain, *first, *second]))

    operands = [triton.randn(1, heads, 128, 64, dtype=torch.bfloat16) for heads in (2, 1, 1)]
    wide = [x.detach().double().requires_grad_() for x in operands]
    runs = ((triton.compile(attend), operands), (attend, operands), (attend, wide))
    assert_as_accurate(*(derivatives(*run) for run in runs))
    (forward, *_) = fusionbackend.reports()[0].subgraphs[0].passes
    assert "attention" in [region.name for region in forward.regions]
