"""The way of a graph: split it, compile each supported subgraph, and join the pieces again."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fusionbackend.compiling.compilation import Compilation
from fusionbackend.compiling.fallbacks import subgraph_runner, whole_graph_by_inductor
from fusionbackend.compiling.float8 import float8_request
from fusionbackend.compiling.repeated_hooks import drop_repeated_hooks
from fusionbackend.debugging.float8 import Float8Emulation
from fusionbackend.debugging.inspector import Inspector
from fusionbackend.errors import FusionBackendError
from fusionbackend.executors import any_scores_attention
from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.ir import Origin
from fusionbackend.lowering.ir.printer import format_program
from fusionbackend.lowering.ir.verify import verify
from fusionbackend.lowering.unsupported import Reason, Unsupported
from fusionbackend.options import Options, read_options
from fusionbackend.reporting.progress import progress
from fusionbackend.reporting.records import SubgraphReport
from fusionbackend.runtime.boundary import CompiledSubgraph
from fusionbackend.splitter import Fallback, Split, Subgraph, origin_of, split_graph
from fusionbackend.splitter.origins import code_at
from fusionbackend.splitter.weight import heaviest, ops_in, work_of
from fusionbackend.watching import frames
from fusionbackend.watching.calls import watched
from fusionbackend.watching.comparison import Checked
from fusionbackend.watching.waits import waits_in

Runner = Callable[..., Any]

# `torch.compile` imports this file before it traces, and Dynamo may give up on a function before any graph.
frames.follow()


def compile_graph(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Runner:
    """The backend that `torch.compile` calls for each graph that Dynamo captures."""
    drop_repeated_hooks()
    return compile_with(Compilation(read_options(options, mode), mode=mode), graph, example_inputs)


def compile_with(compilation: Compilation, graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Runner:
    if not compilation.is_listed:
        return _compiled(compilation, graph, example_inputs)
    frames.note_graph(compilation)
    compilation.report.losses += waits_in(graph)
    # It would search the fake tensors of a backward that is being recorded for NaN, and fail.
    with torch.autograd.set_detect_anomaly(False):
        return watched(_compiled(compilation, graph, example_inputs), compilation, graph)


def _compiled(compilation: Compilation, graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Runner:
    calls = [node for node in graph.graph.nodes if node.op.startswith("call_")]
    start = origin_of(calls[0]) if calls else Origin()
    report, options = compilation.report, compilation.options
    report.file, report.line, report.code = start.file, start.line, code_at(start.file, start.line)
    compilation.dump("dynamo_graph.py", lambda: graph.code)

    def whole_graph_falls_back(cause: Unsupported) -> Runner:
        fallback = Fallback.of(cause, Origin("the whole graph", start.file, start.line))
        ops, work = len(ops_in(graph, calls)), work_of(graph, calls)
        report.subgraphs = [SubgraphReport(0, "fallback", ops, [fallback], work=work)]
        return graph.forward

    try:
        if options.disable:
            return whole_graph_falls_back(Unsupported("the disable switch is on", Reason.DISABLED))
        try:
            torch_internals.guard_tensors_at_every_call()
            with torch_internals.real_tensors():
                split = _split(graph, example_inputs, compilation)
            if cause := _cause_to_hand_over(split, options):
                run = whole_graph_by_inductor(graph, example_inputs, cause, compilation)
                if run:
                    return run
            with torch_internals.real_tensors():
                parts = zip(split.subgraphs, report.subgraphs)
                return split.stitch([_runner(split, *part, compilation) for part in parts])
        except (FusionBackendError, torch.OutOfMemoryError, *torch_internals.RESTARTS):
            raise
        except Exception as error:
            run = whole_graph_falls_back(compilation.cause_of(error))
            compilation.refuse_fallbacks(error)
            if options.fallback != "eager" and heaviest(graph, calls, calls):
                return whole_graph_by_inductor(graph, example_inputs, report.fallbacks[0], compilation) or run
            return run
    finally:
        compilation.announce()


def _split(graph: fx.GraphModule, example_inputs: Sequence[Any], compilation: Compilation) -> Split:
    report, started = compilation.report, time.perf_counter()
    with progress(f"lowering graph {report.index}"):
        has_kernel = functools.partial(any_scores_attention, compilation.executors)
        split = split_graph(graph, example_inputs, compilation.options.fallback_ops, has_kernel)
    report.lowering_seconds = time.perf_counter() - started
    for index, part in enumerate(split.subgraphs):
        kind, (ops, work) = "supported" if part.lowered else "fallback", split.size_of(part)
        report.subgraphs.append(SubgraphReport(index, kind, ops, list(part.fallbacks), work=work))
    compilation.refuse_fallbacks()
    return split


def _cause_to_hand_over(split: Split, options: Options) -> Fallback | None:
    """Why Inductor should compile the whole graph."""
    if options.fallback == "inductor":  # It takes flex attention only as part of Dynamo's own graph.
        return split.heavy_fallback(lambda node: torch_internals.is_flex_attention(node.target))
    return split.heavy_fallback() if options.fallback == "auto" else None


def _runner(split: Split, subgraph: Subgraph, report: SubgraphReport, compilation: Compilation) -> Runner:
    options, lowered = compilation.options, subgraph.lowered
    eager = functools.cache(lambda: split.eager_runner(subgraph))
    compilation.dump(
        f"subgraph{report.index}/nodes.txt", lambda: "\n".join(n.format_node() or "" for n in subgraph.nodes)
    )
    if lowered is None:
        return subgraph_runner(eager(), report, compilation)
    start = origin_of(subgraph.nodes[0])
    inspector = Inspector(split, subgraph, f"graph{compilation.report.index}_subgraph{report.index}", options)
    compilation.inspectors[report.index] = inspector
    try:
        verify(lowered.program)
        compilation.dump(
            f"subgraph{report.index}/lowered_ir.py", lambda: format_program(lowered.program, "lowered")
        )
        run: Runner = CompiledSubgraph(subgraph, start, eager, compilation, report)
    except (FusionBackendError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        report.kind, report.passes = "fallback", []
        report.fallbacks.append(Fallback.of(compilation.cause_of(error), start))
        compilation.write_repro(report)
        compilation.refuse_fallbacks(error)
        return subgraph_runner(eager(), report, compilation)
    if options.check:
        request, needs = float8_request(lowered.program, options), [x.requires_grad for x in lowered.inputs]
        emulation = Float8Emulation.of(lowered.program, needs, request) if request else None
        quietly = functools.partial(_compile_quietly, options)
        run = Checked(run, eager, inspector, compilation, report, quietly, emulation)
    return _writing_a_repro_first(run, report, compilation) if options.repro else run


def _writing_a_repro_first(run: Runner, report: SubgraphReport, compilation: Compilation) -> Runner:
    """Only a call has real inputs to describe."""
    pending = [report]

    def call(*arguments: Any) -> Any:
        if pending:
            compilation.write_repro(pending.pop(), arguments=arguments)
        return run(*arguments)

    return call


def _compile_quietly(options: Options, graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Runner:
    plain = Options(executors=options.executors, cache_dir=options.cache_dir, cudagraphs="off")
    return compile_with(Compilation(plain, listed=False), graph, example_inputs)
