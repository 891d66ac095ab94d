"""Runs one node of a Dynamo graph on fake tensors and records the ATen calls that it makes.

Torch thereby resolves indexing, keyword forms and autocast. Layers repeat, so recordings are memoised.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from fusionbackend.lowering import aten, torch_internals
from fusionbackend.lowering.aten.scalars import SYMBOLIC, ScalarTable
from fusionbackend.lowering.frontend import eager_forms, foreach
from fusionbackend.lowering.ir import TensorType
from fusionbackend.lowering.modes import Mode, mode_restored
from fusionbackend.lowering.prims import TensorData
from fusionbackend.lowering.symbolic.sizes import Shape, Size
from fusionbackend.lowering.symbolic.strides import same_layout
from fusionbackend.lowering.torch_internals import OpOverload
from fusionbackend.lowering.trees import leaves, map_leaves
from fusionbackend.lowering.unsupported import Reason, Unsupported


@dataclass(frozen=True)
class TensorMeta:
    """All that is known of a tensor at compile time."""

    type: TensorType
    strides: Shape
    requires_grad: bool


def meta_of(tensor: torch.Tensor, scalars: ScalarTable) -> TensorMeta:
    if not torch_internals.is_plain_tensor(tensor):
        kind = type(tensor).__name__.replace("FakeTensor", "tensor")
        raise Unsupported(f"uses a {kind} that is not a plain dense tensor", Reason.UNSUPPORTED_TENSOR)
    shape, strides = (tuple(map(scalars.convert, sizes)) for sizes in (tensor.shape, tensor.stride()))
    return TensorMeta(TensorType(shape, tensor.dtype, tensor.device), strides, tensor.requires_grad)


@dataclass(frozen=True)
class Slot:
    """One tensor of a recording. The node's tensor arguments come first, in order."""

    index: int


@dataclass(frozen=True, eq=False)
class AtenCall:
    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Slots and metas of the tensors returned, in order. Both are None for one that is never used.
    results: tuple[Slot | None, ...]
    metas: tuple[TensorMeta | None, ...]
    grad_enabled: bool
    # The sizes among those of its tensors that Dynamo's guards make equal to another, with that other.
    equal_forms: Mapping[Size, Size]


@dataclass(eq=False)
class Recording:
    calls: list[AtenCall] = field(default_factory=list)
    # What the node returned, with slots for tensors.
    result: Any = None
    # The arguments and the results, as they are after the node has run.
    final_metas: dict[Slot, TensorMeta] = field(default_factory=dict)
    # For each of those, the first slot that shares its memory.
    homes: dict[Slot, Slot] = field(default_factory=dict)
    written: set[Slot] = field(default_factory=set)
    # The tensors whose memory eager keeps for backward.
    saved: list[Slot] = field(default_factory=list)
    # Whether it returns `x.data`, whose writes leave the version of `x` alone.
    hides_writes: bool = False
    # The name of an `autograd.Function` that ran inside, of which the calls show only the forward.
    custom_backward: str | None = None


class _FreshTensor(torch.autograd.Function):
    """Makes a tensor that requires grad and is no leaf, so that it may be written to."""

    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, make: Callable[[], torch.Tensor]) -> torch.Tensor:
        return make()


