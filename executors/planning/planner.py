"""From a program to a function: claim, place, fuse, compile and emit."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from fusionbackend.executors.interface import Executor, Region
from fusionbackend.executors.planning.fusion import fuse
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.planning.rescue import Replacement, Rescue, as_program
from fusionbackend.executors.planning.writer import Attempt, FunctionWriter
from fusionbackend.executors.runtime.plan import PassFunction, Plan, RescueFunction
from fusionbackend.executors.torch import TorchExecutor
from fusionbackend.executors.tuning.competition import faster_of
from fusionbackend.lowering.ir import Kind, Node, Program, Value
from fusionbackend.lowering.ir.verify import verify
from fusionbackend.lowering.symbolic.sizes import Shape
from fusionbackend.lowering.unsupported import Unsupported


@dataclass
class ExecutorFailure:
    region: Region
    error: Exception


@dataclass
class CompiledPass:
    plan: Plan
    rescue: RescueFunction
    placement: Placement
    # For each of the plan's steps, its region and the values that it has put in a buffer.
    regions: list[Region]
    results: list[list[Value]]
    fusion_refusals: list[str]
    kernel_seconds: float

    @property
    def program(self) -> Program:
        return self.placement.program


def stored_values(program: Program, input_strides: Sequence[Shape]) -> set[Value]:
    """The values that would get a buffer if all that can be fused were."""
    return set(Placement(program, input_strides, lambda node: node.prim.kind is not Kind.LIBRARY).buffers)


def compile_pass(
    name: str,
    program: Program,
    input_strides: Sequence[Shape | None],
    executors: Sequence[Executor],
    on_failure: Callable[[ExecutorFailure], None],
    autotune: Sequence[Executor] | None = None,
    updates: Mapping[int, int] | None = None,
) -> CompiledPass:
    """Each node goes to the first executor that claims it, and to the next if that one then fails.

    With `autotune`, regions are timed, and those executors compete for them. `updates` maps outputs to
    the inputs that they are the new values of, and whose memory they may therefore take.
    """
    # Rewrites of library calls add nodes that the fusing executors then prepare too.
    for executor in sorted(executors, key=lambda each: each.fuses):
        if owned := {node for node in program.nodes if _owner(node, executors) is executor}:
            program = executor.prepare(program, input_strides, owned)
    verify(program)
    owners = {node: _owner(node, executors) for node in program.nodes}
    placement = _place(program, input_strides, owners)
    placement.allow_updates(updates or {})
    regions, refusals = fuse(owners[root].region(root, placement) for root in placement.roots())
    regions, needed = _live_regions(regions, placement)

    def by_later_executors(
        region: Region, error: Exception, part: Program, strides: Sequence[Shape | None]
    ) -> CompiledPass:
        on_failure(ExecutorFailure(region, error))
        later = (
            executors[executors.index(region.executor) + 1 :] if region.executor in executors else executors
        )
        return compile_pass("rescued", part, strides, later, on_failure)

    def inherited(region: Region, error: Exception) -> Region:
        results = [value for root in region.roots for value in root.outputs if value in needed]
        part = as_program(Attempt(region, results), placement)
        heir = by_later_executors(region, error, part, [placement.buffers[value] for value in region.reads])
        first = min((each.executor for each in heir.regions), key=executors.index)
        return Replacement(first, region, results, heir.plan.load(heir.rescue))

    started = time.perf_counter()
    failures: dict[Region, Exception] = {}
    for executor in executors:
        failures.update(executor.compile([each for each in regions if each.executor is executor], needed))
    regions = [inherited(each, failures[each]) if each in failures else each for each in regions]
    if autotune is not None:
        regions = _tuned(regions, placement, needed, executors, autotune)

    kernel_seconds = time.perf_counter() - started

    def hand_over(
        region: Region, error: Exception, part: Program, strides: Sequence[Shape | None]
    ) -> PassFunction:
        rescued = by_later_executors(region, error, part, strides)
        return rescued.plan.load(rescued.rescue)

    writer = FunctionWriter(placement, regions)
    plan = writer.write(name)
    return CompiledPass(
        plan, Rescue(writer, hand_over), placement, regions, writer.results, refusals, kernel_seconds
    )


def _tuned(
    regions: list[Region],
    placement: Placement,
    needed: set[Value],
    executors: Sequence[Executor],
    rivals: Sequence[Executor],
) -> list[Region]:
    def give_up(failure: ExecutorFailure) -> None:
        raise failure.error

    def plan_with(executor: Executor, part: Program, strides: Sequence[Shape | None]) -> Plan:
        return compile_pass("region", part, strides, [executor, TorchExecutor(executor.cache)], give_up).plan

    times: dict[Region, float] = {}
    for executor in executors:
        times.update(executor.tune([region for region in regions if region.executor is executor]))
    for rival in rivals:
        regions = [
            faster_of(region, times[region], rival, placement, needed, plan_with)
            if region in times
            else region
            for region in regions
        ]
    return regions


def _place(
    program: Program, input_strides: Sequence[Shape | None], owners: dict[Node, Executor]
) -> Placement:
    return Placement(
        program,
        input_strides,
        lambda node: owners[node].fuses,
        lambda node: owners[node].reads_from_memory(node),
    )


def _owner(node: Node, executors: Sequence[Executor]) -> Executor:
    for executor in executors:
        if executor.claims(node):
            return executor
    raise Unsupported(f"no executor runs {node.prim} on {node.output.device}")


def _live_regions(regions: list[Region], placement: Placement) -> tuple[list[Region], set[Value]]:
    """Simplified indices can leave a buffer unread. Returns the regions that matter, and the buffers."""
    needed = {placement.buffer_of(value) for value in placement.program.outputs}
    live = []
    for region in reversed(regions):
        if any(value in needed for root in region.roots for value in root.outputs):
            live.append(region)
            needed.update(region.reads)
    return live[::-1], needed
