"""Runs an op on lists of tensors, as optimizers use them, as one ordinary op for each tensor."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from fusionbackend.lowering.recording.records import Recording, Slot, TensorMeta
from fusionbackend.lowering.torch_internals import OpOverload
from fusionbackend.lowering.trees import leaves, map_leaves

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
    return [
        single(*(x[index] if isinstance(x, list | tuple) else x for x in args), **kwargs)
        for index in range(_length(args))
    ]


def _length(args: Any) -> int:
    return next((len(argument) for argument in args if isinstance(argument, list | tuple)), 0)


def has_separate_items(target: Any, args: Any, kwargs: dict[str, Any], with_grad: bool) -> bool:
    """Whether a node's items can be recorded one by one. Autograd would give them one history."""
    name = getattr(target, "__name__", "")
    if not name.startswith(_PREFIX) or target is not getattr(torch, name, None) or _length(args) < 2:
        return False
    shared = leaves([x for x in args if not isinstance(x, list | tuple)], TensorMeta)
    if any(meta.type.shape for meta in shared) or any(isinstance(x, list | tuple) for x in kwargs.values()):
        return False
    return not (with_grad and any(meta.requires_grad for meta in leaves((args, kwargs), TensorMeta)))


def by_items(record: Callable[[Any], Recording], args: Any, kwargs: dict[str, Any]) -> Recording:
    """Join the recordings of lists of one item each. Most are alike, and so are made only once."""

    def item(arguments: Any, index: int) -> tuple[Any, ...]:
        return tuple([x[index]] if isinstance(x, list | tuple) else x for x in arguments)

    fresh = map(Slot, itertools.count())
    places, named = map_leaves((args, kwargs), lambda x: next(fresh) if isinstance(x, TensorMeta) else x)
    whole, results = Recording(), []
    for index in range(_length(args)):
        part = record(item(args, index))
        whole.items[part] = leaves((item(args, index), kwargs), TensorMeta)
        given = leaves((item(places, index), named), Slot)
        slots = defaultdict(fresh.__next__, zip(map(Slot, itertools.count()), given))
        results.append(_append(whole, part, slots))
    if results[0] is not None:
        whole.result = type(results[0])(slot for (slot,) in results)
    return whole


def _append(whole: Recording, part: Recording, slots: dict[Slot, Slot]) -> Any:
    """Returns the part's result."""

    def renamed(tree: Any) -> Any:
        return map_leaves(tree, lambda x: slots[x] if isinstance(x, Slot) else x)

    for call in part.calls:
        args, kwargs, results = renamed((call.args, call.kwargs, call.results))
        whole.calls.append(dataclasses.replace(call, args=args, kwargs=kwargs, results=results))
    whole.final_metas.update((slots[slot], meta) for slot, meta in part.final_metas.items())
    whole.homes.update((slots[slot], slots[home]) for slot, home in part.homes.items())
    whole.written.update(map(slots.__getitem__, part.written))
    return renamed(part.result)
