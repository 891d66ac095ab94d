"""Runs a graph again in eager, op by op, to find the op that made a result or a gradient non-finite.

Blame follows the data. So a NaN that a `where` drops, or a mask's -inf that a softmax absorbs, gets none.
"""

from __future__ import annotations

import enum
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.autograd.graph import Node as AutogradNode
from torch.autograd.graph import get_gradient_edge

from fusionbackend.debugging.accuracy import Cotangents, writable_copies
from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.ir import Origin
from fusionbackend.lowering.trees import leaves
from fusionbackend.splitter import origin_of
from fusionbackend.splitter.origins import is_in_place, op_name
from fusionbackend.splitter.preparing.data_assignments import restore_assignments
from fusionbackend.splitter.preparing.opening import opened


class NonFinite(enum.Flag):
    NONE = 0
    NAN = enum.auto()
    PLUS = enum.auto()
    MINUS = enum.auto()


def _floats_in(tree: Any) -> list[Tensor]:
    parts = (part for x in leaves(tree, Tensor) for part in torch_internals.plain_tensors_in(x))
    return [x.detach() for x in parts if x.is_floating_point() and x.element_size() > 1 and x.numel()]


def non_finite_in(tree: Any) -> NonFinite:
    """A tensor with a NaN shows only that."""
    found = NonFinite.NONE
    for x in _floats_in(tree):
        low, high = torch.stack(torch.aminmax(x)).tolist()
        holds = {
            NonFinite.NAN: math.isnan(low),
            NonFinite.PLUS: high == math.inf,
            NonFinite.MINUS: low == -math.inf,
        }
        found = functools.reduce(NonFinite.__or__, itertools.compress(holds, holds.values()), found)
    return found


def harm_in(result: Any) -> NonFinite:
    """A result with several elements may be a mask, or have been masked, so -inf is no harm there."""
    found = non_finite_in(result)
    return found & ~NonFinite.MINUS if found and result.numel() > 1 else found


def nodes_since(start: int, tensors: Iterable[Tensor]) -> set[AutogradNode]:
    """The autograd nodes behind the tensors that were made after `autograd_time` gave `start`."""
    found, end = set[AutogradNode](), torch_internals.autograd_time()
    pending = [x.grad_fn for x in tensors]
    while pending:
        node = pending.pop()
        if node and node not in found and start <= torch_internals.autograd_time(node) < end:
            found.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return found


class Culprit(NamedTuple):
    origin: Origin
    in_backward: bool
    is_nan: bool
    # When it ran.
    time: int
    # Whether the value came from outside the graph, so that this op only was the first to get it.
    is_inherited: bool = False
    # Whether the op was told to write that value, as a mask is.
    is_told: bool = False
    # The op that turned this one's infinity into NaN, or the one whose innocent infinity this one turned so.
    partner: Culprit | None = None

    @property
    def is_innocent(self) -> bool:
        return self.is_told or (self.is_inherited and not self.is_nan)

    def __str__(self) -> str:
        value = "NaN" if self.is_nan else "an infinity"
        if self.is_inherited:
            return f"{self._name} gets {value} from outside the compiled graph"
        if self.partner is None:
            return f"{self._name} {'writes' if self.is_told else 'makes'} {value}"
        if self.partner.is_inherited:
            return f"{self._name} makes NaN from an infinity that comes from outside the compiled graph"
        other = f"{self.partner._name} at {self.partner.origin.file}:{self.partner.origin.line}"
        if self.is_nan:
            return f"{self._name} makes NaN from the infinities that {other} writes"
        return f"{self._name} makes an infinity, which {other} turns into NaN"

    @property
    def _name(self) -> str:
        return "the gradient of " * self.in_backward + self.origin.op

    @property
    def leaves_nan(self) -> bool:
        return self.is_nan or self.partner is not None


def _likeliest(culprits: Iterable[Culprit]) -> Culprit | None:
    return min(culprits, key=lambda each: (not each.leaves_nan, each.is_innocent, each.time), default=None)


def _blame(here: Culprit, before: Sequence[Culprit]) -> Culprit:
    """`here` is an op with a non-finite result, and `before` are to blame for its operands."""
    earlier = _likeliest(before)
    if earlier is None:
        return here
    if earlier.leaves_nan or not here.is_nan:
        return earlier
    return here._replace(partner=earlier) if earlier.is_innocent else earlier._replace(partner=here)


@functools.cache
def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, {"truediv": "div"}.get(name, name), None)
    overloads = packet.overloads() if torch_internals.is_operator(packet) and packet else ()
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)


