"""What is known of one node of a Dynamo graph once it has run on fake tensors."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.aten.scalars import ScalarTable
from fusionbackend.lowering.ir import Origin, Scope, TensorType
from fusionbackend.lowering.prims.foreign import Callee, FoundSize
from fusionbackend.lowering.symbolic.sizes import Shape, Size
from fusionbackend.lowering.torch_internals import OpOverload
from fusionbackend.lowering.unsupported import Reason, Unsupported


@dataclass(frozen=True)
class TensorMeta:
    """All that is known of a tensor at compile time."""

    type: TensorType
    strides: Shape
    requires_grad: bool


def meta_of(tensor: torch.Tensor, scalars: ScalarTable) -> TensorMeta:
    if not torch_internals.is_plain_tensor(tensor):
        kind = type(tensor).__name__.replace("FakeTensor", "tensor")
        raise Unsupported(f"uses a {kind} that is not a plain dense tensor", Reason.UNSUPPORTED_TENSOR)
    shape, strides = (tuple(map(scalars.convert, sizes)) for sizes in (tensor.shape, tensor.stride()))
    return TensorMeta(TensorType(shape, tensor.dtype, tensor.device), strides, tensor.requires_grad)


@dataclass(frozen=True)
class Slot:
    """One tensor of a recording. The node's tensor arguments come first, in order."""

    index: int


@dataclass(frozen=True)
class Foreign:
    """What a call that has no lowering, and that the pass makes as it is, does besides returning results."""

    callee: Callee
    name: str
    written: tuple[Slot, ...] = ()
    found: tuple[FoundSize, ...] = ()
    has_effect: bool = False


@dataclass(frozen=True, eq=False)
class AtenCall:
    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Slots and metas of the tensors returned, in order. Both are None for one that is never used.
    results: tuple[Slot | None, ...]
    metas: tuple[TensorMeta | None, ...]
    grad_enabled: bool
    # The sizes among those of its tensors that Dynamo's guards make equal to another, with that other.
    equal_forms: Mapping[Size, Size]
    foreign: Foreign | None = None


@dataclass(eq=False)
class Recording:
    calls: list[AtenCall] = field(default_factory=list)
    # What the node returned, with slots for tensors.
    result: Any = None
    # The arguments and the results, as they are after the node has run.
    final_metas: dict[Slot, TensorMeta] = field(default_factory=dict)
    # For each of those, the first slot that shares its memory.
    homes: dict[Slot, Slot] = field(default_factory=dict)
    written: set[Slot] = field(default_factory=set)
    # The tensors whose memory eager keeps for backward.
    saved: list[Slot] = field(default_factory=list)
    # Whether it returns `x.data`, whose writes leave the version of `x` alone.
    hides_writes: bool = False
    backward: OwnBackward | None = None
    # For an op on lists, the different recordings that it was joined from, and their arguments.
    items: dict[Recording, list[TensorMeta]] = field(default_factory=dict)

    @property
    def foreign_calls(self) -> list[Foreign]:
        """Those of forward and of its own backward."""
        calls = [*self.calls, *(self.backward.calls if self.backward else ())]
        return [call.foreign for call in calls if call.foreign]


@dataclass(eq=False)
class OwnBackward:
    """The backward that a user or a library wrote for a node, in place of the gradients of its calls."""

    calls: list[AtenCall]
    # The differentiable results. The first slots of the calls are their cotangents, which lie as given.
    results: dict[Slot, TensorMeta]
    # For each other slot that the calls start from, forward's tensor and how it lies.
    read: dict[Slot, tuple[Slot, TensorMeta]]
    # For each argument that gets one, its gradient.
    gradients: dict[Slot, Slot]
    # The arguments whose memory it reads, and those whose memory it overwrites.
    read_arguments: set[Slot]
    written_arguments: set[Slot]
    # Whether its own derivative would be wrong.
    once: bool


@dataclass
class RecordedNode:
    """One node. Without a recording or bodies it takes item `index` of its only argument."""

    name: Hashable
    arguments: Sequence[Hashable]
    origin: Origin
    # That of the activation checkpoint that it lies in.
    scope: Scope = Scope()
    recording: Recording | None = None
    index: Any = None
    nested: Nested | None = None
    # The calls whose results a selective checkpoint keeps.
    kept: frozenset[AtenCall] = frozenset()
    # The name of the Python float that its result holds.
    carries: str | None = None


@dataclass(eq=False)
class Body:
    """A nested graph, which writes to none of its inputs and returns fresh tensors."""

    inputs: Mapping[Hashable, TensorMeta]
    steps: Sequence[RecordedNode]
    outputs: Sequence[Hashable]


@dataclass
class Nested:
    """A call of one body, or a choice between two by the first argument or by `test`."""

    bodies: Sequence[Body]
    results: Sequence[TensorMeta]
    # Zero if a condition on sizes holds.
    test: Size | None = None
