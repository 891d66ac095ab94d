"""Integer expressions, for symbolic sizes and for the indices inside kernels.

An expression is a polynomial over atoms, kept in a normal form, so `==` means "provably equal".
A constant is always a plain `int`. Hints are the values seen at compile time: they may steer
tuning, but a decision that results depend on needs a proof.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeAlias

Monomial: TypeAlias = "tuple[Atom, ...]"

memoised = lru_cache(maxsize=1 << 15)


@dataclass(frozen=True)
class Atom:
    """A symbol, or one of `+`, `//`, `%`, `max`, `min` and `pow2` applied to two expressions."""

    op: str
    args: tuple[Size, ...]
    text: str
    hint: int
    low: Size | None = None
    high: Size | None = None
    # An index varies within a kernel; a size is fixed for a whole call.
    is_index: bool = False
    _hash: int = field(init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_hash", hash((self.text, self.hint, self.high, self.args)))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        # The hash of a string differs between processes, so it must not be stored.
        return Atom, (self.op, self.args, self.text, self.hint, self.low, self.high, self.is_index)


class Expr:
    """A polynomial that is not a constant."""

    __slots__ = ("_hash", "hint", "is_index", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self.hint: int = sum(factor * math.prod(a.hint for a in atoms) for atoms, factor in terms)
        self.is_index: bool = any(a.is_index for atoms, _ in terms for a in atoms)
        self._hash = hash(terms)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.terms,)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Expr) and self._hash == other._hash and self.terms == other.terms
        )

    def __bool__(self) -> bool:
        raise TypeError(f"the truth of {self} is not known at compile time")

    def __add__(self, other: Size) -> Size:
        return _add(self, other) if isinstance(other, Size) else NotImplemented

    def __mul__(self, other: Size) -> Size:
        if type(other) is int and other == 1:  # Every product starts with it.
            return self
        return _multiply(self, other) if isinstance(other, Size) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __repr__(self) -> str:
        return render(self, lambda atom: atom.text)


Size: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Size, ...]


def symbol(name: str, hint: int, low: int | None = 0) -> Expr:
    """A size that is known when the program is called."""
    return of_atom(Atom("symbol", (), name, hint, low))


@memoised
def index_symbol(name: str, extent: Size) -> Expr:
    """An index that runs from 0 to `extent - 1` inside a kernel."""
    return of_atom(Atom("symbol", (), name, 0, 0, extent - 1, is_index=True))


@memoised
def of_atom(atom: Atom) -> Expr:
    return Expr((((atom,), 1),))


def as_atom(size: Size) -> Atom | None:
    if isinstance(size, Expr) and len(size.terms) == 1:
        atoms, factor = size.terms[0]
        if factor == 1 and len(atoms) == 1:
            return atoms[0]
    return None


def terms_of(size: Size) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(size, Expr):
        return size.terms
    return (((), size),) if size else ()


def from_terms(terms: Iterable[tuple[Monomial, int]]) -> Size:
    totals: dict[Monomial, int] = {}
    for atoms, factor in terms:
        totals[atoms] = totals.get(atoms, 0) + factor
    kept = [term for term in totals.items() if term[1]]
    if not any(atoms for atoms, _ in kept):
        return totals.get((), 0)
    # Graded order, highest first: polynomial division relies on it.
    kept.sort(key=lambda term: (-len(term[0]), [atom.text for atom in term[0]]))
    return Expr(tuple(kept))


@memoised
def _add(a: Expr, b: Size) -> Size:
    return from_terms(a.terms + terms_of(b))


@memoised
def _multiply(a: Expr, b: Size) -> Size:
    return from_terms(
        (tuple(sorted(left + right, key=lambda atom: atom.text)), p * q)
        for left, p in a.terms
        for right, q in terms_of(b)
    )


def hint(size: Size) -> int:
    return size.hint if isinstance(size, Expr) else size


def is_index(size: Size) -> bool:
    return isinstance(size, Expr) and size.is_index


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def total(sizes: Iterable[Size]) -> Size:
    return from_terms([term for size in sizes for term in terms_of(size)])


def atoms_of(size: Size) -> Iterator[Atom]:
    """Every atom, nested ones included."""
    for atoms, _ in terms_of(size):
        for atom in atoms:
            yield atom
            for arg in atom.args:
                yield from atoms_of(arg)


@memoised
def symbols_of(size: Size) -> frozenset[str]:
    return frozenset(atom.text for atom in atoms_of(size) if atom.op == "symbol")


_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": lambda a, b: a + b,
    "//": lambda a, b: a // b,
    "%": lambda a, b: a % b,
    "max": max,
    "min": min,
    "pow2": lambda a, b: 1 << (max(a, b) - 1).bit_length(),
}


def compound(op: str, a: Size, b: Size, low: Size | None = None, high: Size | None = None) -> Expr:
    """An atom as it stands; `arithmetic` has the constructors that simplify."""
    divides = op in ("//", "%")
    text = f"({_grouped(a)} {op} {_grouped(b)})" if divides or op == "+" else f"{op}({a}, {b})"
    if op == "pow2":
        text = f"(1 << (max({a}, {b}) - 1).bit_length())"
    likely = 0 if divides and not hint(b) else _OPERATORS[op](hint(a), hint(b))
    return of_atom(Atom(op, (a, b), text, likely, low, high, is_index(a) or is_index(b)))


def _grouped(size: Size) -> str:
    return str(size) if isinstance(size, int) or as_atom(size) else f"({size})"


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    def value_of(atom: Atom) -> int:
        if atom.op == "symbol":
            return values[atom.text]
        return _OPERATORS[atom.op](*(evaluate(arg, values) for arg in atom.args))

    return sum(factor * math.prod(map(value_of, atoms)) for atoms, factor in terms_of(size))


def evaluate_shape(shape: Shape, values: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else evaluate(size, values) for size in shape)


def render(size: Size, atom_text: Callable[[Atom], str]) -> str:
    """Python source for `size`."""
    text = ""
    for atoms, factor in terms_of(size):
        factors = [str(abs(factor))] if abs(factor) != 1 or not atoms else []
        sign = (" - " if factor < 0 else " + ") if text else ("-" if factor < 0 else "")
        text += sign + "*".join(factors + [atom_text(atom) for atom in atoms])
    return text or "0"


def depends_on_data(shape: Shape) -> bool:
    """Such a size may be 0 or 1, which Dynamo's guards rule out for the others. It names them u0, u1, ..."""
    return any(name.startswith("u") for size in shape for name in symbols_of(size))
