"""The rows of results as text, and the gains that follow from them."""

from typing import Any

from benchmarking import backends
from benchmarking.catalog import SAME_PEERS
from benchmarking.worker import KERNEL_KINDS
from fusionbackend.debugging.accuracy import MAX_ERROR_RATIO

Row = dict[str, Any]

_COLUMNS = {
    "step_ms": "step ms",
    "gpu_ms": "GPU ms",
    **{kind: kind for kind in KERNEL_KINDS},
    "launches": "launches",
    "peak_gib": "peak GiB",
    "reserved_gib": "reserved",
    "first_step_s": "first s",
    "error_ratio": "error",
    "fallbacks": "fallbacks",
}


def line(workload: str, backend: str, text: str) -> str:
    return f"{workload:<24} {backend:<21} {text}"


HEADER = line("workload", "backend", "".join(f"{title:>10}" for title in _COLUMNS.values()))


def _is_inaccurate(row: Row) -> bool:
    return bool(row.get("error_ratio", 0) > MAX_ERROR_RATIO)


def is_wrong(row: Row) -> bool:
    return "failure" in row or "check_failure" in row or _is_inaccurate(row)


def format_row(row: Row) -> str:
    if "failure" in row:
        return line(row["workload"], row["backend"], f"FAILED: {row['failure']}")
    values = [(row | row.get("gpu_ms_by_kind", {})).get(key) for key in _COLUMNS]
    cells = [
        "-" if v is None else str(v) if isinstance(v, int) else f"{v:.3f}" if v < 10 else f"{v:.1f}"
        for v in values
    ]
    note = f"  UNCHECKED: {row['check_failure']}" if "check_failure" in row else ""
    text = "".join(f"{cell:>10}" for cell in cells) + "  INACCURATE" * _is_inaccurate(row) + note
    return line(row["workload"], row["backend"], text)


def gains(ours: Row, rows: list[Row]) -> dict[str, float]:
    """A peer's time divided by ours: for the fastest of the same precision, and for the one in float8."""
    if "step_ms" not in ours or not backends.is_ours(ours["backend"]):
        return {}
    workloads = (ours["workload"], SAME_PEERS.get(ours["workload"]))
    peers = [row for row in rows if row["workload"] in workloads and not backends.is_ours(row["backend"])]
    peers = sorted((row for row in peers if "step_ms" in row), key=lambda row: row["step_ms"])
    level = [row for row in peers if row["backend"] != backends.FLOAT8]
    float8 = [row for row in peers if row["backend"] == backends.FLOAT8]
    return {row["backend"]: row["step_ms"] / ours["step_ms"] for row in level[:1] + float8}


def format_gains(row: Row) -> str:
    text = ", ".join(f"{gain:.2f} over {peer}" for peer, gain in row["gains"].items())
    return line(row["workload"], row["backend"], f"gain {text}")
