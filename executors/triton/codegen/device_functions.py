"""Triton functions that generated kernels call, under the name `fb`."""

import triton
import triton.language as tl

# The interpreter runs no assembly, and cannot multiply matrices of bfloat16.
_ON_GPU = tl.constexpr(not triton.knobs.runtime.interpret)
_TF32_PIECES = tl.constexpr("tf32x3")
# Replaces each of four results whose operand is too large for the series.
_FAR_TANH = tl.constexpr(
    "{ .reg .f32 a, t; .reg .pred far; abs.f32 a, $4;"
    + "".join(f" abs.f32 t, ${i}; max.f32 a, a, t;" for i in (5, 6, 7))
    + " setp.ge.f32 far, a, 0.55; @!far bra NEAR;"
    + "".join(
        f" abs.f32 a, ${i + 4}; setp.ge.f32 far, a, 0.55; mul.f32 t, a, 2.8853900817779268;"
        " ex2.approx.ftz.f32 t, t; add.f32 t, t, 1.0; rcp.approx.ftz.f32 t, t; fma.rn.f32 t, t, -2.0, 1.0;"
        f" @far copysign.f32 ${i}, ${i + 4}, t;"
        for i in range(4)
    )
    + " NEAR: }"
)


@triton.jit
def floor_div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(a % b < 0, a // b - 1, a // b)


@triton.jit
def floor_mod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(a % b < 0, a % b + b, a % b)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """NaN in either operand wins."""
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a < b) | (a != a), a, b)


