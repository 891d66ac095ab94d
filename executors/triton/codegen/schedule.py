"""The Triton executor's heuristics: which kernels to merge and how to tile one. None affects results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusionbackend.executors.triton.codegen.body import Body, Domain
from fusionbackend.executors.triton.codegen.terms import COLUMN, REDUCTIONS, ROW, Term, reachable
from fusionbackend.lowering.ir.dtypes import FLOAT8
from fusionbackend.lowering.symbolic.arithmetic import ceil_div, exact_quotient, linear_form
from fusionbackend.lowering.symbolic.sizes import Size, as_atom, atoms_of, hint, symbols_of

# The longest row that is held in registers.
_LONGEST_HELD_ROW = 16384
# Wider steps along a row gained a tenth at 128,000 columns, and nothing at 50,000.
_LONG_ROW = 100_000
# How many float32 column sums a program can keep next to a held row.
_MOST_PARTIAL_SUMS = 16384
# Elements in an elementwise tile: with four warps, 16 bytes of bfloat16 for each thread.
_TILE = 1024
# A thread that takes several rows does the work on its columns once. A division is many instructions.
_ROWS_TO_SHARE_WORK, _LEAST_FOR_TALL_TILES, _DIVISION = 4, 1 << 22, 10
# A cat of so many elements is computed piece by piece, if those are few and a multiple of this many columns.
_LEAST_FOR_PIECES, _MOST_PIECES, _NARROWEST_PIECE = 1 << 22, 4, 128
# Elements of a reduction that is over too soon for the width of its loads to matter.
_MOST_UNVECTORISED = 1 << 21
# How many rows of a strip are being loaded at once.
STRIP_STAGES = 3
# A smaller gain over the default schedule is within the noise of a measurement.
LEAST_GAIN = 1.03
# All kernels that share a launch have this many warps.
PACKED_WARPS = 4


@dataclass(frozen=True)
class Schedule:
    """A program takes one tile. If `looped` it walks along its rows, and with `strips` down its columns."""

    domain: Domain
    row_block: int
    column_block: int
    warps: int
    looped: bool = False
    strips: int = 0
    vectorised: bool = True

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def column_tiles(self) -> Size:
        return 1 if self.looped else ceil_div(self.domain.columns, self.column_block)

    @property
    def programs(self) -> Size:
        return (self.strips or ceil_div(self.domain.rows, self.row_block)) * self.column_tiles


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


def can_hold_row(columns: Size, partial_sums: int = 0) -> bool:
    if not isinstance(columns, int):
        return False
    return columns <= _LONGEST_HELD_ROW and partial_sums * power_of_two(columns) <= _MOST_PARTIAL_SUMS


def sums_in_strips(rows: int, columns: int) -> bool:
    """Whether a sum over the rows of a matrix is large enough to take two stages."""
    return rows >= 64 and columns >= 16


def share_enough(shared_bytes: int, smaller_bytes: int) -> bool:
    """Whether two kernels that only read some of the same elements gain from being one."""
    return shared_bytes * 4 > smaller_bytes


def is_too_large(roots: int, buffers: int) -> bool:
    return roots > 24 or buffers > 48


def is_small(moved_bytes: int) -> bool:
    """Whether a kernel takes about as long to launch as to run."""
    return moved_bytes <= 8 << 20


def pays_to_join(saved_bytes: int, more_launches: int) -> bool:
    """Whether the reductions before a cat should write its slices."""
    return more_launches < 0 or not is_small(saved_bytes // (more_launches + 1))


def can_share_rows(reduced: Domain | None, roots: int, buffers: int) -> bool:
    """Whether a program has the registers for the rows of several kernels."""
    return not is_too_large(roots, buffers) and (reduced is None or hint(reduced.columns) <= _TILE)


def most_kinds(are_small: bool) -> int:
    """In one launch. Each gets the registers of the greediest, which would slow a large kernel down."""
    return 8 if are_small else 1


def strip_count(rows: int, columns: int, processors: int) -> int:
    """More strips keep more loads in flight, and make more partial sums to write and read."""
    per_processor = 4 if columns <= 2048 else 2 if columns <= 3072 else 1
    wanted = processors * per_processor * 8192 // max(columns, 8192)
    return clamp(rows // 4, 2, max(wanted, 2))


def split_count(rows: int, columns: int, processors: int) -> int:
    """Into how many parts to cut the rows of a reduction that has too few to fill the GPU."""
    if rows >= processors or columns < 32768:
        return 1
    return power_of_two(min(columns // 4096, 8 * processors // max(rows, 1)) // 2 + 1)


def copy_count(updates_per_element: int) -> int:
    """Over how many copies of its table to spread a scatter-add."""
    return min(updates_per_element // 32, 256) if updates_per_element >= 1024 else 1


def column_block_for(columns: int, most: int) -> int:
    """The widest block that wastes few lanes on the last tile of a row."""
    block = min(power_of_two(columns), most)
    while block > 16 and -columns % block > columns // 8:
        block //= 2
    return block


def elementwise_domain(flat: Body) -> Domain:
    """Cut a flat range into rows where its indices divide, so that a division is paid once a row."""
    count = flat.domain.columns
    offsets = [offset for _, offset in flat.loads] + [store.offset for store in flat.stores]
    offsets += [index for term in reachable(s.value for s in flat.stores) for index in _indices_of(term)]
    divisors = {
        atom.args[1]
        for offset in offsets
        for atom in atoms_of(offset)
        if atom.is_index and atom.op != "symbol" and (inner := as_atom(atom.args[0])) and inner.text == COLUMN
    }
    for columns in sorted(divisors, key=lambda size: (hint(size), str(size))):
        rows, likely = exact_quotient(count, columns), hint(columns)
        if rows is not None and likely >= 16 and -likely % column_block_for(likely, _TILE) <= likely // 3:
            return Domain(rows, columns)
    return flat.domain


def suits_pieces(flat: Domain) -> bool:
    return hint(flat.columns) >= _LEAST_FOR_PIECES


def cuts_of(flat: Body) -> list[int]:
    """Where the pieces of a cat start in a row, and its length, if a tile can keep within one piece.

    A program then computes that piece alone, where it would otherwise compute all and choose.
    """
    cuts: dict[int, set[int]] = {}
    for term in reachable(store.value for store in flat.stores):
        outer = as_atom(term.data[0]) if term.op in ("below", "at_least") else None
        if outer and outer.op == "%" and (inner := as_atom(outer.args[0])):
            index, unit = inner.args if inner.op == "//" else (outer.args[0], 1)
            sizes = (unit, outer.args[1], term.data[1])
            if (atom := as_atom(index)) and atom.text == COLUMN and all(isinstance(x, int) for x in sizes):
                cuts.setdefault(hint(unit * outer.args[1]), set()).add(hint(unit * term.data[1]))
    length = max(cuts, default=0)
    edges = sorted({0, length, *(cut for cut in cuts.get(length, ()) if 0 < cut < length)})
    fits = 2 < len(edges) <= _MOST_PIECES + 1 and not math.gcd(*edges) % _NARROWEST_PIECE
    if not fits or exact_quotient(flat.domain.columns, length) is None:
        return []
    # Between whole rows of the plain tiles, as where labels are shifted, a choice is paid once for a row.
    width = hint(elementwise_domain(flat).columns)
    return [] if width >= _TILE and not math.gcd(*edges) % width else edges


def schedule_for_pieces(domain: Domain, edges: Sequence[int]) -> Schedule:
    width = math.gcd(*edges, _TILE)
    return Schedule(domain, _TILE // width, width, warps=4)


def _indices_of(term: Term) -> Sequence[Size]:
    return [term.data] if term.op == "index" else term.data[:1] if term.op in ("below", "at_least") else []


def _transposed_share(body: Body) -> float:
    """The share of the bytes accessed whose neighbours lie in the next row, not the next column."""
    across = along = 0
    for buffer, offset in [*body.loads, *((store.buffer, store.offset) for store in body.stores)]:
        if {ROW, COLUMN} <= symbols_of(offset):
            units = [a for a, step in linear_form(offset)[0].items() if step == 1]
            by_row = any(ROW in symbols_of(a.args[0]) if a.args else a.text == ROW for a in units)
            by_column = any(COLUMN in symbols_of(a.args[0]) if a.args else a.text == COLUMN for a in units)
            across += buffer.likely_bytes * (by_row and not by_column)
            along += buffer.likely_bytes * by_column
    return across / max(across + along, 1)


def _repeats_work_on_columns(body: Body) -> bool:
    """Whether much is the same for all rows, as a batch norm's factors are."""
    terms = [term for term in reachable(store.value for store in body.stores) if term.on_columns]
    return sum(_DIVISION if term.op == "div" else 1 for term in terms if not term.on_rows) >= _DIVISION


