"""Lowers calls that the pass makes as they are: custom ops, users' Triton kernels and collectives."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from fusionbackend.lowering import aten, torch_internals
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.aten.registry import lowers
from fusionbackend.lowering.aten.scalars import HostFloat
from fusionbackend.lowering.frontend.aliases import Alias, Storage, TracedTensor
from fusionbackend.lowering.frontend.records import AtenCall, Slot
from fusionbackend.lowering.ir import Kind, Recompute, Value
from fusionbackend.lowering.ir.matching import base_of, chain_to
from fusionbackend.lowering.prims.foreign import Argument, Buffer, Callee, Memory, Signature
from fusionbackend.lowering.symbolic.arithmetic import row_major_strides
from fusionbackend.lowering.symbolic.sizes import Expr, Size, hint
from fusionbackend.lowering.torch_internals import OpOverload
from fusionbackend.lowering.trees import leaves, map_leaves
from fusionbackend.lowering.unsupported import Reason, Unsupported

if TYPE_CHECKING:
    from fusionbackend.lowering.frontend.tracer import Tracer

_PLAIN = (type(None), int, float, str, Expr, torch.dtype, torch.device, torch.layout, torch.memory_format)
_COLLECTIVES = ("_c10d_functional", "_c10d_functional_autograd", "_dtensor")
# The numbers of a tensor up to this size all come to the host at once, as `tolist` asks for each in turn.
_MOST_FETCHED = 4096
_HOST = torch.device("cpu")


def foreign_use(op: Any, args: Any, kwargs: Any) -> tuple[Callee, str, list[torch.Tensor], bool]:
    """The kind of a call, its name, the tensors that it writes to, and whether it has any other effect."""
    if torch_internals.is_triton_launch(op):
        name, keys = torch_internals.triton_kernel_and_writes(kwargs)
        return Callee.TRITON_KERNEL, name, [kwargs["kwargs"][key] for key in keys], not keys
    if not isinstance(op, OpOverload):
        raise Unsupported(f"calls {op}, a higher-order op", Reason.HIGHER_ORDER_OP)
    schema, written = torch_internals.schema_of(op), written_arguments(op, args, kwargs)
    if any(result.alias_info and not result.alias_info.is_write for result in schema.returns):
        raise Unsupported(f"{op} returns a view, and has no lowering", Reason.ALIASING)
    if op.namespace == "aten":
        return Callee.SIZING_OP, op.name(), written, True
    if op.namespace in _COLLECTIVES:
        if written:
            raise Unsupported(f"{op} is a collective that works in place", Reason.UNSUPPORTED_OP)
        return Callee.COLLECTIVE, op.name(), [], True
    has_effect = torch_internals.has_declared_effect(op) or not (written or schema.returns)
    return Callee.CUSTOM_OP, op.name(), written, has_effect


def written_arguments(op: OpOverload, args: Any, kwargs: Any) -> list[torch.Tensor]:
    parameters = torch_internals.schema_of(op).arguments
    given = {**dict(zip((parameter.name for parameter in parameters), args)), **kwargs}
    written = [p.name for p in parameters if p.alias_info and p.alias_info.is_write]
    # Batch norm updates its statistics without saying so in its schema.
    if op.namespace == "aten" and given.get("training"):
        written += ["running_mean", "running_var"]
    return leaves([given.get(name) for name in written], torch.Tensor)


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
            return memories.whole(_on_host(value) if use.found[0].dim is None else value)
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
