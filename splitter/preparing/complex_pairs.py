"""Restates a graph's complex tensors as real ones with a last dimension of 2, since the IR has no others.

A graph that does anything with one that `pair_ops` lacks stays as it is, and its complex ops fall back.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.aten.scalars import SYMBOLIC
from fusionbackend.lowering.ir.printer import format_origin
from fusionbackend.lowering.symbolic.strides import memory_order
from fusionbackend.lowering.trees import leaves, map_leaves
from fusionbackend.lowering.unsupported import Unsupported
from fusionbackend.splitter.facts import example_of
from fusionbackend.splitter.origins import origin_of
from fusionbackend.splitter.preparing import pair_ops

_NAMES = {
    getattr(owner, name): name
    for owner in (torch, operator)
    for name in (*pair_ops.ARITHMETIC, *pair_ops.MOVEMENTS)
    if hasattr(owner, name)
}
_SIZE_QUERIES = ("size", "numel")


def has_complex(graph: fx.Graph) -> bool:
    return any(map(_holds_complex, graph.nodes))


def as_pairs(old: fx.Graph, fake_mode: Any) -> tuple[fx.Graph, Callable[..., Any]]:
    """The new graph, and what makes its function the old one's. Raises if some node cannot be restated."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    with torch_internals.tracing(fake_mode):
        for node in old.nodes:
            copy = copies[node] = graph.node_copy(node, copies.__getitem__)
            if not any(map(_holds_complex, (node, *node.all_input_nodes))):
                continue
            try:
                if not _only_hands_on(node):
                    _restate_call(node, copy)
                if _holds_complex(node):
                    copy.meta["example_value"] = map_leaves(_example(node), _example_as_pairs)
            except Unsupported as cause:
                # Every complex op falls back with this reason, whichever line it is on.
                raise Unsupported(f"{format_origin(origin_of(node))} {cause.detail}") from None
    return graph, functools.partial(_at_the_border, old)


def _example(argument: Any) -> Any:
    return example_of(argument) if isinstance(argument, fx.Node) else argument


