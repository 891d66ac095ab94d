"""What the splitter knows of each node of a graph, and of the memory that tensors share."""

from dataclasses import dataclass, field
from typing import Any

from torch import fx

from fusionbackend.lowering.ir import Origin
from fusionbackend.lowering.modes import Mode
from fusionbackend.lowering.recording.records import RecordedNode, TensorMeta
from fusionbackend.lowering.unsupported import Reason, Unsupported
from fusionbackend.splitter.origins import code_at


@dataclass(frozen=True)
class Fallback:
    """Why one op runs in eager PyTorch."""

    reason: Reason
    op: str
    detail: str
    file: str = ""
    line: int = 0
    module: str = ""
    # The text of that line.
    code: str = ""
    # The bytes that the op moves in eager. It is 0 if its whole subgraph or graph falls back for one cause.
    work: int = 0

    @staticmethod
    def of(cause: Unsupported, origin: Origin) -> "Fallback":
        code = code_at(origin.file, origin.line)
        return Fallback(cause.reason, origin.op, cause.detail, origin.file, origin.line, origin.module, code)


@dataclass(eq=False)
class Memory:
    """What a tensor shares with its views."""

    is_input: bool = False
    is_parameter: bool = False
    is_output: bool = False
    # Set once a write has given every view of it a gradient history.
    gained_grad: bool = False
    # The nodes whose backward reads it in eager.
    saved_by: list[fx.Node] = field(default_factory=list)
    # The nodes with a backward of their own that reads it, and those whose backward overwrites it.
    read_in_backward: list[fx.Node] = field(default_factory=list)
    written_in_backward: list[fx.Node] = field(default_factory=list)
    # Whether some tensor in it requires grad.
    has_gradient: bool = False

    @property
    def is_scratch_for_backward(self) -> bool:
        """Whether nobody would look at what a backward leaves in it, as is so for an activation."""
        is_private = not (self.is_input or self.is_output) and len(self.read_in_backward) == 1
        return is_private or (self.has_gradient and not self.is_parameter)


@dataclass(eq=False)
class TensorFacts:
    meta: TensorMeta | Unsupported
    memory: Memory
    # Whether it is `x.data`, or a view of that.
    hides_writes: bool = False


@dataclass(eq=False)
class NodeFacts:
    step: RecordedNode
    mode: Mode
    fallback: Fallback | None = None
    # The tensor arguments as they were just before the node ran.
    argument_metas: dict[fx.Node, TensorMeta] = field(default_factory=dict)
    reads: set[Memory] = field(default_factory=set)
    writes: set[Memory] = field(default_factory=set)
    # It has no recording, so it might write to anything that it reads.
    may_write: bool = False
    # Keeps its order among the others with effects, such as drawing random numbers.
    has_effect: bool = False
    # Nothing may move across it.
    is_barrier: bool = False
    # The node that returned the tuple which this one takes an item of.
    item_of: fx.Node | None = None
    # The nodes that find the numbers which it takes.
    finders: list[fx.Node] = field(default_factory=list)

    def fall_back(self, cause: Unsupported) -> None:
        self.fallback = self.fallback or Fallback.of(cause, self.step.origin)


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")
