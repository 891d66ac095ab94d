"""Keeps the process's reports, and writes them where the `report` switch says."""

import atexit
import itertools
import os
import sys
import threading
import uuid
import warnings
from pathlib import Path

import torch

from fusionbackend.reporting.document import Report, cause_of, suffix_of
from fusionbackend.reporting.progress import log
from fusionbackend.reporting.records import GraphReport
from fusionbackend.reporting.text import one_line

_lock = threading.RLock()
# The file that each target has been written to.
_files: dict[Path, Path] = {}
# Where writing has failed, and why. A dump has dozens of files, which would all fail alike.
_obstacles: set[tuple[Path | None, str]] = set()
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
    """Log and print what is new, or write the file again with every graph that belongs in it."""
    log.info(news)
    if target == "stderr":
        print(news, file=sys.stderr)
    elif isinstance(target, Path):
        with _lock:
            _files[target] = _for_this_rank(target)
            _write_report(target)


def _for_this_rank(path: Path) -> Path:
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        rank, ranks = str(distributed.get_rank()), str(distributed.get_world_size())
    else:
        rank, ranks = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "1")
    return path.with_suffix(f".rank{rank}{path.suffix}") if rank.isdigit() and ranks != "1" else path


def _write_report(target: Path) -> None:
    if graphs := [report for report, destination in _reports if destination == target]:
        write_file(_files[target], Report(graphs).render(suffix_of(target)))


@atexit.register
def _write_final_counts() -> None:
    """Replays of CUDA graphs are counted all along."""
    with _lock:
        for target, file in _files.items():
            if os.path.exists(file):
                _write_report(target)


def write_file(path: Path, text: str) -> None:
    """Replace the file in one step. Training goes on if it cannot be written."""
    # The file's own name may be as long as a name can be, so it is no part of the draft's.
    draft = path.with_name(f".fusionbackend.{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(text, encoding="utf-8", errors="backslashreplace")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        obstacle = next(filter(os.path.exists, (path, *path.parents)), None), cause_of(error)
        if obstacle not in _obstacles:
            _obstacles.add(obstacle)
            warnings.warn(one_line(f"fusionbackend could not write {path}: {cause_of(error)}"), stacklevel=2)
