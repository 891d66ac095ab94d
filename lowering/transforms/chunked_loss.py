"""Computes an output head and its loss a few classes at a time, when nothing else needs the logits.

The chunks are of columns, so each one's share of the weight's gradient is one matmul that is never
added to. Backward computes most chunks again, as it would inside an activation checkpoint.
"""

import functools
import operator
from dataclasses import dataclass, field

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Context, Kind, Node, Program, Recompute, Rewriter, Scope, Value
from fusionbackend.lowering.ir.matching import unstretched

# Smaller logits are not worth a second matmul.
SMALLEST_BYTES = 32 << 20
_CHUNK_BYTES = 256 << 20
_FEWEST_CHUNKS, _MOST_CHUNKS = 8, 32
# Whole tiles for cuBLAS.
COLUMN_MULTIPLE = 256
_RECOMPUTED = Scope("chunks of a loss", Recompute.ALL)


@dataclass
class _Head:
    matmul: Node
    # The nodes that keep the classes as their last dimension, and those that reduce it.
    columnwise: list[Node] = field(default_factory=list)
    summaries: list[Node] = field(default_factory=list)


def chunk_losses(program: Program, context: Context) -> Program:
    if not context.compiles_quickly:
        return program
    large = [node for node in program.nodes if node.prim is P.matmul and _is_large(node.output)]
    rows = {node.inputs[0].shape[-1] for node in program.nodes if node.prim is P.pick}
    heads = [head for node in large if node.output.shape[1] in rows and (head := _head_at(node, program))]
    if not heads:
        return program
    rewriter, head_of = Rewriter(program), {node: head for head in heads for node in head.summaries}

    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        if node not in head_of:
            return None
        _in_chunks(head_of[node], rewriter)
        return [rewriter[value] for value in node.outputs]

    return rewriter.run(rule)


def _is_large(logits: Value) -> bool:
    columns = logits.shape[-1]
    is_wide = isinstance(columns, int) and columns >= _FEWEST_CHUNKS * COLUMN_MULTIPLE
    return logits.rank == 2 and is_wide and logits.likely_bytes >= SMALLEST_BYTES


def _head_at(matmul: Node, program: Program) -> _Head | None:
    head, logits, later = _Head(matmul), {matmul.output}, set[Value]()
    for node in program.nodes:
        follows_summary = not later.isdisjoint(node.inputs)
        if logits.isdisjoint(node.inputs):
            later.update(node.outputs if follows_summary else ())
        elif follows_summary or node.scope != matmul.scope:
            return None
        elif _is_columnwise(node):
            head.columnwise.append(node)
            logits.add(node.output)
        elif _is_summary(node):
            head.summaries.append(node)
            later.update(node.outputs)
        else:
            return None
    is_loss = {P.softmax_stats, P.pick} <= {node.prim for node in head.summaries}
    return head if is_loss and logits.isdisjoint(program.outputs) else None


def _is_columnwise(node: Node) -> bool:
    source = node.inputs[0]
    if node.prim is P.reshape:
        return node.output.shape[-1:] == source.shape[-1:]
    return node.prim.kind is Kind.POINTWISE or (
        node.prim is P.narrow and node.params["dim"] != source.rank - 1
    )


def _is_summary(node: Node) -> bool:
    last = node.inputs[0].rank - 1
    if node.prim is P.pick:
        return node.params["dim"] == last and node.output.dtype.is_floating_point
    return node.prim in (P.softmax_stats, P.sum) and node.params["dims"] == (last,)


def _in_chunks(head: _Head, copies: Rewriter) -> None:
    logits, weight = head.matmul.output, head.matmul.inputs[1]
    columns = logits.shape[1]
    assert isinstance(columns, int)
    count = min(max(logits.likely_bytes // _CHUNK_BYTES, _FEWEST_CHUNKS), _MOST_CHUNKS)
    width = -(-columns // (count * COLUMN_MULTIPLE)) * COLUMN_MULTIPLE
    # The last chunks are saved instead, as far as the weight's gradient will need that memory anyway.
    saved_columns = columns * min(weight.likely_bytes / logits.likely_bytes, 0.5)
    inside = {head.matmul, *head.columnwise}
    operands = (x for node in (head.matmul, *head.columnwise, *head.summaries) for x in node.inputs)
    copies.values.update({x: copies[x] for x in operands if x.node not in inside})
    parts = [
        _chunk(head, copies, start, min(width, columns - start), columns - start > saved_columns)
        for start in range(0, columns, width)
    ]
    for node, results in zip(head.summaries, zip(*parts)):
        copies.builder.enter(node)
        if node.prim is P.softmax_stats:
            peak = functools.reduce(P.maximum, (peak for peak, _ in results))
            shares = [total * P.exp_below(own, peak) for own, total in results]
            copies.values.update(zip(node.outputs, [peak, functools.reduce(operator.add, shares)]))
        else:
            total = functools.reduce(operator.add, (part for (part,) in results))
            copies.values[node.output] = P.convert(total, node.output.dtype)


def _chunk(
    head: _Head, copies: Rewriter, start: int, width: int, recomputed: bool
) -> list[tuple[Value, ...]]:
    """The results of each summary over some of the columns."""
    builder = copies.builder
    values: dict[Value, Value] = {}

    def enter(node: Node) -> None:
        builder.enter(node)
        if recomputed and node.scope.recompute is not Recompute.ALL:
            builder.scope = _RECOMPUTED

    def part_of(value: Value) -> Value:
        if value in values:
            return values[value]
        whole = copies.values[value]
        source = unstretched(whole)
        if source.shape[-1] != 1:
            source = P.narrow(source, source.rank - 1, start, width)
        return P.broadcast_to(source, (*whole.shape[:-1], width))

    enter(head.matmul)
    x, *rest = head.matmul.inputs
    values[head.matmul.output] = P.matmul(copies.values[x], *map(part_of, rest))
    for node in head.columnwise:
        enter(node)
        params = {"shape": (*node.output.shape[:-1], width)} if node.prim is P.reshape else node.params
        (values[node.output],) = builder.apply(node.prim, list(map(part_of, node.inputs)), params)
    results: list[tuple[Value, ...]] = []
    for node in head.summaries:
        enter(node)
        x = values[node.inputs[0]]
        if node.prim is P.pick:
            # A sum joins the kernel that reads the chunk. The gather checks that the label is in range.
            classes = P.iota(builder, node.inputs[0].shape[-1], x.device)
            label = P.gather(classes, copies.values[node.inputs[1]])
            chosen = P.where(P.eq(P.positions(x, x.rank - 1), label - start), P.widen(x), 0)
            results.append((P.sum(chosen, dims=(x.rank - 1,)),))
        else:
            results.append(builder.apply(node.prim, [x], node.params))
    return results
