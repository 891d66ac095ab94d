"""Prints a scheduled body as Triton source. Names are normalised, so equal kernels get equal text."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from fusionbackend.executors.triton.codegen.body import Body, Store
from fusionbackend.executors.triton.codegen.formulas import TYPE_NAMES, formula
from fusionbackend.executors.triton.codegen.schedule import STRIP_STAGES, Schedule
from fusionbackend.executors.triton.codegen.terms import COLUMN, REDUCTIONS, ROW, Term, reachable
from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION, highest, lowest
from fusionbackend.lowering.symbolic.arithmetic import exact_quotient, nonnegative
from fusionbackend.lowering.symbolic.sizes import Atom, Expr, Size, as_atom, hint, of_atom, render, terms_of

# Below this, 32-bit indices leave room for a last tile's overhang and for small offsets.
_NARROW_INDEX_LIMIT = 2**31 - 2**25


@dataclass(frozen=True)
class KernelCode:
    """All that compiling a kernel needs. Equal code is compiled once, whatever its name."""

    # Parameter names with Triton's types. Sizes have the type "index", which depends on the call.
    parameters: tuple[tuple[str, str], ...]
    body: str
    warps: int
    # The sizes whose divisibility by 16 decides whether accesses are vectorised.
    alignment_sizes: tuple[str, ...]
    vectorised: bool
    # How many rounds of its loop may be loading at once, if the card has the shared memory for that.
    stages: int | None

    def text(self, name: str) -> str:
        names = ", ".join(name for name, _ in self.parameters)
        stages = f", STAGES: tl.constexpr = {self.stages}" if self.stages else ""
        return f"@triton.jit\ndef {name}({names}, INDEX: tl.constexpr{stages}):\n{self.body}\n"


@dataclass
class KernelSource:
    """A kernel's code, and what one use of it passes for the parameters."""

    name: str
    code: KernelCode
    programs: Size
    buffers: list[Value]
    sizes: list[Size]
    host_scalars: list[Value]
    aligned_sizes: list[Size]
    extents: list[Size]

    def text(self) -> str:
        return self.code.text(self.name)

    def likely_traits(self) -> tuple[bool, ...]:
        """Whether indices need 64 bits, and then whether each of the alignment sizes divides by 16."""
        wide = max(abs(hint(size)) for size in self.extents) >= _NARROW_INDEX_LIMIT
        return (wide, *(hint(size) % 16 == 0 for size in self.aligned_sizes))

    def traits_source(self) -> str | None:
        """Python source for the traits of a call, if they can differ between calls."""
        symbolic = [size for size in self.extents if isinstance(size, Expr)]
        if not symbolic:
            return None
        bounds = [str(size) if nonnegative(size) else f"abs({size})" for size in symbolic]
        bounds.append(str(max((size for size in self.extents if isinstance(size, int)), default=0)))
        traits = [f"max({', '.join(sorted(bounds))}) >= {_NARROW_INDEX_LIMIT}"]
        return f"({', '.join(traits + [f'({size}) % 16 == 0' for size in self.aligned_sizes])},)"


def _type(dtype: torch.dtype) -> str:
    return f"tl.{TYPE_NAMES[dtype]}"


def _parameter_type(dtype: torch.dtype) -> str:
    name = TYPE_NAMES[dtype]
    return name.replace("bfloat", "bf").replace("float", "fp").replace("uint", "u").replace("int", "i")


def _number(value: float) -> str:
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value)


def _constant(value: float, dtype: torch.dtype) -> str:
    if dtype in LOW_PRECISION:
        return f"{_constant(value, torch.float32)}.to({_type(dtype)})"
    if value == 0 and math.copysign(1, value) < 0:  # Triton turns every zero into +0.
        bits = torch.int64 if dtype is torch.float64 else torch.int32
        return f"{_constant(torch.iinfo(bits).min, bits)}.to({_type(dtype)}, bitcast=True)"
    return f"tl.full([], {_number(value)}, {_type(dtype)})"


