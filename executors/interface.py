"""What the planner needs from an executor."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from fusionbackend.lowering.ir import Node, Program, Value
from fusionbackend.lowering.sizes import Shape

if TYPE_CHECKING:
    from fusionbackend.executors.codegen import FunctionWriter
    from fusionbackend.executors.placement import Placement


class Region(abc.ABC):
    """One step of a pass: it reads some buffers and fills others."""

    executor: Executor
    name: str
    # The nodes whose results are buffers.
    roots: Sequence[Node]
    reads: Collection[Value]

    @property
    def nodes(self) -> Sequence[Node]:
        """Every node that it computes."""
        return self.roots

    @property
    def source(self) -> str | None:
        """Its generated code, once it has been compiled."""
        return None

    def merged(self, later: Region) -> tuple[Region, int] | str:
        """One region that does the work of both and the bytes it saves, or the reason there is none."""
        return "it is a library call"

    @abc.abstractmethod
    def emit(self, writer: FunctionWriter) -> None:
        """Write the statements that run it."""


class Executor(abc.ABC):
    name: ClassVar[str]
    # Whether it computes its nodes' operands in place, so that only some values need a buffer.
    fuses: ClassVar[bool]

    def __init__(self, cache_dir: Callable[[], Path]) -> None:
        # Makes the folder when first called.
        self.cache_dir = cache_dir

    def unavailable(self) -> str | None:
        """Why it cannot run on this machine."""
        return None

    @abc.abstractmethod
    def claims(self, node: Node) -> bool: ...

    def prepare(self, program: Program, input_strides: Sequence[Shape | None]) -> Program:
        """Rewrite the nodes that it claims into forms that it runs better."""
        return program

    @abc.abstractmethod
    def region(self, root: Node, placement: Placement) -> Region:
        """The region that fills one node's buffers."""

    def compile(self, regions: Sequence[Region], needed: Collection[Value]) -> Mapping[Region, Exception]:
        """Make its regions ready to emit, and return those that failed.

        `needed` are the buffers that are read outside the region that fills them.
        """
        return {}
