"""Joins a subgraph's forward pass and its backward passes to torch's autograd."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fusionbackend.errors import FusionBackendError
from fusionbackend.executors.plan import PassFunction
from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.sizes import Shape
from fusionbackend.lowering.strides import dense_strides, memory_order, same_layout, with_strides
from fusionbackend.lowering.subgraph import Lowered


class _Arrangement(NamedTuple):
    """How a cotangent lies in memory, whatever its sizes: dense, apart from stretched dimensions."""

    order: tuple[int, ...]
    stretched: tuple[int, ...] = ()

    def strides(self, shape: Shape) -> Shape:
        compact = tuple(1 if dim in self.stretched else size for dim, size in enumerate(shape))
        return tuple(
            0 if dim in self.stretched else s for dim, s in enumerate(dense_strides(compact, self.order))
        )


def _arranged(cotangent: torch.Tensor) -> tuple[torch.Tensor, _Arrangement]:
    if not torch_internals.is_plain_tensor(cotangent):
        if cotangent.layout is torch.strided and not cotangent.is_neg():
            raise FusionBackendError(
                f"a compiled backward cannot take a {type(cotangent).__name__} or batched gradient"
            )
        cotangent = cotangent.to_dense().resolve_neg()
    if cotangent.is_contiguous():
        return cotangent, _Arrangement(tuple(range(cotangent.dim())))
    shape, strides = tuple(cotangent.shape), cotangent.stride()
    stretched = tuple(dim for dim, size in enumerate(shape) if size > 1 and not strides[dim])
    arrangement = _Arrangement(memory_order(shape, strides), stretched)
    if same_layout(shape, strides, arrangement.strides(shape)):
        return cotangent, arrangement
    return cotangent.contiguous(), _Arrangement(tuple(range(cotangent.dim())))


class Backward(NamedTuple):
    run: PassFunction
    # For each input, which of the pass's outputs is its gradient.
    places: list[int | None]


class Differentiable:
    """Hands a forward's outputs to autograd, and compiles one backward for each set of cotangents."""

    def __init__(
        self,
        lowered: Lowered,
        differentiable: Sequence[int],
        compile_backward: Callable[[dict[int, Shape], list[int]], Backward],
    ) -> None:
        self.input_count = len(lowered.inputs)
        self.result_count = len(lowered.result_strides)
        self.constant_results = sorted(set(range(self.result_count)) - set(differentiable))
        self._types = [value.type for value in lowered.program.outputs]
        self._differentiable = differentiable
        self._compile_backward = compile_backward
        self._backwards: dict[tuple[_Arrangement | None, ...], Backward] = {}
        self._leaves: list[int] | None = None
        self._lock = threading.Lock()

    def attach(self, arguments: list[Any], outputs: list[Any]) -> Sequence[torch.Tensor]:
        """The results among `outputs`, with a gradient history. It empties the list."""
        if self._leaves is None:
            self._leaves = [i for i, tensor in enumerate(arguments[: self.input_count]) if tensor.is_leaf]
        # The caller may be under no_grad, and the subgraph turn gradients back on.
        with torch.enable_grad():
            return FusedSubgraph.apply(self, outputs, *arguments)

    @torch_internals.without_dynamo
    def backward(self, ctx: Any, cotangents: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        if torch.is_grad_enabled():
            raise FusionBackendError(
                "fusionbackend does not support create_graph=True. Leave the function uncompiled, "
                "or set FUSIONBACKEND_DISABLE=1."
            )
        arguments = list(ctx.saved_tensors)
        torch_internals.release_saved_tensors(ctx)
        _restore_layouts(arguments, ctx.saved_layouts)
        arrangements: list[_Arrangement | None] = [None] * self.result_count
        for position in self._differentiable:
            if (given := cotangents[position]) is not None:
                cotangent, arrangements[position] = _arranged(given)
                arguments.append(cotangent)
        key = tuple(arrangements)
        backward = self._backwards.get(key) or self._compile(key)
        arguments += ctx.sizes
        gradients = backward.run(arguments)
        return [None if place is None else gradients[place] for place in backward.places]

    def _compile(self, key: tuple[_Arrangement | None, ...]) -> Backward:
        with self._lock:
            if key not in self._backwards:
                strides = {i: each.strides(self._types[i].shape) for i, each in enumerate(key) if each}
                # Autograd would copy a tensor that two leaves share; writing it twice is cheaper.
                self._backwards[key] = self._compile_backward(strides, self._leaves or [])
            return self._backwards[key]


def _restore_layouts(saved: list[Any], layouts: Sequence[tuple[int, ...] | None]) -> None:
    """Saved-tensor hooks, or an assignment to `.data`, may hand a tensor back with other strides."""
    for position, (tensor, strides) in enumerate(zip(saved, layouts)):
        if strides and tensor.stride() != strides:
            saved[position] = with_strides(tensor, strides)


class FusedSubgraph(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, owner: Differentiable, outputs: list[Any], *arguments: Any
    ) -> tuple[torch.Tensor, ...]:
        results, saved = outputs[: owner.result_count], outputs[owner.result_count :]
        outputs.clear()
        ctx.owner, ctx.sizes = owner, arguments[owner.input_count :]
        ctx.saved_layouts = [None if tensor is None else tensor.stride() for tensor in saved]
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(*(results[position] for position in owner.constant_results))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return (None, None, *ctx.owner.backward(ctx, cotangents), *(None for _ in ctx.sizes))
