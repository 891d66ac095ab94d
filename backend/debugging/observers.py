"""Watches a pass step by step, to time its regions or to find the first one that is wrong."""

import abc
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusionbackend.debugging.accuracy import copy_of, finite_norm, random_state_kept
from fusionbackend.executors import CompiledPass, Region, compile_pass
from fusionbackend.executors.planning.foreign import ForeignExecutor
from fusionbackend.executors.planning.nested import NestedExecutor
from fusionbackend.executors.planning.rescue import as_program
from fusionbackend.executors.planning.writer import Attempt
from fusionbackend.executors.runtime.plan import PassFunction
from fusionbackend.executors.torch import TorchExecutor
from fusionbackend.lowering import prims as P
from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.ir import Node, Program, Value, rewrite
from fusionbackend.lowering.ir.dtypes import FLOAT8, LOW_PRECISION, compute_dtype
from fusionbackend.lowering.symbolic.sizes import evaluate
from fusionbackend.reporting.records import RegionReport

# Long enough for the host to queue a step behind it, so that only the GPU's time is measured.
_HEAD_START_CYCLES = 500_000


@dataclass
class Watched:
    """A pass, and the row of its report that each of its regions belongs to."""

    compiled: CompiledPass
    rows: Sequence[RegionReport]


class Observer(abc.ABC):
    @abc.abstractmethod
    def run(self, watched: Watched, plain: PassFunction, arguments: list[Any]) -> list[Any]:
        """Stand in for `plain(arguments)`."""


class Timer(Observer):
    def __init__(self) -> None:
        self._bytes: dict[int, int] = {}

    def run(self, watched: Watched, plain: PassFunction, arguments: list[Any]) -> list[Any]:
        plan = watched.compiled.plan
        given = arguments[len(plan.inputs) :]
        with random_state_kept(arguments):  # Libraries set themselves up in the first run.
            plain(list(map(copy_of, arguments)))
        marks: list[Any] = []

        def mark(*_: Any) -> None:
            marks.append(
                torch.cuda.current_stream().record_event(torch.cuda.Event(True))
                if plan.gpu
                else time.perf_counter()
            )

        def start(*_: Any) -> None:
            if plan.gpu:
                torch_internals.stall_gpu(_HEAD_START_CYCLES)
            mark()

        outputs = plan.load_watched(watched.compiled.rescue, start, mark)(arguments)
        sizes = dict(zip(plan.symbols + plan.found, given + outputs[len(plan.outputs) :]))
        if plan.gpu:
            torch.cuda.synchronize(plan.gpu)
        for row, step, begin, end in zip(watched.rows, plan.steps, marks[::2], marks[1::2]):
            milliseconds = begin.elapsed_time(end) if plan.gpu else 1e3 * (end - begin)
            row.microseconds = (row.microseconds or 0) + 1e3 * milliseconds
            self._bytes[id(row)] = self._bytes.get(id(row), 0) + evaluate(step.moved_bytes, sizes)
            row.gigabytes_per_second = self._bytes[id(row)] / max(row.microseconds, 1e-3) / 1e3
        return outputs


# Only the total of their results is specified.
_TERMS = (P.strip_sums, P.partial_products, P.depthwise_sums)


class RegionChecker(Observer):
    """Runs each region again through torch's own ops, on the same operands."""

    def __init__(self) -> None:
        self.first_wrong: Region | None = None

    def run(self, watched: Watched, plain: PassFunction, arguments: list[Any]) -> list[Any]:
        compiled = watched.compiled
        # For each result: torch's, and what that becomes if its sums are rounded a little differently.
        expected: list[tuple[Any, Any]] = []

        def before(index: int, operands: list[Any]) -> None:
            region = compiled.regions[index]
            expected.clear()
            if self.first_wrong is None and _is_comparable(region):
                program = as_program(Attempt(region, compiled.results[index]), compiled.placement)
                strides = [compiled.placement.buffers[value] for value in region.reads]
                runs, executors = [], [TorchExecutor(region.executor.cache)]
                for each in dict.fromkeys([program, _with_sums_nudged(program)]):
                    reference = compile_pass("reference", each, strides, executors, print)
                    runs.append(reference.plan.load(reference.rescue)(list(operands)))
                expected.extend(zip(runs[0], runs[-1]))

        def after(index: int, results: list[Any]) -> None:
            region = compiled.regions[index]
            is_coarse = any(
                x.dtype in (*LOW_PRECISION, *FLOAT8)
                for node in region.nodes
                for x in (*node.inputs, node.output)
            )
            for value, got, (want, nudged) in zip(compiled.results[index], results, expected):
                if any(map(value.made_by, _TERMS)):
                    got, want, nudged = got.sum(0), want.sum(0), nudged.sum(0)
                if not _is_close(got, want, nudged, 0.03 if is_coarse else 1e-3):
                    self.first_wrong = region

        return compiled.plan.load_watched(compiled.rescue, before, after)(arguments)


def _is_comparable(region: Region) -> bool:
    """Attention leaves padded rows unspecified, and each kernel has a dropout of its own."""
    params = region.roots[0].params
    is_open = params.get("dropout") or "query_lengths" in params.get("extras", ())
    return not isinstance(region.executor, TorchExecutor | ForeignExecutor | NestedExecutor) and not is_open


def _with_sums_nudged(program: Program) -> Program:
    """A sum whose terms cancel, such as the deviations from a mean, holds little but their rounding."""
    sums = {x for x in program.nodes if x.prim in (P.sum, P.strip_sums) and x.output.dtype.is_floating_point}
    # Equal nudges of a mean and of the deviations from it could cancel too.
    roundings = itertools.cycle((8, 32))

    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        if node not in sums:
            return None
        total, reach = (node.prim(x, **node.params) for x in (*operands, P.abs(*operands)))
        return [total + reach * (next(roundings) * torch.finfo(compute_dtype(total.dtype)).eps)]

    return rewrite(program, rule) if sums else program


def _is_close(got: torch.Tensor, want: torch.Tensor, nudged: torch.Tensor, tolerance: float) -> bool:
    got, want = got.double(), want.double()
    if not torch.equal(got.isfinite(), want.isfinite()):
        return False
    return (
        finite_norm(got - want) <= tolerance * finite_norm(want) + finite_norm(nudged.double() - want) + 1e-30
    )
