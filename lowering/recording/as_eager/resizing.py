"""Resizing of images, which goes to torch's kernels wherever its decompositions differ from them.

Where rounding leaves a side unchanged or doubled, each kernel ignores the factor in its own way.
The kernels also round integers in their own way, and refuse most of them.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.recording.as_eager.undecomposed import undecomposed
from fusionbackend.lowering.trees import leaves, map_leaves

aten = torch.ops.aten

_MODES = {
    "nearest": (1, 2, 3),
    "nearest-exact": (1, 2, 3),
    "linear": (1,),
    "bilinear": (2,),
    "bicubic": (2,),
    "trilinear": (3,),
}


def _interpolate(
    input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", *rest: Any, **named: Any
) -> Tensor:
    scale_factor = map_leaves(scale_factor, _as_float_if_fixed)
    if mode == "area":
        return F.interpolate(input, size, scale_factor, mode, *rest, **named)
    resize = _by_kernel if _needs_kernel(input, scale_factor) else F.interpolate
    result = resize(input, size, scale_factor, mode, *rest, **named)
    return result.contiguous(memory_format=torch_internals.suggested_memory_format(input))


def _needs_kernel(image: Tensor, settings: Any) -> bool:
    return not (image.is_floating_point() and all(each.is_integer() for each in leaves(settings, float)))


def _as_float_if_fixed(number: Any) -> Any:
    is_fixed = isinstance(number, torch.SymFloat) and torch_internals.expression_of(number).is_number
    return float(torch_internals.expression_of(number)) if is_fixed else number


def _for_each_side(setting: Any, image: Tensor) -> Sequence[Any]:
    return setting if isinstance(setting, list | tuple) else [setting] * (image.dim() - 2)


def _op_name(mode: str, rank: int, antialias: bool = False) -> str:
    name = f"upsample_{mode.replace('-', '_')}{rank}d{'_aa' * antialias}"
    return f"_{name}" if antialias or mode == "nearest-exact" else name


def _by_kernel(
    input: Tensor,
    size: Any,
    scale_factor: Any,
    mode: str,
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """The call that `F.interpolate` ends in. Torch's own way there takes no symbolic sizes."""
    factors = _for_each_side(scale_factor, input) if size is None else []
    sides = [torch.sym_int(side * factor) for side, factor in zip(input.shape[2:], factors)]
    op = getattr(aten, _op_name(mode, input.dim() - 2, antialias)).default
    corners = [] if mode.startswith("nearest") else [bool(align_corners)]
    scales = [] if recompute_scale_factor else map(float, factors)
    return undecomposed(op, input, sides or _for_each_side(size, input), *corners, *scales)


def _called_directly(op: Callable[..., Tensor], mode: str, *args: Any, **kwargs: Any) -> Tensor:
    args, kwargs = given = map_leaves((args, kwargs), _as_float_if_fixed)
    image = leaves(given, Tensor)[0]
    if not _needs_kernel(image, given):
        return op(*args, **kwargs)
    # One overload takes the factors as a list, in place of the size. The other takes each beside it.
    names = ["input", "output_size", *["align_corners"] * ("nearest" not in mode), "scale_factors"]
    named = dict(zip(names, args)) | kwargs
    if len(args) > len(names) or not isinstance(named.get("scale_factors", 0), list | tuple | None):
        return undecomposed(op, *args, **kwargs)
    return _by_kernel(image, named["output_size"], named["scale_factors"], mode, named.get("align_corners"))


def _direct_forms() -> Iterator[tuple[Any, Callable[..., Tensor]]]:
    for mode, ranks in _MODES.items():
        for name in (_op_name(mode, rank) for rank in ranks):
            packet = getattr(aten, name)
            for op in (packet, packet.default, packet.vec, getattr(torch_internals.nn_functions, name)):
                yield op, functools.partial(_called_directly, op, mode)


FORMS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((F.interpolate, F.upsample, F.upsample_nearest), _interpolate),
    F.upsample_bilinear: functools.partial(_interpolate, mode="bilinear", align_corners=True),
    **dict(_direct_forms()),
}
