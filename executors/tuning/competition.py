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
    # Made-up indices might be out of range.
    is_indexing = any(node.prim in (P.gather, P.pick) for node in region.nodes)
    if time <= MARGIN_MICROSECONDS or is_indexing or not all(map(rival.claims, region.nodes)):
        return region
    results = [value for value in region.writes if value in needed]
    program = as_program(Attempt(region, results), placement)
    strides = [placement.buffers[value] or () for value in region.reads]
    for node in program.nodes:  # Layers then share one measurement.
        node.origin = Origin()
    card = torch.cuda.get_device_name(results[0].device)
    key = repr(("rival", rival.name, rival.identity(), card, fingerprint(program, strides)))
    if (rivals_time := rival.cache.get(key)) is None:
        rivals_time = _time(program, strides, placement, rival, region.executor)
        rival.cache.put(key, rivals_time)
    if rivals_time + MARGIN_MICROSECONDS >= time:
        return region
    return HandedOver(rival, region, results, SubPlan(_plan_with(rival, program, strides)))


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
