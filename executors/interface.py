"""What the planner needs from an executor."""

from __future__ import annotations

import abc
import re
from collections.abc import Collection, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import torch

from fusionbackend.executors.costs import BYTES_PER_PICOSECOND, arithmetic_picoseconds
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Primitive, Program, Value
from fusionbackend.lowering.prims import Strided
from fusionbackend.lowering.symbolic.arithmetic import floor_div
from fusionbackend.lowering.symbolic.sizes import Shape, Size, hint, total

if TYPE_CHECKING:
    from fusionbackend.executors.planning.placement import Placement
    from fusionbackend.executors.planning.writer import FunctionWriter

# Every lane of a fused cat tests every piece, so torch's own kernel wins beyond this many.
_MOST_PIECES = 8


class Cache(Protocol):
    """Keeps what pickle can store between processes. A key need not cover torch or our own source."""

    def __hash__(self) -> int: ...

    def get(self, key: str) -> Any: ...

    def put(self, key: str, value: Any) -> None: ...


class Region(abc.ABC):
    """One step of a pass: it reads some buffers and fills others."""

    executor: Executor
    name: str
    # The nodes whose results are buffers.
    roots: Sequence[Node]
    reads: Collection[Value]
    # Why a CUDA graph cannot hold it, where its operands and results do not tell.
    obstacle: str | None = None
    # Whether it should run only when its result is about to be read.
    runs_late = False

    @property
    def nodes(self) -> Sequence[Node]:
        """Every node that it computes."""
        return self.roots

    @property
    def writes(self) -> list[Value]:
        """The buffers that it fills."""
        return [value for root in self.roots for value in root.outputs]

    @property
    def source(self) -> str | None:
        """Its generated code, once it has been compiled."""
        return None

    @property
    def is_capturable(self) -> bool:
        """Whether a CUDA graph can hold it even if it allocates its own results."""
        return False

    @property
    def has_effect(self) -> bool:
        return any(root.has_effect for root in self.roots)

    @property
    def is_ordered(self) -> bool:
        """Whether it keeps its order among such regions."""
        return self.has_effect

    @property
    def is_barrier(self) -> bool:
        """Whether no later region may run before it, since it finds or checks a size."""
        return self.roots[0].prim is P.require_zero

    @property
    def parts(self) -> Sequence[Region]:
        """The kernels and calls that it makes."""
        return [self]

    def moved_bytes(self) -> Size:
        """As if it wrote each result once, and read once as much of each buffer as it can have a use for."""
        partial = (P.narrow, P.gather, P.pick)
        used = (x for node in self.nodes for x in (node.outputs if node.prim in partial else node.inputs))
        reach = max((x.numel for x in used), key=hint, default=0)
        read = (min(x.numel, reach, key=hint) * x.dtype.itemsize for x in self.reads)
        return total([*read, *(root.output.numel * root.output.dtype.itemsize for root in self.roots)])

    def merged(self, later: Region) -> tuple[Region, int] | str:
        """One region that does the work of both and the bytes it saves, or the reason there is none."""
        return "it is a library call"

    @abc.abstractmethod
    def emit(self, writer: FunctionWriter) -> None:
        """Write the statements that run it."""


class LibraryCall(Region):
    """One node whose operands are all buffers or views of them."""

    def __init__(self, executor: Executor, node: Node, placement: Placement) -> None:
        self.executor = executor
        self.name = node.prim.name
        self.roots = [node]
        self.reads = dict.fromkeys(map(placement.buffer_of, node.inputs))


class Layouts:
    """The strides that an executor's unfused calls need and give. This class needs and gives none."""

    def suits(self, node: Node, position: int, layout: Strided) -> bool:
        """Whether it takes an operand in this layout without copying it first."""
        return True

    def model_for(self, node: Node, position: int) -> Value | None:
        """Another operand, if this one should be laid out like it."""
        return None

    def preferred(self, node: Node, position: int) -> Shape | None:
        """The strides that an operand should get, if it has none yet."""
        return None

    def results(self, node: Node, operands: Sequence[Shape | None]) -> list[Shape] | None:
        """`forecast`, once the operands' strides are final."""
        return self.forecast(node, operands)

    def forecast(self, node: Node, operands: Sequence[Shape | None]) -> list[Shape] | None:
        """The strides of its results, where they follow from its operands'."""
        return None

    def can_write(self, node: Node, layout: Strided) -> bool:
        """Whether it can put its result in a layout that the result's users want."""
        return False


