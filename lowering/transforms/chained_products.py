"""In `a @ b + c @ d`, the second matmul adds to the result of the first."""

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Context, Node, Program, Value, rewrite
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION
from fusionbackend.lowering.ir.matching import Uses

# A sum of more matmuls than this is kept in float32, so that its rounding errors do not pile up.
MOST_NARROW_TERMS = 3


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
            is_long = len(chains[last]) > MOST_NARROW_TERMS and node.output.dtype in LOW_PRECISION
            addend = [totals[last]] if last in totals else []
            totals[last] = P.matmul(*operands, *addend, **({"dtype": torch.float32} if is_long else {}))
            return [P.convert(totals[last], node.output.dtype)]
        return [P.convert(totals[node], node.output.dtype)] if node in chains else None

    return rewrite(program, rule) if chains else program
