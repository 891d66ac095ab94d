"""What a generated matmul stores for each tile of its sums."""

from collections.abc import Sequence

import torch

from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.triton.codegen.body import Body, Domain, Store
from fusionbackend.executors.triton.codegen.terms import Term, at_hand
from fusionbackend.executors.triton.codegen.values import Guards
from fusionbackend.executors.triton.products.matrices import Product
from fusionbackend.lowering.ir import Node, Value
from fusionbackend.lowering.symbolic.arithmetic import linearize
from fusionbackend.lowering.symbolic.sizes import Shape

SUMS = "sums"


class Epilogue(Body):
    """Its domain is the product's, or a corner of that. The sums are rounded where the matmul rounds them."""

    def __init__(self, placement: Placement, domain: Domain, product: Product, roots: Sequence[Node]) -> None:
        super().__init__(placement, domain)
        self.product, node, terms = product, product.node, self.terms
        at = (self._column, self._row) if product.is_turned else (self._row, self._column)
        sums = at_hand(terms, SUMS)
        for addend in node.inputs[2:]:
            added = terms.convert(self.value_at(addend, at), torch.float32)
            sums = terms.pointwise("add", [sums, added], torch.float32)
        self.nodes[node] = None
        self._store(node.output, at, terms.convert(sums, node.output.dtype))
        # Whether each element that is at hand is read only by the thread that has it.
        self.is_local = True
        for root in roots:
            self.add_root(root)

    def visit(self, value: Value, at: Shape, guards: Guards) -> Term:
        if value in self.in_registers:
            self.is_local &= linearize(at, self.strides(value)) == self._store_of(value).offset
        return super().visit(value, at, guards)

    def _store_of(self, buffer: Value) -> Store:
        return next(store for store in self.stores if store.buffer is buffer)
