"""Decides whether and how to cut each head into chunks of rows, and puts the chunks in its place."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence, Set
from dataclasses import dataclass

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.autodiff.vjp import active_values, reaching
from fusionbackend.lowering.ir import Context, Copier, Program, Recompute, Rewriter, Scope, Value
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION
from fusionbackend.lowering.ir.printer import format_origin
from fusionbackend.lowering.symbolic.arithmetic import floor_div
from fusionbackend.lowering.symbolic.sizes import Size, hint
from fusionbackend.lowering.transforms.heads.chunk import Chunk
from fusionbackend.lowering.transforms.heads.early_gradients import Total, added_up, find_total, gradients_of
from fusionbackend.lowering.transforms.heads.finding import (
    Head,
    StaysWhole,
    find_logits,
    head_of,
    with_rows_reduced_first,
)

# Smaller logits are not worth more launches, or a second matmul.
SMALLEST_BYTES = 32 << 20
SMALLEST_RECOMPUTED_BYTES = 256 << 20
_CHUNK_BYTES = 512 << 20
_FEWEST_CHUNKS, _MOST_CHUNKS = 4, 32
# The roundings of a sum of five terms have 1.7 times the error of one.
_NARROW_CHUNKS = (2, 3, 4, 5)
# Sums are kept in float32 only where that holds less memory than this many chunks with narrow sums.
_RIVAL_CHUNKS = 3
# Whole pairs of tiles for cuBLAS, or whole tiles.
_ROW_MULTIPLES = (256, 128)
_RECOMPUTED = Scope("chunks of a loss", Recompute.ALL)
# The name is the same, so that what the gradients read does not count as leaving the chunk.
_SAVED = _RECOMPUTED._replace(recompute=Recompute.NONE)


@dataclass
class _Choice:
    head: Head
    scope: Scope
    active: Set[Value]
    count: int = 0
    # Whether the chunks add up a weight's gradient in float32.
    is_wide: bool = True
    # What forward takes the gradients of, if anything: a loss, or an exit with one number for each row.
    total: Total | None = None
    each_row: Value | None = None
    # Why backward has to compute the logits again.
    obstacle: str | None = None

    def __str__(self) -> str:
        text = f"are computed in {self.count} chunks of rows"
        if self.obstacle:
            return f"{text}, and again in backward: {self.obstacle}"
        return text + ", whose gradients forward takes" * bool(self.total or self.each_row)


def chunk_losses(program: Program, context: Context) -> Program:
    if not (groups := find_logits(program)):
        return program
    given = program
    if (program := with_rows_reduced_first(given, [x for group in groups for x in group])) is not given:
        groups = find_logits(program)
    chunked: set[Value] = set()
    while groups:
        active = active_values(
            program.nodes, list(itertools.compress(program.inputs, context.needs_gradient))
        )
        # Those with gradients go first, and take in the work on each row that they share with the others.
        logits, *groups = sorted(groups, key=active.isdisjoint)
        assert logits[0].node
        subject = f"the logits of {format_origin(logits[0].node.origin) or 'a matmul'}"
        try:
            choice = _choose(head_of(logits, program, chunked), program, active, context)
        except StaysWhole as reason:
            context.tell(f"{subject} stay whole: {reason}")
            continue
        context.tell(f"{subject} {choice}")
        rewriting = _Rewriting(choice, program)
        program, copied = rewriting.run(), rewriting.copies.values
        chunked = {copied[value] for value in chunked if value in copied} | rewriting.chunked
        groups = [[copied[value] for value in group] for group in groups if all(x in copied for x in group)]
    return program if chunked else given


def _choose(head: Head, program: Program, active: Set[Value], context: Context) -> _Choice:
    own, size = head.matmuls[0].scope, sum(node.output.likely_bytes for node in head.matmuls)
    if size < SMALLEST_BYTES:
        raise StaysWhole(f"they take less than {SMALLEST_BYTES >> 20} MiB")
    if not context.compiles_quickly:
        raise StaysWhole("the first fusing executor would take too long to compile chunks")
    if any(node.scope.recompute is Recompute.NONE for node in head.nodes):
        raise StaysWhole("a selective checkpoint keeps them")
    on_paths = active & reaching(program.nodes, program.outputs)
    choice = _Choice(head, own if own.recompute is Recompute.ALL else _RECOMPUTED, active)
    chunk = Chunk(head, head.row_count, choice.scope, active)
    trained = {feed.value: feed.rows for feed in chunk.feeds if feed.value and feed.value in on_paths}
    if any(rows and 2 * hint(x.numel) > hint(head.matmuls[0].output.numel) for x, rows in trained.items()):
        raise StaysWhole("an operand of about their size needs a gradient")
    choice.count, choice.is_wide = _chunk_count(size, [value for value, rows in trained.items() if not rows])
    if hint(head.row_count) < choice.count:
        raise StaysWhole("they have too few rows")

    exits = [value for value in head.exits if value in on_paths]
    if not exits:
        return choice
    if own.recompute is Recompute.ALL:
        choice.obstacle = "they are in a checkpoint"
        return choice
    if any(value.dtype is torch.float16 and value in on_paths for value in head.rows):
        choice.obstacle = "float16 gradients would underflow without the scale that backward gets"
    elif total := find_total(head, program, active):
        choice.total = total
    elif all(trained.values()) and len(exits) == 1 and head.rows[exits[0]].dim is None:
        choice.each_row = exits[0]
    else:
        choice.obstacle = "the function does not return a weighted sum over their rows"
    if choice.obstacle and size < SMALLEST_RECOMPUTED_BYTES:
        raise StaysWhole(f"they take less than {SMALLEST_RECOMPUTED_BYTES >> 20} MiB, and {choice.obstacle}")
    return choice


def _chunk_count(logits: int, trained: Sequence[Value]) -> tuple[int, bool]:
    """Fewer chunks are faster, and a few can add up a weight's gradient without a float32 copy of it."""
    weights = sum(value.likely_bytes for value in trained)
    wide = sum(value.likely_bytes * (2 if value.dtype in LOW_PRECISION else 1) for value in trained)
    if weights >= logits:
        raise StaysWhole("they take less memory than their weight's gradient")

    def peak(count: int, is_wide: bool = False) -> int:
        """Forward holds the sums and a chunk. Backward may hold the sums and a scaled copy."""
        return (wide if is_wide else weights) + max(logits // count, weights)

    count = min(max(-(-logits // _CHUNK_BYTES), _FEWEST_CHUNKS), _MOST_CHUNKS)
    if peak(count, is_wide=True) < peak(_RIVAL_CHUNKS):
        return count, True
    return min(_NARROW_CHUNKS, key=peak), False


def _spans(rows: Size, count: int) -> list[tuple[Size, Size]]:
    """The start and length of each chunk. Some are empty if a later call has few rows."""
    unit = next((each for each in _ROW_MULTIPLES if hint(rows) >= 4 * each * count), 1)
    bounds = [*(unit * floor_div(index * rows, unit * count) for index in range(count)), rows]
    return [(start, end - start) for start, end in itertools.pairwise(bounds)]


class _Rewriting:
    def __init__(self, choice: _Choice, program: Program) -> None:
        self.copies = Rewriter(program)
        # The new values that belong to chunks.
        self.chunked: set[Value] = set()
        self._choice, self._head, self._program = choice, choice.head, program
        self._spans = _spans(choice.head.row_count, choice.count)
        chunk_of = functools.cache(lambda length: Chunk(choice.head, length, choice.scope, choice.active))
        self._chunks = [chunk_of(length) for _, length in self._spans]
        # For each feed that needs one, its value for all rows and its gradient.
        self._gradients: list[tuple[Value, Value]] = []

    def run(self) -> Program:
        """The chunks come as soon as they can, and nothing that has to wait for them comes before."""
        head, copies, total, nodes = self._head, self.copies, self._choice.total, self._program.nodes
        needed = {feed.value for feed in self._chunks[0].feeds} | set(total.weights_need if total else ())
        inside, tail = set(head.nodes), set(head.tail)
        last = max(i for i, n in enumerate(nodes) if n in head.matmuls or not needed.isdisjoint(n.outputs))
        for node in nodes[: last + 1]:
            if node not in inside and node not in tail:
                copies.add(node)
        self._add_chunks()
        for position, node in enumerate(nodes):
            if node in tail or (position > last and node not in inside):
                copies.add(node)
                if total and total.loss in node.outputs:
                    self._add_shortcut_to(total)
        return copies.builder.finish(
            map(copies.values.__getitem__, self._program.outputs), self._program.symbols
        )

    def _add_chunks(self) -> None:
        head, copies, builder, choice = self._head, self.copies, self.copies.builder, self._choice
        feeds = self._chunks[0].feeds
        builder.enter(head.matmuls[0])
        wholes = [feed.whole(head, copies) for feed in feeds]
        cotangents = self._cotangents()
        trained = [i for i, feed in enumerate(feeds) if feed.value in choice.active and cotangents]
        first, results = len(builder.nodes), []
        by_rows: dict[int, list[Value]] = {}
        sums: dict[int, Value] = {}
        for chunk, span in zip(self._chunks, self._spans):
            builder.origin, builder.scope = head.matmuls[0].origin, choice.scope
            inner, inputs = Copier(builder), chunk.program.inputs
            operands = [P.narrow(x, 0, *span) if feed.rows else x for feed, x in zip(feeds, wholes)]
            results.append(inner.inline(chunk.program, operands))
            builder.scope, seeds = _SAVED, dict[Value, Value]()
            for position, cotangent in cotangents.items():  # Exits that are views of each other are one here.
                result, part = chunk.program.outputs[position], P.narrow(cotangent, 0, *span)
                seeds[result] = seeds[result] + part if result in seeds else part
            gradients = gradients_of(chunk.program, [inputs[i] for i in trained], seeds, inner)
            for i in (i for i in trained if inputs[i] in gradients):
                if feeds[i].rows:
                    by_rows.setdefault(i, []).append(gradients[inputs[i]])
                else:
                    sums[i] = added_up(sums.get(i), gradients[inputs[i]], choice.is_wide)
        self.chunked = {value for node in builder.nodes[first:] for value in node.outputs}

        builder.enter(head.matmuls[0])
        known = sums | {i: P.cat(*parts, dim=0) for i, parts in by_rows.items()}
        self._gradients = [(wholes[i], gradient) for i, gradient in known.items()]
        for value, parts in zip(head.exits, zip(*results)):
            assert value.node
            builder.enter(value.node)
            matrix = P.cat(*parts, dim=0)
            if value is choice.each_row:
                matrix = P.with_shortcut(matrix, self._gradients)
            copies.values[value] = head.rows[value].from_matrix(matrix, value)

    def _cotangents(self) -> dict[int, Value]:
        """For the exits at some positions, with one row for each of the logits'."""
        head, total, each_row = self._head, self._choice.total, self._choice.each_row
        if each_row:
            ones = P.full(self.copies.builder, 1, each_row.type.with_shape((head.row_count, 1)))
            return {head.exits.index(each_row): ones}
        return {
            head.exits.index(value): head.rows[value].as_matrix(cotangent, head.row_count, 0)
            for value, cotangent in (total.gradients(total.exits, self.copies) if total else {}).items()
        }

    def _add_shortcut_to(self, total: Total) -> None:
        values = self.copies.values
        others = [(values[x], gradient) for x, gradient in total.gradients(total.others, self.copies).items()]
        values[total.loss] = P.with_shortcut(values[total.loss], self._gradients + others)
