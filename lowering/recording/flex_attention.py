"""Records `flex_attention` as attention that is written out, which a later stage makes one kernel of."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.aten import flex_parts
from fusionbackend.lowering.ir.dtypes import compute_dtype
from fusionbackend.lowering.prims.scored import LARGEST_HEAD, TILE
from fusionbackend.lowering.trees import leaves, map_leaves
from fusionbackend.lowering.unsupported import Reason, Unsupported

# Whether some executor generates attention kernels for a device.
HasKernel = Callable[[torch.device], bool]

# Torch's block size for "no block mask".
_WHOLE = 1 << 30
# These take only a dtype and a device from their tensor.
_FACTORIES = ("new_ones", "new_zeros", "new_full", "new_empty")


class _Blocks(NamedTuple):
    """What matters of the flattened `BlockMask` that the op is given."""

    # Each is the counts and the indices of a row's blocks of keys. In a full block `mask_mod` is not asked.
    partial: tuple[Any, Any]
    full: tuple[Any, Any]
    size: tuple[Any, Any]
    mask_mod: Any

    @staticmethod
    def of(items: Sequence[Any]) -> _Blocks:
        return _Blocks((items[2], items[3]), (items[4], items[5]), (items[-3], items[-2]), items[-1])


def guard_sizes(graph: fx.Graph) -> None:
    """Add the guards on attention that Dynamo leaves out. They may replace symbols, so they come first."""
    for node in graph.nodes:
        is_flex = torch_internals.is_flex_attention(node.target)
        if not (is_flex or node.target is F.scaled_dot_product_attention):
            continue
        args: Any
        args, named = fx.node.map_arg((node.args, node.kwargs), lambda x: x.meta.get("example_value"))
        given = dict(zip(("query", "key", "value"), args), **named)
        query, key, value = (given[name].shape for name in ("query", "key", "value"))
        pairs = [*zip(key[:-1], value[:-1]), *zip(query[:-3], key[:-3])]
        if is_flex:
            pairs += ((side, torch_internals.seen_value(side)) for side in _Blocks.of(args[4]).size)
        for ours, theirs in pairs:
            if torch_internals.seen_value(ours == theirs):
                bool(ours == theirs)


@dataclass(frozen=True)
class WrittenOut:
    """Takes the op's arguments, and gives its results."""

    has_kernel: HasKernel
    gives_lse: bool
    # Autocast decides the output's dtype.
    dtype: torch.dtype

    @staticmethod
    def for_call(node: fx.Node, args: Any, has_kernel: HasKernel) -> tuple[WrittenOut, tuple[Any, ...]]:
        """What to record in place of a node, and the arguments for it."""
        wanted = {user.args[1] for user in node.users if user.target is operator.getitem and user.users}
        out = node.meta["example_value"][0]
        if 2 in wanted:
            raise Unsupported("is asked for the largest scores")
        if 1 in wanted and out.dtype is torch.float64:
            raise Unsupported("is asked for a log-sum-exp in float64, which Dynamo takes for float32")
        return WrittenOut(has_kernel, 1 in wanted, out.dtype), (out.stride(), *args)

    def __call__(self, strides: Sequence[Any], *args: Any) -> tuple[Tensor, Tensor, Tensor]:
        if not torch.is_grad_enabled():  # One mark on each operand leaves the form the same as in training.
            args = map_leaves(args, lambda x: x.detach() if isinstance(x, Tensor) else x)
        operands = args[:3]
        if not torch.is_autocast_enabled(args[0].device.type) and len({x.dtype for x in operands}) > 1:
            raise Unsupported("has queries, keys and values of different dtypes")
        with torch.enable_grad(), torch_internals.autocast_disabled(), torch_internals.without_vmap_loops():
            return self._attend(strides, *(x.to(self.dtype) for x in operands), *args[3:])

    def _attend(self, strides: Sequence[Any], *args: Any) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v, score_mod, block_mask, scale, _hints, score_captures, mask_captures = args
        has_kernel, wide = self.has_kernel(q.device), compute_dtype(self.dtype)
        if not q.is_cpu and (obstacle := _obstacle_to_kernel(q, v, has_kernel)):
            raise Unsupported(f"would store every score, since {obstacle}")
        if q.is_cpu and not has_kernel:  # No kernel will keep the products wide, as eager has them.
            q, k = q.to(wide), k.to(wide)
        scores = flex_parts.products(q, k).to(wide) * scale
        changed = _at_each_element(score_mod, scores, score_captures, takes_score=True).to(wide)
        if has_kernel and not _has_few_queries(q):
            changed = flex_parts.changed_one_by_one(changed, scores)
        visible = _visible(_Blocks.of(block_mask), scores, mask_captures)
        scores = torch.where(visible, changed, -math.inf).expand(scores.shape)
        weights = torch.ops.aten._safe_softmax(scores, -1).to(v.dtype)
        out = flex_parts.weighted_values(weights, v, strides)
        lse, largest = (q.new_empty(q.shape[:3], dtype=torch.float32) for _ in range(2))
        return out, flex_parts.log_totals(scores) / math.log(2) if self.gives_lse else lse, largest


