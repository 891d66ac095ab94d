"""Pooling, and other ops on neighbourhoods of an image."""

from collections.abc import Sequence
from typing import Any

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.aten.registry import Call, aten, lowers, static
from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.symbolic.sizes import Size, product
from fusionbackend.lowering.torch_internals import OpOverload, schema_of


def _lower_pooling(op: OpOverload) -> None:
    parameters = schema_of(op).arguments[1:]

    @lowers(op)
    def pool(call: Call, x: Value, *given: Any) -> Sequence[Value]:
        # The backward ops have no defaults.
        settings = [*given, *(parameter.default_value for parameter in parameters[len(given) :])]
        fixed = tuple(tuple(item) if isinstance(item, list) else item for item in settings)
        params = {"op": op.overloadpacket.__name__, "shape": call.out.shape, "settings": fixed}
        return call.builder.apply(P.pool, [x], params)


for _rank in "23":
    for _name in ("avg_pool{}d", "_adaptive_avg_pool{}d", "max_pool{}d_with_indices", "adaptive_max_pool{}d"):
        _lower_pooling(getattr(aten, _name.format(_rank)).default)
for _rank, _linear in zip("123", ("linear", "bilinear", "trilinear")):
    for _name in ("upsample_nearest", "_upsample_nearest_exact", f"upsample_{_linear}"):
        _lower_pooling(getattr(aten, f"{_name}{_rank}d").default)
for _packet in (aten.upsample_bicubic2d, aten._upsample_bilinear2d_aa, aten._upsample_bicubic2d_aa):
    _lower_pooling(_packet.default)


def _resampled(call: Call, x: Value, widths: Sequence[Size], source_of: Any) -> Value:
    x = P.widen(x)
    for dim, before in zip(reversed(range(x.rank)), widths[::2]):
        positions = P.iota(call.builder, call.out.shape[dim], x.device) - before
        rows = P.gather(P.move_dims(x, first=(dim,)), source_of(positions, x.shape[dim] - 1))
        x = P.permute(rows, dims=(*range(1, dim + 1), 0, *range(dim + 1, x.rank)))
    return x


@lowers(aten.reflection_pad1d.default, aten.reflection_pad2d.default, aten.reflection_pad3d.default)
def reflection_pad(call: Call, x: Value, widths: Sequence[Size]) -> Value:
    return _resampled(call, x, widths, lambda at, last: P.sub(last, P.abs(P.sub(last, P.abs(at)))))


@lowers(aten.replication_pad1d.default, aten.replication_pad2d.default, aten.replication_pad3d.default)
def replication_pad(call: Call, x: Value, widths: Sequence[Size]) -> Value:
    return _resampled(call, x, widths, lambda at, last: P.minimum(P.maximum(at, 0), last))


@lowers(aten.channel_shuffle.default)
def channel_shuffle(call: Call, x: Value, groups: int) -> Value:
    batch, channels, *rest = x.shape
    grouped = P.reshape(x, shape=(batch, groups, static(channels) // static(groups), *rest))
    return P.reshape(P.transpose(grouped, 1, 2), shape=x.shape)


@lowers(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(call: Call, x: Value, grid: Value, *settings: Any) -> Value:
    return P.grid_sample(x, grid, settings=settings)


# Eager's choice for bilinear sampling with zeros outside and aligned corners.
lowers(aten.cudnn_grid_sampler.default)(lambda call, x, grid: grid_sample(call, x, grid, 0, 0, True))


def _by_channel(x: Value, sides: int) -> Value:
    return P.reshape(x, shape=(product(x.shape[:-sides]), product(x.shape[-sides:])))


@lowers(aten.max_unpool2d.default, aten.max_unpool3d.default)
def max_unpool(call: Call, x: Value, positions: Value, sides: Sequence[Size], *_: Any) -> Value:
    zeros = P.full(call.builder, 0, call.out)
    zeros, x, positions = (_by_channel(each, len(sides)) for each in (zeros, x, positions))
    filled = P.scatter(zeros, x, *P.coordinates_along(positions, 1), accumulate=False)
    return P.reshape(filled, shape=call.out.shape)


@lowers(aten.fractional_max_pool2d.default, aten.fractional_max_pool3d.default)
def fractional_max_pool(call: Call, x: Value, window: Any, sides: Any, samples: Value) -> tuple[Value, Value]:
    rank, type = len(sides), call.out.with_dtype(torch.int64)
    settings = tuple(window), tuple(sides)
    positions = P.look_up(
        f"fractional_max_pool{rank}d", [x], type, *settings, random_samples=samples, result=1
    )
    chosen = P.take_along(_by_channel(P.widen(x), rank), _by_channel(positions, rank), 1)
    return P.reshape(chosen, shape=type.shape), positions
