"""Convolutions that cuDNN writes straight into their buffers, with the bias left to a fused kernel."""

from typing import Any

import torch
from torch import Tensor

from fusionbackend.lowering import prims as P
from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.ir import Node, Program, Value, rewrite
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION


def is_for_cudnn(node: Node) -> bool:
    """Whether torch is likely to hand it to cuDNN as it is, and then add the bias in another kernel."""
    if node.prim is not P.convolution:
        return False
    result, (*_, transposed, _, groups) = node.output, node.params["settings"]
    is_plain = result.rank > 3 and groups == 1 and not transposed
    return is_plain and result.device.type == "cuda" and result.dtype in LOW_PRECISION


def with_biases_apart(program: Program) -> Program:
    biased = {node for node in program.nodes if is_for_cudnn(node) and len(node.inputs) == 3}

    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        if node not in biased:
            return None
        x, weight, bias = operands
        per_channel = P.reshape(bias, shape=(bias.numel, *(1,) * (x.rank - 2)))
        return [P.convolution(x, weight, **node.params) + per_channel]

    return rewrite(program, rule) if biased else program


def convolve_into(out: Tensor, x: Tensor, weight: Tensor, settings: tuple[Any, ...]) -> None:
    if not torch_internals.convolves_by_cudnn(x, weight, settings):
        out.copy_(torch.convolution(x, weight, None, *settings))
        return
    stride, padding, dilation, *_, groups = settings
    # Torch's own entry point repeats a setting that is given once for all dimensions.
    padding, stride, dilation = (each * ((x.dim() - 2) // len(each)) for each in (padding, stride, dilation))
    cudnn = torch.backends.cudnn
    deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    torch.ops.aten.cudnn_convolution.out(
        x, weight, padding, stride, dilation, groups, cudnn.benchmark, deterministic, True, out=out
    )
