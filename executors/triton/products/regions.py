"""Joins a matmul with a short product that is added to it, and with the elementwise kernel that reads it."""

from __future__ import annotations

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

from fusionbackend.executors.interface import Executor, Region
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.torch.executor import TorchCall
from fusionbackend.executors.torch.padding import ALIGNED_LENGTH
from fusionbackend.executors.triton.codegen.body import Domain
from fusionbackend.executors.triton.kernel import Kernel
from fusionbackend.executors.triton.products import choice
from fusionbackend.executors.triton.products.choice import Form
from fusionbackend.executors.triton.products.epilogue import Epilogue, ReadBackEpilogue
from fusionbackend.executors.triton.products.grouped import print_grouped
from fusionbackend.executors.triton.products.matrices import Product
from fusionbackend.executors.triton.products.printer import print_few_rows, print_persistent
from fusionbackend.executors.triton.products.skeleton import Skeleton, reads_of
from fusionbackend.executors.triton.products.tiles import FEW_ROWS, PAIRED, for_groups
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Value
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION
from fusionbackend.lowering.symbolic.sizes import Size, depends_on_data, hint

# A matmul is put off by at most this many steps, since its operands stay alive meanwhile.
_FURTHEST = 6
# The factors of a short product take some small steps more.
_FURTHEST_FOR_SHORT = 12


class ProductKernel(Skeleton):
    body: Epilogue

    def __init__(self, executor: Executor, body: Epilogue, kernel: Kernel | None) -> None:
        stem = "grouped_matmul" if choice.form_of(body) is Form.GROUPED else "matmul"
        stem += "_low_rank" * (len(body.products) - 1) + "_read_back" * bool(body.later)
        name = stem + (kernel.name if kernel else "").removeprefix("fused")
        super().__init__(executor, name, _parts(body.products, kernel), body)

    @staticmethod
    def grouped(executor: Executor, node: Node, placement: Placement) -> ProductKernel:
        body = Epilogue(placement, Domain(*node.output.shape), [Product.of(node, placement)], [])
        body.tile = for_groups(node.output.dtype)
        return ProductKernel(executor, body, None)

    @property
    def stored(self) -> list[Value]:
        return [x.buffer for x in (*self.body.stores, *self.body.later) if x.buffer not in self.body.homes]

    def generate(self, needed: Collection[Value], processors: int) -> None:
        form = choice.form_of(self.body)
        if form is Form.FEW_ROWS:
            self.generated = print_few_rows(self.name, [self.body], processors)
        else:
            printer = print_grouped if form is Form.GROUPED else print_persistent
            self.generated = printer(self.name, self.body, processors)


# Takes a joined kernel and the step that it would end with, and says whether to use it.
Judge = Callable[[ProductKernel, Region], bool]


def by_costs(processors: int, joined: ProductKernel, last: Region) -> bool:
    return choice.is_faster(joined.body, _bytes_apart(last, joined.body), processors)


def with_products(
    executor: Executor, regions: Sequence[Region], placement: Placement, forms: Form, is_faster: Judge
) -> list[Region]:
    readers = Counter(x for region in regions for x in region.reads)
    readers.update(map(placement.buffer_of, placement.program.outputs))
    steps: list[Region] = []
    for region in regions:
        steps.append(region)
        if isinstance(region, Kernel) and _takes_each_element_alone(region):
            kernel, short, furthest = region, [], _FURTHEST
        elif is_plain_matmul(region) and choice.is_short_update(region.roots[0]):
            kernel, short, furthest = None, [Product.of(region.roots[0], placement)], _FURTHEST_FOR_SHORT
        else:
            continue
        for distance, products in _products_that_can_wait(steps, placement, furthest):
            bodies = _epilogues([*products, *short], kernel, placement, readers)
            body = min((x for x in bodies if choice.form_of(x) in forms), key=choice.tile_time, default=None)
            joined = body and ProductKernel(executor, body, kernel)
            if joined and is_faster(joined, region):
                steps[-1] = joined
                del steps[-distance]
                break
    return steps


def _takes_each_element_alone(kernel: Kernel) -> bool:
    """Apart from sums down its columns."""
    return all(
        x.node.prim is not P.scatter and (not x.domain or x.node.prim is P.strip_sums) for x in kernel.members
    )


def _parts(products: Sequence[Product], kernel: Kernel | None) -> list[Node | Region]:
    return [*(product.node for product in products), *filter(None, [kernel])]


