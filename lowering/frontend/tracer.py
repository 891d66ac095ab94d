"""Turns recorded ATen calls, with their views and writes, into functional IR."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fusionbackend.lowering import aten
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.aten.scalars import HOST_FLOAT
from fusionbackend.lowering.frontend.aliases import Alias, Storage, TracedTensor, ViewStep
from fusionbackend.lowering.frontend.foreign_calls import lower_foreign
from fusionbackend.lowering.ir import Builder, Kind, Node, Program, Recompute, Scope, TensorType, Value
from fusionbackend.lowering.ir.matching import base_of, chain_to
from fusionbackend.lowering.ir.rewriting import Copier
from fusionbackend.lowering.recording.records import AtenCall, OwnBackward, Recording, Slot, TensorMeta
from fusionbackend.lowering.symbolic.sizes import Shape, hint
from fusionbackend.lowering.symbolic.strides import may_overlap
from fusionbackend.lowering.trees import leaves, map_leaves
from fusionbackend.lowering.unsupported import Reason, Unsupported

_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
# An odd number that spreads the numbers of streams over all bits of a seed.
_SEED_STEP = 0x2545F4914F6CDD1D
_HOST_FLOAT = TensorMeta(HOST_FLOAT, (), False)


@dataclass
class Tracer:
    builder: Builder = field(default_factory=Builder)
    # In a program that a node will hold: for each input that it adds, how the caller gets the operand.
    borrowed: list[Callable[[Tracer], Value]] | None = None
    # What eager would keep for backward, each with its value at that time.
    saved_by_eager: list[tuple[Storage, Value]] = field(default_factory=list)
    floats: dict[str, TracedTensor] = field(default_factory=dict)
    _seeds: dict[torch.device, Value] = field(default_factory=dict)
    _rules: dict[OwnBackward, tuple[Program, list[Callable[[Tracer], Value]]]] = field(default_factory=dict)
    _view_programs: dict[tuple[AtenCall, TensorType], tuple[Value, list[Value]]] = field(default_factory=dict)
    _streams: Iterator[int] = field(default_factory=lambda: itertools.count(1))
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

    def fresh(self, value: Value, meta: TensorMeta) -> TracedTensor:
        storage = Storage(value, meta)
        self._changed[storage] = None
        return TracedTensor(Alias(storage, meta))

    def host_float(self, name: str) -> Value:
        """The value that carries a Python float. Unless a node has given it, it is an input."""
        if name not in self.floats:
            self.floats[name] = self.input(_HOST_FLOAT)
            if self.borrowed is not None:
                self.borrowed.append(lambda caller: caller.host_float(name))
        return self.read(self.floats[name].alias)

    def random(self, type: TensorType) -> Value:
        return P.uniform(self._seed(type.device), shape=type.shape, stream=next(self._streams))

    def _seed(self, device: torch.device) -> Value:
        """Each call of a nested program is given a seed, so that running it again repeats its numbers."""
        if self.borrowed is None:
            return self.builder.apply(P.seed, (), {"device": device})[0]
        if device not in self._seeds:
            self._seeds[device] = (self._outer or self.builder).input(TensorType((), torch.int64, device))
            self.borrowed.append(
                lambda caller: P.bitwise_xor(caller._seed(device), next(caller._streams) * _SEED_STEP % 2**63)
            )
        return self._here(self._seeds[device])

    def run(
        self, recording: Recording, arguments: Sequence[TracedTensor], kept: Container[AtenCall] = ()
    ) -> Any:
        """Apply a recording to its tensor arguments, and return what the node returns.

        A selective checkpoint saves the results of the `kept` calls.
        """
        slots = {Slot(index): tensor for index, tensor in enumerate(arguments)}
        for call in recording.calls:
            start = len(self.builder.nodes)
            self._apply(call, slots, recording.hides_writes)
            if call in kept:
                self._keep(
                    [slots[slot] for slot in call.results if slot in slots], self.builder.nodes[start:]
                )
        self._note_saved(recording, slots, arguments)
        for slot in recording.written:
            _refuse_gradient_into_detached(slots[slot].alias, recording.final_metas[slot])
        if recording.backward:
            self._attach(recording.backward, slots)
        return map_leaves(recording.result, lambda leaf: slots[leaf] if isinstance(leaf, Slot) else leaf)

    def _keep(self, results: Sequence[TracedTensor], added: Sequence[Node]) -> None:
        for result in results:
            node = base_of(result.alias.storage.value, Kind.VIEW, P.revalue, P.stop_gradient).node
            if node and node in added:
                node.scope = node.scope._replace(recompute=Recompute.NONE)

    def _attach(self, backward: OwnBackward, slots: dict[Slot, TracedTensor]) -> None:
        """Give the results the gradient history of a backward that someone wrote."""
        others = list(dict.fromkeys([*backward.gradients, *(slot for slot, _ in backward.read.values())]))
        others = [slot for slot in others if slot not in backward.results]
        results, operands = ([self.read(slots[x].alias) for x in each] for each in (backward.results, others))
        if backward not in self._rules:
            self._rules[backward] = _rule_of(
                backward, dict(zip([*backward.results, *others], results + operands))
            )
        rule, borrowed = self._rules[backward]
        operands += (get(self) for get in borrowed)
        receivers = range(len(backward.gradients))
        for slot, value in zip(
            backward.results, P.with_gradient_rule(results, operands, rule, receivers, backward.once)
        ):
            alias = slots[slot].alias
            call = AtenCall(torch.ops.aten.detach.default, (slot,), {}, (slot,), (alias.meta,), True, {})
            step = ViewStep(call, call.op, 0, history=self.fresh(value, alias.meta).alias.storage)
            slots[slot] = TracedTensor(Alias(alias.storage, alias.meta, alias, step))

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

    def layout_of(self, alias: Alias) -> P.Strided | None:
        """Where eager has a tensor's elements in its storage."""
        storage = alias.storage
        layout: P.Strided | None = P.Strided(storage.value.shape, storage.meta.strides)
        for parent, step in alias.lineage():
            source, chain = chain_to(
                self._view_program(step, parent.meta.type)[1], Kind.VIEW, P.stop_gradient
            )
            views = (node for node in chain if node.prim.kind is Kind.VIEW)
            layout = None if source.node else P.viewed(layout, views)
        return layout and P.Strided(layout.shape, alias.meta.strides, layout.offset)

    def _apply(self, call: AtenCall, slots: dict[Slot, TracedTensor], hides_writes: bool) -> None:
        if call.foreign:
            lower_foreign(self, call, slots)
            return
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
            self.write(slots[call.args[position]].alias, value, with_grad=False, changes_version=False)
        if in_place:
            targets = leaves(call.args[0], Slot)
            for target, new in zip(targets, results, strict=True):
                assert new
                if new.dtype.is_floating_point and call.grad_enabled:
                    # Even an op that ignores the old value leaves it a gradient of zeros.
                    new = P.overwrite(new, self.read(slots[target].alias))
                self.write(slots[target].alias, new, call.grad_enabled)
            return
        for slot, meta, result in zip(call.results, call.metas, results):
            if slot and meta and result:
                slots[slot] = self.fresh(result, meta)
                slots[slot].alias.storage.is_blank = op.overloadpacket.__name__ in _ALLOCATIONS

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
        if step.history:
            return P.revalue(P.stop_gradient(base), self._here(step.history.value))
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

    def write(self, alias: Alias, value: Value, with_grad: bool, changes_version: bool = True) -> None:
        storage = alias.storage
        if may_overlap(tuple(map(hint, storage.value.shape)), tuple(map(hint, storage.meta.strides))):
            raise Unsupported("writes to a tensor whose elements may share memory", Reason.ALIASING)
        value = _fit(value, alias.meta.type)
        for parent, step in reversed(alias.lineage()):
            if step.history and with_grad:
                step.history.value, self._changed[step.history] = value, None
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


