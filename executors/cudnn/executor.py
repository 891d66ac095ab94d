"""Which attention goes to cuDNN."""

import dataclasses
import functools
from collections.abc import Sequence, Set
from typing import Any

import torch

from fusionbackend.executors.cudnn import graphs
from fusionbackend.executors.cudnn.calls import AttentionCall
from fusionbackend.executors.cudnn.documents import by_tokens
from fusionbackend.executors.cudnn.lengths import with_lengths
from fusionbackend.executors.interface import LibraryCall, Region, missing_gpu
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.planning.writer import FunctionWriter
from fusionbackend.executors.torch.unfused import UnfusedExecutor
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Program, rewrite
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION
from fusionbackend.lowering.prims.attention_kernels import DOCUMENTS
from fusionbackend.lowering.prims.cudnn_faults import is_blackwell, known_fault
from fusionbackend.lowering.symbolic.arithmetic import row_major_strides
from fusionbackend.lowering.symbolic.sizes import Shape, depends_on_data, hint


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
            # A checkpoint may repeat the call from a graph with other kernels, so those must not count.
            earlier = (each.region.roots[0].prim is P.attention for each in writer.attempts)
            arguments.append(str(sum(earlier) + 1))
        else:
            results = list(map(writer.allocate, node.outputs))
        arguments += [f"[{', '.join(results)}]", *map(writer.operand, node.inputs)]
        writer.attempt(self, function, f"cudnn_{self.name}", ", ".join(arguments), node.outputs)


class CudnnExecutor(UnfusedExecutor):
    name = "cudnn"
    takes_flags = True

    def unavailable(self) -> str | None:
        if why := missing_gpu():
            return why
        try:
            import cudnn
        except ModuleNotFoundError:
            return "nvidia-cudnn-frontend is not installed"
        except Exception as error:
            return f"cuDNN frontend does not load: {error}"
        is_old = _frontend_version() < (1, 18)
        return f"cuDNN frontend {cudnn.__version__} is older than 1.18" if is_old else None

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
        if depends_on_data((*q.shape, *k.shape)):
            return "its sizes depend on data, and may be zero"
        if hint(q.shape[3]) % 8 or hint(v.shape[3]) % 8:
            return f"it needs a head size that is a multiple of 8, not {q.shape[3]}"
        if torch.are_deterministic_algorithms_enabled() or not torch.backends.cuda.cudnn_sdp_enabled():
            return "torch's settings rule it out"
        if why := _distrust(node):
            return why
        # Eager passes cuDNN over when the bias needs a gradient.
        bias_gradient = "bias" in node.params["extras"] and node.params["kernel"] != "cudnn"
        call = dataclasses.replace(_call_for(node), bias_gradient=bias_gradient)
        missing = {"key_lengths", "query_lengths"}.difference(call.extras)
        if len(missing) == 1:
            call = dataclasses.replace(call, extras=(*call.extras, *missing))
            extras.append(extras[-1])
        return _ask_cudnn(call, tuple((tuple(map(hint, x.shape)), x.dtype) for x in (q, k, v, *extras)))

    def prepare(self, program: Program, input_strides: Sequence[Shape | None], owned: Set[Node]) -> Program:
        dense = {node for node in owned if node.params["extras"] != DOCUMENTS}
        return rewrite(program, lambda node, given: with_lengths(node, given) if node in dense else None)

    def region(self, root: Node, placement: Placement) -> Region:
        return CudnnCall(self, root, placement)


def _frontend_version() -> tuple[int, ...]:
    import cudnn

    return tuple(int(part) for part in cudnn.__version__.split(".")[:2])


def _distrust(node: Node) -> str | None:
    """cuDNN's own check of support passes some problems that it gets wrong."""
    import cudnn

    device, dtype, params = node.output.device, node.output.dtype, node.params
    shapes = [tuple(map(hint, x.shape)) for x in P.attended(node)[:3]]
    if params["scale"] is not None and params["scale"] <= 0:
        return "it needs a positive scale"
    if params["dropout"] and is_blackwell(device) and _frontend_version() < (1, 23):
        return "on Blackwell, dropout needs cuDNN frontend 1.23"
    if why := known_fault(shapes[0], device, cudnn.backend_version()):
        return why
    # Torch looks only at the types and shapes.
    q, k, v = (torch.empty(shape[3], dtype=dtype, device=device).expand(shape) for shape in shapes)
    with torch.cuda.device(device):
        problem = torch.backends.cuda.SDPAParams(q, k, v, None, params["dropout"], False, True)
        is_trusted = torch.backends.cuda.can_use_cudnn_attention(problem)
    return None if is_trusted else "torch keeps these shapes off cuDNN on this card"


@functools.lru_cache(maxsize=256)
def _ask_cudnn(call: AttentionCall, types: tuple[tuple[tuple[int, ...], torch.dtype], ...]) -> str | None:
    operands = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in types]
    q, _, v = operands[:3]
    out = q.new_empty((*q.shape[:3], v.shape[3]))
    if call.extras == DOCUMENTS:
        out, *operands[:3] = map(by_tokens, (out, *operands[:3]))
    state: list[Any] = [
        out,
        q.new_empty((*q.shape[:3], 1), dtype=torch.float32),
        q.new_empty(1, dtype=torch.int64),
        None,
    ]
    forward = call.forward_tensors(state, *operands)
    backward = call.backward_tensors(operands[: 3 + call.bias_gradient], state[0], *state, *operands)
    return graphs.refusal(call.problem(forward)) or graphs.refusal(call.problem(backward))
