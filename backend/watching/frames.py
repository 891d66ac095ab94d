"""Records what Dynamo does with each function that it traces for this backend: breaks and recompiles."""

import functools
import linecache
import re
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from fusionbackend.compiling.compilation import Compilation
from fusionbackend.errors import OptionError
from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.torch_internals import DynamoFrame
from fusionbackend.options import read_options
from fusionbackend.reporting import output
from fusionbackend.reporting.records import BreakReport, FrameReport, Place, TraceReport
from fusionbackend.splitter.origins import code_at, has_user_code, user_place
from fusionbackend.watching import waits
from fusionbackend.watching.profiling import profiler

# Dynamo's messages have a title, an explanation and hints. The first one is about the user's code.
_CAUSE = re.compile(r"^(.+)\n +Explanation: (.*)", re.MULTILINE)
_HINT = re.compile(r"^ +Hint: (.*)", re.MULTILINE)
_LIMIT = re.compile(r"Dynamo recompile limit exceeded|\w*recompile_limit reached")
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.*)_at_(\d+)")
_GUARDED_LINE = re.compile(r"  # (.*)  # (.+?):(\d+) in \S+(?: \(HINT: .*)?$")
_LONGEST_TEXT = 400


@dataclass
class _Tracing:
    report: TraceReport = field(default_factory=lambda: TraceReport("compiled"))
    compilations: list[Compilation] = field(default_factory=list)
    breaks_user_code: bool = False


@dataclass
class _Known:
    report: FrameReport
    target: output.Target
    # Whether it is past the recompile limit, and its calls in eager are being counted.
    is_counted: bool = False


class _Local(threading.local):
    tracing: _Tracing | None = None


_local = _Local()
# Equal code may stand in two files, and be compiled for two backends.
_known: weakref.WeakKeyDictionary[CodeType, dict[object, _Known]] = weakref.WeakKeyDictionary()
output.on_clear.append(_known.clear)
_skipped: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()


@functools.cache
def follow() -> None:
    torch_internals.follow_dynamo(_around, _note_break)


def retry_skipped() -> None:
    """Dynamo never comes back to a function that it has skipped, so a new report would not show it."""
    while _skipped:
        torch_internals.forget_traces(_skipped.popitem()[1])


def note_graph(compilation: Compilation) -> None:
    if tracing := _local.tracing:
        tracing.compilations.append(compilation)
        tracing.report.graphs.append(compilation.report.index)


def _note_break(reason: str, stack_trace: str) -> None:
    if tracing := _local.tracing:
        cause, hints = _CAUSE.search(reason), _HINT.findall(reason)
        text = ": ".join(cause.groups()) if cause else reason.strip().partition("\n")[0]
        hint = " ".join(each for each in hints[:2] if "report" not in each and "fundamental" not in each)
        found = BreakReport(Place.at(*user_place(stack_trace)), text[:_LONGEST_TEXT], hint)
        tracing.breaks_user_code |= has_user_code(stack_trace)
        if found not in tracing.report.breaks:
            tracing.report.breaks.append(found)


def _around(frame: DynamoFrame, trace: Callable[[], Any]) -> Any:
    key = (frame.code.co_filename, id(frame.backend), repr(frame.settings))
    known = _known.get(frame.code, {}).get(key) if frame.is_known else None
    if known and known.is_counted:
        known.report.eager_calls += 1
        return torch_internals.in_eager_for_now()
    profiler.start_over()
    outer, tracing = _local.tracing, _Tracing()
    _local.tracing, report = tracing, tracing.report
    old_guards, started = len(torch_internals.failed_guards(frame.code)), time.perf_counter()
    try:
        with waits.unwatched():
            traced = trace()
        # For a break in a loop, torch 2.10 returns where later releases raise.
        if report.breaks and torch_internals.is_left_to_eager(traced):
            report.outcome = "skipped"
        return traced
    except torch_internals.COMPILE_ERRORS as error:
        report.outcome = "limit" if _LIMIT.match(str(error)) else "skipped" if report.breaks else "failed"
        if report.outcome != "limit" or frame.is_strict or not (known and known.target):
            raise
        known.is_counted = True
        return torch_internals.in_eager_for_now()
    finally:
        _local.tracing, report.seconds = outer, time.perf_counter() - started
        for failure in torch_internals.failed_guards(frame.code)[old_guards:][:1]:
            report.guard, report.place = _guard_in(failure)
        _record(frame, key, known, tracing)


def _guard_in(failure: str) -> tuple[str, Place]:
    """It reads "0/1: guard  # comment", and may be followed by a stack trace."""
    first, _, stack_trace = failure.partition("\n")
    guard = first.partition(": ")[2].partition("  # ")[0].strip()
    return guard[:_LONGEST_TEXT] or "unknown", Place.at(*user_place(stack_trace or _frame_named_in(first)))


def _frame_named_in(failure: str) -> str:
    """Torch 2.10 gives no stack trace, only a line of code and the end of its file's path."""
    if named := _GUARDED_LINE.search(failure):
        code, ending, line = named.groups()
        # Dynamo has read that code through `linecache`.
        for file in list(linecache.cache):
            if file.endswith(ending) and code_at(file, int(line)) == code:
                return f'File "{file}", line {line}, in '
    return ""


def _record(frame: DynamoFrame, key: object, known: _Known | None, tracing: _Tracing) -> None:
    trace, code = tracing.report, frame.code
    is_ours = str(getattr(frame.backend, "__module__", "")).startswith("fusionbackend.")
    # Wrappers such as DDP's break before they have done any work, and nothing is lost by that.
    if not (
        trace.graphs or (is_ours and (tracing.breaks_user_code or trace.outcome == "skipped" or trace.guard))
    ):
        return
    if known is None:
        target = tracing.compilations[0].options.report if trace.graphs else _target_of(frame)
        name = _RESUMED.sub(r"\1 (from line \2 on)", code.co_name)
        start = user_place(f'File "{code.co_filename}", line {code.co_firstlineno}, in ')
        known = _Known(output.keep(FrameReport(name, Place.at(*start)), target), target)
        _known.setdefault(code, {})[key] = known
    if trace.outcome == "skipped":
        _skipped[id(code)] = code
    known.report.traces.append(trace)
    known.report.eager_calls += trace.outcome == "limit"
    output.refresh(known.target)


def _target_of(frame: DynamoFrame) -> output.Target:
    try:
        return read_options(frame.settings.get("options")).report
    except OptionError:  # The backend raises it for the first graph.
        return None
