"""Which primitives go to Triton, and the parallel compilation of a pass's kernels."""

import functools
import importlib.util
import os
from collections.abc import Collection, Mapping, Sequence, Set
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from fusionbackend.executors.interface import Cache, Executor, Region, is_fusible, missing_gpu
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.planning.writer import Attempt
from fusionbackend.executors.triton import autotune, depthwise, rewrites
from fusionbackend.executors.triton.attention import regions as attention
from fusionbackend.executors.triton.attention.regions import ATTENTION_LAYOUTS, AttentionRegion
from fusionbackend.executors.triton.codegen.formulas import formula
from fusionbackend.executors.triton.codegen.schedule import LEAST_GAIN
from fusionbackend.executors.triton.codegen.source import KernelSource
from fusionbackend.executors.triton.joins import Join, with_joins
from fusionbackend.executors.triton.kernel import Kernel, Root
from fusionbackend.executors.triton.launch import compiler
from fusionbackend.executors.triton.launch.launcher import Launcher, launcher_for
from fusionbackend.executors.triton.packs import Pack, with_packs
from fusionbackend.executors.triton.products import choice, groups
from fusionbackend.executors.triton.products.choice import Form
from fusionbackend.executors.triton.products.grouped import OuterKernel
from fusionbackend.executors.triton.products.regions import ProductKernel, by_costs, with_products
from fusionbackend.executors.triton.products.skeleton import Skeleton
from fusionbackend.executors.triton.products.thin import ThinKernel
from fusionbackend.executors.triton.products.vectors import VectorKernel, with_siblings, with_vector_products
from fusionbackend.executors.triton.rescaling import RescaleKernel
from fusionbackend.executors.tuning import competition
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Primitive, Program, Value
from fusionbackend.lowering.ir.dtypes import FLOAT8, LOW_PRECISION, has_float8
from fusionbackend.lowering.symbolic.sizes import Shape, depends_on_data

# Earlier cards have neither the products nor the approximate instructions that the attention kernels use.
_AMPERE = (8, 0)
_SKELETONS = {
    P.partial_products: ThinKernel,
    P.listed_matmul: ProductKernel.grouped,
    P.listed_outer: OuterKernel,
    P.depthwise: depthwise.DepthwiseKernel,
    P.depthwise_sums: depthwise.DepthwiseKernel,
    P.rescale: RescaleKernel,
}
_Generated = Kernel | Join | Pack | Skeleton | AttentionRegion


class _Card(NamedTuple):
    """By default an H100, which kernels are planned for where there is no GPU to ask."""

    processors: int = 132
    shared_bytes: int = 227 << 10
    # The generated matmuls to use.
    forms: Form = ~Form(0)


