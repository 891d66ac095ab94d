"""Times the schedules near each kernel's default one, and keeps the fastest."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from fusionbackend.executors.interface import Cache, Region
from fusionbackend.executors.triton.codegen.schedule import LEAST_GAIN
from fusionbackend.executors.triton.codegen.source import KernelSource
from fusionbackend.executors.triton.kernel import Kernel
from fusionbackend.executors.triton.launch import compiler
from fusionbackend.executors.triton.launch.launcher import Launcher
from fusionbackend.executors.triton.products.vectors import VectorKernel
from fusionbackend.executors.tuning import timing
from fusionbackend.lowering import prims as P
from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.symbolic.sizes import hint

Tunable = Kernel | VectorKernel
LauncherOf = Callable[[KernelSource, torch.device], Launcher]


def tune(kernels: Sequence[Tunable], launcher_of: LauncherOf, cache: Cache) -> dict[Region, float]:
    """Give each kernel its best schedule, and return their times in microseconds."""
    # A scatter's time depends on its indices, which are not known here.
    keys = {kernel: _key(kernel) for kernel in kernels if kernel.roots[0].prim is not P.scatter}
    choices = {key: cache.get(key) for key in set(keys.values())}
    untimed = {key: kernel for kernel, key in keys.items() if choices[key] is None}
    with compiler.without_tritons_cache(), ThreadPoolExecutor(os.cpu_count()) as pool:
        trials = {}
        for key, kernel in untimed.items():
            sources = [_without_assertions(kernel.variant(schedule)) for schedule in kernel.schedules]
            launchers = [launcher_of(source, kernel.device) for source in sources]
            builds = [pool.submit(x.prepare, source.likely_traits()) for x, source in zip(launchers, sources)]
            trials[key] = list(zip(sources, launchers, builds))
    for key, kernel in untimed.items():
        working = {
            i: (source, x) for i, (source, x, build) in enumerate(trials[key]) if not build.exception()
        }
        choices[key] = _fastest(kernel, working)
        cache.put(key, choices[key])
    for kernel, key in keys.items():
        kernel.generated = kernel.variant(kernel.schedules[choices[key][0]])
        kernel.launcher = launcher_of(kernel.generated, kernel.device)
        with compiler.without_tritons_cache():
            kernel.launcher.prepare(kernel.generated.likely_traits())
    return {kernel: choices[key][1] for kernel, key in keys.items()}


def _key(kernel: Tunable) -> str:
    source = kernel.generated
    sizes = [hint(size) for size in (source.programs, *source.extents)]
    card = torch.cuda.get_device_name(kernel.device)
    return repr(("schedule", compiler.version(), card, source.code, sizes))


def _without_assertions(source: KernelSource) -> KernelSource:
    """Made-up indices may be out of range. Those read as 0, so the kernel is still safe."""
    lines = [line for line in source.code.body.splitlines() if "tl.device_assert(" not in line]
    return dataclasses.replace(source, code=dataclasses.replace(source.code, body="\n".join(lines)))


def _fastest(kernel: Tunable, trials: dict[int, tuple[KernelSource, Launcher]]) -> tuple[int, float]:
    buffers, stream = kernel.placement.buffers, torch_internals.current_raw_stream(kernel.device.index)
    tensors = {value: timing.sample_of(value, buffers[value] or ()) for value in kernel.generated.buffers}
    times = {}
    for index, (source, launcher) in trials.items():
        scalars = [*map(hint, source.sizes), *(1 for _ in source.host_scalars)]
        operands = [tensors[value] for value in source.buffers]
        launch = functools.partial(
            launcher, stream, hint(source.programs), operands, scalars, source.likely_traits()
        )
        times[index] = timing.microseconds(launch, kernel.device)
    best = min(times, key=lambda index: times[index] * (LEAST_GAIN if index else 1))
    return best, times[best]
