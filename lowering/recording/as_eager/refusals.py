"""Arguments that eager's kernels refuse, but that their fake kernels let through.

Such a call falls back, so eager raises its own error. Where one device's kernel accepts an argument
that is common, as the CPU's layer norm does float32 weights for bfloat16 data, it is not listed.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusionbackend.lowering.ir.dtypes import LOW_PRECISION
from fusionbackend.lowering.torch_internals import OpOverload, is_provable, schema_of, seen_value
from fusionbackend.lowering.trees import leaves
from fusionbackend.lowering.unsupported import Unsupported

# Takes the arguments by their names in the op's schema, and says what is wrong with them.
Rule = Callable[[dict[str, Any]], str | None]

_RULES: defaultdict[str, list[Rule]] = defaultdict(list)
_FLOATS = (*LOW_PRECISION, torch.float32, torch.float64)
_INDICES = (torch.int32, torch.int64)


def refuse_as_eager_does(op: OpOverload, args: Any, kwargs: Any) -> None:
    name = op.overloadpacket.__name__.rstrip("_")
    if op.namespace == "aten" and name in _RULES:
        given = dict(zip((argument.name for argument in schema_of(op).arguments), args)) | kwargs
        for rule in _RULES[name]:
            if fault := rule(given):
                raise Unsupported(f"{op} has {fault}, which eager refuses")


def _applies(rule: Rule, ops: str) -> None:
    for name in ops.split():
        _RULES[name].append(rule)


def _tensors(given: dict[str, Any], names: str) -> list[tuple[str, Tensor]]:
    return [(name, tensor) for name in names.split() for tensor in leaves(given.get(name), Tensor)]


def _dtype_among(names: str, *allowed: torch.dtype) -> Rule:
    def rule(given: dict[str, Any]) -> str | None:
        return next(
            (f"`{name}` in {x.dtype}" for name, x in _tensors(given, names) if x.dtype not in allowed), None
        )

    return rule


def _dtype_of(first: str, names: str, or_wider: bool = False) -> Rule:
    """With `or_wider`, float32 may go with low precision."""

    def rule(given: dict[str, Any]) -> str | None:
        dtype = given[first].dtype
        wider = torch.float32 if or_wider and dtype in LOW_PRECISION else dtype
        fault = _dtype_among(names, dtype, wider)(given)
        return fault and f"{fault} beside {dtype}"

    return rule


def _is_stretched(shape: Sequence[Any], whole: Sequence[Any]) -> bool:
    """Whether broadcasting would change `shape`. Fake kernels find the sizes that cannot agree at all."""
    return len(shape) != len(whole) or any(seen_value(a) == 1 != seen_value(b) for a, b in zip(shape, whole))


def _misfit(given: dict[str, Any], name: str, shape: Sequence[Any]) -> str | None:
    return f"`{name}` in a shape that does not fit" if _is_stretched(given[name].shape, shape) else None


def _fits_into(first: str, names: str) -> Rule:
    def rule(given: dict[str, Any]) -> str | None:
        shape = given[first].shape
        for name, x in _tensors(given, names):
            if x.dim() > len(shape) or _is_stretched(shape[len(shape) - x.dim() :], x.shape):
                return f"`{name}` larger than `{first}`"
        return None

    return rule


def _rank_at_most(names: str, rank: int) -> Rule:
    def rule(given: dict[str, Any]) -> str | None:
        return next(
            (f"`{name}` in {x.dim()} dimensions" for name, x in _tensors(given, names) if x.dim() > rank),
            None,
        )

    return rule


def _values_of_another_dtype(given: dict[str, Any]) -> str | None:
    """A single value can be read as a number."""
    return None if is_provable(given["values"].numel() == 1) else _dtype_of("self", "values")(given)


def _short_of_indexed(given: dict[str, Any]) -> str | None:
    x, source = given["self"], given["source"]
    if not (x.dim() and source.dim()):
        return None
    shape = list(x.shape)
    shape[given["dim"]] = given["index"].numel()
    return _misfit(given, "source", shape)


def _short_of_selection(given: dict[str, Any]) -> str | None:
    shape = list(given["self"].shape)
    del shape[given["dim"]]
    return _misfit(given, "src", shape)


def _short_of_slice(given: dict[str, Any]) -> str | None:
    shape, dim = list(given["self"].shape), given.get("dim", 0)
    bounds = [given.get(name) for name in ("start", "end", "step")]
    if any(size is not None and seen_value(size) is None for size in (shape[dim], *bounds)):
        return None
    shape[dim] = len(range(seen_value(shape[dim]))[slice(*map(seen_value, bounds))])
    return _misfit(given, "src", shape)


def _no_such_dimension(given: dict[str, Any]) -> str | None:
    rank = max(given["self"].dim(), 1)
    return None if -rank <= given.get("dim", -1) < rank else "`dim` out of range"


def _empty_range(given: dict[str, Any]) -> str | None:
    return "`from` above `to`" if is_provable(given.get("from", 0) > given.get("to", 1)) else None


_applies(
    _dtype_among("self", *_FLOATS),
    "celu elu frac gelu glu hardsigmoid hardswish huber_loss log_sigmoid_forward mish silu soft_margin_loss "
    "softplus std std_mean var var_mean multi_margin_loss multilabel_margin_loss_forward",
)
_applies(_dtype_among("self", *_FLOATS, torch.bool), "im2col")
_applies(_dtype_among("self target", *_FLOATS), "binary_cross_entropy_with_logits")
_applies(_dtype_among("self mean std", *_FLOATS), "normal")
_applies(lambda given: _dtype_among("self", *_FLOATS)(given) if "decimals" in given else None, "round")

_applies(_dtype_among("index indices", *_INDICES), "embedding index_add index_reduce index_select")
_applies(_dtype_among("index", torch.int64), "index_copy index_fill put take")
_applies(_dtype_among("indices", *_INDICES, torch.bool, torch.uint8), "index index_put")
_applies(_dtype_among("target", torch.int64, torch.uint8), "nll_loss_forward nll_loss2d_forward")
_applies(_dtype_among("target", torch.int64), "multi_margin_loss multilabel_margin_loss_forward")

_applies(_dtype_of("self", "weight"), "nll_loss_forward nll_loss2d_forward multi_margin_loss")
_applies(_dtype_of("self", "source other values"), "heaviside index_add linalg_cross")
_applies(_values_of_another_dtype, "index_put")
_applies(
    _dtype_of("input", "weight bias", or_wider=True),
    "native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit "
    "_native_batch_norm_legit_no_training",
)

_applies(_rank_at_most("self", 2), "addmm")
_applies(_rank_at_most("self", 1), "addmv")
_applies(_rank_at_most("index", 1), "index_reduce")
_applies(_fits_into("self", "weight pos_weight"), "binary_cross_entropy binary_cross_entropy_with_logits")
_applies(_fits_into("self", "target"), "soft_margin_loss")
_applies(_short_of_indexed, "index_add index_copy")
_applies(_short_of_selection, "select_scatter")
_applies(_short_of_slice, "slice_scatter")
_applies(_no_such_dimension, "sort")
_applies(_empty_range, "uniform")
