"""Which primitives go to nvFuser."""

import importlib.metadata
from collections.abc import Collection, Mapping, Sequence, Set

import torch

from fusionbackend.executors.interface import Executor, Region, is_fusible, missing_gpu
from fusionbackend.executors.nvfuser import rewrites
from fusionbackend.executors.nvfuser.region import FusionRegion
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Program, Value
from fusionbackend.lowering.ir.dtypes import DTYPES
from fusionbackend.lowering.ir.matching import operand_of, unstretched
from fusionbackend.lowering.symbolic.sizes import Shape, depends_on_data, hint, product
from fusionbackend.lowering.symbolic.strides import reshape_groups

_NOT_IN_NVFUSER = (P.scatter, P.flip, P.strip_sums, P.piece, *P.WINDOWS)
# nvFuser 0.2.36 fails on a reduction that spans blocks and cannot be vectorised.
_LONGEST_ODD_REDUCTION = 8192


def why_not_importable() -> str | None:
    try:
        import nvfuser_direct  # noqa: F401
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "nvfuser_direct":
            return "nvFuser is not installed"
        wheels = importlib.metadata.packages_distributions().get("nvfuser_direct", ["the nvFuser wheel"])
        cause = str(error).splitlines()[0].rpartition(".so: ")[2][:80] if str(error) else type(error).__name__
        advice = "install the wheel that is built for it"
        return f"{wheels[0]} does not load under torch {torch.__version__} ({cause}); {advice}"
    return None


def _is_stretched(x: Value, dim: int) -> bool:
    """Whether nvFuser sees a dimension as a broadcast, which it cannot resize correctly."""
    return unstretched(x).shape[dim] == 1


def _is_repeated(x: Value) -> bool:
    """Whether a reshape has merged one of its stretched dimensions with another."""
    before = operand_of(x, P.reshape)
    if before is None or not before.made_by(P.broadcast) or P.constant_value(x) is not None:
        return False
    source, stretched = unstretched(before).shape, before.shape
    groups = reshape_groups(stretched, x.shape)
    return any(len(old) > 1 and any(source[dim] == 1 for dim in old) for old, _ in groups)


def _sliced_or_indexed(node: Node) -> Sequence[Value]:
    return [node.output] if node.prim is P.narrow else node.inputs[:1] if node.prim is P.gather else []


class NvfuserExecutor(Executor):
    name = "nvfuser"
    fuses = True
    compiles_quickly = False

    def unavailable(self) -> str | None:
        return why_not_importable() or missing_gpu()

    def identity(self) -> str:
        import nvfuser_direct

        return str(nvfuser_direct.version())

    def claims(self, node: Node) -> bool:
        if not is_fusible(node, "cuda") or node.prim in _NOT_IN_NVFUSER:
            return False
        if any(depends_on_data(value.shape) for value in (*node.inputs, node.output)):
            return False
        if node.prim is P.cat and any(_is_stretched(piece, node.params["dim"]) for piece in node.inputs):
            return False
        if node.prim.kind is Kind.REDUCTION:
            length = hint(product(node.inputs[0].shape[dim] for dim in node.params["dims"]))
            if length % 2 and length > _LONGEST_ODD_REDUCTION:
                return False
        if node.prim is P.splice:
            update, dim = node.inputs[1], node.params["dim"]
            needs_padding = update.shape[dim] != 1 and P.constant_value(update) is None
            if node.params["step"] != 1 or (needs_padding and _is_stretched(update, dim)):
                return False
        return all(DTYPES[value.dtype].nvfuser for value in (*node.inputs, *node.outputs))

    def prepare(self, program: Program, input_strides: Sequence[Shape | None], owned: Set[Node]) -> Program:
        return rewrites.prepare(program, owned)

    def reads_from_memory(self, node: Node) -> Sequence[Value]:
        if node.prim is not P.copy and (repeated := list(filter(_is_repeated, node.inputs))):
            # nvFuser moves a repeat past the ops that follow it, and then tiles what should be interleaved.
            return [*repeated, *_sliced_or_indexed(node)]
        if node.prim is P.reshape and (stretch := node.inputs[0].made_by(P.broadcast)):
            # Merging a stretched dimension is reliable only straight from memory.
            return [] if P.constant_value(node.output) is not None else stretch.inputs
        return _sliced_or_indexed(node)

    def region(self, root: Node, placement: Placement) -> Region:
        return FusionRegion(self, [root], placement)

    def compile(self, regions: Sequence[Region], needed: Collection[Value]) -> Mapping[Region, Exception]:
        failures: dict[Region, Exception] = {}
        for region in regions:
            assert isinstance(region, FusionRegion)
            try:
                region.generate(needed)
            except Exception as error:
                failures[region] = error
        return failures
