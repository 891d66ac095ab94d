"""Chooses the nodes that run on lists of rows, and makes that program and one that counts the rows."""

from __future__ import annotations

import functools
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Builder, Context, Copier, Node, Program, Value
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION
from fusionbackend.lowering.symbolic.sizes import Size, depends_on_data, hint, symbol, symbols_of
from fusionbackend.lowering.transforms.attention.scoring import Scorer
from fusionbackend.lowering.transforms.rows.dims import PRODUCTS, embedded
from fusionbackend.lowering.transforms.rows.listing import Choices, Listing
from fusionbackend.lowering.transforms.rows.places import Flags, Lists
from fusionbackend.lowering.transforms.rows.proofs import Zeros, early_values, needed_rows, operand_rows
from fusionbackend.lowering.transforms.rows.remaking import recipes_for
from fusionbackend.lowering.transforms.rows.sets import (
    Embedded,
    Known,
    Marked,
    Routed,
    Rows,
    RowSet,
    parts_of,
    root_of,
)
from fusionbackend.lowering.transforms.rows.visibility import BACKWARDS, Visibility, first_query, through

# A list's length is a multiple of the first number. With fewer multiplications than the second, which take
# an H100 0.4 ms in low precision, skipping some would not repay counting them.
_ON_GPU, _ON_CPU = (128, 1 << 37), (8, 1 << 27)
_WIDE_COST = 8
# If the host waits for the count, the GPU idles about this many times as long. That may cost at most the
# second number's share of the work, since few batches have more to skip.
_WAIT, _MOST_FOR_A_WAIT = 2.5, 0.5
# With fixed sizes and shorter matmuls, a program may be replayed as one CUDA graph for each set of lengths.
_MOST_REPLAYED_WORK, _FEW_STEPS, _MANY_STEPS = 1 << 35, 4, 32
# Each needs a few small kernels.
_MOST_SETS = 6
# What the lengths of the lists are called, in forward and in backward.
_NEEDED, _LIVE = "needed", "live"


class RowFacts(NamedTuple):
    """What a call needs to choose its program. Each list has an item for each set of rows."""

    totals: list[Size]
    # Of all the program's matmul work.
    shares: list[float]
    unit: int
    # About how many different lengths a list may have.
    steps: int
    is_on_gpu: bool
    # The share of the matmul work that the wait for the count costs, if there is one.
    wait: float