@triton.jit
def softmax_step(peak: tl.tensor, total: tl.tensor, x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Add `x` to a running sum of `exp(x - peak)`, with one exponential whichever is larger."""
    gap = x - peak
    ratio = tl.exp(-tl.abs(gap))
    return tl.maximum(peak, x), tl.where(gap > 0, tl.fma(total, ratio, 1.0), total + ratio)


@triton.jit
def softmax_stride(peak: tl.tensor, total: tl.tensor, x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The same in fewer instructions, where each thread has one running sum for several float32 elements."""
    own = x.reshape(peak.numel, x.numel // peak.numel, can_reorder=True)
    higher = tl.maximum(peak, tl.max(own, 1))
    added = tl.sum(exp2((own - higher[:, None]) * 1.4426950408889634), 1)
    return higher, tl.fma(total, exp2((peak - higher) * 1.4426950408889634), added)


@triton.jit
def softmax_finish(
    peaks: tl.tensor, totals: tl.tensor, keep_dims: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    peak = tl.max(peaks, -1, keep_dims=keep_dims)
    return peak, tl.sum(totals * tl.exp(peaks - peak), -1, keep_dims=keep_dims)


@triton.jit
def uniform(seed: tl.tensor, block: tl.tensor, word: tl.tensor, stream: tl.tensor) -> tl.tensor:
    """The same numbers as `lowering.philox`. A thread's four neighbours share one block's rounds."""
    low = block.to(tl.uint32)
    zero = low * 0
    high = (block >> 32).to(tl.uint32) if block.dtype.primitive_bitwidth > 32 else zero
    a, b, c, d = tl.philox(seed, low, high, zero + stream.to(tl.uint32), zero)
    bits = tl.where(word < 2, tl.where(word == 0, a, b), tl.where(word == 2, c, d))
    return (bits >> 8).to(tl.float32) * 2.0**-24


@triton.jit
def piece(x: tl.tensor, kind: tl.tensor) -> tl.tensor:
    """The same numbers as `lowering.prims.thin`. The bound is the largest bfloat16."""
    is_finite = tl.abs(x) < float("inf")
    finite = tl.where(is_finite, x, 0.0)
    high = tl.clamp(finite, -3.3895313892515355e38, 3.3895313892515355e38).to(tl.bfloat16).to(tl.float32)
    middle = (finite - high).to(tl.bfloat16).to(tl.float32)
    small = tl.where(kind == 1, middle, finite - high - middle)
    return tl.where(kind == 0, tl.where(is_finite, high, x), tl.where(kind == 3, high, small))


@triton.jit
def saturate(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Four casts and their packing are one block, so that nothing reads a pair of results before that.

    ptxas 12.8 merges the three instructions, and gives such a reader a stale register.
    """
    if _ON_GPU and x.numel % 4 == 0:
        cast: tl.constexpr = "cvt.rn.satfinite." + ("e5m2" if dtype == tl.float8e5 else "e4m3") + "x2.f32"
        pairs: tl.constexpr = cast + " low, $2, $1; " + cast + " high, $4, $3; "
        block: tl.constexpr = "{ .reg .b16 low, high; " + pairs + "mov.b32 $0, {low, high}; }"
        return tl.inline_asm_elementwise(block, "=r,f,f,f,f", [x], tl.uint8, True, 4).to(dtype, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def to_float8(x: tl.tensor, limit: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """The card's cast saturates. Past `limit` eager gives the next bit pattern, an infinity or NaN."""
    bits = saturate(x, dtype).to(tl.uint8, bitcast=True)
    return (bits + (tl.abs(x) > limit).to(tl.uint8)).to(dtype, bitcast=True)


@triton.jit
def _approximately(instruction: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(instruction + ".f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def exp2(x: tl.tensor) -> tl.tensor:
    """One instruction, where `tl.exp2` adds more for results too small to matter in a softmax."""
    return _approximately("ex2.approx.ftz", x) if _ON_GPU else tl.exp2(x)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Five instructions. The quarters keep the reciprocal a normal number where the result is subnormal."""
    quarter = tl.fma(exp2(x * -1.4426950408889634), 0.25, 0.25)
    return 0.25 * (_approximately("rcp.approx.ftz", quarter) if _ON_GPU else 1.0 / quarter)


@triton.jit
def quick_tanh(x: tl.tensor) -> tl.tensor:
    """Its absolute error is about 2**-22."""
    divisor = exp2(x * 2.8853900817779268) + 1.0
    return tl.fma(_approximately("rcp.approx.ftz", divisor) if _ON_GPU else 1.0 / divisor, -2.0, 1.0)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """As accurate as libdevice's, which branches for each element. Here four neighbours branch together."""
    square = x * x
    series = tl.fma(tl.fma(square, 0.016437574, -0.0526718097), square, 0.13320725)
    near_zero = x * tl.fma(tl.fma(series, square, -0.333329466), square, 1.0)
    if _ON_GPU and x.numel % 4 == 0:
        return tl.inline_asm_elementwise(
            _FAR_TANH, "=f,=f,=f,=f,f,f,f,f,0,1,2,3", [x, near_zero], tl.float32, True, 4
        )
    else:
        size = quick_tanh(tl.abs(x))
        return tl.where(tl.abs(x) < 0.55, near_zero, tl.where(x < 0, -size, size))


@triton.jit
def rough_tanh(x: tl.tensor) -> tl.tensor:
    """Its relative error is up to 2**-11, an eighth of what rounding to bfloat16 causes."""
    return _approximately("tanh.approx", x) if _ON_GPU else quick_tanh(x)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return dot_onto(a, b, tl.zeros([a.shape[0], b.shape[1]], tl.float32))


@triton.jit
def dot_onto(a: tl.tensor, b: tl.tensor, sums: tl.tensor, pieces: tl.constexpr = _TF32_PIECES) -> tl.tensor:
    """A few products of `pieces` on tensor cores have the accuracy of one in float32."""
    if not _ON_GPU:
        return tl.dot(a.to(tl.float32), b.to(tl.float32), sums, input_precision="tf32x3")
    elif a.dtype == tl.float32:
        return tl.dot(a, b, sums, input_precision=pieces)
    else:
        return tl.dot(a, b, sums)


@triton.jit
def tile(tiles: tl.tensor_descriptor, head: tl.tensor, first: tl.tensor) -> tl.tensor:
    """Some positions of one head. Those past the end are zeros."""
    block = tiles.load([head.to(tl.int32), first.to(tl.int32), 0])
    return block.reshape(block.shape[1], block.shape[2])


@triton.jit
def matrix(
    first: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    step: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    described: tl.constexpr,
) -> tl.tensor_descriptor:
    """What `read` takes tiles of: a descriptor, or else the plain facts."""
    if described:
        tiles = tl.make_tensor_descriptor(first, [rows, columns], [step, 1], [height, width])
    else:
        tiles = first, rows, columns, step
    return tiles


@triton.jit
def read(
    tiles: tl.tensor_descriptor,
    row: tl.tensor,
    column: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    described: tl.constexpr,
) -> tl.tensor:
    """Elements past an edge are zeros."""
    if described:
        block = tiles.load([tl.cast(row, tl.int32), tl.cast(column, tl.int32)])
    else:
        first, rows, columns, step = tiles
        down, across = row + tl.arange(0, height)[:, None], column + tl.arange(0, width)[None, :]
        block = tl.load(first + down.to(tl.int64) * step + across, (down < rows) & (across < columns), 0.0)
    return block


@triton.jit
def parts(x: tl.tensor, count: tl.constexpr) -> tl.tuple:
    """Its columns in `count` blocks, a power of two."""
    if count == 1:
        blocks = (x,)
    else:
        left, right = x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()
        blocks = parts(left, count // 2) + parts(right, count // 2)
    return blocks


@triton.jit
def entry(table: tl.tensor, position: tl.tensor, READ: tl.constexpr) -> tl.tensor:
    """An entry of a pack's table. On a GPU that is a parameter, which the instructions in `READ` index."""
    if _ON_GPU:
        offset = (8 * position).to(tl.int64)
        return tl.inline_asm_elementwise(READ, "=l,l", [offset], tl.int64, is_pure=True, pack=1)
    else:
        return tl.load(table + position)


@triton.jit
def header_of(table: tl.tensor, program: tl.tensor, READ: tl.constexpr) -> tl.tensor:
    """That of the last member of a pack that starts at or before this program."""
    low = tl.full([], 1, tl.int32)
    high = entry(table, low - 1, READ).to(tl.int32)
    while low < high:
        middle = (low + high + 1) >> 1
        has_started = entry(table, middle, READ).to(tl.int32) <= program
        low = tl.where(has_started, middle, low)
        high = tl.where(has_started, high, middle - 1)
    return entry(table, low, READ)


@triton.jit
def pointer(address: tl.tensor, dtype: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    result = address.to(tl.pointer_type(dtype))
    if ALIGNED:
        result = tl.multiple_of(result, 16)
    return result
