"""Runs each primitive through its torch reference, and matmuls straight into their buffers."""

import functools
from collections.abc import Callable, Sequence, Set

import torch
from torch import Tensor

from fusionbackend.executors.interface import LibraryCall, Region
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.planning.writer import FunctionWriter
from fusionbackend.executors.torch.convolution import convolve_into, is_for_cudnn, with_biases_apart
from fusionbackend.executors.torch.float8 import emit_scaled_matmul, with_factors_turned
from fusionbackend.executors.torch.padding import pad_matmuls
from fusionbackend.executors.torch.unfused import UnfusedExecutor
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Program, Update, Value
from fusionbackend.lowering.ir.rewriting import Rewriter, rewrite
from fusionbackend.lowering.prims import Strided
from fusionbackend.lowering.prims.unfused_attention import counted_by_sums, written_out
from fusionbackend.lowering.symbolic.sizes import Shape
from fusionbackend.lowering.symbolic.strides import with_strides

# Torch's kernels for these neither wait for the GPU nor draw random numbers.
_CAPTURABLE = (P.convolution, P.convolution_backward, P.pool, P.pool_backward, P.cumsum, P.cat, P.assertion)


class TorchCall(LibraryCall):
    @property
    def is_capturable(self) -> bool:
        return self.roots[0].prim in _CAPTURABLE

    def emit(self, writer: FunctionWriter) -> None:
        (node,) = self.roots
        # Only cuBLAS gives float32 sums of narrower operands.
        if node.prim is P.matmul and (node.output.device.type == "cuda" or not node.params):
            _emit_matmul(node, writer)
        elif node.prim is P.scaled_matmul:
            emit_scaled_matmul(node, writer)
        elif is_for_cudnn(node) and len(node.inputs) == 2:
            arguments = [writer.allocate(node.output), *map(writer.operand, node.inputs)]
            arguments.append(writer.literal(node.params["settings"]))
            writer.line(f"{writer.bind(convolve_into, 'convolve_into')}({', '.join(arguments)})")
        elif isinstance(node.prim, Update):
            writer.start_from(
                node.output, node.inputs[0], may_overwrite=writer.is_alone(node.inputs[0], node)
            )
            arguments = [writer.operand(node.output), *_arguments(node, writer)[1:]]
            writer.line(f"{writer.bind(node.prim.update, node.prim.name)}({', '.join(arguments)})")
        elif node.prim is P.uninitialised:
            writer.allocate(node.output)
        else:
            self._emit_reference(node, writer)

    def _emit_reference(self, node: Node, writer: FunctionWriter) -> None:
        call = f"{writer.bind(node.prim.reference, node.prim.name)}({', '.join(_arguments(node, writer))})"
        if node.prim.kind is Kind.VIEW:
            writer.line(f"{writer.allocate(node.output)}.copy_({call})")
            return
        writer.line(f"{writer.receive(node.outputs)} = {call}")
        for value in node.outputs:
            # The plan's strides are a forecast. Where torch chose others, a copy makes them true.
            if strides := writer.placement.buffers[value]:
                name, fix = writer.name(value), writer.bind(with_strides, "with_strides")
                writer.line(f"{name} = {fix}({name}, {writer.literal(strides)})")


def _emit_matmul(node: Node, writer: FunctionWriter) -> None:
    a, b, *addend = node.inputs
    operands = [*(_addend(value, writer) for value in addend), writer.operand(a), writer.operand(b)]
    function = [["mm", "addmm"], ["bmm", "baddbmm"]][a.rank - 2][len(addend)]
    in_place = addend and writer.is_alone(addend[0], node) and writer.continue_in(node.output, addend[0])
    out = writer.operand(node.output) if in_place else writer.allocate(node.output)
    if in_place:  # Torch takes other strides for a partial overlap, even along a dimension of size 1.
        operands[0] = out
    name = writer.bind(getattr(torch, function), function)
    if node.params:
        name, operands = writer.bind(_multiply_widely, "multiply_widely"), [name, *operands]
    writer.line(f"{name}({', '.join(operands)}, out={out})")


def _multiply_widely(multiply: Callable[..., Tensor], *operands: Tensor, out: Tensor) -> None:
    """Where cuBLAS cannot give a float32 result, the product is rounded first, as it is in eager."""
    *addend, a, b = operands
    if out.dtype is not torch.float32:  # The other narrow dtype, which cuBLAS never gives.
        sums = torch.mm(a, b, torch.float32)
        torch.add(sums, addend[0] if addend else 0, out=out)
        return
    if a.dtype is torch.float16:
        is_offered = not torch.backends.cuda.matmul.allow_fp16_accumulation
    else:
        is_offered = _has_bfloat16_units(a.device)
    if is_offered:
        multiply(*operands, torch.float32, out=out)
    elif addend:
        torch.add(addend[0], a @ b, out=out)
    else:
        out.copy_(a @ b)


@functools.cache
def _has_bfloat16_units(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


def _arguments(node: Node, writer: FunctionWriter) -> list[str]:
    settings = (f"{key}={writer.literal(value)}" for key, value in node.params.items())
    return [*map(writer.operand, node.inputs), *settings]


def _addend(value: Value, writer: FunctionWriter) -> str:
    """cuBLAS adds a bias in the matmul's epilogue only if it is given as a vector."""
    if value.rank == 2 and value in writer.placement.views:
        buffer, layout = writer.placement.views[value]
        if layout.strides[0] == 0 or layout.shape[0] == 1:
            return writer.view(buffer, Strided(layout.shape[1:], layout.strides[1:], layout.offset))
    return writer.operand(value)


def _with_products_in_rows(program: Program) -> Program:
    """A matmul whose transposed result is only copied into some rows writes them itself."""
    if not any(node.prim is P.write_rows for node in program.nodes):
        return program

    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        factors = P.turned_factors(operands[1]) if node.prim is P.write_rows and len(operands) == 2 else None
        return [P.write_rows(operands[0], *factors, **node.params)] if factors else None

    return rewrite(program, rule)


def _with_attention_written_out(program: Program, owned: Set[Node]) -> Program:
    # The earlier rewrites have copied the nodes, but not the programs that they hold.
    ours = {program for node in owned for program in node.programs}

    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        if ours.isdisjoint(node.programs):
            return None
        if node.prim is P.tile_counts:
            return [counted_by_sums(node, operands, rewriter.builder)]
        return written_out(node, operands) if node.prim in P.SCORED_ATTENTION else None

    rewriter = Rewriter(program)
    return rewriter.run(rule) if ours else program


class TorchExecutor(UnfusedExecutor):
    name = "torch"

    def claims(self, node: Node) -> bool:
        return True

    def prepare(self, program: Program, input_strides: Sequence[Shape | None], owned: Set[Node]) -> Program:
        on_gpu = {node for node in owned if node.output.device.type == "cuda"}
        program = _with_products_in_rows(pad_matmuls(program, input_strides, on_gpu))
        program = with_factors_turned(program, input_strides)
        return _with_attention_written_out(with_biases_apart(program), owned)

    def region(self, root: Node, placement: Placement) -> Region:
        return TorchCall(self, root, placement)
