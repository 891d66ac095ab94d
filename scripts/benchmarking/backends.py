"""The contenders."""

from typing import Any

import torch

from benchmarking import twins
from benchmarking.problem import Function, Problem
from fusionbackend.options import read_options

# These change the model, and run only on the workloads that name them as peers.
SPECIALISTS = {
    "inductor-flex": twins.with_flex_attention,
    "inductor-torchao": twins.in_float8,
    "liger": twins.with_liger,
}
NAMES = ("eager", "fusionbackend", "inductor", "inductor-cudagraphs", "thunder", *SPECIALISTS)
PACKAGES = {"thunder": ["thunder"], "liger": ["liger_kernel"], "inductor-torchao": ["torchao"]}
# Less precise than the rest by design, so its error and its time are each judged apart.
FLOAT8 = "inductor-torchao"


def is_ours(backend: str) -> bool:
    return backend.startswith("fusionbackend")


def float8_recipe(backend: str) -> str | None:
    """What one of ours sets the `fp8` switch to."""
    return read_options(_compile_arguments(backend, False)["options"]).fp8 if is_ours(backend) else None


def packages(backend: str) -> list[str]:
    return ["torchao"] if float8_recipe(backend) else PACKAGES.get(backend, [])


def _compile_arguments(backend: str, strict: bool) -> dict[str, Any]:
    name, _, setting = backend.partition(":")
    if name == "dynamo":
        return {"backend": "eager"}
    if name == "fusionbackend":
        switch, _, value = setting.rpartition("=")
        options = {"strict": strict, switch or "executors": value.replace("+", ",")}
        return {"backend": "fusionbackend", "options": options}
    if name == "thunder":
        from thunder.dynamo import ThunderCompiler
        from thunder.executors.nvfuserex import nvfuserex

        # With its default executors, Thunder's gradients fail the check against eager.
        return {"backend": ThunderCompiler(executors=[nvfuserex])}
    return {"mode": "reduce-overhead" if name.endswith("cudagraphs") else None}


def accelerate(backend: str, problem: Problem, strict: bool) -> Function:
    """`fusionbackend:a+b` names the executors, and `fusionbackend:a=b` sets a switch.

    The problem's own function stays eager.
    """
    function = SPECIALISTS[backend](problem.function) if backend in SPECIALISTS else problem.function
    if backend in ("eager", "liger"):
        return function
    how = _compile_arguments(backend, strict)
    if problem.by_layer:
        twin = twins.of(function)
        for layer in twin.model.layers:
            layer.compile(**how)
        return twin
    if problem.loss_only:
        return torch.compile(lambda **batch: function(**batch, use_cache=False).loss, **how)
    return torch.compile(function, **how)


def baseline(backend: str, problem: Problem) -> Function:
    """The eager function whose error the backend's is divided by."""
    if (recipe := float8_recipe(backend)) and isinstance(problem.function, torch.nn.Module):
        return twins.like_our_float8(problem.function, recipe)
    return twins.in_float8(problem.function) if backend == FLOAT8 else problem.function
