"""From a report's records to its summary. To add a kind of finding, write its finder and list it at the end.

Findings are ranked by the seconds that they cost over the run. Those of compiling are measured. The others
are estimates for a fast GPU, whatever the device.
"""

from __future__ import annotations

import dataclasses
import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fusionbackend.executors.costs import BYTES_PER_PICOSECOND
from fusionbackend.reporting import remedies
from fusionbackend.reporting.records import (
    Finding,
    FrameReport,
    GraphReport,
    Place,
    SubgraphReport,
    Summary,
    TraceReport,
    WaitReport,
)
from fusionbackend.reporting.text import counted

BYTES_PER_SECOND = BYTES_PER_PICOSECOND * 1e12
# The host's time for one launch, and for one more graph or subgraph in forward and backward.
_LAUNCH_SECONDS, _CUT_SECONDS = 25e-6, 100e-6
# After a wait the GPU is idle until the host has queued new work.
WAIT_SECONDS = 200e-6
# The work of a function that Dynamo skips is not known. It counts as this many cuts.
_CUTS_FOR_A_SKIP = 10
# A line is in the loop if it waits this often, and in this share of the steps.
_FEWEST_WAITS, _LEAST_SHARE_OF_STEPS = 3, 1 / 4
# One recompile for each cause is normal: sizes turn dynamic, or training turns to evaluation.
_FEWEST_RECOMPILES = 2
# CUDA graphs need some calls to start.
_FEWEST_CALLS_TO_REPLAY = 32
# Fewer rows without a gradient are not worth a change to the script.
_LEAST_SHARE_OF_ROWS = 1 / 5


@dataclass
class _Run:
    graphs: Sequence[GraphReport]
    frames: Sequence[FrameReport]
    waits: Sequence[WaitReport]

    def __post_init__(self) -> None:
        self._by_index = {graph.index: graph for graph in self.graphs}

    def graphs_of(self, trace: TraceReport) -> list[GraphReport]:
        return [self._by_index[index] for index in trace.graphs if index in self._by_index]

    def subgraphs(self) -> Iterator[tuple[GraphReport, SubgraphReport]]:
        return ((graph, subgraph) for graph in self.graphs for subgraph in graph.subgraphs)

    def eager_call_of(self, frame: FrameReport) -> tuple[int, int]:
        """The ops and the work of a call past the recompile limit, taken to be those of the last graphs."""
        graphs = next(filter(None, map(self.graphs_of, reversed(frame.traces))), [])
        subgraphs = [subgraph for graph in graphs for subgraph in graph.subgraphs]
        return sum(each.ops for each in subgraphs), sum(each.work for each in subgraphs)


def summarise(
    graphs: Sequence[GraphReport], frames: Sequence[FrameReport], waits: Sequence[WaitReport]
) -> Summary:
    run = _Run(graphs, frames, waits)
    work = Counter(eager=sum(frame.eager_calls * run.eager_call_of(frame)[1] for frame in frames))
    for graph, subgraph in run.subgraphs():
        runner = "ours" if subgraph.kind == "supported" else subgraph.fallback_runner
        work[runner] += subgraph.work * (_calls(graph) - subgraph.eager_calls)
        work["eager"] += subgraph.work * subgraph.eager_calls
    whole = sum(work.values())
    shares = [work[runner] / whole if whole > 0 else None for runner in ("ours", "inductor")]
    skipped = sum(any(trace.outcome == "skipped" for trace in frame.traces) for frame in frames)
    findings = _folded([finding for find in _FINDERS for finding in find(run)])
    findings.sort(key=lambda x: (-math.inf if x.seconds is None else -x.seconds, _is_installed(x.place)))
    return Summary(shares[0], shares[1], skipped, findings)


def _calls(graph: GraphReport) -> int:
    """Older reports count none."""
    return max(graph.calls, 1)


def _is_installed(place: Place) -> bool:
    """Users cannot edit such a line."""
    return "site-packages" in place.file or "dist-packages" in place.file


def _folded(findings: Sequence[Finding]) -> list[Finding]:
    """Layers and recompiles repeat a line. The costliest speaks for all."""
    groups: dict[object, list[Finding]] = {}
    for each in findings:
        groups.setdefault((each.kind, each.place.file, each.place.line, each.remedy), []).append(each)
    return [
        dataclasses.replace(
            max(group, key=lambda each: each.seconds or 0),
            times=sum(each.times for each in group),
            seconds=group[0].seconds and sum(each.seconds or 0 for each in group),
        )
        for group in groups.values()
    ]


