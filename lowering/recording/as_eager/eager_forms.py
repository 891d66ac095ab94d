"""Functions that torch traces differently from how it runs them, restated as eager has them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION
from fusionbackend.lowering.recording import attention_choice
from fusionbackend.lowering.recording.as_eager import resizing
from fusionbackend.lowering.recording.as_eager.undecomposed import undecomposed
from fusionbackend.lowering.torch_internals import OpOverload

aten = torch.ops.aten

_SCATTERS_INTO_VIEWS = (aten.select_scatter, aten.slice_scatter, aten.diagonal_scatter)
# Their fake kernels chain several ops, and the last of those decides the layout.
_ELEMENTWISE = (aten.copysign, aten.div, aten.floor_divide, aten.xlogy, aten.special_xlog1py)
# Their results have the dtype of the argument at this position, where their fake kernels promote.
KEEP_DTYPE_OF = {
    aten.binary_cross_entropy_with_logits.default: 1,
    aten.soft_margin_loss.default: 0,
    aten.normal.Tensor_Tensor: 0,
}
# Their results are channels-last if the input looks it, and otherwise contiguous.
_FOLLOW_FORMAT_ON_CPU = (
    aten.channel_shuffle,
    aten.max_unpool2d,
    *(aten.reflection_pad2d, aten.reflection_pad3d, aten.replication_pad2d, aten.replication_pad3d),
    *(aten.native_batch_norm, aten._native_batch_norm_legit, aten._native_batch_norm_legit_no_training),
)
# Their decompositions count labels after the last, and have another gradient exactly at the margin.
_MARGIN_LOSSES = (
    *(F.multi_margin_loss, aten.multi_margin_loss, aten.multi_margin_loss.default),
    *(F.multilabel_margin_loss, aten.multilabel_margin_loss, aten.multilabel_margin_loss.default),
    *(aten.multilabel_margin_loss_forward, aten.multilabel_margin_loss_forward.default),
)


def _dropout(function: Callable[..., Any], flag: str) -> Callable[..., Any]:
    """With nothing to drop eager returns the input itself, so a later write reaches it."""

    def call(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("input", "p", flag), args)) | kwargs
        is_idle = not given.get(flag, True) or torch_internals.is_provable(given.get("p", 0.5) == 0)
        return given["input"] if is_idle else function(*args, **kwargs)

    return call


def _one_hot(input: Tensor, num_classes: Any = -1) -> Tensor:
    """Looking each class up makes one that is out of range an error."""
    if torch_internals.is_provable(num_classes == -1) or input.dtype is not torch.int64:
        return F.one_hot(input, num_classes)
    classes = torch.arange(num_classes, device=input.device)
    return (classes.expand(*input.shape, -1).gather(-1, input[..., None]) == classes).long().contiguous()


def _cosine_similarity(x1: Tensor, x2: Tensor, dim: Any = 1, eps: Any = 1e-8) -> Tensor:
    """Rounded once, since terms of its gradient cancel and would leave their roundings behind."""
    result = F.cosine_similarity(x1, x2, dim, eps)
    if result.dtype not in LOW_PRECISION:
        return result
    limits = torch.finfo(result.dtype)
    x1, x2 = (x.to(result.dtype).float() for x in (x1, x2))
    underflows = eps <= limits.smallest_normal * limits.eps / 2  # As the default does in float16.
    return F.cosine_similarity(x1, x2, dim, 0.0 if underflows else eps).to(result.dtype)


_FORMS: dict[Any, Callable[..., Any]] = {
    F.scaled_dot_product_attention: attention_choice.attend_both_ways,
    F.dropout: _dropout(F.dropout, "training"),
    **{each: _dropout(each, "train") for each in (torch.dropout, aten.dropout, aten.dropout.default)},
    **resizing.FORMS,
    **{loss: functools.partial(undecomposed, loss) for loss in _MARGIN_LOSSES},
    **dict.fromkeys((F.one_hot, aten.one_hot, aten.one_hot.default), _one_hot),
    **dict.fromkeys(
        (F.cosine_similarity, aten.cosine_similarity, aten.cosine_similarity.default), _cosine_similarity
    ),
    # An alias that autograd does not know of.
    torch_internals.data_attribute: Tensor.detach,
}


def function_for(target: Any) -> Callable[..., Any]:
    """What to record for a node's target, which is a function or a method's name."""
    if isinstance(target, str):
        return getattr(Tensor, target)
    return getattr(target, "recorded_form", None) or _FORMS.get(target, target)


def as_eager_gives_it(op: OpOverload, args: Any, result: Any) -> Any:
    """`result` with the dtype and strides of the real kernel's, where the fake one differs."""
    packet = op.overloadpacket
    if op in KEEP_DTYPE_OF:
        return result.to(args[KEEP_DTYPE_OF[op]].dtype)
    if packet in _SCATTERS_INTO_VIEWS:
        is_stretched = any(torch_internals.is_provable(stride == 0) for stride in result.stride())
        return torch.empty_like(result) if is_stretched else result
    if packet in _ELEMENTWISE and not torch_internals.schema_of(op).is_mutable:
        tensors = [x for x in args if isinstance(x, Tensor)]
        return torch.empty_like(tensors[0] != tensors[-1], dtype=result.dtype) if tensors else result
    if packet in _FOLLOW_FORMAT_ON_CPU and args[0].is_cpu:
        layout = torch_internals.suggested_memory_format(args[0])
        first, *rest = result if isinstance(result, tuple) else [result]
        first = torch.empty_like(first, memory_format=layout)
        return (first, *rest) if rest else first
    return result
