"""Float32 matmuls of low rank beside 16-bit activations, as in LoRA, need no float32 copy of those."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Context, Node, Program, Rewriter, Value, rewrite
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION
from fusionbackend.lowering.ir.matching import Uses, base_of, chain_to, operand_of, viewed_as
from fusionbackend.lowering.symbolic.sizes import Shape, Size, depends_on_data, hint

_MOST_RANK = 256
# With fewer rows or columns, the kernels that cut the pieces would take longer than the product.
_LEAST_SIDE = 64
_KEEP_ELEMENTS = (P.reshape, P.restate, P.permute)


def take_thin_products(program: Program, context: Context) -> Program:
    """`x.float() @ thin` reads `x` itself."""

    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        if node not in sides:
            return None
        large, thin = map(P.transpose, operands[1::-1]) if sides[node] else operands[:2]
        narrow, scales = _narrowed(large)
        product = P.thin_product(narrow, _scaled(thin, scales))
        product = sum(operands[2:], P.transpose(product) if sides[node] else product)
        return [P.revalue(P.stop_gradient(product), P.matmul(*operands))]

    sides = {
        node: side
        for node in program.nodes
        if _is_wide_product(node) and context.generates(P.thin_product, node.output.device)
        for side in (0, 1)
        if _is_low_rank(node.output.shape[1 - side], node.inputs[side].shape)
        and _is_widened(node.inputs[side])
    }
    return rewrite(program, rule) if sides else program


def _is_wide_product(node: Node) -> bool:
    return node.prim is P.matmul and node.output.rank == 2 and node.inputs[0].dtype is torch.float32


def _is_low_rank(rank: Size, large: Shape) -> bool:
    if not isinstance(rank, int) or depends_on_data(large):
        return False
    return 0 < rank <= _MOST_RANK and min(map(hint, large)) >= max(_LEAST_SIDE, 2 * rank)


class _Factor(NamedTuple):
    """`scale`, or else zero where `kept` is false, as dropout multiplies."""

    scale: Value
    kept: Value | None


def _factored(value: Value) -> tuple[Value, _Factor] | None:
    """What `value` is a multiple of."""
    node = value.made_by(P.mul)
    for rest, factor in (node.inputs, node.inputs[::-1]) if node else ():
        choice, kept = factor.made_by(P.where), None
        if (
            choice
            and P.constant_value(choice.inputs[2]) == 0
            and P.constant_value(choice.inputs[1]) is not None
        ):
            kept, factor = choice.inputs[:2]
        if base_of(factor).numel == 1:
            return rest, _Factor(base_of(factor), kept)
    return None


def _scaled(x: Value, scales: Sequence[Value]) -> Value:
    return functools.reduce(operator.mul, (P.reshape(scale, shape=()) for scale in scales), x)


def _masked(x: Value, kept: Value | None) -> Value:
    return x if kept is None else x * P.convert(kept, x.dtype)


def _is_widened(value: Value) -> bool:
    base = base_of(value, *_KEEP_ELEMENTS, P.narrow)
    if factored := _factored(base):
        return _is_widened(factored[0])
    return (cast := base.made_by(P.convert)) is not None and cast.inputs[0].dtype in LOW_PRECISION


def _narrowed(value: Value) -> tuple[Value, list[Value]]:
    """A 16-bit tensor, and the numbers that it is to be multiplied by."""
    base, views = chain_to(value, *_KEEP_ELEMENTS, P.narrow)
    if factored := _factored(base):
        (narrow, scales), factor = _narrowed(factored[0]), factored[1]
        return viewed_as(_masked(narrow, factor.kept), views), [*scales, factor.scale]
    assert base.node
    return viewed_as(base.node.inputs[0], views), []


def round_short_products(program: Program, context: Context) -> Program:
    """A product with few terms, which is only rounded to 16 bits, needs 16 significant bits of each factor.

    Three products of their pieces give those, and make one bfloat16 matmul that can add to another's result.
    """
    uses, copies = Uses(program), Rewriter(program)

    def leads_to_product(value: Value, added: torch.dtype | None = None) -> bool:
        """A tensor of the dtype `added` may be added on the way."""
        node = value.node
        if node is None or not uses.is_single(value):
            return False
        if node.prim in _KEEP_ELEMENTS:
            return leads_to_product(node.inputs[0], added)
        if factored := _factored(value):
            return leads_to_product(factored[0])
        if node.prim is P.add and added:
            pairs = node.inputs, node.inputs[::-1]
            return any(_dtype_before(a) is added and is_only_scaled(b) for a, b in pairs)
        is_short = _is_wide_product(node) and _is_low_rank(node.inputs[0].shape[1], value.shape)
        return is_short and len(node.inputs) == 2 and context.generates(P.thin_product, value.device)

    def is_only_scaled(value: Value) -> bool:
        """Whether an addend can join the product, which it cannot behind a mask."""
        base = base_of(value, *_KEEP_ELEMENTS)
        while (factored := _factored(base)) and factored[1].kept is None:
            base = base_of(factored[0], *_KEEP_ELEMENTS)
        return base.made_by(P.matmul) is not None and leads_to_product(value)

    def rounded(
        value: Value, dtype: torch.dtype, scales: Sequence[Value] = (), addend: Value | None = None
    ) -> Value:
        node = value.node
        assert node
        if node.prim in _KEEP_ELEMENTS:
            inner = addend and _before(node, addend)
            return node.prim(rounded(node.inputs[0], dtype, scales, inner), **node.params)
        if factored := _factored(value):
            rest, (scale, kept) = factored
            # An element that the mask drops must not overflow first.
            before = torch.float32 if kept and dtype is torch.float16 else dtype
            product = rounded(rest, before, [*scales, copies[scale]], addend)
            return P.convert(_masked(product, kept and copies[kept]), dtype)
        if node.prim is P.add:
            plain, rest = node.inputs if _dtype_before(node.inputs[0]) else node.inputs[::-1]
            return rounded(rest, dtype, addend=_narrowed(copies[plain])[0])
        (a, b), high = map(copies.__getitem__, node.inputs), P.Piece.HIGH
        left = P.pieces_of(_scaled(a, scales), 1, (high, P.Piece.FINITE_HIGH, P.Piece.MIDDLE))
        right = P.pieces_of(b, 0, (high, P.Piece.MIDDLE, P.Piece.FINITE_HIGH))
        terms = 3 * b.shape[0]
        factors = P.reshape(left, shape=(a.shape[0], terms)), P.reshape(right, shape=(terms, b.shape[1]))
        return P.matmul_into(dtype, *factors, *filter(None, [addend]))

    casts = {
        node
        for node in program.nodes
        if node.prim is P.convert and node.output.dtype in LOW_PRECISION
        if leads_to_product(node.inputs[0], node.output.dtype)
    }

    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        return [rounded(node.inputs[0], node.output.dtype)] if node in casts else None

    return copies.run(rule) if casts else program


def _dtype_before(value: Value) -> torch.dtype | None:
    """That of the tensor which `value` is only a cast of."""
    source = operand_of(base_of(value, *_KEEP_ELEMENTS, P.narrow), P.convert)
    return source.dtype if source else None


def _before(view: Node, x: Value) -> Value:
    """The tensor of which `x` is that view."""
    assert isinstance(view.prim, P.View)
    return view.prim.write_through(view.inputs[0], x, **view.params)