def _wrong_results(run: _Run) -> Iterator[Finding]:
    for graph, subgraph in run.subgraphs():
        for check in subgraph.checks:
            place = Place(check.file or graph.file, check.line or graph.line, check.module, check.code)
            if check.verdict == "fault":
                cause = f"Compiled {check.name} differs from eager: {check.detail}."
                remedy = remedies.FAULT.format(op=check.op) if check.op else remedies.FAULT_WITHOUT_OP
                yield Finding("wrong_result", place, cause, remedy, None)
            elif check.verdict == "non_finite":
                remedy = remedies.matching(remedies.NON_FINITE, check.detail) or ""
                yield Finding("non_finite", place, f"In {check.name}, {check.detail}.", remedy, None)


def _fallbacks(run: _Run) -> Iterator[Finding]:
    for graph, subgraph in run.subgraphs():
        times = subgraph.eager_calls if subgraph.kind == "supported" else _calls(graph)
        effect = "runs in eager" if subgraph.fallback_runner == "eager" else "is left to Inductor"
        is_itemised = any(each.work for each in subgraph.fallbacks)
        for each in subgraph.fallbacks:
            work = each.work if is_itemised else subgraph.work / len(subgraph.fallbacks)
            seconds = _CUT_SECONDS / len(subgraph.fallbacks) + work / BYTES_PER_SECOND
            place = Place(each.file, each.line, each.module, each.code)
            cause = f"{each.op} {effect}: {each.detail}."
            yield Finding("fallback", place, cause, each.reason.advice, times * seconds, times)


def _failures(run: _Run) -> Iterator[Finding]:
    for graph, subgraph in run.subgraphs():
        for each in (failure for report in subgraph.passes for failure in report.failures):
            cause, times = f"{each}. The next executor runs it instead.", _calls(graph)
            place = Place(graph.file, graph.line, code=graph.code)
            yield Finding("executor_failure", place, cause, remedies.FAILURE, times * _CUT_SECONDS, times)


def _breaks(run: _Run) -> Iterator[Finding]:
    """A break in a helper shows in each function around it, but happens once."""
    most_calls = max(map(_calls, run.graphs), default=1)
    costliest: dict[tuple[str, int], Finding] = {}
    for frame in run.frames:
        traces: dict[tuple[str, int], list[TraceReport]] = {}
        for trace in frame.traces:
            for line in {(each.place.file, each.place.line): None for each in trace.breaks}:
                traces.setdefault(line, []).append(trace)
        for line, found in traces.items():
            calls = sum(max(map(_calls, run.graphs_of(trace)), default=0) for trace in found)
            finding = _break(frame, found[0], line, calls or most_calls)
            costliest[line] = max(costliest.get(line, finding), finding, key=lambda each: each.seconds or 0)
    return iter(costliest.values())


def _break(frame: FrameReport, trace: TraceReport, line: tuple[str, int], times: int) -> Finding:
    found = next(each for each in trace.breaks if (each.place.file, each.place.line) == line)
    reads_values, is_skipped = bool(re.search(remedies.READS_VALUES, found.cause)), trace.outcome == "skipped"
    function = f"{frame.name} ({os.path.basename(frame.place.file)}:{frame.place.line})"
    effect = f"runs all of {function} in eager" if is_skipped else "ends the graph here"
    cause = "The host waits for a tensor's values, and " * reads_values + f"Dynamo {effect}. {found.cause}"
    remedy = remedies.matching(remedies.BREAKS, found.cause) or ""
    if _is_installed(found.place):
        remedy = remedies.BREAK_IN_PACKAGE
    elif remedy == remedies.BREAKS[""] and found.hint:
        remedy += f" Dynamo's hint: {found.hint}"
    seconds = _CUT_SECONDS * (_CUTS_FOR_A_SKIP if is_skipped else 1) + WAIT_SECONDS * reads_values
    kind = "host_wait" if reads_values else "graph_break"
    return Finding(kind, found.place, cause, remedy, times * seconds, times)


