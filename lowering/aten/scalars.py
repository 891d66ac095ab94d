"""Turns torch's symbolic numbers into the IR's sizes and into computations on the host."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.aten.scaled_sizes import as_scaled_size
from fusionbackend.lowering.ir import Builder, TensorType, Value
from fusionbackend.lowering.symbolic import arithmetic
from fusionbackend.lowering.symbolic.sizes import Expr, Size, hint, product, symbol, total
from fusionbackend.lowering.unsupported import Reason, Unsupported

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
HOST_FLOAT = TensorType((), torch.float64, torch.device("cpu"))


@dataclass(frozen=True)
class HostFloat:
    """A Python float that may change between calls, as a tree of operations.

    A leaf is a number, a size, or the name of a float that Dynamo passes in a 0-d CPU tensor.
    """

    op: Callable[..., Value] | None
    args: tuple[Any, ...]

    def build(self, builder: Builder, named: Callable[[str], Value]) -> Value:
        if self.op:
            return self.op(*(arg.build(builder, named) for arg in self.args))
        (leaf,) = self.args
        return named(leaf) if isinstance(leaf, str) else P.full(builder, leaf, HOST_FLOAT)


_FLOAT_OPS: Mapping[str, Callable[..., Value]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloatTrueDiv": P.div,
    "IntTrueDiv": P.div,
    "Pow": P.pow,
    "FloatPow": P.pow,
    "Max": P.maximum,
    "Min": P.minimum,
    "Abs": P.abs,
    **{f"OpaqueUnaryFn_{name}": getattr(P, name) for name in ("sqrt", "exp", "log", "log2", "sin", "cos")},
}


# For each comparison, what is positive unless it holds, given the difference of its sides.
_VIOLATIONS: Mapping[str, Callable[[Size], Size]] = {
    "LessThan": lambda d: d,
    "StrictLessThan": lambda d: d + 1,
    "GreaterThan": lambda d: -d,
    "StrictGreaterThan": lambda d: 1 - d,
    "Equality": lambda d: arithmetic.maximum(d, -d),
    "Unequality": lambda d: 1 - arithmetic.maximum(d, -d),
}


class ScalarTable:
    """Converts one graph's symbolic numbers, and remembers the way back for sizes."""

    def __init__(self, shape_env: Any = None) -> None:
        self.shape_env = shape_env
        # The symbols that the graph's inputs determine, or that a node has found by now.
        self.bound: set[str] = set()
        # A likely value for each symbol that depends on data.
        self.guesses: dict[str, int] = {}
        # The differences of sizes that the graph has asserted to be zero by now.
        self.zeros: set[Size] = set()
        self._sizes: dict[Any, Size] = {}
        self._originals: dict[Size, torch.SymInt] = {}

    def is_known(self, value: Any) -> bool:
        return all(s.name in self.bound for s in torch_internals.expression_of(value).free_symbols)

    def convert(self, value: Any) -> Any:
        """`value` without torch's symbolic types."""
        if not isinstance(value, SYMBOLIC):
            return value
        if not self.is_known(value):
            raise Unsupported("uses a size or number that depends on data", Reason.DATA_DEPENDENT)
        expression = torch_internals.expression_of(value)
        if isinstance(value, torch.SymInt):
            size = self._size(expression, value)
            self._originals.setdefault(size, value)
            return size
        if isinstance(value, torch.SymFloat):
            return float(expression) if expression.is_number else self._float(expression, value)
        if expression.free_symbols:
            raise Unsupported("uses a condition on sizes as a value")
        return bool(expression)

    def rename(self, fresh: Any, name: Any) -> Size:
        """Take a size that a recording has just found for Dynamo's, and return that."""
        symbol = torch_internals.symbol_behind(fresh)
        size = self.truth(name) if isinstance(name, torch.SymBool) else self.convert(name)
        self.bound.add(symbol.name)
        self._sizes[symbol] = size
        return size

    def truth(self, value: torch.SymBool) -> Size:
        """The symbol that is 1 or 0 as a boolean from `item` is true or false."""
        return self._size(torch_internals.symbol_behind(value), value)

    def violation(self, condition: Any) -> Size:
        """A size that is zero if a condition on sizes holds, and else positive."""
        if not isinstance(condition, torch.SymBool):
            return int(not condition)
        return self._violation(torch_internals.expression_of(condition), condition)

    def note_asserted(self, condition: Any) -> None:
        expression = torch_internals.expression_of(condition)
        if type(expression).__name__ == "Equality":
            difference = self._size(expression.lhs, condition) - self._size(expression.rhs, condition)
            self.zeros |= {difference, -difference}

    def _violation(self, expression: Any, owner: Any) -> Size:
        name = type(expression).__name__
        if not expression.free_symbols:
            return int(not expression)
        if name in ("And", "Or"):
            parts = (self._violation(arg, owner) for arg in expression.args)
            return functools.reduce(operator.add if name == "And" else arithmetic.minimum, parts)
        if name not in _VIOLATIONS:
            raise Unsupported(f"uses the condition {expression}")
        difference = self._size(expression.lhs, owner) - self._size(expression.rhs, owner)
        return arithmetic.maximum(_VIOLATIONS[name](difference), 0)

    def original(self, size: Size) -> int | torch.SymInt:
        return size if isinstance(size, int) else self._originals[size]

    def equal_forms(self, sizes: Iterable[Size]) -> dict[Size, Size]:
        """For each size that Dynamo's guards make equal to a constant or an earlier one, that one."""
        candidates: dict[int, list[Size]] = {}
        forms: dict[Size, Size] = {}
        for size in sorted(dict.fromkeys([1, *sizes]), key=lambda size: isinstance(size, Expr)):
            others = candidates.setdefault(hint(size), [])
            equal = (
                x
                for x in others
                if size - x in self.zeros
                or torch_internals.is_provable(self.original(x) == self.original(size))
            )
            if (form := next(equal, None)) is None:
                others.append(size)
            else:
                forms[size] = form
        return forms

    def _size(self, expression: Any, owner: Any) -> Size:
        if expression not in self._sizes:
            self._sizes[expression] = self._new_size(expression, owner)
        return self._sizes[expression]

    def _new_size(self, expression: Any, owner: Any) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol and expression.is_integer:
            seen, low = torch_internals.symbol_facts(owner, expression)
            if (seen := self.guesses.get(expression.name, seen)) is not None:
                return symbol(expression.name, seen, low)
        if scaled := as_scaled_size(expression):
            return arithmetic.floor_div(self._size(scaled[0], owner) * scaled[1], scaled[2])
        name = type(expression).__name__
        args = [self._size(arg, owner) for arg in expression.args]
        if name == "Add":
            return total(args)
        if name == "Mul":
            return product(args)
        if name in ("Pow", "PowByNatural") and isinstance(args[1], int) and args[1] >= 0:
            return product([args[0]] * args[1])
        if name in ("Max", "Min"):
            return functools.reduce(arithmetic.maximum if name == "Max" else arithmetic.minimum, args)
        if name in ("FloorDiv", "CleanDiv") and arithmetic.nonnegative(args[1]):
            return arithmetic.floor_div(*args)
        if name in ("Mod", "PythonMod") and arithmetic.nonnegative(args[1]):
            return arithmetic.mod(*args)
        raise Unsupported(f"uses the size expression {expression}")

    def _float(self, expression: Any, owner: Any) -> HostFloat:
        name = type(expression).__name__
        if expression.is_number:
            return HostFloat(None, (float(expression),))
        if name == "ToFloat":
            return self._float(expression.args[0], owner)
        if expression.is_integer:
            return HostFloat(None, (self._size(expression, owner),))
        if expression.is_Symbol:
            return HostFloat(None, (expression.name,))
        if name not in _FLOAT_OPS:
            raise Unsupported(f"uses the float expression {expression}")
        op, args = _FLOAT_OPS[name], [self._float(arg, owner) for arg in expression.args]
        if len(args) == 1:
            return HostFloat(op, (args[0],))
        return functools.reduce(lambda a, b: HostFloat(op, (a, b)), args)
