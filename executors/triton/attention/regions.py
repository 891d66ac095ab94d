"""The steps of a pass that run a `scored_attention`, its backward or the summary of its mask."""

from collections.abc import Mapping, Sequence

from fusionbackend.executors.interface import Executor, LibraryCall
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.planning.writer import FunctionWriter
from fusionbackend.executors.torch.layouts import TorchLayouts
from fusionbackend.executors.triton.attention import tiles
from fusionbackend.executors.triton.attention.backward import KeysPrinter, QueriesPrinter, scratch_layout
from fusionbackend.executors.triton.attention.counts import CountsPrinter
from fusionbackend.executors.triton.attention.forward import ForwardPrinter
from fusionbackend.executors.triton.attention.lists import ListsPrinter
from fusionbackend.executors.triton.codegen.source import KernelSource
from fusionbackend.executors.triton.launch.launcher import InTurn, Launcher
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Value
from fusionbackend.lowering.prims import Strided
from fusionbackend.lowering.symbolic.arithmetic import row_major_strides
from fusionbackend.lowering.symbolic.sizes import Shape, hint
from fusionbackend.lowering.symbolic.strides import dense_strides, memory_order

PRIMITIVES = (*P.SCORED_ATTENTION, P.tile_counts, P.tile_lists)
_WITH_CHANNELS = ("cotangent", "out", "q", "k", "v")


def tilings_for(node: Node, shared_bytes: int) -> tiles.Tilings:
    named = P.scored_operands(node).named
    return tiles.tilings(max(hint(named[name].shape[3]) for name in "qv"), named["q"].dtype, shared_bytes)


def with_channels_together(
    node: Node, given: Sequence[Value], strides: Mapping[Value, Shape | None]
) -> list[Value]:
    """The planner leaves inputs as they lie, so they are copied here. `strides` are the inputs'."""
    operands = list(given)
    for position, (name, value) in enumerate(P.scored_operands(node).named.items()):
        if name in _WITH_CHANNELS and (own := strides.get(value)) and own[3] != 1 != value.shape[3]:
            operands[position] = P.copy(operands[position], strides=row_major_strides(value.shape))
    return operands


class AttentionLayouts(TorchLayouts):
    """Channels lie side by side, as do the keys of a bias. Each result lies like its operand."""

    def suits(self, node: Node, position: int, layout: Strided) -> bool:
        if node.prim not in P.SCORED_ATTENTION:
            return True
        operands = P.scored_operands(node)
        names = list(operands.named)
        if position < len(names):
            return names[position] not in _WITH_CHANNELS or layout.strides[3] == 1 or layout.shape[3] == 1
        return layout.shape[2:] != operands.scores_shape[2:] or layout.strides[3] in (0, 1)

    def forecast(self, node: Node, operands: Sequence[Shape | None]) -> list[Shape] | None:
        if node.prim not in P.SCORED_ATTENTION:
            return super().forecast(node, operands)
        strides = dict(zip(P.scored_operands(node).named, operands))
        orders: list[Sequence[int]] = [range(4)] * len(node.outputs)
        for position, name in enumerate("q" if node.prim is P.scored_attention else "qkv"):
            order = memory_order(node.outputs[position].shape, strides[name] or ())
            orders[position] = (*(dim for dim in order if dim != 3), 3)
        return [dense_strides(value.shape, order) for value, order in zip(node.outputs, orders)]


ATTENTION_LAYOUTS = AttentionLayouts()


class AttentionRegion(LibraryCall):
    launchers: list[Launcher]

    def __init__(self, executor: Executor, node: Node, placement: Placement) -> None:
        super().__init__(executor, node, placement)
        self.placement, self.device = placement, node.output.device
        self.sources: list[KernelSource] = []

    @property
    def source(self) -> str | None:
        return "\n\n".join(each.code.text(each.name) for each in self.sources) or None

    def generate(self, shared_bytes: int) -> None:
        (node,), placement, name = self.roots, self.placement, self.name
        if node.prim not in P.SCORED_ATTENTION:
            printer = ListsPrinter if node.prim is P.tile_lists else CountsPrinter
            self.sources = [printer(node, placement).print(name)]
            return
        tilings = tilings_for(node, shared_bytes)
        if node.prim is P.scored_attention:
            self.sources = [ForwardPrinter(node, placement, tilings.forward).print(name)]
            return
        scratch = {node.outputs[-1]: scratch_layout(node)}
        self.sources = [
            QueriesPrinter(node, placement, tilings.queries, scratch).print(f"{name}_queries"),
            KeysPrinter(node, placement, tilings.keys, scratch).print(f"{name}_keys", tilings.splits_keys),
        ]

    def emit(self, writer: FunctionWriter) -> None:
        (node,) = self.roots
        results = [value for value in node.outputs if not value.type.opaque]
        names = list(map(writer.allocate, results))
        if node.prim is P.scored_attention_backward:
            writer.allocate(node.outputs[-1], scratch_layout(node))
            for share, name in zip(results[3:], names[3:]):
                if (
                    share.shape[2:] == P.scored_operands(node).scores_shape[2:]
                ):  # Empty tiles are never written.
                    writer.line(f"{name}.zero_()")
        arguments = ", ".join(f"({each.arguments(writer, self.device)})" for each in self.sources)
        writer.attempt(self, InTurn(self.launchers), self.name, arguments, results)
