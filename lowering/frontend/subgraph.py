"""Lowers a run of recorded nodes to one program, and says how to restore aliasing at its border."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusionbackend.lowering import aten, torch_internals
from fusionbackend.lowering.autodiff.vjp import active_values
from fusionbackend.lowering.frontend.eager_saving import EagerUse, use_of_inputs, use_of_outputs
from fusionbackend.lowering.frontend.recording import Recording, Slot, TensorMeta
from fusionbackend.lowering.frontend.tracer import Alias, Storage, TracedTensor, Tracer, ViewStep
from fusionbackend.lowering.ir import Origin, Program, Recompute, Scope, Value
from fusionbackend.lowering.ir.dtypes import DTYPES
from fusionbackend.lowering.symbolic.sizes import Shape, product
from fusionbackend.lowering.symbolic.strides import densified, is_dense
from fusionbackend.lowering.trees import leaves, map_leaves
from fusionbackend.lowering.unsupported import Reason, Unsupported


@dataclass
class RecordedNode:
    """One node. Without a recording it takes item `index` of its only argument."""

    name: Hashable
    arguments: Sequence[Hashable]
    origin: Origin
    # The number of the activation checkpoint that it lies in, or zero.
    checkpoint: int = 0
    recording: Recording | None = None
    index: Any = None


@dataclass
class Output:
    """A returned tensor: an input or a result of the program, seen through some views."""

    is_input: bool
    position: int
    views: Sequence[ViewStep] = ()


@dataclass
class WriteBack:
    input: int
    result: int
    with_grad: bool
    changes_version: bool


@dataclass
class Lowered:
    program: Program
    inputs: list[TensorMeta]
    # The strides that eager gives each of the program's results.
    result_strides: list[Shape]
    outputs: list[Output]
    write_backs: list[WriteBack]
    # A backward under `create_graph` holds values that were not saved. A rewrite must not make those matter.
    is_backward: bool = False
    eager_use_of_inputs: EagerUse = EagerUse()
    eager_use_of_outputs: EagerUse = EagerUse()


class NodesFailed(Exception):
    """Nodes that lower on their own do not lower among their neighbours."""

    def __init__(self, causes: Mapping[Any, Unsupported]) -> None:
        super().__init__()
        self.causes = causes


def check_lowers(recording: Recording, arguments: Sequence[TensorMeta]) -> None:
    """Raise `Unsupported` unless the recording lowers, to results that require grad where eager's do."""
    for meta in (*arguments, *(meta for call in recording.calls for meta in call.metas if meta)):
        if meta.type.dtype not in DTYPES:
            raise Unsupported(f"uses a tensor of {meta.type.dtype}", Reason.UNSUPPORTED_TENSOR)
    tracer = Tracer()
    tensors = [TracedTensor(tracer.input(meta).alias) for meta in arguments]
    sources = [tracer.read(tensor.alias) for tensor, meta in zip(tensors, arguments) if meta.requires_grad]
    results = [tracer.read(tensor.alias) for tensor in leaves(tracer.run(recording, tensors), TracedTensor)]
    is_registered = all(call.op in aten.REGISTERED for call in recording.calls)
    if recording.custom_backward and not (
        is_registered and torch_internals.is_ops_backward(recording.custom_backward)
    ):
        raise Unsupported(f"has a backward of its own, {recording.custom_backward}", Reason.HIGHER_ORDER_OP)
    if all(call.grad_enabled for call in recording.calls):
        active = active_values(tracer.builder.nodes, sources)
        for value, slot in zip(results, leaves(recording.result, Slot)):
            if (value in active) != recording.final_metas[slot].requires_grad:
                raise Unsupported("its lowering differs from eager in whether the result requires grad")


def lower_subgraph(
    inputs: Mapping[Any, TensorMeta],
    host_floats: Sequence[str],
    symbols: tuple[str, ...],
    steps: Sequence[RecordedNode],
    outputs: Sequence[Hashable],
) -> Lowered:
    tracer = Tracer()
    traced: dict[Hashable, Any] = {name: tracer.input(meta) for name, meta in inputs.items()}
    input_storages = {tensor.alias.storage: position for position, tensor in enumerate(traced.values())}
    metas = list(inputs.values()) + [
        TensorMeta(tracer.host_float(name).type, (), False) for name in host_floats
    ]
    failures: dict[Hashable, Unsupported] = {}
    for checkpoint, group in itertools.groupby(steps, lambda step: step.checkpoint):
        scope = Scope(f"checkpoint {checkpoint}", Recompute.ALL, spares_memory=True)
        with tracer.nested(scope) if checkpoint else contextlib.nullcontext():
            for step in group:
                try:
                    traced[step.name] = _trace(step, [traced[name] for name in step.arguments], tracer)
                except Unsupported as cause:
                    # Going on finds the other failures in the same pass.
                    failures[step.name] = cause
                    traced[step.name] = _stand_in(step, tracer)
    if failures:
        raise NodesFailed(failures)

    results: list[tuple[Value, Shape]] = []
    positions: dict[Storage, int] = {}

    def add_result(value: Value, meta: TensorMeta) -> int:
        results.append((value, meta.strides))
        return len(results) - 1

    aliases: list[Alias] = [traced[name].alias for name in outputs]
    sharers = Counter(alias.storage for alias in aliases)
    described = []
    for alias in aliases:
        storage, views = alias.storage, [step for _, step in alias.lineage()]
        if storage in input_storages:
            described.append(Output(True, input_storages[storage], views))
        elif sharers[storage] == 1 and _covers_storage(alias):
            described.append(Output(False, add_result(tracer.read(alias), alias.meta)))
        else:
            if storage not in positions:
                positions[storage] = add_result(storage.value, storage.meta)
            described.append(Output(False, positions[storage], views))
    write_backs = [
        WriteBack(
            position,
            add_result(storage.value, _gapless(storage.meta)),
            storage.written_with_grad,
            storage.changes_version,
        )
        for storage, position in input_storages.items()
        if storage.writes
    ]
    program = tracer.builder.finish((value for value, _ in results), symbols)
    return Lowered(
        program,
        metas,
        [strides for _, strides in results],
        described,
        write_backs,
        eager_use_of_inputs=use_of_inputs(list(input_storages), tracer.saved_by_eager),
        eager_use_of_outputs=use_of_outputs([alias.storage for alias in aliases], tracer.saved_by_eager),
    )


def _trace(step: RecordedNode, arguments: Sequence[Any], tracer: Tracer) -> Any:
    tracer.builder.origin = step.origin
    return tracer.run(step.recording, arguments) if step.recording else arguments[0][step.index]


def _stand_in(step: RecordedNode, tracer: Tracer) -> Any:
    """The results of a step as a later subgraph would get them."""
    assert step.recording
    metas = step.recording.final_metas
    return map_leaves(step.recording.result, lambda x: tracer.input(metas[x]) if isinstance(x, Slot) else x)


def _covers_storage(alias: Alias) -> bool:
    """Whether a view can stand in for its base: it holds each element exactly once."""
    shape = alias.meta.type.shape
    return product(shape) == product(alias.storage.meta.type.shape) and is_dense(shape, alias.meta.strides)


def _gapless(meta: TensorMeta) -> TensorMeta:
    return TensorMeta(meta.type, densified(meta.type.shape, meta.strides), meta.requires_grad)
