"""Times a second fusing executor on the regions of the first, and hands over those that it runs faster."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch

from fusionbackend.executors.interface import Executor, Region
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.planning.planner import ExecutorFailure, compile_pass
from fusionbackend.executors.planning.rescue import Replacement, as_program
from fusionbackend.executors.planning.writer import Attempt, FunctionWriter
from fusionbackend.executors.runtime.plan import PassFunction, Plan, no_rescue
from fusionbackend.executors.torch import TorchExecutor
from fusionbackend.executors.tuning import timing
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Origin, Program, Value
from fusionbackend.lowering.ir.fingerprint import fingerprint
from fusionbackend.lowering.symbolic.sizes import Shape, atoms_of

# What the rival has to win by. It costs the host more, and a CUDA graph has to stop for it.
MARGIN_MICROSECONDS = 40.0


class SubPlan:
    """A plan as a function that pickle can store. Its failures are its caller's to handle."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def __reduce__(self) -> tuple[Any, ...]:
        return SubPlan, (self.plan,)

    @functools.cached_property
    def _function(self) -> PassFunction:
        return self.plan.load(no_rescue)

    def __call__(self, *arguments: Any) -> list[Any]:
        return self._function(list(arguments))


class HandedOver(Replacement):
    def emit(self, writer: FunctionWriter) -> None:
        writer.attempt(self, self.function, self.name, self.arguments(writer), self.results, returned=True)


def fastest_regions(
    executors: Sequence[Executor],
    rivals: Sequence[Executor],
    regions: list[Region],
    placement: Placement,
    needed: Collection[Value],
) -> list[Region]:
    """Each executor tunes its own regions, and the rivals then compete for those."""
    times: dict[Region, float] = {}
    for executor in executors:
        times.update(executor.tune([region for region in regions if region.executor is executor]))
    for rival in rivals:
        regions = [_faster_of(x, times[x], rival, placement, needed) if x in times else x for x in regions]
    return regions


def _plan_with(executor: Executor, part: Program, strides: Sequence[Shape | None]) -> Plan:
    def give_up(failure: ExecutorFailure) -> None:
        raise failure.error

    return compile_pass("region", part, strides, [executor, TorchExecutor(executor.cache)], give_up).plan


def _faster_of(
    region: Region, time: float, rival: Executor, placement: Placement, needed: Collection[Value]
) -> Region:
    """`time` is the region's own, in microseconds."""
    if time <= MARGIN_MICROSECONDS or not (can_be_timed(region) and all(map(rival.claims, region.nodes))):
        return region
    results = [value for value in region.writes if value in needed]
    if time_with(rival, region.executor, Attempt(region, results), placement) + MARGIN_MICROSECONDS >= time:
        return region
    program, strides = _alone(Attempt(region, results), placement)
    return HandedOver(rival, region, results, SubPlan(_plan_with(rival, program, strides)))


def can_be_timed(region: Region) -> bool:
    """Made-up indices might be out of range."""
    return not any(node.prim in (P.gather, P.pick, P.listed_matmul) for node in region.nodes)


def _alone(work: Attempt, placement: Placement) -> tuple[Program, list[Shape]]:
    program = as_program(work, placement)
    for node in program.nodes:  # Layers then share one measurement.
        node.origin = Origin()
    return program, [placement.buffers[value] or () for value in work.region.reads]


def time_with(executor: Executor, trusted: Executor, work: Attempt, placement: Placement) -> float:
    """In microseconds, measured once for each card. It is infinite if the two executors disagree."""
    (program, strides), device = _alone(work, placement), work.results[0].device
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    key = repr(("time", executor.name, executor.identity(), card, fingerprint(program, strides)))
    if (time := executor.cache.get(key)) is None:
        time = _time(program, strides, placement, executor, trusted)
        executor.cache.put(key, time)
    return float(time)


def _time(program: Program, strides: Sequence[Shape], placement: Placement, *executors: Executor) -> float:
    """That of the first executor's plan. It is infinite if that fails, or disagrees with the second's."""
    whole = placement.program
    sizes = [
        size for value in (*whole.inputs, *(node.output for node in whole.nodes)) for size in value.shape
    ]
    sizes += [stride for each in strides for stride in each]
    hints = {atom.text: atom.hint for size in sizes for atom in atoms_of(size)}
    arguments = [
        *map(timing.sample_of, program.inputs, strides),
        *(hints.get(name, 0) for name in program.symbols),
    ]
    try:
        theirs, ours = (SubPlan(_plan_with(each, program, strides)) for each in executors)
        torch.testing.assert_close(theirs(*arguments), ours(*arguments), rtol=0.02, atol=0.02, equal_nan=True)
        return timing.microseconds(lambda: theirs(*arguments), program.outputs[0].device)
    except Exception:
        return float("inf")
