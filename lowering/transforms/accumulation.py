"""Rewrites of a backward pass that let matmuls and scatters put gradients where they end up."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Program, Value, rewrite, users_of
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION
from fusionbackend.lowering.symbolic.strides import tile_exactly

Users = Mapping[Value, Sequence[Node | None]]

# A sum of more matmuls than this is kept in float32, so that its rounding errors do not pile up.
_MOST_NARROW_TERMS = 3


def accumulate_in_place(program: Program) -> Program:
    for step in (_assemble_slices, _chain_sums, _widen_results, _scatter_onto_sums):
        users: dict[Value, list[Node | None]] = {x: list(nodes) for x, nodes in users_of(program).items()}
        for value in program.outputs:
            users[value].append(None)
        program = step(program, users)
    return program


def _sums(program: Program, users: Users) -> list[tuple[Node, list[Value]]]:
    """Each last `add` of a chain `a + b + ...`, with the terms in order. No partial sum has another use."""
    terms: dict[Value, list[Value]] = {}
    for node in program.nodes:
        if node.prim is P.add and node.inputs[0] is not node.inputs[1]:
            first, second = node.inputs
            chain = terms.pop(first) if first in terms and len(users[first]) == 1 else [first]
            chain.append(second)
            terms[node.output] = chain
    return [(value.node, chain) for value, chain in terms.items() if value.node]


def _sole(value: Value, prim: object, users: Users) -> Node | None:
    """The node that makes a value, if it is a `prim` and the value has one use."""
    return value.node if value.node and value.node.prim is prim and len(users[value]) == 1 else None


def _plain_product(value: Value, users: Users) -> Node | None:
    node = _sole(value, P.matmul, users)
    return node if node and len(node.inputs) == 2 and not node.params else None


def _assemble_slices(program: Program, users: Users) -> Program:
    """The gradients of a tensor's slices are each padded with zeros and added. Join them instead."""
    joins: dict[Node, list[Node]] = {}
    for last, terms in _sums(program, users):
        pieces = [piece for term in terms if (piece := _sole(term, P.splice, users))]
        if len(pieces) == len(terms) and _tile_their_base(pieces):
            joins[last] = pieces
    written_in_turn = {
        piece: last
        for last, pieces in joins.items()
        if last.output.rank == 2
        and all(p.params["dim"] == 1 and _plain_product(p.inputs[1], users) for p in pieces)
        for piece in pieces
    }
    updates: dict[Node, Value] = {}
    assembled: dict[Node, Value] = {}

    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        if node.prim is P.splice:
            updates[node] = operands[1]
        if last := written_in_turn.get(node):
            # A transposed weight's columns are rows in memory.
            so_far = assembled.get(last) or P.uninitialised(
                operands[0].builder, P.transpose(operands[0]).type
            )
            assembled[last] = P.write_rows(so_far, P.transpose(operands[1]), start=node.params["start"])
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


def _chain_sums(program: Program, users: Users) -> Program:
    """In `a @ b + c @ d`, the second matmul adds to the result of the first."""
    chains = {
        last: products
        for last, terms in _sums(program, users)
        if len(products := [node for term in terms if (node := _plain_product(term, users))]) == len(terms)
    }
    chain_of = {node: last for last, products in chains.items() for node in products}
    totals: dict[Node, Value] = {}

    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        if last := chain_of.get(node):
            is_long = len(chains[last]) > _MOST_NARROW_TERMS and node.output.dtype in LOW_PRECISION
            addend = [totals[last]] if last in totals else []
            totals[last] = P.matmul(*operands, *addend, **({"dtype": torch.float32} if is_long else {}))
            return [P.convert(totals[last], node.output.dtype)]
        return [P.convert(totals[node], node.output.dtype)] if node in chains else None

    return rewrite(program, rule) if chains else program


def _widen_results(program: Program, users: Users) -> Program:
    """A weight's gradient under autocast comes from the matmul in float32, with no cast after it."""

    def is_only_widened(value: Value) -> bool:
        return all(
            user is not None
            and (
                is_only_widened(user.output)
                if user.prim.kind is Kind.VIEW
                else user.prim is P.convert
                and user.output.dtype is torch.float32
                and is_gradient(user.output)
            )
            for user in users[value]
        )

    def is_gradient(value: Value) -> bool:
        return all(
            user is not None
            and (user.prim is P.copy or (user.prim.kind is Kind.VIEW and is_gradient(user.output)))
            for user in users[value]
        )

    widened = {
        node
        for node in program.nodes
        if node.prim is P.matmul and len(node.inputs) == 2 and node.output.dtype in LOW_PRECISION
        if is_only_widened(node.output)
    }

    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        return [P.matmul(*operands, dtype=torch.float32)] if node in widened else None

    return rewrite(program, rule) if widened else program


def _scatter_onto_sums(program: Program, users: Users) -> Program:
    """A tied embedding's few rows are added into the output head's gradient, not into zeros."""
    sides = {
        node: side
        for node in program.nodes
        if node.prim is P.add and node.inputs[0] is not node.inputs[1]
        for side, operand in enumerate(node.inputs)
        if (scatter := _sole(operand, P.scatter, users)) and scatter.params["accumulate"]
        if P.constant_value(scatter.inputs[0]) == 0
    }

    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        if node in turned:
            return [P.transpose(P.matmul(*map(P.transpose, reversed(operands))))]
        scatter = operands[sides[node]].made_by(P.scatter) if node in sides else None
        if scatter is None:
            return None
        return [P.scatter(operands[1 - sides[node]], *scatter.inputs[1:], accumulate=True)]

    # The scatter can update a matmul's result in place only if no transpose lies between them.
    turns = (_sole(node.inputs[1 - side], P.permute, users) for node, side in sides.items())
    turned = {
        product
        for turn in turns
        if turn and turn.output.rank == 2
        if (product := _plain_product(turn.inputs[0], users))
    }
    return rewrite(program, rule) if sides else program
