"""Whether a generated matmul beats the library's and a second kernel. Times are microseconds on an H100.

A program runs its epilogue while its tensor cores wait, so a heavy one gains little or nothing. The numbers
are fitted to `scripts/matmuls.py`.
"""

import enum
import math
from collections.abc import Sequence

import torch

from fusionbackend.executors.torch.padding import ALIGNED_LENGTH
from fusionbackend.executors.triton.codegen.body import Store
from fusionbackend.executors.triton.codegen.schedule import can_hold_row
from fusionbackend.executors.triton.codegen.terms import COLUMN, reachable
from fusionbackend.executors.triton.products.epilogue import Epilogue
from fusionbackend.executors.triton.products.tiles import FEW_ROWS, LARGE, MOST_SHORT_TERMS
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION
from fusionbackend.lowering.symbolic.arithmetic import ceil_div, exact_quotient, linear_form
from fusionbackend.lowering.symbolic.sizes import Size, hint, of_atom, symbols_of


class Form(enum.Flag):
    DENSE = enum.auto()
    # A dense one to which a short product is added.
    LOW_RANK = enum.auto()
    THIN = enum.auto()
    GROUPED = enum.auto()
    FEW_ROWS = enum.auto()
    VECTORS = enum.auto()
    DEPTHWISE = enum.auto()
    PACKS = enum.auto()


# By compute capability, the forms that have been timed against the libraries. No other is used on a GPU.
MEASURED = {(9, 0): ~Form(0)}
# Without tensor cores, more rows than these would take longer than reading the weight.
_MOST_VECTORS = 4
# The elements of a weight that is worth a kernel of its own, and of the rows of weights that a program holds.
_LEAST_WEIGHT, _MOST_HELD = 1 << 16, 1 << 16
# A smaller gain is not worth the seconds that the kernel takes to compile.
_LEAST_GAIN = 1.03
# Shorter sums have not been measured.
_LEAST_DEPTH = 512
# For an elementwise kernel, and for a short product that the library adds to a matrix.
_BYTES_PER_MICROSECOND, _UPDATED_BYTES_PER_MICROSECOND = 3.1e6, 1.7e6
# For one tile: each term of its sums, and all else.
_OUR_TERM, _OUR_REST = 0.0113, 0.5
_LIBRARYS_TERM, _LIBRARYS_REST = 0.0115, 1.7
# For one tile's epilogue: each byte of an element, each instruction, and the masks of a ragged edge.
_LOADED_BYTE, _STORED_BYTE, _INSTRUCTION, _MASKS = 1.0, 0.5, 0.12, 2.0
# Two programs on a processor take longer for a tile and for loads, and overlap a share of the instructions.
_PAIRED_REST, _PAIRED_LOADS, _OVERLAPPED = 0.8, 1.4, 0.5
# Their tiles have not been measured with longer sums.
_MOST_PAIRED_TERMS = 2048
# For reading a tile back: the wait, and each byte of an element, which is still in the cache.
_READ_BACK, _CACHED_BYTE = 1.0, 0.25
# For the short product of one tile.
_SHORT_PRODUCT = 2.0
_SINGLE_INSTRUCTIONS = (
    *("add", "sub", "mul", "neg", "abs", "where", "convert", "maximum", "minimum", "index", "below"),
    *("at_least", "eq", "ne", "lt", "le", "gt", "ge", "bitwise_and", "bitwise_or", "bitwise_not"),
)
_INSTRUCTIONS = {
    **dict.fromkeys(_SINGLE_INSTRUCTIONS, 1),
    **dict.fromkeys(("tile", "load"), 0),
    "sigmoid": 12,
    **dict.fromkeys(("div", "reciprocal", "exp"), 40),
    **dict.fromkeys(("erf", "tanh"), 30),
}
_MOST_INSTRUCTIONS = 120


def form_of(body: Epilogue) -> Form:
    main, *short = body.products
    if main.node.prim is not P.matmul:
        return Form.GROUPED
    if short:
        return Form.LOW_RANK
    has_few = isinstance(body.domain.rows, int) and body.domain.rows <= FEW_ROWS
    return Form.FEW_ROWS if has_few else Form.DENSE


def is_short_update(matmul: Node) -> bool:
    terms = matmul.inputs[0].shape[1]
    return len(matmul.inputs) == 3 and isinstance(terms, int) and terms <= MOST_SHORT_TERMS


def suits_vectors(matmul: Node) -> bool:
    (rows, terms), weight = matmul.inputs[0].shape, matmul.inputs[1]
    has_few = isinstance(rows, int) and 0 < rows <= _MOST_VECTORS and can_hold_row(terms)
    is_large = (
        isinstance(weight.numel, int) and weight.numel >= _LEAST_WEIGHT and min(map(hint, weight.shape)) > 1
    )
    return has_few and is_large and weight.dtype in (*LOW_PRECISION, torch.float32)


