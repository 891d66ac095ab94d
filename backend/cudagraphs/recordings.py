"""One part of a pass at one set of sizes: its buffers, and a graph for each set of their addresses."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from fusionbackend.cudagraphs.capture import Graph
from fusionbackend.cudagraphs.homes import Places
from fusionbackend.cudagraphs.parts import Part, lay_out_temporaries, size_in_bytes
from fusionbackend.cudagraphs.pools import Source
from fusionbackend.executors.runtime.plan import PassFunction, Plan, load_source, no_rescue
from fusionbackend.lowering.symbolic.sizes import evaluate, evaluate_shape
from fusionbackend.lowering.torch_internals import empty_on_current_gpu, untracked_view
from fusionbackend.reporting.records import PassReport

# The usual loop alternates between two sets of addresses. Later sets must recur to be captured.
_CAPTURES_ON_TRUST = 4
# One compiled layer may serve every layer of a model.
_MOST_GRAPHS = 256
# How many calls may miss before the report says so.
_PATIENCE = 8

Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


class PartFunctions:
    """A part's steps as a function that is handed every buffer, and returns the lasting ones."""

    def __init__(self, plan: Plan, part: Part, namespace: dict[str, Any]) -> None:
        self.allocated: list[str] = []
        if part.obstacle:
            lines = [*part.steps[0].allocations.values(), *part.steps[0].lines]
        else:
            self.allocated, lines = _with_fixed_addresses(part)
        # A rescued step puts its results in new tensors, even where it was to overwrite a buffer.
        self.returned = [*part.lasting, *(name for name in part.reads if name not in part.released)]
        self._source = plan.function("part", [*part.reads, *self.allocated], lines, self.returned)
        self.direct: PassFunction = load_source(self._source, "part", namespace)
        self._plan = plan

    @functools.cached_property
    def captured(self) -> PassFunction:
        """What fails during a capture may well work without one, so it costs no executor its place."""
        return load_source(self._source, "part", self._plan.namespace(no_rescue))


def _with_fixed_addresses(part: Part) -> tuple[list[str], list[str]]:
    """The buffers to hand to a part, and its statements.

    What a library allocates during a capture is scratch memory, so a lasting result is copied out of it.
    """
    handed: list[str] = []
    lines: list[str] = []
    scratch: set[str] = set()
    for step in part.steps:
        kept = [name for name in step.returned if name in part.lasting]
        handed += [*step.allocations, *kept]
        scratch.update(step.returned)
        lines += [f"{name}_home = {name}" for name in kept]
        lines += step.lines
        lines += [f"{name} = {name}_home.copy_({name})" for name in kept]
        lines += [f"del {name}" for name in step.released if name in scratch]
    return handed, lines


class Recordings:
    def __init__(
        self,
        plan: Plan,
        part: Part,
        functions: PartFunctions,
        sizes: Mapping[str, int],
        results: Collection[str],
        report: PassReport,
        note: Callable[[str], None],
    ) -> None:
        def layout(name: str) -> Layout:
            shape, strides, dtype = plan.buffers[name]
            return evaluate_shape(shape, sizes), evaluate_shape(strides, sizes), dtype

        assert plan.gpu
        self._device = plan.gpu.index
        self._part = part
        self._functions = functions
        self._sizes = tuple(sizes.values())
        self._report = report
        self._note = note
        self._obstacle = part.obstacle and f"{part.steps[0].name} runs between graphs: {part.obstacle}"
        planned = [name for name in functions.allocated if name in plan.buffers]
        lengths = {name: evaluate(size_in_bytes(plan.buffers[name]), sizes) for name in planned}
        spans = lay_out_temporaries(part.steps, lengths)
        self._workspace_bytes = max((end for _, end in spans.values()), default=0)
        self._temporaries = {name: (*layout(name), start) for name, (start, _) in spans.items()}
        lasting = [name for name in planned if name not in spans]
        self._results = {name: layout(name) for name in lasting if name in results}
        self._others = {name: layout(name) for name in lasting if name not in results}
        self._absent = dict.fromkeys(name for name in functions.allocated if name not in plan.buffers)
        self._keyed = [*part.reads, *lasting]
        self._graphs: OrderedDict[tuple[int, ...], Graph] = OrderedDict()
        self._missed: OrderedDict[int, None] = OrderedDict()
        self._misses_in_a_row = 0
        self._is_warm = False

    def run(self, buffers: dict[str, Any], places: Places, stream: int, may_replay: bool) -> None:
        if self._results:
            buffers.update(places.results.call_if_room(_allocate, self._results))
        workspace = places.temporaries.call_if_room(self._allocate_others, buffers)
        graph = None
        if may_replay and not self._obstacle:
            tensors = map(buffers.__getitem__, self._keyed)
            key = (stream, workspace.data_ptr(), *[0 if x is None else x.data_ptr() for x in tensors])
            graph = self._graphs.get(key) or self._capture(key, buffers, workspace)
        if graph:
            graph.launch()
            self._report.graph_replays += 1
            self._misses_in_a_row = 0
        else:
            self._run_directly(buffers, workspace, places.temporaries)
        for name in self._part.released:
            del buffers[name]

    def _allocate_others(self, buffers: dict[str, Any]) -> torch.Tensor:
        buffers.update(_allocate(self._others), **self._absent)
        return empty_on_current_gpu((self._workspace_bytes,), (1,), torch.uint8)

    def _arguments(self, buffers: Mapping[str, Any], workspace: torch.Tensor) -> list[Any]:
        typed = functools.cache(workspace.view) if self._workspace_bytes else workspace.new_empty(0).to
        temporaries = {
            name: untracked_view(typed(dtype), shape, strides, offset // dtype.itemsize)
            for name, (shape, strides, dtype, offset) in self._temporaries.items()
        }
        names = (*self._part.reads, *self._functions.allocated)
        return [
            *(temporaries[name] if name in temporaries else buffers[name] for name in names),
            *self._sizes,
        ]

    def _run_directly(self, buffers: dict[str, Any], workspace: torch.Tensor, pool: Source) -> None:
        def run() -> Sequence[Any]:
            return self._functions.direct(self._arguments(buffers, workspace))

        if self._obstacle:
            self._note(self._obstacle)
        made = pool.call_if_room(run) if self._part.obstacle else run()
        buffers.update(zip(self._functions.returned, made))
        self._is_warm = True

    def _capture(
        self, key: tuple[int, ...], buffers: dict[str, Any], workspace: torch.Tensor
    ) -> Graph | None:
        """Libraries set themselves up in the first run, which is therefore never captured."""
        is_new = self._missed.pop(hash(key), True)
        if not self._is_warm or (is_new and len(self._graphs) >= _CAPTURES_ON_TRUST):
            self._missed[hash(key)] = None
            if len(self._missed) > _MOST_GRAPHS:
                self._missed.popitem(last=False)
            self._misses_in_a_row += 1
            if self._misses_in_a_row == _PATIENCE:
                self._note("some of its tensors have new addresses at every call")
            return None

        try:
            launches = functools.partial(self._functions.captured, self._arguments(buffers, workspace))
            graph = Graph(launches, self._device, key[0])
        except Exception as error:
            self._obstacle = f"a capture failed: {str(error).strip().partition(chr(10))[0][:200]}"
            return None
        self._graphs[key] = graph
        if len(self._graphs) > _MOST_GRAPHS:
            self._graphs.popitem(last=False)
        self._report.graph_captures += 1
        return graph


def _allocate(layouts: Mapping[str, Layout]) -> dict[str, torch.Tensor]:
    return {name: empty_on_current_gpu(*layout) for name, layout in layouts.items()}
