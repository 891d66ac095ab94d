"""The loops of kernels over rows and columns: tiles, passes along a row, and strips down the columns."""

from collections.abc import Mapping, Sequence

import torch

from fusionbackend.executors.triton.codegen.body import Body, Store
from fusionbackend.executors.triton.codegen.expressions import ExpressionPrinter, constant, triton_type
from fusionbackend.executors.triton.codegen.schedule import STRIP_STAGES, Schedule
from fusionbackend.executors.triton.codegen.source import KernelSource
from fusionbackend.executors.triton.codegen.terms import COLUMN, REDUCTIONS, ROW, Term, reachable
from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.ir.dtypes import highest, lowest
from fusionbackend.lowering.symbolic.arithmetic import ceil_div, exact_quotient, linear_form
from fusionbackend.lowering.symbolic.sizes import Size


def _identity(term: Term) -> str:
    if term.op == "sum":
        return constant(0, term.dtype)
    return constant((highest if term.op == "amin" else lowest)(term.dtype), term.dtype)


class LoopPrinter(ExpressionPrinter):
    def __init__(self, body: Body, schedule: Schedule) -> None:
        rows, columns = schedule.domain
        masks_rows = exact_quotient(rows, schedule.row_block) is None
        super().__init__(body.terms, masks_rows, exact_quotient(columns, schedule.column_block) is None)
        self.body = body
        self.schedule = schedule
        self.cuts_rows = schedule.column_tiles != 1
        # With one row to a program, values of the row are true scalars.
        self._two_dimensional = schedule.row_block > 1

    def reduction(self, term: Term) -> str:
        return self._reduced(term, self._lanes(term))

    def address(self, buffer: Value, offset: Size) -> str:
        """One element for each row gains nothing from a known start, as in the chunks of a loss."""
        _, start = linear_form(offset)
        if isinstance(start, int) and start > 0 and not self._two_dimensional:
            position = self.terms.index(offset)
            if position.on_rows and not position.on_columns:
                return f"{super().address(buffer, offset - start)} + {self.passed('first', start)}"
        return super().address(buffer, offset)

    def start_program(self) -> None:
        self.line("program = tl.program_id(0).to(INDEX)")

    def print(self) -> None:
        schedule = self.schedule
        self.note_alignment(schedule.domain.columns)
        self.start_program()
        row_tile, column_start = "program", "0"
        if self.cuts_rows:
            if schedule.domain.rows == 1:
                row_tile, column_start = "0", f"program * {schedule.column_block}"
            else:
                self.line(f"tiles = tl.cdiv({self.index(schedule.domain.columns)}, {schedule.column_block})")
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

    def print_pieces(self, pieces: Mapping[int, Body]) -> None:
        """Each is the body for the columns from its key up to the next."""
        schedule = self.schedule
        self.start_program()
        self._start_rows(f"program // {schedule.column_tiles} * {schedule.row_block}")
        self.line(f"side = program % {schedule.column_tiles} * {schedule.column_block}")
        for position, (start, body) in enumerate(list(pieces.items())[::-1]):
            with self.block(f"{'elif' if position else 'if'} side >= {start}" if start else "else"):
                self.body, self.terms = body, body.terms
                self._start_columns(f"(side - {start})")
                self._store_all(body.stores)

    def _print_strip(self, strip: str, column_start: str) -> None:
        schedule, stores = self.schedule, self.body.stores
        self.line(f"strip = {strip}")
        self._start_columns(column_start)
        sums = {
            store: self.fresh(self._tile(constant(0, store.value.dtype)))
            for store in stores
            if store.mode == "strip"
        }
        self.define(term for term in self._undefined(stores) if not term.on_rows)
        bounds = f"strip * {schedule.row_block}, {self.index(schedule.domain.rows)}"
        with self.loop(f"tl.range({bounds}, {schedule.strips * schedule.row_block}, num_stages=STAGES)"):
            self._start_rows("start")
            self._store_all([store for store in stores if store not in sums], also=list(sums))
            for store, name in sums.items():
                value = self.names[store.value]
                self.line(f"{name} += {f'tl.where(row_mask, {value}, 0)' if self.masks_rows else value}")
        for store, name in sums.items():
            step = self.body.strides(store.buffer)[0]
            address = f"{self.address(store.buffer, store.offset)} + strip * ({self.index(step)})"
            total = f"tl.sum({name}, 0, keep_dims=True)" if self._two_dimensional else name
            self.line(f"tl.store({address}, {total}{self.mask_argument(store.address)})")

    def _print_passes(self) -> None:
        """One loop over the columns for each level of reductions."""
        stores = self.body.stores
        reductions = [term for term in self._undefined(stores) if term.op in REDUCTIONS]
        whole_rows = [store for store in stores if store.address.on_columns]
        last = max((term.level - 1 for term in reductions), default=0)
        last = max(last, *(store.value.level for store in whole_rows), 0)
        for level in range(last + 1):
            # The last of several passes leaves the cache to the rows that still have one to come.
            self.is_streaming = 0 < level == last
            active = [term for term in reductions if term.level == level + 1]
            written = [store for store in whole_rows if store.value.level == level]
            needed = self._undefined(written, [term.args[0] for term in active])
            self.define(term for term in needed if not term.on_columns)
            accumulators = {term: self._start_accumulator(term) for term in active}
            columns = self.index(self.schedule.domain.columns)
            if level and written and not active:
                self.line("tl.debug_barrier()")  # The last pass may overwrite what the others read.
            with self.loop(f"tl.range(0, {columns}, {self.schedule.column_block})"):
                self._start_columns(f"({self._last_start()} - start)" if level % 2 else "start")
                self.define(needed)
                for term, name in accumulators.items():
                    self._accumulate(term, name)
                self._store_all(written)
            for term, name in accumulators.items():
                self.names[term] = self.fresh(self._reduced(term, name))
        self._store_all([store for store in stores if store not in whole_rows])

    def _last_start(self) -> str:
        """Every other pass runs backwards, and so starts on what is still in the cache."""
        block = self.schedule.column_block
        return self.grouped((ceil_div(self.schedule.domain.columns, block) - 1) * block)

    def _threads_sum_alone(self, term: Term) -> bool:
        has_several = self.schedule.column_block >= 4 * self.schedule.threads and not self._two_dimensional
        return term.op == "softmax_stats" and term.dtype is torch.float32 and has_several

    def _start_accumulator(self, term: Term) -> str:
        if term.op != "softmax_stats":
            return self.fresh(self._tile(_identity(term)))
        starts = (torch.finfo(term.dtype).min, 0)
        width = self.schedule.threads if self._threads_sum_alone(term) else None
        return ", ".join(self.fresh(self._tile(constant(start, term.dtype), width)) for start in starts)

    def _accumulate(self, term: Term, name: str) -> None:
        item = self._lanes(term)
        step = {"sum": "{} + {}", "amax": "fb.maximum({}, {})", "amin": "fb.minimum({}, {})"}
        softmax = "fb.softmax_stride({}, {})" if self._threads_sum_alone(term) else "fb.softmax_step({}, {})"
        self.line(f"{name} = {step.get(term.op, softmax).format(name, item)}")

    def _lanes(self, reduction: Term) -> str:
        """A reduction's operand in every column of the tile, with its identity past the row's end."""
        (operand,) = reduction.args
        name = self.names[operand]
        if self.masks_columns or not operand.on_columns:
            return f"tl.where(column_mask, {name}, {_identity(reduction)})"
        return name

    def _reduced(self, term: Term, lanes: str) -> str:
        if term.op == "softmax_stats":
            return f"fb.softmax_finish({lanes}, {self._two_dimensional})"
        keep = ", keep_dims=True" if self._two_dimensional else ""
        if term.op == "sum" or term.data:
            return f"tl.{term.op.removeprefix('a')}({lanes}, -1{keep})"
        return f"tl.reduce({lanes}, -1, fb.{'maximum' if term.op == 'amax' else 'minimum'}{keep})"

    def _tile(self, scalar: str, width: int | None = None) -> str:
        shape = [self.schedule.row_block] * self._two_dimensional + [width or self.schedule.column_block]
        return f"tl.broadcast_to({scalar}, {shape})"

    def _start_rows(self, start: str) -> None:
        rows = self.schedule.domain.rows
        if self._two_dimensional:
            self.line(f"{ROW} = {start} + tl.arange(0, {self.schedule.row_block})[:, None].to(INDEX)")
        elif rows != 1:
            self.line(f"{ROW} = {start.removesuffix(' * 1')}")
        if self.masks_rows:
            self.line(f"row_mask = {ROW} < {self.index(rows)}")

    def _start_columns(self, start: str) -> None:
        lanes = f"tl.arange(0, {self.schedule.column_block}){'[None, :]' * self._two_dimensional}.to(INDEX)"
        self.line(f"{COLUMN} = {lanes if start == '0' else f'{start} + {lanes}'}")
        self.line(f"column_mask = {COLUMN} < {self.index(self.schedule.domain.columns)}")

    def _undefined(self, stores: Sequence[Store], also: Sequence[Term] = ()) -> list[Term]:
        roots = [term for store in stores for term in (store.value, *store.address.args)]
        return reachable([*roots, *also], self.names)

    def _store_all(self, stores: Sequence[Store], also: Sequence[Store] = ()) -> None:
        self.define(self._undefined([*stores, *also]))
        if any(store.buffer in self.body.placement.updates for store in stores):
            self.line("tl.debug_barrier()")  # Another thread may still have to read the old value.
        for store in stores:
            # A scatter may send every element to one address, or ignore a direction of the tile.
            spans = self._joined(store.address, store.value)
            address = self.address(store.buffer, store.offset) + self.widening(store.address, spans)
            self.note_alignment(store.offset)
            value, mask = self.names[store.value], self.mask_argument(spans)
            if store.mode == "atomic_add":
                everything = Term("tile", (), torch.bool, None, 0, self.schedule.domain.rows != 1, True, 0)
                address += self.widening(spans, everything)
                self.line(f'tl.atomic_add({address}, {value}{self.mask_argument(everything)}, sem="relaxed")')
            elif store.mode == "once":
                first = " & ".join(filter(None, [f"({ROW} == 0)", self.mask(spans)]))
                self.line(f"tl.store({address} + 0 * {ROW}, {value}, mask={first})")
            elif store.mode == "sole_add":
                update = self.fresh(f"{value}.to(tl.float32)")
                live = self.fresh(" & ".join(filter(None, [f"({update} != 0)", self.mask(spans)])))
                total = f"tl.load({address}, mask={live}).to(tl.float32) + {update}"
                self.line(f"tl.store({address}, ({total}).to({triton_type(store.value.dtype)}), mask={live})")
            else:
                self.line(f"tl.store({address}, {value}{mask}{self.cache_argument(spans)})")

    @staticmethod
    def _joined(a: Term, b: Term) -> Term:
        return Term("tile", (), torch.bool, None, 0, a.on_rows or b.on_rows, a.on_columns or b.on_columns, 0)


def write_kernel(name: str, body: Body, schedule: Schedule) -> KernelSource:
    printer = LoopPrinter(body, schedule)
    printer.print()
    stages = STRIP_STAGES if schedule.strips else None
    return printer.source(name, schedule.programs, body.extents, schedule.warps, schedule.vectorised, stages)


def write_pieces(name: str, pieces: Mapping[int, Body], schedule: Schedule) -> KernelSource:
    printer = LoopPrinter(pieces[0], schedule)
    printer.print_pieces(pieces)
    extents = {size: None for body in pieces.values() for size in body.extents}
    return printer.source(name, schedule.programs, extents, schedule.warps, schedule.vectorised, None)
