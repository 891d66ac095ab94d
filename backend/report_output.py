"""Keeps the process's reports, and writes them where the `report` switch says."""

import itertools
import json
import os
import sys
import threading
import warnings
from pathlib import Path

from fusionbackend.report import GraphReport

JSON_VERSION = 1

_lock = threading.RLock()
_numbers = itertools.count()
_reports: list[tuple[GraphReport, str | Path | None]] = []


def reports() -> list[GraphReport]:
    """A report for each graph that this process has compiled, oldest first."""
    with _lock:
        return [report for report, _ in _reports]


def clear_reports() -> None:
    with _lock:
        _reports.clear()


def new_report(target: str | Path | None) -> GraphReport:
    with _lock:
        _reports.append((GraphReport(next(_numbers)), target))
        return _reports[-1][0]


def publish(target: str | Path | None, news: str) -> None:
    """Print what is new, or write the file again with every graph that belongs in it."""
    if target == "stderr":
        print(news, file=sys.stderr)
    elif isinstance(target, Path):
        with _lock:
            graphs = [report for report, destination in _reports if destination == target]
            if target.suffix.lower() == ".json":
                text = json.dumps(
                    {"version": JSON_VERSION, "graphs": [g.to_dict() for g in graphs]}, indent=2
                )
            else:
                text = "\n\n".join(map(str, graphs))
            write_file(target, text + "\n")


def write_file(path: Path, text: str) -> None:
    """Replace the file in one step. Training goes on if it cannot be written."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(text, encoding="utf-8", errors="backslashreplace")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        warnings.warn(f"fusionbackend could not write {path}: {error.strerror}", stacklevel=2)
