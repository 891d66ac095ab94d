"""Small windows over the last dimensions of an image, which a kernel reads tap by tap.

`axes` has the width, step and padding along each of those dimensions, and `shape` is the result's.
The taps of a window are numbered in row-major order. Those outside the image do not count.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from fusionbackend.lowering.ir import Kind, Primal, Primitive, TensorType, Value, require
from fusionbackend.lowering.symbolic.sizes import Shape

Axes = tuple[tuple[int, int, int], ...]


def taps_of(axes: Axes) -> Iterator[tuple[int, ...]]:
    return itertools.product(*(range(width) for width, _, _ in axes))


def _padded(x: torch.Tensor, axes: Axes) -> torch.Tensor:
    """With room for a last window that reaches past the padding."""
    return F.pad(x, [side for width, _, padding in reversed(axes) for side in (padding, padding + width)])


def _cut(x: torch.Tensor, last: Sequence[slice]) -> torch.Tensor:
    return x[(*[slice(None)] * (x.dim() - len(last)), *last)]


def _taps(padded: torch.Tensor, axes: Axes, shape: Sequence[int]) -> Iterator[torch.Tensor]:
    """For each tap, a view of its element of every window."""
    for tap in taps_of(axes):
        spans = zip(tap, axes, shape[-len(axes) :])
        yield _cut(
            padded, [slice(at, at + (count - 1) * step + 1, step) for at, (_, step, _), count in spans]
        )


class _Windows(Primitive):
    kind = Kind.MOVEMENT

    def infer(self, x: TensorType, *chosen: TensorType, axes: Axes, shape: Shape) -> TensorType:
        require(x.shape[: -len(axes)] == shape[: -len(axes)], "the leading dimensions differ")
        require(all(each.dtype is torch.int8 for each in chosen), "the taps are not bytes")
        return x.with_shape(shape)


class LargestTap(_Windows):
    """As in eager, the last NaN of each window, or else the first of its largest elements."""

    def infer(self, x: TensorType, *_: TensorType, axes: Axes, shape: Shape) -> TensorType:
        return super().infer(x, axes=axes, shape=shape).with_dtype(torch.int8)

    def reference(self, x: torch.Tensor, axes: Axes, shape: Any) -> torch.Tensor:
        best, chosen = x.new_full(shape, -torch.inf), x.new_zeros(shape, dtype=torch.int8)
        values, inside = (_taps(_padded(each, axes), axes, shape) for each in (x, torch.ones_like(x)))
        for tap, (value, is_inside) in reversed(list(enumerate(zip(values, inside)))):
            wins = (is_inside != 0) & ~best.isnan() & ~(value < best)
            best, chosen = value.where(wins, best), chosen.masked_fill_(wins, tap)
        return chosen


class WindowSum(_Windows):
    """The sum of each window, or only the tap that a second operand chooses."""

    def reference(self, x: torch.Tensor, *chosen: torch.Tensor, axes: Axes, shape: Any) -> torch.Tensor:
        total = x.new_zeros(shape)
        for tap, value in enumerate(_taps(_padded(x, axes), axes, shape)):
            total += value.where(chosen[0] == tap, 0) if chosen else value
        return total

    def vjp(self, primal: Primal, g: Value, axes: Axes, shape: Shape) -> list[Value | None]:
        x, *chosen = primal.inputs
        adjoint = window_spread if self is window_sum else window_sum
        return [adjoint(g, *chosen, axes=axes, shape=x.shape), *(None for _ in chosen)]


class WindowSpread(WindowSum):
    """The gradient of `window_sum`: each element gets the sum over the windows that it counts in."""

    def reference(self, x: torch.Tensor, *chosen: torch.Tensor, axes: Axes, shape: Any) -> torch.Tensor:
        total = _padded(x.new_zeros(shape), axes)
        for tap, view in enumerate(_taps(total, axes, x.shape)):
            view += x.where(chosen[0] == tap, 0) if chosen else x
        spans = zip(axes, shape[-len(axes) :])
        return _cut(total, [slice(padding, padding + size) for (_, _, padding), size in spans]).contiguous()


largest_tap = LargestTap("largest_tap")
window_sum = WindowSum("window_sum")
window_spread = WindowSpread("window_spread")
WINDOWS = (largest_tap, window_sum, window_spread)
