"""Which keys some queries can see. Through those alone does attention join rows."""

import functools
import operator
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Copier, Node, Program, Value, ancestry
from fusionbackend.lowering.ir.matching import unstretched
from fusionbackend.lowering.symbolic.sizes import Shape, Size
from fusionbackend.lowering.transforms.attention.masks import level_of
from fusionbackend.lowering.transforms.rows.sets import Dims, RowSet, attended

FORWARDS, BACKWARDS = (P.attention, P.scored_attention), (P.attention_backward, P.scored_attention_backward)
# Each mask with an entry for every pair costs three passes over those.
_MOST_VIEWS = 4


def first_query(node: Node) -> int:
    """The position of the query among the operands. Key and value follow it."""
    if node.prim in P.ATTENTION:
        return len(node.inputs) - len(P.attended(node))
    return list(P.scored_operands(node).named).index("q")


def _sequences(node: Node, operand: int = 0) -> Shape:
    """The batch and length of the queries, or else of the keys."""
    return node.inputs[first_query(node) + operand].shape[:3:2]


def through(node: Node, dims: Dims, queries: RowSet) -> list[RowSet]:
    """Sets that hold these queries and then, if one set can serve all three, their keys and values."""
    shape = _sequences(node)
    if sorted(dims) != [dim for dim, size in zip((0, 2), shape) if size != 1]:
        return []
    return [attended(queries, shape, dims == (2, 0))] * 3 if _sequences(node, 1) == shape else [queries]


class _View(NamedTuple):
    """What is known of an attention's mask. The default lets a query see its whole sequence."""

    is_causal: bool = False
    lengths: Value | None = None
    bias: Value | None = None
    # The summary of the mask of a `scored_attention`, which layers with one mask share.
    tiles: Value | None = None


class Visibility:
    def __init__(self, program: Program, early: Container[Value]) -> None:
        """Only masks that follow from `early` values are read."""
        self._views: dict[Shape, dict[_View, Node]] = {}
        for node in program.nodes:
            if node.prim in (*FORWARDS, *BACKWARDS) and _sequences(node) == _sequences(node, 1):
                self._views.setdefault(_sequences(node), {}).setdefault(_view_of(node, early), node)

    def closed(self, live: Value, copies: Copier) -> Value:
        """A superset of some (batch, position) flags that holds all keys that its own queries see."""
        views = self._views[live.shape]
        if len(views) > _MOST_VIEWS:
            return _whole_sequences(live)
        seers = [_seer(view, node, copies) for view, node in views.items()]

        def seen(queries: Value) -> Value:
            return functools.reduce(operator.or_, (seer(queries) for seer in seers))

        nearest, (view, *others) = live | seen(live), views
        if not (others or view.bias or view.tiles):
            return nearest
        # Under a window, those keys are queries that see further keys.
        result = _whole_sequences(live)
        for candidate in (nearest | _up_to_last(live), nearest):
            result = P.where(_any(seen(candidate) & ~candidate, (1,)), result, candidate)
        return result


def _view_of(node: Node, early: Container[Value]) -> _View:
    if node.prim in P.SCORED_ATTENTION:
        is_known = all(outer in early for outer in _read_by_mask(node).values())
        return _View(tiles=P.scored_operands(node).named["tiles"]) if is_known else _View()
    extras = dict(zip(node.params["extras"], P.attended(node)[3:]))
    lengths, bias = (x if (x := extras.get(name)) in early else None for name in ("key_lengths", "bias"))
    # Beside other masks, a bias alone does not tell which rows have all their keys hidden.
    is_alone = not (extras.keys() - {"bias", "seed", "query_lengths"} or node.params["window"])
    return _View(node.params["causal"], lengths, bias if is_alone else None)


def _read_by_mask(node: Node) -> dict[Value, Value]:
    """The inputs of the score that its mask follows from, each with its operand."""
    score = node.params["score"]
    visible = score.outputs[1]
    read = {
        visible,
        *(x for inner in ancestry([visible.node] if visible.node else [], ()) for x in inner.inputs),
    }
    return {
        inner: outer for inner, outer in zip(score.inputs[1:], P.scored_operands(node).read) if inner in read
    }


def _seer(view: _View, node: Node, copies: Copier) -> Callable[[Value], Value]:
    """A function from some queries to at least the keys that they see."""
    visible = None
    if view.tiles:
        inner = Copier(copies.builder, keeps_origins=False)
        inner.values.update((x, copies[outer]) for x, outer in _read_by_mask(node).items())
        visible = unstretched(inner[node.params["score"].outputs[1]])
    elif view.bias:
        visible = _shown_by(copies[view.bias], view.is_causal, _sequences(node)[1])

    def seen(queries: Value) -> Value:
        batch, length = queries.shape
        if visible:
            pairs = visible & P.reshape(queries, shape=(batch, 1, length, 1))
            keys = _any(pairs, (1, 2))
            return P.broadcast_to(P.reshape(keys, shape=keys.shape[::3]), queries.shape)
        keys = _up_to_last(queries) if view.is_causal else _whole_sequences(queries)
        if view.lengths is None:
            return keys
        return keys & P.lt(
            P.positions(keys, 1), P.reshape(P.convert(copies[view.lengths], torch.int64), shape=(batch, 1))
        )

    return seen


def _shown_by(bias: Value, is_causal: bool, length: Size) -> Value:
    """A row in which nothing outweighs the hidden entries spreads over those."""
    level = level_of(bias)
    source = P.widen(P.reshape(unstretched(bias), shape=(1,) * (4 - bias.rank) + unstretched(bias).shape))
    if not is_causal:
        return ~P.le(source, level) | ~_any(P.gt(source, level / 2), (3,))
    places = P.iota(bias.builder, length, bias.device)
    allowed = P.le(places, P.reshape(places, shape=(1, 1, *places.shape, 1)))
    return allowed & (~P.le(source, level) | ~_any(allowed & P.gt(source, level / 2), (3,)))


def _any(flags: Value, dims: Sequence[int]) -> Value:
    return P.ne(P.amax(P.convert(flags, torch.int32), dims=tuple(dims)), 0)


def _whole_sequences(live: Value) -> Value:
    return P.broadcast_to(_any(live, (1,)), live.shape)


def last_of(live: Value, otherwise: int) -> Value:
    """In each sequence."""
    return P.amax(P.where(live, P.positions(live, 1), otherwise), dims=(1,))


def _up_to_last(live: Value) -> Value:
    return P.le(P.positions(live, 1), last_of(live, -1))
