"""The state of one graph's compilation, which lasts because backward passes are compiled on first use."""

from __future__ import annotations

import functools
import os
import time
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fusionbackend.cache import cache_in
from fusionbackend.cudagraphs import Replayer
from fusionbackend.errors import StrictModeError
from fusionbackend.executors import EXECUTORS, CompiledPass, Executor, ExecutorFailure, compile_pass
from fusionbackend.executors.plan import PassFunction, Plan, RescueFunction
from fusionbackend.executors.rescue import raise_unless_executors_fault
from fusionbackend.lowering.ir import Kind, Program
from fusionbackend.lowering.printer import format_program
from fusionbackend.lowering.sizes import Shape
from fusionbackend.options import Options
from fusionbackend.report import FailureReport, PassReport, RegionReport, SubgraphReport, describe_fallback
from fusionbackend.report_output import new_report, publish, write_file
from fusionbackend.splitter import Fallback


class Derived(NamedTuple):
    """A pass to compile, and whatever else its caller wants to find in the cache with it."""

    program: Program
    input_strides: Sequence[Shape | None]
    facts: Any = None
    # The input that each of some outputs is the new value of.
    updates: Mapping[int, int] | None = None


@dataclass
class ReadyPass:
    plan: Plan
    facts: Any
    rescue: RescueFunction
    report: PassReport
    cudagraphs: str
    tell: Callable[[str], None]

    def load_plainly(self) -> PassFunction:
        return self.plan.load(self.rescue)

    def load(
        self, foreign_inputs: Collection[int], result_count: int, leader: Replayer | None = None
    ) -> tuple[PassFunction, Replayer | None]:
        """The function, and what replays its CUDA graphs if it may have any."""
        if self.cudagraphs == "off" or self.plan.gpu is None:
            return self.load_plainly(), None
        settings = (self.cudagraphs == "on", self.report, self._note, leader, foreign_inputs, result_count)
        replayer = Replayer(self.plan, self.rescue, *settings)
        return replayer.run, replayer

    def _note(self, why: str) -> None:
        if why not in self.report.without_graph:
            self.report.without_graph.append(why)
            self.tell(f"{self.report.name} without a CUDA graph: {why}")


