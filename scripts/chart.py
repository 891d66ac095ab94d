"""Draws the step times in the JSON files of benchmark.py as an SVG bar chart."""

import argparse
import html
import json
from pathlib import Path

BARS = {"eager": "#9aa0a6", "Inductor": "#5b8def", "fusionbackend": "#1f9d63"}
_LEFT, _WIDTH, _BAR, _GAP, _TOP = 180, 500, 14, 14, 44


def step_times(files: list[Path]) -> dict[str, dict[str, float]]:
    """Inductor is given the fastest of its modes, apart from the one that computes in float8."""
    times: dict[str, dict[str, float]] = {}
    for row in (row for file in files for row in json.loads(file.read_text()) if "step_ms" in row):
        is_inductor = row["backend"].startswith("inductor") and row["backend"] != "inductor-torchao"
        name = "Inductor" if is_inductor else row["backend"]
        known = times.setdefault(row["workload"], {})
        known[name] = min(known.get(name, row["step_ms"]), row["step_ms"])
    return times


def chart(times: dict[str, dict[str, float]]) -> str:
    scale = _WIDTH / max(each.get(name, 0) for each in times.values() for name in BARS)
    parts = ['<text x="8" y="22" font-weight="bold">Training step, ms (lower is better)</text>']
    shown = {name: colour for name, colour in BARS.items() if any(name in each for each in times.values())}
    for index, (name, colour) in enumerate(shown.items()):
        parts.append(f'<rect x="{400 + 100 * index}" y="12" width="12" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{416 + 100 * index}" y="22">{name}</text>')
    y = _TOP
    for workload, each in times.items():
        names = [name for name in BARS if name in each]
        middle = y + len(names) * _BAR // 2 + 4
        parts.append(f'<text x="{_LEFT - 8}" y="{middle}" text-anchor="end">{html.escape(workload)}</text>')
        for name in names:
            length = each[name] * scale
            parts.append(
                f'<rect x="{_LEFT}" y="{y}" width="{length:.0f}" height="{_BAR - 1}" fill="{BARS[name]}"/>'
            )
            parts.append(f'<text x="{_LEFT + length + 5:.0f}" y="{y + 11}">{each[name]:.1f}</text>')
            y += _BAR
        y += _GAP
    font = 'font-family="sans-serif" font-size="12"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" width="730" height="{y}" {font}>'
    return "\n".join([start, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    print(chart(step_times(parser.parse_args().files)), end="")


if __name__ == "__main__":
    main()
