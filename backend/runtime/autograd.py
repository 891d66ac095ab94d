"""Joins a subgraph's forward pass and its backward passes to torch's autograd."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fusionbackend.errors import FusionBackendError
from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.frontend.subgraph import Lowered
from fusionbackend.lowering.symbolic.sizes import Shape
from fusionbackend.lowering.symbolic.strides import dense_strides, is_dense, memory_order, same_layout
from fusionbackend.lowering.unsupported import Unsupported
from fusionbackend.runtime import accumulation
from fusionbackend.runtime.backward import Backward, Backwards, EarlyCounts
from fusionbackend.runtime.expectations import SavedCheck, picker
from fusionbackend.runtime.stand_ins import stand_ins, without_derivative


class _Arrangement(NamedTuple):
    """How a cotangent lies in memory, whatever its sizes: dense, apart from stretched dimensions."""

    order: tuple[int, ...]
    stretched: tuple[int, ...] = ()

    def strides(self, shape: Shape) -> Shape:
        compact = tuple(1 if dim in self.stretched else size for dim, size in enumerate(shape))
        return tuple(
            0 if dim in self.stretched else s for dim, s in enumerate(dense_strides(compact, self.order))
        )


# How each result's cotangent lies, or None if it has none.
_Key = tuple[_Arrangement | None, ...]


def _arranged(cotangent: torch.Tensor) -> tuple[torch.Tensor, _Arrangement]:
    if not torch_internals.is_plain_tensor(cotangent):
        cotangent = torch_internals.awaited(cotangent)
        if torch_internals.holds_its_elements(cotangent):
            cotangent = cotangent.as_subclass(torch.Tensor)
        elif cotangent.layout is torch.strided and not cotangent.is_neg():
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


class Differentiable:
    """Hands a forward's outputs to autograd, and compiles one backward for each set of cotangents."""

    def __init__(
        self,
        lowered: Lowered,
        differentiable: Sequence[int],
        saved: SavedCheck,
        compile_backward: Callable[[dict[int, Shape]], Backwards],
        compile_differentiable: Callable[[dict[int, Shape], Sequence[bool]], Backward],
        adds_into_grad: bool,
    ) -> None:
        self.input_count = len(lowered.inputs)
        self.result_count = len(lowered.result_strides)
        self.constant_results = sorted(set(range(self.result_count)) - set(differentiable))
        self.saved = saved
        self._types = [value.type for value in lowered.program.outputs]
        self._differentiable = differentiable
        sources = [position for position, meta in enumerate(lowered.inputs) if meta.requires_grad]
        self._pick_sources = picker(sources)
        large = (i for i in sources if lowered.program.inputs[i].likely_bytes >= accumulation.LEAST_BYTES)
        self._added = [
            i
            for i in large
            if adds_into_grad and is_dense(lowered.inputs[i].type.shape, lowered.inputs[i].strides)
        ]
        self._compile_backward = compile_backward
        self._compile_differentiable = compile_differentiable
        self._differentiable_backwards: dict[object, Backward | Unsupported] = {}
        self._backwards: dict[_Key, Backwards] = {}
        # The next call will most likely get the same cotangents.
        self.latest: Backwards | None = None
        self._lock = threading.Lock()

    def attach(
        self, arguments: list[Any], outputs: list[Any], early: EarlyCounts | None
    ) -> Sequence[torch.Tensor]:
        """The results among `outputs`, with a gradient history. It empties the list."""
        # The caller may be under no_grad, and the subgraph turn gradients back on.
        with torch.enable_grad():
            sources = stand_ins(list(self._pick_sources(arguments)))
            return FusedSubgraph.apply(self, (outputs, sources, early), *arguments)

    @torch_internals.without_dynamo
    def backward(self, ctx: Any, cotangents: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        arguments = list(ctx.saved_tensors)
        torch_internals.release_saved_tensors(ctx)
        saved_count = len(arguments)
        self.saved.fit(arguments, ctx.as_saved, ctx.sizes)
        arrangements: list[_Arrangement | None] = [None] * self.result_count
        for position in self._differentiable:
            if (given := cotangents[position]) is not None:
                cotangent, arrangements[position] = _arranged(given)
                arguments.append(cotangent)
        key = tuple(arrangements)
        arguments += ctx.sizes
        if torch.is_grad_enabled():
            return self._backward_with_history(key, ctx.sources, arguments, saved_count)
        try:
            backward = self.latest = self._backwards.get(key) or self._compile(key)
            earlier = accumulation.earlier_gradients(ctx.next_functions, self._added) if self._added else {}
            return backward(arguments, ctx.early, earlier)
        except Unsupported as cause:
            raise FusionBackendError(cause.detail) from None

    def _backward_with_history(
        self, key: _Key, sources: Sequence[torch.Tensor], arguments: list[Any], saved_count: int
    ) -> list[torch.Tensor | None]:
        cotangents = [x for x in arguments[saved_count:] if isinstance(x, torch.Tensor)]
        with_history = tuple(cotangent.requires_grad for cotangent in cotangents)
        with self._lock:
            if (key, with_history) not in self._differentiable_backwards:
                try:
                    backward: Backward | Unsupported = self._compile_differentiable(
                        self._strides(key), with_history
                    )
                except Unsupported as cause:
                    backward = Unsupported(cause.detail)
                self._differentiable_backwards[key, with_history] = backward
        backward = self._differentiable_backwards[key, with_history]
        arguments[:saved_count] = (x if x is None else x.detach() for x in arguments[:saved_count])
        if not isinstance(backward, Unsupported):
            return backward([*sources, *arguments])
        with torch.no_grad():
            gradients = self._compile(key)(arguments, None, {})
        return without_derivative(backward.detail, gradients, [*sources, *cotangents])

    def _strides(self, key: _Key) -> dict[int, Shape]:
        return {i: each.strides(self._types[i].shape) for i, each in enumerate(key) if each}

    def _compile(self, key: _Key) -> Backwards:
        with self._lock:
            if key not in self._backwards:
                self._backwards[key] = self._compile_backward(self._strides(key))
            return self._backwards[key]


class FusedSubgraph(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, owner: Differentiable, call: tuple[list[Any], Any, Any], *arguments: Any
    ) -> tuple[torch.Tensor, ...]:
        outputs, ctx.sources, ctx.early = call
        results, saved = outputs[: owner.result_count], outputs[owner.result_count :]
        outputs.clear()
        ctx.owner, ctx.sizes = owner, arguments[owner.input_count :]
        ctx.as_saved = owner.saved.note(saved)
        ctx.save_for_backward(*saved)
        if owner.constant_results:
            ctx.mark_non_differentiable(*map(results.__getitem__, owner.constant_results))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return (None, None, *ctx.owner.backward(ctx, cotangents), *[None] * len(ctx.sizes))
