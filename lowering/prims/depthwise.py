"""Convolutions of each channel by itself, on images of shape (batch, height, width, channels).

They stand in for convolutions once gradients have been derived. `steps` and `paddings` are pairs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.grad import conv2d_weight

from fusionbackend.lowering.ir import Kind, Node, Primitive, TensorType, Value, require
from fusionbackend.lowering.symbolic.sizes import Shape


class Depthwise(Primitive):
    """The weight's shape is (height, width, channels)."""

    kind = Kind.LIBRARY

    def infer(self, x: TensorType, other: TensorType, shape: Shape, **_: Any) -> TensorType:
        require(x.dtype == other.dtype and len(x.shape) == len(shape) == 4, "the operands do not fit")
        require(x.shape[3] == other.shape[-1] == shape[3], "the channels differ")
        return x.with_shape(shape)

    def reference(self, x: torch.Tensor, weight: torch.Tensor, shape: Any, steps: Any, paddings: Any) -> Any:
        operands = x.permute(0, 3, 1, 2), weight.permute(2, 0, 1)[:, None]
        return torch.conv2d(*operands, None, steps, paddings, groups=shape[3]).permute(0, 2, 3, 1)

    def differentiable(self, node: Node) -> tuple[Sequence[Value], Sequence[Value]]:
        return (), ()


class DepthwiseSums(Depthwise):
    """From an image and a cotangent, some float32 terms that add up to the weight's gradient."""

    def infer(self, x: TensorType, other: TensorType, shape: Shape, **_: Any) -> TensorType:
        return super().infer(x, other, shape).with_dtype(torch.float32)

    def reference(self, x: torch.Tensor, g: torch.Tensor, shape: Any, steps: Any, paddings: Any) -> Any:
        (x, g), (_, *sides, channels) = (each.permute(0, 3, 1, 2).float() for each in (x, g)), shape
        terms = x.new_zeros(shape)
        whole = conv2d_weight(x, (channels, 1, *sides), g, steps, paddings, groups=channels)
        terms[0] = whole[:, 0].permute(1, 2, 0)
        return terms


depthwise = Depthwise("depthwise")
depthwise_sums = DepthwiseSums("depthwise_sums")
