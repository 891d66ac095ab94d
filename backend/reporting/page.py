"""Reports as one HTML page that needs no other file, and runs no script."""

from __future__ import annotations

import html
from collections.abc import Sequence

from fusionbackend.reporting import text
from fusionbackend.reporting.folding import Entry, fold_fallbacks, fold_recompiles, fold_subgraphs, title_of
from fusionbackend.reporting.records import (
    Finding,
    FrameReport,
    GraphReport,
    PassReport,
    SubgraphReport,
    Summary,
)

_STYLE = """
:root { color-scheme: light dark; --good: #23794f; --bad: #b3501c; --line: #8884; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
h2 { margin: 2.5rem 0 0; } h3 { margin: 0; font-size: 1rem; } p { margin: .4rem 0; }
code, pre { font: 13px ui-monospace, monospace; overflow-wrap: anywhere; white-space: pre-wrap; }
table { border-collapse: collapse; width: 100%; margin: .5rem 0; }
th, td { text-align: left; vertical-align: top; padding: .25rem .75rem .25rem 0; }
tr { border-top: 1px solid var(--line); }
td:first-child code { white-space: nowrap; }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap; }
.split { display: flex; flex-wrap: wrap; gap: 2px; margin: .75rem 0; }
.split a { min-width: 1.6rem; padding: .4rem .2rem; text-align: center; color: #fff; text-decoration: none; }
.split .supported { background: var(--good); }
.split .fallback { background: repeating-linear-gradient(45deg, var(--bad) 0 6px, #96410f 6px 12px); }
section { border-left: 4px solid var(--good); padding: .25rem 1rem; margin: 1rem 0; overflow-x: auto; }
section.fallback { border-color: var(--bad); } .fault { color: #d22; font-weight: 600; }
.verdict { font-size: 1.15rem; } .findings { padding-left: 1.5rem; } .findings li { margin: 1rem 0; }
.findings pre { margin: .3rem 0; padding: .3rem .5rem; background: #8882; } p, li { overflow-wrap: anywhere; }
.share { display: flex; height: .6rem; background: var(--bad); }
.share .ours { background: var(--good); } .share .inductors { background: #4a78b5; }
summary { cursor: pointer; } .quiet { opacity: .7; }
"""


class _Markup(str):
    """HTML that is ready. Any other string is text."""


def _tag(name: str, *children: object, **attributes: object) -> _Markup:
    settings = "".join(f' {key.rstrip("_")}="{html.escape(str(value))}"' for key, value in attributes.items())
    inner = "".join(child if isinstance(child, _Markup) else html.escape(str(child)) for child in children)
    return _Markup(f"<{name}{settings}>{inner}</{name}>")


def _table(titles: Sequence[str], rows: Sequence[Sequence[object]], numbers_from: int) -> _Markup:
    def row(cell: str, items: Sequence[object]) -> _Markup:
        return _tag(
            "tr", *(_tag(cell, x, class_="number" * (i >= numbers_from)) for i, x in enumerate(items))
        )

    return _tag("table", row("th", titles), *(row("td", items) for items in rows))


def page(summary: Summary, graphs: Sequence[GraphReport], frames: Sequence[FrameReport]) -> str:
    fallbacks = sum(len(graph.fallbacks) for graph in graphs)
    body = _tag(
        "body",
        _tag("h1", "fusionbackend report"),
        *_summary(summary),
        _tag("h2", "Graphs"),
        _tag("p", f"{text.counted(len(graphs), 'graph')}, {text.counted(fallbacks, 'fallback')}."),
        _tag("p", "Each bar is one graph, cut into its subgraphs. Striped ones fall back.", class_="quiet"),
        *(part for entry in fold_recompiles(graphs, frames) for part in _entry(entry)),
    )
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head += f"<title>fusionbackend report</title><style>{_STYLE}</style>"
    return f'<!doctype html>\n<html lang="en"><head>{head}</head>{body}</html>'


def _summary(summary: Summary) -> list[_Markup]:
    shares = {"ours": summary.compiled_share, "inductors": summary.inductor_share}
    bars = [_tag("div", class_=name, style=f"width: {share:.1%}") for name, share in shares.items() if share]
    items, leading = list(map(_finding, summary.findings)), text.LEADING_FINDINGS
    rest = _tag("ol", *items[leading:], class_="findings", start=leading + 1)
    return [
        *[_tag("div", *bars, class_="share")] * (summary.compiled_share is not None),
        _tag("p", text.verdict_of(summary), class_="verdict"),
        _tag("ol", *items[:leading], class_="findings"),
        *[_tag("details", _tag("summary", f"{len(items) - leading} more"), rest)] * (len(items) > leading),
    ]


