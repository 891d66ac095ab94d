"""The `profile` switch: waits until nothing compiles, traces some steps, and then lets go.

On a GPU there are two traces. The first has only the GPU's events, so that it hardly slows the host, and
leaves CUDA graphs on. It gives the length of a step and the idle time. In the second each step of a pass is
launched by itself under a label, which tells whose kernel it is.
"""

from __future__ import annotations

import atexit
import contextlib
import threading
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import torch

from fusionbackend.compiling.compilation import Compilation
from fusionbackend.debugging import labels, traces
from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.torch_internals import ProfilerEvent
from fusionbackend.options import Options
from fusionbackend.reporting import output
from fusionbackend.reporting.records import Profile, SavedMemory
from fusionbackend.watching.steps import Batches, Steps

# Whole steps of at least this many batches. CUDA graphs take some calls to start.
WARM_UP_BATCHES, TRACED_BATCHES = 6, 3

# It is resumed at the start of each batch, and told whether that also starts a step.
Schedule = Generator[None, bool, Any]


def _whole_steps(fewest_batches: int) -> Generator[None, bool, tuple[int, int]]:
    """Lets them pass, and returns the numbers of steps and of batches."""
    steps = batches = 0
    while True:
        starts_step = yield
        steps, batches = steps + starts_step, batches + 1
        if starts_step and batches >= fewest_batches:
            return steps, batches


@contextlib.contextmanager
def _tracing(device: torch.device, with_host: bool) -> Iterator[list[ProfilerEvent]]:
    """The list is filled at the end."""
    events: list[ProfilerEvent] = []
    is_gpu = device.type == "cuda"
    if is_gpu:  # Earlier kernels would have no label.
        torch.cuda.synchronize(device)
    with torch.autograd.profiler.profile(
        use_device="cuda" if is_gpu else None, use_cpu=with_host, with_flops=with_host, use_kineto=True
    ) as profiler:
        yield events
        if is_gpu:  # The profiler waits only for the current GPU.
            torch.cuda.synchronize(device)
    events += torch_internals.profiler_events(profiler)


def _timed_steps(device: torch.device) -> Generator[None, bool, traces.Span | None]:
    """An empty kernel marks the start of each step in the GPU's queue."""
    with _tracing(device, with_host=False) as events:
        # The profiler sets itself up, and the host gets ahead of the GPU again.
        yield from _whole_steps(1)
        batches = 0
        while True:
            with torch.cuda.device(device):
                torch_internals.stall_gpu(1)
            if batches >= TRACED_BATCHES:
                break
            batches += (yield from _whole_steps(1))[1]
    return traces.middle_step(events, device)


def _profile_of(device: torch.device) -> Generator[None, bool, Profile | None]:
    is_gpu, recording = device.type == "cuda", labels.Recording()
    span = (yield from _timed_steps(device)) if is_gpu else None
    if is_gpu and span is None:
        return None
    with _tracing(device, with_host=True) as events:
        labels.state.recording, started = recording, time.perf_counter()
        try:
            steps, batches = yield from _whole_steps(TRACED_BATCHES)
        finally:
            labels.state.recording, seconds = None, time.perf_counter() - started
    kernels = traces.kernel_times(events, recording.labels, device, steps)
    span = span or traces.Span(seconds / steps, sum(kernel.seconds for kernel in kernels))
    saved: Counter[tuple[str, str]] = Counter()
    for each in recording.most_saved():
        saved[traces.name_of(each.graph), each.module] += each.size
    name = torch.cuda.get_device_name(device) if is_gpu else "CPU"
    memory = [SavedMemory(*owner, size) for owner, size in saved.most_common()]
    return Profile(name, steps, batches, *span, kernels, memory)


class _Profiler:
    def __init__(self) -> None:
        self._schedule: Schedule | None = None
        # The script's own profilers that are getting ready to trace.
        self._others: weakref.WeakSet[object] = weakref.WeakSet()
        self._is_following = self._is_running = False
        self.forget()

    def forget(self) -> None:
        self.start_over()
        self._batches, self._steps = Batches(), Steps()
        self._options: Options | None = None
        self._device, self._passes, labels.state.backwards = torch.device("cpu"), 0, 0
        self.is_over = False

    def start_over(self) -> None:
        """Torch lets only the thread that has started a trace stop it."""
        if self._schedule and self._thread == threading.get_ident() and not self._is_running:
            schedule, self._schedule = self._schedule, None
            schedule.close()

    def note_call(self, compilation: Compilation, arguments: Sequence[Any]) -> None:
        if self._device.type != "cuda":
            gpus = (x.device for x in arguments if isinstance(x, torch.Tensor) and x.is_cuda)
            self._device = next(gpus, self._device)
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return
        if self._schedule and self._thread != threading.get_ident():
            return
        if not self._is_following:
            self._is_following = True
            torch_internals.follow_profilers(self._others, self.start_over)
            atexit.register(self.finish)
        self._options = compilation.options
        self._steps.note_call(arguments)
        if self._batches.note_call(compilation.report, arguments):
            self._note_batch(self._steps.note_batch(labels.state.backwards))

    def _note_batch(self, starts_step: bool) -> None:
        if self._passes != labels.state.passes:
            self._passes = labels.state.passes
            self.start_over()
        if self._schedule is None:
            self._schedule, self._thread = self._run(), threading.get_ident()
            next(self._schedule)
            return
        if recording := labels.state.recording:
            recording.note_next_batch()
        self._is_running = True
        try:
            self._schedule.send(starts_step)
        except StopIteration:
            self._schedule, self.is_over = None, True
        finally:
            self._is_running = False

    def _run(self) -> Schedule:
        yield from _whole_steps(WARM_UP_BATCHES)
        while self._others or torch_internals.is_profiler_on():
            yield from _whole_steps(1)
        profile = yield from _profile_of(self._device)
        assert self._options
        if profile:
            output.keep(profile, self._options.report)
            output.refresh(self._options.report)
        else:
            _warn("torch's profiler saw no kernel. Another tool, such as Nsight, may be tracing the GPU")
        output.publish_profile(self._options.profile)

    def finish(self) -> None:
        """A file is written again, since some findings show only in a longer run."""
        self.start_over()
        if self._options and not self.is_over:
            self.is_over = True
            _warn(
                f"the run ended after {self._batches.count} batches. "
                "It needs about 15 steps in a row in which nothing compiles and no other profiler runs"
            )
        if self._options and self._options.profile != "stderr":
            output.publish_profile(self._options.profile)


def _warn(why: str) -> None:
    warnings.warn(f"fusionbackend took no profile: {why}.", stacklevel=2)


profiler = _Profiler()
output.on_clear.append(profiler.forget)
