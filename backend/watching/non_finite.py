"""Under `check` or `detect_anomaly`, looks at each call's results and gradients for NaN and infinity."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fusionbackend.compiling.compilation import Compilation
from fusionbackend.debugging import accuracy, blame
from fusionbackend.debugging.blame import NonFinite, non_finite_in
from fusionbackend.errors import FusionBackendError
from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.ir import Origin
from fusionbackend.lowering.modes import Mode, mode_restored
from fusionbackend.lowering.trees import leaves
from fusionbackend.reporting.output import reports
from fusionbackend.reporting.records import CheckReport
from fusionbackend.splitter import origin_of
from fusionbackend.splitter.origins import code_at
from fusionbackend.splitter.weight import ops_in


def detects_anomalies() -> bool:
    return torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()


class NonFiniteWatch:
    """It reports once for each direction of a graph, since every later step has NaN too."""

    def __init__(self, run: Callable[..., Any], compilation: Compilation, graph: fx.GraphModule) -> None:
        self._run, self._compilation, self._graph = run, compilation, graph
        self._reported: set[str] = set()
        # The results, by position, whose infinities have turned out to be innocent. None is for gradients.
        self._innocent: set[int | None] = set()

    def __call__(self, *arguments: Any) -> Any:
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if is_capturing or torch_internals.transforms_active():
            return self._run(*arguments)
        written = blame.written_among(self._graph, arguments)
        inputs = [_kept(x, any(x is each for each in written)) for x in arguments]
        mode, start = Mode.current(), torch_internals.autograd_time()
        results = self._run(*arguments)
        outputs = leaves(results, Tensor)
        if "forward" not in self._reported:
            harmed = [i for i, x in enumerate([*outputs, *written]) if self._is_suspect(i, blame.harm_in(x))]
            if harmed and not self._investigate(inputs, None, mode):
                self._innocent.update(harmed)
        self._watch_backward(inputs, outputs, start, mode)
        return results

    def _is_suspect(self, position: int | None, found: NonFinite) -> bool:
        return NonFinite.NAN in found or (bool(found) and position not in self._innocent)

    def _watch_backward(self, inputs: list[Any], outputs: Sequence[Tensor], start: int, mode: Mode) -> None:
        cotangents: list[Tensor | None] = [None] * len(outputs)

        def collect(position: int, gradient: Tensor | None) -> None:
            if inputs:
                cotangents[position] = gradient
                torch_internals.after_backward(release)

        def release() -> None:
            inputs.clear()
            cotangents.clear()

        def look(is_leaving: list[bool], gradients: Sequence[Tensor | None], _: Any) -> None:
            # Torch raises as soon as this hook returns, and would name a node that means nothing to the user.
            must_raise = detects_anomalies() and NonFinite.NAN in non_finite_in(gradients)
            leaving = [x for x, leaves_graph in zip(gradients, is_leaving) if leaves_graph]
            is_open = self._compilation.options.check and "backward" not in self._reported
            if inputs and (must_raise or (is_open and self._is_suspect(None, non_finite_in(leaving)))):
                found = self._investigate(inputs, cotangents, mode)
                if found is None:
                    self._innocent.add(None)
                elif must_raise:
                    raise FusionBackendError(f"a compiled backward returned NaN: {found.detail}{_at(found)}")

        nodes = blame.nodes_since(start, outputs)
        for position, output in enumerate(outputs):
            if output.grad_fn in nodes:
                output.register_hook(torch_internals.without_dynamo(functools.partial(collect, position)))
        for node in nodes:
            is_leaving = [receiver not in nodes for receiver, _ in node.next_functions]
            node.register_hook(torch_internals.without_dynamo(functools.partial(look, is_leaving)))

    def _investigate(
        self, inputs: Sequence[Any], cotangents: accuracy.Cotangents | None, mode: Mode
    ) -> CheckReport | None:
        """None if all is innocent."""
        name, report = "forward" if cotangents is None else "backward", self._compilation.report
        origin, is_new = Origin("", report.file, report.line), True
        try:
            is_repeated, culprit = self._rerun(inputs, cotangents, mode)
        except Exception as error:  # Most often, eager does not fit in memory.
            why = f"{type(error).__name__}: {str(error).strip()[:200]}"
            detail = f"the graph gives NaN or an infinity, and could not be run again to find the op ({why})"
        else:
            if is_repeated and not culprit:
                return None
            detail = str(
                culprit or "the graph gives NaN or an infinity, but not when it is run again in eager"
            )
            if culprit:
                origin, name = culprit.origin, "backward" if culprit.in_backward else "forward"
                is_new = not (culprit.is_inherited and _any_reported())
        code = code_at(origin.file, origin.line)
        found = CheckReport(
            name, "non_finite", detail, "", origin.op, origin.file, origin.line, origin.module, code=code
        )
        if is_new and name not in self._reported:
            self._compilation.note_check(report.subgraphs[self._subgraph_with(origin)], found)
        self._reported |= {name, "backward"}
        return found

    def _rerun(
        self, inputs: Sequence[Any], cotangents: accuracy.Cotangents | None, mode: Mode
    ) -> blame.Verdict:
        if self._may_communicate(inputs):
            raise FusionBackendError("other ranks would have to join its collectives")
        with (
            mode_restored() as now,
            accuracy.random_state_kept(inputs),
            torch.autograd.set_detect_anomaly(False),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),
            torch_internals.nested_compiles_allowed(),
        ):
            mode.switch_from(now)
            return blame.find_culprit(self._graph, inputs, cotangents)

    def _may_communicate(self, inputs: Sequence[Any]) -> bool:
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return False
        ops = ops_in(self._graph, self._graph.graph.nodes)
        values = leaves([inputs, [node.meta.get("example_value") for node in ops]], Tensor)
        has_subclass = any(torch_internals.is_wrapper_type(type(x)) for x in values)
        return has_subclass or any("c10d" in str(node.target) for node in ops)

    def _subgraph_with(self, origin: Origin) -> int:
        inspectors = self._compilation.inspectors.items()
        return next((index for index, each in inspectors if origin in map(origin_of, each.nodes)), 0)


def _kept(value: Any, is_written: bool) -> Any:
    if not isinstance(value, Tensor):
        return value
    return (accuracy.copy_of(value) if is_written else value.detach()).requires_grad_(value.requires_grad)


def _any_reported() -> bool:
    checks = (check for graph in reports() for subgraph in graph.subgraphs for check in subgraph.checks)
    return any(check.verdict == "non_finite" for check in checks)


def _at(check: CheckReport) -> str:
    return (
        f", at {check.file}:{check.line}" + f" in {check.module}" * bool(check.module) + f"\n    {check.code}"
    )
