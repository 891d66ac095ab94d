"""In `a @ b + c @ d`, the second matmul adds to the result of the first."""

from collections.abc import Sequence

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Context, Node, Program, Value, rewrite
from fusionbackend.lowering.ir.dtypes import compute_dtype
from fusionbackend.lowering.ir.matching import Uses

# A sum of more matmuls than this is kept in float32, so that its rounding errors do not pile up.
_MOST_NARROW_TERMS = 3


def add_product(so_far: Value | None, factors: Sequence[Value], dtype: torch.dtype, is_wide: bool) -> Value:
    """One step of a sum of products of that dtype, which may be kept in float32."""
    return P.matmul_into(compute_dtype(dtype) if is_wide else dtype, *factors, *filter(None, [so_far]))


def _is_bare(node: Node) -> bool:
    """Whether it neither adds, widens nor rounds its factors."""
    is_widened = node.output.dtype.itemsize > node.inputs[0].dtype.itemsize
    return len(node.inputs) == 2 and not (is_widened or P.rounding_of(node))


def chain_products(program: Program, context: Context) -> Program:
    uses = Uses(program)
    chains = {
        last: products
        for last, terms in uses.sums(program.nodes).items()
        if len(products := [x for term in terms if (x := uses.sole(term, P.matmul))]) == len(terms)
        if all(map(_is_bare, products))
    }
    chain_of = {node: last for last, products in chains.items() for node in products}
    totals: dict[Node, Value] = {}

    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        if last := chain_of.get(node):
            is_wide = len(chains[last]) > _MOST_NARROW_TERMS
            totals[last] = add_product(totals.get(last), operands, node.output.dtype, is_wide)
            return [P.convert(totals[last], node.output.dtype)]
        return [P.convert(totals[node], node.output.dtype)] if node in chains else None

    return rewrite(program, rule) if chains else program
