"""Joins library matmuls with the elementwise kernel that reads them."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from fusionbackend.executors.interface import Region
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.planning.writer import FunctionWriter
from fusionbackend.executors.torch.executor import TorchCall
from fusionbackend.executors.triton.codegen.body import Domain
from fusionbackend.executors.triton.codegen.source import KernelSource
from fusionbackend.executors.triton.kernel import Kernel
from fusionbackend.executors.triton.launch.launcher import Launcher
from fusionbackend.executors.triton.products import tiles
from fusionbackend.executors.triton.products.epilogue import Epilogue, as_matrix
from fusionbackend.executors.triton.products.matrices import Columns, Product
from fusionbackend.executors.triton.products.printer import ProductPrinter
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Value
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION
from fusionbackend.lowering.symbolic.arithmetic import exact_quotient
from fusionbackend.lowering.symbolic.sizes import depends_on_data, hint
from fusionbackend.lowering.symbolic.strides import tile_exactly

# A matmul is put off by at most this many steps, since its operands stay alive meanwhile.
_FURTHEST = 6


class ProductKernel(Region):
    launcher: Launcher
    generated: KernelSource

    def __init__(
        self, kernel: Kernel, body: Epilogue, columns: Sequence[Columns], tiling: tiles.Tiling
    ) -> None:
        self.executor, self.placement, self.device = kernel.executor, kernel.placement, kernel.device
        self.name = kernel.name.replace("fused", "matmul", 1)
        self._body, self._columns, self._tiling = body, columns, tiling
        self.products = list(dict.fromkeys(each.product.node for each in columns))
        self.roots = [*self.products, *kernel.roots]
        operands = (self.placement.buffer_of(x) for node in self.products for x in node.inputs)
        self.reads = {x: None for x in (*operands, *kernel.reads) if x not in self.writes}

    @functools.cached_property
    def nodes(self) -> Sequence[Node]:
        return list(self._body.nodes)

    @property
    def source(self) -> str | None:
        return self.generated.code.text(self.name) if hasattr(self, "generated") else None

    def generate(self, needed: Collection[Value], processors: int) -> None:
        self.generated = ProductPrinter(self._body, self._columns, self._tiling).print(self.name, processors)

    def emit(self, writer: FunctionWriter) -> None:
        results = [value for value in self.writes if value in self.generated.buffers]
        for value in results:
            writer.allocate(value)
        writer.attempt(self, self.launcher, self.name, self.generated.arguments(writer, self.device), results)


def with_products(regions: Sequence[Region], placement: Placement, processors: int) -> list[Region]:
    readers = Counter(x for region in regions for x in region.reads)
    readers.update(map(placement.buffer_of, placement.program.outputs))
    steps: list[Region] = []
    for region in regions:
        joined = _joined(region, steps, readers, processors) if isinstance(region, Kernel) else None
        if joined:
            recent = steps[-_FURTHEST:]
            steps[-_FURTHEST:] = [step for step in recent if step.roots[0] not in joined.products]
        steps.append(joined or region)
    return steps


def _joined(
    kernel: Kernel, steps: Sequence[Region], readers: Counter[Value], processors: int
) -> ProductKernel | None:
    if kernel.fixed_domain or kernel.roots[0].prim is P.scatter:
        return None
    products = list(_products_before(kernel, steps))
    for first in products:
        rows = first.out.layout.shape[0]
        if not isinstance(width := exact_quotient(kernel.members[0].count, rows), int) or width == 1:
            continue
        domain, columns = Domain(rows, width), list[Columns]()
        for product in (first, *(x for x in products if x is not first and x.left == first.left)):
            found = _columns_read(kernel, domain, product, is_whole=readers[product.node.output] > 1)
            columns += found if len(columns) + len(found) <= tiles.MOST_COLUMNS else []
        if not columns or not kernel.hands_over_in_place(domain):
            continue
        body = Epilogue(kernel.placement, domain, columns, kernel.roots)
        body.stores = [x for x in body.stores if readers[x.buffer] > (x.buffer in kernel.reads)]
        if body.stores and (tiling := tiles.choose(body, columns, processors)):
            return ProductKernel(kernel, body, columns, tiling)
    return None


def _products_before(kernel: Kernel, steps: Sequence[Region]) -> Iterator[Product]:
    """Those that could wait for the kernel, latest first."""
    read_between: set[Value] = set()
    for step in reversed(steps[-_FURTHEST:]):
        node = step.roots[0]
        is_ready = isinstance(step, TorchCall) and node.output in {*kernel.reads} - read_between
        if (
            is_ready
            and node.prim is P.matmul
            and node.output.rank == 2
            and node.inputs[0].dtype in LOW_PRECISION
        ):
            product = Product.of(node, kernel.placement)
            sizes = (*node.inputs[0].shape, node.output.shape[1])
            is_plain = not depends_on_data(sizes) and {0, 1}.isdisjoint(sizes)
            if is_plain and product.left.is_describable and product.right.is_describable:
                yield product
        read_between.update(step.reads)


def _columns_read(kernel: Kernel, domain: Domain, product: Product, is_whole: bool) -> list[Columns]:
    """Nothing, unless the kernel reads each element in its own row, a fixed number of columns along."""
    (_, length), strides, _ = product.out.layout
    body, starts = kernel.members[0].alone_in(domain), []
    for buffer, offset in kernel.loads(domain):
        if buffer is product.node.output:
            matrix = as_matrix(body, buffer, offset)
            if matrix is None or matrix.layout.strides != strides or not isinstance(length, int):
                return []
            start = matrix.layout.offset
            if not isinstance(start, int) or not 0 <= start <= length - hint(domain.columns) or start % 8:
                return []
            starts.append(start)
    if is_whole and not tile_exactly(((start, domain.columns) for start in starts), length):
        return []
    return [Columns(product, start) for start in sorted(starts)]
