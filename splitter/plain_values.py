"""Nodes that only compute Python values: sizes, answers about the machine, and records of settings."""

import dataclasses
from typing import Any

import torch
from torch import fx

from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.aten.scalars import SYMBOLIC
from fusionbackend.lowering.trees import leaves
from fusionbackend.splitter.origins import op_name

_DATA = (int, float, str, torch.dtype, torch.device)
_TRUSTED_PACKAGES = ("torch", "builtins", "math", "operator", "_operator")


def is_query(node: fx.Node) -> bool:
    """Whether a call has no effect, and Dynamo has taken its result for a constant."""
    example = node.meta.get("example_value")
    if isinstance(example, list) or not all(isinstance(leaf, _DATA) for leaf in leaves(example, object)):
        return False
    if node.op == "call_method" or str(node.target).startswith("aten.sym_"):
        return True
    package = (getattr(node.target, "__module__", None) or "").partition(".")[0]
    return package in _TRUSTED_PACKAGES and not (
        node.target is torch.seed
        or torch_internals.is_operator(node.target)
        or op_name(node) in torch_internals.REGION_OPENERS | torch_internals.REGION_CLOSERS
    )


def builds_record(node: fx.Node) -> bool:
    """Whether a call makes a named tuple or a frozen dataclass."""
    kind: Any = node.target
    if not isinstance(kind, type):
        return False
    is_frozen = dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen  # type: ignore[attr-defined]
    return is_frozen or (issubclass(kind, tuple) and hasattr(kind, "_fields"))


def is_constant(value: Any) -> bool:
    return not any(isinstance(leaf, SYMBOLIC) for leaf in leaves(value, object))
