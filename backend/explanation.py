"""`fusionbackend.explain`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fusionbackend.compiling.compilation import Compilation
from fusionbackend.debugging.observers import Timer
from fusionbackend.lowering import torch_internals
from fusionbackend.options import read_options
from fusionbackend.pipeline import compile_with
from fusionbackend.reporting.document import Report
from fusionbackend.reporting.output import current_report
from fusionbackend.watching import frames


def explain(function: Callable[..., Any], /, *args: Any, measure: bool = False, **kwargs: Any) -> Report:
    """Compile a function or module, run it once with these arguments, and return the report.

    Backward runs too, from the loss if there is one, and leaves every `.grad` alone. With `measure`, each
    region gets its time and bandwidth.
    """
    options = read_options()
    # A check's trial runs would be added to the times.
    options = dataclasses.replace(
        options, strict=False, cudagraphs="off", check=options.check and not measure
    )
    compilations: list[Compilation] = []

    def backend(graph: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        compilations.append(Compilation(options, Timer() if measure else None))
        return compile_with(compilations[-1], graph, example_inputs)

    frames.retry_skipped()
    known = len(current_report().frames)
    with torch_internals.without_recompile_limit():
        result = torch.compile(function, backend=backend)(*args, **kwargs)
    _run_backward(result)
    for compilation in compilations:
        compilation.observer = None
    return Report([compilation.report for compilation in compilations], current_report().frames[known:])


def _run_backward(result: Any) -> None:
    loss = result.get("loss") if isinstance(result, Mapping) else None
    outputs = [x for x in torch_internals.tensors_in(result if loss is None else loss) if x.grad_fn]
    if leaves := _leaves_of(outputs):
        cotangents = [torch.ones_like(x) for x in outputs]
        # The arguments may have a history of their own, which the caller still needs.
        torch.autograd.grad(outputs, leaves, cotangents, retain_graph=True, allow_unused=True)


def _leaves_of(outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    seen: dict[Any, None] = {x.grad_fn: None for x in outputs}
    pending = list(seen)
    while pending:
        fresh = {node: None for node, _ in pending.pop().next_functions if node and node not in seen}
        seen |= fresh
        pending += fresh
    return [node.variable for node in seen if hasattr(node, "variable")]
