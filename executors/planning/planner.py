"""From a program to a function: claim, place, fuse, compile and emit."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from fusionbackend.executors.interface import Executor, Region
from fusionbackend.executors.planning.foreign import ForeignExecutor
from fusionbackend.executors.planning.fusion import fuse
from fusionbackend.executors.planning.nested import NestedExecutor
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.planning.rescue import Replacement, Rescue, as_program
from fusionbackend.executors.planning.updates import with_updates_delayed
from fusionbackend.executors.planning.writer import Attempt, FunctionWriter
from fusionbackend.executors.runtime.plan import LaunchFailed, PassFunction, Plan, RescueFunction
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Program, Value
from fusionbackend.lowering.ir.stages import Context, Stage, Watcher, run_stages
from fusionbackend.lowering.symbolic.sizes import Shape
from fusionbackend.lowering.unsupported import Unsupported

_BUILT_IN = (P.foreign, P.wait, P.routine, P.branch)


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


# Takes a pass's regions, their placement and the buffers that are read, and returns the regions to run.
Tuner = Callable[[list[Region], Placement, set[Value]], list[Region]]


def stored_values(
    program: Program, input_strides: Sequence[Shape], executors: Sequence[Executor]
) -> set[Value]:
    """The values that would get a buffer if all that can be fused were, and the last resort ran the rest."""
    layouts = executors[-1].layouts
    placement = Placement(
        program, input_strides, lambda x: x.prim.kind is not Kind.LIBRARY, lambda _: layouts
    )
    unstored = (x for node in program.nodes for each in executors for x in each.unstored_operands(node))
    return set(placement.buffers).difference(unstored)


def compile_pass(
    name: str,
    program: Program,
    input_strides: Sequence[Shape | None],
    executors: Sequence[Executor],
    on_failure: Callable[[ExecutorFailure], None],
    tuner: Tuner | None = None,
    updates: Mapping[int, int] | None = None,
    watch: Watcher | None = None,
) -> CompiledPass:
    """Each node goes to the first executor that claims it, and to the next if that one then fails.

    `updates` maps outputs to the inputs that they replace, and whose memory they may therefore take.
    """

    def compile_body(body: Program, strides: Sequence[Shape | None]) -> CompiledPass:
        return compile_pass("body", body, strides, chosen, on_failure, tuner)

    chosen, cache = executors, executors[0].cache
    if any(node.prim in _BUILT_IN for node in program.nodes):
        executors = [ForeignExecutor(cache), NestedExecutor(cache, compile_body), *chosen]

    def prepare(executor: Executor, program: Program, _: Context) -> Program:
        owned = {node for node in program.nodes if _owner(node, executors) is executor}
        return executor.prepare(program, input_strides, owned) if owned else program

    # Rewrites of unfused calls add nodes that the fusing executors then prepare too.
    in_order = sorted(executors, key=lambda each: each.fuses)
    stages = (Stage(f"prepare_{each.name}", functools.partial(prepare, each)) for each in in_order)
    program = run_stages(stages, program, Context(), watch)
    owners = {node: _owner(node, executors) for node in program.nodes}
    placement = _place(program, input_strides, owners)
    placement.allow_updates(updates or {})
    regions = [owners[root].region(root, placement) for root in placement.roots()]
    regions, refusals = fuse(with_updates_delayed(regions, placement.updates))
    regions, _ = _live_regions(regions, placement)
    for executor in executors:
        regions = executor.absorb(regions, placement, may_time=tuner is not None)
    regions, needed = _live_regions(regions, placement)
    for executor in executors:
        regions = executor.pack(regions, placement, needed)

    def by_later_executors(
        region: Region, error: Exception, part: Program, strides: Sequence[Shape | None]
    ) -> CompiledPass:
        if not isinstance(error, LaunchFailed):  # The body's new plan will meet and report that one itself.
            on_failure(ExecutorFailure(region, error))
        later = chosen[chosen.index(region.executor) + 1 :] if region.executor in chosen else chosen
        return compile_pass("rescued", part, strides, later, on_failure)

    def inherited(region: Region, error: Exception) -> Region:
        results = [value for value in region.writes if value in needed]
        part = as_program(Attempt(region, results), placement)
        heir = by_later_executors(region, error, part, [placement.buffers[value] for value in region.reads])
        first = min((each.executor for each in heir.regions), key=executors.index)
        return Replacement(first, region, results, heir.plan.load(heir.rescue))

    started = time.perf_counter()
    failures: dict[Region, Exception] = {}
    for executor in executors:
        failures.update(executor.compile([each for each in regions if each.executor is executor], needed))
    regions = [inherited(each, failures[each]) if each in failures else each for each in regions]
    regions = tuner(regions, placement, needed) if tuner else regions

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


def _place(
    program: Program, input_strides: Sequence[Shape | None], owners: dict[Node, Executor]
) -> Placement:
    return Placement(
        program,
        input_strides,
        lambda node: owners[node].fuses_node(node),
        lambda node: owners[node].layouts,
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
        if region.has_effect or not needed.isdisjoint(region.writes):
            live.append(region)
            needed.update(region.reads)
    return live[::-1], needed
