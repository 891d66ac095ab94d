"""Finds attention that is written out as a matmul, elementwise work, a softmax, dropout and a matmul."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.autodiff.vjp import active_values, reaching
from fusionbackend.lowering.ir import Kind, Node, Program, Value
from fusionbackend.lowering.ir.matching import Uses, base_of, operand_of
from fusionbackend.lowering.prims.pointwise import GradientMarker
from fusionbackend.lowering.symbolic.sizes import depends_on_data
from fusionbackend.lowering.transforms.written_attention.score_views import REARRANGING, Axes, Route
from fusionbackend.lowering.transforms.written_attention.softmax_forms import (
    Dropout,
    dropout_by,
    logsumexps_beside,
    softmax_from,
)

# A cast of the probabilities to one of these is a mere rounding.
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class Scoring(NamedTuple):
    """The part from the first matmul to the softmax."""

    matmul: Node
    # The matmul's result and each value that is made from it, in order. The last is the changed scores.
    routes: dict[Value, Route]
    sinks: Value | None
    # The column at which the scores start, if they are joined with sinks.
    first_key: int | None

    @property
    def scores(self) -> Value:
        return next(reversed(self.routes))

    @property
    def route(self) -> Route:
        return self.routes[self.scores]


class Weighting(NamedTuple):
    """The part from the softmax to the last matmul."""

    matmul: Node
    # Its operand that holds the probabilities, and the nodes that lead there.
    weights: Value
    nodes: list[Node]
    dropout: Dropout | None

    @property
    def is_transposed(self) -> bool:
        return self.matmul.inputs[1] is self.weights

    @property
    def values(self) -> Value:
        return self.matmul.inputs[0 if self.is_transposed else 1]


class WrittenAttention(NamedTuple):
    scoring: Scoring
    stats: Node
    is_safe: bool
    logsumexps: list[Node]
    weighting: Weighting
    route_to_weights: Route
    is_shifted: bool
    # The nodes from the first matmul on, without those that give the results.
    inner: list[Node]

    @property
    def ends(self) -> list[Node]:
        return [self.weighting.matmul, *self.logsumexps]


class Finder:
    def __init__(self, program: Program, needs_gradient: Sequence[bool]) -> None:
        self._nodes = program.nodes
        self._uses = Uses(program)
        self._positions = {node: position for position, node in enumerate(program.nodes)}
        sources = itertools.compress(program.inputs, needs_gradient or itertools.repeat(True))
        self._active = active_values(program.nodes, [x for x in sources if x.dtype.is_floating_point])

    def is_idle(self, node: Node) -> bool:
        """Whether it is a gradient marker that has no gradient to steer."""
        steered = node.inputs[1:] if node.prim is P.overwrite else node.inputs
        return isinstance(node.prim, GradientMarker) and self._active.isdisjoint(steered)

    def around(self, stats: Node) -> Iterator[WrittenAttention]:
        """Each attention that a `softmax_stats` node is part of, whatever else reads its values."""
        (key, *other_dims), (logits,) = stats.params["dims"], stats.inputs
        softmax = softmax_from(stats, self._uses)
        if not softmax or other_dims or logits.dtype is not torch.float32:
            return
        unshifted = self._before_shift(logits, key)
        logsumexps = list(logsumexps_beside(stats, self._uses))
        for weighting in self._weightings(softmax.probabilities, [], None):
            for scoring in self._scorings(unshifted or logits, key):
                if (route := _route_to_weights(scoring, weighting)) is None:
                    continue
                results = [weighting.weights, *(x for node in logsumexps for x in node.inputs)]
                inner = self._between(scoring.matmul, results)
                match = WrittenAttention(
                    scoring, stats, softmax.is_safe, logsumexps, weighting, route, bool(unshifted), inner
                )
                if self._can_be_one_node(match):
                    yield match
                    break

    def places(self, matches: Sequence[WrittenAttention]) -> dict[Node, list[WrittenAttention]]:
        """The matches whose square tensors only matches read, by the node that first needs their results."""
        while True:
            inside = {node for match in matches for node in (*match.inner, *match.ends)}
            placed = [(place, match) for match in matches if (place := self._place(match, inside))]
            if len(placed) == len(matches):
                break
            matches = [match for _, match in placed]
        by_place: dict[Node, list[WrittenAttention]] = {}
        for place, match in placed:
            by_place.setdefault(place, []).append(match)
        return by_place

    def _place(self, match: WrittenAttention, inside: set[Node]) -> Node | None:
        values = (value for node in match.inner for value in node.outputs)
        exposed = {x for x in values if x in self._uses.returned or not inside.issuperset(self._uses[x])}
        if not exposed <= _made_only_from(match.stats, match.inner):
            return None
        # A shift changes the statistics, and makes NaNs of a row of -inf.
        if match.is_shifted and (exposed or match.logsumexps or match.is_safe):
            return None
        start = min(self._positions[node] for node in (*match.ends, *([match.stats] if exposed else [])))
        # The values and the seed are computed at the place, ahead of these nodes.
        passed = self._nodes[start : self._positions[match.weighting.matmul]]
        can_pass = all(node.prim is P.seed or node.prim.is_repeatable(node) for node in passed)
        return self._nodes[start] if can_pass else None

    def _weightings(self, value: Value, nodes: list[Node], dropout: Dropout | None) -> Iterator[Weighting]:
        # A fused node may draw other numbers, so no second reader may depend on which were dropped.
        if dropout and not self._uses.is_single(value):
            return
        for node in self._uses[value]:
            if node.prim is P.matmul:
                yield Weighting(node, value, nodes, dropout)
                continue
            is_plain = node.prim in (*REARRANGING, P.narrow, P.convert, P.copy) or self.is_idle(node)
            drops = dropout_by(node.inputs[1], self._uses) if node.prim is P.mul and not dropout else None
            if (is_plain or drops) and node.inputs[0] is value and node.output.dtype in _FLOATS:
                yield from self._weightings(node.output, [*nodes, node], dropout or drops)

    def _plain(self, value: Value) -> Value:
        """`value` before any widening casts and idle markers."""
        while (node := value.node) and (self.is_idle(node) or _widens(node)):
            value = node.inputs[0]
        return value

    def _before_shift(self, logits: Value, key: int) -> Value | None:
        """Subtracting each row's maximum changes neither a softmax nor its gradient."""
        if (shift := self._plain(logits).made_by(P.sub)) is None:
            return None
        x, top = self._plain(shift.inputs[0]), base_of(shift.inputs[1], P.broadcast, P.stop_gradient)
        marker = top.made_by(P.revalue)
        if marker and (picked := operand_of(marker.inputs[1], P.pick)) and self._plain(picked) is x:
            top = base_of(marker.inputs[0], P.stop_gradient)
        largest = top.made_by(P.amax)
        if not largest or largest.params["dims"] != (key,):
            return None
        return shift.inputs[0] if self._plain(base_of(largest.inputs[0], P.stop_gradient)) is x else None

    def _scorings(self, logits: Value, key: int) -> Iterator[Scoring]:
        """One for each matmul that the logits, less any column of sinks, are an elementwise function of."""
        readings: list[tuple[Value, Value | None, int | None]] = [(logits, None, None)]
        cat = self._plain(logits).made_by(P.cat)
        if cat and len(cat.inputs) == 2 and cat.params["dim"] == key:
            a, b = cat.inputs
            readings = [(a, b, 0)] if b.shape[key] == 1 else [(b, a, 1)] if a.shape[key] == 1 else []
        for scores, sinks, first_key in readings:
            nodes = self._above([scores], _keeps_elements)
            operands = dict.fromkeys(x for node in nodes for x in node.inputs) or {scores: None}
            for matmul in (x.node for x in operands if x.node and x.node.prim is P.matmul):
                shape = matmul.output.shape
                if len(shape) == 3 and 0 not in shape and shape[2] != 1 and not depends_on_data(shape):
                    routes = _routes_from(matmul, nodes, self.is_idle)
                    if scores in routes and routes[scores].end.key == key:
                        yield Scoring(matmul, routes, sinks, first_key)

    def _above(self, results: Iterable[Value], is_wanted: Callable[[Node], bool]) -> list[Node]:
        """The wanted nodes that `results` depend on through such nodes alone, in order."""
        found: set[Node] = set()
        pending = list(results)
        while pending:
            if (node := pending.pop().node) and node not in found and is_wanted(node):
                found.add(node)
                pending += node.inputs
        return sorted(found, key=self._positions.__getitem__)

    def _between(self, first: Node, results: Iterable[Value]) -> list[Node]:
        """The nodes on the paths from `first` to `results`, in order."""
        nodes: list[Node] = []
        dependent: set[Value] = set()
        for node in self._above(results, lambda node: self._positions[node] >= self._positions[first]):
            if node is first or not dependent.isdisjoint(node.inputs):
                nodes.append(node)
                dependent.update(node.outputs)
        return nodes

    def _can_be_one_node(self, match: WrittenAttention) -> bool:
        (first, routes, sinks, _), weighting = match.scoring, match.weighting
        if weighting.values.dtype != first.output.dtype:
            return False
        if len({node.scope.name for node in (*match.inner, *match.ends)}) > 1:
            return False
        # Detached scores leave the queries without a gradient, where the fused node would give zeros.
        if first.output in self._active and first.output not in reaching(match.inner, [weighting.weights]):
            return False
        operands = [x for value in routes if value.node for x in value.node.inputs if x not in routes]
        return not self._between(first, [*operands, weighting.values, *([sinks] if sinks else [])])


