"""One backend on one workload, in a process of its own."""

import gc
import os
import re
import statistics
import time
import traceback
from collections import Counter
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fusionbackend
from benchmarking import backends
from benchmarking.catalog import EVERYTHING
from benchmarking.problem import DEVICE, Arguments
from fusionbackend.debugging.accuracy import error_ratio

ON_GPU = DEVICE == "cuda"
# The first pattern that matches a kernel's name gives its kind.
KERNEL_KINDS = {
    "fused": r"^(fused|triton_)|nvfuser_",
    "attention": r"^(?!matmul_).*(sdpa|flash|fmha|attention|cudnn|^tile_)",
    "matmul": r"^matmul_|gemm|gemv|nvjet|cutlass|cublas|splitKreduce",
    "other": r"",
}
_PROFILED_STEPS = 3
_PAUSE_SECONDS = 0.15


def _synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def worst_error_ratio(got: list[Tensor], eager: list[Tensor], exact: list[Tensor]) -> float:
    rtol = torch.finfo(torch.bfloat16).eps
    return max(error_ratio(*each, rtol=rtol) for each in zip(got, eager, exact, strict=True))


@dataclass(frozen=True)
class Setup:
    workload: str
    backend: str
    tiny: bool
    strict: bool


class Span(NamedTuple):
    """Two readings of the monotonic clock, which all processes share."""

    start: float
    end: float


class Trial:
    def __init__(self, setup: Setup) -> None:
        torch.manual_seed(0)
        self._backend = setup.backend
        self._problem = EVERYTHING[setup.workload].problem(setup.tiny)
        self._function = backends.accelerate(setup.backend, self._problem, setup.strict)
        self._problem.marks_steps = setup.backend.endswith("cudagraphs")

    def _step(self, batches: list[Arguments] | None = None) -> None:
        self._problem.step(self._function, batches)

    def first_step(self) -> Span:
        _synchronize()
        started = time.monotonic()
        self._step()
        _synchronize()
        return Span(started, time.monotonic())

    def check(self) -> dict[str, Any]:
        """Compare the outputs and every gradient with eager's, by their distance from a float32 run.

        Dropout makes those distances mostly noise, so fusionbackend is also checked without it.
        """
        model: Any = self._problem.function
        try:
            ratio = self._error_ratio(pooled=self._problem.dropout)
            if self._problem.dropout and backends.is_ours(self._backend):
                model.eval()
                ratio = max(ratio, self._error_ratio(pooled=False))
        except Exception as error:  # It needs far more memory than timing, which can still go ahead.
            traceback.print_exc()
            return {"check_failure": _summary(error)}
        finally:
            if self._problem.dropout:
                model.train()
        return {"error_ratio": ratio}

    def _error_ratio(self, pooled: bool) -> float:
        self.rest()
        exact = self._problem.exact_results()
        self.rest(thoroughly=True)
        eager = self._problem.results(backends.baseline(self._backend, self._problem))
        self.rest()
        runs = [self._problem.results(self._function), eager, exact]
        if pooled:
            runs = [[torch.cat([tensor.flatten() for tensor in run])] for run in runs]
        return worst_error_ratio(*runs)

    def time(self, steps: int) -> float:
        """Milliseconds for each step, after some that refill the allocator's cache."""
        for batches in self._problem.warm_up_batches(steps):
            self._step(batches)
        timed = self._problem.timed_batches(steps)
        _synchronize()
        started = time.perf_counter()
        for batches in timed:
            self._step(batches)
        _synchronize()
        return (time.perf_counter() - started) * 1e3 / steps

    def coverage(self) -> dict[str, Any]:
        """Counts what strict mode refuses: ops that ran in eager, and regions that an executor failed on."""
        graphs = fusionbackend.reports()
        passes = [each for graph in graphs for subgraph in graph.subgraphs for each in subgraph.passes]
        reasons = [str(failure) for each in passes for failure in each.failures]
        reasons += [f"{each.op}: {each.detail}" for graph in graphs for each in graph.fallbacks]
        return {"graphs": len(graphs), "fallbacks": len(reasons), "fallback_reasons": dict(Counter(reasons))}

    def profile(self) -> dict[str, Any]:
        """GPU time and launches of the median of a few separate steps."""
        if not ON_GPU:
            return {}
        self._step()
        torch.cuda.reset_peak_memory_stats()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            for _ in range(_PROFILED_STEPS):
                # Back-to-back steps hit the card's power limit, and the clock then swings between them.
                time.sleep(_PAUSE_SECONDS)
                self._step()
                _synchronize()
        events = [e for e in profiler.events() or () if e.device_type == torch.autograd.DeviceType.CUDA]
        # An optimizer labels its step, and the label spans the kernels.
        events = [event for event in events if not event.is_user_annotation]
        events.sort(key=lambda event: event.time_range.start)
        count = len(events) // _PROFILED_STEPS
        steps = [events[step * count : (step + 1) * count] for step in range(_PROFILED_STEPS)]
        totals = [sum(event.device_time for event in step) / 1e3 for step in steps]
        by_kind: Counter[str] = Counter(dict.fromkeys(KERNEL_KINDS, 0))
        by_name: Counter[str] = Counter()
        for event in steps[totals.index(statistics.median_low(totals))]:
            kind = next(kind for kind, pattern in KERNEL_KINDS.items() if re.search(pattern, event.name))
            by_kind[kind] += event.device_time / 1e3
            by_name[event.name[:100]] += event.device_time / 1e3
        return {
            "gpu_ms": sum(by_kind.values()),
            "gpu_ms_by_step": totals,
            "gpu_ms_by_kind": dict(by_kind),
            "gpu_ms_by_kernel": dict(by_name.most_common(40)),
            "launches": count,
            "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
            "reserved_gib": torch.cuda.max_memory_reserved() / 2**30,
        }

    def rest(self, thoroughly: bool = False) -> None:
        """Leave the GPU's memory to the other workers. Old cycles, as in a copied model, are slow to find."""
        self._problem.drop_gradients()
        if ON_GPU:
            gc.collect(2 if thoroughly else 0)
            torch.cuda.empty_cache()


def serve(connection: Connection, setup: Setup, cache: str) -> None:
    """Answer each `(method, *arguments)` with `(True, result)` or `(False, error)`."""
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FUSIONBACKEND_CACHE_DIR"):
        os.environ[variable] = os.path.join(cache, variable)
    try:
        trial = Trial(setup)
        while True:
            method, *arguments = connection.recv()
            result = getattr(trial, method)(*arguments)
            trial.rest(thoroughly=method == "check")
            connection.send((True, result))
    except EOFError:
        return
    except Exception as error:
        traceback.print_exc()
        connection.send((False, _summary(error)))
