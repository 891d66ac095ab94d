"""Writes a pass as one straight-line Python function that frees each buffer after its last use."""

import hashlib
import linecache
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fusionbackend.executors.interface import Region
from fusionbackend.executors.placement import Placement
from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.ir import Kind, Value
from fusionbackend.lowering.prims import Strided
from fusionbackend.lowering.printer import format_origin
from fusionbackend.lowering.sizes import Expr

# Takes the inputs and then the symbols in a list, which it empties so that it can free them.
PassFunction = Callable[[list[Any]], list[Any]]


def load_source(source: str, name: str, namespace: dict[str, Any]) -> Any:
    """Run generated code so that tracebacks and `inspect` can show it, and return what it calls `name`."""
    filename = f"<fusionbackend {name} {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec"), namespace)
    return namespace[name]


class Attempt(NamedTuple):
    """A launch that another executor may have to take over."""

    region: Region
    function_name: str
    results: Sequence[Value]


class FunctionWriter:
    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.namespace: dict[str, Any] = {
            "torch": torch,
            "view": torch_internals.untracked_view,
            "empty_on_gpu": torch_internals.empty_on_current_gpu,
        }
        self.attempts: list[Attempt] = []
        self._lines: list[str] = []
        self._preamble: dict[str, str] = {}
        self._names = {value: f"a{index}" for index, value in enumerate(placement.program.inputs)}
        self._bound: dict[Any, str] = {}
        devices = (value.device for value in placement.buffers)
        # The GPU that is current while the function runs.
        self.gpu = next((device for device in devices if device.type == "cuda"), None)

    def line(self, text: str) -> None:
        self._lines.append(text)

    def once(self, source: str, stem: str) -> str:
        """The name of a value that is worked out once, at the start of each call."""
        return self._preamble.setdefault(source, f"{stem}_{len(self._preamble)}")

    def bind(self, target: Any, stem: str) -> str:
        """The name under which the function sees an object."""
        if target not in self._bound:
            self._bound[target] = f"{stem}_{len(self._bound)}" if stem in self.namespace else stem
            self.namespace[self._bound[target]] = target
        return self._bound[target]

    def literal(self, value: Any) -> str:
        """Source for a size, a setting or a tuple of them."""
        if isinstance(value, tuple):
            return f"({', '.join(map(self.literal, value))}{',' * (len(value) == 1)})"
        if isinstance(value, Expr):
            return str(value) if str(value).isidentifier() else self.once(str(value), "size")
        if isinstance(value, torch.device):
            return self.once(f"torch.device({str(value)!r})", value.type)
        if isinstance(value, float):
            return repr(value) if value - value == 0 else f"float('{value}')"
        if value is None or isinstance(value, int | str | torch.dtype):
            return repr(value)
        return self.bind(value, "data")

    def name(self, buffer: Value) -> str:
        return self._names.setdefault(buffer, f"t{len(self._names)}")

    def view(self, buffer: Value, layout: Strided) -> str:
        return f"view({self.name(buffer)}, {', '.join(map(self.literal, layout))})"

    def operand(self, value: Value) -> str:
        """Source for a tensor that is a buffer or a view of one."""
        return (
            self.name(value) if value in self.placement.buffers else self.view(*self.placement.views[value])
        )

    def allocate(self, buffer: Value) -> str:
        layout = f"{self.literal(buffer.shape)}, {self.literal(self.placement.buffers[buffer])}"
        if buffer.device == self.gpu:
            self.line(f"{self.name(buffer)} = empty_on_gpu({layout}, {buffer.dtype})")
        else:
            options = f"dtype={buffer.dtype}, device={self.literal(buffer.device)}"
            self.line(f"{self.name(buffer)} = torch.empty_strided({layout}, {options})")
        return self.name(buffer)

    def stream(self, device: torch.device) -> str:
        function = self.bind(torch_internals.current_raw_stream, "current_stream")
        return self.once(f"{function}({device.index})", "stream") if device.type == "cuda" else "None"

    def attempt(
        self,
        region: Region,
        function: Any,
        stem: str,
        arguments: str,
        results: Sequence[Value],
        returned: bool = True,
    ) -> None:
        """Call `function`, which returns `results` or fills them. If it fails, `rescue` computes them."""
        name, targets = self.bind(function, stem), f"[{', '.join(map(self.name, results))}] = "
        statement = f"{targets * returned}{name}({arguments})"
        device = results[0].device
        if device.type == "cuda" and device != self.gpu:
            self.line("try:")
            self.line(f"    with torch.cuda.device({device.index}): {statement}")
        else:
            self.line(f"try: {statement}")
        inputs = ", ".join([*map(self.name, region.reads), *self.placement.program.symbols])
        self.line(f"except Exception as error: {targets}rescue({len(self.attempts)}, error, [{inputs}])")
        self.attempts.append(Attempt(region, name, results))

    def write(self, name: str, regions: Sequence[Region]) -> str:
        placement, program = self.placement, self.placement.program
        last_use = {buffer: index for index, region in enumerate(regions) for buffer in region.reads}
        returned = {placement.buffer_of(value) for value in program.outputs}
        self._release([value for value in program.inputs if value not in last_use and value not in returned])
        for index, region in enumerate(regions):
            origins = [node.origin for node in region.roots if node.prim.kind is not Kind.VIEW]
            if origins and (place := format_origin(origins[0])):
                self.line(f"# {place}")
            region.emit(self)
            touched = [*region.reads, *(value for root in region.roots for value in root.outputs)]
            dead = (v for v in touched if last_use.get(v, index) == index and v not in returned)
            self._release([value for value in dead if value in self._names])
        outputs = set(program.outputs)
        self.line(f"return [{', '.join(self._output(value, outputs) for value in program.outputs)}]")

        parameters = [self._names[value] for value in program.inputs] + list(program.symbols)
        body = [f"[{', '.join(parameters)}] = arguments", "arguments.clear()"]
        body += [f"{target} = {source}" for source, target in self._preamble.items()]
        return "\n    ".join([f"def {name}(arguments):", *body, *self._lines]) + "\n"

    def _release(self, buffers: Sequence[Value]) -> None:
        if buffers:
            self.line(f"del {', '.join(map(self.name, buffers))}")

    def _output(self, value: Value, outputs: set[Value]) -> str:
        buffer = self.placement.buffer_of(value)
        if buffer is value or buffer not in outputs:
            return self.operand(value)
        # The buffer is saved for backward too. A shared version counter makes a write to it an error.
        shape, strides, _ = map(self.literal, self.placement.views[value][1])
        return f"{self.name(buffer)}.as_strided({shape}, {strides}).detach()"
