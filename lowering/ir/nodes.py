"""The primitive IR: functional SSA, with explicit broadcasts and casts and symbolic sizes."""

from __future__ import annotations

import enum
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch

from fusionbackend.lowering.symbolic.sizes import Expr, Shape, Size, hint, product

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


def same_shape(a: Shape, b: Shape) -> bool:
    """Sizes that differ in form may still be equal by one of Dynamo's guards, so hints decide."""
    return a == b or (len(a) == len(b) and all(hint(p) == hint(q) for p, q in zip(a, b)))


def same_type(a: TensorType, b: TensorType) -> bool:
    return a.dtype == b.dtype and a.device == b.device and same_shape(a.shape, b.shape)


@dataclass(frozen=True)
class Origin:
    """The user's code that a node came from."""

    op: str = ""
    file: str = ""
    line: int = 0
    module: str = ""
    # The activation checkpoint that the code ran in; zero for none.
    checkpoint: int = 0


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
    outputs: tuple[Value, ...] = ()

    @property
    def output(self) -> Value:
        return self.outputs[0]


@dataclass
class Program:
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    # The sizes that the caller passes after the inputs.
    symbols: tuple[str, ...] = ()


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

    def fold(self, *operands: Any, **params: Any) -> Value | None:
        """A simpler value that is equal and has the same gradients."""
        return None

    def fold_values(self, *operands: Any, **params: Any) -> Value | None:
        """A simpler value that is equal, for use once gradients have been derived."""
        return None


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
        simpler = prim.fold(*operands, **params)
        if simpler is None and self.values_only:
            simpler = prim.fold_values(*operands, **params)
        outputs = (simpler,) if simpler else self.append(prim, operands, params)
        if prim.shareable:
            self._known[key] = outputs
        return outputs

    def append(self, prim: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> tuple[Value, ...]:
        """Add a node exactly as given."""
        node = Node(prim, tuple(operands), params, self.origin)
        node.outputs = tuple(Value(type, self, node) for type in result_types(node))
        self.nodes.append(node)
        return node.outputs

    def replay(self, node: Node, values: dict[Value, Value]) -> None:
        """Add another program's node; `values` maps that program's values to this one's."""
        self.origin = node.origin
        results = self.apply(node.prim, [values[operand] for operand in node.inputs], node.params)
        values.update(zip(node.outputs, results, strict=True))

    def finish(self, outputs: Iterable[Value], symbols: tuple[str, ...] = ()) -> Program:
        """The program that computes `outputs`, without its dead code."""
        results = list(outputs)
        return Program(list(self.inputs), live_nodes(self.nodes, results), results, symbols)


def result_types(node: Node) -> list[TensorType]:
    try:
        types = node.prim.infer(*(operand.type for operand in node.inputs), **node.params)
    except IRError as error:
        given = ", ".join(f"{operand.dtype}{list(operand.shape)}" for operand in node.inputs)
        raise IRError(f"{node.prim}({given}) with {node.params}: {error}") from None
    return types if isinstance(types, list) else [types]


def live_nodes(nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Node]:
    needed = {value.node for value in outputs}
    for node in reversed(nodes):
        if node in needed:
            needed.update(operand.node for operand in node.inputs)
    return [node for node in nodes if node in needed]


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


def rewrite(program: Program, rule: Callable[[Node, list[Value]], Sequence[Value] | None]) -> Program:
    """A copy of a program whose gradients are already derived, with some nodes replaced.

    `rule` gets each node and its operands in the copy, and returns its results, or None to keep it.
    """
    builder = Builder(values_only=True)
    values = {value: builder.input(value.type) for value in program.inputs}
    for node in program.nodes:
        builder.origin = node.origin
        if results := rule(node, [values[operand] for operand in node.inputs]):
            values.update(zip(node.outputs, results, strict=True))
        else:
            builder.replay(node, values)
    return builder.finish((values[value] for value in program.outputs), program.symbols)


def users_of(program: Program) -> dict[Value, list[Node]]:
    users: dict[Value, list[Node]] = {value: [] for value in program.inputs}
    for node in program.nodes:
        for operand in dict.fromkeys(node.inputs):
            users[operand].append(node)
        users.update((result, []) for result in node.outputs)
    return users
