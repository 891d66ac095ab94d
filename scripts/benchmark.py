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
from pathlib import Path
from typing import Any

import torch
from benchmarking import backends, worker
from benchmarking.workloads import VARIANTS, WORKLOADS

COLUMNS = {
    "step_ms": "step ms",
    "gpu_ms": "GPU ms",
    **{kind: kind for kind in worker.KERNEL_KINDS},
    "launches": "launches",
    "peak_gib": "peak GiB",
    "reserved_gib": "reserved",
    "first_step_s": "first s",
    "error_ratio": "error",
}


class Contender:
    """A worker process and its results. After a failure it ignores further requests."""

    def __init__(self, workload: str, backend: str, tiny: bool, caches: str) -> None:
        self.row: dict[str, Any] = {"workload": workload, "backend": backend}
        self.times: list[float] = []
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        cache = str(Path(caches, workload, backend))
        self._process = context.Process(target=worker.serve, args=(theirs, workload, backend, tiny, cache))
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


def is_inaccurate(row: dict[str, Any]) -> bool:
    return bool(row.get("error_ratio", 0) > 2)


def format_row(row: dict[str, Any]) -> str:
    start = f"{row['workload']:<21}{row['backend']:<22}"
    if "failure" in row:
        return f"{start}FAILED: {row['failure']}"
    values = [(row | row.get("gpu_ms_by_kind", {})).get(key) for key in COLUMNS]
    cells = [
        "-" if v is None else str(v) if isinstance(v, int) else f"{v:.3f}" if v < 10 else f"{v:.1f}"
        for v in values
    ]
    return start + "".join(f"{cell:>10}" for cell in cells) + "  INACCURATE" * is_inaccurate(row)


def measure(workloads: list[str], arguments: argparse.Namespace, caches: str) -> list[dict[str, Any]]:
    groups: list[list[Contender]] = []
    for workload in workloads:
        skipped = {
            name: backends.why_not(name, (WORKLOADS | VARIANTS)[workload]) for name in arguments.backends
        }
        groups.append(
            [Contender(workload, name, arguments.tiny, caches) for name, why in skipped.items() if not why]
        )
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
    finally:
        for contender in everyone:
            contender.close()
    return [contender.row for contender in everyone]


def _time_group(group: list[Contender], arguments: argparse.Namespace) -> None:
    for contender in group:
        if contender.row["backend"] != "eager":
            contender.ask(arguments.deadline, "check")
    for _ in range(arguments.rounds):
        for contender in group:
            contender.times.append(contender.ask(arguments.deadline, "time", arguments.steps))
    for contender in group:
        contender.ask(arguments.deadline, "profile")
        if "failure" not in contender.row:
            contender.row["step_ms"] = statistics.median(contender.times)
        print(format_row(contender.row), flush=True)
        contender.dismiss()


def measure_warm_start(rows: list[dict[str, Any]], arguments: argparse.Namespace, caches: str) -> None:
    """Time the first step again in new processes: ours with its cache filled, and Dynamo's alone."""
    keys = {"fusionbackend": "warm_first_step_s", "dynamo": "dynamo_first_step_s"}
    ours = [row for row in rows if row["backend"] == "fusionbackend" and "failure" not in row]
    pairs = [(row, Contender(row["workload"], name, arguments.tiny, caches)) for row in ours for name in keys]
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
            f"{row['workload']:<21}first step with a warm cache {warm:.1f} s, with Dynamo alone {alone:.1f} s"
        )


def _backend(name: str) -> str:
    if name not in backends.NAMES and not name.startswith("fusionbackend:"):
        raise argparse.ArgumentTypeError(f"choose from {', '.join(backends.NAMES)}")
    return name


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _save(rows: list[dict[str, Any]], path: Path | None) -> None:
    if path:
        path.write_text(json.dumps(rows, indent=2))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=[*WORKLOADS, *VARIANTS], default=list(WORKLOADS))
    parser.add_argument(
        "--backends",
        nargs="+",
        type=_backend,
        default=list(backends.NAMES),
        help=f"from {', '.join(backends.NAMES)}; fusionbackend:a+b picks executors",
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
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    arguments = parser.parse_args()
    if not worker.ON_GPU and not arguments.tiny:
        parser.error("the workloads need a CUDA GPU; pass --tiny to try the script on the CPU")

    print(f"torch {torch.__version__} on {torch.cuda.get_device_name() if worker.ON_GPU else 'the CPU'}")
    for name in arguments.backends:
        if backends.why_not(name, WORKLOADS["qwen2-1.5b"]):
            print(f"{name} is not installed")
    print(
        f"{'workload':<21}{'backend':<22}" + "".join(f"{title:>10}" for title in COLUMNS.values()), flush=True
    )
    rows: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as caches:
        for start in range(0, len(arguments.workloads), arguments.together):
            rows += measure(arguments.workloads[start : start + arguments.together], arguments, caches)
            _save(rows, arguments.json)
        if arguments.warm:
            measure_warm_start(rows, arguments, caches)
            _save(rows, arguments.json)
    ours = [row for row in rows if row["backend"].startswith("fusionbackend")]
    return any("failure" in row or is_inaccurate(row) for row in ours)


if __name__ == "__main__":
    sys.exit(main())
