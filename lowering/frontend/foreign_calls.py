"""Lowers calls that the pass makes as they are: custom ops, users' Triton kernels and collectives."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from fusionbackend.lowering import aten, torch_internals
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.aten.registry import lowers
from fusionbackend.lowering.aten.scalars import HostFloat
from fusionbackend.lowering.frontend.aliases import Alias, Storage, TracedTensor
from fusionbackend.lowering.ir import Kind, Recompute, Value
from fusionbackend.lowering.ir.matching import base_of, chain_to
from fusionbackend.lowering.prims.foreign import Argument, Buffer, Callee, Memory, Signature
from fusionbackend.lowering.recording.records import AtenCall, Slot
from fusionbackend.lowering.symbolic.arithmetic import row_major_strides
from fusionbackend.lowering.symbolic.sizes import Expr, Size, hint
from fusionbackend.lowering.trees import leaves, map_leaves
from fusionbackend.lowering.unsupported import Reason, Unsupported

if TYPE_CHECKING:
    from fusionbackend.lowering.frontend.tracer import Tracer

_PLAIN = (type(None), int, float, str, Expr, torch.dtype, torch.device, torch.layout, torch.memory_format)
# The numbers of a tensor up to this size all come to the host at once, as `tolist` asks for each in turn.
_MOST_FETCHED = 4096
_HOST = torch.device("cpu")


class _Memories:
    """Gathers what a call's tensor arguments lie in. The callee sees each as eager lays it out."""

    def __init__(self, tracer: Tracer, written: set[Storage]) -> None:
        self._tracer, self._written = tracer, written
        self._positions: dict[Storage, int] = {}
        self.memories: list[Memory] = []
        self.operands: list[Value] = []

    @property
    def written(self) -> list[Storage]:
        return [storage for storage in self._positions if storage in self._written]

    def tensor(self, alias: Alias) -> Argument:
        storage = alias.storage
        layout = self._tracer.layout_of(alias)
        if layout is None:
            raise Unsupported("takes a view whose place in memory cannot be worked out", Reason.ALIASING)
        if storage not in self._positions:
            is_written = storage in self._written
            is_blank = is_written and storage.is_blank and not storage.writes
            value = self._tracer.read(Alias(storage, storage.meta))
            self._positions[storage] = self._add(value, storage.meta.strides, is_written, is_blank)
        return Argument(self._positions[storage], layout)

    def number(self, value: Value) -> Argument:
        return Argument(self._add(value, (), False, False), None)

    def whole(self, value: Value) -> Argument:
        strides = row_major_strides(value.shape)
        return Argument(self._add(value, strides, False, False), P.Strided(value.shape, strides))

    def _add(self, value: Value, strides: Any, is_written: bool, is_blank: bool) -> int:
        self.memories.append(Memory(Buffer(value.type, strides), is_written, is_blank))
        self.operands += [] if is_blank else [value]
        return len(self.memories) - 1


def lower_foreign(tracer: Tracer, call: AtenCall, slots: dict[Slot, TracedTensor]) -> None:
    use, builder = call.foreign, tracer.builder
    assert use
    memories = _Memories(tracer, {slots[slot].alias.storage for slot in use.written})

    def argument(leaf: Any) -> Any:
        if isinstance(leaf, Slot) and use.callee is Callee.SIZING_OP:
            value = tracer.read(slots[leaf].alias)
            return memories.whole(_on_host(value) if any(x.dim is None for x in use.found) else value)
        if isinstance(leaf, Slot):
            return memories.tensor(slots[leaf].alias)
        if isinstance(leaf, HostFloat):
            return memories.number(leaf.build(builder, tracer.host_float))
        if not isinstance(leaf, _PLAIN):
            raise Unsupported(f"passes a {type(leaf).__name__} to {use.name}")
        return leaf

    args, kwargs = map_leaves((call.args, call.kwargs), argument)
    given = set(leaves((call.args, call.kwargs), Slot))
    fresh = [meta if slot not in given else None for slot, meta in zip(call.results, call.metas)]
    results = tuple(Buffer(meta.type, meta.strides) if meta else None for meta in fresh)
    signature = Signature(
        use.callee, use.name, args, kwargs, tuple(memories.memories), results, use.found, use.has_effect
    )
    operands = list(memories.operands)
    if use.callee is Callee.CUSTOM_OP and builder.scope.recompute is Recompute.ALL and not use.has_effect:
        operands += builder.apply(P.generator_state, (), {})
    made = builder.apply(P.foreign, operands, {"call": signature})
    if use.callee is Callee.COLLECTIVE:
        made = tuple(P.wait(x, *operands, strides=each.strides) for x, each in zip(made, signature.made))

    values = iter(made)
    for slot, meta in zip(call.results, fresh):
        if slot and meta:
            slots[slot] = tracer.fresh(next(values), meta)
    for storage in memories.written:
        changes_version = use.callee is not Callee.TRITON_KERNEL
        tracer.write(Alias(storage, storage.meta), next(values), False, changes_version)


def _on_host(number: Value) -> Value:
    base, views = chain_to(number, Kind.VIEW)
    if hint(base.numel) > _MOST_FETCHED:
        return number
    value = P.transfer(base, device=_HOST)
    for view in views:
        (value,) = value.builder.apply(view.prim, [value], view.params)
    return value


@lowers(torch_internals.REQUIRE)
def require(call: aten.Call, violation: Size, message: str) -> list[Value]:
    """The splitter gives the condition as a size that is zero where it holds."""
    call.builder.apply(P.require_zero, (), {"size": violation, "message": message})
    return []


def wait_tensor(call: aten.Call, x: Value) -> Value:
    """A collective in the pass has its own wait, so only an input can still be in flight."""
    if base_of(x, Kind.VIEW, P.stop_gradient).node:
        return x
    arrived = P.wait(x, strides=None)
    return P.revalue(arrived, x) if x.dtype.is_floating_point else arrived


if torch.distributed.is_available():
    lowers(torch_internals.wait_op())(wait_tensor)
