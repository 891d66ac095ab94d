"""Ops whose result has a size that depends on data. The pass waits for such an op, and reads the size off."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.aten.scalars import SYMBOLIC, ScalarTable
from fusionbackend.lowering.prims.foreign import FoundSize
from fusionbackend.lowering.torch_internals import OpOverload
from fusionbackend.lowering.trees import leaves
from fusionbackend.lowering.unsupported import Reason, Unsupported

aten = torch.ops.aten


class SizesNeeded(BaseException):
    """A call has found a size, and the log was not told what Dynamo calls it. No op's code may catch this."""


def finds_size(op: OpOverload, args: Any) -> bool:
    if op is aten.index.Tensor:
        return False
    return torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags


def by_positions(op: OpOverload, args: Any) -> Callable[[], Tensor] | None:
    """A selection by a mask as a gather at the mask's true positions, which has a gradient rule."""
    if op is aten.masked_select.default:
        return lambda: _index(*_as_indexing(*torch.broadcast_tensors(*args)))
    if op is aten.index.Tensor and any(map(_is_mask, args[1])):
        return lambda: _index(*args)
    return None


def _as_indexing(x: Tensor, mask: Tensor) -> tuple[Tensor, list[Tensor]]:
    return x.reshape(-1), [mask.reshape(-1)]


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _index(x: Tensor, indices: list[Any]) -> Tensor:
    expanded = [
        each for index in indices for each in (index.nonzero().unbind(1) if _is_mask(index) else [index])
    ]
    return aten.index.Tensor(x, expanded)


def _sizes_in(result: Any) -> Iterator[tuple[int, int | None, Any]]:
    for position, item in enumerate(result if isinstance(result, tuple | list) else [result]):
        if isinstance(item, Tensor):
            yield from ((position, dim, size) for dim, size in enumerate(item.shape))
        elif isinstance(item, SYMBOLIC):
            yield position, None, item


def name_sizes(
    result: Any, names: Iterator[Any] | None, scalars: ScalarTable, op: Any
) -> tuple[FoundSize, ...]:
    """Make each new size of a call's result stand for the next of Dynamo's `names`."""
    found = []
    for position, dim, size in _sizes_in(result):
        if isinstance(size, SYMBOLIC) and not scalars.is_known(size):
            if names is None:
                raise SizesNeeded
            name = next(names, None)
            if name is None or isinstance(size, torch.SymFloat):
                raise Unsupported(f"the result of {op} depends on data", Reason.DATA_DEPENDENT)
            found.append(FoundSize(position, dim, scalars.rename(size, name)))
    return tuple(found)


def matched(ours: Any, dynamos: Any, scalars: ScalarTable) -> list[Any]:
    """Dynamo's size for each that a run of the node has found, in the order of finding."""

    def sizes(result: Any) -> list[Any]:
        return [size for leaf in leaves(result, object) for size in getattr(leaf, "shape", [leaf])]

    pairs = {}
    for size, name in zip(sizes(ours), sizes(dynamos)):
        if isinstance(size, SYMBOLIC) and not scalars.is_known(size):
            if (symbol := torch_internals.symbol_behind(size)) is None:
                raise Unsupported("its result's size is computed from data", Reason.DATA_DEPENDENT)
            pairs[int(symbol.name.lstrip("zuf"))] = name
    return [pairs[number] for number in sorted(pairs)]
