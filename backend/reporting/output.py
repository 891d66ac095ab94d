"""Keeps the process's reports, and writes them where the `report` and `profile` switches say."""

import atexit
import itertools
import os
import sys
import threading
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

from fusionbackend.reporting.document import Report, cause_of, suffix_of
from fusionbackend.reporting.progress import log
from fusionbackend.reporting.records import FrameReport, GraphReport, Profile, WaitReport
from fusionbackend.reporting.text import one_line

# A value of the `report` or `profile` switch.
Target = str | Path | None
Record = TypeVar("Record", GraphReport, FrameReport, WaitReport, Profile)

_lock = threading.RLock()
# The file that each target has been written to.
_files: dict[Path, Path] = {}
_files_of_profiles: dict[Path, Path] = {}
# Where writing has failed, and why. A dump has dozens of files, which would all fail alike.
_obstacles: set[tuple[Path | None, str]] = set()
_numbers = itertools.count()
_records: list[tuple[object, Target]] = []
# For whatever still adds to the records, to let go of them.
on_clear: list[Callable[[], None]] = []


def _listed(kind: type[Record], wanted: Callable[[Target], bool] = lambda _: True) -> list[Record]:
    with _lock:
        return [record for record, target in _records if isinstance(record, kind) and wanted(target)]


def _report(wanted: Callable[[Target], bool]) -> Report:
    listed = _listed(GraphReport, wanted), _listed(FrameReport, wanted), _listed(WaitReport, wanted)
    return Report(*listed, next(iter(_listed(Profile, wanted)), None))


def reports() -> list[GraphReport]:
    """A report for each graph that this process has compiled, oldest first."""
    return _listed(GraphReport)


def current_report() -> Report:
    """The report of all that this process has compiled, with its summary."""
    return _report(lambda _: True)


def clear_reports() -> None:
    with _lock:
        _records.clear()
    for forget in on_clear:
        forget()


def keep(record: Record, target: Target) -> Record:
    with _lock:
        _records.append((record, target))
    return record


def new_report(target: Target) -> GraphReport:
    with _lock:
        return keep(GraphReport(next(_numbers)), target)


def publish(target: Target, news: str) -> None:
    """Log and print what is new, or write the file again."""
    log.info(news)
    if target == "stderr":
        print(news, file=sys.stderr)
    refresh(target)


def publish_profile(target: Target) -> None:
    """A profile covers all graphs of the process, and so does the report around it."""
    report = current_report()
    if isinstance(target, Path):
        write_file(
            _files_of_profiles.setdefault(target, _for_this_rank(target)), report.render(suffix_of(target))
        )
    elif report.profile:
        print(report.summary, report.profile, sep="\n\n", file=sys.stderr)


def refresh(target: Target) -> None:
    """Write the file again, with all that belongs in it."""
    if isinstance(target, Path):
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
    if any(destination == target for _, destination in _records):
        write_file(_files[target], _report(lambda each: each == target).render(suffix_of(target)))


@atexit.register
def write_final_reports() -> None:
    """Calls and replays of CUDA graphs are counted all along. On stderr, the summary can only come last."""
    with _lock:
        for target, file in _files.items():
            if os.path.exists(file):
                _write_report(target)
        if any(target == "stderr" for _, target in _records):
            print(_report(lambda each: each == "stderr").summary, file=sys.stderr)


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
