"""Eager with the roundings of the `fp8` switch, so that `check` does not take those for a fault."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fusionbackend.lowering import prims as P
from fusionbackend.lowering import torch_internals, transforms
from fusionbackend.lowering.ir import Program
from fusionbackend.lowering.ir.stages import Context, Float8Request, run_stages
from fusionbackend.lowering.symbolic.sizes import Shape
from fusionbackend.lowering.transforms.float8.layers import RECIPES, obstacles_in
from fusionbackend.lowering.transforms.float8.scaling import MOST_STRETCH, shared_dims

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


class Float8Emulation(torch_internals.TorchDispatchMode):
    """Rounds the factors of the layers whose weights have these shapes, and of their gradients."""

    def __init__(self, rounding: P.Rounding, weights: Collection[Shape]) -> None:
        super().__init__()
        self._rounding, self._weights = rounding, weights
        # The inputs of those layers, by their memory. In backward, the other factor is the cotangent.
        self._inputs: dict[int, Tensor] = {}

    @staticmethod
    def of(
        program: Program, needs_gradient: Sequence[bool], request: Float8Request
    ) -> Float8Emulation | None:
        """None if no layer runs in float8."""
        weights = set(_weight_shapes(program, needs_gradient, request))
        return Float8Emulation(RECIPES[request.recipe], weights) if weights else None

    def __exit__(self, *error: Any) -> None:
        self._inputs.clear()
        super().__exit__(*error)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in _PRODUCTS and (rounding := self._rounding_for(*args[-2:])):
            wide = [*(x.float() for x in args[:-2]), *(_rounded(args[i - 2], rounding, i) for i in range(2))]
            with torch_internals.autocast_disabled():
                return op(*wide, **kwargs or {}).to(args[-1].dtype)
        return op(*args, **kwargs or {})

    def _rounding_for(self, a: Tensor, b: Tensor) -> P.Rounding | None:
        # A checkpoint runs its forward again with gradients on.
        if torch.is_grad_enabled() or not torch_internals.is_in_backward():
            if b.shape not in self._weights:
                return None
            self._inputs[torch_internals.storage_identity(a)] = a
            return self._rounding
        result = (a.shape[0], b.shape[1])
        if not any(shape in self._weights for shape in (b.shape[::-1], result, result[::-1])):
            return None
        return self._rounding._replace(cotangent=int(torch_internals.storage_identity(a) in self._inputs))


def _weight_shapes(
    program: Program, needs_gradient: Sequence[bool], request: Float8Request
) -> Iterator[Shape]:
    opened = run_stages(transforms.OPENING, program, Context(needs_gradient), None)
    obstacles = obstacles_in(opened, needs_gradient, request)
    yield from (node.inputs[1].shape for node in obstacles if obstacles[node] is None)
    for body in {body for node in opened.nodes if node.prim in (P.call, P.branch) for body in node.programs}:
        yield from _weight_shapes(body, [True] * len(body.inputs), request)


def _rounded(x: Tensor, rounding: P.Rounding, position: int) -> Tensor:
    dtype, x = rounding.dtype_of(position), x.float()
    top = torch.finfo(dtype).max
    stretch = (top / x.abs().amax(shared_dims(rounding, position), keepdim=True)).clamp(max=MOST_STRETCH)
    if rounding.by_row:
        stretch = stretch.log2().floor().exp2()
    return P.saturate.reference(x * stretch, dtype=dtype).float() / stretch
