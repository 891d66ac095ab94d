"""Which attention goes to cuDNN."""

import dataclasses
import functools
from collections.abc import Sequence, Set
from typing import Any

import torch

from fusionbackend.executors.codegen import FunctionWriter
from fusionbackend.executors.cudnn import graphs
from fusionbackend.executors.cudnn.calls import AttentionCall
from fusionbackend.executors.cudnn.lengths import with_lengths
from fusionbackend.executors.interface import Executor, LibraryCall, Region, missing_gpu
from fusionbackend.executors.placement import Placement
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.arithmetic import row_major_strides
from fusionbackend.lowering.dtypes import LOW_PRECISION
from fusionbackend.lowering.ir import Node, Program, rewrite
from fusionbackend.lowering.sizes import Shape, hint


def _call_for(node: Node) -> AttentionCall:
    settings = {name: value for name, value in node.params.items() if name != "kernel"}
    return AttentionCall(node.output.device.index, **settings)


class CudnnCall(LibraryCall):
    @property
    def source(self) -> str:
        (node,) = self.roots
        return f"# {_call_for(node)} on {[list(x.shape) for x in P.attended(node)]}\n"

    def emit(self, writer: FunctionWriter) -> None:
        (node,) = self.roots
        call = _call_for(node)
        arguments = [writer.bind(self.executor.cache, "cache")]
        function: Any = call.backward
        if node.prim is P.attention:
            function = call.forward
            out, row_sums, seed, offset = node.outputs
            shape = (*row_sums.shape, 1)
            results = [
                writer.allocate(out),
                writer.allocate(row_sums, P.Strided(shape, row_major_strides(shape))),
                writer.allocate(seed, P.Strided((1,), (1,))) if call.dropout else writer.leave_out(seed),
                writer.leave_out(offset),
            ]
            arguments.append(str(len(writer.attempts) + 1))
        else:
            results = list(map(writer.allocate, node.outputs))
        arguments += [f"[{', '.join(results)}]", *map(writer.operand, node.inputs)]
        writer.attempt(self, function, f"cudnn_{self.name}", ", ".join(arguments), node.outputs)


class CudnnExecutor(Executor):
    name = "cudnn"
    fuses = False

    def unavailable(self) -> str | None:
        if why := missing_gpu():
            return why
        try:
            import cudnn
        except ModuleNotFoundError:
            return "nvidia-cudnn-frontend is not installed"
        except Exception as error:
            return f"cuDNN frontend does not load: {error}"
        version = tuple(int(part) for part in cudnn.__version__.split(".")[:2])
        return f"cuDNN frontend {cudnn.__version__} is older than 1.18" if version < (1, 18) else None

    def identity(self) -> str:
        return f"{graphs.versions()} {torch.backends.cuda.cudnn_sdp_enabled()}"

    def claims(self, node: Node) -> bool:
        if node.prim not in P.ATTENTION or node.output.device.type != "cuda":
            return False
        why = self._refusal(node)
        if why:
            self.declined[f"{node.prim.name}: {why}"] = None
        return why is None

    def _refusal(self, node: Node) -> str | None:
        """The same answer for an attention's forward and backward, which share state."""
        q, k, v, *extras = P.attended(node)
        if q.dtype not in LOW_PRECISION:
            return f"it takes float16 and bfloat16, not {q.dtype}"
        if hint(q.shape[3]) % 8 or hint(v.shape[3]) % 8:
            return f"it needs a head size that is a multiple of 8, not {q.shape[3]}"
        if torch.are_deterministic_algorithms_enabled() or not torch.backends.cuda.cudnn_sdp_enabled():
            return "torch's settings rule it out"
        has_bias = "bias" in node.params["extras"]
        # Eager passes cuDNN over when the bias needs a gradient.
        call = dataclasses.replace(
            _call_for(node), bias_gradient=has_bias and node.params["kernel"] != "cudnn"
        )
        if "key_lengths" in call.extras and "query_lengths" not in call.extras:
            call, extras = (
                dataclasses.replace(call, extras=(*call.extras, "query_lengths")),
                [*extras, extras[-1]],
            )
        return _ask_cudnn(call, tuple((tuple(map(hint, x.shape)), x.dtype) for x in (q, k, v, *extras)))

    def prepare(self, program: Program, input_strides: Sequence[Shape | None], owned: Set[Node]) -> Program:
        return rewrite(
            program, lambda node, operands: with_lengths(node, operands) if node in owned else None
        )

    def region(self, root: Node, placement: Placement) -> Region:
        return CudnnCall(self, root, placement)


@functools.lru_cache(maxsize=256)
def _ask_cudnn(call: AttentionCall, types: tuple[tuple[tuple[int, ...], torch.dtype], ...]) -> str | None:
    operands = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in types]
    q, _, v = operands[:3]
    state: list[Any] = [
        q.new_empty((*q.shape[:3], v.shape[3])),
        q.new_empty((*q.shape[:3], 1), dtype=torch.float32),
        q.new_empty(1, dtype=torch.int64),
        None,
    ]
    forward = call.forward_tensors(state, *operands)
    backward = call.backward_tensors(operands[: 3 + call.bias_gradient], state[0], *state, *operands)
    return graphs.refusal(call.problem(forward)) or graphs.refusal(call.problem(backward))
