"""Records the backward that a user or a library wrote for a node, by running it on fake tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fusionbackend.lowering import aten, torch_internals
from fusionbackend.lowering.recording.call_log import CallLog
from fusionbackend.lowering.recording.records import AtenCall, OwnBackward, Recording, Slot, meta_of
from fusionbackend.lowering.torch_internals import OpOverload, storage_identity
from fusionbackend.lowering.trees import leaves
from fusionbackend.lowering.unsupported import Reason, Unsupported

_DETACH, _ALIAS = torch.ops.aten.detach.default, torch.ops.aten.alias.default
_START = "_FreshTensorBackward"


class _BackwardLog(CallLog):
    """Only values matter here, so torch's decompositions may stand in for its own backward kernels."""

    has_decomposed = False

    def _is_decomposed(self, op: OpOverload) -> bool:
        is_needed = (
            "backward" in op.name() and not aten.has_lowering(op) and torch_internals.can_decompose(op)
        )
        self.has_decomposed |= is_needed
        return is_needed or super()._is_decomposed(op)


def record_own_backward(log: CallLog, result: Any, target: Any) -> OwnBackward | None:
    """None if the gradients are those of the calls.

    A `target` of the splitter's may say that it `has_own_backward` whatever autograd shows, and that it
    `has_constants`: arguments that forward computed out of autograd's sight.
    """
    arguments = log.tensors[: log.argument_count]
    fresh = (x for x in leaves(result, Tensor) if log.slots[id(x)].index >= log.argument_count)
    results = list({id(x): x for x in fresh if x.grad_fn}.values())
    changed = [x for x in arguments if x.grad_fn and x.grad_fn.name() != _START]
    is_stated = bool(results) and getattr(target, "has_own_backward", False)
    if not (is_stated or _has_own_backward(log.recording, results + changed)):
        return None
    if changed:
        raise Unsupported("has a backward of its own for a tensor that it overwrites", Reason.ALIASING)

    cotangents = [torch.empty_like(x) for x in results]
    inner = _BackwardLog(log.scalars, cotangents + log.tensors, sizes=())
    gradients = _run(inner, results, [x for x in arguments if x.requires_grad], cotangents)
    given = {log.slots[source]: inner.describe(gradient) for source, gradient in gradients.items()}
    calls = inner.calls_for(given.values())
    used = set(leaves([given, *((call.args, call.kwargs) for call in calls)], Slot))
    read = {slot: x for x in log.tensors if (slot := inner.slots[id(x)]) in used}
    overwritten = [storage_identity(x) for x in read.values() if _shares_memory(x, inner.written)]
    if len(set(overwritten)) < len(overwritten):
        raise Unsupported("its backward overwrites a tensor that it saved twice", Reason.ALIASING)

    # Autograd saves and restores tensors by `detach`. Any other is the user's, and stops a second derivative.
    restores = [call for call in calls if call.op is _DETACH and call.args[0] in read]
    result_slots = [log.slots[id(x)] for x in results]
    saved_results = {
        call.results[0]: call.args[0]
        for call in log.recording.calls
        if call.op is _DETACH and call.args[0] in result_slots
    }
    sources = {slot: saved_results.get(log.slots[id(x)], log.slots[id(x)]) for slot, x in read.items()}
    has_constants = getattr(target, "has_constants", False) or any(
        read[slot].is_floating_point() and source.index >= len(arguments) and source not in result_slots
        for slot, source in sources.items()
    )
    return OwnBackward(
        [_differentiable(call, call in restores) for call in calls],
        {slot: meta_of(g, log.scalars) for slot, g in zip(result_slots, cotangents)},
        {slot: (source, meta_of(read[slot], log.scalars)) for slot, source in sources.items()},
        given,
        {Slot(i) for i, x in enumerate(arguments) if _shares_memory(x, list(read.values()))},
        {Slot(i) for i, x in enumerate(arguments) if _shares_memory(x, inner.written)},
        once=has_constants or inner.has_decomposed or any(call.foreign for call in calls),
    )


def _run(
    log: CallLog, results: list[Tensor], sources: list[Tensor], cotangents: list[Tensor]
) -> dict[int, Tensor]:
    """The gradient of each source that gets one, by the source's id. Backward runs outside autocast."""
    try:
        with torch_internals.autocast_disabled(), torch.autograd.set_multithreading_enabled(False), log:
            gradients = torch.autograd.grad(results, sources, cotangents, allow_unused=True)
    except Unsupported as cause:
        raise Unsupported(f"in its backward: {cause.detail}", cause.reason) from None
    except Exception as error:
        raise Unsupported(f"its backward could not be traced: {error!r}", Reason.OWN_BACKWARD) from error
    given = {id(source): gradient for source, gradient in zip(sources, gradients) if gradient is not None}
    if not all(id(gradient) in log.slots for gradient in given.values()):
        raise Unsupported("its backward returns a tensor that no op computed", Reason.OWN_BACKWARD)
    return given


def steps_of_backward(tensors: Sequence[Tensor]) -> Iterator[Any]:
    """The autograd nodes between these fake tensors and those that they were computed from."""
    seen = {tensor.grad_fn for tensor in tensors}
    pending = list(seen)
    while pending:
        if (step := pending.pop()) is not None and step.name() != _START:
            yield step
            fresh = {following for following, _ in step.next_functions} - seen
            seen |= fresh
            pending += fresh


def _has_own_backward(recording: Recording, tensors: list[Tensor]) -> bool:
    # Such an op's backward may be in C++, where it looks like one of torch's.
    is_foreign = any(call.foreign and not call.foreign.name.startswith("aten::") for call in recording.calls)
    # A registered rule stands in for its op's backward.
    is_registered = all(call.op in aten.REGISTERED for call in recording.calls)
    return any(
        is_foreign
        or (
            isinstance(step, torch.autograd.function.BackwardCFunction)
            and not (is_registered and torch_internals.is_ops_backward(type(step).__name__))
        )
        for step in steps_of_backward(tensors)
    )


def _differentiable(call: AtenCall, is_restore: bool) -> AtenCall:
    """The call as it would run under `create_graph`."""
    return dataclasses.replace(call, op=_ALIAS if is_restore else call.op, grad_enabled=True)


def _shares_memory(tensor: Tensor, others: Sequence[Tensor]) -> bool:
    return storage_identity(tensor) in map(storage_identity, others)
