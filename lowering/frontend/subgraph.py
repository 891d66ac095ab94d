"""Lowers a run of recorded nodes to one program, and says how to restore aliasing at its border."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.autodiff.vjp import active_values
from fusionbackend.lowering.frontend.aliases import Alias, Storage, TracedTensor, ViewStep
from fusionbackend.lowering.frontend.eager_saving import EagerUse, use_of_inputs, use_of_outputs
from fusionbackend.lowering.frontend.stepping import trace_steps
from fusionbackend.lowering.frontend.tracer import Tracer
from fusionbackend.lowering.ir import Kind, Node, Program, Value
from fusionbackend.lowering.ir.dtypes import DTYPES, FLOAT8
from fusionbackend.lowering.recording.records import RecordedNode, Recording, Slot, TensorMeta
from fusionbackend.lowering.symbolic.sizes import Shape, product
from fusionbackend.lowering.symbolic.strides import densified, is_dense
from fusionbackend.lowering.trees import leaves
from fusionbackend.lowering.unsupported import Reason, Unsupported


@dataclass
class Output:
    """A returned tensor: an input or a result of the program, seen through some views."""

    is_input: bool
    position: int
    views: Sequence[ViewStep] = ()
    # The result that it takes its gradient history from, if that is not its base's.
    history: int | None = None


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
    # Their new values are the last results.
    write_backs: list[WriteBack]
    # A backward under `create_graph` holds values that were not saved. A rewrite must not make those matter.
    is_backward: bool = False
    eager_use_of_inputs: EagerUse = EagerUse()
    eager_use_of_outputs: EagerUse = EagerUse()


def check_lowers(recording: Recording, arguments: Sequence[TensorMeta]) -> None:
    """Raise `Unsupported` unless the recording lowers, to results that require grad where eager's do."""
    made = [(meta, call) for call in recording.calls for meta in call.metas if meta]
    computed = (meta for meta, call in made if not (call.foreign or call.op is torch.ops.aten.detach.default))
    refused = [meta for meta in (*arguments, *(meta for meta, _ in made)) if meta.type.dtype not in DTYPES]
    refused += (meta for meta in (*arguments, *computed) if meta.type.dtype is torch.uint64)
    if refused:
        raise Unsupported(f"uses a tensor of {refused[0].type.dtype}", Reason.UNSUPPORTED_TENSOR)
    tracer = Tracer()
    tensors = [TracedTensor(tracer.input(meta).alias) for meta in arguments]
    sources = [tracer.read(tensor.alias) for tensor, meta in zip(tensors, arguments) if meta.requires_grad]
    results = [tracer.read(tensor.alias) for tensor in leaves(tracer.run(recording, tensors), TracedTensor)]
    if node := next(filter(_computes_in_float8, tracer.builder.nodes), None):
        raise Unsupported(f"needs {node.prim} on a float8 tensor", Reason.UNSUPPORTED_TENSOR)
    if recording.backward or all(call.grad_enabled for call in recording.calls):
        active = active_values(tracer.builder.nodes, sources)
        for value, slot in zip(results, leaves(recording.result, Slot)):
            if (value in active) != recording.final_metas[slot].requires_grad:
                raise Unsupported("its lowering differs from eager in whether the result requires grad")


def _computes_in_float8(node: Node) -> bool:
    """Eager has no kernels for that, and is left to say so."""
    if not any(operand.dtype in FLOAT8 for operand in node.inputs):
        return False
    only_moves = node.prim.kind in (Kind.VIEW, Kind.MOVEMENT) or isinstance(node.prim, P.GradientMarker)
    is_write = node.prim is P.scatter and not node.params["accumulate"]
    takes_float8 = (P.convert, P.where, P.eq, P.ne, P.scaled_matmul, P.foreign, P.wait, P.custom_gradient)
    return not (only_moves or is_write or node.prim in takes_float8 or node.prim.holds_programs)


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
    trace_steps(steps, traced, tracer, {})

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
        is_input = storage in input_storages
        if not is_input and sharers[storage] == 1 and _covers_storage(alias):
            described.append(Output(False, add_result(tracer.read(alias), alias.meta)))
            continue
        if not is_input and storage not in positions:
            positions[storage] = add_result(storage.value, storage.meta)
        history = add_result(tracer.read(alias), _gapless(alias.meta)) if alias.has_own_history else None
        described.append(
            Output(is_input, (input_storages if is_input else positions)[storage], views, history)
        )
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


def _covers_storage(alias: Alias) -> bool:
    """Whether a view can stand in for its base: it holds each element exactly once."""
    shape = alias.meta.type.shape
    return product(shape) == product(alias.storage.meta.type.shape) and is_dense(shape, alias.meta.strides)


def _gapless(meta: TensorMeta) -> TensorMeta:
    return TensorMeta(meta.type, densified(meta.type.shape, meta.strides), meta.requires_grad)
