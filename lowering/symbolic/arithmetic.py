"""Proofs about integer expressions, and the divisions that those proofs simplify.

Division rounds down, as Python's does, and every divisor is taken to be positive.
"""

from collections.abc import Sequence

from fusionbackend.lowering.symbolic.sizes import (
    Atom,
    Expr,
    Shape,
    Size,
    as_atom,
    compound,
    from_terms,
    hint,
    memoised,
    of_atom,
    product,
    terms_of,
    total,
)

# Proofs see into a running total of this many terms.
_MOST_TERMS = 7


@memoised
def linear_form(size: Size) -> tuple[dict[Atom, Size], Size]:
    """The coefficient of each index atom, and the part that does not vary."""
    coefficients: dict[Atom, Size] = {}
    fixed: list[Size] = []
    for atoms, factor in terms_of(size):
        scale = from_terms([(tuple(a for a in atoms if not a.is_index), factor)])
        varying = [a for a in atoms if a.is_index]
        if varying:
            (atom,) = varying
            coefficients[atom] = coefficients.get(atom, 0) + scale
        else:
            fixed.append(scale)
    return coefficients, total(fixed)


@memoised
def _fixed_floor(size: Size) -> int | None:
    """A lower bound of an expression without indices."""
    if isinstance(size, int):
        return size
    # Measured from their lower bounds all atoms are non-negative, so only coefficients matter.
    parts = []
    for atoms, factor in size.terms:
        lows = [atom.low for atom in atoms if isinstance(atom.low, int)]
        if len(lows) < len(atoms):
            return None
        parts.append(factor * product(of_atom(atom) + low for atom, low in zip(atoms, lows)))
    shifted = total(parts)
    if any(factor < 0 for atoms, factor in terms_of(shifted) if atoms):
        return None
    return dict(terms_of(shifted)).get((), 0)


@memoised
def lower_bound(size: Size) -> Size | None:
    """The least value over all indices, as an expression in sizes alone."""
    coefficients, bound = linear_form(size)
    for atom, coefficient in coefficients.items():
        if nonnegative(coefficient):
            extreme = atom.low
        elif nonnegative(-coefficient):
            extreme = atom.high
        else:
            return None
        if extreme is None:
            return None
        bound = bound + coefficient * extreme
    return bound


def upper_bound(size: Size) -> Size | None:
    bound = lower_bound(-size)
    return None if bound is None else -bound


def nonnegative(size: Size) -> bool:
    if isinstance(size, int):
        return size >= 0
    bound = lower_bound(size) if size.is_index else size
    floor = None if bound is None else _fixed_floor(bound)
    return floor is not None and floor >= 0


@memoised
def within(index: Size, extent: Size) -> bool:
    return nonnegative(index) and nonnegative(extent - 1 - index)


