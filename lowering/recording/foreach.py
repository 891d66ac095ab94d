"""Runs an op on lists of tensors, as optimizers use them, as one ordinary op for each tensor."""

from collections.abc import Callable
from typing import Any

import torch

from fusionbackend.lowering.torch_internals import OpOverload

_PREFIX = "_foreach_"
_RENAMED = {"maximum": "clamp_min", "minimum": "clamp_max", "norm": "linalg_vector_norm"}


def single_form(op: OpOverload, args: Any) -> Callable[..., Any] | None:
    """The op for one tensor, if `op` is one for lists."""
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or not name.startswith(_PREFIX):
        return None
    stem, in_place = name.removeprefix(_PREFIX).rstrip("_"), name.endswith("_")
    single = getattr(torch.ops.aten, _RENAMED.get(stem, stem) + "_" * in_place, None)
    if stem in ("addcmul", "addcdiv") and single:
        # A tensor here holds one factor for each item, which only its contents would tell.
        has_table = any(isinstance(argument, torch.Tensor) for argument in args[3:])
        return None if has_table else lambda x, a, b, value=1: single(x, a, b, value=value)
    if stem == "norm" and single:
        return lambda x, ord=2, dtype=None: single(x, ord, dtype=dtype)
    return single


def for_each(single: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> list[Any]:
    count = next(len(argument) for argument in args if isinstance(argument, list | tuple))
    return [
        single(
            *(argument[index] if isinstance(argument, list | tuple) else argument for argument in args),
            **kwargs,
        )
        for index in range(count)
    ]
