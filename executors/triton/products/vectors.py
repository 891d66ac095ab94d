"""Matmuls of a few rows, as in decoding: one kernel for the norm, the weights that share it, and the gate.

Each program computes the whole input again, which costs less than a kernel of its own would. With more rows
it would not, so the weights that share an input then only share a launch.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import TypeGuard

import torch

from fusionbackend.executors.interface import Executor, Region, name_after_ops
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.torch.executor import TorchCall
from fusionbackend.executors.triton.codegen import schedule
from fusionbackend.executors.triton.codegen.body import Domain
from fusionbackend.executors.triton.codegen.loops import write_kernel
from fusionbackend.executors.triton.kernel import Kernel
from fusionbackend.executors.triton.products import choice, tiles
from fusionbackend.executors.triton.products.epilogue import Epilogue, ProductBody
from fusionbackend.executors.triton.products.matrices import Product
from fusionbackend.executors.triton.products.printer import print_few_rows
from fusionbackend.executors.triton.products.regions import is_plain_matmul
from fusionbackend.executors.triton.products.skeleton import Skeleton
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Value
from fusionbackend.lowering.symbolic.sizes import hint

# How many steps apart the parts of one kernel may lie.
_WINDOW = 8


class _Body(ProductBody):
    """Its rows are those of the shortest weight. A longer one is taken as several."""

    def __init__(
        self, placement: Placement, before: Sequence[Node], matmuls: Sequence[Node], after: Sequence[Node]
    ) -> None:
        (count, terms), lengths = matmuls[0].inputs[0].shape, [hint(x.output.shape[1]) for x in matmuls]
        domain = Domain(min(lengths), terms)
        super().__init__(placement, domain)
        self.weights, output, term = sum(lengths) // min(lengths), self._row, self._column
        for row in range(hint(count)):
            self.in_registers.clear()
            self.domain, self._row, self._column, first = Domain(count, terms), row, term, len(self.stores)
            for root in before:
                self.add_root(root)
            self.stores[first:] = [dataclasses.replace(x, mode="once") for x in self.stores[first:]]
            for node, length in zip(matmuls, lengths):
                for at in (output + start for start in range(0, length, min(lengths))):
                    pair = (
                        self.value_at(node.inputs[0], (row, term)),
                        self.value_at(node.inputs[1], (term, at)),
                    )
                    wide = [self.terms.convert(x, torch.float32) for x in pair]
                    products = self.terms.pointwise("mul", wide, torch.float32)
                    self.finish(node, (row, at), self.terms.make("sum", [products], torch.float32))
            self.domain, self._column = Domain(count, domain.rows), output
            for root in after:
                self.add_root(root)
        self.domain = domain


class VectorKernel(Skeleton):
    body: _Body

    def generate(self, needed: Collection[Value], processors: int) -> None:
        self.body.stores = [store for store in self.body.stores if store.buffer in needed]
        default = tiles.for_vectors(self.body.domain, self.body.weights, processors)
        self.variant = functools.partial(write_kernel, self.name, self.body)
        self.schedules = [default, *schedule.neighbours(default)]
        self.generated = self.variant(default)


class SiblingsKernel(Skeleton):
    def __init__(self, executor: Executor, matmuls: Sequence[Node], placement: Placement) -> None:
        self._bodies = [
            Epilogue(placement, Domain(*node.output.shape), [Product.of(node, placement)], [])
            for node in matmuls
        ]
        super().__init__(executor, "matmul_siblings", matmuls, self._bodies[0])

    def generate(self, needed: Collection[Value], processors: int) -> None:
        self.generated = print_few_rows(self.name, self._bodies, processors)


def with_siblings(executor: Executor, regions: Sequence[Region], placement: Placement) -> list[Region]:
    def is_narrow(step: Region) -> bool:
        node = step.roots[0]
        return is_plain_matmul(step) and choice.suits_siblings(node) and node.output not in placement.updates

    steps = list(regions)
    for position, first in enumerate(steps):
        if not is_narrow(first):
            continue
        later, shared = steps[position : position + _WINDOW], first.roots[0].inputs[0]
        taken = [x for x in _that_can_run_with([], later) if is_narrow(x) and x.roots[0].inputs[0] is shared]
        if len(taken) > 1:
            kernel = SiblingsKernel(executor, [step.roots[0] for step in taken], placement)
            steps[position : position + _WINDOW] = [kernel, *(x for x in later if x not in taken)]
    return steps


def with_vector_products(executor: Executor, regions: Sequence[Region], placement: Placement) -> list[Region]:
    steps, position = list(regions), 0
    while position < len(steps):
        if _multiplies_vectors(steps[position], placement):
            start = max(position - _WINDOW, 0)
            earlier, later = steps[start:position], steps[position : position + _WINDOW]
            kernel, parts = _joined(executor, earlier, later, placement)
            around = [x for x in earlier if x not in parts], [x for x in later if x not in parts]
            steps[start : position + _WINDOW] = [*around[0], kernel, *around[1]]
            position = start + len(around[0])
        position += 1
    return steps


def _multiplies_vectors(step: Region, placement: Placement) -> bool:
    node = step.roots[0]
    if not (isinstance(step, TorchCall) and node.prim is P.matmul and node.output.rank == 2):
        return False
    is_along_terms = (placement.strides_of(node.inputs[1]) or ())[:1] == (1,)
    return is_along_terms and choice.suits_vectors(node)


def _joined(
    executor: Executor, earlier: Sequence[Region], later: Sequence[Region], placement: Placement
) -> tuple[VectorKernel, list[Region]]:
    """The kernel for the first of the `later` steps, and all the steps whose work it takes."""
    matmuls = [later[0]]
    for step in _that_can_run_with(matmuls, later):
        nodes = [each.roots[0] for each in (*matmuls, step)]
        if _multiplies_vectors(step, placement) and choice.can_share_vectors(nodes):
            matmuls.append(step)
    nodes = [each.roots[0] for each in matmuls]
    (rows, terms), lengths = nodes[0].inputs[0].shape, {node.output.shape[1] for node in nodes}
    before = _producer(earlier, placement.buffer_of(nodes[0].inputs[0]), Domain(rows, terms))
    results = {node.output for node in nodes}
    after = [
        step
        for step in _that_can_run_with(matmuls, later)
        if _is_plain(step) and not step.fixed_domain and not results.isdisjoint(step.reads)
        if {step.domain.columns} == {rows * length for length in lengths}
    ][:1]
    for first, last in ((before, after), (before, []), ([], after), ([], [])):
        body = _Body(placement, _roots(first), nodes, _roots(last))
        if body.is_local:
            break
    parts = [*first, *matmuls, *last]
    name = name_after_ops(list(body.nodes)).replace("fused", "matvec", 1)
    return VectorKernel(executor, name, parts, body), parts


def _roots(steps: Sequence[Region]) -> list[Node]:
    return [root for step in steps for root in step.roots]


def _is_plain(step: Region) -> TypeGuard[Kernel]:
    """Whether it is a kernel that neither adds up strips nor updates anything in place."""
    if not isinstance(step, Kernel) or any(value in step.placement.updates for value in step.writes):
        return False
    return all(root.prim not in (P.scatter, P.strip_sums) for root in step.roots)


def _that_can_run_with(taken: Sequence[Region], later: Sequence[Region]) -> Iterator[Region]:
    """The steps that need nothing of those before them, except of the `taken` ones."""
    missing: set[Value] = set()
    for step in later:
        if step.is_barrier:
            return
        if step not in taken and missing.isdisjoint(step.reads):
            yield step
        if step not in taken:
            missing.update(step.writes)


def _producer(earlier: Sequence[Region], value: Value, domain: Domain) -> list[Region]:
    """The kernel that writes a value, if it runs over the domain and no step since has read its results."""
    read: set[Value] = set()
    for step in reversed(earlier):
        if value in step.writes:
            fits = _is_plain(step) and step.domain in (domain, Domain(1, domain.rows * domain.columns))
            is_by_rows = fits and isinstance(step, Kernel) and step.fixed_domain in (None, domain)
            return [step] if is_by_rows and read.isdisjoint(step.writes) else []
        read.update(step.reads)
    return []