class TritonExecutor(Executor):
    name = "triton"
    fuses = True
    layouts = ATTENTION_LAYOUTS

    def unavailable(self) -> str | None:
        if importlib.util.find_spec("triton") is None:
            return "Triton is not installed"
        return missing_gpu() if self._device_type == "cuda" else None

    def identity(self) -> str:
        return f"{compiler.version()} {self._device_type} {torch.backends.cuda.matmul.fp32_precision}"

    @functools.cached_property
    def _device_type(self) -> str:
        return "cpu" if "TRITON_INTERPRET" in os.environ and compiler.is_interpreting() else "cuda"

    def _card(self, device: torch.device | None) -> _Card:
        if device is None or device.type != "cuda" or not torch.cuda.is_available():
            return _Card()
        card: Any = torch.cuda.get_device_properties(device)
        forms = choice.MEASURED.get((card.major, card.minor), Form(0))
        return _Card(card.multi_processor_count, card.shared_memory_per_block_optin, forms)

    def _card_for(self, program: Program) -> _Card:
        values = [*program.inputs, *(node.output for node in program.nodes)]
        return self._card(next((value.device for value in values if value.device.type == "cuda"), None))

    def _uses(self, form: Form, device: torch.device) -> bool:
        return device.type == self._device_type and form in self._card(device).forms

    def generates(self, prim: Primitive, device: torch.device) -> bool:
        return self._uses(Form.THIN, device) if prim is P.thin_product else device.type == self._device_type

    def _multiplies_groups(self, node: Node) -> bool:
        if node.prim not in (P.grouped_matmul, P.grouped_outer):
            return False
        # Where the user allows TF32, the library takes one product on tensor cores for our six.
        is_exact = node.output.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
        if not (is_exact or node.output.dtype in LOW_PRECISION):
            return False
        sizes = tuple(size for value in node.inputs for size in value.shape)
        is_filled = 0 not in sizes and not depends_on_data(sizes)
        return is_filled and self._uses(Form.GROUPED, node.output.device)

    def unstored_operands(self, node: Node) -> Sequence[Value]:
        side = groups.picked_side(node) if self._multiplies_groups(node) else None
        return [] if side is None else [node.inputs[side]]

    def scores_attention(self, device: torch.device) -> bool:
        is_recent = device.type != "cuda" or torch.cuda.get_device_capability(device) >= _AMPERE
        return device.type == self._device_type and is_recent

    def claims(self, node: Node) -> bool:
        if node.prim in attention.PRIMITIVES:
            inside = (inner for program in node.programs for inner in program.nodes)
            has_formulas = all(isinstance(x.prim, P.GradientMarker) or self.claims(x) for x in inside)
            return has_formulas and self.scores_attention(node.output.device)
        if node.prim is P.thin_product or node.prim in _SKELETONS:
            return node.output.device.type == self._device_type
        if self._multiplies_groups(node):
            return True
        if not is_fusible(node, self._device_type):
            return False
        if any(x.dtype in FLOAT8 for x in (*node.inputs, node.output)) and not has_float8(node.output.device):
            return False
        if node.prim is P.scatter:
            dtype = node.output.dtype
            summable = not node.params["accumulate"] or dtype.itemsize >= 4 or dtype.is_floating_point
            return summable and not torch.are_deterministic_algorithms_enabled()
        if node.prim.kind is Kind.POINTWISE and node.prim not in (P.convert, P.saturate):
            return formula(node.prim.name, node.inputs[-1].dtype) is not None
        return True

    def fuses_node(self, node: Node) -> bool:
        return node.prim.kind is not Kind.LIBRARY

    def prepare(self, program: Program, input_strides: Sequence[Shape | None], owned: Set[Node]) -> Program:
        card = self._card_for(program)
        candidates = filter(depthwise.is_depthwise, program.nodes)
        convolutions = {node for node in candidates if self._uses(Form.DEPTHWISE, node.output.device)}
        listed = rewrites.prepare_skeletons(program, input_strides, owned, convolutions, card.processors)
        if listed is not program:
            program, owned = listed, set(filter(self.claims, listed.nodes))
        return rewrites.prepare(program, input_strides, owned, card.processors, card.shared_bytes)

    def region(self, root: Node, placement: Placement) -> Region:
        if root.prim in attention.PRIMITIVES:
            return AttentionRegion(self, root, placement)
        if root.prim in _SKELETONS:
            return _SKELETONS[root.prim](self, root, placement)
        return Kernel(self, [Root(root, placement)])

    def absorb(self, regions: list[Region], placement: Placement, may_time: bool) -> list[Region]:
        card = self._card_for(placement.program)
        if Form.VECTORS in card.forms:
            regions = with_vector_products(self, regions, placement)
        judge = functools.partial(self._is_faster_joined, card.processors, may_time)
        if card.forms:
            regions = with_products(self, regions, placement, card.forms, judge)
        if Form.FEW_ROWS in card.forms:
            regions = with_siblings(self, regions, placement)
        return with_joins(regions)

    def _is_faster_joined(self, processors: int, may_time: bool, joined: ProductKernel, last: Region) -> bool:
        if not (may_time and competition.can_be_timed(joined)):
            return by_costs(processors, joined, last)
        work = Attempt(joined, joined.stored)
        together, apart = (_Decided(self.cache, joins) for joins in (True, False))
        times = [competition.time_with(each, apart, work, joined.placement) for each in (together, apart)]
        return times[0] * LEAST_GAIN < times[1]

    def pack(self, regions: list[Region], placement: Placement, needed: Collection[Value]) -> list[Region]:
        card = self._card_for(placement.program)
        if Form.PACKS not in card.forms:
            return regions
        return with_packs(regions, placement, needed, card.processors)

    def compile(self, regions: Sequence[Region], needed: Collection[Value]) -> Mapping[Region, Exception]:
        ours = [region for region in regions if isinstance(region, _Generated)]
        if not ours:
            return {}
        card = self._card_for(ours[0].placement.program)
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
        self, region: _Generated, needed: Collection[Value], card: _Card
    ) -> list[tuple[Launcher, KernelSource]]:
        if isinstance(region, Join):
            return [launch for each in region.kernels for launch in self._generate(each, needed, card)]
        if not isinstance(region, AttentionRegion):
            region.generate(needed, card.processors)
            region.launcher = self.launcher(region.generated, region.device)
            return [(region.launcher, region.generated)]
        region.generate(card.shared_bytes)
        region.launchers = [self.launcher(source, region.device) for source in region.sources]
        return list(zip(region.launchers, region.sources))

    def tune(self, regions: Sequence[Region]) -> Mapping[Region, float]:
        apart = (x for each in regions for x in (each.kernels if isinstance(each, Join) else [each]))
        kernels = [x for x in apart if isinstance(x, Kernel | VectorKernel) and x.device.type == "cuda"]
        return autotune.tune(kernels, self.launcher, self.cache) if kernels else {}

    def launcher(self, generated: KernelSource, device: torch.device) -> Launcher:
        return launcher_for(generated.code, generated.name, generated.likely_traits(), device, self.cache)


class _Decided(TritonExecutor):
    """Joins every matmul that it can with the work after it, or none, so that both ways can be timed."""

    def __init__(self, cache: Cache, joins: bool) -> None:
        super().__init__(cache)
        self._joins = joins

    def identity(self) -> str:
        return f"{super().identity()} {self._joins}"

    def _is_faster_joined(self, *_: Any) -> bool:
        return self._joins
