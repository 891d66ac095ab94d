"""Some nodes of a Dynamo graph as the source of a plain function, for repros and for narrowing a fault."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fusionbackend.executors.runtime.plan import load_source
from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.aten.scalars import SYMBOLIC
from fusionbackend.lowering.ir.printer import format_origin
from fusionbackend.lowering.modes import Mode
from fusionbackend.lowering.trees import map_leaves
from fusionbackend.splitter import origin_of

IMPORTS = ("operator", "torch")


@dataclass
class Excerpt:
    """`function(*inputs)` returns the results that later nodes use. Sizes in it are constants."""

    source: str
    # Real tensors, or Dynamo's examples where there are none.
    inputs: list[torch.Tensor]

    def load(self) -> Callable[..., Any]:
        namespace = {"__name__": __name__, "operator": operator, "torch": torch}
        return load_source(self.source, "function", namespace)


class NotAsSource(Exception):
    """A node calls something that a script has no name for."""


def require_source(nodes: Iterable[fx.Node]) -> None:
    for node in nodes:
        is_ours = (getattr(node.target, "__module__", None) or "").startswith("fusionbackend")
        if is_ours or torch_internals.higher_order_name(node.target):
            raise NotAsSource(f"{format_origin(origin_of(node))} cannot be written as a script")


def excerpt_of(
    nodes: Sequence[fx.Node], modes: Mapping[fx.Node, Mode], values: Mapping[fx.Node, Any]
) -> Excerpt:
    """`values` holds what each node that they use is, for real or as Dynamo's example."""
    require_source(nodes)
    inside = dict.fromkeys(nodes)
    # A tuple of results is taken apart where it is made.
    inside.update(
        (user, None)
        for node in nodes
        if isinstance(values[node], tuple | list)
        for user in node.users
        if user in modes
    )
    used = {other: None for node in inside for other in node.all_input_nodes if other not in inside}
    inputs = [node for node in used if isinstance(values[node], torch.Tensor)]
    names = {node: f"x{index}" for index, node in enumerate(inputs)}
    lines, context = [f"def function({', '.join(names.values())}):"], ""
    for node in (node for node in modes if node in inside):
        if (wanted := _context(modes[node])) != context:
            context = wanted
            lines.append(f"with {context}:")
        args, kwargs = fx.node.map_arg(
            (node.args, node.kwargs), lambda x: _Name(names[x]) if x in names else values[x]
        )
        names[node] = f"t{len(names) - len(inputs)}"
        lines.append(f"    {names[node]} = {_call(node, args, kwargs)}  # {format_origin(origin_of(node))}")
    leaving = (node for node in inside if not node.users or any(user not in inside for user in node.users))
    results = [names[node] for node in leaving if isinstance(values[node], torch.Tensor)]
    lines.append(f"return [{', '.join(results)}]")
    return Excerpt("\n    ".join(lines) + "\n", [values[node] for node in inputs])


class _Name(str):
    """Source, as opposed to a string that the user's code passes."""


def _context(mode: Mode) -> str:
    parts = ["torch.enable_grad()" if mode.grad_enabled else "torch.no_grad()"]
    parts += [f"torch.autocast({device!r}, {dtype})" for device, dtype in mode.autocast_dtypes.items()]
    return ", ".join(parts)


def _call(node: fx.Node, args: Any, kwargs: Any) -> str:
    args, kwargs = map_leaves((args, kwargs), _concrete)
    arguments = [*map(_literal, args), *(f"{key}={_literal(value)}" for key, value in kwargs.items())]
    if isinstance(node.target, str):
        return f"{arguments[0]}.{node.target}({', '.join(arguments[1:])})"
    name = torch_internals.qualified_name(node.target).removeprefix("builtins.")
    return f"{name.replace('_operator.', 'operator.', 1)}({', '.join(arguments)})"


def _concrete(leaf: Any) -> Any:
    return torch_internals.seen_value(leaf) if isinstance(leaf, SYMBOLIC) else leaf


def _literal(value: Any) -> str:
    if isinstance(value, _Name):
        return value
    if isinstance(value, tuple | list):
        items = ", ".join(map(_literal, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, slice):
        return f"slice{_literal((value.start, value.stop, value.step))}"
    if isinstance(value, torch.device):
        return repr(str(value))
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else ascii(value)
