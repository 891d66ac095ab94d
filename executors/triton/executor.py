"""Which primitives go to Triton, and the parallel compilation of a pass's kernels."""

import functools
import importlib.util
import os
from collections.abc import Collection, Mapping, Sequence, Set
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from fusionbackend.executors.interface import Executor, Region, is_fusible, missing_gpu
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.triton import autotune, rewrites
from fusionbackend.executors.triton.attention import regions as attention
from fusionbackend.executors.triton.attention.regions import ATTENTION_LAYOUTS, AttentionRegion
from fusionbackend.executors.triton.codegen.formulas import formula
from fusionbackend.executors.triton.codegen.source import KernelSource
from fusionbackend.executors.triton.kernel import Kernel, Root
from fusionbackend.executors.triton.launch import compiler
from fusionbackend.executors.triton.launch.launcher import Launcher, launcher_for
from fusionbackend.executors.triton.products.regions import ProductKernel, with_products
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Program, Value
from fusionbackend.lowering.symbolic.sizes import Shape

# Earlier cards have neither the products nor the approximate instructions that the attention kernels use.
_AMPERE = (8, 0)
# The only cards on which the generated matmul has been measured against cuBLAS.
_HOPPER = (9, 0)


class _Card(NamedTuple):
    """By default an H100, which kernels are planned for where there is no GPU to ask."""

    processors: int = 132
    shared_bytes: int = 227 << 10
    capability: tuple[int, int] = _HOPPER


class TritonExecutor(Executor):
    name = "triton"
    fuses = True
    layouts = ATTENTION_LAYOUTS

    def unavailable(self) -> str | None:
        if importlib.util.find_spec("triton") is None:
            return "Triton is not installed"
        return missing_gpu() if self._device_type == "cuda" else None

    def identity(self) -> str:
        return f"{compiler.version()} {self._device_type}"

    @functools.cached_property
    def _device_type(self) -> str:
        return "cpu" if "TRITON_INTERPRET" in os.environ and compiler.is_interpreting() else "cuda"

    def _card(self, program: Program) -> _Card:
        values = [*program.inputs, *(node.output for node in program.nodes)]
        gpu = next((value.device for value in values if value.device.type == "cuda"), None)
        if gpu is None or not torch.cuda.is_available():
            return _Card()
        card: Any = torch.cuda.get_device_properties(gpu)
        return _Card(card.multi_processor_count, card.shared_memory_per_block_optin, (card.major, card.minor))

    def scores_attention(self, device: torch.device) -> bool:
        is_recent = device.type != "cuda" or torch.cuda.get_device_capability(device) >= _AMPERE
        return device.type == self._device_type and is_recent

    def claims(self, node: Node) -> bool:
        if node.prim in attention.PRIMITIVES:
            inside = (inner for program in node.programs for inner in program.nodes)
            has_formulas = all(isinstance(x.prim, P.GradientMarker) or self.claims(x) for x in inside)
            return has_formulas and self.scores_attention(node.output.device)
        if not is_fusible(node, self._device_type):
            return False
        if node.prim is P.scatter:
            dtype = node.output.dtype
            summable = not node.params["accumulate"] or dtype.itemsize >= 4 or dtype.is_floating_point
            return summable and not torch.are_deterministic_algorithms_enabled()
        if node.prim.kind is Kind.POINTWISE and node.prim is not P.convert:
            return formula(node.prim.name, node.inputs[-1].dtype) is not None
        return True

    def fuses_node(self, node: Node) -> bool:
        return node.prim not in attention.PRIMITIVES

    def prepare(self, program: Program, input_strides: Sequence[Shape | None], owned: Set[Node]) -> Program:
        card = self._card(program)
        return rewrites.prepare(program, input_strides, owned, card.processors, card.shared_bytes)

    def region(self, root: Node, placement: Placement) -> Region:
        if root.prim in attention.PRIMITIVES:
            return AttentionRegion(self, root, placement)
        return Kernel(self, [Root(root, placement)])

    def absorb(self, regions: list[Region], placement: Placement) -> list[Region]:
        card = self._card(placement.program)
        return with_products(regions, placement, card.processors) if card.capability == _HOPPER else regions

    def compile(self, regions: Sequence[Region], needed: Collection[Value]) -> Mapping[Region, Exception]:
        ours = [region for region in regions if isinstance(region, Kernel | ProductKernel | AttentionRegion)]
        if not ours:
            return {}
        card = self._card(ours[0].placement.program)
        failures: dict[Region, Exception] = {}
        builds: dict[Launcher, Future[None]] = {}
        awaited: list[tuple[Region, Future[None]]] = []
        # Triton's passes and ptxas run without the GIL.
        with compiler.without_tritons_cache(), ThreadPoolExecutor(os.cpu_count()) as pool:
            for region in ours:
                try:
                    launches = self._generate(region, needed, card)
                except Exception as error:
                    failures[region] = error
                    continue
                for launcher, source in launches:
                    if launcher not in builds:
                        builds[launcher] = pool.submit(launcher.prepare, source.likely_traits())
                    awaited.append((region, builds[launcher]))
        for waiting, build in awaited:
            problem = build.exception()
            if isinstance(problem, torch.OutOfMemoryError):
                raise problem
            if isinstance(problem, Exception):
                failures[waiting] = problem
        return failures

    def _generate(
        self, region: Kernel | ProductKernel | AttentionRegion, needed: Collection[Value], card: _Card
    ) -> list[tuple[Launcher, KernelSource]]:
        if not isinstance(region, AttentionRegion):
            region.generate(needed, card.processors)
            region.launcher = self.launcher(region.generated, region.device)
            return [(region.launcher, region.generated)]
        region.generate(card.shared_bytes)
        region.launchers = [self.launcher(source, region.device) for source in region.sources]
        return list(zip(region.launchers, region.sources))

    def tune(self, regions: Sequence[Region]) -> Mapping[Region, float]:
        kernels = [each for each in regions if isinstance(each, Kernel) and each.device.type == "cuda"]
        return autotune.tune(kernels, self.launcher, self.cache) if kernels else {}

    def launcher(self, generated: KernelSource, device: torch.device) -> Launcher:
        return launcher_for(generated.code, generated.name, generated.likely_traits(), device, self.cache)