def _widens(node: Node) -> bool:
    if node.prim is not P.convert:
        return False
    return node.inputs[0].dtype.is_floating_point and P.holds_exactly(node.output.dtype, node.inputs[0].dtype)


def _keeps_elements(node: Node) -> bool:
    return node.prim.kind is Kind.POINTWISE or node.prim in (*REARRANGING, P.copy)


def _made_only_from(stats: Node, inner: Sequence[Node]) -> set[Value]:
    """The values that depend on the scores through the statistics alone."""
    dependent = {value for node in inner for value in node.outputs}
    found = set(stats.outputs)
    for node in inner[1:]:
        if found.issuperset(dependent.intersection(node.inputs)):
            found.update(node.outputs)
    return found


def _routes_from(matmul: Node, nodes: Sequence[Node], is_idle: Callable[[Node], bool]) -> dict[Value, Route]:
    """Empty if some node reads the scores in two arrangements, or only for their gradient."""
    routes = {matmul.output: Route(Axes.of_matrices(matmul.output.shape))}
    for node in nodes:
        read = node.inputs[:1] if is_idle(node) else node.inputs
        if known := {routes[x] for x in read if x in routes}:
            route = known.pop().then(node)
            drops_them = isinstance(node.prim, GradientMarker) and node.inputs[0] not in routes
            if known or not route or drops_them:
                return {}
            routes[node.output] = route
    return routes


def _route_to_weights(scoring: Scoring, weighting: Weighting) -> Route | None:
    """None unless the last matmul sums over exactly the keys, in the batches that the first one has."""
    route, first_key = scoring.route, scoring.first_key
    for node in weighting.nodes:
        if node.prim is P.narrow:
            keys = node.inputs[0].shape[route.end.key] - 1
            if node.params != {"dim": route.end.key, "start": first_key, "size": keys, "step": 1}:
                return None
            first_key = None
        if (longer := route.then(node)) is None:
            return None
        route = longer
    matmul, shape = weighting.matmul, weighting.weights.shape
    if first_key is not None or len(matmul.inputs) != 2 or len(shape) != 3:
        return None
    expected = Axes.of_matrices(shape, key=1 if weighting.is_transposed else 2)
    fits = (route.end.batch, route.end.key) == (expected.batch, expected.key)
    return route if fits and not depends_on_data(matmul.output.shape) else None
