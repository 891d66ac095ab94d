"""Times fusionbackend against eager, Inductor, and Thunder and Liger where they are installed.

Each backend gets its own process and empty caches. They compile at the same time, are checked
against eager, and are then timed one at a time in alternating rounds. Other workloads are
paused meanwhile.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

import torch
from benchmarking import backends, catalog, table, worker
from benchmarking.contenders import Contender, paused
from benchmarking.table import Row
from benchmarking.workloads import WORKLOADS

_POLL_SECONDS = 0.1


def _start(workload: str, backend: str, arguments: argparse.Namespace, caches: str) -> Contender:
    setup = worker.Setup(workload, backend, arguments.tiny, strict=not arguments.allow_fallbacks)
    contender = Contender(setup, caches)
    # Eager has nothing to compile, so it does not compete for memory meanwhile.
    if backend != "eager":
        contender.send("first_step")
    return contender


def measure(runs: dict[str, list[str]], arguments: argparse.Namespace, caches: str) -> Iterator[list[Row]]:
    """Yields each workload's rows as soon as it has them. The next workload then takes its place."""
    waiting = deque(runs.items())
    groups: list[list[Contender]] = []
    with ExitStack() as cleanup:
        while waiting or groups:
            while waiting and len(groups) < arguments.together:
                workload, names = waiting.popleft()
                groups.append([_start(workload, name, arguments, caches) for name in names])
                for contender in groups[-1]:
                    cleanup.callback(contender.close)
            ready = [group for group in groups if all(each.is_idle(arguments.deadline) for each in group)]
            if not ready:
                time.sleep(_POLL_SECONDS)
                continue
            groups.remove(ready[0])
            with paused(chain.from_iterable(groups)):
                _time_group(ready[0], arguments)
            yield [contender.row for contender in ready[0]]


def _time_group(group: list[Contender], arguments: argparse.Namespace) -> None:
    for contender in group:
        if contender.row["backend"] == "eager":
            contender.ask(arguments.deadline, "first_step")
        elif arguments.check:
            contender.ask(arguments.deadline, "check")
    for _ in range(arguments.rounds):
        for contender in group:
            steps = arguments.steps or catalog.steps_in_a_round(contender.row["workload"])
            contender.times.append(contender.ask(arguments.deadline, "time", steps))
    for contender in group:
        contender.ask(arguments.deadline, "profile")
        if backends.is_ours(contender.row["backend"]):
            contender.ask(arguments.deadline, "coverage")
        if "failure" not in contender.row:
            contender.row["step_ms"] = statistics.median(contender.times)
            contender.row["step_ms_by_round"] = contender.times
        print(table.format_row(contender.row), flush=True)
        contender.dismiss()


def measure_warm_start(rows: list[Row], arguments: argparse.Namespace, caches: str) -> None:
    """Time the first step again in new processes: ours with its cache filled, and Dynamo's alone."""
    keys = {"fusionbackend": "warm_first_step_s", "dynamo": "dynamo_first_step_s"}
    for row in (row for row in rows if row["backend"] == "fusionbackend" and "failure" not in row):
        for contender in [_start(row["workload"], name, arguments, caches) for name in keys]:
            contender.receive(arguments.deadline)
            row[keys[contender.row["backend"]]] = contender.row.get("first_step_s", float("nan"))
            contender.close()
        warm, alone = (row[key] for key in keys.values())
        text = f"first step with a warm cache {warm:.1f} s, with Dynamo alone {alone:.1f} s"
        print(table.line(row["workload"], row["backend"], text))


def _backend(name: str) -> str:
    if name not in (*backends.NAMES, catalog.PEER) and not name.startswith("fusionbackend:"):
        raise argparse.ArgumentTypeError(f"choose from {', '.join(backends.NAMES)}, {catalog.PEER}")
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
        f"fusionbackend:a=b sets a switch, and {catalog.PEER} is the workload's usual fastest peer",
    )
    parser.add_argument("--rounds", type=_positive, default=3)
    parser.add_argument("--steps", type=_positive, help="steps in a round; by default 8 for most workloads")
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
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as caches:
        for group in measure(plan, arguments, caches):
            rows = sorted(rows + group, key=lambda row: list(plan).index(row["workload"]))
            # A workload can be ready before the one whose peers it shares.
            for row in (row for row in rows if "gains" not in row):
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
