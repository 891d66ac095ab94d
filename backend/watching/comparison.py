"""The `check` switch: runs a subgraph's first calls beside eager and float64, and narrows any fault."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusionbackend.compiling.compilation import Compilation
from fusionbackend.debugging import accuracy
from fusionbackend.debugging.excerpt import NotAsSource
from fusionbackend.debugging.float8 import Float8Emulation
from fusionbackend.debugging.inspector import Inspector
from fusionbackend.debugging.observers import RegionChecker
from fusionbackend.errors import FusionBackendError
from fusionbackend.executors import Region
from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.modes import Mode, mode_restored
from fusionbackend.reporting.records import CheckReport, SubgraphReport
from fusionbackend.splitter import origin_of
from fusionbackend.splitter.origins import code_at

CHECKED_CALLS = 2

Runner = Callable[..., Sequence[Any]]


@dataclasses.dataclass
class Checked:
    """Calls `compiled`. Its trials run on copies of the inputs, and put the random state back."""

    compiled: Runner
    eager: Callable[[], Runner]
    inspector: Inspector
    compilation: Compilation
    report: SubgraphReport
    # Compiles a graph with the same executors, without checks or a report.
    quiet_backend: Callable[..., Any]
    # Set if some layers run in float8.
    emulation: Float8Emulation | None = None
    calls: int = 0

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if self.calls >= CHECKED_CALLS or is_capturing or self._has_fault():
            return self.compiled(*arguments)
        self.calls += 1
        mode, inputs = Mode.current(), [_snapshot(x) for x in arguments]
        self._check("forward", inputs, None, mode)
        outputs = self.compiled(*arguments)
        cotangents: list[torch.Tensor | None] = [None] * len(outputs)

        def collect(position: int, gradient: torch.Tensor | None) -> None:
            if inputs and gradient is not None:
                if all(each is None for each in cotangents):
                    torch_internals.after_backward(check_backward)
                cotangents[position] = accuracy.copy_of(gradient)

        def check_backward() -> None:
            try:
                if not self._has_fault():
                    self._check("backward", inputs, cotangents, mode)
            finally:
                inputs.clear()
                cotangents.clear()

        for position, output in enumerate(outputs):
            if getattr(output, "grad_fn", None) and not any(output is given for given in arguments):
                output.register_hook(functools.partial(collect, position))
        return outputs

    def _has_fault(self) -> bool:
        return any(check.verdict == "fault" for check in self.report.checks)

    def _check(
        self, name: str, inputs: list[Any], cotangents: accuracy.Cotangents | None, mode: Mode
    ) -> None:
        try:
            with mode_restored() as now, torch_internals.nested_compiles_allowed():
                mode.switch_from(now)
                report = self._judge(name, inputs, cotangents)
        except FusionBackendError:
            raise
        except Exception as error:  # Most often, float64 does not fit in memory.
            report = CheckReport(name, "skipped", f"{type(error).__name__}: {str(error).strip()[:200]}")
        self.compilation.note_check(self.report, report)

    def _judge(self, name: str, inputs: list[Any], cotangents: accuracy.Cotangents | None) -> CheckReport:
        is_random = accuracy.is_random(self.eager(), inputs)
        worst = (
            None
            if is_random
            else accuracy.worst(
                accuracy.compare(self.compiled, self.eager(), inputs, cotangents, self.emulation)
            )
        )
        is_suspect = is_random or (worst and worst.is_fault)
        # Float8's rounding could hide a small fault in the results, but not in one region.
        region = self._wrong_region(inputs, cotangents) if is_suspect or self.emulation else None
        if not (is_suspect or region):
            detail = f"at worst, {worst}{' with FP8 emulated' * bool(self.emulation)}"
            return CheckReport(name, "ok", detail if worst else "it has no results")
        try:
            return self._narrowed(name, worst, region, inputs, cotangents)
        except NotAsSource:
            if worst is None:
                raise
            return CheckReport(name, "fault", str(worst))

    def _wrong_region(self, inputs: list[Any], cotangents: accuracy.Cotangents | None) -> Region | None:
        checker = RegionChecker()
        with self.compilation.watched_by(checker), accuracy.random_state_kept(inputs):
            accuracy.results_of(self.compiled, inputs, cotangents)
        return checker.first_wrong

    def _narrowed(
        self,
        name: str,
        worst: accuracy.Difference | None,
        region: Region | None,
        inputs: list[Any],
        cotangents: accuracy.Cotangents | None,
    ) -> CheckReport:
        # Eager draws other random numbers, so then only single regions and ops can be compared.
        inspector = self.inspector
        values = inspector.real_values(inputs)
        suspects = inspector.nodes_of(region) if region else inspector.nodes
        alone = inspector.first_wrong_alone(suspects, values, cotangents is not None, self.quiet_backend)
        if not (worst or region or alone):
            return CheckReport(
                name, "ok", "it draws random numbers, so each region and each op was compared alone"
            )
        detail = str(worst or (f"alone, {alone[1]}" if alone else "a region differs from torch's own ops"))
        culprits = [alone[0]] if alone else suspects or inspector.nodes
        report = CheckReport(name, "fault", detail, region.name if region else "")
        if alone or (region and suspects):
            origin = origin_of(culprits[0])
            report.op, report.file, report.line, report.module = (
                origin.op,
                origin.file,
                origin.line,
                origin.module,
            )
            report.code = code_at(origin.file, origin.line)
        report.repro = inspector.write_repro(f"_{name}_fault", culprits, values)
        return report


def _snapshot(value: Any) -> Any:
    copy = accuracy.copy_of(value)
    return copy.requires_grad_() if getattr(value, "requires_grad", False) else copy
