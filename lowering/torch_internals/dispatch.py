"""The state that decides how an op runs: modes, transforms and the choice of attention kernel."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

ContentsNeeded = DataDependentOutputException
autocast_disabled = torch._C._DisableAutocast
without_dispatch_modes = torch.utils._python_dispatch._disable_current_modes
real_tensors = unset_fake_temporarily
with_python_decompositions = enable_python_dispatcher
without_python_decompositions = no_python_dispatcher

_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")


def attention_choices() -> tuple[tuple[bool, ...], tuple[int, ...]]:
    enabled = tuple(getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _ATTENTION_KERNELS)
    return enabled, tuple(torch._C._get_sdp_priority_order())


def allows_cudnn_attention(choices: tuple[tuple[bool, ...], tuple[int, ...]]) -> bool:
    return choices[0][_ATTENTION_KERNELS.index("cudnn")]


def set_attention_choices(choices: tuple[tuple[bool, ...], tuple[int, ...]]) -> None:
    for name, enabled in zip(_ATTENTION_KERNELS, choices[0]):
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(enabled)
    torch._C._set_sdp_priority_order(list(choices[1]))


@contextlib.contextmanager
def tracing(fake_mode: FakeTensorMode) -> Iterator[None]:
    """Run ops as Dynamo ran them, so that they add no guard that it does not have already."""
    with fake_mode, enable_python_dispatcher():
        yield


def transforms_active() -> bool:
    """Whether forward-mode AD or a `torch.func` transform surrounds the call."""
    return torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


@contextlib.contextmanager
def without_vmap_loops() -> Iterator[None]:
    """Under `vmap` an op without a batching rule raises, instead of running once for each element.

    A `vmap` that an error leaves open is closed.
    """
    functorch: Any = torch._C._functorch
    loops, depth = functorch._is_vmap_fallback_enabled(), functorch.get_dynamic_layer_stack_depth()
    functorch._set_vmap_fallback_enabled(False)
    try:
        yield
    finally:
        functorch._set_vmap_fallback_enabled(loops)
        while functorch.get_dynamic_layer_stack_depth() > depth:
            functorch._vmap_decrement_nesting()


def is_dispatch_mode_active() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0
