"""Calls a compiled subgraph as eager would behave: checks its inputs, then restores writes and views."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusionbackend.compiling.compilation import Compilation
from fusionbackend.errors import FusionBackendError
from fusionbackend.executors.runtime.copies import copy_together
from fusionbackend.lowering.frontend.subgraph import Lowered, Output
from fusionbackend.lowering.ir import Origin
from fusionbackend.lowering.recording.records import AtenCall
from fusionbackend.lowering.symbolic.sizes import Expr, evaluate
from fusionbackend.lowering.trees import map_leaves
from fusionbackend.lowering.unsupported import Reason, Unsupported
from fusionbackend.reporting.records import SubgraphReport
from fusionbackend.runtime.compiled_program import Source
from fusionbackend.runtime.expectations import InputCheck, picker
from fusionbackend.runtime.forward import chooser_for
from fusionbackend.runtime.stand_ins import with_history_of
from fusionbackend.runtime.summaries import forget_summaries
from fusionbackend.splitter import Fallback, Subgraph

# Up to this size, a copy takes about as long as its launch.
_SMALL_BYTES = 1 << 20


class CompiledSubgraph:
    def __init__(
        self,
        subgraph: Subgraph,
        start: Origin,
        eager: Callable[[], Callable[..., Any]],
        compilation: Compilation,
        report: SubgraphReport,
    ) -> None:
        assert subgraph.lowered
        lowered = self._lowered = subgraph.lowered
        self._start = start
        self._eager = eager
        self._compilation = compilation
        self._report = report
        self._inputs = InputCheck(lowered)
        self._write_back = _WriteBacks(lowered)
        self._with_history = [(i, x.history) for i, x in enumerate(lowered.outputs) if x.history is not None]
        self._found, self._found_order = subgraph.found, lowered.program.found_symbols
        # Set once foreign code has returned what its fake kernel does not.
        self._is_misled = False
        volatile = (lowered.outputs[position] for position in subgraph.volatile_outputs)
        results = [output.position for output in volatile if not output.is_input]
        self._choose = chooser_for(
            Source(lowered, compilation, report, subgraph.settings, subgraph.volatile_inputs, results)
        )

    def __call__(self, *args: Any) -> Sequence[Any]:
        lowered = self._lowered
        arguments = list(args)
        sizes = dict(zip(lowered.program.symbols, args[len(lowered.inputs) :]))
        if self._is_misled:
            self._report.eager_calls += 1
            return self._eager()(*args)
        try:
            self._inputs.fit(arguments, sizes)
            run = self._choose(arguments)
        except Unsupported as cause:
            return self._fall_back(cause, args)
        try:
            with torch.no_grad():
                results = run(arguments)
        except Unsupported as cause:
            if (
                cause.reason is not Reason.UNEXPECTED_INPUT
                or lowered.write_backs
                or lowered.program.has_effect
            ):
                raise FusionBackendError(cause.detail) from None
            outputs, self._is_misled = self._fall_back(cause, args), True
            return outputs
        if lowered.write_backs:
            self._write_back(args, results)
        sizes.update(zip(self._found_order, results[len(lowered.result_strides) :]))
        views: dict[tuple[int, AtenCall], Any] = {}
        outputs = [
            _with_views(output, (args if output.is_input else results)[output.position], sizes, views)
            for output in lowered.outputs
        ]
        for position, history in self._with_history:
            outputs[position] = with_history_of(results[history], outputs[position])
        return [*outputs, *map(sizes.__getitem__, self._found)]

    def _fall_back(self, cause: Unsupported, args: Sequence[Any]) -> Any:
        self._report.eager_calls += 1
        self._compilation.note_fallback(self._report, Fallback.of(cause, self._start))
        return self._eager()(*args)


class _WriteBacks:
    """Gives the inputs that a call has written to their new values and versions."""

    def __init__(self, lowered: Lowered) -> None:
        writes = self._writes = lowered.write_backs
        self._targets = picker([write.input for write in writes])
        self._new_values = picker([write.result for write in writes])
        self._changes_versions = all(write.changes_version for write in writes)
        self._is_small = [lowered.program.inputs[x.input].likely_bytes <= _SMALL_BYTES for x in writes]

    def __call__(self, args: Sequence[Any], results: Sequence[Any]) -> None:
        targets, new_values = self._targets(args), self._new_values(results)
        # An optimizer's kernels have written thousands of tensors in place.
        if self._changes_versions and all(map(operator.is_, targets, new_values)):
            torch.autograd.graph.increment_version(targets)
            return
        changed, pairs = [], []
        for write, is_small, target, new in zip(self._writes, self._is_small, targets, new_values):
            if not write.changes_version:
                forget_summaries(target)
            if new is target or (
                not new.requires_grad and new.data_ptr() == target.data_ptr() and new.numel()
            ):
                if write.changes_version:
                    changed.append(target)
            elif is_small and write.changes_version and not (new.requires_grad or target.requires_grad):
                pairs.append((target, new))
            else:
                with torch.set_grad_enabled(write.with_grad):
                    (target if write.changes_version else target.data).copy_(new)
        if pairs:
            copy_together(pairs)
        if changed:
            torch.autograd.graph.increment_version(changed)


def _with_views(
    output: Output, tensor: torch.Tensor, sizes: dict[str, int], views: dict[tuple[int, AtenCall], Any]
) -> torch.Tensor:
    """Take eager's views of a base again, so that they alias it as they did there."""
    for step in output.views:
        key = (id(tensor), step.call)
        if key not in views:
            args, kwargs = map_leaves(
                (step.call.args[1:], step.call.kwargs),
                lambda x: evaluate(x, sizes) if isinstance(x, Expr) else x,
            )
            with torch.set_grad_enabled(step.call.grad_enabled):
                views[key] = tensor.data if step.hides_writes else step.op(tensor, *args, **kwargs)
        tensor = views[key][step.result] if isinstance(views[key], list | tuple) else views[key]
    return tensor
