"""Finds output heads, and the work after each that goes row by row."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Program, Value, rewrite
from fusionbackend.lowering.ir.matching import Uses
from fusionbackend.lowering.ir.printer import format_origin
from fusionbackend.lowering.symbolic.sizes import Size, hint
from fusionbackend.lowering.transforms.heads.rows import Rows, rows_after

# A router has fewer, and is not worth a line in the report.
FEWEST_CLASSES = 1024
# What is kept of each row has at most this share of its elements.
_KEPT_SHARE = 1 / 16


class StaysWhole(Exception):
    """Why the logits cannot or should not be cut into chunks."""


@dataclass
class Head:
    # Several, if a loss compares their logits.
    matmuls: Sequence[Node]
    # The matmuls and the nodes that go row by row, in order, and how their results lie over the rows.
    nodes: list[Node] = field(default_factory=list)
    rows: dict[Value, Rows] = field(default_factory=dict)
    # The other nodes that have to wait for them.
    tail: list[Node] = field(default_factory=list)
    # The results of `nodes` that are needed elsewhere.
    exits: list[Value] = field(default_factory=list)

    @property
    def row_count(self) -> Size:
        return self.matmuls[0].output.shape[0]


def find_logits(program: Program) -> list[list[Value]]:
    """The products whose rows get a softmax, or have an element picked. Those that meet are in one list."""
    if not any(map(_scores_many, program.nodes)):
        return []
    uses = Uses(program)
    groups: list[tuple[list[Value], set[Node]]] = []
    for node in program.nodes:
        if node.prim is P.matmul and node.output.rank == 2 and hint(node.output.shape[1]) >= FEWEST_CLASSES:
            logits, readers = [node.output], _readers(node.output, uses)
            for group in [each for each in groups if not each[1].isdisjoint(readers)]:
                if group[0][0].shape == node.output.shape:
                    groups.remove(group)
                    logits, readers = group[0] + logits, group[1] | readers
            if any(map(_scores_many, readers)):
                groups.append((logits, readers))
    return [logits for logits, _ in groups]


def _scores_many(node: Node) -> bool:
    if node.prim not in (P.softmax_stats, P.pick):
        return False
    dim = node.params["dim"] if node.prim is P.pick else node.params["dims"][0]
    return hint(node.inputs[0].shape[dim]) >= FEWEST_CLASSES


def _readers(logits: Value, uses: Uses) -> set[Node]:
    """The nodes that read the logits, or something that is made from them element by element."""
    readers: set[Node] = set()
    pending = [logits]
    while pending:
        fresh = [node for node in uses[pending.pop()] if node not in readers]
        readers.update(fresh)
        pending += [node.output for node in fresh if node.prim.kind in (Kind.POINTWISE, Kind.VIEW)]
    return readers


def with_rows_reduced_first(program: Program, logits: Collection[Value]) -> Program:
    """A sum over all the logits, as in `kl_div`, becomes one along each row and one over the rows."""
    uses = Uses(program)
    classes = {node: value.shape[1] for value in logits for node in _readers(value, uses)}
    along = {
        node: dims[-1]
        for node, count in classes.items()
        if (node.prim is P.sum and node.output.dtype.itemsize >= 4) and len(node.params["dims"]) > 1
        if (dims := [dim for dim in node.params["dims"] if node.inputs[0].shape[dim] == count])
    }

    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        return [P.sum(P.sum(*operands, dims=(along[node],)), **node.params)] if node in along else None

    return rewrite(program, rule) if along else program


def head_of(logits: Sequence[Value], program: Program, chunked: Collection[Value]) -> Head:
    """It stops at the values that are already `chunked` for another head."""
    head = Head([value.node for value in logits if value.node])
    rows, waiting, widths = head.rows, set[Value](), {logits[0].shape[1]}
    # What follows an effect of the tail must stay behind it.
    is_open = True
    for node in program.nodes:
        reads_rows = any(operand in rows for operand in node.inputs)
        is_free = is_open and waiting.isdisjoint(node.inputs)
        if node in head.matmuls and is_free and not reads_rows:
            found: Rows | None = Rows(dim=1)
        elif is_free and not reads_rows:
            continue
        else:
            is_new = not any(value in chunked for value in node.outputs)
            found = rows_after(node, rows, widths) if is_free and is_new else None
        if found:
            head.nodes.append(node)
            rows.update(dict.fromkeys(node.outputs, found))
            widths.add(found.width(node.output))
        else:
            head.tail.append(node)
            waiting.update(node.outputs)
            is_open &= not node.has_effect
    _leave_last_views_to_tail(head, program)
    _find_exits(head, program)
    return head


def _leave_last_views_to_tail(head: Head, program: Program) -> None:
    """Slices of one number for each row, such as the two halves of a batch, then leave as one exit."""
    read: set[Value] = set()
    tail = set(head.tail)
    for node in reversed(head.nodes):
        source = node.inputs[0]
        if node.prim.kind is Kind.VIEW and node.output not in read and head.rows[source].dim is None:
            tail.add(node)
            del head.rows[node.output]
        else:
            read.update(node.inputs)
    head.nodes = [node for node in head.nodes if node not in tail]
    head.tail = [node for node in program.nodes if node in tail]


def _find_exits(head: Head, program: Program) -> None:
    readers: dict[Value, Node | None] = {x: node for node in reversed(head.tail) for x in node.inputs}
    readers.update(dict.fromkeys(program.outputs))
    head.exits = [value for value in head.rows if value in readers]
    widest = max(hint(head.matmuls[0].output.shape[1]) * _KEPT_SHARE, 1)
    for value in head.exits:
        if hint(head.rows[value].width(value)) > widest:
            reader = readers[value]
            if reader is None:
                raise StaysWhole("they are returned, or needed after a graph break or a fallback")
            raise StaysWhole(f"{format_origin(reader.origin) or reader.prim} does not take them row by row")
    if any(matmul.output not in head.rows for matmul in head.matmuls):
        raise StaysWhole("a second head has to wait for the first")
