"""Reports as text."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence

from fusionbackend.reporting.folding import fold_fallbacks, fold_subgraphs, title_of
from fusionbackend.reporting.records import (
    CheckReport,
    FailureReport,
    GraphReport,
    PassReport,
    Printable,
    SubgraphReport,
)
from fusionbackend.splitter import Fallback


def one_line(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def describe(report: object) -> str:
    match report:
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


def origin_of(report: PassReport) -> str:
    """Where a pass came from, and how long that took."""
    stages = ", ".join(
        f"{stage} {time:.2f}" for stage, time in report.seconds_by_stage.items() if time >= 0.005
    )
    origin = "read from the cache" if report.cached else "compiled"
    return f"{origin} in {report.compile_seconds:.2f} s" + f" ({stages})" * bool(stages)


def notes_of(report: PassReport) -> list[str]:
    notes = [*report.rewrites, *report.declined, *map(describe, report.failures)]
    if report.graph_captures:
        notes.append(f"CUDA graphs: {report.graph_captures} captured, {report.graph_replays} replayed")
    return notes + [f"without a CUDA graph: {why}" for why in report.without_graph]


def summary_of(report: SubgraphReport) -> str:
    summary = f"{report.kind}, {counted(report.ops, 'op')}"
    if report.kind == "fallback" and report.fallback_runner != "eager":
        summary += f", run by {report.fallback_runner}"
    return summary + f", saves {report.saved_bytes:,} bytes for backward" * bool(report.saved_bytes)


def _at(file: str, line: int) -> str:
    return f" at {file}:{line}" if file else ""


def _repro(path: str | None) -> str:
    return f" (repro: {path})" if path else ""


def _nested(title: str, parts: Iterable[str]) -> str:
    return "\n".join([title, *(textwrap.indent(part, "  ") for part in parts)])


def _check(report: CheckReport) -> str:
    culprit = f"; it starts in {report.op}{_at(report.file, report.line)}" if report.op else ""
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


def _graph(report: GraphReport) -> str:
    place = f" ({one_line(report.file)}:{report.line})" if report.file else ""
    counts = f"{counted(len(report.subgraphs), 'subgraph')}, {counted(len(report.fallbacks), 'fallback')}"
    notes = [one_line(f"{name} is not in use: {why}") for name, why in report.unavailable_executors.items()]
    title = f"fusionbackend graph {report.index}{place}: {counts}, lowered in {report.lowering_seconds:.2f} s"
    return _nested(title, [*notes, *map(_subgraphs, fold_subgraphs(report.subgraphs))])


Printable.describe = describe
