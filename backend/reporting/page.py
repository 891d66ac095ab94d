"""Reports as one HTML page that needs no other file, and runs no script."""

from __future__ import annotations

from collections.abc import Sequence

from fusionbackend.reporting import profile_page, text
from fusionbackend.reporting.folding import Entry, fold_fallbacks, fold_recompiles, fold_subgraphs, title_of
from fusionbackend.reporting.markup import Markup, table, tag
from fusionbackend.reporting.records import (
    Finding,
    FrameReport,
    GraphReport,
    PassReport,
    Profile,
    SubgraphReport,
    Summary,
)

_STYLE = """
:root {
  color-scheme: light dark; color: var(--ink); background: var(--paper); --line: #8884; --shade: #8883;
  --ink: #1c1e21; --paper: #fff; --good: #23794f; --bad: #b3501c; --stripe: #96410f; --fault: #c22;
  --forward: #3b76c0; --backward: #e08a2b; --optimizer: #8a5fbf; --other: #8b9099; --saved: #2a9aa0;
}
@media (prefers-color-scheme: dark) {
  :root {
    --ink: #e3e5e8; --paper: #17191c; --good: #4cb782; --bad: #e8894f; --stripe: #cf7238; --fault: #ff8078;
    --forward: #64a0e8; --backward: #eba552; --optimizer: #b18ee0; --other: #858b95; --saved: #4fc1c7;
  }
}
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
h2 { margin: 2.5rem 0 0; } h3 { margin: 0; font-size: 1rem; } p { margin: .4rem 0; }
code, pre { font: 13px ui-monospace, monospace; overflow-wrap: anywhere; white-space: pre-wrap; }
table { border-collapse: collapse; width: 100%; margin: .5rem 0; }
th, td { text-align: left; vertical-align: top; padding: .25rem .75rem .25rem 0; }
tr { border-top: 1px solid var(--line); }
td:first-child code { white-space: nowrap; }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap; }
.split { display: flex; flex-wrap: wrap; gap: 2px; margin: .75rem 0; }
.split a { min-width: 1.6rem; padding: .4rem .2rem; text-align: center; text-decoration: none; }
.split a { color: var(--paper); } .split .supported { background: var(--good); }
.split .fallback { background: repeating-linear-gradient(45deg, var(--bad) 0 6px, var(--stripe) 6px 12px); }
section { border-left: 4px solid var(--good); padding: .25rem 1rem; margin: 1rem 0; overflow-x: auto; }
section.fallback { border-color: var(--bad); } .fault { color: var(--fault); font-weight: 600; }
.verdict { font-size: 1.15rem; } .findings { padding-left: 1.5rem; } .findings li { margin: 1rem 0; }
.findings pre { margin: .3rem 0; padding: .3rem .5rem; background: var(--shade); }
p, li { overflow-wrap: anywhere; }
.share { display: flex; height: .6rem; background: var(--bad); }
.share .ours { background: var(--good); } .share .inductors { background: var(--forward); }
summary { cursor: pointer; } .quiet { opacity: .7; }
"""


def page(
    summary: Summary, profile: Profile | None, graphs: Sequence[GraphReport], frames: Sequence[FrameReport]
) -> str:
    fallbacks = sum(len(graph.fallbacks) for graph in graphs)
    body = tag(
        "body",
        tag("h1", "fusionbackend report"),
        *_summary(summary),
        profile_page.profile_section(profile) if profile else "",
        tag("h2", "Graphs"),
        tag("p", f"{text.counted(len(graphs), 'graph')}, {text.counted(fallbacks, 'fallback')}."),
        tag("p", "Each bar is one graph, cut into its subgraphs. Striped ones fall back.", class_="quiet"),
        *(part for entry in fold_recompiles(graphs, frames) for part in _entry(entry)),
    )
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head += f"<title>fusionbackend report</title><style>{_STYLE}{profile_page.STYLE}</style>"
    return f'<!doctype html>\n<html lang="en"><head>{head}</head>{body}</html>'