class _Rerun(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        root, graph = opened(module, None)
        restore_assignments(graph)
        super().__init__(root, graph=graph)
        self.extra_traceback = False
        # Who is to blame for what a storage holds, and for the gradient that an autograd node gets.
        self.of_memory: dict[int, Culprit] = {}
        self.of_gradient: dict[AutogradNode | None, Culprit] = {}
        self.hooks: list[Any] = []
        self._clock = itertools.count()

    def run_node(self, n: fx.Node) -> Any:
        if not n.op.startswith("call_"):
            return super().run_node(n)
        given = self.fetch_args_kwargs_from_env(n)
        here = Culprit(origin_of(n), False, False, next(self._clock))
        tainted = [(x, found) for x in _floats_in(given) if (found := non_finite_in(x))]
        before = [
            self.of_memory.setdefault(
                torch_internals.memory_identity(x),
                here._replace(is_nan=NonFinite.NAN in found, is_inherited=True),
            )
            for x, found in tainted
        ]
        # An op beside a mask may overflow by itself, in other elements than the masked ones.
        is_beside_mask = before and all(x.is_innocent for x in before) and _is_pointwise(op_name(n))
        masked = [~x.isfinite() for x, _ in tainted] if is_beside_mask else []
        start = torch_internals.autograd_time()
        result = super().run_node(n)
        results = [result, given[0][:1] if is_in_place(n) else ()]
        is_told = "empty" in op_name(n) or not all(map(math.isfinite, leaves(given, float)))
        for x in _floats_in(results):
            memory = torch_internals.memory_identity(x)
            if found := non_finite_in(x):
                own = here._replace(is_nan=NonFinite.NAN in found, is_told=is_told)
                is_own = masked and not functools.reduce(torch.logical_or, masked, x.isfinite()).all()
                self.of_memory[memory] = own if is_own else _blame(own, before)
        for node in nodes_since(start, leaves(results, Tensor)):
            self.hooks.append(node.register_hook(functools.partial(self._after_gradient, node, here.origin)))
        return result

    def _after_gradient(self, node: AutogradNode, origin: Origin, gradients: Any, cotangents: Any) -> None:
        here, before = Culprit(origin, True, False, next(self._clock)), []
        if found := non_finite_in(cotangents):
            inherited = here._replace(is_nan=NonFinite.NAN in found, is_inherited=True)
            before.append(self.of_gradient.get(node, inherited))
        for (receiver, _), gradient in zip(node.next_functions, gradients):
            if found := non_finite_in(gradient):
                new = _blame(here._replace(is_nan=NonFinite.NAN in found), before)
                self.of_gradient[receiver] = _likeliest([new, self.of_gradient.get(receiver, new)]) or new

    def culprit_of_result(self, result: Tensor) -> Culprit | None:
        memories = map(torch_internals.memory_identity, _floats_in(result))
        return _likeliest(self.of_memory[memory] for memory in memories if memory in self.of_memory)


class Verdict(NamedTuple):
    # Whether eager gives a non-finite value too.
    is_repeated: bool
    # None if those values are all innocent.
    culprit: Culprit | None


def find_culprit(graph: fx.GraphModule, inputs: Sequence[Any], cotangents: Cotangents | None) -> Verdict:
    """In forward, and with `cotangents` then in backward. The inputs are left alone."""
    rerun, arguments = _Rerun(graph), writable_copies(inputs)
    edges = [get_gradient_edge(x) for x in arguments if isinstance(x, Tensor) and x.requires_grad]
    try:
        outputs = leaves(rerun.run(*arguments), Tensor)
        harmed = [x for x in (*outputs, *written_among(graph, arguments)) if harm_in(x)]
        # A mask's infinity is no longer innocent once it is the loss.
        culprit = _likeliest(
            found
            for x in harmed
            if (found := rerun.culprit_of_result(x))
            and (found.leaves_nan or not found.is_innocent or (x.requires_grad and x.numel() == 1))
        )
        seeds = [(x, g) for x, g in zip(outputs, cotangents or ()) if g is not None and x.requires_grad]
        if culprit or not (seeds and edges):
            return Verdict(bool(harmed), culprit)
        gradients = torch.autograd.grad(
            [x for x, _ in seeds], edges, [g for _, g in seeds], allow_unused=True
        )
        reached = [edge.node for edge, gradient in zip(edges, gradients) if non_finite_in(gradient)]
        suspects = (rerun.of_gradient[node] for node in reached if node in rerun.of_gradient)
        return Verdict(bool(reached), _likeliest(each for each in suspects if not each.is_innocent))
    finally:
        for hook in rerun.hooks:
            hook.remove()


def written_among(graph: fx.GraphModule, arguments: Sequence[Any]) -> list[Tensor]:
    examples = (node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder"))
    return [
        x
        for x, like in zip(arguments, examples)
        if isinstance(like, Tensor) and torch_internals.was_written(like)
    ]
