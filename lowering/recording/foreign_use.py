"""What a call of foreign code does, as far as its schema or its kernel tells."""

from typing import Any

import torch

from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.prims.foreign import Callee
from fusionbackend.lowering.torch_internals import OpOverload
from fusionbackend.lowering.trees import leaves
from fusionbackend.lowering.unsupported import Reason, Unsupported

_COLLECTIVES = ("_c10d_functional", "_c10d_functional_autograd", "_dtensor")


def foreign_use(op: Any, args: Any, kwargs: Any) -> tuple[Callee, str, list[torch.Tensor], bool]:
    """The kind of a call, its name, the tensors that it writes to, and whether it has any other effect."""
    if torch_internals.is_triton_launch(op):
        name, keys = torch_internals.triton_kernel_and_writes(kwargs)
        return Callee.TRITON_KERNEL, name, [kwargs["kwargs"][key] for key in keys], not keys
    if not isinstance(op, OpOverload):
        raise Unsupported(f"calls {op}, a higher-order op", Reason.HIGHER_ORDER_OP)
    schema, written = torch_internals.schema_of(op), written_arguments(op, args, kwargs)
    if any(result.alias_info and not result.alias_info.is_write for result in schema.returns):
        raise Unsupported(f"{op} returns a view, and has no lowering", Reason.ALIASING)
    if op.namespace == "aten":
        return Callee.SIZING_OP, op.name(), written, True
    if op.namespace in _COLLECTIVES:
        if written:
            raise Unsupported(f"{op} is a collective that works in place", Reason.UNSUPPORTED_OP)
        return Callee.COLLECTIVE, op.name(), [], True
    has_effect = torch_internals.has_declared_effect(op) or not (written or schema.returns)
    return Callee.CUSTOM_OP, op.name(), written, has_effect


def written_arguments(op: OpOverload, args: Any, kwargs: Any) -> list[torch.Tensor]:
    parameters = torch_internals.schema_of(op).arguments
    given = {**dict(zip((parameter.name for parameter in parameters), args)), **kwargs}
    written = [p.name for p in parameters if p.alias_info and p.alias_info.is_write]
    # Batch norm updates its statistics without saying so in its schema.
    if op.namespace == "aten" and given.get("training"):
        written += ["running_mean", "running_var"]
    return leaves([given.get(name) for name in written], torch.Tensor)