def _has_few_queries(q: Tensor) -> bool:
    """Their scores do not fill a tile, and are small enough to store."""
    return torch_internals.is_provable(q.shape[2] < TILE)


def _obstacle_to_kernel(q: Tensor, v: Tensor, has_kernel: bool) -> str | None:
    """Why the scores would stay written out on a GPU, where Inductor has a kernel for them."""
    if _has_few_queries(q):
        return None
    if q.dtype is torch.float64:
        return "the kernel takes no float64"
    if not all(torch_internals.is_provable(x.shape[3] <= LARGEST_HEAD) for x in (q, v)):
        return f"the kernel takes heads of a fixed size up to {LARGEST_HEAD}"
    if any(torch_internals.seen_value(size) is None for size in (*q.shape, *v.shape)):
        return "the kernel takes no size that depends on data"
    if not has_kernel:
        return "the kernel needs the triton executor and compute capability 8.0"
    return None


def _visible(blocks: _Blocks, scores: Tensor, captures: Sequence[Any]) -> Tensor:
    """Uncompiled, the op asks only `mask_mod`. As documented, and in Inductor, the block lists count."""
    allowed = _at_each_element(blocks.mask_mod, scores, captures, takes_score=False)
    if allowed.dtype is not torch.bool:
        raise Unsupported("its mask_mod returns no boolean")
    size = [int(side) for side in blocks.size]
    if min(size) >= _WHOLE:
        return allowed
    listed = _in_blocks(*blocks.partial, size, scores)
    if blocks.full[0] is None:
        return listed & allowed
    full = _in_blocks(*blocks.full, size, scores)
    return (listed | full) & (full | allowed)


def _in_blocks(counts: Tensor, indices: Tensor, size: Sequence[int], scores: Tensor) -> Tensor:
    if counts.dim() > 3 or indices.dim() != counts.dim() + 1:
        raise Unsupported("its block mask has the wrong number of dimensions")
    missing = (None,) * (3 - counts.dim())
    counts, indices = (x[missing] if missing else x for x in (counts, indices))
    batch, heads = (1 if _is_one(own) else whole for own, whole in zip(counts.shape, scores.shape[:2]))
    for x in (counts, indices):
        if x.shape[0] < batch or x.shape[1] < heads or x.shape[2] * size[0] < scores.shape[2]:
            raise Unsupported("its block mask does not cover the queries")
    return flex_parts.in_listed_blocks(counts, indices, (batch, heads, *scores.shape[2:]), size)


def _is_one(size: Any) -> bool:
    return torch_internals.is_provable(size == 1)


def _at_each_element(
    mod: fx.GraphModule, scores: Tensor, captures: Sequence[Any], takes_score: bool
) -> Tensor:
    """The result has size 1 along each dimension that the function ignores."""
    if any(map(_is_nested, mod.graph.nodes)):
        raise Unsupported("its score_mod or mask_mod calls a nested graph", Reason.HIGHER_ORDER_OP)
    inputs = mod.graph.find_nodes(op="placeholder")[takes_score:]
    is_read = [takes_score or any(user.target not in _FACTORIES for user in node.users) for node in inputs]
    positions = (
        torch.arange(n if read else 1, device=scores.device) for n, read in zip(scores.shape, is_read)
    )

    def at_one(*given: Tensor) -> Tensor:
        (result,) = leaves(_ByElement(mod).run(*given, *captures), Tensor)
        if result.dim():
            raise Unsupported("its score_mod or mask_mod returns no scalar")
        return result

    function: Callable[..., Tensor] = at_one
    for dim in reversed(range(4)):
        function = torch.vmap(function, (0,) * takes_score + tuple(0 if x == dim else None for x in range(4)))
    return function(*[scores] * takes_score, *positions)


def _is_nested(node: fx.Node) -> bool:
    """A function with a backward of its own has been opened by now, into calls with a form for recording."""
    return bool(torch_internals.higher_order_name(node.target)) or hasattr(node.target, "recorded_form")


class _ByElement(fx.Interpreter):
    """Python's indexing would read a 0-d index as a number, which `vmap` cannot follow."""

    def __init__(self, mod: fx.GraphModule) -> None:
        super().__init__(mod)
        self.extra_traceback = False

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is not operator.getitem or not isinstance(args[0], Tensor):
            return super().call_function(target, args, kwargs)
        table, indices = args[0], args[1] if isinstance(args[1], tuple) else args[1:]
        if not all(isinstance(index, Tensor | int | torch.SymInt) for index in indices):
            return table[indices]
        for dim, index in reversed(list(enumerate(indices))):
            table = table if isinstance(index, Tensor) else table.select(dim, index)
        tensors = leaves(indices, Tensor)
        return torch.ops.aten.index(table, tensors) if tensors else table
