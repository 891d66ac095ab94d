"""Pooling and resizing, which torch's kernels run.

`op` is the ATen op's name, and `settings` its other arguments.
"""

from collections.abc import Sequence
from typing import Any

import torch

import fusionbackend.lowering.prims as P
from fusionbackend.lowering.ir import Kind, Node, Primal, Primitive, TensorType, Value
from fusionbackend.lowering.symbolic.sizes import Shape, product
from fusionbackend.lowering.unsupported import Unsupported


class Pool(Primitive):
    """Pooling by maximum also gives each maximum's position within its channel."""

    kind = Kind.LIBRARY

    def infer(self, x: TensorType, op: str, shape: Shape, settings: Any) -> list[TensorType]:
        pooled = x.with_shape(shape)
        return [pooled, pooled.with_dtype(torch.int64)] if "max" in op else [pooled]

    def reference(self, x: torch.Tensor, op: str, shape: Any, settings: Any) -> Any:
        return getattr(torch.ops.aten, op)(x, *settings)

    def vjp(self, primal: Primal, g: Value, *_: None, op: str, shape: Shape, settings: Any) -> list[Value]:
        return [pool_backward(g, primal.inputs[0], *primal.outputs[1:], op=op, settings=settings)]


class PoolBackward(Primitive):
    """Operands: the cotangent, the pooled tensor, of which only the layout matters, and any positions."""

    kind = Kind.LIBRARY

    def infer(self, g: TensorType, x: TensorType, *_: TensorType, op: str, settings: Any) -> TensorType:
        return x

    def reference(
        self, g: torch.Tensor, x: torch.Tensor, *positions: torch.Tensor, op: str, settings: Any
    ) -> torch.Tensor:
        backward = getattr(torch.ops.aten, f"{op}_backward")
        if "upsample" in op:
            return backward(g, settings[0], x.shape, *settings[1:])
        return backward(g, x, *(() if "adaptive" in op else settings), *positions)

    def differentiable(self, node: Node) -> tuple[Sequence[Value], Sequence[Value]]:
        return node.inputs[:1], node.outputs

    def vjp(self, primal: Primal, g: Value, op: str, settings: Any) -> list[Value | None]:
        pooled, _, *positions = primal.inputs
        if not positions:
            return [pool(g, op=op, shape=pooled.shape, settings=settings), None]
        channels = pooled.rank - (3 if "3d" in op else 2)
        rows, index = (
            P.reshape(x, shape=(*x.shape[:channels], product(x.shape[channels:]))) for x in (g, *positions)
        )
        return [P.reshape(P.take_along(rows, index, channels), shape=pooled.shape), None, None]


class GridSample(Primitive):
    """An image or a volume, sampled at the points of a grid."""

    kind = Kind.LIBRARY

    def infer(self, x: TensorType, grid: TensorType, settings: Any) -> TensorType:
        return x.with_shape(x.shape[:2] + grid.shape[1:-1])

    def reference(self, x: torch.Tensor, grid: torch.Tensor, settings: Any) -> torch.Tensor:
        return torch.grid_sampler(x, grid, *settings)

    def vjp(self, primal: Primal, g: Value, settings: Any) -> list[Value | None]:
        params = {"settings": settings, "both": primal.needs[0]}
        to_grid, *to_image = g.builder.apply(grid_sample_backward, [g, *primal.inputs], params)
        return [to_image[0] if to_image else None, to_grid]


class GridSampleBackward(Primitive):
    """The gradient of the grid, and if `both` is set, that of the image."""

    kind = Kind.LIBRARY

    def infer(
        self, g: TensorType, x: TensorType, grid: TensorType, settings: Any, both: bool
    ) -> list[TensorType]:
        return [grid, x] if both else [grid]

    def reference(
        self, g: torch.Tensor, x: torch.Tensor, grid: torch.Tensor, settings: Any, both: bool
    ) -> Any:
        backward = getattr(torch.ops.aten, f"grid_sampler_{x.dim() - 2}d_backward")
        to_image, to_grid = backward(g, x, grid, *settings, [both, True])
        return (to_grid, to_image) if both else to_grid

    def vjp(self, *_: Any, **params: Any) -> list[Value | None]:
        raise Unsupported("grid_sample has no second derivative, as in eager")


grid_sample = GridSample("grid_sample")
grid_sample_backward = GridSampleBackward("grid_sample_backward")
pool = Pool("pool")
pool_backward = PoolBackward("pool_backward")
