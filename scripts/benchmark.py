"""Times fusionbackend against eager, Inductor, and Thunder and Liger where they are installed.

Each backend gets its own process and empty caches. They compile at the same time, are checked
against eager, and are then timed one at a time in alternating rounds.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from benchmarking import backends, catalog, table, worker
from benchmarking.table import Row
from benchmarking.workloads import WORKLOADS


class Contender:
    """A worker process and its results. After a failure it ignores further requests."""

    def __init__(self, workload: str, backend: str, arguments: argparse.Namespace, caches: str) -> None:
        self.row: Row = {"workload": workload, "backend": backend}
        self.times: list[float] = []
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        cache = str(Path(caches, workload, backend))
        setup = worker.Setup(workload, backend, arguments.tiny, strict=not arguments.allow_fallbacks)
        self._process = context.Process(target=worker.serve, args=(theirs, setup, cache))
        self._process.start()
        theirs.close()

    def send(self, *request: Any) -> None:
        if "failure" not in self.row:
            try:
                self._connection.send(request)
            except OSError:
                self.receive(0)

    def receive(self, seconds: float) -> Any:
        if "failure" in self.row:
            return None
        try:
            ok, result = (
                self._connection.recv() if self._connection.poll(seconds) else (False, "ran out of time")
            )
        except (EOFError, OSError):
            ok, result = False, "the process died"
        if not ok:
            self.row["failure"] = result
            self._process.kill()
        elif isinstance(result, dict):
            self.row |= result
        return result if ok else None

    def ask(self, seconds: float, *request: Any) -> Any:
        self.send(*request)
        return self.receive(seconds)

    def dismiss(self) -> None:
        self._connection.close()

    def close(self) -> None:
        self.dismiss()
        self._process.join(5)
        self._process.kill()


def measure(
    runs: list[tuple[str, list[str]]], arguments: argparse.Namespace, caches: str
) -> Iterator[list[Row]]:
    """Yields each workload's rows as soon as it has them."""
    groups = [[Contender(workload, name, arguments, caches) for name in names] for workload, names in runs]
    everyone = [contender for group in groups for contender in group]
    try:
        # Eager has nothing to compile, so it does not compete for memory meanwhile.
        for is_eager in (False, True):
            deadline = time.monotonic() + arguments.deadline
            starting = [each for each in everyone if (each.row["backend"] == "eager") == is_eager]
            for contender in starting:
                contender.send("first_step")
                if is_eager:
                    contender.receive(arguments.deadline)
            for contender in [] if is_eager else starting:
                contender.receive(max(deadline - time.monotonic(), 0))
        for group in groups:
            _time_group(group, arguments)
            yield [contender.row for contender in group]
    finally:
        for contender in everyone:
            contender.close()


def _time_group(group: list[Contender], arguments: argparse.Namespace) -> None:
    for contender in group:
        if arguments.check and contender.row["backend"] != "eager":
            contender.ask(arguments.deadline, "check")
    for _ in range(arguments.rounds):
        for contender in group:
            contender.times.append(contender.ask(arguments.deadline, "time", arguments.steps))
    for contender in group:
        contender.ask(arguments.deadline, "profile")
        if backends.is_ours(contender.row["backend"]):
            contender.ask(arguments.deadline, "coverage")
        if "failure" not in contender.row:
            contender.row["step_ms"] = statistics.median(contender.times)
        print(table.format_row(contender.row), flush=True)
        contender.dismiss()


def measure_warm_start(rows: list[Row], arguments: argparse.Namespace, caches: str) -> None:
    """Time the first step again in new processes: ours with its cache filled, and Dynamo's alone."""
    keys = {"fusionbackend": "warm_first_step_s", "dynamo": "dynamo_first_step_s"}
    ours = [row for row in rows if row["backend"] == "fusionbackend" and "failure" not in row]
    pairs = [(row, Contender(row["workload"], name, arguments, caches)) for row in ours for name in keys]
    for _, contender in pairs:
        contender.send("first_step")
    for row, contender in pairs:
        contender.receive(arguments.deadline)
        row[keys[contender.row["backend"]]] = contender.row.get("first_step_s", float("nan"))
        contender.dismiss()
    for _, contender in pairs:
        contender.close()
    for row in ours:
        warm, alone = (row[key] for key in keys.values())
        print(
            f"{row['workload']:<24}first step with a warm cache {warm:.1f} s, with Dynamo alone {alone:.1f} s"
        )


def _backend(name: str) -> str:
    if name not in backends.NAMES and not name.startswith("fusionbackend:"):
        raise argparse.ArgumentTypeError(f"choose from {', '.join(backends.NAMES)}")
    return name


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _save(rows: list[Row], path: Path | None) -> None:
    if path:
        path.write_text(json.dumps(rows, indent=2))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=[*catalog.GROUPS, *catalog.EVERYTHING],
        default=list(WORKLOADS),
        metavar="NAME",
        help=f"the groups {', '.join(catalog.GROUPS)}, or from {', '.join(catalog.EVERYTHING)}",
    )
    parser.add_argument(
        "--backends",
        nargs="+",
        type=_backend,
        default=list(backends.NAMES),
        help=f"from {', '.join(backends.NAMES)}; fusionbackend:a+b picks executors, "
        "and fusionbackend:a=b sets a switch",
    )
    parser.add_argument("--rounds", type=_positive, default=3)
    parser.add_argument("--steps", type=_positive, default=8, help="steps in a round")
    parser.add_argument(
        "--together", type=_positive, default=1, help="workloads that compile at the same time"
    )
    parser.add_argument("--deadline", type=_positive, default=300, help="seconds allowed for compiling")
    parser.add_argument(
        "--tiny", action="store_true", help="shrink the work, to try the script without a GPU"
    )
    parser.add_argument("--warm", action="store_true", help="also time the first step with a warm cache")
    parser.add_argument("--no-check", dest="check", action="store_false", help="skip the accuracy check")
    parser.add_argument(
        "--allow-fallbacks", action="store_true", help="count fallbacks, where strict mode fails on the first"
    )
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    arguments = parser.parse_args()
    if not worker.ON_GPU and not arguments.tiny:
        parser.error("the workloads need a CUDA GPU; pass --tiny to try the script on the CPU")

    print(f"torch {torch.__version__} on {torch.cuda.get_device_name() if worker.ON_GPU else 'the CPU'}")
    plan, left_out = catalog.plan(arguments.workloads, arguments.backends)
    print(*left_out, table.HEADER, sep="\n", flush=True)
    runs = list(plan.items())
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as caches:
        for start in range(0, len(runs), arguments.together):
            for group in measure(runs[start : start + arguments.together], arguments, caches):
                rows += group
                for row in group:
                    if gains := table.gains(row, rows):
                        row["gains"] = gains
                        print(table.format_gains(row), flush=True)
                _save(rows, arguments.json)
        if arguments.warm:
            measure_warm_start(rows, arguments, caches)
            _save(rows, arguments.json)
    return any(table.is_wrong(row) for row in rows if backends.is_ours(row["backend"]))


if __name__ == "__main__":
    sys.exit(main())
