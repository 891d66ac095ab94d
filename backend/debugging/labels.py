"""Under the `profile` switch, each step of a pass can show in torch's profiler, with its work."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fusionbackend.executors.runtime.plan import InnerPass, PassFunction, Plan
from fusionbackend.executors.work import Work
from fusionbackend.lowering import torch_internals
from fusionbackend.reporting.records import GraphReport

# In the profiler, a label's name is this and its position among the recording's labels.
PREFIX = "fusionbackend::step"


class Label(NamedTuple):
    graph: GraphReport
    name: str
    work: Work
    sizes: dict[str, int]
    is_optimizer: bool


class Saved(NamedTuple):
    storage: weakref.ref[torch.UntypedStorage]
    graph: GraphReport
    module: str
    size: int


@dataclass
class Recording:
    labels: list[Label] = field(default_factory=list)
    # Whether the pass that is running reads the gradients of its weights.
    in_optimizer: bool = False
    _notes_saved: bool = True
    _saved: weakref.WeakKeyDictionary[torch.UntypedStorage, Saved] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    # What was still saved when each backward pass started.
    _held: list[list[Saved]] = field(default_factory=list)

    def note_saved(self, graph: GraphReport, tensors: Sequence[Any], modules: Sequence[str]) -> None:
        for tensor, module in zip(tensors, modules):
            if isinstance(tensor, torch.Tensor) and self._notes_saved:
                storage = tensor.untyped_storage()
                self._saved.setdefault(storage, Saved(weakref.ref(storage), graph, module, storage.nbytes()))

    def note_backward(self) -> None:
        if self._notes_saved:
            self._held.append(list(self._saved.values()))

    def note_next_batch(self) -> None:
        """The first backward has shown what is saved."""
        self._notes_saved = not self._held

    def most_saved(self) -> list[Saved]:
        """Weights and buffers are saved too, but are still there when the steps are over."""
        freed = ([each for each in held if each.storage() is None] for held in self._held)
        return max(freed, key=lambda held: sum(each.size for each in held), default=[])


@dataclass
class _State:
    recording: Recording | None = None
    # Counts of the labelled passes that have been compiled, and of the calls of backward passes.
    passes: int = 0
    backwards: int = 0


state = _State()


class _Ranges:
    """Opens and closes the profiler's range around each step of one plan."""

    def __init__(self, plan: Plan, graph: GraphReport) -> None:
        self._plan, self._graph = plan, graph
        self._open: Any = None

    def open(self, recording: Recording, index: int, sizes: Sequence[int]) -> None:
        plan, step = self._plan, self._plan.steps[index]
        self._open = torch_internals.profiler_range(f"{PREFIX}{len(recording.labels)}")
        named = dict(zip(plan.symbols + plan.found, sizes))
        recording.labels.append(Label(self._graph, step.name, step.work, named, recording.in_optimizer))
        self._open.__enter__()

    def close(self) -> None:
        opened, self._open = self._open, None
        if opened:
            opened.__exit__(None, None, None)


def labelled(plan: Plan, graph: GraphReport) -> Plan:
    """Unless something is recording, this adds two tests to each step."""
    state.passes += 1
    sizes = ", ".join(plan.symbols + plan.found)
    steps = [
        dataclasses.replace(
            step,
            lines=[
                f"if _labels.recording: _ranges.open(_labels.recording, {index}, [{sizes}])",
                *step.lines,
                "if _labels.recording: _ranges.close()",
            ],
        )
        for index, step in enumerate(plan.steps)
    ]
    objects = {
        name: InnerPass(labelled(each.plan, graph), each.rescue) if isinstance(each, InnerPass) else each
        for name, each in plan.objects.items()
    }
    objects |= {"_labels": state, "_ranges": _Ranges(plan, graph)}
    return dataclasses.replace(plan, steps=steps, objects=objects)


def _holds_gradients(arguments: Sequence[Any]) -> bool:
    weights = (x for x in arguments if isinstance(x, torch.nn.Parameter) and x.grad is not None)
    return not {id(x.grad) for x in weights}.isdisjoint(map(id, arguments))


def noting_saved(run: PassFunction, plan: Plan, graph: GraphReport, result_count: int | None) -> PassFunction:
    """A forward's outputs after the first `result_count` are what it saves."""
    is_backward = plan.name.endswith("backward")

    def call(arguments: list[Any]) -> list[Any]:
        state.backwards += is_backward
        if (recording := state.recording) is None:
            return run(arguments)
        if is_backward:
            recording.note_backward()
        recording.in_optimizer = not is_backward and _holds_gradients(arguments)
        outputs = run(arguments)
        if not is_backward and result_count is not None:
            recording.note_saved(graph, outputs[result_count:], plan.output_modules[result_count:])
        return outputs

    return call
