"""Symbolic numbers, and what torch knows of them."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

# Unlike `bool`, it adds no guard to a symbolic condition.
is_provable = statically_known_true


def expression_of(value: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    """The sympy expression."""
    return value.node.expr


def symbol_facts(value: torch.SymInt, symbol: Any) -> tuple[int | None, int | None]:
    """A symbol's value at compile time, which a data-dependent one lacks, and its lower bound."""
    env = value.node.shape_env
    seen = (env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val).get(symbol)
    low = env.var_to_range[symbol].lower
    return (None if seen is None else int(seen)), (int(low) if low.is_Integer else None)


def symbol_behind(value: Any) -> Any:
    """The symbol that a number is, or that a boolean from `item` compares with 1. Otherwise None."""
    if isinstance(value, int):
        return None
    expression = expression_of(value)
    if isinstance(value, torch.SymBool) and expression.is_Equality and expression.rhs == 1:
        expression = expression.lhs
    return expression if expression.is_Symbol else None


def symbol_range(env: Any, symbol: Any) -> tuple[int | None, int | None]:
    bounds = env.var_to_range[symbol]
    return tuple(int(x) if x.is_Integer else None for x in (bounds.lower, bounds.upper))  # type: ignore[return-value]


def new_sizes_ignored(env: Any) -> Any:
    """Dynamo need not be able to work out the sizes that ops find inside this context."""
    return env.ignore_fresh_unbacked_symbols() if env else contextlib.nullcontext()


def sizes_found_by(node: torch.fx.Node) -> dict[Any, Callable[[Any], Any]]:
    """The symbols that depend on a node's data, each with a function that reads it off the node's result."""

    def follow(path: Sequence[Any], value: Any) -> Any:
        return functools.reduce(lambda inner, key: key.get(inner), path, value)

    bindings = node.meta.get("unbacked_bindings") or {}
    return {symbol: functools.partial(follow, path) for symbol, path in bindings.items()}


def python_source(expression: Any) -> str:
    """Source that evaluates a sympy expression, given its symbols, `math` and `torch`."""
    from torch.utils._sympy.printers import PythonPrinter

    return str(PythonPrinter().doprint(expression))


def seen_value(number: Any) -> Any:
    """What a symbolic number was at compile time. Asking adds no guard."""
    return number.node.hint if hasattr(number, "node") else number
