"""Whether a generated matmul beats the library's and a second kernel. Times are microseconds on an H100.

A program runs its epilogue while its tensor cores wait, so only a light one gains. The numbers are fitted
to `scripts/matmuls.py`.
"""

import math

from fusionbackend.executors.triton.codegen.terms import COLUMN, reachable
from fusionbackend.executors.triton.products.epilogue import Epilogue
from fusionbackend.executors.triton.products.printer import COLUMNS, ROWS
from fusionbackend.lowering.symbolic.arithmetic import ceil_div, exact_quotient, linear_form
from fusionbackend.lowering.symbolic.sizes import Size, hint, of_atom, symbols_of

# A smaller gain is not worth the seconds that the kernel takes to compile.
_LEAST_GAIN = 1.03
# Shorter sums have not been measured.
_LEAST_DEPTH = 512
_BYTES_PER_MICROSECOND = 3.1e6
# For one tile: each term of its sums, and all else.
_OUR_TERM, _OUR_REST = 0.0113, 0.5
_LIBRARYS_TERM, _LIBRARYS_REST = 0.0115, 1.7
# For one tile's epilogue: each byte of an element, each instruction, and the masks of a ragged edge.
_LOADED_BYTE, _STORED_BYTE, _INSTRUCTION, _MASKS = 1.0, 0.5, 0.12, 2.0
_SINGLE_INSTRUCTIONS = (
    *("add", "sub", "mul", "neg", "abs", "where", "convert", "maximum", "minimum", "index", "below"),
    *("at_least", "eq", "ne", "lt", "le", "gt", "ge", "bitwise_and", "bitwise_or", "bitwise_not"),
)
_INSTRUCTIONS = {
    **dict.fromkeys(_SINGLE_INSTRUCTIONS, 1),
    **dict.fromkeys(("tile", "load"), 0),
    **dict.fromkeys(("div", "reciprocal", "exp", "sigmoid"), 40),
    "erf": 60,
}
_MOST_INSTRUCTIONS = 120


def is_faster(body: Epilogue, separate_bytes: int, processors: int) -> bool:
    """`separate_bytes` are those that the epilogue would move as a kernel of its own."""
    depth = hint(body.product.left.layout.shape[1])
    tiles = hint(body.domain.rows * body.domain.columns) / (ROWS * COLUMNS)
    apart = tiles / processors * (depth * _LIBRARYS_TERM + _LIBRARYS_REST)
    apart += separate_bytes / _BYTES_PER_MICROSECOND
    together = _rounds(body, processors) * (depth * _OUR_TERM + _OUR_REST + _epilogue_time(body))
    return depth >= _LEAST_DEPTH and together * _LEAST_GAIN < apart


def _rounds(body: Epilogue, processors: int) -> float:
    """Where sizes change, the last round is half idle on average."""
    tiles = ceil_div(body.domain.rows, ROWS) * ceil_div(body.domain.columns, COLUMNS)
    return -(-tiles // processors) if isinstance(tiles, int) else max(hint(tiles) / processors + 0.5, 1)


def _epilogue_time(body: Epilogue) -> float:
    terms = [x for x in reachable(store.value for store in body.stores) if x.on_rows and x.on_columns]
    loads = [term for term in terms if term.op == "load"]
    if not all(map(_runs_along_rows, [*(x.data[1] for x in loads), *(x.offset for x in body.stores)])):
        return math.inf
    loaded = sum(term.dtype.itemsize for term in loads)
    stored = sum(store.value.dtype.itemsize for store in body.stores)
    is_ragged = any(exact_quotient(*pair) is None for pair in zip(body.domain, (ROWS, COLUMNS)))
    work = _INSTRUCTION * sum(_INSTRUCTIONS.get(term.op, _MOST_INSTRUCTIONS) for term in terms)
    return loaded * _LOADED_BYTE + stored * _STORED_BYTE + work + is_ragged * _MASKS


def _runs_along_rows(offset: Size) -> bool:
    """Any other access would not be vectorised."""
    steps = {
        atom: step for atom, step in linear_form(offset)[0].items() if COLUMN in symbols_of(of_atom(atom))
    }
    return [(atom.op, step) for atom, step in steps.items()] == [("symbol", 1)]
