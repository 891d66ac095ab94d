"""Writes a region as the Python source of an nvFuser `FusionDefinition`."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Value
from fusionbackend.lowering.ir.dtypes import DTYPES, LOW_PRECISION, compute_dtype
from fusionbackend.lowering.ir.matching import base_of
from fusionbackend.lowering.prims import Strided, philox
from fusionbackend.lowering.symbolic.arithmetic import row_major_strides
from fusionbackend.lowering.symbolic.sizes import Expr, Shape, Size, product
from fusionbackend.lowering.symbolic.strides import memory_order

DATA_TYPES = {dtype: f"DataType.{facts.nvfuser}" for dtype, facts in DTYPES.items() if facts.nvfuser}
_RENAMED = {"div": "truediv", "trunc_div": "div", "amax": "max", "amin": "min"}


@dataclass
class Definition:
    """The source of `define(fd)`. The fusion takes the tensors, and then the scalars.

    After the region's results it returns flags, each true if an index was in range throughout.
    """

    source: str
    # Sizes, random streams, and tensors on the host whose one number is passed.
    scalars: list[tuple[Size | Value, torch.dtype]]


class DefinitionWriter:
    def __init__(self, inputs: dict[Value, Strided], nodes: Sequence[Node]) -> None:
        self._lines: list[str] = []
        self._by_source: dict[str, str] = {}
        self._names = {value: self._define_tensor(value, layout) for value, layout in inputs.items()}
        self._scalars: dict[tuple[Size | Value, torch.dtype], str] = {}
        # The values that come from a pad or a cat.
        self._resized: set[Value] = set()
        self._index_checks: dict[str, None] = {}
        self._has_permuted_input = any(
            _is_permuted(layout.shape, layout.strides) for layout in inputs.values()
        )
        # A size is read off an input where it can be, so that nvFuser sees which extents are equal.
        self._extents = {size: (self._names[x], dim) for x in inputs for dim, size in enumerate(x.shape)}
        self._mixes_reductions = len({node.prim for node in nodes if node.prim.kind is Kind.REDUCTION}) > 1
        for node in nodes:
            self._add(node)

    def _add(self, node: Node) -> None:
        if P.constant_value(node.output) is not None:
            return
        if node.prim.kind is Kind.POINTWISE:
            results = [self._pointwise(node)]
        elif node.prim.kind is Kind.REDUCTION:
            results = self._reduction(node)
        else:
            results = [getattr(self, f"_{node.prim.name}")(*node.inputs, **node.params)]
        self._names.update(zip(node.outputs, results))
        inherits = node.prim.kind is not Kind.REDUCTION and node.prim is not P.broadcast
        if node.prim in (P.cat, P.splice) or (inherits and not self._resized.isdisjoint(node.inputs)):
            self._resized.add(node.output)

    def finish(self, outputs: dict[Value, Shape]) -> Definition:
        for value, strides in outputs.items():
            ranks = _stride_order(value.shape, strides)
            # Each output needs a value of its own, so this is never shared.
            name = self._fresh(f"fd.ops.set({self._tensor(value)})")
            # Left to itself, nvFuser lays an output out like the inputs.
            if (self._has_permuted_input or _is_permuted(value.shape, strides)) and value.rank > 1:
                name = self._fresh(f"fd.ops.stride_order({name}, {ranks})")
            self._lines.append(f"fd.add_output({name})")
        self._lines += [f"fd.add_output({name})" for name in self._index_checks]
        source = "\n    ".join(["def define(fd):", *self._lines]) + "\n"
        return Definition(source, list(self._scalars))

    def _fresh(self, source: str) -> str:
        name = f"t{len(self._lines)}"
        self._lines.append(f"{name} = {source}")
        return name

    def _shared(self, source: str) -> str:
        if source not in self._by_source:
            self._by_source[source] = self._fresh(source)
        return self._by_source[source]

    def _op(self, name: str, *arguments: Any) -> str:
        return self._shared(f"fd.ops.{name}({', '.join(map(str, arguments))})")

    def _define_tensor(self, value: Value, layout: Strided) -> str:
        shape, strides, _ = passed_layout(layout)
        contiguity: list[bool | None] = []
        expected: Size = 1
        for dim in reversed(memory_order(shape, strides)):
            is_broadcast = shape[dim] == 1 or strides[dim] == 0
            contiguity.insert(0, None if is_broadcast else strides[dim] == expected)
            expected = expected if is_broadcast else strides[dim] * shape[dim]
        sizes = [size if isinstance(size, int) else -1 for size in shape]
        options = f"contiguity={contiguity}, dtype={DATA_TYPES[value.dtype]}"
        name = self._fresh(
            f"fd.define_tensor(shape={sizes}, {options}, stride_order={_stride_order(shape, strides)})"
        )
        return self._reshaped(name, shape, layout.shape)

    def _argument(self, scalar: Size | Value, dtype: torch.dtype) -> str:
        """Converted on the host, since nvFuser fails on a cast of a scalar."""
        wide = torch.float64 if dtype.is_floating_point else dtype if dtype is torch.bool else torch.int64
        key = (scalar, wide)
        if key not in self._scalars:
            self._scalars[key] = self._fresh(f"fd.define_scalar(dtype={DATA_TYPES[wide]})")
        return self._scalars[key]

    def _size(self, size: Size) -> str:
        if isinstance(size, int):
            return str(size)
        if size in self._extents:
            return self._op("size", *self._extents[size])
        return self._argument(size, torch.int64)

    def _sizes(self, sizes: Sequence[Size]) -> str:
        return f"[{', '.join(map(self._size, sizes))}]"

    def _number(self, number: Any, dtype: torch.dtype = torch.int64) -> str:
        assert number is not None, "a value is neither defined nor a constant"
        if isinstance(number, Expr):
            return self._argument(number, dtype)
        text = (
            f'float("{number}")' if isinstance(number, float) and not math.isfinite(number) else repr(number)
        )
        return self._shared(f"fd.define_scalar({text}, dtype={DATA_TYPES[compute_dtype(dtype)]})")

    def _cast(self, name: str, dtype: torch.dtype) -> str:
        if dtype in LOW_PRECISION:
            return self._op("cast", name, DATA_TYPES[dtype])
        return _for_each_use("cast", name, DATA_TYPES[dtype])

    def _full(self, shape: Shape, scalar: str, dtype: torch.dtype) -> str:
        return self._op("full", self._sizes(shape), scalar, DATA_TYPES[dtype])

    def _tensor(self, value: Value) -> str:
        if value in self._names:
            return self._names[value]
        return self._full(value.shape, self._number(P.constant_value(value), value.dtype), value.dtype)

    def _wide(self, value: Value) -> str:
        name = self._tensor(value)
        return self._cast(name, torch.float32) if value.dtype in LOW_PRECISION else name

    def _settled(self, value: Value) -> str:
        """`value`, by way of memory if it was resized. Reducing it directly can fail."""
        if value not in self._resized:
            return self._tensor(value)
        cast = value.made_by(P.convert)
        if cast and cast.inputs[0].dtype.itemsize < value.dtype.itemsize:
            return self._cast(self._settled(cast.inputs[0]), value.dtype)
        return self._op("segment_set", self._tensor(value))

    def _stretched(self, name: str, shape: Shape) -> str:
        return self._op("broadcast_in_dim", name, self._sizes(shape), list(range(len(shape))))

    def _pointwise(self, node: Node) -> str:
        name, dtype = node.prim.name, node.output.dtype
        constants = [None if x in self._names else P.constant_value(x) for x in node.inputs]
        if all(constant is not None for constant in constants):
            constants[0] = None
        operands = [
            self._wide(x) if constant is None else self._number(constant, x.dtype)
            for x, constant in zip(node.inputs, constants)
        ]
        if name == "convert":
            if dtype is torch.float32 and node.inputs[0].dtype in LOW_PRECISION:
                return operands[0]
            through_float = dtype in LOW_PRECISION and not node.inputs[0].dtype.is_floating_point
            result = self._cast(operands[0], torch.float32) if through_float else operands[0]
        elif name == "exp_below":
            result = self._op("exp", self._op("sub", *operands))
        elif name == "sign":
            zero = self._number(0)
            above, below = (
                self._cast(self._op(op, operands[0], zero), compute_dtype(dtype)) for op in ("gt", "lt")
            )
            result = self._op("sub", above, below)
        elif dtype is torch.bool and name.startswith("bitwise"):
            result = self._op(
                "ne" if name == "bitwise_xor" else name.replace("bitwise", "logical"), *operands
            )
        elif name == "fmod" and not dtype.is_floating_point:
            result = self._op("mod", *operands)
        else:
            result = self._op(_RENAMED.get(name, name), *operands)
        needs_cast = dtype in LOW_PRECISION or name in ("convert", "where")
        return self._cast(result, dtype) if needs_cast else result

    def _reduced(self, op: str, name: str, rank: int, dims: list[int]) -> str:
        """nvFuser's own `keepdim` leaves a stretched dimension stretched."""
        if not dims:
            return name
        return self._op("broadcast", self._op(op, name, dims, False), [dim in dims for dim in range(rank)])

    def _reduction(self, node: Node) -> list[str]:
        (source,), dtype = node.inputs, node.output.dtype
        dims = [dim for dim in node.params["dims"] if source.shape[dim] != 1]

        def reduce(op: str, name: str) -> str:
            # nvFuser fills an operand's spare lanes with the identity, and fails if two reductions differ
            # in theirs. An op that changes nothing gives each an operand of its own.
            # It also keeps nvFuser from taking a sum for a matmul, which fails on computed operands.
            if _is_outer_product(source) if op == "sum" else self._mixes_reductions:
                name = self._fresh(f"fd.ops.mul({name}, {self._number(1, dtype)})")
            return self._reduced(op, name, source.rank, dims)

        x = self._settled(source)
        x = self._cast(x, torch.float32) if dtype in LOW_PRECISION else x
        if node.prim is not P.softmax_stats:
            result = reduce(_RENAMED.get(node.prim.name, "sum"), x)
            return [result if dtype in (torch.float32, torch.float64) else self._cast(result, dtype)]
        peak = self._op("maximum", reduce("max", x), self._number(torch.finfo(dtype).min, dtype))
        return [peak, reduce("sum", self._op("exp", self._op("sub", x, self._stretched(peak, source.shape))))]

    def _iota(self, size: Size, device: torch.device | None = None) -> str:
        return self._op("iota", self._number(size), self._number(0), self._number(1), DATA_TYPES[torch.int64])

    def _transfer(self, scalar: Value, device: torch.device) -> str:
        return self._full((), self._argument(scalar, scalar.dtype), scalar.dtype)

    def _copy(self, x: Value, strides: Shape) -> str:
        return self._tensor(x)

    def _reshaped(self, name: str, old: Shape, new: Shape) -> str:
        """Dimensions of size 1 come and go by squeeze and broadcast, which nvFuser schedules more freely."""
        old_core, new_core = (tuple(size for size in shape if size != 1) for shape in (old, new))
        if old == new:
            return name
        if new[: len(old)] == old and old_core == new_core:
            return self._op("broadcast", name, [dim >= len(old) for dim in range(len(new))])
        if old_core != old:
            name = _for_each_use("squeeze", name, [dim for dim, size in enumerate(old) if size == 1])
        if old_core != new_core:
            name = self._op("reshape", name, self._sizes(new_core))
        return name if new_core == new else self._op("broadcast", name, [size == 1 for size in new])

    def _reshape(self, x: Value, shape: Shape) -> str:
        return self._reshaped(self._tensor(x), x.shape, shape)

    def _restate(self, x: Value, shape: Shape) -> str:
        return self._tensor(x)

    def _permute(self, x: Value, dims: Sequence[int]) -> str:
        return self._op("permute", self._tensor(x), list(dims))

    def _broadcast(self, x: Value, shape: Shape) -> str:
        return self._stretched(self._settled(x), shape)

    def _cat(self, *pieces: Value, dim: int) -> str:
        return self._op("cat", f"[{', '.join(map(self._tensor, pieces))}]", dim)

    def _splice(self, base: Value, update: Value, dim: int, start: Size, step: Size) -> str:
        widths = [0, 0] * (base.rank - 1 - dim) + [start, base.shape[dim] - start - update.shape[dim]]
        fill = self._number(P.constant_value(base), base.dtype)
        return self._cast(self._op("pad", self._wide(update), self._sizes(widths), fill), base.dtype)

    def _checked(self, index: Value, size: Size) -> str:
        """nvFuser does not check indices. A bad one reads as 0, and is reported by a flag."""
        name = self._tensor(index)
        valid = self._op(
            "logical_and", self._op("ge", name, self._number(0)), self._op("lt", name, self._number(size))
        )
        dims = [dim for dim, length in enumerate(index.shape) if length != 1]
        flags = self._cast(valid, torch.int32)
        self._index_checks[self._cast(self._reduced("min", flags, index.rank, dims), torch.bool)] = None
        return self._op("where", valid, name, self._number(0))

    def _flat_index(self, coordinates: Sequence[str], shape: Shape) -> str:
        terms = [
            self._op("mul", name, self._number(step))
            for name, step in zip(coordinates, row_major_strides(shape))
        ]
        return functools.reduce(lambda a, b: self._op("add", a, b), terms)

    def _gather(self, table: Value, *indices: Value) -> str:
        indexed, rest, count = table.shape[: len(indices)], table.shape[len(indices) :], indices[0].numel
        flat = self._flat_index([self._checked(*pair) for pair in zip(indices, indexed)], indexed)
        rows = self._reshaped(self._tensor(table), table.shape, (product(indexed), *rest))
        chosen = self._op("index_select", rows, self._reshaped(flat, indices[0].shape, (count,)), 0)
        return self._reshaped(chosen, (count, *rest), indices[0].shape + rest)

    def _pick(self, x: Value, index: Value, dim: int) -> str:
        return self._op("take_along_axis", self._tensor(x), self._checked(index, x.shape[dim]), dim)

    def _uniform(self, seed: Value, shape: Shape, stream: int) -> str:
        """The numbers of `lowering.philox`, which nvFuser's own generator would not repeat in backward."""

        def by_number(op: str, name: str, number: int) -> str:
            return self._op(op, name, self._number(number))

        def low(name: str) -> str:
            return by_number("bitwise_and", name, philox.WORD)

        def high(name: str) -> str:
            return low(by_number("bitwise_right_shift", name, 32))

        # The count and the stream are arguments, so that every draw shares one definition.
        index = self._op(
            "iota", self._argument(shape[0], torch.int64), self._number(0), self._number(1), "DataType.Int"
        )
        block, word = by_number("bitwise_right_shift", index, 2), by_number("bitwise_and", index, 3)
        words = [low(block), high(block), self._argument(stream, torch.int64), self._number(0)]
        key = self._op("broadcast", self._tensor(seed), [True])
        keys = [low(key), high(key)]
        for _ in range(philox.ROUNDS):
            first, second = (by_number("mul", words[i], m) for i, m in zip((0, 2), philox.MULTIPLIERS))
            words = [
                self._op("bitwise_xor", self._op("bitwise_xor", high(second), words[1]), keys[0]),
                low(second),
                self._op("bitwise_xor", self._op("bitwise_xor", high(first), words[3]), keys[1]),
                low(first),
            ]
            keys = [low(by_number("add", name, step)) for name, step in zip(keys, philox.KEY_STEPS)]
        bits = words[3]
        for position in range(3):
            bits = self._op("where", by_number("eq", word, position), words[position], bits)
        fraction = self._cast(by_number("bitwise_right_shift", bits, 8), torch.float32)
        return self._op("mul", fraction, self._number(2.0**-24, torch.float32))


def _is_outer_product(value: Value) -> bool:
    factors = base_of(value, P.convert).made_by(P.mul)
    return factors is not None and all(base_of(x, P.convert).made_by(P.broadcast) for x in factors.inputs)


def _for_each_use(op: str, name: str, argument: object) -> str:
    """An expression, not a name. nvFuser copies shared upcasts and squeezes, and can fail to merge them."""
    return f"fd.ops.{op}({name}, {argument})"


def _is_permuted(shape: Shape, strides: Shape) -> bool:
    return memory_order(shape, strides) != tuple(range(len(shape)))


def passed_layout(layout: Strided) -> Strided:
    """An input as nvFuser gets it. A permuted one loses a last dimension of size 1, and regains it inside."""
    if _is_permuted(layout.shape, layout.strides) and layout.shape[-1] == 1:
        return passed_layout(Strided(layout.shape[:-1], layout.strides[:-1], layout.offset))
    return layout


def _stride_order(shape: Shape, strides: Shape) -> list[int]:
    """Each dimension's rank, from 0 for the innermost."""
    order = memory_order(shape, strides)
    return [len(order) - 1 - order.index(dim) for dim in range(len(order))]
