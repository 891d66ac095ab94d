"""From the events of torch's profiler to the time of each kernel, and the time that the device was busy."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fusionbackend.debugging import limits
from fusionbackend.debugging.labels import PREFIX, Label
from fusionbackend.executors.work import Work
from fusionbackend.lowering.symbolic.sizes import evaluate
from fusionbackend.lowering.torch_internals import STALL_KERNEL, ProfilerEvent
from fusionbackend.reporting.records import GraphReport, KernelTime, Place

_AUTOGRAD, _OPTIMIZER = "autograd::engine::evaluate_function", "Optimizer.step"
# For work that is not compiled. The first pattern that the op's and the kernel's names hold gives the kind.
_KINDS = {
    "communication": r"c10d|nccl|gloo",
    "transfer": r"Memcpy (HtoD|DtoH)",
    "attention": r"aten::\w*attention",
    "convolution": r"aten::\w*conv(olution|_transpose|\d)",
    "matmul": r"aten::(\w*_|add|b|badd|addb)?(mm|mv|matmul|linear|einsum)\b",
    "elementwise": r"aten::|^Mem(cpy|set)",
}
_LONGEST_NAME = 120


class Span(NamedTuple):
    seconds: float
    busy_seconds: float


def middle_step(events: Sequence[ProfilerEvent], device: torch.device) -> Span | None:
    """Of the steps between the kernels that mark their starts, that of the median length."""
    kernels = sorted((each for each in events if each.gpu == device.index), key=lambda each: each.start)
    marks = [each.start for each in kernels if STALL_KERNEL in each.name]
    spans = []
    for start, end in itertools.pairwise(marks):
        busy, reached = 0, start
        for kernel in (each for each in kernels if start < each.start < end):  # Streams overlap.
            busy += max(min(kernel.end, end) - max(kernel.start, reached), 0)
            reached = max(reached, kernel.end)
        spans.append(Span((end - start) / 1e9, busy / 1e9))
    return sorted(spans)[len(spans) // 2] if spans else None


@dataclass(frozen=True)
class _Context:
    """What surrounds an event on the host."""

    phase: str = "other"
    # The innermost compiled step, by its position among the labels, or else the outermost op.
    label: int | None = None
    op: ProfilerEvent | None = None
    # The step that has called the body which holds that step.
    caller: int | None = None

    def inside(self, event: ProfilerEvent) -> _Context:
        if event.name.startswith(PREFIX):
            phase = "forward" if self.phase == "other" else self.phase
            return _Context(phase, int(event.name.removeprefix(PREFIX)), caller=self.label)
        if event.name.startswith(_AUTOGRAD):
            return _Context("backward")
        if event.name.startswith(_OPTIMIZER):
            return _Context("optimizer")
        is_op = re.fullmatch(r"\w+::\w+", event.name) and not event.is_annotation
        if is_op and self.label is None and self.op is None:
            return _Context(
                "forward" if event.has_grad and self.phase == "other" else self.phase, None, event
            )
        return self


class _Nested(NamedTuple):
    """An event on the host, with the contexts around it and in it."""

    event: ProfilerEvent
    outer: _Context
    inner: _Context


def _nested(events: Sequence[ProfilerEvent]) -> Iterator[_Nested]:
    stacks: dict[int, list[tuple[int, _Context]]] = defaultdict(list)
    for event in sorted((x for x in events if x.gpu is None), key=lambda x: (x.start, -x.end)):
        stack = stacks[event.thread]
        while stack and stack[-1][0] <= event.start:
            stack.pop()
        outer = stack[-1][1] if stack else _Context()
        stack.append((event.end, outer.inside(event)))
        yield _Nested(event, outer, stack[-1][1])


def _gpu_times(
    nested: Sequence[_Nested], events: Sequence[ProfilerEvent], device: torch.device
) -> Iterator[tuple[_Context, str, int]]:
    # The driver's own events are numbered apart from torch's, and so may have the number of an op.
    ranked = sorted(nested, key=lambda each: "::" in each.event.name)
    launchers = {event.number: inner for event, _, inner in ranked if event.number}
    for kernel in (each for each in events if each.gpu == device.index):
        yield launchers.get(kernel.launcher, _Context()), kernel.name, kernel.end - kernel.start


def _cpu_times(nested: Sequence[_Nested]) -> Iterator[tuple[_Context, str, int]]:
    """There a step or an op is its own kernel. A step's time leaves out the steps that it holds."""
    for event, outer, inner in nested:
        if inner is not outer and (inner.label is not None or inner.op):
            yield inner, "", event.end - event.start
            if outer.label is not None or outer.op:
                yield outer, "", event.start - event.end


