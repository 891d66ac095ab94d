"""Gets a pass from the cache or the executors, and makes it callable."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusionbackend import extend
from fusionbackend.compiling.compilation import Compilation
from fusionbackend.cudagraphs import Replayer
from fusionbackend.debugging import labels
from fusionbackend.debugging.observers import Watched
from fusionbackend.executors import CompiledPass, Region, compile_pass
from fusionbackend.executors.planning.rescue import raise_unless_executors_fault
from fusionbackend.executors.runtime.plan import PassFunction, Plan, RescueFunction
from fusionbackend.lowering.ir import Kind, Program
from fusionbackend.lowering.ir.printer import format_program
from fusionbackend.lowering.ir.stages import Watcher
from fusionbackend.lowering.modes import KernelSettings
from fusionbackend.lowering.symbolic.sizes import Shape, hint
from fusionbackend.reporting.progress import progress
from fusionbackend.reporting.records import PassReport, RegionReport, SubgraphReport


class Derived(NamedTuple):
    """A pass to compile, and whatever else its caller wants to find in the cache with it."""

    program: Program
    input_strides: Sequence[Shape | None]
    summary: Any = None
    # The input that each of some outputs is the new value of.
    updates: Mapping[int, int] | None = None
    rewrites: Sequence[str] = ()


@dataclass
class CachedPass:
    plan: Plan
    summary: Any
    rescue: RescueFunction
    report: PassReport
    subgraph: SubgraphReport
    compilation: Compilation
    # Only if an observer may want to run it.
    watched: Watched | None

    def load_plainly(self, result_count: int | None = None) -> PassFunction:
        return self._observable(self.plan.load(self.rescue), result_count)

    def load(
        self,
        foreign_inputs: Collection[int],
        result_count: int,
        leader: Replayer | None = None,
        write_count: int = 0,
    ) -> tuple[PassFunction, Replayer | None]:
        """The function, and what replays its CUDA graphs if it may have any."""
        cudagraphs = self.compilation.options.cudagraphs
        if cudagraphs != "off" and self.plan.gpu and self.plan.found:
            self._note("some of its sizes depend on data")
        if cudagraphs == "off" or self.plan.gpu is None or self.plan.found:
            return self.load_plainly(result_count), None
        settings = (cudagraphs == "on", self.report, self._note, leader, foreign_inputs, result_count)
        replayer = Replayer(self.plan, self.rescue, *settings, write_count)
        return self._observable(replayer.run, result_count), replayer

    def _observable(self, plain: PassFunction, result_count: int | None) -> PassFunction:
        compilation, watched = self.compilation, self.watched
        if compilation.options.profile:
            plain = labels.noting_saved(plain, self.plan, compilation.report, result_count)
        if watched is None:
            return plain
        return lambda given: (
            compilation.observer.run(watched, plain, given) if compilation.observer else plain(given)
        )

    def _note(self, why: str) -> None:
        if why not in self.report.without_graph:
            self.report.without_graph.append(why)
            self.compilation.update(self.subgraph, f"{self.report.name} without a CUDA graph: {why}")


def cached_pass(
    compilation: Compilation,
    subgraph: SubgraphReport,
    settings: KernelSettings,
    name: str,
    key: str,
    derive: Callable[[Watcher], Derived],
) -> CachedPass:
    """`key` must decide what `derive` returns, which is then called only if the cache lacks the pass."""
    started, options = time.perf_counter(), compilation.options
    report = PassReport(name)
    stem = f"subgraph{subgraph.index}/{name}" + str(len(subgraph.passes)) * name.endswith("backward")
    subgraph.passes.append(report)
    with settings.applied():
        key = repr(("pass", name, key, compilation.environment()))

    def watch(stage: str, program: Program, seconds: float) -> None:
        times = report.seconds_by_stage
        compilation.dump(f"{stem}_stages/{len(times):02}_{stage}.py", lambda: format_program(program, name))
        times[stage] = times.get(stage, 0) + seconds

    @settings.applied()
    def build() -> tuple[CompiledPass, Any]:
        times, began = report.seconds_by_stage, time.perf_counter()

        def rest() -> float:
            return time.perf_counter() - began - sum(times.values())

        with progress(f"compiling {name} of graph {compilation.report.index}, subgraph {subgraph.index}"):
            program, strides, summary, updates, rewrites = derive(watch)
            report.rewrites = list(dict.fromkeys(rewrites))
            watch("derive", program, rest())
            compilation.dump(f"{stem}_ir.py", lambda: format_program(program, name))
            on_failure = functools.partial(compilation.note_failure, subgraph, report)
            compiled = compile_pass(
                name, program, strides, compilation.executors, on_failure, compilation.tuner, updates, watch
            )
        times.update(fuse=rest() - compiled.kernel_seconds, kernels=compiled.kernel_seconds)
        return compiled, summary

    is_watched = options.check or compilation.observer is not None
    needs_ir, watched = is_watched or options.dump or options.repro, None
    if entry := None if needs_ir or extend.is_extended() else compilation.cache.get(key):
        plan, summary, report.regions, report.declined, report.rewrites = entry
        report.cached, rescue = True, _rescue_by_rebuilding(plan, lambda: build()[0])
    else:
        compiled, summary = build()
        plan, rescue, rows = compiled.plan, compiled.rescue, _describe(compiled, report, compilation)
        watched = Watched(compiled, rows) if is_watched else None
        _dump(compiled, stem, compilation)
        if options.repro:
            for region in {
                id(row): region for row, region in reversed(list(zip(rows, compiled.regions)))
            }.values():
                compilation.write_repro(subgraph, region)
        if not (report.failures or extend.is_extended()):
            compilation.cache.put(key, (plan, summary, report.regions, report.declined, report.rewrites))
    report.likely_seconds = hint(plan.picoseconds) / 1e12
    report.compile_seconds = time.perf_counter() - started
    compilation.update(subgraph, str(report))
    if options.profile:
        plan = labels.labelled(plan, compilation.report)
    return CachedPass(plan, summary, rescue, report, subgraph, compilation, watched)


def cached_fact(compilation: Compilation, key: str, work_out: Callable[[], Any]) -> Any:
    """Something that decides which passes to ask for, so that a warm cache needs no derivation."""
    if extend.is_extended():
        return work_out()
    key = repr(("fact", key, compilation.environment()))
    if (fact := compilation.cache.get(key)) is None:
        compilation.cache.put(key, fact := work_out())
    return fact


def _describe(compiled: CompiledPass, report: PassReport, compilation: Compilation) -> list[RegionReport]:
    """Fill in the report, and return the row of each region."""
    kinds: dict[object, RegionReport] = {}

    def row_of(region: Region) -> RegionReport:
        prims = sorted({node.prim.name for node in region.nodes if node.prim.kind is not Kind.VIEW})
        new = RegionReport(region.executor.name, region.name, prims, count=0)
        row = kinds.setdefault((new.executor, new.name, *prims), new)
        row.count += 1
        return row

    rows = list(map(row_of, compiled.regions))
    for region in compiled.regions:
        for part in region.parts:
            if part is not region:
                row_of(part)
    report.regions = list(kinds.values())
    for executor in compilation.executors:
        report.declined += [f"{executor.name} declined {why}" for why in executor.declined]
        executor.declined.clear()
    return rows


def _dump(compiled: CompiledPass, stem: str, compilation: Compilation) -> None:
    compilation.dump(f"{stem}_prepared_ir.py", lambda: format_program(compiled.program, compiled.plan.name))
    compilation.dump(f"{stem}_run.py", compiled.plan.source)
    compilation.dump(
        f"{stem}_kernels.py",
        lambda: "\n\n".join(dict.fromkeys(x.source for r in compiled.regions for x in r.parts if x.source)),
    )
    compilation.dump(f"{stem}_unfused.txt", lambda: "\n".join(dict.fromkeys(compiled.fusion_refusals)))


def _rescue_by_rebuilding(plan: Plan, build: Callable[[], CompiledPass]) -> RescueFunction:
    """The cache holds no IR, and another executor needs it to take a region over."""
    rebuilt = functools.cache(build)

    def rescue(index: int, error: Exception, operands: list[Any]) -> list[Any]:
        raise_unless_executors_fault(error, plan.gpu)
        if _outline(rebuilt().plan) != _outline(plan):
            raise error
        return rebuilt().rescue(index, error, operands)

    return rescue


def _outline(plan: Plan) -> list[object]:
    return [
        plan.buffers,
        [(step.name, step.reads, list(step.allocations), step.returned) for step in plan.steps],
    ]
