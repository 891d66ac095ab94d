"""The autograd engine, its nodes and their hooks."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch


def release_saved_tensors(ctx: Any) -> None:
    """Drop autograd's references, unless the graph is being retained."""
    ctx.maybe_clear_saved_tensors()


def is_ops_backward(node_name: str) -> bool:
    """Whether an autograd node comes from `torch.library.register_autograd`."""
    return node_name.startswith("GeneratedBackwardFor_")


def after_backward(callback: Callable[[], None]) -> None:
    """Call it when the backward that is running has finished."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def will_accumulate(node: Any) -> bool:
    """Whether the running backward fills `.grad` at a leaf's node. Under `autograd.grad`, asking raises."""
    with contextlib.suppress(RuntimeError):
        return bool(torch._C._will_engine_execute_node(node))
    return False


def has_gradient_hooks(leaf: torch.Tensor, node: Any) -> bool:
    """A node's hooks show only in the dictionary that a new one joins."""
    with node.register_prehook(print) as before, node.register_hook(print) as after:
        return bool(leaf._backward_hooks) or len(before.hooks_dict_ref()) + len(after.hooks_dict_ref()) > 2


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def autograd_time(node: Any = None) -> int:
    """Counts the autograd nodes that this thread had made before a node, or has made so far."""
    return torch.autograd._get_sequence_nr() if node is None else node._sequence_nr()
