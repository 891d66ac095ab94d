"""Writes at the true elements of a mask. A running count finds each one's source, so the host never waits."""

from collections.abc import Sequence

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.aten.registry import Call, aten, lowers
from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.ir.matching import unstretched
from fusionbackend.lowering.symbolic.arithmetic import nonnegative
from fusionbackend.lowering.symbolic.sizes import product
from fusionbackend.lowering.unsupported import Reason, Unsupported


def _count(mask: Value) -> Value:
    flags = P.reshape(P.convert(mask, torch.int64), shape=(mask.numel,))
    return P.reshape(P.sum(flags, dims=(0,)), shape=())


def _ranks(mask: Value) -> Value:
    """For each true element, how many precede it. Only one is counted for each row that is all alike."""
    source = unstretched(mask)
    varying = max((dim + 1 for dim, size in enumerate(source.shape) if size != 1), default=0)
    outer, inner = mask.shape[:varying], mask.shape[varying:]
    rows, width = product(outer), product(inner)
    flags = P.broadcast_to(P.reshape(source, shape=source.shape[:varying]), outer)
    counts = P.cumsum(P.reshape(P.convert(flags, torch.int64), shape=(rows, 1)), dim=0)
    return P.reshape((counts - 1) * width + P.iota(mask.builder, width, mask.device), shape=mask.shape)


def _dealt_out(rows: Value, mask: Value) -> Value:
    """The next of the rows for each true element of the mask, and any row for the others."""
    if not nonnegative(rows.shape[0] - 1):
        rows = P.pad(rows, 0, 0, 1)
    # In backward, atomics would take turns if all the others named one row.
    spread = P.fmod(P.iota(mask.builder, mask.numel, mask.device), rows.shape[0])
    return P.gather(rows, P.where(mask, _ranks(mask), P.reshape(spread, shape=mask.shape)))


@lowers(aten.masked_scatter.default)
def masked_scatter(call: Call, x: Value, mask: Value, source: Value) -> Value:
    if (
        mask.dtype is not torch.bool
        or source.dtype != x.dtype
        or not x.device == mask.device == source.device
    ):
        raise Unsupported("takes tensors of other dtypes or devices")
    mask = P.broadcast_to(mask, call.out.shape)
    if not nonnegative(source.numel - 1):  # Otherwise the gather finds the fault.
        P.assertion(P.le(_count(mask), source.numel), message="masked_scatter: the source is too short")
    return P.where(mask, _dealt_out(P.reshape(source, shape=(source.numel,)), mask), x)


def put_under_mask(
    call: Call, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool
) -> Value:
    """`x[:, mask] = values`, with any number of whole dimensions before the mask."""
    (lead, mask), *others = ((dim, index) for dim, index in enumerate(indices) if index)
    if others:
        raise Unsupported("indexes with a mask and another tensor", Reason.DATA_DEPENDENT)
    if mask.shape != x.shape[lead : lead + mask.rank]:
        raise Unsupported("has a mask whose shape may not be the tensor's")
    mask = call.cast(mask, torch.bool)
    before, after = x.shape[:lead], x.shape[lead + mask.rank :]
    rank = lead + 1 + len(after)
    extra, shape = values.shape[:-rank], ((1,) * rank + values.shape)[-rank:]
    leading, count, trailing = shape[:lead], shape[lead], shape[lead + 1 :]
    if product(extra) != 1 or any(a not in (1, b) for a, b in zip(leading + trailing, before + after)):
        raise Unsupported("has values whose shape may not fit")
    if count == 1:
        new = P.reshape(values, shape=(*leading, *(1,) * mask.rank, *trailing))
    else:
        message = "shape mismatch: the mask does not select as many elements as there are values"
        P.assertion(P.eq(_count(mask), count), message=message)
        dealt = _dealt_out(P.move_dims(P.reshape(values, shape=shape), first=(lead,)), mask)
        new = P.move_dims(dealt, first=range(mask.rank, mask.rank + lead))
    if accumulate:
        new = x | new if x.dtype is torch.bool else x + new
    return P.where(P.reshape(mask, shape=mask.shape + (1,) * len(after)), new, x)
