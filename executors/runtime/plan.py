"""A compiled pass as plain data, and the straight-line Python functions that are written from it."""

from __future__ import annotations

import functools
import hashlib
import linecache
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch

from fusionbackend.executors.work import Work
from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.symbolic.sizes import Shape, Size, total

# Takes the inputs and then the symbols in a list, which it empties so that it can free them.
PassFunction = Callable[[list[Any]], list[Any]]
# Takes the number of a launch that failed, its error and its operands, and returns its results.
RescueFunction = Callable[[int, Exception, list[Any]], list[Any]]
# Takes a step's number, and its operands or its results.
Watcher = Callable[[int, list[Any]], None]

RUNTIME_NAMES = {
    "torch": torch,
    "view": torch_internals.untracked_view,
    "empty_on_gpu": torch_internals.empty_on_current_gpu,
    "current_stream": torch_internals.current_raw_stream,
}


def no_rescue(index: int, error: Exception, operands: list[Any]) -> NoReturn:
    raise error


class LaunchFailed(Exception):
    """A kernel has failed in a nested pass that came from the cache, and so has nobody to rescue it."""


def load_source(source: str, name: str, namespace: dict[str, Any]) -> Any:
    """Run generated code so that tracebacks and `inspect` can show it, and return what it calls `name`."""
    filename = f"<fusionbackend {name} {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec"), namespace)
    return namespace[name]


class Buffer(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: torch.dtype


@dataclass
class Step:
    """The statements that run one region. Buffers go by the names of their variables."""

    name: str
    reads: list[str]
    # A rough estimate of its GPU time.
    picoseconds: Size
    moved_bytes: Size
    # Expressions for its region's reads, and for the results that have a layout.
    operands: list[str]
    results: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    # The statement that allocates each buffer which the lines then fill.
    allocations: dict[str, str] = field(default_factory=dict)
    # The buffers that a library allocates itself.
    returned: list[str] = field(default_factory=list)
    # The buffers that no later step reads, and that the pass does not return.
    released: list[str] = field(default_factory=list)
    # Why a CUDA graph cannot hold it.
    obstacle: str | None = None
    work: Work = Work()

    @property
    def made(self) -> list[str]:
        return [*self.allocations, *self.returned]


@dataclass
class Plan:
    name: str
    inputs: list[str]
    symbols: tuple[str, ...]
    # Statements that run once at the start of each call.
    preamble: list[str]
    steps: list[Step]
    # An expression for each output, and the buffer that it lies in.
    outputs: list[tuple[str, str]]
    output_strides: list[Shape | None]
    # The buffers whose layout is known in advance.
    buffers: dict[str, Buffer]
    # The kernels and functions that the statements name.
    objects: dict[str, Any]
    # The GPU that is current while it runs.
    gpu: torch.device | None
    # Whether the user has asked to trade time for memory in it.
    is_checkpointed: bool
    # The sizes that its steps find in the data. It returns them after its outputs.
    found: tuple[str, ...] = ()
    # The module that computes each output.
    output_modules: Sequence[str] = ()

    @functools.cached_property
    def picoseconds(self) -> Size:
        return total(step.picoseconds for step in self.steps)

    def source(self, watched: bool = False) -> str:
        """The whole pass, which frees each buffer after its last use."""
        used = {name for step in self.steps for name in step.reads} | {name for _, name in self.outputs}
        lines = _deleting([name for name in self.inputs if name not in used])
        lines += (f"{name} = 0" for name in self.found)
        for index, step in enumerate(self.steps):
            work = step.lines
            if watched:
                before = f"before({index}, [{', '.join([*step.operands, *self.symbols, *self.found])}])"
                work = [before, *work, f"after({index}, [{', '.join(step.results)}])"]
            lines += [*step.allocations.values(), *work, *_deleting(step.released)]
        return self.function(
            self.name, self.inputs, lines, [*(source for source, _ in self.outputs), *self.found]
        )

    def function(self, name: str, inputs: Sequence[str], lines: Iterable[str], results: Sequence[str]) -> str:
        """The source of a `PassFunction`."""
        body = [f"[{', '.join([*inputs, *self.symbols])}] = arguments", "arguments.clear()", *self.preamble]
        body += [*lines, f"return [{', '.join(results)}]"]
        return "\n    ".join([f"def {name}(arguments):", *body]) + "\n"

    def namespace(self, rescue: RescueFunction) -> dict[str, Any]:
        """The globals of its functions. A kernel that has failed once is not launched again."""

        def rescue_for_good(index: int, function: str, error: Exception, operands: list[Any]) -> list[Any]:
            results = rescue(index, error, operands)
            names[function] = _failing_at_once(str(error))
            return results

        names = {**RUNTIME_NAMES, **self.objects, "rescue": rescue_for_good}
        return names

    def load(self, rescue: RescueFunction) -> PassFunction:
        return in_clean_state(load_source(self.source(), self.name, self.namespace(rescue)), self.gpu)

    def load_watched(self, rescue: RescueFunction, before: Watcher, after: Watcher) -> PassFunction:
        namespace = self.namespace(rescue) | {"before": before, "after": after}
        return in_clean_state(load_source(self.source(watched=True), self.name, namespace), self.gpu)


class InnerPass:
    """A plan that another one calls."""

    def __init__(self, plan: Plan, rescue: RescueFunction | None = None) -> None:
        self.plan, self.rescue = plan, rescue

    def __reduce__(self) -> tuple[Any, ...]:
        return InnerPass, (self.plan,)

    def __call__(self, *arguments: Any) -> list[Any]:
        return self._function(list(arguments))

    @functools.cached_property
    def _function(self) -> PassFunction:
        def give_up(index: int, error: Exception, operands: list[Any]) -> NoReturn:
            raise LaunchFailed(str(error)) from error

        return self.plan.load(self.rescue or give_up)


def _deleting(names: Sequence[str]) -> list[str]:
    return [f"del {', '.join(names)}"] if names else []


def _failing_at_once(message: str) -> Callable[..., None]:
    def fail(*_: Any) -> None:
        raise RuntimeError(message)

    return fail


def in_clean_state(function: PassFunction, gpu: torch.device | None) -> PassFunction:
    """The program's casts are explicit, so the caller's autocast must not add more."""

    def run(arguments: list[Any]) -> list[Any]:
        with torch_internals.autocast_disabled():
            if gpu is None or gpu.index == torch.cuda.current_device():
                return function(arguments)
            with torch.cuda.device(gpu):
                return function(arguments)

    return run
