"""Tensors as the tracer sees them.

A `Storage` holds the current value of a base tensor. An `Alias` reaches it through a chain of view
calls, which is replayed forwards to read and inverted to write.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.recording.records import AtenCall, TensorMeta


@dataclass(eq=False)
class Storage:
    value: Value
    meta: TensorMeta
    input: Value | None = None
    writes: int = 0
    # Whether autograd would have seen one of the writes.
    written_with_grad: bool = False
    # Whether one of them would have advanced the tensor's version counter.
    changes_version: bool = False
    # Whether it was allocated without being filled.
    is_blank: bool = False


@dataclass(frozen=True)
class ViewStep:
    call: AtenCall
    op: Any
    result: int
    hides_writes: bool = False
    # If the view has a gradient history that is not its base's, a value that has that history.
    history: Storage | None = None

    @property
    def detaches(self) -> bool:
        return not self.call.grad_enabled or self.op is torch.ops.aten.detach.default


@dataclass(eq=False)
class Alias:
    storage: Storage
    meta: TensorMeta
    parent: Alias | None = None
    step: ViewStep | None = None
    # The value last read, and the storage's count of writes at that time.
    cached: tuple[Value, int] | None = None

    def lineage(self) -> list[tuple[Alias, ViewStep]]:
        """Each step from the base to here, with the alias that it is applied to."""
        links = []
        alias = self
        while alias.parent and alias.step:
            links.append((alias.parent, alias.step))
            alias = alias.parent
        return links[::-1]

    @property
    def has_own_history(self) -> bool:
        return any(step.history for _, step in self.lineage())


@dataclass(eq=False)
class TracedTensor:
    """One tensor object. An op such as `squeeze_` points it at another alias."""

    alias: Alias
    is_input: bool = False
