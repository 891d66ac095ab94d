"""Loss functions."""

from typing import Any

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.aten.activations import log_sigmoid
from fusionbackend.lowering.aten.gradients import with_gradient
from fusionbackend.lowering.aten.registry import Call, at_least_1d, aten, lowers, static
from fusionbackend.lowering.aten.searches import assert_all
from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.ir.dtypes import compute_dtype
from fusionbackend.lowering.symbolic.sizes import Size
from fusionbackend.lowering.unsupported import Unsupported

_NONE, _MEAN, _SUM = range(3)
# Eager's floor under p * (1 - p) in the gradient of binary cross entropy.
_LEAST_VARIANCE = 1e-12


def _reduce(losses: Value, reduction: int) -> Value:
    dims = tuple(range(losses.rank))
    if reduction == _NONE:
        return losses
    return P.mean(losses, dims) if reduction == _MEAN else P.sum(losses, dims=dims)


def _unrounded(call: Call, x: Value, target: Value) -> tuple[Value, Value]:
    """For a loss whose result may be narrower than one of them."""
    dtype = compute_dtype(torch.promote_types(x.dtype, target.dtype))
    return call.cast(x, dtype), call.cast(target, dtype)


@lowers(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default, used_results=1)
def nll_loss(
    call: Call, scores: Value, target: Value, weight: Value | None, reduction: int, ignore_index: Size
) -> Value:
    dim = min(scores.rank - 1, 1)
    target = P.reshape(call.cast(at_least_1d(target), torch.int64), shape=P.replaced(scores.shape, dim, 1))
    counted = P.ne(target, ignore_index)
    label = P.where(counted, target, 0)
    picked = P.widen(P.pick(scores, label, dim=dim))
    importance = P.widen(P.gather(P.stop_gradient(weight), label)) if weight else P.full_like(picked, 1)
    losses = P.where(counted, -picked * importance, 0)
    if reduction != _MEAN:
        return _reduce(losses, reduction)
    return _reduce(losses, _SUM) / _reduce(P.where(counted, importance, 0), _SUM)


@lowers(aten.mse_loss.default)
def mse_loss(call: Call, x: Value, target: Value, reduction: int = _MEAN) -> Value:
    error = call.wide(x) - call.wide(target)
    return _reduce(error * error, reduction)


@lowers(aten.huber_loss.default)
def huber_loss(call: Call, x: Value, target: Value, reduction: int = _MEAN, delta: Any = 1.0) -> Value:
    error, delta = P.abs(call.wide(x) - call.wide(target)), call.wide(delta)
    near = P.lt(error, delta)
    small = P.where(near, error, 0)
    return _reduce(P.where(near, 0.5 * small * small, delta * (error - 0.5 * delta)), reduction)


@lowers(aten.smooth_l1_loss.default)
def smooth_l1_loss(call: Call, x: Value, target: Value, reduction: int = _MEAN, beta: Any = 1.0) -> Value:
    if beta == 0:
        return _reduce(P.abs(call.wide(x) - call.wide(target)), reduction)
    return huber_loss(call, x, target, reduction, beta) / call.wide(beta)


@lowers(aten.binary_cross_entropy_with_logits.default)
def logistic_loss(
    call: Call, x: Value, target: Value, weight: Any = None, pos_weight: Any = None, reduction: int = _MEAN
) -> Value:
    x, target = _unrounded(call, x, target)
    log_likelihood = log_sigmoid(call, x)
    if pos_weight:
        log_likelihood = log_likelihood * ((P.stop_gradient(call.cast(pos_weight, x.dtype)) - 1) * target + 1)
    losses = (1 - target) * x - log_likelihood
    return _reduce(losses * P.stop_gradient(call.cast(weight, x.dtype)) if weight else losses, reduction)


