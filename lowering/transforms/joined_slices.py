"""The gradients of a tensor's slices are each padded with zeros and added. Join them instead."""

from collections.abc import Sequence

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Context, Node, Program, Value, rewrite
from fusionbackend.lowering.ir.matching import Uses
from fusionbackend.lowering.symbolic.strides import tile_exactly


def join_slices(program: Program, context: Context) -> Program:
    uses = Uses(program)
    joins: dict[Node, list[Node]] = {}
    for last, terms in uses.sums(program.nodes).items():
        pieces = [piece for term in terms if (piece := uses.sole(term, P.splice))]
        if len(pieces) == len(terms) and _tile_their_base(pieces):
            joins[last] = pieces
    written_in_turn = {
        piece: last
        for last, pieces in joins.items()
        if last.output.rank == 2
        and all(p.params["dim"] == 1 and P.plain_product(p.inputs[1], uses) for p in pieces)
        for piece in pieces
    }
    updates: dict[Node, Value] = {}
    assembled: dict[Node, Value] = {}

    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        if node.prim is P.splice:
            updates[node] = operands[1]
        if last := written_in_turn.get(node):
            # A transposed weight's columns are rows in memory.
            base, update = operands
            so_far = assembled.get(last) or P.uninitialised(base.builder, P.transpose(base).type)
            assembled[last] = P.write_rows(so_far, P.transpose(update), start=node.params["start"])
        if node in assembled:
            return [P.transpose(assembled[node])]
        if node in joins:
            pieces = sorted(joins[node], key=lambda piece: piece.params["start"])
            return [P.cat(*map(updates.__getitem__, pieces), dim=pieces[0].params["dim"])]
        return None

    return rewrite(program, rule) if joins else program


def _tile_their_base(pieces: Sequence[Node]) -> bool:
    dim = pieces[0].params["dim"]
    for piece in pieces:
        base, _ = piece.inputs
        is_slice = piece.params["dim"] == dim and piece.params["step"] == 1
        if not (is_slice and P.constant_value(base) == 0 and isinstance(piece.params["start"], int)):
            return False
    spans = ((piece.params["start"], piece.inputs[1].shape[dim]) for piece in pieces)
    return tile_exactly(spans, pieces[0].output.shape[dim])
