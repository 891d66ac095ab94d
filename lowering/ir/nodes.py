"""The primitive IR: functional SSA, with explicit broadcasts and casts and symbolic sizes."""

from __future__ import annotations

import enum
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch

from fusionbackend.lowering.symbolic.sizes import Expr, Shape, Size, as_atom, hint, product

Operand: TypeAlias = "Value | Expr | float"


class IRError(Exception):
    """A malformed program: always a fault of the compiler."""


def require(condition: bool, message: str) -> None:
    if not condition:
        raise IRError(message)


class TensorType(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    device: torch.device
    # State that one library call hands to another. Its shape is only an estimate.
    opaque: bool = False

    def with_shape(self, shape: Iterable[Size]) -> TensorType:
        return TensorType(tuple(shape), self.dtype, self.device)

    def with_dtype(self, dtype: torch.dtype) -> TensorType:
        return TensorType(self.shape, dtype, self.device)


def same_type(a: TensorType, b: TensorType) -> bool:
    """Sizes are equal only by proof, and never by their hints."""
    return a.dtype == b.dtype and a.device == b.device and a.shape == b.shape


@dataclass(frozen=True)
class Origin:
    """The user's code that a node came from."""

    op: str = ""
    file: str = ""
    line: int = 0
    module: str = ""


class Recompute(enum.Enum):
    """Which of a scope's values backward computes again, where it could have them saved."""

    # Elementwise work and views, if that saves bytes.
    CHEAP = enum.auto()
    # All but those that leave the scope.
    ALL = enum.auto()
    # Only views.
    NONE = enum.auto()


class Scope(NamedTuple):
    """A part of a program with a policy of its own for what to save."""

    name: str = ""
    recompute: Recompute = Recompute.CHEAP
    # Whether the user has asked to trade time for memory in it.
    spares_memory: bool = False


class Value:
    """An immutable tensor. Arithmetic on it adds nodes to the builder that made it."""

    __slots__ = ("builder", "device", "dtype", "node", "shape", "type")

    def __init__(self, type: TensorType, builder: Builder, node: Node | None = None) -> None:
        self.type = type
        self.shape: Shape = type.shape
        self.dtype = type.dtype
        self.device = type.device
        self.builder = builder
        self.node = node

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def likely_bytes(self) -> int:
        return hint(self.numel) * self.dtype.itemsize

    def made_by(self, prim: Primitive) -> Node | None:
        return self.node if self.node and self.node.prim is prim else None

    def __add__(self, other: Operand) -> Value:
        return PRIMITIVES["add"](self, other)

    def __radd__(self, other: Operand) -> Value:
        return PRIMITIVES["add"](other, self)

    def __sub__(self, other: Operand) -> Value:
        return PRIMITIVES["sub"](self, other)

    def __rsub__(self, other: Operand) -> Value:
        return PRIMITIVES["sub"](other, self)

    def __mul__(self, other: Operand) -> Value:
        return PRIMITIVES["mul"](self, other)

    def __rmul__(self, other: Operand) -> Value:
        return PRIMITIVES["mul"](other, self)

    def __truediv__(self, other: Operand) -> Value:
        return PRIMITIVES["div"](self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return PRIMITIVES["div"](other, self)

    def __and__(self, other: Operand) -> Value:
        return PRIMITIVES["bitwise_and"](self, other)

    def __or__(self, other: Operand) -> Value:
        return PRIMITIVES["bitwise_or"](self, other)

    def __neg__(self) -> Value:
        return PRIMITIVES["neg"](self)

    def __invert__(self) -> Value:
        return PRIMITIVES["bitwise_not"](self)


@dataclass(eq=False, slots=True)
class Node:
    prim: Primitive
    inputs: tuple[Value, ...]
    params: dict[str, Any]
    origin: Origin
    scope: Scope
    outputs: tuple[Value, ...] = ()

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def programs(self) -> list[Program]:
        return [x for x in self.params.values() if isinstance(x, Program)] if self.prim.holds_programs else []

    @property
    def has_effect(self) -> bool:
        return self.prim.acts(self)


@dataclass(eq=False)
class Program:
    """One that a node holds reads only its own inputs, and may use the symbols of the one around it."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    # The sizes that the caller passes after the inputs.
    symbols: tuple[str, ...] = ()
    # Set once gradients no longer matter.
    values_only: bool = False

    @property
    def has_effect(self) -> bool:
        return any(node.has_effect for node in self.nodes)

    @property
    def found_symbols(self) -> tuple[str, ...]:
        """The sizes that depend on data, in the order in which its nodes find them."""
        atoms = (as_atom(size) for node in self.nodes for size in node.prim.found_sizes(node))
        names = dict.fromkeys(atom.text for atom in atoms if atom and atom.op == "symbol")
        return tuple(name for name in names if name not in self.symbols)


class Kind(enum.Enum):
    """What a primitive does to coordinates, which is all that a fuser needs to know."""

    SOURCE = enum.auto()
    VIEW = enum.auto()
    MOVEMENT = enum.auto()
    POINTWISE = enum.auto()
    REDUCTION = enum.auto()
    SCATTER = enum.auto()
    LIBRARY = enum.auto()


@dataclass
class Primal:
    """A forward node as its VJP rule sees it."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    needs: tuple[bool, ...]

    @property
    def output(self) -> Value:
        return self.outputs[0]


PRIMITIVES: dict[str, Primitive] = {}


def _primitive_named(name: str) -> Primitive:
    return PRIMITIVES[name]


class Primitive:
    """One operation: its shape rule, its torch reference and its VJP rule."""

    kind: ClassVar[Kind]
    # Whether two calls on the same operands may share one result.
    shareable: ClassVar[bool] = True
    # Whether its nodes run even if their results are unused, and in their order among such nodes.
    has_effect: ClassVar[bool] = False
    # Whether some of its parameters are programs.
    holds_programs: ClassVar[bool] = False

    def __init__(self, name: str) -> None:
        self.name = name
        PRIMITIVES[name] = self

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _primitive_named, (self.name,)

    def __call__(self, *operands: Any, **params: Any) -> Value:
        return operands[0].builder.apply(self, operands, params)[0]

    def infer(self, *operands: Any, **params: Any) -> TensorType | list[TensorType]:
        """The result types for the operands' types. Raises `IRError` if they do not fit."""
        raise NotImplementedError

    def reference(self, *operands: Any, **params: Any) -> Any:
        """The results for real tensors. Only a view may share memory with an operand."""
        raise NotImplementedError

    def vjp(self, *primal_and_cotangents: Any, **params: Any) -> Sequence[Value | None]:
        """One cotangent for each operand. `None`, given or returned, is a symbolic zero."""
        raise NotImplementedError(f"{self.name} has no VJP rule")

    def differentiable(self, node: Node) -> tuple[Sequence[Value], Sequence[Value]]:
        """The operands and results that gradients may flow between."""
        return node.inputs, node.outputs

    def acts(self, node: Node) -> bool:
        """`has_effect`, for one node."""
        return self.has_effect

    def is_repeatable(self, node: Node) -> bool:
        """Whether backward can run a node again, and get the same results."""
        return not self.acts(node)

    def found_sizes(self, node: Node) -> Sequence[Size]:
        """The sizes that are known only once a node has run. Such a node has an effect."""
        return ()

    def fold(self, *operands: Any, **params: Any) -> Value | None:
        """A simpler value that is equal and has the same gradients."""
        return None

    def fold_values(self, *operands: Any, **params: Any) -> Value | tuple[Value, ...] | None:
        """Simpler values that are equal, for use once gradients have been derived."""
        return None

    def prune(self, node: Node, needed: Container[Value]) -> None:
        """Drop from a node that holds programs whatever only its unneeded results use."""


class Update(Primitive):
    """Its result is its first operand with some elements changed."""

    def update(self, *operands: Any, **params: Any) -> None:
        """Change them in place."""
        raise NotImplementedError

    def reference(self, base: torch.Tensor, *operands: Any, **params: Any) -> torch.Tensor:
        result = base.clone(memory_format=torch.contiguous_format)
        self.update(result, *operands, **params)
        return result


@dataclass(eq=False)
class Builder:
    """Grows a program, folding constants and sharing common subexpressions as it goes."""

    # Set once gradients no longer matter, which allows more folding.
    values_only: bool = False
    origin: Origin = field(default_factory=Origin)
    scope: Scope = field(default_factory=Scope)
    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    _known: dict[tuple[Any, ...], tuple[Value, ...]] = field(default_factory=dict)

    def input(self, type: TensorType) -> Value:
        self.inputs.append(Value(type, self))
        return self.inputs[-1]

    def apply(self, prim: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> tuple[Value, ...]:
        # The repr of a float tells 0.0 from -0.0, and makes NaN equal to itself.
        settings = (repr(value) if isinstance(value, float) else value for value in params.values())
        key = (prim, *operands, *params, *settings)
        if key in self._known:
            return self._known[key]
        simpler: Value | tuple[Value, ...] | None = prim.fold(*operands, **params)
        if simpler is None and self.values_only:
            simpler = prim.fold_values(*operands, **params)
        outputs = (simpler,) if isinstance(simpler, Value) else simpler or self.append(prim, operands, params)
        if prim.shareable:
            self._known[key] = outputs
        return outputs

    def append(self, prim: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> tuple[Value, ...]:
        """Add a node exactly as given."""
        node = Node(prim, tuple(operands), params, self.origin, self.scope)
        node.outputs = tuple(Value(type, self, node) for type in result_types(node))
        self.nodes.append(node)
        return node.outputs

    def enter(self, node: Node) -> None:
        """Give the nodes that follow this one's origin and scope."""
        self.origin, self.scope = node.origin, node.scope

    def finish(self, outputs: Iterable[Value], symbols: tuple[str, ...] = ()) -> Program:
        """The program that computes `outputs`, without its dead code."""
        results = list(outputs)
        return Program(list(self.inputs), live_nodes(self.nodes, results), results, symbols, self.values_only)


def result_types(node: Node) -> list[TensorType]:
    try:
        types = node.prim.infer(*(operand.type for operand in node.inputs), **node.params)
    except IRError as error:
        given = ", ".join(f"{operand.dtype}{list(operand.shape)}" for operand in node.inputs)
        raise IRError(f"{node.prim}({given}) with {node.params}: {error}") from None
    return types if isinstance(types, list) else [types]


def live_nodes(nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Node]:
    needed, live = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs) or node.prim.acts(node):
            if node.prim.holds_programs:
                node.prim.prune(node, needed)
            needed.update(node.inputs)
            live.append(node)
    return live[::-1]


def ancestry(roots: Sequence[Node], boundary: Container[Value]) -> list[Node]:
    """The roots and the nodes between them and `boundary`, each after its operands' producers."""
    ordered: dict[Node, None] = {}
    pending = list(reversed(roots))
    while pending:
        node = pending[-1]
        missing = [x.node for x in node.inputs if x.node and x not in boundary and x.node not in ordered]
        if missing:
            pending += reversed(missing)
        else:
            ordered[pending.pop()] = None
    return list(ordered)