@memoised
def exact_quotient(a: Size, b: Size) -> Size | None:
    """`a / b`, if it is a polynomial."""
    if b == 0:
        return None
    if isinstance(b, int):
        divides = not any(factor % b for _, factor in terms_of(a))
        return from_terms((atoms, factor // b) for atoms, factor in terms_of(a)) if divides else None
    lead_atoms, lead_factor = terms_of(b)[0]
    quotient: Size = 0
    while a != 0:
        atoms, factor = terms_of(a)[0]
        remaining = list(atoms)
        for atom in lead_atoms:
            if atom not in remaining:
                return None
            remaining.remove(atom)
        if factor % lead_factor:
            return None
        term = from_terms([(tuple(remaining), factor // lead_factor)])
        quotient, a = quotient + term, a - term * b
    return quotient


def _split(a: Size, divisor: Size) -> tuple[Size, Size]:
    """`(q, r)` with `a == q * divisor + r`, moving into `q` whatever plainly divides."""
    coefficients, fixed = linear_form(a)
    quotient: Size = 0
    for atom, coefficient in coefficients.items():
        share = exact_quotient(coefficient, divisor)
        if share is not None:
            quotient = quotient + share * of_atom(atom)
    whole = exact_quotient(fixed, divisor)
    if whole is None and (above := exact_quotient(fixed + 1, divisor)) is not None:
        whole = above - 1
    if whole is None:
        shares = [exact_quotient(from_terms([term]), divisor) for term in terms_of(fixed) if term[0]]
        whole = total(share for share in shares if share is not None)
        if isinstance(divisor, int):
            whole = whole + dict(terms_of(fixed)).get((), 0) // divisor
    quotient = quotient + whole
    rest = a - quotient * divisor
    if nonnegative(a) and not nonnegative(rest):
        return 0, a
    return quotient, rest


def _common_stride(a: Size, divisor: Size) -> tuple[Size, Size, Size, Size] | None:
    """`(g, divisor / g, q, r)` with `a == g * q + r` and `0 <= r < g`."""
    for stride in sorted(set(linear_form(a)[0].values()), key=lambda size: (-hint(size), str(size))):
        if stride != 1 and nonnegative(stride - 1):
            reduced = exact_quotient(divisor, stride)
            quotient, rest = _split(a, stride)
            if reduced is not None and quotient != 0 and within(rest, stride):
                return stride, reduced, quotient, rest
    return None


@memoised
def floor_div(a: Size, divisor: Size) -> Size:
    if isinstance(a, int) and isinstance(divisor, int):
        return a // divisor
    if divisor == 1:
        return a
    quotient, rest = _split(a, divisor)
    if rest == 0 or within(rest, divisor):
        return quotient
    if common := _common_stride(rest, divisor):
        return quotient + floor_div(common[2], common[1])
    inner = as_atom(rest)
    if inner and inner.op == "//":
        return quotient + floor_div(inner.args[0], inner.args[1] * divisor)
    if inner and inner.op == "%" and (period := exact_quotient(inner.args[1], divisor)) is not None:
        return quotient + mod(floor_div(inner.args[0], divisor), period)
    low, high = (0 if nonnegative(rest) else None), None
    if isinstance(rest, Expr) and rest.is_index and (top := upper_bound(rest)) is not None:
        high = floor_div(top, divisor)
    return quotient + compound("//", rest, divisor, low, high)


@memoised
def mod(a: Size, divisor: Size) -> Size:
    if isinstance(a, int) and isinstance(divisor, int):
        return a % divisor
    if divisor == 1:
        return 0
    _, rest = _split(a, divisor)
    if rest == 0 or within(rest, divisor):
        return rest
    if common := _common_stride(rest, divisor):
        stride, reduced, quotient, low_part = common
        return stride * mod(quotient, reduced) + low_part
    inner = as_atom(rest)
    if inner and inner.op == "%" and exact_quotient(inner.args[1], divisor) is not None:
        return mod(inner.args[0], divisor)
    return compound("%", rest, divisor, 0, divisor - 1)


def ceil_div(a: Size, divisor: Size) -> Size:
    return floor_div(a + divisor - 1, divisor)


def maximum(a: Size, b: Size) -> Size:
    if nonnegative(a - b):
        return a
    if nonnegative(b - a):
        return b
    floors = [floor for floor in (_fixed_floor(a), _fixed_floor(b)) if floor is not None]
    return compound("max", a, b, max(floors, default=None))


def minimum(a: Size, b: Size) -> Size:
    if nonnegative(a - b):
        return b
    if nonnegative(b - a):
        return a
    first, second = _fixed_floor(a), _fixed_floor(b)
    return compound("min", a, b, None if first is None or second is None else min(first, second))


def running_totals(sizes: Sequence[Size]) -> list[Size]:
    """For each of some non-negative sizes, the sum of those before it.

    Long runs of symbols are folded into atoms in pairs, so that each sum has few terms.
    """
    blocks: list[tuple[int, Size]] = []
    totals = []
    for size in sizes:
        totals.append(total(block for _, block in blocks))
        count = 1
        while blocks and blocks[-1][0] == count:
            earlier, count = blocks.pop()[1], 2 * count
            size = earlier + size
            if len(terms_of(size)) > _MOST_TERMS:
                size = compound("+", earlier, size - earlier, 0)
        blocks.append((count, size))
    return totals


def power_of_two(size: Size, at_least: int) -> Size:
    """The least power of two that is not below either argument."""
    return compound("pow2", size, at_least, at_least)


@memoised
def comparison_margin(op: str, a: Size, b: Size) -> Size | None:
    """What is non-negative exactly where the comparison named `op` holds."""
    return {"ge": a - b, "gt": a - b - 1, "le": b - a, "lt": b - a - 1}.get(op)


def _rejoin_digits(size: Size) -> Size | None:
    """Undo one split of an index into `a // n` and `a % n`, if the sum holds both halves."""
    coefficients, _ = linear_form(size)
    for low, scale in coefficients.items():
        if low.op != "%":
            continue
        whole, base = low.args
        upper = floor_div(whole, base)
        for high, high_scale in coefficients.items():
            if high_scale != scale * base:
                continue
            if of_atom(high) == upper:
                joined = whole
            elif high.op == "%" and of_atom(high) == mod(upper, high.args[1]):
                joined = mod(whole, base * high.args[1])
            else:
                continue
            return size + scale * (joined - of_atom(low) - base * of_atom(high))
    return None


@memoised
def linearize(coordinates: Shape, strides: Shape) -> Size:
    offset = total(coordinate * stride for coordinate, stride in zip(coordinates, strides, strict=True))
    while (joined := _rejoin_digits(offset)) is not None:
        offset = joined
    return offset


@memoised
def delinearize(index: Size, shape: Shape) -> Shape:
    """Row-major coordinates of an index that is below the shape's element count."""
    outermost = next((dim for dim, size in enumerate(shape) if size != 1), None)
    coordinates: list[Size] = []
    for dim, (size, stride) in enumerate(zip(shape, row_major_strides(shape))):
        digit = floor_div(index, stride)
        coordinates.append(digit if dim == outermost else mod(digit, size))
    return tuple(coordinates)


def row_major_strides(shape: Sequence[Size]) -> Shape:
    strides: list[Size] = []
    step: Size = 1
    for size in reversed(shape):
        strides.append(step)
        step = step * (1 if size == 0 else size)
    return tuple(reversed(strides))
