"""What a generated matmul stores for each tile of its sums."""

from collections.abc import Sequence

import torch

from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.triton.codegen.body import Body, Domain, Store
from fusionbackend.executors.triton.codegen.terms import Term, at_hand
from fusionbackend.executors.triton.codegen.values import Guards
from fusionbackend.executors.triton.products.matrices import Columns, Matrix
from fusionbackend.lowering.ir import Node, Value
from fusionbackend.lowering.prims import Strided
from fusionbackend.lowering.symbolic.arithmetic import linear_form, linearize
from fusionbackend.lowering.symbolic.sizes import Shape, Size, as_atom


class Epilogue(Body):
    """The sums of `columns[i]` are at hand as `sums{i}`. They are rounded where the matmul rounds them."""

    def __init__(
        self, placement: Placement, domain: Domain, columns: Sequence[Columns], roots: Sequence[Node]
    ) -> None:
        super().__init__(placement, domain)
        self._results: dict[tuple[Value, Size], Term] = {}
        self._products = {each.product.node.output for each in columns}
        for position, each in enumerate(columns):
            self._add_product(each, at_hand(self.terms, f"sums{position}"))
        for root in roots:
            self.add_root(root)

    def visit(self, value: Value, at: Shape, guards: Guards) -> Term:
        if value in self._products:
            return self._results[value, linearize(at, self.strides(value))]
        return super().visit(value, at, guards)

    def _add_product(self, columns: Columns, sums: Term) -> None:
        (node, *_, is_turned), terms = columns.product, self.terms
        row, column = self.coordinates
        at = (row, column + columns.start)[:: -1 if is_turned else 1]
        for addend in node.inputs[2:]:
            added = terms.convert(self.value_at(addend, at), torch.float32)
            sums = terms.pointwise("add", [sums, added], torch.float32)
        offset, result = linearize(at, self.strides(node.output)), terms.convert(sums, node.output.dtype)
        self.nodes[node] = None
        self._results[node.output, offset] = result
        self.stores.append(Store(node.output, offset, result, "store", terms.index(offset)))


def as_matrix(body: Body, buffer: Value, offset: Size) -> Matrix | None:
    """What an access covers, if it runs along rows as the domain does."""
    steps, start = linear_form(offset)
    row, column = (as_atom(index) for index in body.coordinates)
    if row is None or column is None or steps.keys() != {row, column} or steps[column] != 1:
        return None
    return Matrix(buffer, Strided(tuple(body.domain), (steps[row], 1), start))