def is_plain_matmul(step: Region) -> bool:
    node = step.roots[0]
    if not (isinstance(step, TorchCall) and node.prim is P.matmul and node.inputs[0].dtype in LOW_PRECISION):
        return False
    sizes = (*node.inputs[0].shape, node.output.shape[-1])
    return len(sizes) == 3 and not depends_on_data(sizes) and {0, 1}.isdisjoint(sizes)


def _products_that_can_wait(
    steps: Sequence[Region], placement: Placement, furthest: int
) -> Iterator[tuple[int, Sequence[Product]]]:
    """The steps that only multiply and that the last is the first to read, with how far back each lies."""
    read_since: set[Value] = set()
    for distance in range(2, min(furthest, len(steps)) + 1):
        step = steps[-distance]
        if step.roots[-1].output in steps[-1].reads and read_since.isdisjoint(step.writes):
            is_narrow = step.roots[0].output.dtype in LOW_PRECISION
            if is_narrow and isinstance(step, ProductKernel) and len(step.body.products) == len(step.roots):
                yield distance, step.body.products
            elif is_plain_matmul(step):
                yield distance, [Product.of(step.roots[0], placement)]
        read_since.update(step.reads)


def _epilogues(
    products: Sequence[Product], kernel: Kernel | None, placement: Placement, readers: Counter[Value]
) -> Iterator[Epilogue]:
    """The ways in which one kernel can do all this."""
    main, *short = products
    if len(short) > 1 or (short and not _continues(main, short[0])):
        return
    inside = Counter(x for part in _parts(products, kernel) for x in reads_of(part, placement))
    may_trim = main.node.prim is P.matmul and all(readers[x.out.buffer] == 1 for x in products)
    count, roots = (kernel.members[0].count, kernel.roots) if kernel else (main.node.output.numel, [])
    domains = () if kernel and kernel.fixed_domain else _domains(main, count, may_trim)
    bodies = [Epilogue(placement, domain, products, roots) for domain in domains]
    # The factors of a short product would not fit beside those of two programs.
    if kernel and not short and (columns := _columns_of_work(main, kernel)) is not None:
        bodies.append(ReadBackEpilogue(placement, products, roots, columns))
    for body in bodies:
        body.keep(lambda buffer: readers[buffer] > inside[buffer])
        takes_any_strides = choice.form_of(body) in (Form.GROUPED, Form.FEW_ROWS)
        if body.is_local and (takes_any_strides or all(x.is_describable for x in products)):
            yield body
            if choice.form_of(body) is Form.DENSE and not body.later:
                paired = copy.copy(body)
                paired.tile = PAIRED
                yield paired


def _columns_of_work(product: Product, kernel: Kernel) -> Size | None:
    """How wide a kernel is over the product's rows, if that is as wide, or half or twice as wide."""
    rows, columns = product.out.layout.shape
    if kernel.fixed_domain not in (None, (rows, columns)) or (isinstance(rows, int) and rows <= FEW_ROWS):
        return None
    # A descriptor's block starts at a multiple of 16 bytes.
    can_be_cut = isinstance(columns, int) and not columns % (2 * ALIGNED_LENGTH)
    widths = [columns, *([hint(columns) // 2, 2 * columns] if can_be_cut else [])]
    return next((width for width in widths if rows * width == kernel.members[0].count), None)


def _continues(main: Product, short: Product) -> bool:
    """Whether the short product covers the same tiles, and has factors that do not come from the main one."""
    is_apart = main.out.buffer not in (short.left.buffer, short.right.buffer)
    return is_apart and main.node.prim is P.matmul and main.out.layout.shape == short.out.layout.shape


def _domains(product: Product, count: Size, may_trim: bool) -> Iterator[Domain]:
    """Those of `count` elements. The only reader of a product may leave out its padding."""

    def choices(size: Size) -> Sequence[Size]:
        return range(size, size - ALIGNED_LENGTH, -1) if may_trim and isinstance(size, int) else [size]

    for domain in itertools.starmap(Domain, itertools.product(*map(choices, product.out.layout.shape))):
        if domain.rows * domain.columns == count and min(map(hint, domain)) > 1:
            yield domain


def _bytes_apart(last: Region, body: Epilogue) -> int:
    """Those that the last part would move as a step of its own."""
    stored = (store.buffer for store in (*body.stores, *body.later) if store.buffer in last.writes)
    reach = hint(body.domain.rows * body.width) * max(body.segments)
    return sum(min(x.likely_bytes, reach * x.dtype.itemsize) for x in (*last.reads, *stored))
