"""What a generated matmul stores for each tile of its sums."""

from collections.abc import Sequence

import torch

from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.triton.codegen.body import Body, Domain
from fusionbackend.executors.triton.codegen.terms import Term, at_hand
from fusionbackend.executors.triton.codegen.values import Guards
from fusionbackend.executors.triton.products.matrices import Product
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Value
from fusionbackend.lowering.symbolic.arithmetic import linearize
from fusionbackend.lowering.symbolic.sizes import Shape

# The variables that hold the sums of a product, and of a short one that is added to it.
SUMS = ("sums", "short_sums")


class ProductBody(Body):
    """It computes matmuls too, whose sums are rounded where the library would round them."""

    # Whether each element that is at hand is read only by the thread that has it.
    is_local = True

    def finish(self, node: Node, at: Shape, sums: Term) -> None:
        for addend in node.inputs[2:] if node.prim is P.matmul else ():
            added = self.terms.convert(self.value_at(addend, at), torch.float32)
            sums = self.terms.pointwise("add", [sums, added], torch.float32)
        self.nodes[node] = None
        self._store(node.output, at, self.terms.convert(sums, node.output.dtype))

    def visit(self, value: Value, at: Shape, guards: Guards) -> Term:
        if value in self.in_registers:
            latest = next(store for store in reversed(self.stores) if store.buffer is value)
            self.is_local &= linearize(at, self.strides(value)) == latest.offset
        return super().visit(value, at, guards)


class Epilogue(ProductBody):
    """Its domain is the products', or a corner of that."""

    def __init__(
        self, placement: Placement, domain: Domain, products: Sequence[Product], roots: Sequence[Node]
    ) -> None:
        super().__init__(placement, domain)
        self.products = products
        for product, name in zip(products, SUMS):
            at = (self._column, self._row) if product.is_turned else (self._row, self._column)
            self.finish(product.node, at, at_hand(self.terms, name))
        for root in roots:
            self.add_root(root)
