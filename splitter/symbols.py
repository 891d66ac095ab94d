"""Where a graph's symbolic numbers come from at call time."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.aten.scalars import SYMBOLIC
from fusionbackend.lowering.torch_internals import expression_of, python_source
from fusionbackend.lowering.trees import leaves, map_leaves
from fusionbackend.splitter.plain_values import is_constant

# What kernels are tuned for, where a size that depends on data has no upper bound or a huge one.
_LIKELY_SIZE = 1024
_LARGEST_LIKELY_SIZE = 1 << 20


def _likely_below(bound: int) -> int:
    return min(max(bound // 2, min(bound, 2)), _LARGEST_LIKELY_SIZE)


def _unconverted(read: Callable[[Any], Any], example: Any) -> Any:
    """Reading a boolean's symbol would make a new expression of it."""
    return example if isinstance(example, torch.SymBool) else read(example)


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
        # For each node whose data decides some symbols, how to read each off its result.
        self.finders: dict[fx.Node, dict[str, Callable[[Any], Any]]] = {}
        # The node behind each of those symbols, and behind each float that comes from data.
        self.found: dict[str, fx.Node] = {}
        self._symbols: dict[str, Any] = {}
        self._conditions: list[Any] = []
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
        for node in graph.nodes:
            self._add_found(node)

    def _add_found(self, node: fx.Node) -> None:
        if name := node.meta.get("carries"):
            self.floats[name] = self.found[name] = node
        for read in torch_internals.sizes_found_by(node).values():
            symbol = torch_internals.symbol_behind(_unconverted(read, node.meta["example_value"]))
            if symbol is not None and not symbol.is_integer:
                continue
            names = self.finders.setdefault(node, {})
            if symbol is not None and symbol.name not in self.integers and symbol.name not in self.found:
                names[symbol.name], self.found[symbol.name], self._symbols[symbol.name] = read, node, symbol
        if node.target in torch_internals.ASSERTIONS and isinstance(node.args[0], fx.Node):
            condition = node.args[0].meta.get("example_value")
            if isinstance(condition, torch.SymBool) and expression_of(condition).is_Relational:
                self._conditions.append(condition)

    def guesses(self, env: Any) -> dict[str, int]:
        """A likely value for each symbol that depends on data. Those that have to add up to a size do."""
        chosen: dict[str, int] = {}
        for condition in sorted(self._conditions, key=lambda each: not expression_of(each).is_Equality):
            relation = expression_of(condition)
            unknown = self._symbols.keys() - chosen.keys()
            free = sorted((x for x in relation.free_symbols if x.name in unknown), key=str)
            known = {
                x: chosen.get(x.name, torch_internals.symbol_facts(condition, x)[0] or 0)
                for x in relation.free_symbols - set(free)
            }
            difference = (relation.lhs - relation.rhs).subs(known)
            for sign in {"==": (1, -1), "<=": (1,), "<": (1,), ">=": (-1,), ">": (-1,)}.get(
                relation.rel_op, ()
            ):
                if free and (bound := sum(free) - sign * difference).is_Integer:
                    whole = int(bound) if relation.is_Equality else _likely_below(int(bound))
                    chosen |= {x.name: (whole + i) // len(free) for i, x in enumerate(free)}
        for name, symbol in self._symbols.items():
            low, high = torch_internals.symbol_range(env, symbol)
            chosen[name] = max(
                chosen.get(name, _LIKELY_SIZE if high is None else _likely_below(high)), low or 0
            )
        return chosen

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
