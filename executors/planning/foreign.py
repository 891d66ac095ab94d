"""Calls custom ops, users' Triton kernels and collectives, on tensors that lie as they do in eager."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusionbackend.executors.interface import Executor, Layouts, LibraryCall, Region
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.planning.writer import FunctionWriter
from fusionbackend.executors.runtime import foreign_calls
from fusionbackend.lowering import prims as P
from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.ir import Node, Value
from fusionbackend.lowering.prims import Strided
from fusionbackend.lowering.prims.foreign import Argument, Buffer, Callee, Signature
from fusionbackend.lowering.symbolic.sizes import Shape
from fusionbackend.lowering.symbolic.strides import same_layout, with_strides


class _ForeignLayouts(Layouts):
    def preferred(self, node: Node, position: int) -> Shape | None:
        return node.params["call"].given[position].buffer.strides if node.prim is P.foreign else None

    def suits(self, node: Node, position: int, layout: Strided) -> bool:
        wanted = self.preferred(node, position)
        return wanted is None or same_layout(layout.shape, layout.strides, wanted)

    def forecast(self, node: Node, operands: Sequence[Shape | None]) -> list[Shape] | None:
        if node.prim is P.wait:
            return [node.params["strides"] or operands[0] or ()]
        return [buffer.strides for buffer in node.params["call"].made] or [()]


class _Call(LibraryCall):
    def __init__(self, executor: Executor, node: Node, placement: Placement) -> None:
        super().__init__(executor, node, placement)
        self.call: Signature = node.params["call"]
        self.name = self.call.name
        # A kernel only launches, where other code may do anything on the host.
        self.obstacle = None if self.call.callee is Callee.TRITON_KERNEL else "it calls foreign code"

    @property
    def is_ordered(self) -> bool:
        return True

    @property
    def is_barrier(self) -> bool:
        return bool(self.call.found)

    def emit(self, writer: FunctionWriter) -> None:
        (node,), call = self.roots, self.call
        count = len([*filter(None, call.results)])
        memories = self._memories(writer, iter(node.outputs[count:]))
        statement = f"{self._function(writer)}({self._arguments(writer, memories)})"
        if count or call.found:
            statement = f"returned = {statement}"
        if states := node.inputs[len(call.given) :]:
            devices = tuple(
                dict.fromkeys(x.device for x in (*node.inputs, *node.outputs) if not x.type.opaque)
            )
            context = writer.bind(foreign_calls.same_numbers, "same_numbers")
            statement = f"with {context}({writer.operand(states[0])}, {writer.literal(devices)}): {statement}"
        writer.line(statement)
        if count or call.found:
            self._take_results(writer)
        elif not call.made:
            writer.leave_out(node.output)

    def _memories(self, writer: FunctionWriter, written: Any) -> list[str]:
        (node,), operands, sources = self.roots, iter(self.roots[0].inputs), []
        for memory in self.call.memories:
            if memory.is_blank:
                sources.append(writer.allocate(next(written)))
            elif memory.is_written:
                result, operand = next(written), next(operands)
                writer.start_from(result, operand, may_overwrite=writer.is_alone(operand, node))
                sources.append(writer.operand(result))
            else:
                sources.append(self._laid_out(writer, next(operands), memory.buffer.strides))
        return sources

    def _laid_out(self, writer: FunctionWriter, value: Value, strides: Shape) -> str:
        if writer.placement.lies_with(value, strides):
            return writer.operand(value)
        self.obstacle = "an operand of foreign code has to be copied"
        return (
            f"{writer.bind(with_strides, 'with_strides')}({writer.operand(value)}, {writer.literal(strides)})"
        )

    def _function(self, writer: FunctionWriter) -> str:
        if self.call.callee is Callee.TRITON_KERNEL:
            return writer.bind(torch_internals.launch_triton_kernel, "launch_triton_kernel")
        return writer.bind(foreign_calls.Op(self.call.name), "op")

    def _arguments(self, writer: FunctionWriter, memories: Sequence[str]) -> str:
        def source(item: Any) -> str:
            if isinstance(item, Argument):
                if item.layout is None:
                    return f"{memories[item.memory]}.item()"
                return f"view({memories[item.memory]}, {', '.join(map(writer.literal, item.layout))})"
            if isinstance(item, dict):
                return f"{{{', '.join(f'{key!r}: {source(value)}' for key, value in item.items())}}}"
            if isinstance(item, list):
                return f"[{', '.join(map(source, item))}]"
            return (
                f"({''.join(f'{source(x)}, ' for x in item)})"
                if isinstance(item, tuple)
                else writer.literal(item)
            )

        return ", ".join(
            [*map(source, self.call.args), *[f"**{source(self.call.kwargs)}"] * bool(self.call.kwargs)]
        )

    def _take_results(self, writer: FunctionWriter) -> None:
        (node,), call = self.roots, self.call
        writer.line("returned = returned if isinstance(returned, (tuple, list)) else [returned]")
        for position, dim, size in call.found:
            writer.find(
                size, f"int(returned[{position}])" if dim is None else f"returned[{position}].shape[{dim}]"
            )
        results = [(position, buffer) for position, buffer in enumerate(call.results) if buffer]
        for (position, buffer), value in zip(results, node.outputs):
            source = f"returned[{position}]"
            if call.callee is not Callee.COLLECTIVE:
                source = _checked(writer, source, buffer, call.name)
            writer.line(f"{writer.receive([value])} = {source}")
            if call.callee is Callee.CUSTOM_OP:  # It may have returned a tensor that it keeps.
                writer.protect(value)
        if not call.made:
            writer.leave_out(node.output)
        writer.line("del returned")


class _Wait(LibraryCall):
    obstacle = "it waits for a collective"
    runs_late = True

    def emit(self, writer: FunctionWriter) -> None:
        (node,) = self.roots
        name = torch_internals.wait_op().name()
        source = f"{writer.bind(foreign_calls.Op(name), 'op')}({writer.operand(node.inputs[0])})"
        buffer = Buffer(node.output.type, writer.placement.buffers[node.output] or ())
        writer.line(f"{writer.receive(node.outputs)} = {_checked(writer, source, buffer, name)}")
        if node.params["strides"] is None:
            writer.protect(node.output)


def _checked(writer: FunctionWriter, source: str, buffer: Buffer, name: str) -> str:
    expected = map(
        writer.literal, (buffer.type.shape, buffer.strides, buffer.type.dtype, buffer.type.device, name)
    )
    return f"{writer.bind(foreign_calls.as_foreseen, 'as_foreseen')}({source}, {', '.join(expected)})"


class ForeignExecutor(Executor):
    name = "foreign"
    fuses = False
    layouts = _ForeignLayouts()

    def claims(self, node: Node) -> bool:
        return node.prim is P.foreign or node.prim is P.wait

    def region(self, root: Node, placement: Placement) -> Region:
        return (_Call if root.prim is P.foreign else _Wait)(self, root, placement)
