"""Joins a library matmul with the elementwise kernel that reads it."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from fusionbackend.executors.interface import Region
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.planning.writer import FunctionWriter
from fusionbackend.executors.torch.executor import TorchCall
from fusionbackend.executors.torch.padding import ALIGNED_LENGTH
from fusionbackend.executors.triton.codegen.body import Domain
from fusionbackend.executors.triton.codegen.source import KernelSource
from fusionbackend.executors.triton.kernel import Kernel
from fusionbackend.executors.triton.launch.launcher import Launcher
from fusionbackend.executors.triton.products import choice
from fusionbackend.executors.triton.products.epilogue import Epilogue
from fusionbackend.executors.triton.products.matrices import Product
from fusionbackend.executors.triton.products.printer import ProductPrinter
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Value
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION
from fusionbackend.lowering.symbolic.sizes import Size, depends_on_data, hint

# A matmul is put off by at most this many steps, since its operands stay alive meanwhile.
_FURTHEST = 6


class ProductKernel(Region):
    launcher: Launcher
    generated: KernelSource

    def __init__(self, matmul: Region, kernel: Kernel, body: Epilogue) -> None:
        self.executor, self.placement, self.device = kernel.executor, kernel.placement, kernel.device
        self.name = kernel.name.replace("fused", "matmul", 1)
        self.roots = [*matmul.roots, *kernel.roots]
        self.reads = {x: None for x in (*matmul.reads, *kernel.reads) if x not in matmul.writes}
        self._body = body

    @property
    def nodes(self) -> Sequence[Node]:
        return list(self._body.nodes)

    @property
    def source(self) -> str | None:
        return self.generated.code.text(self.name) if hasattr(self, "generated") else None

    def generate(self, needed: Collection[Value], processors: int) -> None:
        self.generated = ProductPrinter(self._body).print(self.name, processors)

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
        steps.append(region)
        if not isinstance(region, Kernel) or region.fixed_domain or region.roots[0].prim is P.scatter:
            continue
        for distance in _matmuls_that_can_wait(steps):
            matmul = steps[-distance]
            body = _epilogue(Product.of(matmul.roots[0], placement), region, readers)
            if body and choice.is_faster(body, _bytes_apart(region, body), processors):
                steps[-1] = ProductKernel(matmul, region, body)
                del steps[-distance]
                break
    return steps


def _matmuls_that_can_wait(steps: Sequence[Region]) -> Iterator[int]:
    """How far back each lies, of those that the last step is the first to read."""
    unread = set(steps[-1].reads)
    for distance in range(2, min(_FURTHEST, len(steps)) + 1):
        step, node = steps[-distance], steps[-distance].roots[0]
        if isinstance(step, TorchCall) and node.prim is P.matmul and node.output in unread:
            sizes = (*node.inputs[0].shape, node.output.shape[-1])
            is_plain = len(sizes) == 3 and not depends_on_data(sizes) and {0, 1}.isdisjoint(sizes)
            if is_plain and node.inputs[0].dtype in LOW_PRECISION:
                yield distance
        unread.difference_update(step.reads)


def _epilogue(product: Product, kernel: Kernel, readers: Counter[Value]) -> Epilogue | None:
    if not (product.left.is_describable and product.right.is_describable):
        return None
    for domain in _domains(product, kernel.domain.columns, is_only_reader=readers[product.out.buffer] == 1):
        body = Epilogue(kernel.placement, domain, product, kernel.roots)
        body.stores = [x for x in body.stores if readers[x.buffer] > (x.buffer in kernel.reads)]
        if body.is_local:
            return body
    return None


def _domains(product: Product, count: Size, is_only_reader: bool) -> Iterator[Domain]:
    """Those of `count` elements. The only reader of a product may leave out its padding."""

    def choices(size: Size) -> Sequence[Size]:
        return range(size, size - ALIGNED_LENGTH, -1) if is_only_reader and isinstance(size, int) else [size]

    for domain in itertools.starmap(Domain, itertools.product(*map(choices, product.out.layout.shape))):
        if domain.rows * domain.columns == count and min(map(hint, domain)) > 1:
            yield domain


def _bytes_apart(kernel: Kernel, body: Epilogue) -> int:
    stored = (store.buffer for store in body.stores if store.buffer in kernel.writes)
    reach = hint(kernel.domain.columns)
    return sum(min(x.likely_bytes, reach * x.dtype.itemsize) for x in (*kernel.reads, *stored))
