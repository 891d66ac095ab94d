"""Adds ops and executors from outside the package. Register them before the first compile."""

from __future__ import annotations

import abc
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fusionbackend.errors import FusionBackendError
from fusionbackend.executors import EXECUTORS, Executor, Region
from fusionbackend.executors.interface import Layouts, LibraryCall
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.planning.writer import FunctionWriter
from fusionbackend.executors.torch.unfused import UnfusedExecutor
from fusionbackend.lowering import aten, prims, torch_internals
from fusionbackend.lowering.aten.registry import LOWERINGS, Call, lowers
from fusionbackend.lowering.ir import Builder, Node, Value, require
from fusionbackend.lowering.symbolic.strides import with_strides
from fusionbackend.lowering.trees import leaves, map_leaves

__all__ = [
    "Call",
    "Executor",
    "Layouts",
    "LibraryExecutor",
    "Node",
    "Region",
    "Value",
    "prims",
    "register_executor",
    "register_op",
]

# The module of everything that has been registered. Its code is not part of the cache's keys.
_modules: dict[str, None] = {}


def is_extended() -> bool:
    return bool(_modules)


def importable_modules() -> dict[str, Path]:
    """The modules that a repro has to import, each with the folder that it is found in."""
    files = {
        name: getattr(sys.modules.get(name), "__file__", None) for name in _modules if name != "__main__"
    }
    return {
        name: Path(file).parents[name.count(".") + file.endswith("__init__.py")]
        for name, file in files.items()
        if file
    }


def register_op(
    op: Any, lowering: Callable[..., Any] | None = None, vjp: Callable[..., Any] | None = None
) -> None:
    """Teach the compiler an op such as `torch.ops.mylib.scale.default`, or replace a rule that it has.

    `lowering(call, *arguments)` gets a `Value` for each tensor, and returns the result from `prims`.
    `vjp(cotangent, *arguments)` returns a cotangent or None for each tensor among the arguments. Without it,
    the gradient is that of the lowering.
    """
    op = getattr(op, "default", op)
    if not isinstance(op, torch_internals.OpOverload):
        raise FusionBackendError(f"expected an overload such as torch.ops.aten.silu.default, not {op!r}")
    schema, rule = torch_internals.schema_of(op), lowering or LOWERINGS.get(op)
    if schema.is_mutable or any(result.alias_info for result in schema.returns):
        raise FusionBackendError(f"{op} writes to an argument or returns a view, so it cannot be registered")
    if rule is None:
        raise FusionBackendError(f"{op} has no lowering yet, so one must be given")
    if vjp and len(schema.returns) != 1:
        raise FusionBackendError(
            f"a VJP rule needs an op with one result, and {op} has {len(schema.returns)}"
        )
    _modules.update(dict.fromkeys(each.__module__ for each in (lowering, vjp) if inspect.isfunction(each)))
    lowers(op)(functools.partial(_with_gradient_rule, rule, vjp) if vjp else rule)
    aten.REGISTERED.add(op)
    aten.resolve.cache_clear()


def _with_gradient_rule(
    lowering: Callable[..., Any], vjp: Callable[..., Any], call: Call, /, *args: Any, **kwargs: Any
) -> Value:
    result = prims.restated_as(call.cast(lowering(call, *args, **kwargs)), call.out.shape)
    if not result.dtype.is_floating_point:
        return result
    builder = Builder()
    g, _ = builder.input(result.type), builder.input(result.type)
    inner_args, inner_kwargs = map_leaves(
        (args, kwargs), lambda x: builder.input(x.type) if isinstance(x, Value) else x
    )
    returned = vjp(g, *inner_args, **inner_kwargs)
    cotangents, tensors = (
        list(returned) if isinstance(returned, list | tuple) else [returned],
        builder.inputs[2:],
    )
    require(len(cotangents) == len(tensors), "the VJP rule must give one cotangent for each tensor")
    given = {i: prims.convert(each, tensors[i].dtype) for i, each in enumerate(cotangents) if each}
    operands, rule = leaves((args, kwargs), Value), builder.finish(given.values())
    return prims.with_gradient_rule([result], operands, rule, list(given), once=False)[0]


def register_executor(executor: type[Executor]) -> type[Executor]:
    """Make an executor's `name` a choice of the `executors` switch. It serves as a class decorator."""
    name = getattr(executor, "name", None)
    if not (isinstance(name, str) and name.isidentifier() and name.islower()):
        raise FusionBackendError(f"an executor needs a `name` that is a lower-case identifier, not {name!r}")
    if name in EXECUTORS and EXECUTORS[name].__module__ != executor.__module__:
        raise FusionBackendError(f"there is already an executor named {name!r}")
    EXECUTORS[name] = executor
    _modules[executor.__module__] = None
    return executor


class LibraryExecutor(UnfusedExecutor):
    """An executor that runs one primitive at a time."""

    @abc.abstractmethod
    def implementation(self, node: Node) -> Callable[..., Any] | None:
        """A function from the node's operands to new tensors for its results, or None to pass it on."""

    def claims(self, node: Node) -> bool:
        return self.implementation(node) is not None

    def region(self, root: Node, placement: Placement) -> Region:
        return _ForeignCall(self, root, placement)


class _ForeignCall(LibraryCall):
    def emit(self, writer: FunctionWriter) -> None:
        (node,) = self.roots
        assert isinstance(self.executor, LibraryExecutor)
        function = functools.partial(_with_planned_strides, self.executor.implementation(node))
        strides = writer.literal(tuple(writer.placement.buffers[value] for value in node.outputs))
        arguments = ", ".join([strides, *map(writer.operand, node.inputs)])
        writer.attempt(
            self, function, f"{self.executor.name}_{self.name}", arguments, node.outputs, returned=True
        )


def _with_planned_strides(function: Any, strides: Sequence[Any], *operands: Any) -> list[Any]:
    results = function(*operands)
    results = results if isinstance(results, list | tuple) else [results]
    return [
        x if wanted is None else with_strides(x, wanted) for x, wanted in zip(results, strides, strict=True)
    ]
