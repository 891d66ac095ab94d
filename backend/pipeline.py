"""The way of a graph: split it, compile each supported subgraph, and join the pieces again."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fusionbackend.boundary import CompiledSubgraph
from fusionbackend.compilation import Compilation
from fusionbackend.errors import FusionBackendError
from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.ir import Origin
from fusionbackend.lowering.printer import format_program
from fusionbackend.lowering.unsupported import Reason, Unsupported
from fusionbackend.lowering.verify import verify
from fusionbackend.options import read_options
from fusionbackend.report import SubgraphReport
from fusionbackend.splitter import Fallback, Split, Subgraph, origin_of, split_graph


def compile_graph(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """The backend that `torch.compile` calls for each graph that Dynamo captures."""
    compilation = Compilation(read_options(options, mode))
    calls = [node for node in graph.graph.nodes if node.op.startswith("call_")]
    start = origin_of(calls[0]) if calls else Origin()
    report = compilation.report
    report.file, report.line = start.file, start.line
    compilation.dump("dynamo_graph.py", lambda: graph.code)

    def whole_graph_falls_back(cause: Unsupported) -> Callable[..., Any]:
        fallback = Fallback(cause.reason, "the whole graph", cause.detail, start.file, start.line)
        report.subgraphs = [SubgraphReport(0, "fallback", len(calls), [fallback])]
        return graph.forward

    try:
        if compilation.options.disable:
            return whole_graph_falls_back(Unsupported("the disable switch is on", Reason.DISABLED))
        try:
            with torch_internals.real_tensors():
                return _compile(split_graph(graph, example_inputs), compilation)
        except (FusionBackendError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            run = whole_graph_falls_back(_as_cause(error, compilation))
            compilation.refuse_fallbacks(error)
            return run
    finally:
        compilation.announce()


def _compile(split: Split, compilation: Compilation) -> Callable[..., Any]:
    reports = compilation.report.subgraphs = [
        SubgraphReport(
            index, "supported" if part.lowered else "fallback", len(part.nodes), list(part.fallbacks)
        )
        for index, part in enumerate(split.subgraphs)
    ]
    compilation.refuse_fallbacks()
    return split.stitch([_runner(split, *pair, compilation) for pair in zip(split.subgraphs, reports)])


def _runner(
    split: Split, subgraph: Subgraph, report: SubgraphReport, compilation: Compilation
) -> Callable[..., Any]:
    eager = functools.cache(lambda: split.eager_runner(subgraph))
    compilation.dump(
        f"subgraph{report.index}/nodes.txt", lambda: "\n".join(n.format_node() or "" for n in subgraph.nodes)
    )
    lowered = subgraph.lowered
    if lowered is None:
        return eager()
    start = origin_of(subgraph.nodes[0])
    try:
        verify(lowered.program)
        compilation.dump(
            f"subgraph{report.index}/lowered_ir.py", lambda: format_program(lowered.program, "lowered")
        )
        return CompiledSubgraph(subgraph, start, eager, compilation, report)
    except (FusionBackendError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        report.kind, report.passes = "fallback", []
        report.fallbacks.append(Fallback.of(_as_cause(error, compilation), start))
        compilation.refuse_fallbacks(error)
        return eager()


def _as_cause(error: Exception, compilation: Compilation) -> Unsupported:
    if isinstance(error, Unsupported):
        return error
    if not compilation.options.strict:
        warnings.warn(
            f"fusionbackend could not compile a graph, which runs in eager: {error!r}", stacklevel=2
        )
    return Unsupported(f"the compiler raised {error!r}", Reason.COMPILER_ERROR)
