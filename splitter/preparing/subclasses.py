"""Rewrites a graph on tensor subclasses, such as DTensors, as one on the plain tensors inside them.

A gradient may have another form than its value, as a replicated weight has a partial gradient. Running each
node's backward on fake tensors, from the last node to the first, tells which form each has in eager.
"""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.aten.scalars import SYMBOLIC
from fusionbackend.lowering.modes import Mode, mode_restored
from fusionbackend.lowering.recording.own_backward import steps_of_backward
from fusionbackend.lowering.recording.recorder import with_history
from fusionbackend.lowering.trees import leaves, map_leaves
from fusionbackend.lowering.unsupported import Reason, Unsupported
from fusionbackend.splitter.facts import example_of
from fusionbackend.splitter.origins import is_in_place, op_name
from fusionbackend.splitter.preparing import dtensors
from fusionbackend.splitter.preparing.wrappers import (
    Form,
    OnParts,
    Operand,
    Wrapping,
    is_wrapper,
    parts_of,
    rebuilt,
    run_on,
)


def has_wrappers(graph: fx.Graph) -> bool:
    return any(map(_gives_wrappers, graph.nodes))


def _gives_wrappers(node: fx.Node) -> bool:
    return any(map(is_wrapper, leaves(example_of(node), Tensor)))


