"""Reports as text."""

import math
import os
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence

from fusionbackend.reporting.folding import (
    NOT_COMPILED,
    Share,
    by_kind,
    by_module,
    fold_fallbacks,
    fold_kernels,
    fold_recompiles,
    fold_subgraphs,
    title_of,
)
from fusionbackend.reporting.records import (
    CheckReport,
    FailureReport,
    Finding,
    FrameReport,
    GraphReport,
    KernelTime,
    PassReport,
    Printable,
    Profile,
    SubgraphReport,
    Summary,
)
from fusionbackend.splitter import Fallback

# A summary gives this many findings in full.
LEADING_FINDINGS = 5
LEADING_KERNELS = 20
SHARE_TITLES = ("ms", "Share", "Forward", "Backward")
KERNEL_TITLES = ("ms", "Share", "Calls", "GB/s", "TFLOP/s", "Of the limit")
_NUMBERED = 3 * " "


def one_line(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def mebibytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB" if size >= 2**20 / 10 else "less than 0.1 MiB"


def describe(report: object) -> str:
    match report:
        case Summary():
            return _summary(report)
        case Finding():
            return _finding(report)
        case Profile():
            return _profile(report)
        case Fallback():
            return one_line(
                f"{report.op}{_at(report.file, report.line)}: {report.detail} [{report.reason.value}]"
            )
        case FailureReport():
            return one_line(
                f"{report.executor} failed on {report.region}: {report.error[:300]}{_repro(report.repro)}"
            )
        case CheckReport():
            return _check(report)
        case PassReport():
            return _pass(report)
        case SubgraphReport():
            return _subgraphs([report])
    assert isinstance(report, GraphReport)
    return _graph(report)


def describe_frames(graphs: Sequence[GraphReport], frames: Sequence[FrameReport]) -> list[str]:
    return [
        _graph(graph, recompiles_of(frame, [graph, *others]) if frame else [])
        for graph, others, frame in fold_recompiles(graphs, frames)
    ]


def recompiles_of(frame: FrameReport, graphs: Sequence[GraphReport]) -> list[str]:
    """A title, and a line for each trace."""
    calls = {graph.index: graph.calls for graph in graphs}
    lines = [f"Dynamo took up {frame.name} {counted(len(frame.traces), 'time')}:"]
    for trace in frame.traces:
        made = ", ".join(f"graph {i}, {counted(calls[i], 'call')}" for i in trace.graphs if i in calls)
        if trace.outcome == "limit":
            made = f"the recompile limit, then {counted(frame.eager_calls, 'call')} in eager"
        lines.append((made or "no graph") + f", after this guard failed: {trace.guard}" * bool(trace.guard))
    return list(map(one_line, lines))


def verdict_of(summary: Summary) -> str:
    """The sentences that open a report."""
    sentences = []
    if summary.compiled_share is not None:
        # Rounded down, so that only all of it is 100%.
        ours, inductors = (
            math.floor(round(100 * (share or 0), 9))
            for share in (summary.compiled_share, summary.inductor_share)
        )
        rest = {"by Inductor": inductors, "in eager": 100 - ours - inductors}
        others = "".join(f", {percent}% {where}" for where, percent in rest.items() if percent)
        sentences.append(f"{ours}% of the work ran compiled{others}.")
    if skipped := summary.uncounted_functions:
        sentences.append(f"Dynamo left {counted(skipped, 'function')} to eager, whose work is not counted.")
    count = len(summary.findings)
    ranked = counted(count, "finding") + ", the costliest first" * (count > 1)
    return " ".join([*sentences, f"{ranked}:" if count else "No findings."])


def title_of_finding(finding: Finding) -> str:
    return finding.kind.replace("_", " ").replace("cuda", "CUDA").replace("non finite", "NaN or infinity")


def location_of(finding: Finding) -> str:
    place = finding.place
    return one_line(
        f"{place.file}:{place.line}" * bool(place.file) + f" in {place.module}" * bool(place.module)
    )


def cost_of(finding: Finding) -> str:
    if not finding.seconds:
        return ""
    scale, unit = (1, "s") if finding.seconds >= 1 else (1e3, "ms")
    return (
        f"{counted(finding.times, 'time')}, roughly {float(f'{finding.seconds * scale:.2g}'):g} {unit} in all"
    )


def origin_of(report: PassReport) -> str:
    """Where a pass came from, and how long that took."""
    stages = ", ".join(
        f"{stage} {time:.2f}" for stage, time in report.seconds_by_stage.items() if time >= 0.005
    )
    origin = "read from the cache" if report.cached else "compiled"
    return f"{origin} in {report.compile_seconds:.2f} s" + f" ({stages})" * bool(stages)


def notes_of(report: PassReport) -> list[str]:
    notes = [*report.rewrites, *report.declined, *map(describe, report.failures)]
    if shares := [f"{skipped / rows:.0%}" for skipped, rows in zip(report.skipped_rows, report.rows) if rows]:
        notes.append(f"rows skipped: {' and then '.join(shares)}")
    if report.graph_captures:
        notes.append(f"CUDA graphs: {report.graph_captures} captured, {report.graph_replays} replayed")
    return notes + [f"without a CUDA graph: {why}" for why in report.without_graph]


def summary_of(report: SubgraphReport) -> str:
    summary = f"{report.kind}, {counted(report.ops, 'op')}"
    if report.kind == "fallback" and report.fallback_runner != "eager":
        summary += f", run by {report.fallback_runner}"
    return summary + f", saves {mebibytes(report.saved_bytes)} for backward" * bool(report.saved_bytes)


def ratio(part: float, whole: float) -> float:
    return part / whole if whole > 0 else 0


def milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.2f}"


