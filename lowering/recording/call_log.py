"""Notes each ATen call that is made on fake tensors, in a form that has a lowering where there is one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from fusionbackend.lowering import aten, torch_internals
from fusionbackend.lowering.aten.scalars import ScalarTable
from fusionbackend.lowering.prims import TensorData
from fusionbackend.lowering.prims.foreign import Callee
from fusionbackend.lowering.recording import foreach, found_sizes
from fusionbackend.lowering.recording.as_eager import eager_forms
from fusionbackend.lowering.recording.as_eager.refusals import refuse_as_eager_does
from fusionbackend.lowering.recording.foreign_use import foreign_use, written_arguments
from fusionbackend.lowering.recording.records import AtenCall, Foreign, Recording, Slot, meta_of
from fusionbackend.lowering.symbolic.strides import same_layout
from fusionbackend.lowering.torch_internals import OpOverload
from fusionbackend.lowering.trees import leaves, map_leaves
from fusionbackend.lowering.unsupported import Reason, Unsupported


class CallLog(torch_internals.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self, scalars: ScalarTable, arguments: Sequence[torch.Tensor], sizes: Iterable[Any] | None = None
    ) -> None:
        """`sizes` are Dynamo's names for those that depend on data, in the order in which calls find them."""
        super().__init__()
        self.scalars = scalars
        self.grad_enabled = torch.is_grad_enabled()
        self.recording = Recording()
        self.tensors = list(arguments)
        self.argument_count = len(arguments)
        self.slots = {id(tensor): Slot(index) for index, tensor in enumerate(arguments)}
        self.written: list[torch.Tensor] = []
        self.saved: list[torch.Tensor] = []
        self._has_wrappers = False
        self._sizes: Iterator[Any] | None = None if sizes is None else iter(sizes)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(torch_internals.is_wrapper_type, types)):  # It makes calls on the tensors inside it.
            self._has_wrappers = True
            return NotImplemented
        if isinstance(op, torch_internals.HigherOrderOperator):
            return self._run_foreign(op, args, kwargs)
        if op.namespace == "prim" or op.overloadpacket.__name__.startswith(("sym_", "is_")):
            return op(*args, **kwargs)
        refuse_as_eager_does(op, args, kwargs)
        if form := self._other_form(op, args, kwargs):
            with self:
                return form()
        if found_sizes.finds_size(op, args) or not (
            op.namespace in ("aten", "prims") or aten.has_lowering(op)
        ):
            return self._run_foreign(op, args, kwargs)
        if op is torch.ops.aten.as_strided_.default and self._keeps_layout(*args, **kwargs):
            # Global average pooling restates the strides of its dimensions of size 1.
            self._log(torch.ops.aten.squeeze_.dims, (args[0], []), {}, op(*args, **kwargs))
            return args[0]
        result = eager_forms.as_eager_gives_it(op, args, op(*args, **kwargs))
        if self._is_decomposed(op):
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
            self.written += written_arguments(op, args, kwargs)
        return result

    def _other_form(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """A function that makes other calls in this one's place."""
        if not aten.has_lowering(op) and torch_internals.is_composite(op):
            return lambda: op.decompose(*args, **kwargs)
        if single := foreach.single_form(op, args):
            returns = bool(torch_internals.schema_of(op).returns)
            return lambda: (foreach.for_each(single, args, kwargs), None)[not returns]
        # Dynamo's form of some optimizer steps, in newer releases of torch.
        if str(op) == "prims.fma.default":
            return lambda: args[0] * args[1] + args[2]
        return found_sizes.by_positions(op, args)

    def _is_decomposed(self, op: OpOverload) -> bool:
        return op in aten.DECOMPOSED and op not in aten.REGISTERED

    def _run_foreign(self, op: Any, args: Any, kwargs: Any) -> Any:
        callee, name, written, has_effect = foreign_use(op, args, kwargs)
        with torch_internals.new_sizes_ignored(self.scalars.shape_env):
            result = op(*args, **kwargs)
        found = found_sizes.name_sizes(result, self._sizes, self.scalars, op)
        if callee is Callee.SIZING_OP and not (found or isinstance(result, torch.Tensor)):
            raise Unsupported(f"the result of {op} depends on data", Reason.DATA_DEPENDENT)
        self.written += written
        slots = tuple(self.slots[id(tensor)] for tensor in written if id(tensor) in self.slots)
        self._log(op, args, kwargs, result, Foreign(callee, name, slots, found, has_effect or bool(found)))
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

    def _log(
        self, op: OpOverload, args: Any, kwargs: Any, result: Any, foreign: Foreign | None = None
    ) -> None:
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
        self.recording.calls.append(AtenCall(op, args, kwargs, slots, metas, with_grad, forms, foreign))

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

    def calls_for(self, slots: Iterable[Slot]) -> list[AtenCall]:
        """Without those that a subclass makes on the side, as a DTensor does to learn a result's shape."""
        calls = self.recording.calls
        if self._has_wrappers:
            written = set(map(torch_internals.storage_identity, self.written))
            homes = [torch_internals.storage_identity(x) for x in self.tensors]
            needed = {homes[slot.index] for slot in slots} | written.intersection(
                homes[: self.argument_count]
            )
            calls = []
            for call in reversed(self.recording.calls):
                touched = (*call.results, *(call.foreign.written if call.foreign else ()))
                if (call.foreign and call.foreign.has_effect) or any(
                    x and homes[x.index] in needed for x in touched
                ):
                    needed.update(homes[slot.index] for slot in leaves((call.args, call.kwargs), Slot))
                    calls.insert(0, call)
        return calls

    def finish(self, result: Any) -> Recording:
        recording, argument_count = self.recording, self.argument_count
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
        held = (inner for tensor in self.saved for inner in torch_internals.plain_tensors_in(tensor))
        saved = set(map(torch_internals.storage_identity, held))
        recording.saved = [
            Slot(index)
            for index, x in enumerate(self.tensors)
            if torch_internals.storage_identity(x) in saved
        ]
        return recording

    def save(self, tensor: torch.Tensor) -> torch.Tensor:
        """A hook for the tensors that autograd saves."""
        self.saved.append(tensor)
        return tensor
