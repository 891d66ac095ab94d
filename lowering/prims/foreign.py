"""Calls of code that the compiler cannot see into: custom ops, users' Triton kernels and collectives."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fusionbackend.lowering.ir import Kind, Node, Primitive, TensorType, Value, require
from fusionbackend.lowering.prims.views import Strided
from fusionbackend.lowering.symbolic.sizes import Shape, Size


class Callee(enum.Enum):
    # It may do anything on the host, such as draw random numbers.
    CUSTOM_OP = enum.auto()
    TRITON_KERNEL = enum.auto()
    # Its results may be read only after a `wait`.
    COLLECTIVE = enum.auto()
    # One of torch's ops whose result's size depends on data.
    SIZING_OP = enum.auto()


class Buffer(NamedTuple):
    """A tensor with exactly the strides that eager gives it."""

    type: TensorType
    strides: Shape


@dataclass(frozen=True)
class Memory:
    """What some tensor arguments lie in."""

    buffer: Buffer
    is_written: bool
    # It was only allocated, so the node takes no operand for it.
    is_blank: bool


@dataclass(frozen=True)
class Argument:
    """A view of one of the call's memories. With no `layout`, the Python number that the memory holds."""

    memory: int
    layout: Strided | None


class FoundSize(NamedTuple):
    """A size that a call's result decides. A new symbol takes its value, and any other must equal it."""

    result: int
    # None if the result is itself the number.
    dim: int | None
    size: Size


@dataclass(frozen=True, eq=False)
class Signature:
    callee: Callee
    # An op's qualified name, or the kernel's.
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    memories: tuple[Memory, ...]
    # None for a result that is no new tensor.
    results: tuple[Buffer | None, ...]
    found: tuple[FoundSize, ...] = ()
    has_effect: bool = False

    def __repr__(self) -> str:
        return ascii(self.name)

    def __hash__(self) -> int:
        return hash(self.name)

    def __eq__(self, other: object) -> bool:
        """A size that has been found need not be found again, but a user's code runs as often as in eager."""
        is_pure = isinstance(other, Signature) and self.callee is Callee.SIZING_OP
        return self is other or (is_pure and vars(self) == vars(other))

    def digest(self) -> Any:
        """Its part of a program's fingerprint."""
        return vars(self), [(size, getattr(size, "terms", ())) for *_, size in self.found]

    @property
    def given(self) -> list[Memory]:
        return [memory for memory in self.memories if not memory.is_blank]

    @property
    def made(self) -> list[Buffer]:
        """The new results, and then the memories that it writes."""
        return [*filter(None, self.results), *(each.buffer for each in self.memories if each.is_written)]


_NOTHING = TensorType((), torch.bool, torch.device("cpu"), opaque=True)


class Undifferentiated(Primitive):
    kind = Kind.LIBRARY

    def differentiable(self, node: Node) -> tuple[Sequence[Value], Sequence[Value]]:
        return (), ()


class Foreign(Undifferentiated):
    """Takes the memories that `call` reads and at most one `generator_state`. Gives those that it makes.

    Its gradient, if it has one, comes from a `custom_gradient` that follows it.
    """

    def infer(self, *operands: TensorType, call: Signature) -> list[TensorType]:
        expected = [memory.buffer.type for memory in call.given]
        require(list(operands[: len(expected)]) == expected, "the operands do not fit the signature")
        is_pending = call.callee is Callee.COLLECTIVE
        return [buffer.type._replace(opaque=is_pending) for buffer in call.made] or [_NOTHING]

    def acts(self, node: Node) -> bool:
        return bool(node.params["call"].has_effect)

    def is_repeatable(self, node: Node) -> bool:
        call = node.params["call"]
        return not call.has_effect and (
            call.callee is not Callee.CUSTOM_OP or len(node.inputs) > len(call.given)
        )

    def found_sizes(self, node: Node) -> Sequence[Size]:
        return [each.size for each in node.params["call"].found]


class GeneratorState(Undifferentiated):
    """Room for the state that a custom op starts from, so that a repeat of it draws the same numbers."""

    shareable = False

    def infer(self) -> TensorType:
        return _NOTHING

    def reference(self) -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def is_repeatable(self, node: Node) -> bool:
        return False


class Wait(Undifferentiated):
    """A collective's result once it has arrived. The other operands are those that are in use until then.

    Without `strides`, the result lies as the first operand does.
    """

    has_effect = True

    def infer(self, pending: TensorType, *in_use: TensorType, strides: Shape | None) -> TensorType:
        return pending._replace(opaque=False)


class RequireZero(Undifferentiated):
    """An error unless an expression in sizes is zero. Its result means nothing."""

    has_effect = True

    def infer(self, size: Size, message: str) -> TensorType:
        return _NOTHING

    def reference(self, size: int, message: str) -> None:
        if size:
            raise RuntimeError(message)


foreign = Foreign("foreign")
generator_state = GeneratorState("generator_state")
wait = Wait("wait")
require_zero = RequireZero("require_zero")
