"""Decides for each call of a pass whether it uses graphs, and runs it part by part if so."""

from __future__ import annotations

import functools
import threading
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from fusionbackend.cudagraphs import pools
from fusionbackend.cudagraphs.homes import Homes
from fusionbackend.cudagraphs.parts import Part, cut, peak_and_rest, size_in_bytes
from fusionbackend.cudagraphs.recordings import PartFunctions, Recordings
from fusionbackend.cudagraphs.staging import MovingInputs
from fusionbackend.debugging import labels
from fusionbackend.executors.runtime.copies import copy_together
from fusionbackend.executors.runtime.plan import (
    PassFunction,
    Plan,
    RescueFunction,
    in_clean_state,
    load_source,
)
from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.symbolic.sizes import evaluate
from fusionbackend.reporting.records import PassReport

# The host needs about 25 microseconds for a launch, and has Dynamo and autograd to serve too.
_HOST_PICOSECONDS = 60_000_000
_FEWEST_LAUNCHES = 16
_MOST_SIZES = 8

Sizes = tuple[int, ...]


class Replayer:
    """A `PassFunction`. A backward has its forward as `leader`, and uses graphs when that does."""

    def __init__(
        self,
        plan: Plan,
        rescue: RescueFunction,
        always: bool,
        report: PassReport,
        note: Callable[[str], None],
        leader: Replayer | None,
        foreign_inputs: Collection[int],
        result_count: int,
        write_count: int,
    ) -> None:
        """`foreign_inputs` are the caller's, and only read. The first `result_count` outputs leave us.

        The last `write_count` of those are new values of inputs, which nobody keeps.
        """
        assert plan.gpu
        self._plan = plan
        self._device = plan.gpu.index
        self._launches = sum(not step.obstacle for step in plan.steps)
        self._gpu_time = functools.lru_cache(
            lambda sizes: evaluate(plan.picoseconds, dict(zip(plan.symbols, sizes)))
        )
        self._rescue = rescue
        self._always = always
        self._report = report
        self._note = note
        self._leader = leader
        self._foreign_inputs = foreign_inputs
        self._result_count = result_count
        handed = plan.outputs[: result_count - write_count]
        self._kept_by_caller = [i for i, (_, buffer) in enumerate(handed) if buffer not in plan.inputs]
        self._recordings: dict[Sizes, list[Recordings]] = {}
        self._recent: deque[Sizes] = deque(maxlen=4 * _MOST_SIZES)
        # For each set of sizes, the bytes that forward leaves in the arena.
        self._left: dict[Sizes, int] = {}
        self._moving: MovingInputs | None = None
        self._broken: str | None = None
        self._lock = threading.RLock()
        self.run = in_clean_state(self._run, plan.gpu)

    def _run(self, arguments: list[Any]) -> list[Any]:
        sizes = tuple(arguments[len(self._plan.inputs) :])
        why = self._broken or _unsafe_now()
        if why is None and sizes not in self._recordings:
            with self._lock:
                why = self._why_not_worth_it(sizes) or self._start(sizes)
        if why is None and (parts := self._recordings.get(sizes)):
            return self._by_parts(arguments, sizes, parts)
        if why:
            self._note(why)
        return self._whole(arguments)

    def _why_not_worth_it(self, sizes: Sizes) -> str | None:
        if self._leader:
            # Lengths of lists of rows may follow forward's sizes, and have to recur too.
            known = sizes[: len(self._leader._plan.symbols)]
            if known not in self._leader._recordings:
                return "its forward ran without"
            if known == sizes:
                return None
        if not self._always and self._launches < _FEWEST_LAUNCHES:
            return "it has too few launches to gain"
        self._recent.append(sizes)
        counts = Counter(self._recent) if sizes else {sizes: 1}
        # Calls with graphs and calls without cannot share memory, so `auto` decides for all sizes at once.
        is_ragged = not self._always and len(counts) > _MOST_SIZES
        if sizes and (counts[sizes] < 3 or is_ragged):
            return "its sizes have not recurred"
        if not self._always and self._usual_time(counts) > self._launches * _HOST_PICOSECONDS:
            return "the host keeps ahead of the GPU"
        if len(self._recordings) == _MOST_SIZES:
            return f"{_MOST_SIZES} other sets of sizes have graphs already"
        return None

    def _usual_time(self, counts: Mapping[Sizes, int]) -> float:
        return sum(self._gpu_time(sizes) * count for sizes, count in counts.items()) / sum(counts.values())

    def _start(self, sizes: Sizes) -> str | None:
        if not pools.has_caching_allocator():
            return self._break("torch's caching allocator is not in use")
        try:
            homes = self._homes
        except RuntimeError as error:
            return self._break(f"they are not available: {error}")
        named = dict(zip(self._plan.symbols, sizes))
        results = {buffer for _, buffer in self._plan.outputs[: self._result_count]}
        homes.expect(*self._arena_bytes(sizes, results))
        self._recordings[sizes] = [
            Recordings(self._plan, part, functions, named, results, self._report, self._note)
            for part, functions in self._parts
        ]
        return None

    @functools.cached_property
    def _homes(self) -> Homes:
        return self._leader._homes if self._leader else Homes(self._device)

    def _arena_bytes(self, sizes: Sizes, results: Collection[str]) -> tuple[int, int]:
        """The most that the step holds in this pass, with its gradients and without them."""
        plan, leader, parts = self._plan, self._leader, [part for part, _ in self._parts]
        named, foreign = dict(zip(plan.symbols, sizes)), {plan.inputs[i] for i in self._foreign_inputs}
        own = Counter(
            {x: evaluate(size_in_bytes(plan.buffers[x]), named) for x in plan.buffers.keys() - foreign}
        )
        inner = Counter({name: size for name, size in own.items() if name not in results})
        if leader is None:
            peak, self._left[sizes] = peak_and_rest(parts, inner)
            return peak, peak
        saved = leader._left[sizes[: len(leader._plan.symbols)]]
        return peak_and_rest(parts, own, saved)[0], peak_and_rest(parts, inner, saved)[0]

    def _break(self, why: str) -> str:
        self._broken = why
        self._recordings = {}
        return why

    def _rescued(self, index: int, error: Exception, operands: list[Any]) -> list[Any]:
        results = self._rescue(index, error, operands)
        self._break("an executor has failed")
        return results

    @functools.cached_property
    def _namespace(self) -> dict[str, Any]:
        return self._plan.namespace(self._rescued)

    @functools.cached_property
    def _whole(self) -> PassFunction:
        return load_source(self._plan.source(), self._plan.name, self._namespace)

    @functools.cached_property
    def _parts(self) -> list[tuple[Part, PartFunctions]]:
        held = {self._plan.inputs[position] for position in self._foreign_inputs}
        # With checkpoints the peak is in backward, and comes back in every layer.
        parts = cut(self._plan, held, spare_memory=self._plan.is_checkpointed and self._leader is not None)
        return [(part, PartFunctions(self._plan, part, self._namespace)) for part in parts]

    @functools.cached_property
    def _outputs(self) -> tuple[list[str], PassFunction]:
        plan = self._plan
        buffers = list({buffer: None for _, buffer in plan.outputs})
        source = plan.function("outputs", buffers, [], [source for source, _ in plan.outputs])
        return buffers, load_source(source, "outputs", self._namespace)

    def _by_parts(self, arguments: list[Any], sizes: Sizes, parts: Sequence[Recordings]) -> list[Any]:
        names, finish = self._outputs
        buffers = dict(zip(self._plan.inputs, arguments))
        places = self._homes.for_backward() if self._leader else self._homes.for_forward(sizes)
        originals = self._stage(arguments, buffers, places.temporaries)
        arguments.clear()
        stream = torch_internals.current_raw_stream(self._device)
        for part in parts:
            # A profile cannot tell the kernels of a graph apart. Without one, the buffers stay the same.
            may_replay = self._broken is None and labels.state.recording is None
            part.run(buffers, places, stream, may_replay)
        buffers.update(originals)
        outputs = finish([*map(buffers.__getitem__, names), *sizes])
        if self._leader:
            self._homes.note_gradients(outputs)
            return outputs
        # Users collect losses, and each one that stayed in the pool would move the next step's results.
        for position in self._kept_by_caller:
            if outputs[position].numel() == 1:
                outputs[position] = outputs[position].clone()
        return outputs

    def _stage(self, arguments: list[Any], buffers: dict[str, Any], pool: pools.Source) -> dict[str, Any]:
        """Replace the small inputs that move by copies, and return them."""
        if self._moving is None:
            self._moving = MovingInputs(self._plan, self._foreign_inputs, arguments)
        originals = {self._plan.inputs[i]: arguments[i] for i in self._moving.positions(arguments)}
        if originals:
            sources = list(originals.values())
            copies = pool.call_if_room(_empty_like_each, sources)
            copy_together(zip(copies, sources))
            buffers.update(zip(originals, copies))
        return originals


def _empty_like_each(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.empty_like(x) for x in tensors]


def _unsafe_now() -> str | None:
    if torch.cuda.is_current_stream_capturing():
        return "the caller is capturing a graph of its own"
    return "a dispatch mode is watching" if torch_internals.is_dispatch_mode_active() else None
