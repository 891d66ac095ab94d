"""Once gradients are derived, turns each matmul that rounds its factors into casts and a `scaled_matmul`."""

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Context, Node, Program, Value, rewrite
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION
from fusionbackend.lowering.ir.matching import operand_of, unstretched
from fusionbackend.lowering.symbolic.arithmetic import ceil_div, exact_quotient
from fusionbackend.lowering.symbolic.sizes import Size
from fusionbackend.lowering.transforms.float8.scaling import (
    Dims,
    Scaled,
    before_rounding,
    rounded,
    shared_dims,
    stretch_for,
    turned,
)

# The error of fast sums grows with their length. Up to here it is small beside that of the factors.
_MOST_FAST_TERMS = 1 << 15
# Times the largest sum of 2**22 products of float8 numbers, it is still a float32 number.
_MOST_SCALE = 2.0**80


def multiply_in_float8(program: Program, context: Context) -> Program:
    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        if not (rounding := P.rounding_of(node)):
            return None
        a, b = (_scaled(operands[i], shared_dims(rounding, i), rounding.dtype_of(i)) for i in range(2))
        # The library scales by rows only into bfloat16.
        dtype = torch.bfloat16 if rounding.by_row else node.output.dtype
        addends, columns = operands[2:], node.output.shape[1]
        if _shortfall(columns) != 0:  # Only in a second derivative, whose columns may be tokens.
            product = P.transpose(_product(b.transposed, a.transposed, [], dtype))
        elif addends and _is_bias(addends[0], dtype):
            product = _product(a, b, [unstretched(addends.pop())], dtype)
        else:
            product = _product(a, b, [], dtype)
        return [sum(addends, P.convert(product, node.output.dtype))]

    return rewrite(program, rule) if any(map(P.rounding_of, program.nodes)) else program


def _is_bias(addend: Value, dtype: torch.dtype) -> bool:
    """Whether the library can add it."""
    is_row = unstretched(addend).shape == (1, addend.shape[1])
    return is_row and addend.dtype is dtype and dtype in LOW_PRECISION


def _scaled(x: Value, dims: Dims, dtype: torch.dtype) -> Scaled:
    """A matrix and its transpose share their numbers, and one that forward has rounded keeps those."""
    if source := operand_of(x, P.permute):
        return _scaled(source, turned(dims), dtype).transposed
    if known := Scaled.behind(x):
        shape = tuple(1 if dim in dims else size for dim, size in enumerate(x.shape))
        if (known.scale.shape, known.numbers.dtype) == (shape, dtype):
            return known
        if not (source := before_rounding(known.numbers)):
            # The largest numbers may have been rounded up to 2**128.
            half = Scaled(known.numbers, known.scale * 0.5).restored(torch.float32)
            numbers, scale = rounded(half, stretch_for(half, dims, dtype), dtype)
            return Scaled(numbers, scale * 2)
        x = source
    return rounded(x, stretch_for(x, dims, dtype), dtype)


def _shortfall(size: Size) -> Size:
    unit = P.FLOAT8_ALIGNMENT
    return 0 if exact_quotient(size, unit) is not None else unit * ceil_div(size, unit) - size


def _product(a: Scaled, b: Scaled, bias: list[Value], dtype: torch.dtype) -> Value:
    terms = a.numbers.shape[1]
    left, right = (_padded(x.numbers, dim, _shortfall(terms)) for x, dim in ((a, 1), (b, 0)))
    is_fast = isinstance(terms, int) and terms <= _MOST_FAST_TERMS
    scales = (a.scale, b.scale) if a.scale.numel == b.scale.numel == 1 else _balanced(a.scale, b.scale)
    return P.scaled_matmul(left, right, *scales, *bias, dtype=dtype, is_fast=is_fast)


def _balanced(by_row: Value, by_column: Value) -> tuple[Value, Value]:
    """The library applies them in turn, so a huge one hands a power of two over to the other."""

    def excess(scales: Value) -> Value:
        largest = P.amax(P.where(P.lt(scales, torch.inf), scales, 0), dims=(0, 1))
        return P.maximum(largest * (1 / _MOST_SCALE), 1)

    shift = excess(by_column) / excess(by_row)
    return by_row * shift, by_column / shift


def _padded(x: Value, dim: int, zeros: Size) -> Value:
    if source := operand_of(x, P.permute):
        return P.transpose(_padded(source, 1 - dim, zeros))
    return P.pad(x, dim, 0, zeros)
