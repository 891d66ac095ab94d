"""A region for nvFuser, which cuts it into kernels by its own rules."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch

from fusionbackend.executors.interface import Executor, Region, name_after_ops
from fusionbackend.executors.nvfuser.definition import Definition, DefinitionWriter, passed_layout
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.planning.writer import FunctionWriter
from fusionbackend.executors.runtime.plan import load_source
from fusionbackend.lowering import prims as P
from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.ir import Kind, Node, Value, ancestry
from fusionbackend.lowering.prims import Strided
from fusionbackend.lowering.symbolic.strides import with_strides

# nvFuser's compile time grows faster than a region's size.
_MOST_NODES = 200


class Fusion:
    """A built definition. nvFuser compiles it at the first call, and again when sizes need another kernel."""

    def __init__(self, source: str, device: int) -> None:
        import nvfuser_direct

        with nvfuser_direct.FusionDefinition() as self._definition:
            load_source(source, "define", {"DataType": nvfuser_direct.DataType})(self._definition)
        self._source = source
        self._device = device

    def __reduce__(self) -> tuple[Any, ...]:
        return fusion_for, (self._source, self._device)

    def __call__(
        self, layouts: Sequence[tuple[tuple[int, ...], tuple[int, ...]]], *arguments: Any
    ) -> list[torch.Tensor]:
        # A fused multiply-add rounds differently from eager, and from the same value recomputed.
        results = self._definition.execute(arguments, device=self._device, _disable_options=["fma"])
        for flag in results[len(layouts) :]:
            torch_internals.assert_on_device(flag, "index out of range")
        # Where no arithmetic is involved, nvFuser returns a view. Buffers must be fresh.
        taken = {torch_internals.storage_identity(x) for x in arguments if isinstance(x, torch.Tensor)}
        buffers = []
        for result, (shape, wanted) in zip(results, layouts):
            if result.shape != shape:
                raise RuntimeError(f"nvFuser returned the shape {tuple(result.shape)} instead of {shape}")
            buffer = with_strides(result, wanted)
            if torch_internals.storage_identity(buffer) in taken:
                buffer = P.copy.reference(buffer, wanted)
            taken.add(torch_internals.storage_identity(buffer))
            buffers.append(buffer)
        return buffers


@functools.cache
def fusion_for(source: str, device: int) -> Fusion:
    """Equal definitions share their kernels, across layers, passes and graphs."""
    return Fusion(source, device)


class FusionRegion(Region):
    definition: Definition
    fusion: Fusion

    def __init__(self, executor: Executor, roots: Sequence[Node], placement: Placement) -> None:
        self.executor = executor
        self.roots = roots
        self.placement = placement
        made = {value for node in self.nodes for value in node.outputs}
        self.reads = {x: None for node in self.nodes for x in node.inputs if x not in made}
        self.name = name_after_ops(self.nodes)

    @functools.cached_property
    def nodes(self) -> Sequence[Node]:
        return ancestry(self.roots, self.placement.buffers)

    @property
    def source(self) -> str | None:
        return self.definition.source if hasattr(self, "definition") else None

    def merged(self, later: Region) -> tuple[Region, int] | str:
        if len({*self.nodes, *later.nodes}) > _MOST_NODES:
            return "the region would be too large"
        if self.roots[0].output.device != later.roots[0].output.device:
            return "they are on different devices"
        own = set(self.writes)
        in_memory = (value for node in later.nodes for value in self.executor.reads_from_memory(node))
        if not own.isdisjoint(self.placement.views.get(value, [value])[0] for value in in_memory):
            return "the consumer slices or indexes the producer's result, which has to be in memory"
        if any(node.prim is P.uniform for node in (*self.nodes, *later.nodes)):
            return "random numbers are drawn in a region of their own"
        saved = sum(value.likely_bytes for value in later.reads if value in own or value in self.reads)
        largest = min(max(v.likely_bytes for v in r.writes) for r in (self, later))
        if own.isdisjoint(later.reads) and saved * 4 <= largest:
            return "they share too little"
        return FusionRegion(self.executor, [*self.roots, *later.roots], self.placement), saved

    def generate(self, needed: Collection[Value]) -> None:
        buffers = self.placement.buffers
        # Views of the inputs are taken outside, where they cost nvFuser no reshape or slice.
        outside = {value: (value, Strided(value.shape, buffers[value] or ())) for value in self.reads}
        inner = []
        for node in self.nodes:
            value = node.output
            is_view = node.prim.kind is Kind.VIEW and node.prim is not P.broadcast and node not in self.roots
            buffer, layout = outside.get(node.inputs[0], (None, None)) if is_view else (None, None)
            if buffer and (layout := P.viewed(layout, [node])):
                outside[value] = (buffer, layout)
            elif node.prim is P.narrow:
                outside[value] = self.placement.views[value]
            else:
                inner.append(node)
        used = (x for node in inner if node.prim is not P.transfer for x in node.inputs)
        self._outputs = {v: buffers[v] or () for v in self.writes if v in needed}
        self._inputs = {value: outside[value] for value in (*used, *self._outputs) if value in outside}
        writer = DefinitionWriter({value: layout for value, (_, layout) in self._inputs.items()}, inner)
        self.definition = writer.finish(self._outputs)
        self.fusion = fusion_for(self.definition.source, self.roots[0].output.device.index)

    def emit(self, writer: FunctionWriter) -> None:
        arguments = [
            writer.literal(tuple((value.shape, strides) for value, strides in self._outputs.items()))
        ]
        arguments += [writer.view(buffer, passed_layout(layout)) for buffer, layout in self._inputs.values()]
        for scalar, dtype in self.definition.scalars:
            source = f"{writer.name(scalar)}.item()" if isinstance(scalar, Value) else writer.literal(scalar)
            arguments.append(f"float({source})" if dtype.is_floating_point else source)
        writer.attempt(self, self.fusion, self.name, ", ".join(arguments), list(self._outputs), returned=True)