def _summary(summary: Summary) -> list[Markup]:
    shares = {"ours": summary.compiled_share, "inductors": summary.inductor_share}
    bars = [tag("div", class_=name, style=f"width: {share:.1%}") for name, share in shares.items() if share]
    items, leading = list(map(_finding, summary.findings)), text.LEADING_FINDINGS
    rest = tag("ol", *items[leading:], class_="findings", start=leading + 1)
    return [
        *[tag("div", *bars, class_="share")] * (summary.compiled_share is not None),
        tag("p", text.verdict_of(summary), class_="verdict"),
        tag("ol", *items[:leading], class_="findings"),
        *[tag("details", tag("summary", f"{len(items) - leading} more"), rest)] * (len(items) > leading),
    ]


def _finding(finding: Finding) -> Markup:
    title = tag("b", text.title_of_finding(finding), class_="fault" * (finding.seconds is None))
    cost = tag("span", text.cost_of(finding), class_="quiet")
    return tag(
        "li",
        tag("p", title, " ", tag("code", text.location_of(finding)), " ", cost),
        *[tag("pre", finding.place.code)] * bool(finding.place.code),
        tag("p", tag("b", "Cause: "), finding.cause),
        tag("p", tag("b", "Remedy: "), finding.remedy),
    )


def _entry(entry: Entry) -> list[Markup]:
    graph, others, frame = entry
    if frame is None:
        return _graph(graph)
    title, *traces = text.recompiles_of(frame, [graph, *others])
    listed = tag("ol", *(tag("li", line) for line in traces))
    folded = (part for other in others for part in _graph(other))
    return [*_graph(graph), tag("details", tag("summary", title), listed, *folded)]


def _graph(graph: GraphReport) -> list[Markup]:
    groups = fold_subgraphs(graph.subgraphs)
    anchors = {each.index: f"graph{graph.index}-{group[0].index}" for group in groups for each in group}
    blocks = [
        tag(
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
        tag("h2", f"Graph {graph.index}"),
        tag(
            "p",
            tag("code", f"{graph.file}:{graph.line}"),
            f", {text.counted(graph.calls, 'call')}" * bool(graph.calls),
            f", lowered in {graph.lowering_seconds:.2f} s",
        ),
        tag("div", *blocks, class_="split"),
        *(
            tag("p", f"{name} is not in use: {why}", class_="quiet")
            for name, why in graph.unavailable_executors.items()
        ),
        *(
            tag("section", *_subgraphs(group), id=anchors[group[0].index], class_=group[0].kind)
            for group in groups
        ),
    ]


def _subgraphs(group: Sequence[SubgraphReport]) -> list[Markup]:
    first = group[0]
    parts = [tag("h3", f"{title_of(group)}: {text.summary_of(first)}")]
    rows = [
        (
            tag("code", each.op),
            tag(
                "div",
                tag("code", f"{each.file}:{each.line} {text.one_line(each.module)}", class_="quiet"),
                tag("pre", each.code),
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
        parts.append(table(("Op", "Where", "Why", "What to do", "Times"), rows, numbers_from=4))
    parts += [
        tag("p", check, class_="quiet" if check.verdict in ("ok", "skipped") else "fault")
        for check in first.checks
    ]
    return (
        parts
        + list(map(_pass, first.passes))
        + [tag("p", "Repro: ", tag("code", x)) for x in first.repros[:1]]
    )


def _pass(report: PassReport) -> Markup:
    is_measured = any(region.microseconds is not None for region in report.regions)
    rows = [
        (
            region.executor,
            tag("code", region.name),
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
    details = tag(
        "details",
        tag("summary", tag("b", report.name), f": {launches or 'no launches'}; {text.origin_of(report)}"),
        table(titles, rows, numbers_from=3),
        *(tag("pre", failure.source) for failure in report.failures if failure.source),
    )
    return tag("div", details, *(tag("p", note, class_="quiet") for note in text.notes_of(report)))