@lowers(aten.binary_cross_entropy.default)
def binary_cross_entropy(
    call: Call, x: Value, target: Value, weight: Value | None = None, reduction: int = _MEAN
) -> Value:
    if x.dtype != target.dtype or x.shape != target.shape:
        raise Unsupported("has a target of another dtype or shape")
    x, target = call.wide(x), call.wide(target)
    are_probabilities = P.ge(P.minimum(x, target), 0) & P.le(P.maximum(x, target), 1)
    assert_all(are_probabilities, "all elements of input and target should be between 0 and 1")
    losses = (target - 1) * P.maximum(P.log1p(-x), -100) - target * P.maximum(P.log(x), -100)

    def gradients(g: Value, x: Value, target: Value) -> list[Value]:
        return [g * (x - target) / P.maximum((1 - x) * x, _LEAST_VARIANCE), g * (P.log1p(-x) - P.log(x))]

    losses = with_gradient(losses, [x, target], gradients)
    return _reduce(losses * P.stop_gradient(call.wide(weight)) if weight else losses, reduction)


@lowers(aten.soft_margin_loss.default)
def soft_margin_loss(call: Call, x: Value, target: Value, reduction: int = _MEAN) -> Value:
    x, target = _unrounded(call, x, target)
    return _reduce(P.log1p(P.exp(-(x * target))), reduction)


def _hinge(x: Value) -> Value:
    return P.where(P.gt(x, 0), x, 0)


def _by_sample(x: Value) -> Value:
    return P.reshape(x, shape=(1, 1, *x.shape)[-2:])


def _require_known_shape(reduction: int, is_single: bool) -> None:
    if reduction == _NONE and is_single:
        raise Unsupported("has a result with no dimension, where Dynamo assumes one")


def _reduce_samples(call: Call, terms: Value, reduction: int) -> Value:
    """`terms` has the samples in its first dimension, and the classes in its last."""
    losses = P.sum(terms, dims=tuple(range(1, terms.rank))) / call.wide(terms.shape[-1])
    return P.reshape(_reduce(losses, reduction), shape=call.out.shape)


@lowers(aten.multi_margin_loss.default)
def multi_margin_loss(
    call: Call,
    x: Value,
    target: Value,
    p: Any = 1,
    margin: Any = 1,
    weight: Value | None = None,
    reduction: int = _MEAN,
) -> Value:
    _require_known_shape(reduction, is_single=not target.rank)
    x = _by_sample(P.widen(x))
    label = P.reshape(target, shape=(x.shape[0], 1))
    excess = _hinge(call.wide(margin) - P.take_along(x, label, 1) + x)
    terms = excess if static(p) == 1 else excess * excess
    if weight:
        terms = terms * P.widen(P.gather(P.stop_gradient(at_least_1d(weight)), label))
    return _reduce_samples(call, P.where(P.ne(P.positions(x, 1), label), terms, 0), reduction)


@lowers(aten.multilabel_margin_loss_forward.default, used_results=1)
def multilabel_margin_loss(call: Call, x: Value, target: Value, reduction: int) -> Value:
    """A sample's labels end at its first -1. Each is set against every class that is not among them."""
    _require_known_shape(reduction, is_single=x.rank < 2)
    x, target = _by_sample(P.widen(x)), _by_sample(target)
    assert_all(P.ge(target, -1) & P.lt(target, x.shape[1]), "argument #2 'target' is out of range")
    places = P.positions(target, 1)
    end = P.amin(P.where(P.lt(target, 0), places, x.shape[1]), dims=(1,))
    is_label = P.lt(places, P.reshape(end, shape=(x.shape[0], 1)))

    def by_label(each: Value) -> Value:
        return P.reshape(each, shape=(*x.shape, 1))

    def by_class(each: Value) -> Value:
        return P.reshape(each, shape=(each.shape[0], 1, x.shape[1]))

    matches = by_label(is_label) & P.eq(by_label(target), by_class(places))
    is_rival = P.eq(P.sum(P.convert(matches, torch.int32), dims=(1,)), 0)
    terms = _hinge(1 - by_label(P.take_along(x, P.where(is_label, target, 0), 1)) + by_class(x))
    return _reduce_samples(call, P.where(by_label(is_label) & by_class(is_rival), terms, 0), reduction)