class Executor(abc.ABC):
    name: ClassVar[str]
    # Whether it computes its nodes' operands in place, so that only some values need a buffer.
    fuses: ClassVar[bool]
    # Whether a rewrite may give it dozens of kernels in place of one.
    compiles_quickly: ClassVar[bool] = True
    # Whether it skips what an attention's window and lengths hide.
    takes_flags: ClassVar[bool] = False
    layouts: Layouts = Layouts()

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        # Why it left work of its own kind to the next executor.
        self.declined: dict[str, None] = {}

    def unavailable(self) -> str | None:
        """Why it cannot run on this machine."""
        return None

    def identity(self) -> str:
        """The library versions and global settings that its compiled regions depend on."""
        return ""

    @abc.abstractmethod
    def claims(self, node: Node) -> bool: ...

    def scores_attention(self, device: torch.device) -> bool:
        """Whether it runs `scored_attention` there without storing the scores."""
        return False

    def generates(self, prim: Primitive, device: torch.device) -> bool:
        """Whether a rewrite should bring in `thin_product` or `window_sum`, since it runs that fast there."""
        return False

    def unstored_operands(self, node: Node) -> Sequence[Value]:
        """Those of a library's node that it will compute as it loads them, so that none is worth saving."""
        return []

    def fuses_node(self, node: Node) -> bool:
        """`fuses`, for one node that it has claimed."""
        return self.fuses

    def picoseconds(self, region: Region, moved_bytes: Size) -> Size:
        """A rough GPU time. Arithmetic bounds the regions that multiply matrices, and memory the rest."""
        time = total(map(arithmetic_picoseconds, region.roots))
        return floor_div(moved_bytes, BYTES_PER_PICOSECOND) if time == 0 else time

    def prepare(self, program: Program, input_strides: Sequence[Shape | None], owned: Set[Node]) -> Program:
        """Rewrite the nodes that it has been given into forms that it runs better."""
        return program

    def reads_from_memory(self, node: Node) -> Sequence[Value]:
        """The values that a fusing executor needs as buffers, or views of them, to run a node."""
        return []

    @abc.abstractmethod
    def region(self, root: Node, placement: Placement) -> Region:
        """The region that fills one node's buffers."""

    def absorb(self, regions: list[Region], placement: Placement, may_time: bool) -> list[Region]:
        """Once all regions are fused, take work of other executors into its own where that is faster."""
        return regions

    def pack(self, regions: list[Region], placement: Placement, needed: Collection[Value]) -> list[Region]:
        """Last of all, join its independent regions into fewer launches."""
        return regions

    def compile(self, regions: Sequence[Region], needed: Collection[Value]) -> Mapping[Region, Exception]:
        """Make its regions ready to emit, and return those that failed.

        `needed` are the buffers that are read outside the region that fills them.
        """
        return {}

    def tune(self, regions: Sequence[Region]) -> Mapping[Region, float]:
        """Time the ways to run its compiled regions and keep the best. Returns the microseconds of those."""
        return {}


def any_scores_attention(executors: Sequence[Executor], device: torch.device) -> bool:
    return any(executor.scores_attention(device) for executor in executors)


def missing_gpu() -> str | None:
    return "there is no CUDA GPU" if torch.version.hip or not torch.cuda.is_available() else None


def is_fusible(node: Node, device_type: str) -> bool:
    """Whether a node is of the kind that the fusing executors take."""
    if node.prim.kind is Kind.LIBRARY or node.output.device.type != device_type:
        return False
    if any(0 in value.shape for value in (*node.inputs, node.output)):
        return False
    if node.prim is P.transfer:  # A number on the host becomes an argument of the kernel.
        (source,) = node.inputs
        is_view = source.node is not None and source.node.prim.kind is Kind.VIEW
        return source.device.type == "cpu" and source.rank == 0 and not is_view
    if node.prim in (P.pow, P.atan2):
        return node.output.dtype.is_floating_point
    return node.prim is not P.cat or len(node.inputs) <= _MOST_PIECES


def name_after_ops(nodes: Sequence[Node]) -> str:
    """A name from the user's ops. Only letters, digits and underscores get into generated source."""
    computed = [node for node in nodes if node.prim.kind not in (Kind.VIEW, Kind.SOURCE)]
    ops = {re.sub(r"[^A-Za-z0-9]+", "_", node.origin.op).strip("_")[:28] for node in computed or nodes}
    return "_".join(["fused", *sorted(ops - {"", "to", "float"})[:5]])
