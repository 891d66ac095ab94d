"""The state of one graph's compilation, which lasts because backward passes are compiled on first use."""

import functools
import os
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from fusionbackend.errors import StrictModeError
from fusionbackend.executors import EXECUTORS, CompiledPass, Executor, ExecutorFailure, compile_pass
from fusionbackend.lowering.ir import Kind, Program
from fusionbackend.lowering.printer import format_program
from fusionbackend.lowering.sizes import Shape
from fusionbackend.options import Options
from fusionbackend.report import FailureReport, PassReport, RegionReport, SubgraphReport, describe_fallback
from fusionbackend.report_output import new_report, publish, write_file
from fusionbackend.splitter import Fallback


@functools.cache
def _usable_cache(folder: Path) -> Path:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            return folder
    except OSError as error:
        warnings.warn(f"fusionbackend cannot keep kernels in {folder}: {error.strerror}", stacklevel=2)
        return Path(tempfile.mkdtemp(prefix="fusionbackend-"))


class Compilation:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.report = new_report(options.report)
        self._announced = False
        self._warned = False

    @functools.cached_property
    def executors(self) -> list[Executor]:
        usable = []
        for name in self.options.executors:
            executor = EXECUTORS[name](functools.partial(_usable_cache, self.options.cache_dir))
            if why := executor.unavailable():
                self.report.unavailable_executors[name] = why
            else:
                usable.append(executor)
        return usable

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
        self, subgraph: SubgraphReport, name: str, program: Program, input_strides: Sequence[Shape | None]
    ) -> CompiledPass:
        started = time.perf_counter()
        report = PassReport(name)
        stem = f"subgraph{subgraph.index}/{name}" + (
            str(len(subgraph.passes)) if name.endswith("backward") else ""
        )
        subgraph.passes.append(report)
        self.dump(f"{stem}_ir.py", lambda: format_program(program, name))
        compiled = compile_pass(
            name, program, input_strides, self.executors, functools.partial(self._failed, subgraph, report)
        )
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
        report.compile_seconds = time.perf_counter() - started
        self.dump(f"{stem}_prepared_ir.py", lambda: format_program(compiled.program, name))
        self.dump(f"{stem}_run.py", lambda: compiled.source)
        self.dump(
            f"{stem}_kernels.py",
            lambda: "\n\n".join(dict.fromkeys(r.source for r in compiled.regions if r.source)),
        )
        self.dump(f"{stem}_unfused.txt", lambda: "\n".join(dict.fromkeys(compiled.fusion_refusals)))
        self._update(subgraph, str(report))
        return compiled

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