class _CallLog(torch_internals.TorchDispatchMode):
    def __init__(self, scalars: ScalarTable, arguments: list[torch.Tensor]) -> None:
        super().__init__()
        self.scalars = scalars
        self.grad_enabled = torch.is_grad_enabled()
        self.recording = Recording()
        self.tensors = list(arguments)
        self.argument_count = len(arguments)
        self.slots = {id(tensor): Slot(index) for index, tensor in enumerate(arguments)}
        self.written: list[torch.Tensor] = []
        self.saved: list[torch.Tensor] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim" or op.overloadpacket.__name__.startswith(("sym_", "is_")):
            return op(*args, **kwargs)
        _refuse_data_dependence(op, args)
        if not aten.has_lowering(op) and torch_internals.is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        if single := foreach.single_form(op, args):
            with self:
                results = foreach.for_each(single, args, kwargs)
            return results if torch_internals.schema_of(op).returns else None
        # Dynamo's form of some optimizer steps, in newer releases of torch.
        if str(op) == "prims.fma.default":
            with self:
                return args[0] * args[1] + args[2]
        if op is torch.ops.aten.as_strided_.default and self._keeps_layout(*args, **kwargs):
            # Global average pooling restates the strides of its dimensions of size 1.
            self._log(torch.ops.aten.squeeze_.dims, (args[0], []), {}, op(*args, **kwargs))
            return args[0]
        result = eager_forms.with_eager_strides(op, args, op(*args, **kwargs))
        if op in aten.DECOMPOSED and op not in aten.REGISTERED:
            with self:
                parts = torch_internals.decomposition_of(op)(*args, **kwargs)
            # The copy gives each result the strides of the real op's.
            for part, whole in zip(leaves(parts, torch.Tensor), leaves(result, torch.Tensor), strict=True):
                self._log(torch.ops.aten.clone.default, (part,), {}, whole)
        elif op is torch.ops.aten.detach.default and self._is_private_constant(args[0]):
            # Factories end in a detach that means nothing.
            self._log(torch.ops.aten.alias.default, args, kwargs, result)
        else:
            self._log(op, args, kwargs, result)
            self.written += _written_arguments(op, args, kwargs)
        return result

    def _keeps_layout(self, tensor: torch.Tensor, size: Any, stride: Any, storage_offset: Any = None) -> bool:
        meta, (shape, strides) = (
            meta_of(tensor, self.scalars),
            map_leaves((size, stride), self.scalars.convert),
        )
        is_same = tuple(shape) == meta.type.shape and storage_offset is None
        return is_same and same_layout(meta.type.shape, meta.strides, tuple(strides))

    def _is_private_constant(self, tensor: torch.Tensor) -> bool:
        slot = self.slots.get(id(tensor))
        return slot is not None and slot.index >= self.argument_count and not tensor.requires_grad

    def _log(self, op: OpOverload, args: Any, kwargs: Any, result: Any) -> None:
        operands = [x for x in leaves((args, kwargs), torch.Tensor) if id(x) in self.slots]
        args, kwargs = map_leaves((args, kwargs), self.describe)
        tensors = result if isinstance(result, tuple | list) else [result]
        used = [t if isinstance(t, torch.Tensor) else None for t in tensors[: aten.USED_RESULTS.get(op)]]
        metas = tuple(None if t is None else meta_of(t, self.scalars) for t in used)
        slots = tuple(None if t is None else self._new_slot(t) for t in used)
        # A custom op's own autograd node turns gradients off around it.
        with_grad = (
            self.grad_enabled if op in aten.REGISTERED and op.namespace != "aten" else torch.is_grad_enabled()
        )
        sizes = (self.scalars.convert(size) for x in (*used, *operands) if x is not None for size in x.shape)
        forms = self.scalars.equal_forms(sizes)
        self.recording.calls.append(AtenCall(op, args, kwargs, slots, metas, with_grad, forms))

    def _new_slot(self, tensor: torch.Tensor) -> Slot:
        if id(tensor) not in self.slots:
            self.slots[id(tensor)] = Slot(len(self.tensors))
            self.tensors.append(tensor)
        return self.slots[id(tensor)]

    def describe(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return self.scalars.convert(value)
        if id(value) in self.slots:
            return self.slots[id(value)]
        data = torch_internals.known_data(value)
        return None if data is None else TensorData(data)

    def finish(self, result: Any) -> Recording:
        recording, argument_count = self.recording, self.argument_count
        recording.custom_backward = _custom_backward(
            leaves(result, torch.Tensor) + self.tensors[:argument_count]
        )
        recording.result = map_leaves(result, self.describe)
        returned = leaves(recording.result, Slot)
        if len(returned) != len(leaves(result, torch.Tensor)):
            raise Unsupported("returns a tensor that no op computed", Reason.UNSUPPORTED_OP)
        first_in_storage: dict[int, Slot] = {}
        for slot in [*map(Slot, range(argument_count)), *returned]:
            tensor = self.tensors[slot.index]
            recording.final_metas[slot] = meta_of(tensor, self.scalars)
            recording.homes[slot] = first_in_storage.setdefault(
                torch_internals.storage_identity(tensor), slot
            )
        homes = (first_in_storage.get(torch_internals.storage_identity(tensor)) for tensor in self.written)
        recording.written = {home for home in homes if home and home.index < argument_count}
        saved = set(
            map(torch_internals.storage_identity, filter(torch_internals.is_plain_tensor, self.saved))
        )
        recording.saved = [
            Slot(index)
            for index, x in enumerate(self.tensors)
            if torch_internals.storage_identity(x) in saved
        ]
        return recording


def _refuse_data_dependence(op: OpOverload, args: Any) -> None:
    """Running such an op would add a symbol to Dynamo's shape environment."""
    if op is torch.ops.aten.index.Tensor:
        dependent = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    else:
        dependent = torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags
    if dependent and not torch_internals.is_composite(op):
        raise Unsupported(f"the result of {op} depends on data", Reason.DATA_DEPENDENT)


def _custom_backward(tensors: list[torch.Tensor]) -> str | None:
    seen = {tensor.grad_fn for tensor in tensors}
    pending = list(seen)
    while pending:
        step = pending.pop()
        if step is None or step.name() == "_FreshTensorBackward":
            continue
        if isinstance(step, torch.autograd.function.BackwardCFunction):
            return step.name()
        fresh = {following for following, _ in step.next_functions} - seen
        seen |= fresh
        pending += fresh
    return None


def _written_arguments(op: OpOverload, args: Any, kwargs: Any) -> list[torch.Tensor]:
    parameters = torch_internals.schema_of(op).arguments
    given = {**dict(zip((parameter.name for parameter in parameters), args)), **kwargs}
    written = [p.name for p in parameters if p.alias_info and p.alias_info.is_write]
    # Batch norm updates its statistics without saying so in its schema.
    if given.get("training"):
        written += ["running_mean", "running_var"]
    return leaves([given.get(name) for name in written], torch.Tensor)


def _memo_key(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return (isinstance(value, list), *map(_memo_key, value))
    if isinstance(value, dict):
        return (dict, *((name, _memo_key(item)) for name, item in value.items()))
    if isinstance(value, slice):
        return (slice, *map(_memo_key, (value.start, value.stop, value.step)))
    if isinstance(value, SYMBOLIC):
        return (type(value), torch_internals.expression_of(value))
    # 1, 1.0 and True are equal in Python, and so are 0.0 and -0.0.
    return (type(value), repr(value) if isinstance(value, float) else value)


class Recorder:
    def __init__(self, fake_mode: Any, scalars: ScalarTable) -> None:
        self.fake_mode = fake_mode
        self.scalars = scalars
        self._memo: dict[Any, Recording] = {}

    def record(self, target: Any, args: Any, kwargs: Any, mode: Mode) -> Recording:
        """`target` is a function or a method's name. Tensor arguments are given as `TensorMeta`s."""
        key = (target, _memo_key(args), _memo_key(kwargs), mode)
        if key not in self._memo:
            with mode_restored() as entry, torch_internals.tracing(self.fake_mode), warnings.catch_warnings():
                # Dynamo has already run the node and shown its warnings.
                warnings.simplefilter("ignore")
                args, kwargs = map_leaves((args, kwargs), self._materialise)
                mode.switch_from(entry)
                arguments = leaves((args, kwargs), torch.Tensor)
                log = _CallLog(self.scalars, arguments)
                # These hooks also keep the user's away, which are for real tensors.
                with log, torch.autograd.graph.saved_tensors_hooks(log.saved.append, lambda x: x):
                    result = eager_forms.function_for(target)(*args, **kwargs)
                self._memo[key] = log.finish(result)
                self._memo[key].hides_writes = target is torch_internals.data_attribute
        return self._memo[key]

    def _materialise(self, value: Any) -> Any:
        if not isinstance(value, TensorMeta):
            return value
        type = value.type
        shape, strides = ([self.scalars.original(s) for s in sizes] for sizes in (type.shape, value.strides))

        def make() -> torch.Tensor:
            return torch.empty_strided(shape, strides, dtype=type.dtype, device=type.device)

        if not value.requires_grad:
            return make()
        with torch.enable_grad():
            return _FreshTensor.apply(torch.empty(0, device="cpu", requires_grad=True), make)
