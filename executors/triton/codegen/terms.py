"""The scalar expressions inside a kernel, as plain data. Equal terms are the same object."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from fusionbackend.lowering.ir.dtypes import FLOAT8, LOW_PRECISION, compute_dtype
from fusionbackend.lowering.symbolic.arithmetic import comparison_margin, linear_form, nonnegative, within
from fusionbackend.lowering.symbolic.sizes import Expr, Size, index_symbol, symbols_of

ROW, COLUMN = "x", "r"
# Integers up to this size may join an index expression without risk of overflowing it.
_SMALL = 1 << 20
_NARROW = (*LOW_PRECISION, *FLOAT8)


@dataclass(eq=False, slots=True)
class Term:
    """`op` is a pointwise primitive's name, or one of these:

    constant, index (an integer expression), below and at_least (an index against a bound), load,
    host (a scalar argument), checked (an index from data), uniform, and the reductions.
    """

    op: str
    args: tuple[Term, ...]
    dtype: torch.dtype
    data: Any
    # Creation order, in which every term comes after its arguments.
    serial: int
    on_rows: bool
    on_columns: bool
    # How many passes over a row must finish before it can be computed.
    level: int = 0


REDUCTIONS = ("sum", "amax", "amin", "softmax_stats")
_INDEX_ARITHMETIC: dict[str, Callable[[Size, Size], Size]] = {"add": operator.add, "sub": operator.sub}


class Terms:
    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], Term] = {}
        # The index symbols that stand for `checked` terms.
        self.indirect: dict[str, Term] = {}
        self._symbols: dict[Term, Expr] = {}

    def make(
        self,
        op: str,
        args: Iterable[Term],
        dtype: torch.dtype,
        data: Any = None,
        indices: Iterable[Size] = (),
    ) -> Term:
        """`indices` are the index expressions inside `data`."""
        names, args = {name for index in indices for name in symbols_of(index)}, tuple(args)
        if self.indirect:
            args += tuple(self.indirect[name] for name in sorted(names & self.indirect.keys()))
        key = (op, args, dtype, repr(data) if op == "constant" else data)
        if key not in self._known:
            term = Term(op, args, dtype, data, len(self._known), ROW in names, COLUMN in names)
            for arg in args:
                term.on_rows |= arg.on_rows
                term.on_columns |= arg.on_columns
                term.level = max(term.level, arg.level)
            if op in REDUCTIONS:
                term.on_columns, term.level = False, term.level + 1
            self._known[key] = term
        return self._known[key]

    def constant(self, value: Any, dtype: torch.dtype) -> Term:
        return self.make("constant", (), dtype, value)

    def index(self, value: Size) -> Term:
        if isinstance(value, int):
            return self.constant(value, torch.int64)
        return self.make("index", (), torch.int64, value, [value])

    def is_nonnegative(self, value: Size) -> Term:
        if nonnegative(value) or nonnegative(-value - 1):
            return self.constant(nonnegative(value), torch.bool)
        # Triton keeps a masked access vectorised only if it sees `index < bound` or `index >= bound`.
        coefficients, fixed = linear_form(value)
        if coefficients and all(nonnegative(-coefficient) for coefficient in coefficients.values()):
            return self.make("below", (), torch.bool, (fixed - value, fixed + 1), [value])
        return self.make("at_least", (), torch.bool, (value - fixed, -fixed), [value])

    def coordinate(self, index: Term, size: Size, guards: Iterable[Term]) -> Size:
        """An index from data as a coordinate, which is checked wherever all `guards` hold."""
        known = self._as_index(index)
        if known is not None and within(known, size):
            return known
        checked = self.make("checked", (index, *guards), torch.int64, size)
        if checked not in self._symbols:
            name = f"j{len(self._symbols)}"
            self._symbols[checked] = index_symbol(name, size)
            self.indirect[name] = checked
        return self._symbols[checked]

    def after_checks(self, value: Term, at: Iterable[Size]) -> Term:
        """`value`, made to need the checks of the indices in `at` even if it is the same for any index."""
        names = sorted({name for index in at for name in symbols_of(index)} & self.indirect.keys())
        for name in names:
            if self.indirect[name] not in reachable([value]):
                symbol = self._symbols[self.indirect[name]]
                always = self.make("at_least", (), torch.bool, (symbol, 0), [symbol])
                value = self.make("where", (always, value, value), value.dtype)
        return value

    def convert(self, x: Term, dtype: torch.dtype) -> Term:
        if x.dtype == dtype:
            return x
        if torch.float32 not in (x.dtype, dtype) and (x.dtype in _NARROW or dtype in _NARROW):
            x = self.convert(x, torch.float32)
        if x.op == "constant" and x.dtype in _NARROW:
            return self.constant(x.data, dtype)
        if x.dtype.is_floating_point and dtype in (torch.uint8, torch.int8, torch.int16):
            x = self.convert(x, torch.int64)
        return self.make("convert", (x,), dtype)

    def select(self, condition: Term, a: Term, b: Term) -> Term:
        if condition.op == "constant":
            return a if condition.data else b
        return a if a is b else self.make("where", (condition, a, b), a.dtype)

    def pointwise(self, op: str, args: list[Term], dtype: torch.dtype) -> Term:
        """Low precision is computed in float32 and rounded after each op, as eager does."""
        if op == "convert":
            return self.convert(args[0], dtype)
        if op == "saturate":
            return self.make(op, args, dtype)
        if op == "where":
            return self.select(*args)
        if len(args) == 2 and (exact := self._on_indices(op, *args)):
            return exact
        wide = [self.convert(arg, compute_dtype(arg.dtype)) for arg in args]
        return self.convert(self.make(op, wide, compute_dtype(dtype)), dtype)

    def _as_index(self, term: Term) -> Size | None:
        if term.op == "index" and term.data.is_index:
            return term.data
        is_small = term.op == "constant" and term.dtype is torch.int64 and abs(term.data) < _SMALL
        return term.data if is_small else None

    def _on_indices(self, op: str, first: Term, second: Term) -> Term | None:
        """Arithmetic on positions stays in the index algebra, where it can be reasoned about."""
        a, b = self._as_index(first), self._as_index(second)
        if a is None or b is None:
            return None
        if op in _INDEX_ARITHMETIC and (isinstance(a, int) or isinstance(b, int) or op == "sub"):
            return self.index(_INDEX_ARITHMETIC[op](a, b))
        margin = comparison_margin(op, a, b)
        return None if margin is None else self.is_nonnegative(margin)


def reachable(roots: Iterable[Term], known: Iterable[Term] = ()) -> list[Term]:
    """The terms that `roots` need and that are not `known`, each after its arguments."""
    seen = set(known)
    found = []
    pending = list(roots)
    while pending:
        term = pending.pop()
        if term not in seen:
            seen.add(term)
            found.append(term)
            pending += term.args
    return sorted(found, key=lambda term: term.serial)


def at_hand(terms: Terms, name: str) -> Term:
    """A tile that the kernel holds in the variable `name`."""
    tile = terms.make("tile", (), torch.float32, name)
    tile.on_rows = tile.on_columns = True
    return tile
