"""Where a graph's symbolic numbers come from at call time."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from fusionbackend.lowering.aten.scalars import SYMBOLIC
from fusionbackend.lowering.torch_internals import expression_of, python_source
from fusionbackend.lowering.trees import leaves, map_leaves
from fusionbackend.splitter.plain_values import is_constant


def _plain_symbol(value: Any) -> str | None:
    expression = expression_of(value) if isinstance(value, SYMBOLIC) else None
    return expression.name if expression is not None and expression.is_Symbol else None


def symbols_in(value: Any) -> set[str]:
    symbolic = [leaf for leaf in leaves(value, object) if isinstance(leaf, SYMBOLIC)]
    return {symbol.name for leaf in symbolic for symbol in expression_of(leaf).free_symbols}


class SymbolSources:
    """Numbers that follow from the inputs belong to no subgraph: each one works them out for itself."""

    def __init__(self, graph: fx.Graph) -> None:
        # For an integer: the input, and the method and arguments that read it, if it is a tensor.
        self.integers: dict[str, tuple[fx.Node, str | None, tuple[int, ...]]] = {}
        # For a float: the 0-d tensor that Dynamo passes it in.
        self.floats: dict[str, fx.Node] = {}
        inputs = {node: node.meta.get("example_value") for node in graph.find_nodes(op="placeholder")}
        for node, example in inputs.items():
            if isinstance(example, torch.SymInt) and (name := _plain_symbol(example)):
                self.integers.setdefault(name, (node, None, ()))
        for node, example in inputs.items():
            if (
                isinstance(example, torch.Tensor)
                and example.layout is torch.strided
                and not example.is_nested
            ):
                self._add_tensor(node, example)

    def _add_tensor(self, node: fx.Node, example: torch.Tensor) -> None:
        for method, sizes in (("size", example.shape), ("stride", example.stride())):
            for dim, size in enumerate(sizes):
                if name := _plain_symbol(size):
                    self.integers.setdefault(name, (node, method, (dim,)))
        if name := _plain_symbol(example.storage_offset()):
            self.integers.setdefault(name, (node, "storage_offset", ()))
        if (
            example.dtype is torch.float64
            and example.is_cpu
            and not example.dim()
            and not example.requires_grad
        ):
            for user in node.users:
                name = _plain_symbol(user.meta.get("example_value")) if user.target == "item" else None
                # Data-dependent symbols, whose tensors the graph might write to, start with "zu".
                if name and not name.startswith("zu"):
                    self.floats.setdefault(name, node)


def scalar_node(graph: fx.Graph, example: Any, symbols: Mapping[str, fx.Node]) -> Any:
    """Add to `graph` what computes a number, or a tuple of them, from the nodes for its symbols."""
    if not isinstance(example, int | float) and is_constant(example):  # FX could not print every record.

        def constant() -> Any:
            return example

        return graph.call_function(constant)

    def compute(leaf: Any) -> Any:
        if not isinstance(leaf, SYMBOLIC):
            return leaf
        if name := _plain_symbol(leaf):
            return symbols[name]
        names = sorted(symbols_in(leaf))
        return graph.call_function(_evaluator(leaf, names), tuple(symbols[name] for name in names))

    computed = map_leaves(example, compute)
    return graph.call_function(torch.Size, (computed,)) if isinstance(example, torch.Size) else computed


def scalar_value(example: Any, symbols: Mapping[str, float]) -> Any:
    """What a number, or a tuple of them, is for these values of its symbols."""

    def compute(leaf: Any) -> Any:
        names = sorted(symbols_in(leaf))
        return (
            _evaluator(leaf, names)(*map(symbols.__getitem__, names)) if isinstance(leaf, SYMBOLIC) else leaf
        )

    return map_leaves(example, compute)


def _evaluator(value: Any, names: list[str]) -> Callable[..., Any]:
    kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(value)]
    code = compile(python_source(expression_of(value)), "<size expression>", "eval")

    def evaluate_scalar(*values: float) -> Any:
        return kind(eval(code, {"math": math, "torch": torch, **dict(zip(names, values))}))

    return evaluate_scalar
