"""Activation checkpoints, and which results the policy of a selective one keeps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx
from torch.utils import checkpoint as torch_checkpoint

from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.aten.flex_parts import weighted_values
from fusionbackend.lowering.ir import Recompute, Scope
from fusionbackend.lowering.recording.recorder import Recorder
from fusionbackend.lowering.recording.records import AtenCall, Recording, Slot, TensorMeta
from fusionbackend.lowering.symbolic.sizes import Expr
from fusionbackend.lowering.trees import map_leaves


@dataclass(frozen=True)
class Checkpoint:
    """One call of `torch.utils.checkpoint`. The nodes inside have it in their `meta`."""

    number: int
    # A selective one's `context_fn`.
    context: Callable[[], Any] | None

    @staticmethod
    def of(body: fx.GraphModule, number: int) -> Checkpoint | None:
        """None if its `context_fn` does something that only eager can."""
        context = torch_internals.checkpoint_context(body)
        if context in (None, torch_checkpoint.noop_context_fn):
            return Checkpoint(number, None)
        return Checkpoint(number, context) if torch_internals.selective_policy(context) else None

    @property
    def is_selective(self) -> bool:
        return self.context is not None

    @property
    def scope(self) -> Scope:
        return Scope(f"checkpoint {self.number}", Recompute.ALL, spares_memory=True)


def checkpoint(body: Callable[..., Any], *args: Any) -> Any:
    context = isinstance(body, fx.GraphModule) and torch_internals.checkpoint_context(body)
    return torch_checkpoint.checkpoint(
        body, *args, use_reentrant=False, context_fn=context or torch_checkpoint.noop_context_fn
    )


class Policies:
    """A policy may count its calls, so it is asked about each in eager's order."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._running: dict[Checkpoint, Any] = {}

    def kept(
        self, node: fx.Node, recording: Recording, arguments: Sequence[TensorMeta]
    ) -> frozenset[AtenCall]:
        inside: Checkpoint | None = node.meta.get("checkpoint")
        if inside is None or inside.context is None:
            return frozenset()
        if inside not in self._running:
            self._running[inside] = torch_internals.selective_policy(inside.context)
        kept = []
        with torch_internals.tracing(self._recorder.fake_mode):
            tensors = {Slot(i): self._recorder.materialise(meta) for i, meta in enumerate(arguments)}
            if torch_internals.is_flex_attention(node.target):  # Eager asks about it as one op.
                results = tuple(node.meta["example_value"])
                args = fx.node.map_arg(node.args, lambda x: x.meta.get("example_value"))
                is_kept = self._running[inside](node.target, args, {}, results)
                return frozenset(x for x in recording.calls if is_kept and x.op is weighted_values)

            def given(leaf: Any) -> Any:
                return (
                    tensors.get(leaf)
                    if isinstance(leaf, Slot)
                    else leaf.hint
                    if isinstance(leaf, Expr)
                    else leaf
                )

            for call in recording.calls:
                args, kwargs = map_leaves((call.args, call.kwargs), given)
                results = tuple(map(self._recorder.materialise, call.metas))
                tensors.update((slot, result) for slot, result in zip(call.results, results) if slot)
                is_op = isinstance(call.op, torch_internals.OpOverload)
                if is_op and self._running[inside](
                    call.op, args, kwargs, results[0] if len(results) == 1 else results
                ):
                    kept.append(call)
        return frozenset(kept)