def _eager_work(nested: Sequence[_Nested]) -> dict[_Context, Work]:
    """The FLOPs of matmuls. Under autocast or a subclass one holds another, and only the inner counts."""
    found: dict[_Context, Work] = {}
    matmuls = [each for each in nested if each.event.flops and each.inner.op]
    for (event, _, inner), later in itertools.zip_longest(matmuls, matmuls[1:]):
        if not (later and later.inner is inner and later.event.start < event.end):
            found[inner] = Work(flops=found.get(inner, Work()).flops + event.flops, dtype=event.dtype)
    return found


def kernel_times(
    events: Sequence[ProfilerEvent], labels: Sequence[Label], device: torch.device, steps: int
) -> list[KernelTime]:
    """For one of the `steps` that the events cover. A library call counts as one, whatever it launches."""
    rows: dict[object, KernelTime] = {}
    counted: set[object] = set()
    nested = list(_nested(events))
    times = _gpu_times(nested, events, device) if device.type == "cuda" else _cpu_times(nested)
    eager_work = _eager_work(nested)
    for position, (context, kernel, nanoseconds) in enumerate(times):
        label = None if context.label is None else labels[context.label]
        caller = None if context.caller is None else labels[context.caller]
        new = _compiled_row(label, caller, context.phase) if label else _eager_row(context, kernel)
        row = rows.setdefault((new.name, new.kind, new.phase, new.graph, *vars(new.place).values()), new)
        row.seconds += nanoseconds / 1e9 / steps
        if (call := context if label or context.op else position) not in counted:
            counted.add(call)
            row.calls += 1 / steps
            work, sizes = (label.work, label.sizes) if label else (eager_work.get(context, Work()), {})
            _add_work(row, work, sizes, device, steps)
    return sorted(rows.values(), key=lambda row: -row.seconds)


def name_of(graph: GraphReport) -> str:
    """The recompiles of a function share it."""
    return f"{graph.file}:{graph.line}"


def _compiled_row(label: Label, caller: Label | None, phase: str) -> KernelTime:
    place = Place.of(label.work.origin)
    # Layers that share a body would all go by the name of the first.
    if caller and (layer := caller.work.origin.module):
        any_layer = r"\d+".join(map(re.escape, re.split(r"\d+", layer)))
        place.module = re.sub(rf"^{any_layer}(?!\w)", lambda _: layer, place.module)
    phase = "optimizer" if label.is_optimizer else phase
    return KernelTime(label.name, label.work.kind, phase, name_of(label.graph), place)


def _eager_row(context: _Context, kernel: str) -> KernelTime:
    name = context.op.name if context.op else kernel[:_LONGEST_NAME]
    kinds = (kind for kind, pattern in _KINDS.items() if re.search(pattern, f"{name} {kernel}"))
    return KernelTime(name, next(kinds, "other"), context.phase, "", Place("", 0))


def _add_work(row: KernelTime, work: Work, sizes: dict[str, int], device: torch.device, steps: int) -> None:
    moved, flops = (evaluate(size, sizes) / steps for size in (work.moved_bytes, work.flops))
    row.moved_bytes += moved
    row.flops += flops
    if moved:
        row.seconds_for_bytes += moved / limits.bytes_per_second(device)
    if flops and work.dtype and work.dtype.is_floating_point:
        row.seconds_for_flops += flops / limits.flops_per_second(device, work.dtype)
