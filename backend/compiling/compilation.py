"""The state of one graph's compilation, which lasts because backward passes are compiled on first use."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fusionbackend.compiling.cache import cache_in
from fusionbackend.debugging.inspector import Inspector
from fusionbackend.debugging.observers import Observer
from fusionbackend.errors import StrictModeError
from fusionbackend.executors import EXECUTORS, Executor, ExecutorFailure, Region
from fusionbackend.executors.planning.planner import Tuner
from fusionbackend.executors.tuning.competition import fastest_regions
from fusionbackend.lowering.unsupported import Reason, Unsupported
from fusionbackend.options import Options
from fusionbackend.reporting.output import new_report, publish, write_file
from fusionbackend.reporting.progress import log, start_logging
from fusionbackend.reporting.records import (
    CheckReport,
    FailureReport,
    GraphReport,
    PassReport,
    SubgraphReport,
)
from fusionbackend.reporting.text import describe
from fusionbackend.splitter import Fallback


class Compilation:
    def __init__(
        self, options: Options, observer: Observer | None = None, listed: bool = True, mode: str | None = None
    ) -> None:
        """`observer` runs every pass. A compilation that is not `listed` is not among the reports."""
        self.options = options
        # That of `torch.compile`, for Inductor.
        self.mode = mode
        self.observer = observer
        self.report = new_report(options.report) if listed else GraphReport(-1)
        self.cache = cache_in(options.cache_dir)
        # For each supported subgraph, by its index.
        self.inspectors: dict[int, Inspector] = {}
        self.is_listed = listed
        self._announced = False
        self._warned = False
        if options.log is not None:
            start_logging(options.log)

    @functools.cached_property
    def executors(self) -> list[Executor]:
        return self._available(self.options.executors)

    @functools.cached_property
    def rivals(self) -> list[Executor] | None:
        """The executors that compete with Triton for its regions, if those are to be timed at all."""
        return self._available(["nvfuser"]) if self.options.autotune else None

    @property
    def tuner(self) -> Tuner | None:
        return (
            None if self.rivals is None else functools.partial(fastest_regions, self.executors, self.rivals)
        )

    def _available(self, names: Sequence[str]) -> list[Executor]:
        usable = []
        for name in names:
            executor = EXECUTORS[name](self.cache)
            if why := executor.unavailable():
                self.report.unavailable_executors[name] = why
            else:
                usable.append(executor)
        return usable

    def cause_of(self, error: Exception) -> Unsupported:
        if isinstance(error, Unsupported):
            return error
        if not self.options.strict:
            warnings.warn(
                f"fusionbackend could not compile a graph, which falls back: {error!r}", stacklevel=2
            )
        return Unsupported(f"the compiler raised {error!r}", Reason.COMPILER_ERROR)

    def environment(self) -> list[object]:
        """What a compiled pass depends on, besides its program and the compiler itself."""
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        cards = [torch.cuda.get_device_properties(index) for index in gpus]
        return [
            [(executor.name, executor.identity()) for executor in self.executors],
            [(card.name, card.major, card.minor, card.multi_processor_count) for card in cards],
            self.rivals and [rival.identity() for rival in self.rivals],
            torch.are_deterministic_algorithms_enabled(),
        ]

    @contextlib.contextmanager
    def watched_by(self, observer: Observer) -> Iterator[None]:
        before, self.observer = self.observer, observer
        try:
            yield
        finally:
            self.observer = before

    def announce(self) -> None:
        if self.is_listed:
            self._announced = True
            publish(self.options.report, str(self.report))

    def update(self, subgraph: SubgraphReport, news: str) -> None:
        if self._announced:
            publish(
                self.options.report,
                f"fusionbackend graph {self.report.index}, subgraph {subgraph.index}: {news}",
            )

    def dump(self, name: str, text: Callable[[], str]) -> None:
        if self.options.dump:
            write_file(self.options.dump / f"process{os.getpid()}_graph{self.report.index}" / name, text())

    def write_repro(
        self, subgraph: SubgraphReport, region: Region | None = None, arguments: Sequence[Any] | None = None
    ) -> str | None:
        """For the ops behind a region, or else for the whole subgraph."""
        inspector = self.inspectors[subgraph.index]
        nodes = inspector.nodes_of(region) if region else inspector.nodes
        if not nodes:
            return None
        try:
            values = inspector.examples() if arguments is None else inspector.values_at_start(arguments)
            path = inspector.write_repro(f"_{nodes[0].name}_{region.name}" if region else "", nodes, values)
        except Exception as error:  # It must not hide the failure that it is about.
            log.warning("could not write a repro: %r", error)
            return None
        if path not in subgraph.repros:
            subgraph.repros.insert(len(subgraph.repros) if region else 0, path)
        return path

    def refuse_fallbacks(self, cause: BaseException | None = None) -> None:
        """In strict mode, raise if anything has fallen back that the user did not force out."""
        unasked = [each for each in self.report.fallbacks if each.reason is not Reason.FORCED]
        if self.options.strict and unasked:
            reasons = dict.fromkeys(map(describe, unasked))
            raise StrictModeError("\n  ".join(["strict mode allows no fallback:", *reasons])) from cause

    def note_fallback(self, subgraph: SubgraphReport, fallback: Fallback) -> None:
        """Record that a call of a supported subgraph runs in eager."""
        if fallback not in subgraph.fallbacks:
            subgraph.fallbacks.append(fallback)
            self.update(subgraph, describe(fallback))
        self.refuse_fallbacks()

    def note_failure(self, subgraph: SubgraphReport, report: PassReport, failure: ExecutorFailure) -> None:
        region, error = failure.region, failure.error
        entry = FailureReport(region.executor.name, region.name, str(error) or repr(error), region.source)
        known = next(
            (each for each in report.failures if each == dataclasses.replace(entry, repro=each.repro)), None
        )
        if known is None:
            entry.repro = self.write_repro(subgraph, region)
            report.failures.append(entry)
            self.update(subgraph, str(entry))
        if self.options.strict:
            raise StrictModeError(f"strict mode allows no executor to fail: {entry}") from error
        if not self._warned:
            self._warned = True
            warnings.warn(f"fusionbackend: {entry}. The next executor runs it instead.", stacklevel=2)

    def note_check(self, subgraph: SubgraphReport, check: CheckReport) -> None:
        """That eager has the same NaN does not make a call ok."""
        if check.verdict == "ok" and any(each.verdict == "non_finite" for each in subgraph.checks):
            return
        if check.verdict == "non_finite":
            subgraph.checks = [x for x in subgraph.checks if (x.name, x.verdict) != (check.name, "ok")]
        subgraph.checks.append(check)
        self.update(subgraph, str(check))
        if check.verdict == "fault" and self.options.strict:
            raise StrictModeError(f"strict mode allows no fault: {check}")
        if check.verdict != "ok":
            warnings.warn(f"fusionbackend: {check}", stacklevel=2)