def _rule_of(
    backward: OwnBackward, forward: dict[Slot, Value]
) -> tuple[Program, list[Callable[[Tracer], Value]]]:
    """A program from the cotangents and these values of forward to the gradients, and what else it takes."""
    borrowed: list[Callable[[Tracer], Value]] = []
    tracer = Tracer(borrowed=borrowed)
    slots = {Slot(index): tracer.input(meta) for index, meta in enumerate(backward.results.values())}
    given = {slot: tracer.builder.input(value.type) for slot, value in forward.items()}
    slots |= {slot: tracer.fresh(given[source], meta) for slot, (source, meta) in backward.read.items()}
    try:
        for call in backward.calls:
            tracer._apply(call, slots, False)
    except Unsupported as cause:
        raise Unsupported(f"in its backward: {cause.detail}", cause.reason) from None
    gradients = (
        P.restated_as(tracer.read(slots[gradient].alias), given[receiver].shape)
        for receiver, gradient in backward.gradients.items()
    )
    return tracer.builder.finish(gradients), borrowed


def _refuse_gradient_into_detached(alias: Alias, after: TensorMeta) -> None:
    steps = itertools.takewhile(
        lambda step: not step.history, (step for _, step in reversed(alias.lineage()))
    )
    detached = any(step.op is torch.ops.aten.detach.default for step in steps)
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
