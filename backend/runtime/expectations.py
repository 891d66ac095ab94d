"""Checks at each call that a pass gets the tensors that it was compiled for. Kernels take that on trust."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusionbackend.errors import FusionBackendError
from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.frontend.subgraph import Lowered
from fusionbackend.lowering.ir import TensorType
from fusionbackend.lowering.symbolic.sizes import Shape, evaluate_shape, hint
from fusionbackend.lowering.symbolic.strides import extent, same_layout, with_strides
from fusionbackend.lowering.unsupported import Reason, Unsupported


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A function that gives the items at these positions, in one call."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _has_type(tensor: Any, type: TensorType, sizes: Mapping[str, int]) -> bool:
    return (
        isinstance(tensor, Tensor)
        and (torch_internals.is_plain_tensor(tensor) or torch_internals.holds_its_elements(tensor))
        and (tensor.dtype, tensor.device) == (type.dtype, type.device)
        and tensor.shape == evaluate_shape(type.shape, sizes)
    )


def _span_bytes(tensor: Tensor) -> int:
    return hint(extent(tuple(tensor.shape), tensor.stride())) * tensor.element_size()


class InputCheck:
    def __init__(self, lowered: Lowered) -> None:
        self._metas = metas = lowered.inputs
        is_fixed = [all(isinstance(size, int) for size in (*x.type.shape, *x.strides)) for x in metas]
        self._fixed = [position for position, fixed in enumerate(is_fixed) if fixed]
        self._pick_fixed = picker(self._fixed)
        self._symbolic = [position for position, fixed in enumerate(is_fixed) if not fixed]
        self._spans = [hint(extent(x.type.shape, x.strides)) * x.type.dtype.itemsize for x in metas]
        written = {write.input for write in lowered.write_backs}
        self._is_written = [position in written for position in range(len(metas))] if written else []
        self._aliased = {*written, *(output.position for output in lowered.outputs if output.is_input)}
        # Passes for tensors of fixed size that are like those of a call which needed no copy.
        self._are_as_before: Callable[..., bool] = lambda *_: False
        # The addresses and lengths of the last inputs that did not overlap.
        self._separate: tuple[list[int], list[int]] | None = None

    def fit(self, arguments: list[Any], sizes: Mapping[str, int]) -> None:
        """Give inputs the strides that were compiled for, or raise if the call must run in eager."""
        if torch_internals.transforms_active():
            raise Unsupported(
                "is called under forward-mode AD or a torch.func transform", Reason.GLOBAL_STATE
            )
        fixed = self._pick_fixed(arguments)
        is_familiar = self._are_as_before(*fixed)
        unchecked = self._symbolic if is_familiar else range(len(self._metas))
        fitted = {position: self._fitted(position, arguments[position], sizes) for position in unchecked}
        if self._is_written:
            self._refuse_overlap(arguments, unchecked)
        if not is_familiar and all(fitted[position] is arguments[position] for position in self._fixed):
            self._are_as_before = torch_internals.likeness_test(fixed)
        for position, tensor in fitted.items():
            arguments[position] = tensor

    def _fitted(self, position: int, tensor: Any, sizes: Mapping[str, int]) -> Tensor:
        meta = self._metas[position]
        if not (_has_type(tensor, meta.type, sizes) and tensor.requires_grad <= meta.requires_grad):
            raise Unsupported("gets a tensor unlike the one that Dynamo foresaw", Reason.UNEXPECTED_INPUT)
        strides = evaluate_shape(meta.strides, sizes)
        if tensor.stride() == strides or same_layout(tensor.shape, tensor.stride(), strides):
            return tensor
        if position in self._aliased or 0 in strides:
            raise Unsupported("gets strides that Dynamo did not foresee", Reason.UNEXPECTED_INPUT)
        with torch.enable_grad():
            return with_strides(tensor, strides)

    def _refuse_overlap(self, arguments: Sequence[Any], unchecked: Sequence[int]) -> None:
        """The program takes its inputs to be separate, which matters once it writes to one.

        Addresses decide, since an alias from NumPy or DLPack has a storage of its own.
        """
        spans = list(self._spans) if unchecked else self._spans
        for position in unchecked:
            spans[position] = _span_bytes(arguments[position])
        starts = list(map(Tensor.data_ptr, arguments[: len(spans)]))
        if (starts, spans) == self._separate:
            return
        reach = written_reach = 0
        for start, span, is_written in sorted(zip(starts, spans, self._is_written)):
            if not span:
                continue
            if start < (reach if is_written else written_reach):
                raise Unsupported("writes to an input that overlaps another", Reason.ALIASING)
            if start + span > reach:
                reach = start + span
            if is_written:
                written_reach = start + span
        self._separate = (starts, spans)


class AsSaved(NamedTuple):
    """What one call's saved tensors were like when forward ended."""

    are_alike: Callable[..., bool]
    input_addresses: list[int]
    opaque_strides: list[tuple[int, ...] | None]


class SavedCheck:
    """Saved-tensor hooks, an assignment to `.data` or a resized storage may hand backward another tensor."""

    def __init__(
        self,
        types: Sequence[TensorType],
        strides: Sequence[Shape | None],
        inputs: Sequence[int],
        symbols: Sequence[str],
    ) -> None:
        self._types, self._strides, self._symbols = types, strides, symbols
        self._planned = [position for position, type in enumerate(types) if not type.opaque]
        self._opaque = [position for position, type in enumerate(types) if type.opaque]
        self._pick_planned, self._pick_inputs = picker(self._planned), picker(inputs)

    def note(self, saved: Sequence[Any]) -> AsSaved:
        with torch_internals.autocast_disabled():
            are_alike = torch_internals.likeness_test(self._pick_planned(saved))
        strides = [None if x is None else x.stride() for x in map(saved.__getitem__, self._opaque)]
        return AsSaved(are_alike, self._addresses(saved), strides)

    def fit(self, saved: list[Any], before: AsSaved, sizes: Sequence[int]) -> None:
        """Give the tensors their strides back, or raise if backward cannot read them."""
        with torch_internals.autocast_disabled():
            are_alike = before.are_alike(*self._pick_planned(saved))
        if not (are_alike and self._addresses(saved) == before.input_addresses):
            named = dict(zip(self._symbols, sizes))
            for position in self._planned:
                saved[position] = self._fitted(position, torch_internals.awaited(saved[position]), named)
        for position, strides in zip(self._opaque, before.opaque_strides):
            if strides and saved[position].stride() != strides:
                saved[position] = with_strides(saved[position], strides)

    def _addresses(self, saved: Sequence[Any]) -> list[int]:
        return list(map(Tensor.data_ptr, self._pick_inputs(saved)))

    def _fitted(self, position: int, tensor: Tensor, sizes: Mapping[str, int]) -> Tensor:
        type = self._types[position]
        if not _has_type(tensor, type, sizes):
            raise FusionBackendError(
                f"a tensor that forward saved has changed before backward: it was {type.dtype}"
                f"{list(evaluate_shape(type.shape, sizes))} on {type.device}, and is now {tensor.dtype}"
                f"{list(tensor.shape)} on {tensor.device}"
            )
        end = int(tensor.storage_offset()) * tensor.element_size() + _span_bytes(tensor)
        if tensor.numel() and tensor.untyped_storage().nbytes() < end:
            raise FusionBackendError(
                f"the storage of a tensor that forward saved, {type.dtype}{list(tensor.shape)}, "
                "has shrunk before backward"
            )
        return with_strides(tensor, evaluate_shape(self._strides[position] or (), sizes))