@dataclass
class Skipping(Choices):
    program: Program
    early: Container[Value]
    is_forward: bool = False
    # Forward's value for each input of a backward that is saved.
    sources: Mapping[Value, Value] = field(default_factory=dict)
    # Where the proof ends, if matmuls follow.
    obstacle: Node | None = None
    # How often its work is done. What a forward skips, its backward does twice more.
    passes: int = 1

    def add_needed(self, needed: dict[Node, Known]) -> None:
        for node, known in needed.items():
            for rows in map(Rows._make, known.items()):
                self.results[node], self.operands[node] = rows, operand_rows(node, rows) or ()
        for node in self.program.nodes:
            if node.prim is P.attention and node.inputs[0].node in needed:
                self.queries.update((node, Rows(*pair)) for pair in needed[node.inputs[0].node].items())

    def root_at(self, node: Node) -> RowSet | None:
        listed = (self.results.get(node), *self.operands.get(node, ()))
        return next((root_of(rows.members) for rows in listed if rows), None)

    @property
    def roots(self) -> list[RowSet]:
        return list(dict.fromkeys(filter(None, map(self.root_at, self.program.nodes))))

    @property
    def reads_cotangents(self) -> bool:
        parts = (part for root in self.roots for part in parts_of(root))
        return any(isinstance(part, Marked) and part.marks in self.carriers for part in parts)

    @functools.cached_property
    def _wait(self) -> float:
        products = [node for node in self.program.nodes if node.prim in PRODUCTS]
        if not (any(x.output.device.type == "cuda" for x in products) and self._is_counted_late):
            return 0
        return _WAIT * _ON_GPU[1] / (self.passes * max(sum(map(_work, products)), 1))

    @property
    def _is_counted_late(self) -> bool:
        return self.is_forward or self.reads_cotangents

    @property
    def is_worth_it(self) -> bool:
        listed = [node for node in self.program.nodes if self.root_at(node)]
        return (
            len({x.output.device for x in listed}) == 1
            and len(self.roots) <= _MOST_SETS
            and _is_enough(listed)
            and self._wait <= _MOST_FOR_A_WAIT
        )

    def _flags(self, builder: Builder) -> tuple[Copier, Flags]:
        copies = Copier(builder)
        copies.add_inputs(self.program.inputs)
        return copies, Flags(copies, Visibility(self.program, self.early))

    @functools.cached_property
    def counter(self) -> tuple[Program, RowFacts]:
        """It takes the program's inputs, and counts the rows of each set."""
        builder, roots = Builder(values_only=True), self.roots
        _, flags = self._flags(builder)
        counts = P.cat(*map(flags.count, roots), dim=0)
        work = dict.fromkeys([*roots, None], 0)
        for node in self.program.nodes:
            work[self.root_at(node)] += _work(node)
        shares, is_on_gpu = [work[root] / sum(work.values()) for root in roots], counts.device.type == "cuda"
        totals = [flags.of(root).shape[0] for root in roots]
        usual_work = sum(work.values()) / sum(node.prim in PRODUCTS for node in self.program.nodes)
        may_replay = is_on_gpu and not self.program.symbols and usual_work <= _MOST_REPLAYED_WORK
        unit, steps = (_ON_GPU if is_on_gpu else _ON_CPU)[0], _FEW_STEPS if may_replay else _MANY_STEPS
        facts = RowFacts(totals, shares, unit, steps, is_on_gpu, self._wait)
        return builder.finish([counts], self.program.symbols), facts

    def rewritten(self, context: Context) -> Program:
        """After the program's own sizes it takes the length of each list, in units."""
        builder, roots, (_, facts) = Builder(values_only=self.program.values_only), self.roots, self.counter
        names = [f"{_NEEDED if self.is_forward else _LIVE}{index}" for index in range(len(roots))]
        likely = (max(hint(total) // (2 * facts.unit), 2) for total in facts.totals)
        lengths = {root: facts.unit * symbol(name, n, 1) for root, name, n in zip(roots, names, likely)}
        copies, flags = self._flags(builder)
        # A backward's attention reads what its forward has left in the library's own layout.
        scorer = Scorer(builder, context) if self.is_forward else None
        inputs = {x: copies[x] for x in self.program.inputs}
        recipes = {} if self.is_forward else recipes_for(self.program, self.sources, self.results)
        listing = Listing(self, Lists(flags, lengths), inputs, builder, scorer, recipes)
        flags.whole = listing.whole
        for node in self.program.nodes:
            listing.add(node)
        return builder.finish(map(listing.whole, self.program.outputs), (*self.program.symbols, *names))


def _work(node: Node) -> int:
    if node.prim not in PRODUCTS:
        return 0
    count = hint(node.inputs[0].numel * node.output.shape[-1])
    is_slow = node.output.device.type == "cuda" and node.inputs[0].dtype not in LOW_PRECISION
    return count * (_WIDE_COST if is_slow else 1)


def _is_enough(nodes: Sequence[Node]) -> bool:
    is_on_gpu = any(node.output.device.type == "cuda" for node in nodes if node.prim in PRODUCTS)
    return sum(map(_work, nodes)) >= (_ON_GPU if is_on_gpu else _ON_CPU)[1]


def _has_found_sizes(program: Program) -> bool:
    return any(depends_on_data(x.shape) for node in program.nodes for x in node.outputs) or bool(
        program.found_symbols
    )


def _is_listed(value: Value) -> bool:
    return any(name.startswith(_NEEDED) for name in symbols_of(value.numel))


def _first_among(known: Known, roots: Container[RowSet]) -> Known:
    return next(({dims: rows} for dims, rows in known.items() if root_of(rows) in roots), {})


def unneeded_rows(program: Program, constant_inputs: Collection[Value]) -> Skipping | None:
    """Those that no result of a forward needs. Masks follow from the inputs that need no gradient."""
    if _has_found_sizes(program) or not _is_enough(program.nodes):
        return None
    early = early_values(program.nodes, constant_inputs)
    possible = needed_rows(program, {}, early, lambda known: known)
    reached = (rows for node, known in possible.items() if node.prim in PRODUCTS for rows in known.values())
    # Every node from a mask up to a matmul must run on a list. Rows of zeros could make NaN in it.
    useful = {part for rows in set(reached) for part in parts_of(rows)}
    skipping = Skipping(
        program, early, is_forward=True, passes=3 if len(constant_inputs) < len(program.inputs) else 1
    )
    if useful:
        skipping.add_needed(needed_rows(program, {}, early, lambda known: _first_among(known, useful)))
    return skipping if skipping.is_worth_it else None


def zero_rows(program: Program, sources: Mapping[Value, Value], early_inputs: Collection[Value]) -> Skipping:
    """Those of a backward whose cotangents are zero, and those of recomputed values that only they need.

    `sources` has forward's value for each input that is saved. The other inputs are cotangents.
    """
    if _has_found_sizes(program) or not _is_enough(program.nodes):
        return Skipping(program, ())
    # What forward has listed already holds no more rows than it needs.
    early = {x for x in early_values(program.nodes, early_inputs) if not _is_listed(x)}
    zeros = Zeros(program, program.inputs[len(sources) :], early, sources)
    skipping, roots = Skipping(program, early, sources=sources, carriers=zeros.known), set[RowSet]()
    for node in (node for node in program.nodes if node.prim in PRODUCTS):
        sets = [*zeros.known.get(node.output, {}).values(), *(x.members for _, x in zeros.summed_rows(node))]
        roots.update(map(root_of, sets[:1]))
    for node in program.nodes:
        if node.outputs and node.output in zeros.known:
            _settle(node, zeros, roots, skipping)
    skipping.sparse = set(skipping.operands)
    skipping.add_needed(needed_rows(program, skipping.operands, (), lambda known: _first_among(known, roots)))
    for node in (node for node in program.nodes if node.prim in BACKWARDS):
        skipping.operands.pop(node, None)
    skipping.obstacle = _obstacle(program, zeros, skipping)
    return skipping


def _settle(node: Node, zeros: Zeros, roots: Container[RowSet], skipping: Skipping) -> None:
    """Choose the rows of a node that follows from a cotangent."""
    operands: list[Rows | None] | None = None
    for rows in map(Rows._make, _first_among(zeros.known[node.output], roots).items()):
        if node.prim in BACKWARDS:
            # It runs on all rows, but what it reads matters only in these.
            query, count = first_query(node), len(through(node, *rows))
            matters = {1, *range(query, query + count), *((2, 3) if node.prim in P.SCORED_ATTENTION else ())}
            skipping.operands[node] = [rows if i in matters else None for i in range(len(node.inputs))]
            if node.prim is P.attention_backward:
                skipping.queries[node] = rows
            return
        if isinstance(rows.members, Routed) and (rows.members.order is None or node.prim is P.gather):
            operands = [None, rows] if rows.members.order else None
        elif node.prim is P.splice and isinstance(rows.members, Embedded) and embedded(node, rows):
            operands = [None, Rows(rows.dims, rows.members.first)]
        else:
            operands = operand_rows(node, rows)
        if operands:
            skipping.results[node], skipping.operands[node] = rows, operands
            return
    for _, rows in zeros.summed_rows(node):
        if root_of(rows.members) in roots:
            factors = [Rows((int(node.prim is P.matmul),), rows.members), Rows((0,), rows.members), None]
            skipping.operands[node] = [rows] if node.prim is P.sum else factors[: len(node.inputs)]
            return


def _obstacle(program: Program, zeros: Zeros, skipping: Skipping) -> Node | None:
    """The first node that takes rows of zeros and gives none, of those that a matmul follows from."""
    culprits: dict[Value, Node] = {}
    for node in (x for x in program.nodes if x.outputs and not zeros.known.get(x.output, True)):
        inherited = (culprits[x] for x in node.inputs if x in culprits)
        culprit = next(inherited, node if any(map(zeros.known.get, node.inputs)) else None)
        if culprit and node not in skipping.sparse:
            if _work(node) and not any(map(_is_listed, node.inputs)):
                return culprit
            culprits.update(dict.fromkeys(node.outputs, culprit))
    return None