def _is_complex(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_complex()


def _holds_complex(node: fx.Node) -> bool:
    return any(map(_is_complex, leaves(_example(node), Tensor)))


def _form(argument: Any) -> str:
    example = _example(argument)
    if not _is_complex(example):
        return pair_ops.REAL
    return pair_ops.CONJUGATE if example.is_conj() else pair_ops.PAIRS


def _as_pairs(value: Any) -> Any:
    if not _is_complex(value):
        return value
    with torch.enable_grad():  # The graph may turn gradients on.
        return torch.view_as_real(value.conj() if value.is_conj() else value)


def _as_complex(pairs: Tensor, form: str) -> Tensor:
    with torch.enable_grad():
        value = torch.view_as_complex(pairs)
        return value.conj() if form == pair_ops.CONJUGATE else value


def _at_the_border(graph: fx.Graph, run: Callable[..., Any]) -> Callable[..., Any]:
    taken = [at for at, node in enumerate(graph.find_nodes(op="placeholder")) if _holds_complex(node)]
    (output,) = graph.find_nodes(op="output")
    given = {at: _form(node) for at, node in enumerate(output.args[0]) if _form(node) != pair_ops.REAL}

    def run_on_pairs(*args: Any) -> Any:
        inputs = list(args)
        for at in taken:
            inputs[at] = _as_pairs(inputs[at])
        outputs = list(run(*inputs))
        # A buffer that is stored again after an idle `.to` must not become a longer chain of views each call.
        known = {(id(inputs[at]), _form(args[at])): args[at] for at in taken}
        for at, form in given.items():
            same = known.get((id(outputs[at]), form))
            outputs[at] = _as_complex(outputs[at], form) if same is None else same
        return tuple(outputs)

    return run_on_pairs


def _example_as_pairs(example: Any) -> Any:
    if not _is_complex(example):
        return example
    if example.dtype is torch.complex32 or not torch_internals.is_fake(example):
        raise Unsupported("has complex numbers in half precision, or in a subclass")
    if not torch_internals.is_plain_tensor(example.conj() if example.is_conj() else example):
        raise Unsupported("has a complex tensor that is not plain and dense")
    return _as_pairs(example)


def _only_hands_on(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return isinstance(_example(node.args[0]), tuple | list)
    return node.op in ("placeholder", "output")


def _restate_call(node: fx.Node, copy: fx.Node) -> None:
    """`copy` has the copies of the node's arguments, which are pairs where those were complex."""
    name = node.target if node.op == "call_method" else _NAMES.get(node.target)
    args, kwargs, result = copy.args, copy.kwargs, _example(node)
    if node.target is getattr:
        name, args = str(args[1]), args[:1]
    if name in _SIZE_QUERIES:
        with copy.graph.inserting_before(copy):
            real = copy.graph.call_function(pair_ops.complex_movement, ("real", args[0]))
        real.meta = {**node.meta, "example_value": _example(args[0])[..., 0]}
        copy.update_arg(0, real)
        return
    if not (node.args and isinstance(result, Tensor)):
        raise Unsupported("has no positional operand, or no tensor for a result")
    if name in ("to", "cuda", "cpu") and not kwargs.keys() - {"device", "dtype"} and len(args) <= 3:
        name, args, kwargs = "to", (args[0], result.device, result.dtype.to_real()), {}
        if not (_is_complex(result) and _holds_complex(node.all_input_nodes[0])):
            raise Unsupported("casts between complex and real")
    if name in pair_ops.ARITHMETIC and not kwargs and len(args) == pair_ops.ARITHMETIC[name]:
        if not all(isinstance(_example(x), (Tensor, int, float, complex, *SYMBOLIC)) for x in node.args):
            raise Unsupported("has an operand that is no number")
        if name in ("complex", "polar") and len({_example(x).dtype for x in node.args}) > 1:
            raise Unsupported("has parts of two dtypes, which eager refuses")
        layout = result.dtype.to_real(), memory_order(*_seen_layout(result))
        copy.target, copy.args = (
            pair_ops.complex_arithmetic,
            (name, tuple(map(_form, node.args)), *layout, *args),
        )
    elif name in pair_ops.MOVEMENTS:
        copy.target, copy.args, copy.kwargs = pair_ops.complex_movement, (name, *args), kwargs
        _require_eagers_result(node, copy)
    else:
        raise Unsupported("has no rule for real and imaginary parts")
    copy.op = "call_function"


def _require_eagers_result(node: fx.Node, copy: fx.Node) -> None:
    """A trial on the examples rules out forms of the call that mean something else, such as a dtype view."""
    source, eager = _example(node.args[0]), _example(node)
    if copy.args[0] != "conj" and source.is_conj() != eager.is_conj() and copy.args[0] != "real":
        raise Unsupported("copies a conjugate, or takes its imaginary part")
    args, kwargs = map_leaves((copy.args, dict(copy.kwargs)), _example)
    if any(x.dtype in (torch.bool, torch.uint8) or not x.dim() for x in leaves((args, kwargs), Tensor)):
        raise Unsupported("has a result that depends on data")
    try:
        ours, wanted = pair_ops.complex_movement(*args, **kwargs), _example_as_pairs(eager)
    except (TypeError, RuntimeError, IndexError) as error:
        raise Unsupported(f"fails on real and imaginary parts: {error}") from None
    if _facts(ours) != _facts(wanted):
        raise Unsupported("would have another shape or layout than in eager")


def _facts(x: Tensor) -> Any:
    shape, strides = _seen_layout(x)
    return x.dtype, shape, [stride for size, stride in zip(shape, strides) if size != 1]


def _seen_layout(x: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    shape, strides = (tuple(map(torch_internals.seen_value, sizes)) for sizes in (x.shape, x.stride()))
    if None in shape + strides:
        raise Unsupported("has a size that depends on data")
    return shape, strides
