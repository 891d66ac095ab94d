"""Finds the lines at which the host waits for a tensor's values: inside graphs, and between their calls.

For the latter, the `report` switch wraps the functions that wait, for a run's first steps.
"""

import contextlib
import functools
import itertools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.trees import leaves
from fusionbackend.reporting import output, remedies
from fusionbackend.reporting.findings import WAIT_SECONDS
from fusionbackend.reporting.records import Finding, GraphReport, Place, WaitReport
from fusionbackend.splitter import origin_of
from fusionbackend.splitter.facts import example_of
from fusionbackend.splitter.weight import ops_in
from fusionbackend.watching.steps import Batches

WATCHED_STEPS = 100
# In case no weight ever comes again.
_WATCHED_CALLS = 20_000
_METHODS = {
    "item": ".item()",
    "tolist": ".tolist()",
    "cpu": ".cpu()",
    "to": '.to("cpu")',
    "__bool__": "A test of a tensor",
    "__float__": "float()",
    "__int__": "int()",
    "__format__": "Formatting a tensor",
    "__repr__": "Printing a tensor",
}
# The owner and the name of each function that waits, and what users write for it.
_WAITS: dict[tuple[Any, str], str] = {(torch.Tensor, name): words for name, words in _METHODS.items()}
if torch.backends.cuda.is_built():
    _WAITS[torch_internals.SYNCHRONIZE] = "torch.cuda.synchronize()"
_LIBRARIES = ("torch", "triton", "fusionbackend", "None")


def waits_in(graph: fx.GraphModule) -> list[Finding]:
    """The nodes that find a size or a number in a tensor, or branch on one."""
    device, found = _device_of(graph), []
    for node in dict.fromkeys([*graph.graph.nodes, *ops_in(graph, graph.graph.nodes)]):
        is_branch = torch_internals.higher_order_name(node.target) == "cond"
        if is_branch or torch_internals.sizes_found_by(node):
            read = leaves(
                list(map(example_of, node.all_input_nodes[: 1 if is_branch else None])), torch.Tensor
            )
            # Dynamo gives no example of the elements that `tolist` takes.
            if any(x.device.type == device for x in read) or not (read or is_branch):
                origin = origin_of(node)
                cause = f"{origin.op} makes the host wait until the GPU has computed a value."
                found.append(
                    Finding("host_wait", Place.of(origin), cause, remedies.WAIT_IN_GRAPH, WAIT_SECONDS)
                )
    return found


def _device_of(graph: fx.GraphModule) -> str:
    """Without a GPU nothing waits, but the report still shows the lines that would."""
    tensors = leaves(list(map(example_of, graph.graph.nodes)), torch.Tensor)
    return "cuda" if any(x.is_cuda for x in tensors) else "cpu"


def _is_blocking_download(
    source: torch.Tensor, result: torch.Tensor, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> bool:
    """Of the flags that `to` takes by position, `non_blocking` is the first."""
    non_blocking = kwargs.get("non_blocking", next((x for x in args if isinstance(x, bool)), False))
    return source.is_cuda and result.is_cpu and not non_blocking


class _Watch:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._wrappers = {slot: self._wrapper(slot) for slot in _WAITS}
        # What each owner itself held under the name, while the wrappers are in place.
        self._replaced: dict[tuple[Any, str], Any] = {}
        self._pauses = 0
        self.forget()

    def forget(self) -> None:
        self._batches = Batches()
        self._device, self._calls, self._is_over = "cpu", 0, False
        self._target: output.Target = None
        # With the number of graph calls that there had been at the line's last read.
        self._lines: dict[tuple[str, int], tuple[WaitReport, int]] = {}
        self._switch()

    def note_call(self, graph: GraphReport, arguments: Sequence[Any], target: output.Target) -> None:
        if self._is_over:
            return
        self._calls, self._target = self._calls + 1, target
        if self._device != "cuda" and any(isinstance(x, torch.Tensor) and x.is_cuda for x in arguments):
            self._device = "cuda"
        self._batches.note_call(graph, arguments)
        self._is_over = self._batches.count >= WATCHED_STEPS or self._calls >= _WATCHED_CALLS
        for wait, _ in self._lines.values():
            wait.steps, wait.graph_calls = self._batches.count, self._calls
        self._switch()

    def stop(self) -> None:
        self._is_over = True
        self._switch()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        with self._lock:
            self._pauses += 1
            self._switch()
        try:
            yield
        finally:
            with self._lock:
                self._pauses -= 1
                self._switch()

    def _switch(self) -> None:
        with self._lock:
            if not self._batches.count or self._is_over or self._pauses:
                while self._replaced:
                    slot, own = self._replaced.popitem()
                    setattr(*slot, own) if own else delattr(*slot)
            elif not self._replaced:
                self._originals = {slot: getattr(*slot) for slot in _WAITS}
                self._replaced = {(owner, name): vars(owner).get(name) for owner, name in _WAITS}
                for slot, wrapper in self._wrappers.items():
                    setattr(*slot, wrapper)

    def _wrapper(self, slot: tuple[Any, str]) -> Callable[..., Any]:
        owner, name = slot

        @functools.wraps(getattr(owner, name), assigned=("__name__", "__doc__"))
        def read(tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
            # A subclass or a mode would be handed the wrapper, and may look for torch's own method.
            is_overridden = torch.overrides.has_torch_function_unary(tensor)
            with self.paused() if is_overridden else contextlib.nullcontext():
                result = self._originals[slot](tensor, *args, **kwargs)
                may_wait = name != "to" or _is_blocking_download(tensor, result, args, kwargs)
                if may_wait and tensor.device.type == self._device:
                    self._note_wait(_WAITS[slot], depth=3)
            return result

        def synchronize() -> None:
            self._note_wait(_WAITS[slot], depth=4)
            self._originals[slot]()

        return torch_internals.without_dynamo(read if owner is torch.Tensor else synchronize)

    def _note_wait(self, words: str, depth: int) -> None:
        """Up to the caller lie the wrapper, the function that keeps Dynamo out of it, and any of torch's."""
        caller, _ = next(itertools.islice(traceback.walk_stack(sys._getframe()), depth, None), (None, 0))
        if caller is None or str(caller.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
            return
        place = caller.f_code.co_filename, caller.f_lineno
        if place not in self._lines:
            wait = WaitReport(Place.at(*place), words, 0, self._batches.count, self._calls)
            self._lines[place] = output.keep(wait, self._target), 0
        wait, calls_before = self._lines[place]
        # A read waits only if work has been queued since the last one.
        wait.count += self._calls > calls_before
        self._lines[place] = wait, self._calls


_watch = _Watch()
output.on_clear.append(_watch.forget)
note_call, stop = _watch.note_call, _watch.stop
# Dynamo knows torch's own methods, and would trace into the wrappers.
unwatched = _watch.paused
