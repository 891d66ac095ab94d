"""In `a @ b + c @ d`, the second matmul adds to the result of the first."""

from collections.abc import Sequence

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Context, Node, Program, Value, rewrite
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION
from fusionbackend.lowering.ir.matching import Uses

# A sum of more matmuls than this is kept in float32, so that its rounding errors do not pile up.
_MOST_NARROW_TERMS = 3


def add_product(so_far: Value | None, factors: Sequence[Value], is_wide: bool) -> Value:
    """One step of a sum of products, which may be kept in float32."""
    is_long = is_wide and factors[0].dtype in LOW_PRECISION
    return P.matmul(*factors, *filter(None, [so_far]), **({"dtype": torch.float32} if is_long else {}))


def chain_products(program: Program, context: Context) -> Program:
    uses = Uses(program)
    chains = {
        last: products
        for last, terms in uses.sums(program.nodes).items()
        if len(products := [node for term in terms if (node := P.plain_product(term, uses))]) == len(terms)
    }
    chain_of = {node: last for last, products in chains.items() for node in products}
    totals: dict[Node, Value] = {}

    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        if last := chain_of.get(node):
            totals[last] = add_product(totals.get(last), operands, len(chains[last]) > _MOST_NARROW_TERMS)
            return [P.convert(totals[last], node.output.dtype)]
        return [P.convert(totals[node], node.output.dtype)] if node in chains else None

    return rewrite(program, rule) if chains else program
