"""Triton functions that generated kernels call, under the name `fb`."""

import triton
import triton.language as tl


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
