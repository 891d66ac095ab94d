"""Prints terms as Triton statements, inside whatever loops a subclass gives them."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Sequence

import torch

from fusionbackend.executors.triton.codegen.formulas import formula
from fusionbackend.executors.triton.codegen.source import KernelCode, KernelSource
from fusionbackend.executors.triton.codegen.terms import COLUMN, REDUCTIONS, ROW, Term, Terms
from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.ir.dtypes import DTYPES, FLOAT8, LOW_PRECISION
from fusionbackend.lowering.symbolic.arithmetic import nonnegative
from fusionbackend.lowering.symbolic.sizes import Atom, Size, as_atom, of_atom, render, terms_of


def triton_type(dtype: torch.dtype) -> str:
    return f"tl.{DTYPES[dtype].triton}"


def _parameter_type(dtype: torch.dtype) -> str:
    name = DTYPES[dtype].triton
    return name.replace("bfloat", "bf").replace("float", "fp").replace("uint", "u").replace("int", "i")


def host_type(scalar: Value) -> str:
    return "fp64" if scalar.dtype.is_floating_point else "i64"


def _number(value: float) -> str:
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value)


def constant(value: float, dtype: torch.dtype) -> str:
    if dtype in LOW_PRECISION:
        return f"{constant(value, torch.float32)}.to({triton_type(dtype)})"
    if dtype in FLOAT8:
        byte = torch.tensor(value, device="cpu").to(dtype).view(torch.uint8).item()
        return f"{constant(byte, torch.uint8)}.to({triton_type(dtype)}, bitcast=True)"
    if value == 0 and math.copysign(1, value) < 0:  # Triton turns every zero into +0.
        bits = torch.int64 if dtype is torch.float64 else torch.int32
        return f"{constant(torch.iinfo(bits).min, bits)}.to({triton_type(dtype)}, bitcast=True)"
    return f"tl.full([], {_number(value)}, {triton_type(dtype)})"


@functools.cache
def _overflow_limit(dtype: torch.dtype) -> float | None:
    """The largest float32 that eager casts to a finite number. None if this torch saturates instead."""
    top = torch.tensor([torch.finfo(dtype).max], device="cpu")
    below = (top.to(dtype).view(torch.uint8) - 1).view(dtype).float()
    tie = top + (top - below) / 2
    tries = torch.cat([2 * tie, tie, tie.nextafter(top)])
    is_finite = tries.to(dtype).float().isfinite()
    return None if is_finite[0] else tries[is_finite][0].item()


class ExpressionPrinter:
    """A subclass prints the loops. It defines the coordinates, and `row_mask` and `column_mask` for them."""

    def __init__(self, terms: Terms, masks_rows: bool, masks_columns: bool) -> None:
        """The flags say whether a tile can reach past the last row, or past the last column."""
        self.masks_rows, self.masks_columns = masks_rows, masks_columns
        self.terms = terms
        self.lines: list[str] = []
        self.names: dict[Term, str] = {}
        self.pointers: dict[Value, str] = {}
        self.sizes: dict[Atom, str] = {}
        self.host_scalars: dict[Value, str] = {}
        # Constants that are passed, so that kernels which differ only in them are compiled once.
        self.numbers: dict[tuple[str, int], str] = {}
        self.aligned_sizes: dict[Atom, None] = {}
        self.has_descriptors = False
        # Set while nothing that is read or written will be needed again soon.
        self.is_streaming = False
        self._count = 0
        self._depth = 1

    def edge_masks(self, access: Term) -> list[str]:
        """The conditions that keep an access within the domain."""
        rows, columns = access.on_rows and self.masks_rows, access.on_columns and self.masks_columns
        return ["row_mask"] * rows + ["column_mask"] * columns

    def reduction(self, term: Term) -> str:
        raise NotImplementedError("this kernel only maps coordinates")

    def source(
        self,
        name: str,
        programs: Size,
        extents: Iterable[Size],
        warps: int,
        vectorised: bool,
        stages: int | None,
        registers: int | None = None,
    ) -> KernelSource:
        parameters = [(name, f"*{_parameter_type(buffer.dtype)}") for buffer, name in self.pointers.items()]
        parameters += [(name, "index") for name in (*self.sizes.values(), *self.numbers.values())]
        parameters += [(name, host_type(value)) for value, name in self.host_scalars.items()]
        aligned = [atom for atom in self.aligned_sizes if atom in self.sizes]
        alignment_sizes = tuple(map(self.sizes.__getitem__, aligned))
        settings = (vectorised, stages, registers, self.has_descriptors)
        code = KernelCode(tuple(parameters), "\n".join(self.lines), warps, alignment_sizes, *settings)
        sizes: list[Size] = list(map(of_atom, self.sizes))
        numbers = [number for _, number in self.numbers]
        arguments = list(self.pointers), [*sizes, *numbers], list(self.host_scalars)
        return KernelSource(name, code, programs, *arguments, list(map(of_atom, aligned)), [*extents, *sizes])

    def loop(self, over: str) -> contextlib.AbstractContextManager[None]:
        return self.block(f"for start in {over}")

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        outside = dict(self.names)
        self.line(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1
        self.names = outside

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def fresh(self, expression: str) -> str:
        self._count += 1
        self.line(f"v{self._count} = {expression}")
        return f"v{self._count}"

    def define(self, terms: Iterable[Term]) -> None:
        """Loads that wait for nothing go first, so that they are all in flight together."""
        for term in sorted(terms, key=lambda term: not (term.op == "load" and not term.args)):
            if term not in self.names:
                self.names[term] = self.fresh(self._expression(term))

    def widening(self, address: Term, access: Term) -> str:
        """What to add to an address so that it has the shape of the access."""
        rows = f" + 0 * {ROW}" if access.on_rows and not address.on_rows else ""
        return rows + (f" + 0 * {COLUMN}" if access.on_columns and not address.on_columns else "")

    def mask(self, access: Term, guards: Sequence[Term] = ()) -> str:
        return " & ".join(self.edge_masks(access) + [self.names[guard] for guard in guards])

    def mask_argument(self, access: Term, guards: Sequence[Term] = ()) -> str:
        mask = self.mask(access, guards)
        return f", mask={mask}" if mask else ""

    def cache_argument(self, access: Term) -> str:
        return ', eviction_policy="evict_first"' * (
            self.is_streaming and access.on_rows and access.on_columns
        )

    def address(self, buffer: Value, offset: Size) -> str:
        pointer = self.pointers.setdefault(buffer, f"p{len(self.pointers)}")
        return pointer if offset == 0 else f"{pointer} + ({self.index(offset)})"

    def passed(self, role: str, number: int) -> str:
        return self.numbers.setdefault((role, number), f"{role}{len(self.numbers)}")

    def note_alignment(self, size: Size) -> None:
        for atoms, factor in terms_of(size):
            for atom in atoms:
                if not atom.is_index and factor % 8:
                    self.aligned_sizes[atom] = None
                elif atom.is_index and atom.op == "%":
                    self.note_alignment(atom.args[1])

    def index(self, index: Size, shifts: bool = False) -> str:
        def atom_text(atom: Atom) -> str:
            if not atom.is_index:
                return self.sizes.setdefault(atom, f"n{len(self.sizes)}")
            if atom.op == "symbol":
                indirect = self.terms.indirect.get(atom.text)
                return self.names[indirect] if indirect else atom.text
            a, b = (self.grouped(arg, shifts) for arg in atom.args)
            if shifts and atom.args[1] == 4:
                return f"({a} >> 2)" if atom.op == "//" else f"({a} & 3)"
            if nonnegative(atom.args[0]):
                return f"({a} {atom.op} {b})"
            return f"fb.floor_{'div' if atom.op == '//' else 'mod'}({a}, {b})"

        return render(index, atom_text)

    def grouped(self, index: Size, shifts: bool = False) -> str:
        text = self.index(index, shifts)
        return text if isinstance(index, int) or as_atom(index) else f"({text})"

    def _tensor(self, index: Size, shifts: bool = False) -> str:
        return f"tl.full([], {index}, INDEX)" if isinstance(index, int) else self.grouped(index, shifts)

    def _size_value(self, size: Size) -> str:
        """A size as a number. It can exceed every index, so it is worked out in 64 bits."""
        return render(size, lambda atom: f"{self.index(of_atom(atom))}.to(tl.int64)")

    def _expression(self, term: Term) -> str:
        args = [self.names[arg] for arg in term.args]
        match term.op:
            case "constant":
                return constant(term.data, term.dtype)
            case "index" if term.data.is_index:
                return f"{self.grouped(term.data)}.to(tl.int64)"
            case "index":
                return self._size_value(term.data)
            case "below" | "at_least":
                index, bound = term.data
                return f"{self._tensor(index)} {'<' if term.op == 'below' else '>='} {self.index(bound)}"
            case "load":
                return self._load(term)
            case "host":
                return self.host_scalars.setdefault(term.data, f"h{len(self.host_scalars)}")
            case "checked":
                return self._checked(term, args[0])
            case "uniform":
                block, word, stream = term.data
                position = f"{self._tensor(block, shifts=True)}, {self._tensor(word, shifts=True)}"
                return f"fb.uniform({args[0]}, {position}, {self.passed('stream', stream)})"
            case "item":
                return f"{args[0]}[{term.data}]"
            case "convert" if term.dtype is torch.bool:
                return f"{args[0]} != 0"
            case "convert" if term.dtype in FLOAT8 and (limit := _overflow_limit(term.dtype)):
                return f"fb.to_float8({args[0]}, {limit!r}, {triton_type(term.dtype)})"
            case "convert" | "saturate" if term.dtype in FLOAT8:
                return f"fb.saturate({args[0]}, {triton_type(term.dtype)})"
            case "convert":
                return f"{args[0]}.to({triton_type(term.dtype)})"
            case op if op in REDUCTIONS:
                return self.reduction(term)
        template = formula(term.op, term.args[-1].dtype)
        assert template, f"{term.op} was claimed but has no formula"
        return template.format(*args)

    def _load(self, term: Term) -> str:
        buffer, offset, guard_count = term.data
        if term.on_columns:
            self.note_alignment(offset)
        address = self.address(buffer, offset) + self.widening(self.terms.index(offset), term)
        mask = self.mask_argument(term, term.args[:guard_count])
        return f"tl.load({address}{mask}{self.cache_argument(term)})"

    def _checked(self, term: Term, index: str) -> str:
        """A bad index stops the kernel, and meanwhile reads as 0 so that no other memory is touched."""
        valid = self.fresh(f"({index} >= 0) & ({index} < {self.index(term.data)})")
        mask = self.mask(term, term.args[1:])
        self.line(f'tl.device_assert({f"{valid} | ~({mask})" if mask else valid}, "index out of range")')
        return f"tl.where({valid}, {index}, 0).to(INDEX)"