def _finding(finding: Finding) -> _Markup:
    title = _tag("b", text.title_of_finding(finding), class_="fault" * (finding.seconds is None))
    cost = _tag("span", text.cost_of(finding), class_="quiet")
    return _tag(
        "li",
        _tag("p", title, " ", _tag("code", text.location_of(finding)), " ", cost),
        *[_tag("pre", finding.place.code)] * bool(finding.place.code),
        _tag("p", _tag("b", "Cause: "), finding.cause),
        _tag("p", _tag("b", "Remedy: "), finding.remedy),
    )


def _entry(entry: Entry) -> list[_Markup]:
    graph, others, frame = entry
    if frame is None:
        return _graph(graph)
    title, *traces = text.recompiles_of(frame, [graph, *others])
    listed = _tag("ol", *(_tag("li", line) for line in traces))
    folded = (part for other in others for part in _graph(other))
    return [*_graph(graph), _tag("details", _tag("summary", title), listed, *folded)]


def _graph(graph: GraphReport) -> list[_Markup]:
    groups = fold_subgraphs(graph.subgraphs)
    anchors = {each.index: f"graph{graph.index}-{group[0].index}" for group in groups for each in group}
    blocks = [
        _tag(
            "a",
            each.index,
            href=f"#{anchors[each.index]}",
            class_=each.kind,
            style=f"flex-grow: {int(each.ops)}",
            title=text.summary_of(each),
        )
        for each in graph.subgraphs
    ]
    return [
        _tag("h2", f"Graph {graph.index}"),
        _tag(
            "p",
            _tag("code", f"{graph.file}:{graph.line}"),
            f", {text.counted(graph.calls, 'call')}" * bool(graph.calls),
            f", lowered in {graph.lowering_seconds:.2f} s",
        ),
        _tag("div", *blocks, class_="split"),
        *(
            _tag("p", f"{name} is not in use: {why}", class_="quiet")
            for name, why in graph.unavailable_executors.items()
        ),
        *(
            _tag("section", *_subgraphs(group), id=anchors[group[0].index], class_=group[0].kind)
            for group in groups
        ),
    ]


def _subgraphs(group: Sequence[SubgraphReport]) -> list[_Markup]:
    first = group[0]
    parts = [_tag("h3", f"{title_of(group)}: {text.summary_of(first)}")]
    rows = [
        (
            _tag("code", each.op),
            _tag(
                "div",
                _tag("code", f"{each.file}:{each.line} {text.one_line(each.module)}", class_="quiet"),
                _tag("pre", each.code),
            ),
            f"{each.detail} [{each.reason.value}]",
            each.reason.advice,
            len(repeats) + 1,
        )
        for each, *repeats in fold_fallbacks(
            [fallback for subgraph in group for fallback in subgraph.fallbacks]
        )
    ]
    if rows:
        parts.append(_table(("Op", "Where", "Why", "What to do", "Times"), rows, numbers_from=4))
    parts += [
        _tag("p", check, class_="quiet" if check.verdict in ("ok", "skipped") else "fault")
        for check in first.checks
    ]
    return (
        parts
        + list(map(_pass, first.passes))
        + [_tag("p", "Repro: ", _tag("code", x)) for x in first.repros[:1]]
    )


def _pass(report: PassReport) -> _Markup:
    is_measured = any(region.microseconds is not None for region in report.regions)
    rows = [
        (
            region.executor,
            _tag("code", region.name),
            ", ".join(region.primitives),
            region.count,
            *[f"{region.microseconds or 0:.1f}", f"{region.gigabytes_per_second or 0:.0f}"] * is_measured,
        )
        for region in sorted(
            report.regions, key=lambda region: (-(region.microseconds or 0), region.executor)
        )
    ]
    executors = dict.fromkeys(region.executor for region in report.regions)
    launches = ", ".join(f"{executor} {report.launches(executor)}" for executor in executors)
    titles = ("Executor", "Region", "Primitives", "Launches", *["µs", "GB/s"] * is_measured)
    details = _tag(
        "details",
        _tag("summary", _tag("b", report.name), f": {launches or 'no launches'}; {text.origin_of(report)}"),
        _table(titles, rows, numbers_from=3),
        *(_tag("pre", failure.source) for failure in report.failures if failure.source),
    )
    return _tag("div", details, *(_tag("p", note, class_="quiet") for note in text.notes_of(report)))
