"""Runs one stage by itself, and builds programs that the stages rewrite."""

import functools
import operator

import pytest
import torch
from ir_programs import S, attend, build, index, tensor

from fusionbackend.lowering import prims as P
from fusionbackend.lowering import transforms
from fusionbackend.lowering.ir import Recompute, Scope
from fusionbackend.lowering.ir.stages import Context
from fusionbackend.lowering.ir.verify import verify
from fusionbackend.lowering.symbolic.arithmetic import row_major_strides
from fusionbackend.lowering.symbolic.sizes import symbol

STAGES = dict(
    transforms.OPENING + transforms.BEFORE_DIFFERENTIATION + transforms.ON_FORWARD + transforms.ON_BACKWARD
)
CHECKPOINT = Scope("checkpoint", Recompute.ALL, spares_memory=True)


def staged(name, program, **context):
    after = STAGES[name](program, Context(**context))
    verify(after)
    return after


def cases(**named):
    return pytest.mark.parametrize("case", named.values(), ids=named)


def copied(x):
    return P.copy(x, strides=row_major_strides(x.shape))


def call(function, *operands):
    def body(*inputs):
        inputs[0].builder.scope = CHECKPOINT
        return function(*inputs)

    return operands[0].builder.apply(P.call, operands, {"body": build(body, *(x.type for x in operands))})


def heads(length=4, count=2):
    return tensor(2, count, length, 8)


def masked(shown, queries=4, keys=4, hidden=-torch.inf, **params):
    """`shown` takes the positions of the queries and of the keys, and one flag for each key."""

    def function(q, k, v, flags):
        scores = P.full_like(q, 0, (*q.shape[:3], keys))
        mask = P.broadcast_to(shown(P.positions(scores, 2), P.positions(scores, 3), flags), scores.shape)
        return attend(q, k, v, P.where(mask, scores, hidden), **params)[0]

    return build(function, heads(queries), heads(keys), heads(keys), tensor(2, 1, 1, keys, dtype=torch.bool))


def causal(query, key, flags):
    return P.ge(query, key)


def siblings(x, a, b):
    return P.matmul(x, a), P.matmul(x, b)


SIBLINGS = tensor(S, 4), tensor(4, 8), tensor(4, 6)


# The hint makes the logits large, and the tests run on a few rows.
ROWS = symbol("rows", 4096, 2)


def loss(also=lambda logits, peak: [], rows=ROWS, classes=2100, scope=None):
    def function(x, weight, bias, labels):
        x.builder.scope = scope or Scope()
        logits = P.tanh(P.matmul(x, weight, P.broadcast_to(bias, (rows, classes)))) * 30
        peak, total = P.peak_and_total(logits, (1,))
        return [P.sum(P.log(total) + peak - P.pick(logits, labels, dim=1), dims=(0,)), *also(logits, peak)]

    return build(function, tensor(rows, 4), tensor(4, classes), tensor(classes), index(rows, 1))


def spread(piece, start, length=5, dim=1, fill=0, step=1):
    base = P.full_like(piece, fill, P.replaced(piece.shape, dim, length))
    return P.splice(base, piece, dim=dim, start=start, step=step)


def sum_of_products(x, *weights):
    """The terms are added in the opposite order to that in which they are made."""
    return functools.reduce(operator.add, reversed([P.matmul(x, weight) for weight in weights]))


TABLE = tensor(5, 3), tensor(S, 3), index(S)


def scattered(like, updates, at, fill=0, accumulate=True):
    return P.scatter(P.full_like(like, fill), updates, at, accumulate=accumulate)