def suits_siblings(matmul: Node) -> bool:
    rows, weight = matmul.inputs[0].shape[0], matmul.inputs[1]
    return isinstance(rows, int) and rows <= FEW_ROWS and hint(weight.numel) >= _LEAST_WEIGHT


def can_share_vectors(matmuls: Sequence[Node]) -> bool:
    """Whether one program can take its share of each weight."""
    x, lengths = matmuls[0].inputs[0], [hint(node.output.shape[1]) for node in matmuls]
    is_even = all(node.inputs[0] is x and not length % min(lengths) for node, length in zip(matmuls, lengths))
    return is_even and sum(lengths) // min(lengths) * max(hint(x.shape[1]), 4096) <= _MOST_HELD


def is_faster(body: Epilogue, separate_bytes: int, processors: int) -> bool:
    """`separate_bytes` are those that its last part would move as a step of its own."""
    main = body.products[0]
    # It saves a launch, and reading the weight takes the rest of the time.
    if form_of(body) is Form.FEW_ROWS:
        return hint(main.node.inputs[1].numel) >= _LEAST_WEIGHT
    depth = hint(main.left.layout.shape[1])
    tiles = hint(body.domain.rows * body.domain.columns) / (LARGE.rows * LARGE.columns)
    apart = tiles / processors * (depth * _LIBRARYS_TERM + _LIBRARYS_REST)
    is_update = len(body.nodes) == len(body.products)
    apart += separate_bytes / (_UPDATED_BYTES_PER_MICROSECOND if is_update else _BYTES_PER_MICROSECOND)
    return depth >= _LEAST_DEPTH and _rounds(body, processors) * tile_time(body) * _LEAST_GAIN < apart


def tile_time(body: Epilogue) -> float:
    """For as many elements as a large tile has."""
    # Triton does not pipeline the joined loops over tiles and steps if they hold an assertion.
    if not body.later and any(term.op == "checked" for term in reachable(x.value for x in body.stores)):
        return math.inf
    (main, *short), (of_product, of_work) = body.products, body.segments
    depth, is_paired = hint(main.left.layout.shape[1]), body.tile.at_once > 1
    if is_paired and depth > _MOST_PAIRED_TERMS:
        return math.inf
    is_ragged = any(exact_quotient(*pair) is None for pair in zip((body.domain.rows, body.width), body.tile))
    rest = _OUR_REST + _SHORT_PRODUCT * len(short) + _PAIRED_REST * is_paired + _MASKS * is_ragged
    later = _READ_BACK + _work_time(body, body.later) * of_work / of_product if body.later else 0
    return depth * _OUR_TERM + rest + _work_time(body, body.stores) + later


def _rounds(body: Epilogue, processors: int) -> float:
    """Where sizes change, the last round is half idle on average."""
    tiles = ceil_div(body.domain.rows, body.tile.rows) * ceil_div(body.width, body.tile.columns)
    programs = processors * body.tile.at_once
    rounds = -(-tiles // programs) if isinstance(tiles, int) else max(hint(tiles) / programs + 0.5, 1)
    return rounds * body.segments.of_product


def _work_time(body: Epilogue, stores: Sequence[Store]) -> float:
    terms = [x for x in reachable(store.value for store in stores) if x.on_rows and x.on_columns]
    loads = [term for term in terms if term.op == "load"]
    if not all(map(_runs_along_rows, [*(x.data[1] for x in loads), *(x.offset for x in stores)])):
        return math.inf
    cached = {product.out.buffer for product in body.products}
    # A guard leaves out about half.
    sizes = ((term.data[0], term.dtype.itemsize / (2 if term.data[2] else 1)) for term in loads)
    loaded = sum(size * (_CACHED_BYTE if buffer in cached else _LOADED_BYTE) for buffer, size in sizes)
    stored = sum(store.value.dtype.itemsize for store in stores if store.mode == "store")
    work = _INSTRUCTION * sum(_INSTRUCTIONS.get(term.op, _MOST_INSTRUCTIONS) for term in terms)
    if body.tile.at_once > 1:
        loaded, work = loaded * _PAIRED_LOADS, work * (1 - _OVERLAPPED)
    return loaded + stored * _STORED_BYTE + work


def _runs_along_rows(offset: Size) -> bool:
    """Any other access would not be vectorised. It may start again at each head."""
    steps = {
        atom: step for atom, step in linear_form(offset)[0].items() if COLUMN in symbols_of(of_atom(atom))
    }
    is_aligned = all(x.op == "symbol" or exact_quotient(x.args[1], ALIGNED_LENGTH) is not None for x in steps)
    return is_aligned and [step for atom, step in steps.items() if atom.op != "//"] == [1]
