"""The part of the page that draws a profile."""

from collections.abc import Mapping, Sequence

from fusionbackend.reporting import text
from fusionbackend.reporting.folding import PHASES, Share, by_kind, by_module, fold_kernels
from fusionbackend.reporting.markup import Markup, table, tag
from fusionbackend.reporting.records import KernelTime, Profile

STYLE = """
.bar { display: flex; height: .8rem; width: 14rem; }
.bar.step { width: 100%; height: 1.6rem; margin: .6rem 0; }
.bar.short { width: 5rem; } .bar.limited { background: var(--shade); }
.forward { background: var(--forward); } .backward { background: var(--backward); }
.optimizer { background: var(--optimizer); } .other { background: var(--other); }
.saved { background: var(--saved); } .reached { background: var(--good); }
.idle { background: repeating-linear-gradient(45deg, var(--other) 0 2px, transparent 2px 6px); }
.legend span { white-space: nowrap; margin-right: 1.2rem; display: inline-block; }
.legend i { display: inline-block; width: .8rem; height: .8rem; margin-right: .35rem; }
.profile { overflow-x: auto; } .profile h3 { margin-top: 1.8rem; }
.profile td { vertical-align: middle; } .profile td:first-child code { white-space: normal; }
.profile td:first-child { min-width: 14rem; } .profile small { display: block; opacity: .7; }
.gauge { display: flex; gap: .5rem; align-items: center; justify-content: flex-end; }
.layers { display: flex; gap: 2px; height: 4rem; max-width: 48rem; }
.layers div { flex: 1; display: flex; flex-direction: column-reverse; }
"""


def profile_section(profile: Profile) -> Markup:
    kinds, modules, kernels = by_kind(profile), by_module(profile), fold_kernels(profile)
    whole = sum(each.seconds for each in kernels)
    leading, rest = kernels[: text.LEADING_KERNELS], kernels[text.LEADING_KERNELS :]
    more = tag("details", tag("summary", f"{len(rest)} more"), _kernels(rest, whole))
    return tag(
        "div",
        tag("h2", "Profile"),
        tag("p", text.verdict_of_profile(profile), class_="verdict"),
        *_step(profile, whole),
        tag("h3", "By kind of kernel"),
        _shares("Kind", kinds, whole),
        tag("h3", "By module"),
        tag("p", "A row includes those below it. Saved memory is held for backward.", class_="quiet"),
        _shares("Module", modules, whole),
        *(part for row in modules if row.layers for part in _layers(row)),
        tag("h3", "Kernels"),
        tag("p", text.limits_of(profile), class_="quiet"),
        _kernels(leading, whole),
        *[more] * bool(rest),
        class_="profile",
    )


def _pieces(parts: Mapping[str, float], whole: float, side: str = "width") -> list[Markup]:
    return [
        tag("span", class_=name, style=f"{side}: {min(text.ratio(part, whole), 1):.2%}")
        for name, part in parts.items()
        if part > 0
    ]


def _phases(seconds: Mapping[str, float]) -> dict[str, float]:
    return {phase: seconds.get(phase, 0) for phase in PHASES}


def _step(profile: Profile, whole: float) -> list[Markup]:
    """Kernels on several streams overlap, so the phases are scaled to the time that the device was busy."""
    scale = text.ratio(profile.busy_seconds, whole)
    parts = {x: scale * sum(each.seconds for each in profile.kernels if each.phase == x) for x in PHASES}
    parts["idle"] = profile.step_seconds - profile.busy_seconds
    names = {"idle": "Python"} if profile.device == "CPU" else {}
    legend = (
        tag("span", tag("i", class_=name), f"{names.get(name, name)} {text.milliseconds(seconds)} ms")
        for name, seconds in parts.items()
        if seconds > 0
    )
    bar = tag("div", *_pieces(parts, profile.step_seconds), class_="bar step")
    return [bar, tag("p", *legend, class_="legend")]


def _shares(title: str, shares: Sequence[Share], whole: float) -> Markup:
    longest, most_saved = (
        max((x.total for x in shares), default=0),
        max((x.saved for x in shares), default=0),
    )

    def row(share: Share) -> list[object]:
        saved = tag("div", *_pieces({"saved": share.saved}, most_saved), class_="bar short")
        return [
            tag("div", tag("code", share.name), style=f"padding-left: {1.1 * share.depth:.1f}rem"),
            tag("div", *_pieces(_phases(share.seconds), longest), class_="bar"),
            *text.figures_of_share(share, whole),
            *[tag("div", text.saved_of(share), saved, class_="gauge")] * (most_saved > 0),
        ]

    titles = (title, "", *text.SHARE_TITLES, *["Saved MiB"] * (most_saved > 0))
    return table(titles, list(map(row, shares)), numbers_from=2)


def _layers(share: Share) -> list[Markup]:
    totals = {index: sum(seconds.values()) for index, seconds in sorted(share.layers.items())}
    shortest, longest = min(totals.values()), max(totals.values())
    columns = (
        tag(
            "div",
            *_pieces(_phases(share.layers[index]), longest, "height"),
            title=f"{index}: {text.milliseconds(total)} ms",
        )
        for index, total in totals.items()
    )
    span = f" in order, from {text.milliseconds(shortest)} to {text.milliseconds(longest)} ms each:"
    return [tag("p", tag("code", share.name), span), tag("div", *columns, class_="layers")]


def _kernels(kernels: Sequence[KernelTime], whole: float) -> Markup:
    def row(kernel: KernelTime) -> list[object]:
        *figures, limit = text.figures_of_kernel(kernel, whole)
        least = max(kernel.seconds_for_bytes, kernel.seconds_for_flops)
        reached = tag("div", *_pieces({"reached": least}, kernel.seconds), class_="bar short limited")
        where = tag("small", text.owner_of(kernel), title=kernel.place.code)
        gauge = tag("div", limit, reached, class_="gauge") if limit else ""
        return [tag("div", tag("code", kernel.name), where), kernel.phase, *figures, gauge]

    return table(("Kernel", "Phase", *text.KERNEL_TITLES), list(map(row, kernels)), numbers_from=2)