def _for_float8_transposes(body: Body, most_rows: int, columns: int) -> Schedule:
    """A tile loads 16 KiB if it can, and each thread stores at least 16 bytes."""
    loaded = sum(
        buffer.dtype.itemsize for buffer, offset in body.loads if {ROW, COLUMN} <= symbols_of(offset)
    )
    height, width = (128, 128) if loaded <= 1 else (128, 64) if loaded == 2 else (64, 64)
    return Schedule(body.domain, min(height, most_rows), column_block_for(columns, width), warps=8)


def choose_schedule(body: Body, strips: int, processors: int) -> Schedule:
    domain = body.domain
    rows, columns = hint(domain.rows), max(hint(domain.columns), 1)
    most_rows = power_of_two(rows)
    reduces_rows = any(term.op in REDUCTIONS for term in reachable(store.value for store in body.stores))
    transposed = _transposed_share(body)

    if not reduces_rows:
        if transposed > 0.05 and not strips and all(store.buffer.dtype in FLOAT8 for store in body.stores):
            return _for_float8_transposes(body, most_rows, columns)
        if transposed > 0.05 and not strips:
            width = column_block_for(columns, 64)
            return Schedule(domain, min(4096 // width, most_rows), width, warps=8)
        tile = clamp(power_of_two(rows * columns // processors), 128, _TILE)
        width = column_block_for(columns, tile)
        height = min(tile // width, most_rows)
        warps = clamp(height * width // 128, 1, 4)
        if not strips and rows * columns >= _LEAST_FOR_TALL_TILES and _repeats_work_on_columns(body):
            height = min(height * _ROWS_TO_SHARE_WORK, most_rows)
        return Schedule(domain, height, width, warps, strips=strips)

    width = power_of_two(columns)
    if transposed > 0.5 and not strips:
        height = min(clamp(power_of_two(rows // (2 * processors)), 8, 128), most_rows)
        block = min(width, 4096 // height)
        looped = block < width or not isinstance(domain.columns, int)
        # Triton 3.6 can fail to reconcile vector loads with several results, and little data gains little.
        vectorised = len(body.stores) <= 2 or rows * columns > _MOST_UNVECTORISED
        warps = clamp(height * block // 512, 1, 8)
        return Schedule(domain, height, block, warps, looped, vectorised=vectorised)

    looped = not can_hold_row(domain.columns)
    if (
        columns >= _LONG_ROW
        and not strips
        and any(x.address.on_columns and x.value.level for x in body.stores)
    ):
        # With fewer rows under way, more of each is still in the cache for its second pass.
        return Schedule(domain, 1, 8192, warps=16, looped=True)
    width = clamp(width, 64, 2048) if looped else width
    height = 1 if width > 512 else clamp(power_of_two(rows // (4 * processors)), 1, _TILE // width)
    warps = clamp(height * width // (256 if looped or width <= 1024 else 512), 1, 8 if width <= 8192 else 16)
    return Schedule(domain, min(height, most_rows), width, warps, looped, strips)


def packed_schedule(body: Body, own: Schedule, is_small: bool) -> Schedule | None:
    """What a kernel takes in place of its `own` to share a launch. Sizes matter as little as they can."""
    if own.strips or not own.vectorised:
        return None
    levels = {store.value.level for store in body.stores}
    if levels == {0} and own.domain.rows == 1:
        return Schedule(own.domain, 1, 1 if own.domain.columns == 1 else _TILE, PACKED_WARPS)
    only_reduces = levels == {1} and not any(store.address.on_columns for store in body.stores)
    if only_reduces and own.row_block == 1 and own.column_block > 32 * PACKED_WARPS:
        return Schedule(own.domain, 1, 2 * _TILE, PACKED_WARPS, looped=True)
    # Fewer warps take fewer rows.
    height = max(own.row_block * PACKED_WARPS // max(own.warps, PACKED_WARPS), 1)
    is_no_slower = own.warps == PACKED_WARPS or (is_small and height * own.column_block <= 4 * _TILE)
    return replace(own, row_block=height, warps=PACKED_WARPS) if is_no_slower else None


def neighbours(schedule: Schedule) -> list[Schedule]:
    """What autotuning tries besides: other counts of warps, and tiles of half or twice the size."""
    rows, columns = schedule.row_block, schedule.column_block
    tiles = [(rows, columns)]
    # A block that spans the row may be holding it for a reduction.
    if schedule.looped or columns < hint(schedule.domain.columns):
        tiles += [(rows, columns * 2), (rows, columns // 2)]
    elif 2 * rows <= hint(schedule.domain.rows):
        tiles += [(rows * 2, columns), (rows // 2, columns)]
    candidates = (
        replace(schedule, row_block=height, column_block=width, warps=warps)
        for height, width in tiles
        for warps in (schedule.warps // 2, schedule.warps, schedule.warps * 2)
        if 1 <= warps <= 32
    )
    return [
        x for x in candidates if x != schedule and x.threads <= x.row_block * x.column_block <= 64 * x.threads
    ]
