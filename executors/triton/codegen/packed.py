"""The source of one kernel that does the work of many. It grows with their kinds, and not their number.

Its first parameter is a table of 64-bit entries, passed by value: the count of members, a header for each,
their numbers, and their pointers. A program finds its member by bisection, and runs the branch of its kind.
"""

import itertools
import math
import textwrap
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from fusionbackend.executors.triton.codegen.body import Body
from fusionbackend.executors.triton.codegen.expressions import host_type, triton_type
from fusionbackend.executors.triton.codegen.loops import LoopPrinter
from fusionbackend.executors.triton.codegen.schedule import PACKED_WARPS, Schedule
from fusionbackend.executors.triton.codegen.source import KernelCode, KernelSource
from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.symbolic.sizes import Size, from_terms, of_atom, terms_of

# With the other parameters and two that Triton adds, they fit the 4 KB that every card and driver allow.
MOST_ENTRIES, MOST_SCALARS = 480, 24
# A launch copies its whole table, so few members get a short one.
_FEW_ENTRIES = 64
# A header holds its member's first program, and above that its kind and where its numbers and pointers start.
_KIND, _NUMBERS, _POINTERS, _FIELD = 32, 41, 50, 511


class _MemberPrinter(LoopPrinter):
    """Leaves lengths, strides and offsets to the table, so that tensors of any size share a branch."""

    def __init__(self, body: Body, schedule: Schedule) -> None:
        super().__init__(body, schedule)
        is_flat = schedule.domain.rows == 1 and schedule.column_block > 1 and not schedule.looped
        self.cuts_rows |= is_flat
        self.masks_columns |= is_flat or schedule.looped

    def start_program(self) -> None:
        """The pack has done so."""

    def index(self, index: Size, shifts: bool = False) -> str:
        text = ""
        for atoms, factor in terms_of(index):
            factors = [self.passed("c", abs(factor))] if abs(factor) > 1 else []
            factors += [super().index(from_terms([(atoms, 1)]), shifts)] if atoms else []
            text += (" - " if factor < 0 else " + ") + ("*".join(factors) or "1")
        return text.removeprefix(" + ").strip() or "0"

    def grouped(self, index: Size, shifts: bool = False) -> str:
        """A divisor stays a constant, which is much faster to divide by."""
        return str(index) if isinstance(index, int) else super().grouped(index, shifts)


class Member:
    """One kernel as a branch of a pack. Those of one `kind` differ only in their entries of the table."""

    def __init__(self, body: Body, schedule: Schedule) -> None:
        printer = _MemberPrinter(body, schedule)
        printer.print()
        self.body, self.programs, self.buffers = body, schedule.programs, list(printer.pointers)
        # Its names for what is passed beside the table.
        self.scalars: dict[Size | Value, str] = {of_atom(atom): name for atom, name in printer.sizes.items()}
        self.scalars.update(printer.host_scalars.items())
        self.aligned_sizes: list[Size] = [
            of_atom(atom) for atom in printer.aligned_sizes if atom in printer.sizes
        ]
        self.extents = [*body.extents, *map(of_atom, printer.sizes), *(x for _, x in printer.numbers)]
        # A number is stored without its small factors of 2, so that Triton sees them and keeps its vectors.
        self.numbers: list[int] = []
        lines = []
        for position, ((_, number), name) in enumerate(printer.numbers.items()):
            factor = math.gcd(number, 16) if number else 1
            self.numbers.append(number // factor)
            lines.append(f"{name} = fb.entry(table, numbers + {position}, READ).to(INDEX) * {factor}")
        for position, (buffer, name) in enumerate(printer.pointers.items()):
            entry = f"fb.entry(table, pointers + {position}, READ)"
            lines.append(f"{name} = fb.pointer({entry}, {triton_type(buffer.dtype)}, ALIGNED)")
        self.text = "\n".join([*(f"    {line}" for line in lines), *printer.lines])
        self.kind: Hashable = (self.text, *self.scalars)
        self.entries = 1 + len(self.numbers) + len(self.buffers)


@dataclass
class PackedSource(KernelSource):
    # The table's entries before the pointers.
    numbers: list[Size]


def write_pack(name: str, members: Sequence[Member]) -> PackedSource:
    kinds = {member.kind: member for member in sorted(members, key=lambda member: member.text)}
    scalars = list({scalar: None for member in kinds.values() for scalar in member.scalars})
    sizes = [scalar for scalar in scalars if not isinstance(scalar, Value)]
    host_scalars = [scalar for scalar in scalars if isinstance(scalar, Value)]
    passed: list[Size | Value] = [*sizes, *host_scalars]
    names = {scalar: f"s{position}" for position, scalar in enumerate(passed)}
    lines = [
        "    header = fb.header_of(table, tl.program_id(0), READ)",
        "    program = (tl.program_id(0) - header.to(tl.int32)).to(INDEX)",
        *(
            f"    {field} = (header >> {shift}).to(tl.int32) & {_FIELD}"
            for field, shift in (("kind", _KIND), ("numbers", _NUMBERS), ("pointers", _POINTERS))
        ),
    ]
    for number, member in enumerate(kinds.values()):
        branch = "\n".join([*(f"    {own} = {names[x]}" for x, own in member.scalars.items()), member.text])
        is_alone = len(kinds) == 1
        lines.append(branch if is_alone else f"    if kind == {number}:\n{textwrap.indent(branch, '    ')}")

    numbers, programs = _table(members, list(kinds))
    buffers = [buffer for member in members for buffer in member.buffers]
    aligned = list({size: None for member in kinds.values() for size in member.aligned_sizes})
    parameters = [(names[x], host_type(x) if isinstance(x, Value) else "index") for x in passed]
    code = KernelCode(
        (("table", "i64"), *parameters),
        "\n".join(lines),
        PACKED_WARPS,
        tuple(map(names.__getitem__, aligned)),
        vectorised=True,
        stages=None,
        table_entries=_FEW_ENTRIES if len(numbers) + len(buffers) <= _FEW_ENTRIES else MOST_ENTRIES,
    )
    extents = list({extent: None for member in members for extent in member.extents})
    return PackedSource(name, code, programs, buffers, sizes, host_scalars, aligned, extents, numbers)


def _table(members: Sequence[Member], kinds: Sequence[Hashable]) -> tuple[list[Size], Size]:
    """The entries before the pointers, and the count of programs."""
    *firsts, programs = itertools.accumulate((member.programs for member in members), initial=0)
    *numbers, end = itertools.accumulate((len(x.numbers) for x in members), initial=1 + len(members))
    pointers = itertools.accumulate((len(member.buffers) for member in members), initial=end)
    headers = [
        first + (kinds.index(member.kind) << _KIND | number << _NUMBERS | pointer << _POINTERS)
        for member, first, number, pointer in zip(members, firsts, numbers, pointers)
    ]
    return [len(members), *headers, *(number for member in members for number in member.numbers)], programs