def _rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2f}"


def verdict_of_profile(profile: Profile) -> str:
    batches = f" of {ratio(profile.batches, profile.steps):.3g} batches" * (profile.batches != profile.steps)
    idle = profile.step_seconds - profile.busy_seconds
    rest = "Python takes" if profile.device == "CPU" else "The GPU is idle for"
    return one_line(
        f"A step{batches} takes {milliseconds(profile.step_seconds)} ms on the {profile.device}. "
        f"{rest} {milliseconds(idle)} ms of that ({ratio(idle, profile.step_seconds):.0%})."
    )


def limits_of(profile: Profile) -> str:
    moved = ratio(
        *(sum(getattr(x, name) for x in profile.kernels) for name in ("moved_bytes", "seconds_for_bytes"))
    )
    flops = max((ratio(each.flops, each.seconds_for_flops) for each in profile.kernels), default=0)
    rates = [f"{_rate(moved / 1e9)} GB/s for a large copy"] * (moved > 0)
    rates += [f"{_rate(flops / 1e12)} TFLOP/s for a large matmul"] * (flops > 0)
    return f"The limits, as measured here: {' and '.join(rates)}." if rates else "No limits are known."


def figures_of_share(share: Share, whole: float) -> list[str]:
    phases = (share.seconds.get(phase, 0) for phase in ("forward", "backward"))
    times = (milliseconds(seconds) * (seconds > 0) for seconds in phases)
    return [milliseconds(share.total), f"{ratio(share.total, whole):.1%}", *times]


def saved_of(share: Share) -> str:
    return f"{share.saved / 2**20:,.1f}" * (share.saved > 0)


def figures_of_kernel(kernel: KernelTime, whole: float) -> list[str]:
    least, bound = max((kernel.seconds_for_bytes, "bytes"), (kernel.seconds_for_flops, "FLOPs"))
    return [
        milliseconds(kernel.seconds),
        f"{ratio(kernel.seconds, whole):.1%}",
        f"{round(kernel.calls, 1):g}",
        _rate(ratio(kernel.moved_bytes, kernel.seconds) / 1e9) * (kernel.moved_bytes > 0),
        _rate(ratio(kernel.flops, kernel.seconds) / 1e12) * (kernel.flops > 0),
        f"{ratio(least, kernel.seconds):.0%} {bound}" * (least > 0),
    ]


def owner_of(kernel: KernelTime) -> str:
    place = kernel.place
    line = f"{os.path.basename(place.file)}:{place.line}" * bool(place.file)
    return one_line(f"{place.module} {line}".strip()) if kernel.graph else NOT_COMPILED