class Compilation:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.report = new_report(options.report)
        self._cache = cache_in(options.cache_dir)
        self._announced = False
        self._warned = False

    @functools.cached_property
    def executors(self) -> list[Executor]:
        usable = []
        for name in self.options.executors:
            executor = EXECUTORS[name](self._cache)
            if why := executor.unavailable():
                self.report.unavailable_executors[name] = why
            else:
                usable.append(executor)
        return usable

    @functools.cached_property
    def _rivals(self) -> list[Executor] | None:
        """The executors that compete with Triton for its regions, if those are to be timed at all."""
        if not self.options.autotune:
            return None
        nvfuser = EXECUTORS["nvfuser"](self._cache)
        if why := nvfuser.unavailable():
            self.report.unavailable_executors[nvfuser.name] = why
        return [] if why else [nvfuser]

    def announce(self) -> None:
        self._announced = True
        publish(self.options.report, str(self.report))

    def _update(self, subgraph: SubgraphReport, news: str) -> None:
        if self._announced:
            publish(
                self.options.report,
                f"fusionbackend graph {self.report.index}, subgraph {subgraph.index}: {news}",
            )

    def dump(self, name: str, text: Callable[[], str]) -> None:
        if self.options.dump:
            write_file(self.options.dump / f"process{os.getpid()}_graph{self.report.index}" / name, text())

    def refuse_fallbacks(self, cause: BaseException | None = None) -> None:
        """In strict mode, raise if anything has fallen back."""
        if self.options.strict and self.report.fallbacks:
            reasons = dict.fromkeys(map(describe_fallback, self.report.fallbacks))
            raise StrictModeError("\n  ".join(["strict mode allows no fallback:", *reasons])) from cause

    def note_fallback(self, subgraph: SubgraphReport, fallback: Fallback) -> None:
        """Record that a call of a supported subgraph runs in eager."""
        if fallback not in subgraph.fallbacks:
            subgraph.fallbacks.append(fallback)
            self._update(subgraph, describe_fallback(fallback))
        self.refuse_fallbacks()

    def compile(
        self, subgraph: SubgraphReport, name: str, key: str, derive: Callable[[], Derived]
    ) -> ReadyPass:
        """`key` must decide what `derive` returns, which is then called only if the cache lacks the pass."""
        started = time.perf_counter()
        report = PassReport(name)
        stem = f"subgraph{subgraph.index}/{name}" + str(len(subgraph.passes)) * name.endswith("backward")
        subgraph.passes.append(report)
        key = repr(("pass", name, key, self._environment()))

        def build() -> tuple[CompiledPass, Any]:
            program, strides, facts, updates = derive()
            self.dump(f"{stem}_ir.py", lambda: format_program(program, name))
            on_failure = functools.partial(self._failed, subgraph, report)
            return compile_pass(
                name, program, strides, self.executors, on_failure, self._rivals, updates
            ), facts

        if entry := None if self.options.dump else self._cache.get(key):
            plan, facts, report.regions, report.declined = entry
            report.cached, rescue = True, _rescue_by_rebuilding(plan, lambda: build()[0])
        else:
            compiled, facts = build()
            plan, rescue = compiled.plan, compiled.rescue
            self._describe(compiled, report, stem)
            if not report.failures:
                self._cache.put(key, (plan, facts, report.regions, report.declined))
        report.compile_seconds = time.perf_counter() - started
        self._update(subgraph, str(report))
        tell = functools.partial(self._update, subgraph)
        return ReadyPass(plan, facts, rescue, report, self.options.cudagraphs, tell)

    def _environment(self) -> list[object]:
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        cards = [torch.cuda.get_device_properties(index) for index in gpus]
        return [
            [(executor.name, executor.identity()) for executor in self.executors],
            [(card.name, card.major, card.minor, card.multi_processor_count) for card in cards],
            self._rivals and [rival.identity() for rival in self._rivals],
            torch.are_deterministic_algorithms_enabled(),
        ]

    def _describe(self, compiled: CompiledPass, report: PassReport, stem: str) -> None:
        kinds = Counter(
            (
                region.executor.name,
                region.name,
                *sorted({n.prim.name for n in region.nodes if n.prim.kind is not Kind.VIEW}),
            )
            for region in compiled.regions
        )
        report.regions = [
            RegionReport(executor, title, prims, count) for (executor, title, *prims), count in kinds.items()
        ]
        for executor in self.executors:
            report.declined += [f"{executor.name} declined {why}" for why in executor.declined]
            executor.declined.clear()
        self.dump(f"{stem}_prepared_ir.py", lambda: format_program(compiled.program, report.name))
        self.dump(f"{stem}_run.py", compiled.plan.source)
        self.dump(
            f"{stem}_kernels.py",
            lambda: "\n\n".join(dict.fromkeys(r.source for r in compiled.regions if r.source)),
        )
        self.dump(f"{stem}_unfused.txt", lambda: "\n".join(dict.fromkeys(compiled.fusion_refusals)))

    def _failed(self, subgraph: SubgraphReport, report: PassReport, failure: ExecutorFailure) -> None:
        region, error = failure.region, failure.error
        entry = FailureReport(region.executor.name, region.name, str(error) or repr(error), region.source)
        if entry not in report.failures:
            report.failures.append(entry)
            self._update(subgraph, str(entry))
        if self.options.strict:
            raise StrictModeError(f"strict mode allows no executor to fail: {entry}") from error
        if not self._warned:
            self._warned = True
            warnings.warn(f"fusionbackend: {entry}. The next executor runs it instead.", stacklevel=2)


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
