"""Runs what has fallen back: single subgraphs in eager or Inductor, or a whole graph in Inductor."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from fusionbackend.autoload import torchs_own_compile
from fusionbackend.compiling.compilation import Compilation
from fusionbackend.executors.runtime.plan import load_source
from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.unsupported import Reason
from fusionbackend.reporting.records import SubgraphReport
from fusionbackend.reporting.text import describe, one_line
from fusionbackend.splitter import Fallback

Runner = Callable[..., Any]


def subgraph_runner(eager: Runner, report: SubgraphReport, compilation: Compilation) -> Runner:
    # A call that opens a vmap, say, has its other half in another subgraph.
    is_whole = all(fallback.reason is not Reason.GLOBAL_STATE for fallback in report.fallbacks)
    if compilation.options.fallback != "inductor" or not is_whole:
        return eager
    report.fallback_runner = "inductor"
    # Dynamo passes over generated FX code unless a function calls it, and keeps its graphs by function.
    caller = load_source(
        "def fallback(*args):\n    return run(*args)\n", "fallback", {"__name__": __name__, "run": eager}
    )
    # As one graph, it fails before any of it has run.
    compiled = functools.cache(lambda: torchs_own_compile()(caller, backend="inductor", fullgraph=True))

    def run(*args: Any) -> Any:
        if report.fallback_runner == "inductor":
            try:
                with torch_internals.nested_compiles_allowed():
                    return compiled()(*args)
            except torch_internals.COMPILE_ERRORS as error:
                report.fallback_runner = "eager"
                compilation.update(report, f"runs in eager, since Inductor failed: {_first_line(error)}")
        return eager(*args)

    return run


def whole_graph_by_inductor(
    graph: fx.GraphModule, example_inputs: Sequence[Any], heaviest: Fallback, compilation: Compilation
) -> Runner | None:
    """None if Inductor cannot compile it either."""
    news = f"much of a graph's work would run in eager, because of {describe(heaviest)}"
    try:
        run = torch_internals.inductor(compilation.mode)(graph, example_inputs)
    except torch_internals.RESTARTS:
        raise
    except Exception as error:
        _warn_once(f"{news}. It stays in eager, since Inductor failed too: {_first_line(error)}")
        return None
    _warn_once(f"{news}. Inductor compiles that graph instead.")
    subgraphs = compilation.report.subgraphs
    ops, fallbacks = sum(each.ops for each in subgraphs), compilation.report.fallbacks
    work = sum(each.work for each in subgraphs)
    subgraphs[:] = [SubgraphReport(0, "fallback", ops, fallbacks, fallback_runner="inductor", work=work)]
    return run


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(f"fusionbackend: {message}", stacklevel=2)


def _first_line(error: Exception) -> str:
    return one_line(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}")
