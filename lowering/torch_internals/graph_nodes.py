"""The calls that Dynamo leaves in a graph, and what their nodes hold."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.attention
from torch._higher_order_ops import triton_kernel_wrap
from torch.utils import checkpoint as torch_checkpoint

# What Dynamo calls for `x.data`.
data_attribute = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]

# Calls that Dynamo leaves in a graph to change the state that `modes.Mode` holds.
ENTER_AUTOCAST = torch.amp._enter_autocast
EXIT_AUTOCAST = torch.amp._exit_autocast
SET_GRAD_ENABLED = torch._C._set_grad_enabled
MODE_SWITCHES: tuple[Any, ...] = (
    SET_GRAD_ENABLED,
    ENTER_AUTOCAST,
    EXIT_AUTOCAST,
    torch.set_autocast_enabled,
    torch.set_autocast_dtype,
    torch.nn.attention._backend_from_string,
    torch.nn.attention._sdpa_kernel,
)
NO_OPS: tuple[Any, ...] = (torch._C._log_api_usage_once,)
REQUIRE = torch.ops.aten._assert_scalar.default
ASSERTIONS: tuple[Any, ...] = (torch._check, torch._check_is_size, REQUIRE)
DEVICE_ASSERTIONS: tuple[Any, ...] = (
    torch._assert_async,
    torch.ops.aten._assert_async,
    torch.ops.aten._assert_async.default,
    torch.ops.aten._assert_async.msg,
)

# Names of the calls that open and close a stretch in which ops mean something else.
REGION_OPENERS = frozenset(
    f"_{name}"
    for name in (
        "vmap_increment_nesting",
        "grad_increment_nesting",
        "jvp_increment_nesting",
        "enter_dual_level",
        "enter_inference_mode",
        "saved_tensors_hooks_disable",
    )
)
REGION_CLOSERS = frozenset(
    f"_{name}"
    for name in (
        "vmap_decrement_nesting",
        "grad_decrement_nesting",
        "jvp_decrement_nesting",
        "exit_dual_level",
        "exit_inference_mode",
        "saved_tensors_hooks_enable",
    )
)
# The call that comes before each `vmap`, and with it those that open and close one.
VMAP_SETUP = "lazy_load_decompositions"
VMAP_CALLS = frozenset((VMAP_SETUP, "_vmap_increment_nesting", "_vmap_decrement_nesting"))
# Calls without tensors that leave the meaning of later ops alone.
HARMLESS_CALLS = frozenset((VMAP_SETUP, "_record_function_enter_new", "_record_function_exit", "print"))


def asserted_condition(target: Any, subject: Any, most: Any) -> Any:
    """What one of `ASSERTIONS` states of its first argument. Only that for sizes takes a bound, `most`."""
    if target is not torch._check_is_size:
        return subject
    return subject >= 0 if most is None else (subject >= 0) & (subject <= most)


def real_object(value: Any) -> Any:
    """The object behind one that Dynamo has made a stand-in for."""
    return value.real_obj if type(value).__name__ == "FakeScriptObject" else value


def is_triton_launch(target: Any) -> bool:
    return target is triton_kernel_wrap.triton_kernel_wrapper_mutation


_kernel_writes: dict[object, list[str]] = {}


def triton_kernel_and_writes(launch: dict[str, Any]) -> tuple[str, list[str]]:
    """The name of the kernel that a node launches, and those of the arguments that it may write to."""
    table, given = triton_kernel_wrap.kernel_side_table, launch["kwargs"]
    kernel, constants = (
        table.get_kernel(launch["kernel_idx"]),
        table.get_constant_args(launch["constant_args_idx"]),
    )
    function = getattr(kernel, "base_fn", kernel.fn)
    # Finding them takes a run of Triton's frontend, and layers repeat.
    settings = [config.kwargs for config in getattr(kernel, "configs", ())]
    key = (function, repr((constants, settings, {name: getattr(x, "dtype", x) for name, x in given.items()})))
    if key not in _kernel_writes:
        _kernel_writes[key] = triton_kernel_wrap.get_mutated_tensors(
            launch["kernel_idx"], launch["constant_args_idx"], given, launch["tma_descriptor_metadata"]
        )
    return function.__name__, _kernel_writes[key]


def launch_triton_kernel(**launch: Any) -> None:
    triton_kernel_wrap.triton_kernel_wrapper_mutation_dense(**launch)


def ends_data_assignment(target: Any) -> bool:
    return getattr(target, "__name__", "") == "_lower_version_count_by_1"


def checkpoint_context(body: torch.fx.GraphModule) -> Any:
    """The `context_fn` that the user gave to `checkpoint`, if any."""
    return body.meta.get("_checkpoint_context_fn")


def selective_policy(context: Callable[[], Any]) -> Callable[..., bool] | None:
    """For one run of a selective checkpoint, whether it keeps a call's result. None for other contexts."""
    forward, _ = context()
    if not isinstance(forward, torch_checkpoint._CachingTorchDispatchMode):
        return None

    def keeps(op: Any, args: Any, kwargs: Any, result: Any) -> bool:
        if op in torch_checkpoint.SAC_IGNORED_OPS:
            return False
        state: Any = torch_checkpoint.SelectiveCheckpointContext(is_recompute=False)
        state.op_output = result
        choice = forward.policy_fn(state, op, *args, **kwargs)
        return choice if isinstance(choice, bool) else choice.name.endswith("_SAVE")

    return keeps


def qualified_name(function: Any) -> str:
    return torch.fx.node._get_qualified_name(function)
