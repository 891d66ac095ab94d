"""Functions that torch traces differently from how it runs them, restated as eager has them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusionbackend.lowering import attention_choice, torch_internals
from fusionbackend.lowering.torch_internals import OpOverload

aten = torch.ops.aten

_SCATTERS_INTO_VIEWS = (aten.select_scatter, aten.slice_scatter, aten.diagonal_scatter)
_PADS = (aten.reflection_pad2d, aten.reflection_pad3d, aten.replication_pad2d, aten.replication_pad3d)


def _as_eager_dispatches(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with torch_internals.without_python_decompositions():
            return function(*args, **kwargs)

    return call


def _dropout(function: Callable[..., Any], flag: str) -> Callable[..., Any]:
    """With nothing to drop eager returns the input itself, so a later write reaches it."""

    def call(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("input", "p", flag), args)) | kwargs
        is_idle = not given.get(flag, True) or torch_internals.is_provable(given.get("p", 0.5) == 0)
        return given["input"] if is_idle else function(*args, **kwargs)

    return call


def _interpolate(
    input: Tensor, size: Any = None, scale_factor: Any = None, *rest: Any, **named: Any
) -> Tensor:
    """Where rounding leaves a side unchanged or doubled, each kernel ignores the factor in its own way."""
    factors = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor]
    is_fractional = any(isinstance(factor, float) and not factor.is_integer() for factor in factors)
    interpolate = _as_eager_dispatches(F.interpolate) if is_fractional else F.interpolate
    return interpolate(input, size, scale_factor, *rest, **named)


def _one_hot(input: Tensor, num_classes: Any = -1) -> Tensor:
    """Looking each class up makes one that is out of range an error."""
    if torch_internals.is_provable(num_classes == -1) or input.dtype is not torch.int64:
        return F.one_hot(input, num_classes)
    classes = torch.arange(num_classes, device=input.device)
    return (classes.expand(*input.shape, -1).gather(-1, input[..., None]) == classes).long().contiguous()


_FORMS: dict[Any, Callable[..., Any]] = {
    F.scaled_dot_product_attention: attention_choice.attend_both_ways,
    F.dropout: _dropout(F.dropout, "training"),
    **{each: _dropout(each, "train") for each in (torch.dropout, aten.dropout, aten.dropout.default)},
    F.interpolate: _interpolate,
    **dict.fromkeys((F.one_hot, aten.one_hot, aten.one_hot.default), _one_hot),
    # An alias that autograd does not know of.
    torch_internals.data_attribute: Tensor.detach,
}


def function_for(target: Any) -> Callable[..., Any]:
    """What to record for a node's target, which is a function or a method's name."""
    return getattr(Tensor, target) if isinstance(target, str) else _FORMS.get(target, target)


def with_eager_strides(op: OpOverload, args: Any, result: Any) -> Any:
    """`result` laid out as the real kernel's, where the fake one differs."""
    if op.overloadpacket in _SCATTERS_INTO_VIEWS:
        if any(torch_internals.is_provable(stride == 0) for stride in result.stride()):
            return torch.empty_like(result)
    elif op.overloadpacket in _PADS and result.is_cpu and not result.is_meta:
        is_batched = result.dim() == len(args[1]) // 2 + 2
        layout = torch_internals.suggested_memory_format(args[0]) if is_batched else torch.contiguous_format
        return torch.empty_like(result, memory_format=layout)
    return result
