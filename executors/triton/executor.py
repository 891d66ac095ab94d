"""Which primitives go to Triton, and the parallel compilation of a pass's kernels."""

import functools
import importlib.util
import os
from collections.abc import Collection, Mapping, Sequence, Set
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from fusionbackend.executors.interface import Executor, Region, is_fusible, missing_gpu
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.triton import autotune, rewrites
from fusionbackend.executors.triton.codegen.formulas import formula
from fusionbackend.executors.triton.codegen.source import KernelSource
from fusionbackend.executors.triton.kernel import Kernel, Root
from fusionbackend.executors.triton.launch import compiler
from fusionbackend.executors.triton.launch.launcher import Launcher, launcher_for
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Program, Value
from fusionbackend.lowering.symbolic.sizes import Shape

# The processor count that kernels are planned for where there is no GPU to ask.
_ASSUMED_PROCESSORS = 132


class TritonExecutor(Executor):
    name = "triton"
    fuses = True

    def unavailable(self) -> str | None:
        if importlib.util.find_spec("triton") is None:
            return "Triton is not installed"
        return missing_gpu() if self._device_type == "cuda" else None

    def identity(self) -> str:
        return f"{compiler.version()} {self._device_type}"

    @functools.cached_property
    def _device_type(self) -> str:
        return "cpu" if "TRITON_INTERPRET" in os.environ and compiler.is_interpreting() else "cuda"

    def _processors(self, program: Program) -> int:
        values = [*program.inputs, *(node.output for node in program.nodes)]
        gpu = next((value.device for value in values if value.device.type == "cuda"), None)
        on_gpu = gpu is not None and torch.cuda.is_available()
        return torch.cuda.get_device_properties(gpu).multi_processor_count if on_gpu else _ASSUMED_PROCESSORS

    def claims(self, node: Node) -> bool:
        if not is_fusible(node, self._device_type):
            return False
        if node.prim is P.scatter:
            dtype = node.output.dtype
            summable = not node.params["accumulate"] or dtype.itemsize >= 4 or dtype.is_floating_point
            return summable and not torch.are_deterministic_algorithms_enabled()
        if node.prim.kind is Kind.POINTWISE and node.prim is not P.convert:
            return formula(node.prim.name, node.inputs[-1].dtype) is not None
        return True

    def prepare(self, program: Program, input_strides: Sequence[Shape | None], owned: Set[Node]) -> Program:
        return rewrites.prepare(program, input_strides, owned, self._processors(program))

    def region(self, root: Node, placement: Placement) -> Region:
        return Kernel(self, [Root(root, placement)])

    def compile(self, regions: Sequence[Region], needed: Collection[Value]) -> Mapping[Region, Exception]:
        kernels = [region for region in regions if isinstance(region, Kernel)]
        if not kernels:
            return {}
        processors = self._processors(kernels[0].placement.program)
        failures: dict[Region, Exception] = {}
        builds: dict[Launcher, Future[None]] = {}
        # Triton's passes and ptxas run without the GIL.
        with compiler.without_tritons_cache(), ThreadPoolExecutor(os.cpu_count()) as pool:
            for kernel in kernels:
                try:
                    kernel.generate(needed, processors)
                    kernel.launcher = self.launcher(kernel.generated, kernel.device)
                except Exception as error:
                    failures[kernel] = error
                    continue
                if kernel.launcher not in builds:
                    builds[kernel.launcher] = pool.submit(
                        kernel.launcher.prepare, kernel.generated.likely_traits()
                    )
        for kernel in kernels:
            problem = None if kernel in failures else builds[kernel.launcher].exception()
            if isinstance(problem, torch.OutOfMemoryError):
                raise problem
            if isinstance(problem, Exception):
                failures[kernel] = problem
        return failures

    def tune(self, regions: Sequence[Region]) -> Mapping[Region, float]:
        kernels = [each for each in regions if isinstance(each, Kernel) and each.device.type == "cuda"]
        return autotune.tune(kernels, self.launcher, self.cache) if kernels else {}

    def launcher(self, generated: KernelSource, device: torch.device) -> Launcher:
        return launcher_for(generated.code, generated.name, generated.likely_traits(), device, self.cache)