def _columns(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The last column has names, which may be long."""
    lines = [titles, *rows]
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join("  ".join([*map(str.rjust, line[:-1], widths), one_line(line[-1])]) for line in lines)


def _profile(profile: Profile) -> str:
    kernels = fold_kernels(profile)
    whole = sum(each.seconds for each in kernels)
    kinds = ([*figures_of_share(each, whole), each.name] for each in by_kind(profile))
    modules = (
        [*figures_of_share(each, whole), saved_of(each), "  " * each.depth + each.name]
        for each in by_module(profile)
    )
    longest = (
        [*figures_of_kernel(each, whole), f"{each.name} ({each.phase}), {owner_of(each)}"]
        for each in kernels[:LEADING_KERNELS]
    )
    parts = [
        _columns([*SHARE_TITLES, "Kind of kernel"], kinds),
        _columns([*SHARE_TITLES, "Saved MiB", "Module"], modules),
        _columns([*KERNEL_TITLES, "Kernel"], longest),
        limits_of(profile),
    ]
    return _nested(f"fusionbackend profile: {verdict_of_profile(profile)}", (f"\n{part}" for part in parts))


def _at(file: str, line: int) -> str:
    return f" at {file}:{line}" if file else ""


def _repro(path: str | None) -> str:
    return f" (repro: {path})" if path else ""


def _nested(title: str, parts: Iterable[str]) -> str:
    return "\n".join([title, *(textwrap.indent(part, "  ") for part in parts)])


def _heading(finding: Finding) -> str:
    location, cost = location_of(finding), cost_of(finding)
    return (
        one_line(title_of_finding(finding)) + f" at {location}" * bool(location) + f" ({cost})" * bool(cost)
    )


def _finding(finding: Finding) -> str:
    code = [finding.place.code] * bool(finding.place.code)
    lines = [*code, f"Cause: {finding.cause}", f"Remedy: {finding.remedy}"]
    return "\n".join([_heading(finding), *(_NUMBERED + one_line(line) for line in lines)])


def _summary(summary: Summary) -> str:
    entries = (
        f"{rank}. {_finding(each) if rank <= LEADING_FINDINGS else _heading(each)}"
        for rank, each in enumerate(summary.findings, 1)
    )
    return _nested(f"fusionbackend: {verdict_of(summary)}", entries)


def _check(report: CheckReport) -> str:
    culprit = f"; it starts in {report.op}" * bool(report.op) + _at(report.file, report.line)
    culprit += f" of {report.module}" * bool(report.module) + f", region {report.region}" * bool(
        report.region
    )
    return one_line(
        f"check of {report.name}: {report.verdict}: {report.detail}{culprit}{_repro(report.repro)}"
    )


def _pass(report: PassReport) -> str:
    parts = []
    for executor in dict.fromkeys(region.executor for region in report.regions):
        names: Counter[str] = Counter()
        for region in report.regions:
            names[region.name] += region.count * (region.executor == executor)
        listed = ", ".join(name + f" x{count}" * (count > 1) for name, count in names.most_common() if count)
        parts.append(
            textwrap.fill(f"{executor} ({report.launches(executor)}): {listed}", 108, subsequent_indent="  ")
        )
    measured = [region for region in report.regions if region.microseconds is not None]
    for region in sorted(measured, key=lambda region: -(region.microseconds or 0)):
        figures = f"{region.microseconds:10.1f} us {region.gigabytes_per_second or 0:7.0f} GB/s"
        parts.append(f"{figures}  {region.name} x{region.count}")
    return _nested(f"{report.name}, {origin_of(report)}", [*parts, *map(one_line, notes_of(report))])


def _subgraphs(group: Sequence[SubgraphReport]) -> str:
    first = group[0]
    parts = []
    for fallback, *repeats in fold_fallbacks(first.fallbacks):
        details = [one_line(fallback.code)] * bool(fallback.code) + [fallback.reason.advice]
        parts.append(_nested(describe(fallback) + f" (x{len(repeats) + 1})" * bool(repeats), details))
    parts += map(describe, [*first.passes, *first.checks])
    parts += [f"repro: {one_line(path)}" for path in first.repros[:1]]
    return _nested(f"{title_of(group)}: {summary_of(first)}", parts)


def _graph(report: GraphReport, recompiles: Sequence[str] = ()) -> str:
    place = f" ({one_line(report.file)}:{report.line})" if report.file else ""
    counts = f"{counted(len(report.subgraphs), 'subgraph')}, {counted(len(report.fallbacks), 'fallback')}"
    counts += f", {counted(report.calls, 'call')}" * bool(report.calls)
    notes = [one_line(f"{name} is not in use: {why}") for name, why in report.unavailable_executors.items()]
    notes += [_nested(recompiles[0], recompiles[1:])] if recompiles else []
    title = f"fusionbackend graph {report.index}{place}: {counts}, lowered in {report.lowering_seconds:.2f} s"
    return _nested(title, [*notes, *map(_subgraphs, fold_subgraphs(report.subgraphs))])


Printable.describe = describe
