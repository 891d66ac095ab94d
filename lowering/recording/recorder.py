"""Runs one node of a Dynamo graph on fake tensors and records the ATen calls that it makes.

Torch thereby resolves indexing, keyword forms and autocast. Layers repeat, so recordings are memoised.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.aten.scalars import SYMBOLIC, ScalarTable
from fusionbackend.lowering.modes import Mode, mode_restored
from fusionbackend.lowering.recording import foreach, found_sizes
from fusionbackend.lowering.recording.as_eager import eager_forms
from fusionbackend.lowering.recording.call_log import CallLog
from fusionbackend.lowering.recording.flex_attention import WrittenOut
from fusionbackend.lowering.recording.own_backward import record_own_backward
from fusionbackend.lowering.recording.records import Recording, Slot, TensorMeta
from fusionbackend.lowering.trees import leaves, map_leaves


class _FreshTensor(torch.autograd.Function):
    """Makes a tensor that requires grad and is no leaf, so that it may be written to."""

    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, make: Callable[[], torch.Tensor]) -> torch.Tensor:
        return make()


def with_history(make: Callable[[], torch.Tensor]) -> torch.Tensor:
    with torch.enable_grad():
        return _FreshTensor.apply(torch.empty(0, device="cpu", requires_grad=True), make)


def _memo_key(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return (isinstance(value, list), *map(_memo_key, value))
    if isinstance(value, dict):
        return (dict, *((name, _memo_key(item)) for name, item in value.items()))
    if isinstance(value, slice):
        return (slice, *map(_memo_key, (value.start, value.stop, value.step)))
    if isinstance(value, SYMBOLIC):
        return (type(value), torch_internals.expression_of(value))
    if isinstance(value, fx.GraphModule):  # Each layer has its own copy of a `mask_mod`.
        places: dict[fx.Node, Any] = {node: Slot(index) for index, node in enumerate(value.graph.nodes)}
        if all(node.op not in ("get_attr", "call_module") for node in places):
            calls = (node for node in places if node.op != "placeholder")
            steps = (
                (x.target, _memo_key(fx.node.map_arg((x.args, x.kwargs), places.__getitem__))) for x in calls
            )
            return (fx.GraphModule, len(places), *steps)
    # 1, 1.0 and True are equal in Python, and so are 0.0 and -0.0.
    return (type(value), repr(value) if isinstance(value, float) else value)


class Recorder:
    def __init__(self, fake_mode: Any, scalars: ScalarTable) -> None:
        self.fake_mode = fake_mode
        self.scalars = scalars
        self._memo: dict[Any, Recording] = {}

    def record(self, target: Any, args: Any, kwargs: Any, mode: Mode, example: Any = None) -> Recording:
        """`target` is a function or a method's name. Tensor arguments are given as `TensorMeta`s.

        Dynamo's `example` of the result tells what it calls the sizes that depend on data.
        """
        if foreach.has_separate_items(target, args, kwargs, mode.grad_enabled):
            return foreach.by_items(lambda item: self.record(target, item, kwargs, mode), args, kwargs)
        key = (target, _memo_key(args), _memo_key(kwargs), mode)
        if key in self._memo:
            return self._memo[key]
        with mode_restored() as entry, torch_internals.tracing(self.fake_mode), warnings.catch_warnings():
            # Dynamo has already run the node and shown its warnings.
            warnings.simplefilter("ignore")
            mode.switch_from(entry)
            try:
                self._memo[key] = self._run(target, args, kwargs, None)
            except found_sizes.SizesNeeded:
                call = map_leaves((args, kwargs), self.materialise)
                with torch_internals.new_sizes_ignored(self.scalars.shape_env):
                    result = eager_forms.function_for(target)(*call[0], **call[1])
                return self._run(target, args, kwargs, found_sizes.matched(result, example, self.scalars))
        return self._memo[key]

    def _run(self, target: Any, args: Any, kwargs: Any, sizes: list[Any] | None) -> Recording:
        args, kwargs = map_leaves((args, kwargs), self.materialise)
        log = CallLog(self.scalars, leaves((args, kwargs), torch.Tensor), sizes)
        # These hooks also keep the user's away, which are for real tensors.
        with log, torch.autograd.graph.saved_tensors_hooks(log.save, lambda x: x):
            result = eager_forms.function_for(target)(*args, **kwargs)
        if isinstance(target, WrittenOut) and result[0].requires_grad:
            log.saved = [*log.tensors[: log.argument_count], *result]
        recording = log.finish(result)
        recording.hides_writes = target is torch_internals.data_attribute
        recording.backward = record_own_backward(log, result, target)
        read = [slot for slot, _ in recording.backward.read.values()] if recording.backward else []
        recording.calls = log.calls_for([*leaves(recording.result, Slot), *read])
        return recording

    def materialise(self, value: Any) -> Any:
        """A fake tensor for a `TensorMeta`."""
        if not isinstance(value, TensorMeta):
            return value
        type = value.type
        shape, strides = ([self.scalars.original(s) for s in sizes] for sizes in (type.shape, value.strides))

        def make() -> torch.Tensor:
            return torch.empty_strided(shape, strides, dtype=type.dtype, device=type.device)

        return with_history(make) if value.requires_grad else make()
