"""What surrounds each call of a graph. With no switch set, that is an addition and four tests."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import fx

from fusionbackend.compiling.compilation import Compilation
from fusionbackend.reporting import output
from fusionbackend.watching import waits
from fusionbackend.watching.non_finite import NonFiniteWatch, detects_anomalies
from fusionbackend.watching.profiling import profiler

Runner = Callable[..., Any]

_calls: Counter[output.Target] = Counter()
output.on_clear.append(_calls.clear)


def watched(run: Runner, compilation: Compilation, graph: fx.GraphModule) -> Runner:
    report, target = compilation.report, compilation.options.report
    is_profiled = compilation.options.profile
    is_checked, looking_for_nan = compilation.options.check, NonFiniteWatch(run, compilation, graph)

    def call(*arguments: Any) -> Any:
        report.calls += 1
        if is_profiled and not profiler.is_over:
            profiler.note_call(compilation, arguments)
            if not target:
                waits.stop() if profiler.is_over else waits.note_call(report, arguments, None)
        if target:
            waits.note_call(report, arguments, target)
            _calls[target] += 1
            # A process that is killed writes no last report. This way its file has at least half the calls.
            if _calls[target].bit_count() == 1:
                output.refresh(target)
        return (looking_for_nan if is_checked or detects_anomalies() else run)(*arguments)

    return call