@dataclass
class _Border:
    # For each of the old graph's inputs and outputs that is a wrapper, its form.
    inputs: list[Form | None]
    outputs: list[Form | None]
    written_inputs: list[int]

    def around(self, run: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            with torch.enable_grad():
                parts = [
                    x for form, arg in zip(self.inputs, args) for x in (form.unwrap(arg) if form else [arg])
                ]
            results = run(*parts)
            torch.autograd.graph.increment_version([args[position] for position in self.written_inputs])
            with torch.enable_grad():
                return tuple(form.wrap(*x) if form else x for form, x in zip(self.outputs, results))

        return call


def unwrapped(graph: fx.Graph, fake_mode: Any) -> tuple[fx.Graph, Callable[..., Any]]:
    """The new graph, and what makes its function the old one's. Raises if some node cannot be rewritten."""
    # Dynamo's guards keep such an input, a device mesh for one, the same.
    objects = {
        node: node.meta["object"] for node in graph.find_nodes(op="placeholder") if "object" in node.meta
    }
    with mode_restored(), torch_internals.tracing(fake_mode), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _join_stateful(graph)
        try:
            gradients = _Gradients(graph, objects)
        except Unsupported:
            raise
        except Exception as error:
            raise Unsupported(f"its backward could not be traced: {error!r}", Reason.OWN_BACKWARD) from error
        rewrite = _Rewrite(graph, objects, gradients)
    return rewrite.graph, rewrite.border.around


def _join_stateful(graph: fx.Graph) -> None:
    """Make one node of two if the second needs state that the first leaves in its result."""
    for node in [node for node in graph.nodes if dtensors.holds_state(example_of(node))]:
        if (
            len(node.users) != 1
            or (user := next(iter(node.users))).op == "output"
            or node.op == "placeholder"
        ):
            raise Unsupported(
                "a DTensor whose placement holds a mask is not reduced at once", Reason.UNSUPPORTED_TENSOR
            )
        operands = [x for x in dict.fromkeys([*node.all_input_nodes, *user.all_input_nodes]) if x is not node]
        steps = [(_function(x), _with_operands(x, [*operands, node])) for x in (node, user)]
        user.op, user.args, user.kwargs = "call_function", tuple(operands), {}
        user.target = functools.update_wrapper(
            functools.partial(_in_turn, steps), _function(node), ["__name__"], []
        )
        graph.erase_node(node)


def _in_turn(steps: Sequence[tuple[Callable[..., Any], Any]], *operands: Any) -> Tensor:
    (first,) = run_on(*steps[0], operands)
    return run_on(*steps[1], [*operands, first])[0]


def _function(node: fx.Node) -> Any:
    name = op_name(node)

    def method(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(tensor, name)(*args, **kwargs)

    return method if node.op == "call_method" else node.target


def _with_operands(node: fx.Node, operands: Sequence[fx.Node], objects: Any = ()) -> Any:
    return map_leaves(
        (node.args, node.kwargs),
        lambda x: (
            (objects[x] if x in objects else Operand(operands.index(x))) if isinstance(x, fx.Node) else x
        ),
    )


def _touches_wrappers(node: fx.Node) -> bool:
    return node.op.startswith("call_") and any(_is_wrapped(x) for x in (node, *node.all_input_nodes))


def _is_wrapped(node: fx.Node) -> bool:
    return any(Wrapping.of(x).kind for x in leaves(example_of(node), Tensor))


def _takes_an_item(node: fx.Node) -> bool:
    return node.target is operator.getitem and isinstance(example_of(node.all_input_nodes[0]), tuple | list)


class _Watch(torch_internals.TorchDispatchMode):
    """Notes whether any op other than torch's own is called, as a collective is."""

    supports_higher_order_operators = True
    has_seen_foreign = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(torch_internals.is_wrapper_type, types)):
            return NotImplemented
        self.has_seen_foreign |= getattr(op, "namespace", None) not in ("aten", "prim", "prims")
        return op(*args, **(kwargs or {}))


@dataclass
class _Step:
    is_local: bool = True
    # What it adds to the gradient of each operand.
    terms: dict[fx.Node, Tensor] = field(default_factory=dict)


class _Gradients:
    def __init__(self, graph: fx.Graph, objects: dict[fx.Node, Any]) -> None:
        self._objects = objects
        # A fake gradient for each tensor that a node returns and that requires one.
        self._sums: dict[tuple[fx.Node, int], Tensor] = {}
        self.steps: dict[fx.Node, _Step] = {}
        modes, values = {}, dict[fx.Node, Any]()
        for node in graph.nodes:
            modes[node] = Mode.current()
            if node.target in torch_internals.MODE_SWITCHES:
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*args, **kwargs)
        for node in reversed(graph.nodes):
            modes[node].switch_from(Mode.current())
            if node.op == "output":
                for result in filter(_is_wrapped, node.all_input_nodes):
                    self._add(result, _usual_gradient(example_of(result)))
            elif _touches_wrappers(node) and not _takes_an_item(node):
                self.steps[node] = self._step(node)

    def form(self, node: fx.Node, position: int = 0) -> Form:
        example = leaves(example_of(node), Tensor)[position]
        gradient = self._of(node, position)
        return Form(Wrapping.of(example), None if gradient is None else Wrapping.of(gradient))

    def _home(self, node: fx.Node, position: int) -> tuple[fx.Node, int]:
        if not _takes_an_item(node):
            return node, position
        source: Any = node.all_input_nodes[0]
        return source, len(leaves(example_of(source)[: node.args[1]], Tensor))

    def _of(self, node: fx.Node, position: int) -> Tensor | None:
        example = leaves(example_of(node), Tensor)[position]
        if not example.requires_grad:
            return None
        if (home := self._home(node, position)) not in self._sums:
            self._sums[home] = _usual_gradient(example)
        return self._sums[home]

    def _add(self, node: fx.Node, term: Tensor) -> None:
        if Wrapping.of(term).kind is not Wrapping.of(example_of(node)).kind:
            raise Unsupported("a tensor and its gradient are of different classes", Reason.UNSUPPORTED_TENSOR)
        with torch.no_grad():
            home = self._home(node, 0)
            total = self._sums[home] + term if home in self._sums else term
            # The parts of a gradient must fit those of its value.
            self._sums[home] = (
                total if _layout(total) == _layout(example_of(node)) else _usual_gradient(example_of(node))
            )

    def _step(self, node: fx.Node) -> _Step:
        operands = [x for x in node.all_input_nodes if x not in self._objects]
        if any(x.op == "get_attr" for x in operands) or torch_internals.sizes_found_by(node):
            raise Unsupported(f"{op_name(node)} cannot take a tensor subclass", Reason.UNSUPPORTED_TENSOR)
        examples = leaves(example_of(node), Tensor)
        sources = [x for x in operands if getattr(example_of(x), "requires_grad", False)]
        if not (sources and torch.is_grad_enabled()):
            return _Step()
        if is_in_place(node):
            raise Unsupported(
                f"{op_name(node)} overwrites a tensor subclass with a gradient", Reason.ALIASING
            )
        wanted = {i: g for i in range(len(examples)) if (g := self._of(node, i)) is not None}
        if not wanted:
            return _Step()
        given = {x: _like(example_of(x)) for x in operands}
        with _Watch() as watch, torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
            results = run_on(
                _function(node), _with_operands(node, operands, self._objects), list(given.values())
            )
            pairs = [(results[i], gradient) for i, gradient in wanted.items() if results[i].requires_grad]
            steps = list(steps_of_backward(results))
            with torch_internals.autocast_disabled(), torch.autograd.set_multithreading_enabled(False):
                outputs, cotangents = [x for x, _ in pairs], [g for _, g in pairs]
                found = torch.autograd.grad(
                    outputs, [given[x] for x in sources], cotangents, allow_unused=True
                )
        terms = {source: term for source, term in zip(sources, found) if term is not None}
        for source, term in terms.items():
            self._add(source, term)
        is_local = not watch.has_seen_foreign and not any(
            isinstance(x, torch.autograd.function.BackwardCFunction) for x in steps
        )
        return _Step(
            is_local and dtensors.has_local_gradients(pairs, [(given[x], g) for x, g in terms.items()]), terms
        )


