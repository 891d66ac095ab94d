"""Pooling over small windows joins the kernels around it. For a maximum, forward saves one byte a window."""

import math
from typing import Any

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Context, Node, Program, Value, rewrite
from fusionbackend.lowering.prims.windows import Axes
from fusionbackend.lowering.symbolic.sizes import Shape, Size

_MOST_TAPS = 16
_RANKS = {name.format(rank): rank for rank in (2, 3) for name in ("avg_pool{}d", "max_pool{}d_with_indices")}


def write_out_pooling(program: Program, context: Context) -> Program:
    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        if node not in pools:
            return None
        if "max" in node.params["op"]:
            return _maximum(operands[0], pools[node], node.output.shape)
        return [_mean(operands[0], pools[node], node.output.shape, *node.params["settings"][3:])]

    candidates = (
        x for x in program.nodes if x.prim is P.pool and context.generates(P.window_sum, x.output.device)
    )
    pools = {node: axes for node in candidates if (axes := _axes_of(node))}
    return rewrite(program, rule) if pools else program


def _axes_of(node: Node) -> Axes | None:
    rank, x = _RANKS.get(node.params["op"]), node.inputs[0]
    if rank is None or not x.dtype.is_floating_point or 0 in x.shape:
        return None

    def for_each(setting: Any) -> tuple[Any, ...]:
        return setting * (rank // len(setting)) if isinstance(setting, tuple) else (setting,) * rank

    widths, steps, paddings, fourth, *_ = node.params["settings"]
    lists = [for_each(each) for each in (widths, steps or widths, paddings)]
    is_dilated = "max" in node.params["op"] and set(for_each(fourth)) != {1}
    is_fixed = all(isinstance(size, int) for each in lists for size in each)
    return tuple(zip(*lists)) if is_fixed and not is_dilated and math.prod(lists[0]) <= _MOST_TAPS else None


def _mean(
    x: Value, axes: Axes, shape: Shape, rounds_up: bool, counts_padding: bool, divisor: Size | None
) -> Value:
    total, leading = P.window_sum(P.widen(x), axes=axes, shape=shape), (1,) * (x.rank - len(axes))
    if divisor or (counts_padding and not rounds_up):
        return P.convert(total / (divisor or math.prod(width for width, _, _ in axes)), x.dtype)
    sides = x.shape[len(leading) :]
    if counts_padding:
        sides = tuple(side + 2 * padding for side, (_, _, padding) in zip(sides, axes))
        axes = tuple((width, step, 0) for width, step, _ in axes)
    counts = P.window_sum(
        P.full_like(total, 1, leading + sides), axes=axes, shape=leading + shape[len(leading) :]
    )
    return P.convert(total / counts, x.dtype)


def _maximum(x: Value, axes: Axes, shape: Shape) -> list[Value]:
    chosen = P.largest_tap(P.widen(x), axes=axes, shape=shape)
    tap = P.convert(chosen, torch.int64)
    places, later_taps = P.full_like(tap, 0), math.prod(width for width, _, _ in axes)
    for dim, (width, step, padding) in enumerate(axes, x.rank - len(axes)):
        later_taps //= width
        start = P.positions(tap, dim) * step - padding
        places = places * x.shape[dim] + start + P.fmod(P.trunc_div(tap, later_taps), width)
    return [P.convert(P.window_sum(P.widen(x), chosen, axes=axes, shape=shape), x.dtype), places]
