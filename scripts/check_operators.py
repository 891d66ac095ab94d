"""Runs PyTorch's own operator samples through the backend, forward and backward, against eager.

Runs on the GPU if there is one. Exits with 1 if any result is wrong.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

import torch
from operators.judges import judge_all
from operators.page import coverage_page
from operators.verdicts import Outcome, Settings, entries

DTYPES = ["float32", "bfloat16", "float16", "float64", "int64", "int32", "int8", "uint8", "bool"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="operators to run; all by default")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES[:2])
    parser.add_argument("--samples", type=int, default=8, help="the most samples for each operator")
    parser.add_argument("--executors", default="cudnn,triton")
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--jobs", type=int, default=2, help="how many processes to use")
    parser.add_argument("--page", type=Path, help="write the coverage page here")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    settings = Settings(device, arguments.executors, max(arguments.samples, 1), arguments.dynamic)
    if unknown := set(arguments.names) - set(entries()):
        parser.error(f"torch has no samples for {', '.join(sorted(unknown))}")
    jobs = [
        (name, dtype)
        for name in arguments.names or entries()
        for dtype in (getattr(torch, each) for each in arguments.dtypes)
        if dtype in entries()[name].supported_dtypes(device)
    ]
    verdicts = []
    for verdict in judge_all(jobs, settings, max(arguments.jobs, 1)):
        verdicts.append(verdict)
        print(verdict, flush=True)
    print(dict(Counter(f"{verdict.dtype} {verdict.outcome.value}" for verdict in verdicts)))
    if arguments.page:
        arguments.page.write_text(coverage_page(verdicts, settings))
    return any(verdict.outcome is Outcome.WRONG for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main())