def _identity(term: Term) -> str:
    if term.op == "sum":
        return _constant(0, term.dtype)
    return _constant((highest if term.op == "amin" else lowest)(term.dtype), term.dtype)


class _Printer:
    def __init__(self, body: Body, schedule: Schedule) -> None:
        self.body = body
        self.schedule = schedule
        self.lines: list[str] = []
        self.pointers: dict[Value, str] = {}
        self.sizes: dict[Atom, str] = {}
        self.host_scalars: dict[Value, str] = {}
        self.streams: dict[int, str] = {}
        self.aligned_sizes: dict[Atom, None] = {}
        self._names: dict[Term, str] = {}
        self._count = 0
        self._depth = 1
        # With one row to a program, values of the row are true scalars.
        self._two_dimensional = schedule.row_block > 1
        rows, columns = schedule.domain
        self._masks_rows = exact_quotient(rows, schedule.row_block) is None
        self._masks_columns = exact_quotient(columns, schedule.column_block) is None

    def print(self) -> None:
        schedule = self.schedule
        self._note_alignment(schedule.domain.columns)
        self._line("program = tl.program_id(0).to(INDEX)")
        row_tile, column_start = "program", "0"
        if schedule.column_tiles != 1:
            if schedule.domain.rows == 1:
                row_tile, column_start = "0", f"program * {schedule.column_block}"
            else:
                self._line(
                    f"tiles = tl.cdiv({self._index(schedule.domain.columns)}, {schedule.column_block})"
                )
                row_tile, column_start = "program // tiles", f"program % tiles * {schedule.column_block}"
        if schedule.strips:
            self._print_strip(row_tile, column_start)
            return
        self._start_rows(f"{row_tile} * {schedule.row_block}")
        if schedule.looped:
            self._print_passes()
        else:
            self._start_columns(column_start)
            self._store_all(self.body.stores)

    def _print_strip(self, strip: str, column_start: str) -> None:
        schedule, stores = self.schedule, self.body.stores
        self._line(f"strip = {strip}")
        self._start_columns(column_start)
        sums = {
            store: self._fresh(self._tile(_constant(0, store.value.dtype)))
            for store in stores
            if store.mode == "strip"
        }
        self._define(term for term in self._undefined(stores) if not term.on_rows)
        bounds = f"strip * {schedule.row_block}, {self._index(schedule.domain.rows)}"
        with self._loop(f"tl.range({bounds}, {schedule.strips * schedule.row_block}, num_stages=STAGES)"):
            self._start_rows("start")
            self._store_all([store for store in stores if store not in sums], also=list(sums))
            for store, name in sums.items():
                value = self._names[store.value]
                self._line(f"{name} += {f'tl.where(row_mask, {value}, 0)' if self._masks_rows else value}")
        for store, name in sums.items():
            strides = self.body.placement.buffers[store.buffer]
            assert strides
            address = f"{self._address(store.buffer, store.offset)} + strip * ({self._index(strides[0])})"
            total = f"tl.sum({name}, 0, keep_dims=True)" if self._two_dimensional else name
            self._line(f"tl.store({address}, {total}{self._mask_argument(store.address)})")

    def _print_passes(self) -> None:
        """One loop over the columns for each level of reductions."""
        stores = self.body.stores
        reductions = [term for term in self._undefined(stores) if term.op in REDUCTIONS]
        whole_rows = [store for store in stores if store.address.on_columns]
        last = max((term.level - 1 for term in reductions), default=0)
        for level in range(max(last, *(store.value.level for store in whole_rows), 0) + 1):
            active = [term for term in reductions if term.level == level + 1]
            written = [store for store in whole_rows if store.value.level == level]
            needed = self._undefined(written, [term.args[0] for term in active])
            self._define(term for term in needed if not term.on_columns)
            accumulators = {term: self._start_accumulator(term) for term in active}
            columns = self._index(self.schedule.domain.columns)
            with self._loop(f"tl.range(0, {columns}, {self.schedule.column_block})"):
                self._start_columns("start")
                self._define(needed)
                for term, name in accumulators.items():
                    self._accumulate(term, name)
                self._store_all(written)
            for term, name in accumulators.items():
                self._names[term] = self._fresh(self._reduced(term, name))
        self._store_all([store for store in stores if store not in whole_rows])

    def _start_accumulator(self, term: Term) -> str:
        if term.op != "softmax_stats":
            return self._fresh(self._tile(_identity(term)))
        starts = (torch.finfo(term.dtype).min, 0)
        return ", ".join(self._fresh(self._tile(_constant(start, term.dtype))) for start in starts)

    def _accumulate(self, term: Term, name: str) -> None:
        item = self._lanes(term)
        step = {"sum": "{} + {}", "amax": "fb.maximum({}, {})", "amin": "fb.minimum({}, {})"}
        self._line(f"{name} = {step.get(term.op, 'fb.softmax_step({}, {})').format(name, item)}")

    def _lanes(self, reduction: Term) -> str:
        """A reduction's operand in every column of the tile, with its identity past the row's end."""
        (operand,) = reduction.args
        name = self._names[operand]
        if self._masks_columns or not operand.on_columns:
            return f"tl.where(column_mask, {name}, {_identity(reduction)})"
        return name

    def _reduced(self, term: Term, lanes: str) -> str:
        if term.op == "softmax_stats":
            return f"fb.softmax_finish({lanes}, {self._two_dimensional})"
        keep = ", keep_dims=True" if self._two_dimensional else ""
        if term.op == "sum" or term.data:
            return f"tl.{term.op.removeprefix('a')}({lanes}, -1{keep})"
        return f"tl.reduce({lanes}, -1, fb.{'maximum' if term.op == 'amax' else 'minimum'}{keep})"

    def _tile(self, scalar: str) -> str:
        shape = [self.schedule.row_block] * self._two_dimensional + [self.schedule.column_block]
        return f"tl.broadcast_to({scalar}, {shape})"

    def _start_rows(self, start: str) -> None:
        rows = self.schedule.domain.rows
        if self._two_dimensional:
            self._line(f"{ROW} = {start} + tl.arange(0, {self.schedule.row_block})[:, None].to(INDEX)")
        elif rows != 1:
            self._line(f"{ROW} = {start.removesuffix(' * 1')}")
        if self._masks_rows:
            self._line(f"row_mask = {ROW} < {self._index(rows)}")

    def _start_columns(self, start: str) -> None:
        lanes = f"tl.arange(0, {self.schedule.column_block}){'[None, :]' * self._two_dimensional}.to(INDEX)"
        self._line(f"{COLUMN} = {lanes if start == '0' else f'{start} + {lanes}'}")
        self._line(f"column_mask = {COLUMN} < {self._index(self.schedule.domain.columns)}")

    @contextlib.contextmanager
    def _loop(self, over: str) -> Iterator[None]:
        outside = dict(self._names)
        self._line(f"for start in {over}:")
        self._depth += 1
        yield
        self._depth -= 1
        self._names = outside

    def _line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def _fresh(self, expression: str) -> str:
        self._count += 1
        self._line(f"v{self._count} = {expression}")
        return f"v{self._count}"

    def _undefined(self, stores: Sequence[Store], also: Sequence[Term] = ()) -> list[Term]:
        roots = [term for store in stores for term in (store.value, *store.address.args)]
        return reachable([*roots, *also], self._names)

    def _define(self, terms: Iterable[Term]) -> None:
        """Loads that wait for nothing go first, so that they are all in flight together."""
        for term in sorted(terms, key=lambda term: not (term.op == "load" and not term.args)):
            if term not in self._names:
                self._names[term] = self._fresh(self._expression(term))

    def _store_all(self, stores: Sequence[Store], also: Sequence[Store] = ()) -> None:
        self._define(self._undefined([*stores, *also]))
        if any(store.buffer in self.body.placement.updates for store in stores):
            self._line("tl.debug_barrier()")  # Another thread may still have to read the old value.
        for store in stores:
            # A scatter may send every element to one address, or ignore a direction of the tile.
            spans = self._joined(store.address, store.value)
            address = self._address(store.buffer, store.offset) + self._widening(store.address, spans)
            self._note_alignment(store.offset)
            value, mask = self._names[store.value], self._mask_argument(spans)
            if store.mode == "atomic_add":
                everything = Term("tile", (), torch.bool, None, 0, self.schedule.domain.rows != 1, True, 0)
                address += self._widening(spans, everything)
                self._line(
                    f'tl.atomic_add({address}, {value}{self._mask_argument(everything)}, sem="relaxed")'
                )
            elif store.mode == "sole_add":
                update = self._fresh(f"{value}.to(tl.float32)")
                live = self._fresh(" & ".join(filter(None, [f"({update} != 0)", self._mask(spans)])))
                total = f"tl.load({address}, mask={live}).to(tl.float32) + {update}"
                self._line(f"tl.store({address}, ({total}).to({_type(store.value.dtype)}), mask={live})")
            else:
                self._line(f"tl.store({address}, {value}{mask})")

    @staticmethod
    def _joined(a: Term, b: Term) -> Term:
        return Term("tile", (), torch.bool, None, 0, a.on_rows or b.on_rows, a.on_columns or b.on_columns, 0)

    def _widening(self, address: Term, access: Term) -> str:
        """What to add to an address so that it has the shape of the access."""
        rows = f" + 0 * {ROW}" if access.on_rows and not address.on_rows else ""
        return rows + (f" + 0 * {COLUMN}" if access.on_columns and not address.on_columns else "")

    def _mask(self, access: Term, guards: Sequence[Term] = ()) -> str:
        masks = ["row_mask"] * (access.on_rows and self._masks_rows)
        masks += ["column_mask"] * (access.on_columns and self._masks_columns)
        return " & ".join(masks + [self._names[guard] for guard in guards])

    def _mask_argument(self, access: Term, guards: Sequence[Term] = ()) -> str:
        mask = self._mask(access, guards)
        return f", mask={mask}" if mask else ""

    def _address(self, buffer: Value, offset: Size) -> str:
        pointer = self.pointers.setdefault(buffer, f"p{len(self.pointers)}")
        return pointer if offset == 0 else f"{pointer} + ({self._index(offset)})"

    def _note_alignment(self, size: Size) -> None:
        for atoms, factor in terms_of(size):
            for atom in atoms:
                if not atom.is_index and factor % 8:
                    self.aligned_sizes[atom] = None
                elif atom.is_index and atom.op == "%":
                    self._note_alignment(atom.args[1])

    def _index(self, index: Size, shifts: bool = False) -> str:
        def atom_text(atom: Atom) -> str:
            if not atom.is_index:
                return self.sizes.setdefault(atom, f"n{len(self.sizes)}")
            if atom.op == "symbol":
                indirect = self.body.terms.indirect.get(atom.text)
                return self._names[indirect] if indirect else atom.text
            a, b = (self._grouped(arg, shifts) for arg in atom.args)
            if shifts and atom.args[1] == 4:
                return f"({a} >> 2)" if atom.op == "//" else f"({a} & 3)"
            if nonnegative(atom.args[0]):
                return f"({a} {atom.op} {b})"
            return f"fb.floor_{'div' if atom.op == '//' else 'mod'}({a}, {b})"

        return render(index, atom_text)

    def _grouped(self, index: Size, shifts: bool = False) -> str:
        text = self._index(index, shifts)
        return text if isinstance(index, int) or as_atom(index) else f"({text})"

    def _tensor(self, index: Size, shifts: bool = False) -> str:
        return f"tl.full([], {index}, INDEX)" if isinstance(index, int) else self._grouped(index, shifts)

    def _size_value(self, size: Size) -> str:
        """A size as a number. It can exceed every index, so it is worked out in 64 bits."""
        return render(size, lambda atom: f"{self._index(of_atom(atom))}.to(tl.int64)")

    def _expression(self, term: Term) -> str:
        args = [self._names[arg] for arg in term.args]
        match term.op:
            case "constant":
                return _constant(term.data, term.dtype)
            case "index":
                return (
                    f"{self._grouped(term.data)}.to(tl.int64)"
                    if term.data.is_index
                    else self._size_value(term.data)
                )
            case "below" | "at_least":
                index, bound = term.data
                return f"{self._tensor(index)} {'<' if term.op == 'below' else '>='} {self._index(bound)}"
            case "load":
                return self._load(term)
            case "host":
                return self.host_scalars.setdefault(term.data, f"h{len(self.host_scalars)}")
            case "checked":
                return self._checked(term, args[0])
            case "uniform":
                block, word, stream = term.data
                number = self.streams.setdefault(stream, f"stream{len(self.streams)}")
                position = f"{self._tensor(block, shifts=True)}, {self._tensor(word, shifts=True)}"
                return f"fb.uniform({args[0]}, {position}, {number})"
            case "item":
                return f"{args[0]}[{term.data}]"
            case "convert":
                return f"{args[0]} != 0" if term.dtype is torch.bool else f"{args[0]}.to({_type(term.dtype)})"
            case op if op in REDUCTIONS:
                return self._reduced(term, self._lanes(term))
        template = formula(term.op, term.args[-1].dtype)
        assert template, f"{term.op} was claimed but has no formula"
        return template.format(*args)

    def _load(self, term: Term) -> str:
        buffer, offset, guard_count = term.data
        if term.on_columns:
            self._note_alignment(offset)
        address = self._address(buffer, offset) + self._widening(self.body.terms.index(offset), term)
        return f"tl.load({address}{self._mask_argument(term, term.args[:guard_count])})"

    def _checked(self, term: Term, index: str) -> str:
        """A bad index stops the kernel, and meanwhile reads as 0 so that no other memory is touched."""
        valid = self._fresh(f"({index} >= 0) & ({index} < {self._index(term.data)})")
        mask = self._mask(term, term.args[1:])
        self._line(f'tl.device_assert({f"{valid} | ~({mask})" if mask else valid}, "index out of range")')
        return f"tl.where({valid}, {index}, 0).to(INDEX)"


def write_kernel(name: str, body: Body, schedule: Schedule) -> KernelSource:
    printer = _Printer(body, schedule)
    printer.print()
    parameters = [(name, f"*{_parameter_type(buffer.dtype)}") for buffer, name in printer.pointers.items()]
    parameters += [(name, "index") for name in (*printer.sizes.values(), *printer.streams.values())]
    parameters += [
        (name, "fp64" if value.dtype.is_floating_point else "i64")
        for value, name in printer.host_scalars.items()
    ]
    aligned = [atom for atom in printer.aligned_sizes if atom in printer.sizes]
    code = KernelCode(
        tuple(parameters),
        "\n".join(printer.lines),
        schedule.warps,
        tuple(map(printer.sizes.__getitem__, aligned)),
        schedule.vectorised,
        STRIP_STAGES if schedule.strips else None,
    )
    sizes: list[Size] = [of_atom(atom) for atom in printer.sizes]
    return KernelSource(
        name,
        code,
        schedule.programs,
        list(printer.pointers),
        [*sizes, *printer.streams],
        list(printer.host_scalars),
        [of_atom(atom) for atom in aligned],
        [*body.extents, *sizes],
    )