def _layout(tensor: Tensor) -> str:
    return str([(part.shape, part.dtype) for part in parts_of(tensor)[0]])


def _like(example: Any, with_gradient: bool = True) -> Any:
    """A fake tensor like Dynamo's example, without its history."""
    if not isinstance(example, Tensor):
        return example
    parts, numbers = parts_of(example)

    def make(part: Tensor) -> Tensor:
        def empty() -> Tensor:
            return torch.empty_strided(part.shape, part.stride(), dtype=part.dtype, device=part.device)

        return (
            with_history(empty)
            if with_gradient and example.requires_grad and part.is_floating_point()
            else empty()
        )

    return rebuilt(Wrapping.of(example), list(map(make, parts)), numbers)


def _usual_gradient(example: Tensor) -> Tensor:
    with torch.no_grad():
        gradient = _like(example, with_gradient=False)
        return (
            gradient.__coerce_tangent_metadata__()
            if hasattr(gradient, "__coerce_tangent_metadata__")
            else gradient
        )


@dataclass(frozen=True)
class _Apart:
    """A wrapper in the new graph."""

    parts: list[fx.Node]
    numbers: list[Any]


class _Rewrite:
    def __init__(self, old: fx.Graph, objects: dict[fx.Node, Any], gradients: _Gradients) -> None:
        self.graph, self._objects, self._gradients = fx.Graph(), objects, gradients
        self._values: dict[fx.Node, Any] = {}
        self._written: set[int] = set()
        inputs = list(old.find_nodes(op="placeholder"))
        for node in inputs:
            self._add_input(node)
        *nodes, output = old.nodes
        for node in (node for node in nodes if node.op != "placeholder"):
            self._values[node] = self._rewritten(node)
        results = leaves(output.args, fx.Node)
        self.graph.output(tuple(self._passed(x) if _is_wrapped(x) else self._values[x] for x in results))
        self.border = _Border(
            [gradients.form(x) if _gives_wrappers(x) else None for x in inputs],
            [gradients.form(x) if _is_wrapped(x) else None for x in results],
            [i for i, x in enumerate(inputs) if _is_wrapped(x) and self._written & _memories(x)],
        )

    def _add_input(self, node: fx.Node) -> None:
        if not _gives_wrappers(node):
            self._values[node] = self.graph.node_copy(node)
            return
        parts = [
            self.graph.placeholder(f"{node.name}_{i}") for i in range(len(parts_of(example_of(node))[0]))
        ]
        self._values[node] = self._described(node, example_of(node), parts)

    def _described(self, node: fx.Node, example: Tensor, parts: list[fx.Node]) -> Any:
        inner, numbers = parts_of(example)
        for part, plain in zip(parts, inner):
            plain = plain.detach().requires_grad_(example.requires_grad and plain.is_floating_point())
            is_parameter = isinstance(example, torch.nn.Parameter)
            part.meta = node.meta | {"example_value": plain, "is_parameter": is_parameter}
        return _Apart(parts, numbers) if Wrapping.of(example).kind else parts[0]

    def _number(self, value: Any) -> Any:
        """Nodes that give known numbers are never run."""
        if not isinstance(value, SYMBOLIC):
            return value
        node = self.graph.call_function(operator.pos)
        node.meta["example_value"] = value
        return node

    def _passed(self, node: fx.Node) -> Any:
        value = self._values[node]
        if not isinstance(example_of(node), Tensor):
            return value
        return (
            (value.parts, list(map(self._number, value.numbers)))
            if isinstance(value, _Apart)
            else ([value], [])
        )

    def _rewritten(self, node: fx.Node) -> Any:
        example = example_of(node)
        if _takes_an_item(node) and isinstance(self._values[node.all_input_nodes[0]], tuple | list):
            return self._values[node.all_input_nodes[0]][node.args[1]]
        if node not in self._gradients.steps:
            if node.op == "get_attr" and _gives_wrappers(node):
                raise Unsupported("a tensor subclass is a constant of the graph", Reason.UNSUPPORTED_TENSOR)
            copy = self.graph.node_copy(node, self._values.__getitem__)
            if _gives_wrappers(node):  # A collective that is in flight.
                copy.meta["example_value"] = map_leaves(
                    example, lambda x: parts_of(x)[0][0] if is_wrapper(x) else x
                )
            return copy
        if example is not None and not leaves(example, Tensor):
            return map_leaves(example, self._number)

        step, writes = self._gradients.steps[node], is_in_place(node) or example is None
        operands = [x for x in node.all_input_nodes if x not in self._objects]
        forms = [self._gradients.form(x) if isinstance(example_of(x), Tensor) else None for x in operands]
        given = list(map(self._passed, operands))
        for position, (operand, form) in enumerate(zip(operands, forms)):
            term = Wrapping.of(step.terms.get(operand))
            if (
                step.is_local
                and form
                and form.gradient
                and term.kind
                and term.placements != form.gradient.placements
            ):
                forms[position] = Form(form.value, term)
                identity = OnParts(
                    "redistribute",
                    torch.ops.aten.alias,
                    ((Operand(0),), {}),
                    [form],
                    [Form(form.value, term)],
                    False,
                )
                given[position] = (
                    self._call(node, identity, [given[position]], example_of(operand)).parts,
                    given[position][1],
                )
        results = (
            [] if writes else [self._gradients.form(node, i) for i in range(len(leaves(example, Tensor)))]
        )
        name = op_name(node).split()[-1].rstrip("_") + "_" * writes
        target = OnParts(
            name,
            _function(node),
            _with_operands(node, operands, self._objects),
            forms,
            results,
            step.is_local,
        )
        if not writes:
            return self._call(node, target, given, example)
        self._call(node, target, given, None)
        changed = leaves(node.kwargs.get("out", node.args[:1]), fx.Node)
        self._written.update(memory for each in changed for memory in _memories(each))
        return None if example is None else self._values[changed[0]]

    def _call(self, node: fx.Node, target: OnParts, operands: Sequence[Any], example: Any) -> Any:
        call, items = self.graph.call_function(target, tuple(operands)), list[fx.Node]()

        def result(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return self._number(leaf)
            start = len(items)
            items.extend(
                self.graph.call_function(operator.getitem, (call, start + i))
                for i in range(len(parts_of(leaf)[0]))
            )
            return self._described(node, leaf, items[start:])

        results = map_leaves(example, result)
        call.meta = node.meta | {"example_value": tuple(map(example_of, items))}
        return results


def _memories(node: fx.Node) -> set[int]:
    return set(map(torch_internals.memory_identity, parts_of(example_of(node))[0]))
