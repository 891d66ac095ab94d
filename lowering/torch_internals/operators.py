"""What torch knows of an operator, and the private ones that are called directly."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._higher_order_ops.effects import has_effects

OpOverload = torch._ops.OpOverload
HigherOrderOperator = torch._ops.HigherOrderOperator
# What `torch.nn.functional` calls.
nn_functions = torch._C._nn


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def is_composite(op: OpOverload) -> bool:
    return op._can_decompose()


def can_decompose(op: OpOverload) -> bool:
    return op in decomposition_table


def op_named(name: str) -> OpOverload:
    return torch._library.utils.lookup_op(name)


def has_declared_effect(op: OpOverload) -> bool:
    return has_effects(op) or op in torch.fx.node._side_effectful_functions


def wait_op() -> OpOverload:
    return torch.ops._c10d_functional.wait_tensor.default


def decomposition_of(op: OpOverload) -> Callable[..., Any]:
    return decomposition_table[op]


def higher_order_name(target: Any) -> str | None:
    return target.name() if isinstance(target, HigherOrderOperator) else None


def is_flex_attention(target: Any) -> bool:
    return higher_order_name(target) == "flex_attention"


def is_operator(target: Any) -> bool:
    return isinstance(target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)


def registered_op_names() -> list[str]:
    return [name.partition("::")[2].partition(".")[0] for name in torch._C._dispatch_get_all_op_names()]


def times_each(tensor: torch.Tensor, factors: list[int]) -> Sequence[torch.Tensor]:
    """In one kernel."""
    return torch._foreach_mul([tensor] * len(factors), factors)


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """In one launch if they are alike."""
    torch._foreach_copy_(targets, sources)


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Fail as a kernel's own assertion does, without waiting for the device."""
    torch._assert_async(condition, *[message] * bool(message))


def convolves_by_cudnn(x: torch.Tensor, weight: torch.Tensor, settings: Sequence[Any]) -> bool:
    return bool(torch._C._select_conv_backend(x, weight, None, *settings).name == "Cudnn")


def scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    a_scale: torch.Tensor,
    b_scale: torch.Tensor,
    bias: torch.Tensor | None,
    is_fast: bool,
    out: torch.Tensor,
) -> torch.Tensor:
    return torch._scaled_mm(a, b, a_scale, b_scale, bias, None, out.dtype, is_fast, out=out)
