"""Which primitives go to nvFuser."""

import importlib.metadata
from collections.abc import Collection, Mapping, Sequence

import torch

from fusionbackend.executors.interface import Executor, Region, is_fusible, missing_gpu
from fusionbackend.executors.nvfuser.definition import DATA_TYPES
from fusionbackend.executors.nvfuser.region import FusionRegion
from fusionbackend.executors.placement import Placement
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Value

_NOT_IN_NVFUSER = (P.scatter, P.flip, P.strip_sums)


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


class NvfuserExecutor(Executor):
    name = "nvfuser"
    fuses = True

    def unavailable(self) -> str | None:
        return why_not_importable() or missing_gpu()

    def claims(self, node: Node) -> bool:
        if not is_fusible(node, "cuda") or node.prim in _NOT_IN_NVFUSER or node.params.get("step", 1) != 1:
            return False
        return all(value.dtype in DATA_TYPES for value in (*node.inputs, *node.outputs))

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
