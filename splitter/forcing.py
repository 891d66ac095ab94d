"""Matches the ops that the user wants left out of compiled subgraphs."""

import functools
import operator
from collections.abc import Set

import torch
from torch import fx

from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.recording.records import Recording
from fusionbackend.splitter.origins import op_name


def plain_op_name(name: str) -> str:
    """`silu` for `torch.nn.functional.silu`, `aten::silu_` and `aten.silu.default` alike."""
    parts = name.lower().replace("::", ".").removeprefix("torch.ops.").split(".")
    is_overload = parts[0] == "aten" or (len(parts) == 3 and parts[0] not in ("torch", "nn"))
    stem = (
        parts[1]
        if is_overload and len(parts) > 1
        else "_".join(parts[-2:])
        if _is_family(parts)
        else parts[-1]
    )
    return stem.strip("_")


def _is_family(parts: list[str]) -> bool:
    """`torch.special.erf` is `special_erf` in a graph."""
    return len(parts) > 1 and parts[-2] in ("special", "linalg", "fft")


@functools.cache
def known_op_names() -> frozenset[str]:
    names = [name for owner in (torch, torch.Tensor, torch.nn.functional, operator) for name in dir(owner)]
    return frozenset(map(plain_op_name, [*names, "flex_attention", *torch_internals.registered_op_names()]))


def is_forced_out(node: fx.Node, recording: Recording, names: Set[str]) -> bool:
    """By the name that the user's code calls, or by that of an ATen op behind it."""
    if not names:
        return False
    ops = (
        call.foreign.name.rpartition("::")[2] if call.foreign else call.op.__name__
        for call in recording.calls
    )
    candidates = [name.split(".")[0] for name in (op_name(node), *ops)]
    return not names.isdisjoint(map(plain_op_name, candidates))
