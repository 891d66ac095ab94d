"""Takes tensor subclasses apart into plain tensors, and puts them together again, in autograd's sight."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.recording.recorder import with_history
from fusionbackend.lowering.symbolic.strides import with_strides
from fusionbackend.lowering.trees import leaves, map_leaves
from fusionbackend.splitter.preparing import dtensors


def is_wrapper(value: Any) -> bool:
    return isinstance(value, Tensor) and torch_internals.is_wrapper_type(type(value))


def parts_of(tensor: Any) -> tuple[list[Tensor], list[Any]]:
    """The plain tensors in a tensor, and the sizes and strides of the wrappers around them."""
    if not is_wrapper(tensor := torch_internals.awaited(tensor)):
        return [tensor], []
    attributes = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    inner = [parts_of(attribute) for attribute in attributes if isinstance(attribute, Tensor)]
    numbers = [*tensor.shape, *tensor.stride(), *(number for _, each in inner for number in each)]
    return [part for each, _ in inner for part in each], numbers


@dataclass(frozen=True, eq=False)
class Wrapping:
    """How to put a tensor together from its parts. With no `kind`, it is its only part."""

    kind: Any = None
    context: Any = None
    rank: int = 0
    # A `Wrapping` for each tensor among its attributes, and the others as they are.
    attributes: tuple[tuple[str, Any], ...] = ()
    placements: tuple[Any, ...] | None = None

    @staticmethod
    def of(tensor: Any) -> Wrapping:
        if not is_wrapper(tensor := torch_internals.awaited(tensor)):
            return Wrapping()
        names, context = tensor.__tensor_flatten__()
        found = ((name, torch_internals.real_object(getattr(tensor, name))) for name in names)
        attributes = tuple((name, Wrapping.of(x) if isinstance(x, Tensor) else x) for name, x in found)
        placements = tuple(tensor.placements) if dtensors.is_dtensor(tensor) else None
        return Wrapping(type(tensor), context, tensor.dim(), attributes, placements)

    def build(self, parts: Iterator[Tensor], numbers: Iterator[Any]) -> Tensor:
        if self.kind is None:
            return next(parts)
        shape, strides = (tuple(itertools.islice(numbers, self.rank)) for _ in range(2))
        inner = {
            name: x.build(parts, numbers) if isinstance(x, Wrapping) else x for name, x in self.attributes
        }
        return self.kind.__tensor_unflatten__(inner, self.context, torch.Size(shape), strides)


@dataclass(frozen=True, eq=False)
class Form:
    """One value of a graph as plain tensors. The gradients of those are the parts of its `gradient`."""

    value: Wrapping
    gradient: Wrapping | None = None

    def wrap(self, parts: Sequence[Tensor], numbers: Sequence[Any]) -> Tensor:
        return parts[0] if self.value.kind is None else _Wrap.apply(self, numbers, *parts)

    def unwrap(self, tensor: Tensor) -> Sequence[Tensor]:
        return _Unwrap.apply(self, tensor) if is_wrapper(tensor) else [tensor]


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: Form, numbers: Sequence[Any], *parts: Tensor) -> Tensor:
        ctx.form, ctx.numbers, ctx.shapes = form, numbers, [part.shape for part in parts]
        ctx.set_materialize_grads(False)
        return form.value.build((part.detach() for part in parts), iter(numbers)).requires_grad_(False)

    @staticmethod
    def backward(ctx: Any, cotangent: Any) -> tuple[Tensor | None, ...]:
        wanted = ctx.form.gradient
        if cotangent is None or wanted is None:
            return None, None, *(None for _ in ctx.shapes)
        if wanted.placements is not None:
            return None, None, torch_internals.awaited(dtensors.placed(cotangent, wanted.placements))
        if type(cotangent) is not wanted.kind:
            cotangent = (
                wanted.build((cotangent.new_zeros(shape) for shape in ctx.shapes), iter(ctx.numbers))
                + cotangent
            )
        return None, None, *parts_of(cotangent)[0]


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: Form, tensor: Tensor) -> tuple[Tensor, ...]:
        parts, ctx.numbers = parts_of(tensor)
        ctx.form, ctx.layouts = form, [(x.shape, x.stride(), x.dtype, x.device) for x in parts]
        ctx.set_materialize_grads(False)
        return tuple(part.detach() for part in parts)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[None, Tensor | None]:
        if ctx.form.gradient is None or all(cotangent is None for cotangent in cotangents):
            return None, None
        # The wrapper gets the value's strides, which must be true of its parts.
        parts = (
            _laid_out(torch.zeros(shape, dtype=dtype, device=device) if g is None else g, strides)
            for g, (shape, strides, dtype, device) in zip(cotangents, ctx.layouts)
        )
        return None, ctx.form.gradient.build(parts, iter(ctx.numbers))


def _laid_out(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    return tensor if torch_internals.is_fake(tensor) or 0 in strides else with_strides(tensor, strides)


@dataclass(frozen=True)
class Operand:
    """Stands for one of a node's operands among its arguments."""

    position: int


@dataclass(eq=False)
class OnParts:
    """One node of a graph, on the parts of its operands. Each of those comes as its parts and its numbers."""

    name: str
    target: Any
    arguments: Any
    # None for an operand that is no tensor.
    operands: Sequence[Form | None]
    # No results if it works in place.
    results: Sequence[Form]
    # Whether our rules, applied to the work on the parts, give the gradients.
    is_local: bool

    def __call__(self, *operands: Any) -> tuple[Tensor, ...]:
        given = [form.wrap(*x) if form else x for form, x in zip(self.operands, operands)]
        results = run_on(self.target, self.arguments, given)
        return tuple(part for form, result in zip(self.results, results) for part in form.unwrap(result))

    @property
    def __name__(self) -> str:
        return self.name

    @property
    def has_own_backward(self) -> bool:
        return not self.is_local

    has_constants = True

    @property
    def recorded_form(self) -> Callable[..., tuple[Tensor, ...]]:
        return self._on_plain_parts if self.is_local else dataclasses.replace(self, target=self._recorded)

    @property
    def _recorded(self) -> Callable[..., Any]:
        """Not `function_for`, whose forms are made of ops that a subclass may not know."""
        return getattr(self.target, "recorded_form", self.target)

    def _on_plain_parts(self, *operands: Any) -> tuple[Tensor, ...]:
        """The calls on the parts are recorded as they are, with no function between them and the operands."""
        given = [rebuilt(form.value, *x) if form else x for form, x in zip(self.operands, operands)]
        results = run_on(self._recorded, self.arguments, given)[: len(self.results)]
        aliases = ((torch.ops.aten.alias(part), result) for result in results for part in parts_of(result)[0])
        return tuple(
            x.requires_grad_() if result.requires_grad and x.is_floating_point() else x
            for x, result in aliases
        )


def rebuilt(wrapping: Wrapping, parts: Sequence[Tensor], numbers: Sequence[Any]) -> Tensor:
    """A fake wrapper around exactly these parts, which requires grad if they do."""
    if wrapping.kind is None:
        return parts[0]

    def build() -> Tensor:
        return wrapping.build(iter(parts), iter(numbers)).requires_grad_(False)

    return with_history(build) if any(part.requires_grad for part in parts) else build()


def run_on(function: Callable[..., Any], arguments: Any, operands: Sequence[Any]) -> list[Tensor]:
    args, kwargs = map_leaves(arguments, lambda x: operands[x.position] if isinstance(x, Operand) else x)
    return leaves(function(*args, **kwargs), Tensor)