def _recompiles(run: _Run) -> Iterator[Finding]:
    for frame in run.frames:
        # Guards on one thing differ only in the values that they expect.
        groups: dict[str, list[TraceReport]] = {}
        for trace in (trace for trace in frame.traces if trace.guard):
            groups.setdefault(re.sub(r" (==|at index) .*|\d+", "", trace.guard), []).append(trace)
        commonest = max(groups.values(), key=len, default=[])
        if commonest and any(trace.outcome == "limit" for trace in frame.traces):
            ops, work = run.eager_call_of(frame)
            seconds = frame.eager_calls * (ops * _LAUNCH_SECONDS + work / BYTES_PER_SECOND)
            cause = f"Dynamo gave up on {frame.name} at its recompile limit, and now runs it in eager."
            finding = _recompile("recompile_limit", frame, commonest, cause)
            finding.seconds = seconds + sum(trace.seconds for group in groups.values() for trace in group)
            finding.times = frame.eager_calls
            finding.remedy += f" {remedies.RAISE_LIMIT}"
            yield finding
            continue
        for group in (group for group in groups.values() if len(group) >= _FEWEST_RECOMPILES):
            cause = f"Dynamo compiled {frame.name} again {counted(len(group), 'time')}."
            yield _recompile("recompile", frame, group, cause)


def _recompile(kind: str, frame: FrameReport, traces: Sequence[TraceReport], cause: str) -> Finding:
    last, seconds = traces[-1], sum(trace.seconds for trace in traces)
    place, remedy = (
        last.place if last.place.file else frame.place,
        remedies.matching(remedies.GUARDS, last.guard),
    )
    return Finding(
        kind, place, f"{cause} The guard that failed: {last.guard}", remedy or "", seconds, len(traces)
    )


def _waits(run: _Run) -> Iterator[Finding]:
    breaks = (each for frame in run.frames for trace in frame.traces for each in trace.breaks)
    told = {(each.place.file, each.place.line) for each in breaks}
    calls = sum(graph.calls for graph in run.graphs)
    for wait in run.waits:
        is_in_loop = wait.count >= max(_FEWEST_WAITS, _LEAST_SHARE_OF_STEPS * wait.steps)
        if is_in_loop and (wait.place.file, wait.place.line) not in told:
            cause = (
                f"{wait.method} makes the host wait for the GPU, which then idles until it gets new work. "
                f"That happened {counted(wait.count, 'time')} in the first {counted(wait.steps, 'step')}."
            )
            # Only the first steps are watched, so a longer run is taken to go on like them.
            times = max(wait.count, wait.count * calls // max(wait.graph_calls, 1))
            own = remedies.WAIT_FOR_ALL if "synchronize" in wait.method else remedies.WAIT_IN_LOOP
            remedy = remedies.WAIT_IN_PACKAGE if _is_installed(wait.place) else own
            if wait.place.file.endswith(os.path.join("transformers", "trainer.py")):
                remedy = remedies.WAIT_IN_TRAINER
            yield Finding("host_wait", wait.place, cause, remedy, times * WAIT_SECONDS, times)


def _losses(run: _Run) -> Iterator[Finding]:
    for graph in run.graphs:
        for each in graph.losses:
            seconds = each.seconds and each.seconds * _calls(graph)
            yield dataclasses.replace(each, seconds=seconds, times=_calls(graph))


def _unskipped_rows(run: _Run) -> Iterator[Finding]:
    """They are missed only if the layers above have had rows to skip."""
    for graph, subgraph in run.subgraphs():
        counts = (pair for report in subgraph.passes for pair in zip(report.skipped_rows, report.rows))
        share = min((skipped / rows for skipped, rows in counts if rows > 0), default=0)
        for each in subgraph.unskipped if share >= _LEAST_SHARE_OF_ROWS else ():
            cause = f"{share:.0%} of the rows get no gradient from the loss, but {each.cause}."
            seconds = (each.seconds or 0) * share * _calls(graph)
            yield dataclasses.replace(each, cause=cause, seconds=seconds, times=_calls(graph))


def _missed_cuda_graphs(run: _Run) -> Iterator[Finding]:
    """They are missed only where the host takes longer to launch a pass than the GPU to run it."""
    for graph, subgraph in run.subgraphs():
        for report in subgraph.passes if graph.calls >= _FEWEST_CALLS_TO_REPLAY else ():
            launches = sum(region.count for region in report.regions)
            seconds = launches * _LAUNCH_SECONDS - report.likely_seconds
            if seconds <= 0 or 2 * report.graph_replays > graph.calls:
                continue
            for why in report.without_graph:
                if remedy := remedies.matching(remedies.NO_CUDA_GRAPH, why):
                    cause = f"The host launches {counted(launches, 'kernel')} one by one, since {why}."
                    place = Place(graph.file, graph.line, code=graph.code)
                    yield Finding("cuda_graphs", place, cause, remedy, graph.calls * seconds, graph.calls)


_FINDERS = [
    _wrong_results,
    _fallbacks,
    _failures,
    _breaks,
    _recompiles,
    _waits,
    _losses,
    _unskipped_rows,
    _missed_cuda_graphs,
]
