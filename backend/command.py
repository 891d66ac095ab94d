"""The `fusionbackend` command."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from fusionbackend.compiling.cache import MOST_BYTES, DiskCache
from fusionbackend.doctor import FAILS, examine, machine
from fusionbackend.errors import FusionBackendError
from fusionbackend.options import read_options
from fusionbackend.reporting.document import Report, cause_of
from fusionbackend.reporting.text import one_line


def _print(text: str) -> None:
    """Names and paths may hold characters that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def doctor(_: argparse.Namespace) -> int:
    for line in machine():
        _print(one_line(line))
    is_broken = False
    for subject, state, why, mend in examine():
        _print(one_line(f"{subject}: {state}" + f": {why}" * bool(why)))
        if mend:
            _print(one_line(f"  to mend it: {mend}"))
        is_broken |= state == FAILS
    return int(is_broken)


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
    commands.add_parser(
        "doctor", help="try each executor and fast path, and say how to mend it"
    ).set_defaults(run=doctor)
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
