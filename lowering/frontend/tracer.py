"""Turns recorded ATen calls, with their views and writes, into functional IR.

A `Storage` holds the current value of a base tensor. An `Alias` reaches it through a chain of view
calls, which is replayed forwards to read and inverted to write.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fusionbackend.lowering import aten
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.aten.scalars import HOST_FLOAT
from fusionbackend.lowering.frontend.recording import AtenCall, Recording, Slot, TensorMeta
from fusionbackend.lowering.ir import Builder, Kind, Scope, TensorType, Value
from fusionbackend.lowering.ir.matching import chain_to
from fusionbackend.lowering.ir.rewriting import Copier
from fusionbackend.lowering.symbolic.sizes import Shape, hint
from fusionbackend.lowering.symbolic.strides import may_overlap
from fusionbackend.lowering.trees import leaves, map_leaves
from fusionbackend.lowering.unsupported import Reason, Unsupported


@dataclass(eq=False)
class Storage:
    value: Value
    meta: TensorMeta
    input: Value | None = None
    writes: int = 0
    # Whether autograd would have seen one of the writes.
    written_with_grad: bool = False
    # Whether one of them would have advanced the tensor's version counter.
    changes_version: bool = False


@dataclass(frozen=True)
class ViewStep:
    call: AtenCall
    op: Any
    result: int
    hides_writes: bool = False

    @property
    def detaches(self) -> bool:
        return not self.call.grad_enabled or self.op is torch.ops.aten.detach.default


@dataclass(eq=False)
class Alias:
    storage: Storage
    meta: TensorMeta
    parent: Alias | None = None
    step: ViewStep | None = None
    # The value last read, and the storage's count of writes at that time.
    cached: tuple[Value, int] | None = None

    def lineage(self) -> list[tuple[Alias, ViewStep]]:
        """Each step from the base to here, with the alias that it is applied to."""
        links = []
        alias = self
        while alias.parent and alias.step:
            links.append((alias.parent, alias.step))
            alias = alias.parent
        return links[::-1]


@dataclass(eq=False)
class TracedTensor:
    """One tensor object. An op such as `squeeze_` points it at another alias."""

    alias: Alias
    is_input: bool = False


@dataclass
class Tracer:
    builder: Builder = field(default_factory=Builder)
    # What eager would keep for backward, each with its value at that time.
    saved_by_eager: list[tuple[Storage, Value]] = field(default_factory=list)
    _host_floats: dict[str, Value] = field(default_factory=dict)
    _view_programs: dict[tuple[AtenCall, TensorType], tuple[Value, list[Value]]] = field(default_factory=dict)
    _random_streams: int = 0
    # Inside a nested call: the builder around it, the inputs that stand for its values, and the new storages.
    _outer: Builder | None = None
    _captured: dict[Value, Value] = field(default_factory=dict)
    _changed: dict[Storage, None] = field(default_factory=dict)

    @contextlib.contextmanager
    def nested(self, scope: Scope) -> Iterator[None]:
        """What runs inside becomes one call, which returns the new value of each storage."""
        outer, inner = self.builder, Builder(scope=scope)
        self._outer, self.builder, self._captured, self._changed = outer, inner, {}, {}
        yield
        self._outer, self.builder = None, outer
        body = inner.finish(storage.value for storage in self._changed)
        for storage, value in zip(self._changed, outer.apply(P.call, list(self._captured), {"body": body})):
            storage.value = value

    def _here(self, value: Value) -> Value:
        if value.builder is not self._outer:
            return value
        if value not in self._captured:
            self._captured[value] = self.builder.input(value.type)
        return self._captured[value]

    def input(self, meta: TensorMeta) -> TracedTensor:
        value = (self._outer or self.builder).input(meta.type)
        return TracedTensor(Alias(Storage(value, meta, value), meta), is_input=True)

    def host_float(self, name: str) -> Value:
        """The input that carries a Python float, added on first use."""
        if name not in self._host_floats:
            self._host_floats[name] = self.builder.input(HOST_FLOAT)
        return self._here(self._host_floats[name])

    def random(self, type: TensorType) -> Value:
        self._random_streams += 1
        (seed,) = self.builder.apply(P.seed, (), {"device": type.device})
        return P.uniform(seed, shape=type.shape, stream=self._random_streams)

    def run(self, recording: Recording, arguments: Sequence[TracedTensor]) -> Any:
        """Apply a recording to its tensor arguments, and return what the node returns."""
        slots = {Slot(index): tensor for index, tensor in enumerate(arguments)}
        for call in recording.calls:
            self._apply(call, slots, recording.hides_writes)
        self._note_saved(recording, slots, arguments)
        for slot in recording.written:
            _refuse_gradient_into_detached(slots[slot].alias, recording.final_metas[slot])
        return map_leaves(recording.result, lambda leaf: slots[leaf] if isinstance(leaf, Slot) else leaf)

    def _note_saved(
        self, recording: Recording, slots: dict[Slot, TracedTensor], arguments: Sequence[TracedTensor]
    ) -> None:
        if self._outer:  # Eager runs it again, on the same tensors.
            tensors = arguments
        else:
            # A user calls `clone` to be free to write to the original.
            clones = leaves(recording.result, Slot) if self.builder.origin.op == "clone" else []
            tensors = [slots[slot] for slot in (*recording.saved, *clones) if slot in slots]
        self.saved_by_eager += [(x.alias.storage, x.alias.storage.value) for x in tensors]

    def read(self, alias: Alias) -> Value:
        writes, visible = alias.storage.writes, (self.builder, self._outer)
        stale = []
        while alias.parent and not (
            alias.cached and alias.cached[1] == writes and alias.cached[0].builder in visible
        ):
            stale.append(alias)
            alias = alias.parent
        value = self._here(alias.cached[0] if alias.parent and alias.cached else alias.storage.value)
        for view in reversed(stale):
            assert view.step
            value = self._viewed(view.step, value)
            view.cached = (value, writes)
        return value

    def _apply(self, call: AtenCall, slots: dict[Slot, TracedTensor], hides_writes: bool) -> None:
        op, in_place = aten.resolve(call.op)
        if op in aten.VIEWS and isinstance(call.args[0], Slot):
            self._apply_view(call, op, in_place, slots, hides_writes)
            return

        def operand(leaf: Any) -> Any:
            if isinstance(leaf, P.TensorData) and not op.overloadpacket.__name__.startswith("lift_fresh"):
                raise Unsupported("uses a tensor from outside the graph")
            if not isinstance(leaf, Slot):
                return leaf
            value = self.read(slots[leaf].alias)
            return value if call.grad_enabled else P.stop_gradient(value)

        results, side_writes = self._lower(call, op, *map_leaves((call.args, call.kwargs), operand))
        for position, value in side_writes.items():
            self._write(slots[call.args[position]].alias, value, with_grad=False, changes_version=False)
        if in_place:
            targets = leaves(call.args[0], Slot)
            for target, new in zip(targets, results, strict=True):
                assert new
                if new.dtype.is_floating_point and call.grad_enabled:
                    # Even an op that ignores the old value leaves it a gradient of zeros.
                    new = P.overwrite(new, self.read(slots[target].alias))
                self._write(slots[target].alias, new, call.grad_enabled)
            return
        for slot, meta, result in zip(call.results, call.metas, results):
            if slot and meta and result:
                slots[slot] = TracedTensor(Alias(Storage(result, meta), meta))
                self._changed[slots[slot].alias.storage] = None

    def _apply_view(
        self, call: AtenCall, op: Any, in_place: bool, slots: dict[Slot, TracedTensor], hides_writes: bool
    ) -> None:
        base = slots[call.args[0]]
        if in_place and base.is_input:
            raise Unsupported("changes the shape of a tensor from another subgraph", Reason.ALIASING)
        parent = base.alias
        for index, (slot, meta) in enumerate(zip(call.results, call.metas, strict=True)):
            assert slot and meta
            alias = Alias(parent.storage, meta, parent, ViewStep(call, op, index, hides_writes))
            self.read(alias)
            if in_place:
                base.alias = alias
            else:
                slots[slot] = TracedTensor(alias)

    def _view_program(self, step: ViewStep, type: TensorType) -> tuple[Value, Value]:
        """The operand and the result in a program of the step's own primitives.

        All results of an `unbind` are lowered at once, and each is then replayed by itself.
        """
        call = step.call
        if (call, type) not in self._view_programs:
            scratch = Tracer()
            start = scratch.builder.input(type)
            source = P.stop_gradient(start) if step.detaches else start
            results, _ = scratch._lower(call, step.op, (source, *call.args[1:]), call.kwargs)
            self._view_programs[call, type] = start, [result for result in results if result]
        start, views = self._view_programs[call, type]
        return start, views[step.result]

    def _viewed(self, step: ViewStep, base: Value) -> Value:
        start, view = self._view_program(step, base.type)
        copier = Copier(self.builder, keeps_origins=False)
        copier.values[start] = base
        return copier[view]

    def _lower(
        self, call: AtenCall, op: Any, args: Any, kwargs: Any
    ) -> tuple[list[Value | None], dict[int, Value]]:
        types = agreed = [meta.type if meta else None for meta in call.metas]
        if forms := call.equal_forms:

            def in_agreed_forms(shape: Shape) -> Shape:
                return tuple(forms.get(size, size) for size in shape)

            agreed = [type and type.with_shape(in_agreed_forms(type.shape)) for type in types]
            args, kwargs = map_leaves(
                (args, kwargs),
                lambda x: P.restate(x, shape=in_agreed_forms(x.shape)) if isinstance(x, Value) else x,
            )
        context = aten.Call(self.builder, agreed, self.host_float, self.random)
        returned = aten.lowering_of(op)(context, *args, **kwargs)
        results = returned if isinstance(returned, tuple | list) else [returned]
        fitted = [
            P.restate(_fit(value, known), shape=type.shape) if value and known and type else None
            for value, known, type in zip(results, agreed, types)
        ]
        return fitted, context.side_writes

    def _write(self, alias: Alias, value: Value, with_grad: bool, changes_version: bool = True) -> None:
        storage = alias.storage
        if may_overlap(tuple(map(hint, storage.value.shape)), tuple(map(hint, storage.meta.strides))):
            raise Unsupported("writes to a tensor whose elements may share memory", Reason.ALIASING)
        value = _fit(value, alias.meta.type)
        for parent, step in reversed(alias.lineage()):
            with_grad = with_grad and not step.detaches
            changes_version = changes_version and not step.hides_writes
            value = self._write_through(step, self.read(parent), value)
        if value.dtype.is_floating_point and not with_grad:
            value = P.revalue(P.stop_gradient(value), self._here(storage.value))
        storage.value, self._changed[storage] = value, None
        storage.writes += 1
        storage.written_with_grad |= with_grad
        storage.changes_version |= changes_version

    def _write_through(self, step: ViewStep, base: Value, update: Value) -> Value:
        """`base` after the view that `step` takes of it has become `update`."""
        source, chain = chain_to(self._view_program(step, base.type)[1], Kind.VIEW, P.stop_gradient)
        if source.node:
            raise Unsupported(f"writes through the view {step.op}", Reason.ALIASING)
        views = [(node.prim, node.params) for node in chain if isinstance(node.prim, P.View)]
        bases = [base]
        for view, params in views[:-1]:
            bases.append(self.builder.apply(view, [bases[-1]], params)[0])
        for (view, params), source in reversed(list(zip(views, bases))):
            update = view.write_through(source, update, **params)
        return update


def _refuse_gradient_into_detached(alias: Alias, after: TensorMeta) -> None:
    detached = any(step.op is torch.ops.aten.detach.default for _, step in alias.lineage())
    if detached and after.requires_grad:
        raise Unsupported("gives a detached view a gradient history of its own", Reason.ALIASING)


def _fit(value: Value, type: TensorType) -> Value:
    """A lowering's result may have a wider type, or other dimensions of size 1."""
    if value.shape != type.shape:
        ours, eager = ([size for size in shape if size != 1] for shape in (value.shape, type.shape))
        if ours != eager:
            raise Unsupported(f"its result would have shape {value.shape}, which may not be {type.shape}")
        value = P.reshape(value, shape=type.shape)
    return P.convert(P.transfer(value, device=type.device), type.dtype)
