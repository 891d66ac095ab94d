"""The contenders."""

import copy
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from benchmarking.workloads import Kernel, Model

NAMES = ("eager", "fusionbackend", "inductor", "inductor-cudagraphs", "thunder", "liger")
_PACKAGES = {"thunder": "thunder", "liger": "liger_kernel"}
_LIGER_MODELS = ("qwen2", "llama")


def why_not(backend: str, workload: Model | Kernel) -> str | None:
    if backend in _PACKAGES and importlib.util.find_spec(_PACKAGES[backend]) is None:
        return "not installed"
    if backend == "liger" and not (isinstance(workload, Model) and workload.kind in _LIGER_MODELS):
        return "no kernels for this workload"
    return None


def accelerate(backend: str, function: Any, loss_only: bool = False) -> Callable[..., Any]:
    """`fusionbackend:a+b` names the executors. `function` itself stays eager."""
    name, _, executors = backend.partition(":")
    if loss_only and name not in ("eager", "liger"):
        return accelerate(backend, lambda **arguments: function(**arguments, use_cache=False).loss)
    if name == "dynamo":
        return torch.compile(function, backend="eager")
    if name == "fusionbackend":
        options: dict[str, Any] = {"strict": True} | (
            {"executors": executors.split("+")} if executors else {}
        )
        return torch.compile(function, backend="fusionbackend", options=options)
    if name.startswith("inductor"):
        return torch.compile(function, mode="reduce-overhead" if name.endswith("cudagraphs") else None)
    if name == "thunder":
        from thunder.dynamo import ThunderCompiler
        from thunder.executors.nvfuserex import nvfuserex

        # With its default executors, Thunder's gradients fail the check against eager.
        return torch.compile(function, backend=ThunderCompiler(executors=[nvfuserex]))
    if name == "liger":
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        # Liger patches modules in place, so it gets a copy that shares the parameters.
        twin = copy.deepcopy(function, {id(parameter): parameter for parameter in function.parameters()})
        _apply_liger_kernel_to_instance(model=twin)
        return twin
    return function
