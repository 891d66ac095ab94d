"""The `fusionbackend` command."""

import argparse
import importlib.metadata
import os
import platform
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from fusionbackend.compiling.cache import MOST_BYTES, DiskCache, cache_in
from fusionbackend.errors import FusionBackendError
from fusionbackend.executors import EXECUTORS
from fusionbackend.options import PREFIX, read_options
from fusionbackend.reporting.document import Report, cause_of
from fusionbackend.reporting.output import reports
from fusionbackend.reporting.text import one_line

_PACKAGES = ("fusionbackend", "torch", "triton", "nvidia-cudnn-frontend", "transformers")


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _print(text: str) -> None:
    """Names and paths may hold characters that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _trial(name: str) -> str | None:
    """Why an executor that is installed fails on a small function."""

    def function(x: torch.Tensor) -> torch.Tensor:
        return F.scaled_dot_product_attention(x, x, x) * 2

    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    x = torch.randn(1, 2, 64, 64, device=device).to(dtype)
    options: dict[str, Any] = {"executors": name, "strict": True, "disable": False}
    try:
        compiled = torch.compile(function, backend="fusionbackend", options=options)
        torch.testing.assert_close(compiled(x), function(x), rtol=0.05, atol=0.05)
    except Exception as error:
        return one_line(str(error).strip())[:300]
    passes = [each for subgraph in reports()[-1].subgraphs for each in subgraph.passes]
    declined = [why for each in passes for why in each.declined]
    return None if any(each.launches(name) for each in passes) else "; ".join(declined) or "it took no work"


def doctor(_: argparse.Namespace) -> int:
    print(f"python: {platform.python_version()}")
    for package in _PACKAGES:
        print(f"{package}: {_version(package)}")
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    names = [
        f"{card.name} (sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB)" for card in cards
    ]
    print(f"GPU: {', '.join(names) or 'none'}; torch is built for CUDA {torch.version.cuda}")
    for variable in sorted(name for name in os.environ if name.startswith(PREFIX.rstrip("_"))):
        _print(one_line(f"{variable}={os.environ[variable]}"))
    cache, broken = cache_in(read_options().cache_dir), False
    for name, kind in EXECUTORS.items():
        if why := kind(cache).unavailable():
            print(f"executor {name}: not available: {why}")
        else:
            why = _trial(name)
            print(f"executor {name}: {f'FAILS: {why}' if why else 'works'}")
            broken |= why is not None
    return int(broken)


def report(arguments: argparse.Namespace) -> int:
    loaded = Report.load(arguments.file)
    output = arguments.output
    if output is None:
        _print(str(loaded))
    elif os.path.exists(output) and output.samefile(arguments.file):
        raise FusionBackendError("the output would replace the report that is being read")
    else:
        try:
            loaded.save(output)
        except (OSError, ValueError) as error:
            raise FusionBackendError(f"cannot write {output}: {cause_of(error)}") from None
    return 0


def cache(arguments: argparse.Namespace) -> int:
    folder = read_options().cache_dir
    entries = DiskCache(folder).entries()
    mebibytes = sum(size for _, size, _ in entries) / 2**20
    if arguments.action == "clear":
        for _, _, path in entries:
            path.unlink(missing_ok=True)
        _print(f"{folder}: removed {len(entries)} entries, {mebibytes:.1f} MiB")
    else:
        _print(f"{folder}: {len(entries)} entries, {mebibytes:.1f} of at most {MOST_BYTES >> 20} MiB")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="fusionbackend", description="Tools for the fusionbackend compiler."
    )
    commands = parser.add_subparsers(required=True, metavar="{doctor,report,cache}")
    commands.add_parser("doctor", help="show versions, the GPU, and which executors work").set_defaults(
        run=doctor
    )
    reader = commands.add_parser("report", help="print a JSON report, or convert it")
    reader.add_argument("file", type=Path)
    reader.add_argument(
        "-o", "--output", type=Path, help="write it to this .txt, .json or .html file instead"
    )
    reader.set_defaults(run=report)
    keeper = commands.add_parser("cache", help="show or empty the disk cache")
    keeper.add_argument("action", choices=["info", "clear"])
    keeper.set_defaults(run=cache)
    arguments = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            return arguments.run(arguments)
    except (FusionBackendError, OSError) as error:
        print(one_line(f"fusionbackend: {error}"), file=sys.stderr)
        return 1
