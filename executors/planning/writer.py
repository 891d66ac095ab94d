"""Collects the statements that regions emit into a plan."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from fusionbackend.executors.interface import Region
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.runtime.plan import RUNTIME_NAMES, Buffer, Plan, Step
from fusionbackend.executors.work import work_of
from fusionbackend.lowering.ir import Kind, Node, Value
from fusionbackend.lowering.ir.printer import format_origin
from fusionbackend.lowering.prims import Strided
from fusionbackend.lowering.symbolic.sizes import Atom, Expr, Shape, Size, as_atom, render
from fusionbackend.lowering.symbolic.strides import extent, is_dense

_TINY_BYTES, _VECTOR_BYTES = 4096, 16


class Attempt(NamedTuple):
    """A launch that another executor may have to take over."""

    region: Region
    results: Sequence[Value]


class FunctionWriter:
    def __init__(self, placement: Placement, regions: Sequence[Region]) -> None:
        self.placement = placement
        self.attempts: list[Attempt] = []
        # What each region has put in a buffer.
        self.results: list[list[Value]] = []
        self._regions = regions
        program = placement.program
        self._last_reader = {buffer: index for index, region in enumerate(regions) for buffer in region.reads}
        self._returned = {placement.buffer_of(value) for value in program.outputs}
        self.symbols = program.symbols + program.found_symbols
        self._unfound = set(program.found_symbols)
        # Once a step has found a size, what is worked out from sizes follows that step.
        self._finder: Step | None = None
        self._late: dict[str, str] = {}
        self._steps: list[Step] = []
        self._preamble: dict[str, str] = {}
        self._names = {value: f"a{index}" for index, value in enumerate(program.inputs)}
        # How each variable's tensor was made. A value that takes its memory over may see it otherwise.
        self._buffers = {
            name: Buffer(value.shape, strides, value.dtype)
            for value, name in self._names.items()
            if (strides := placement.buffers[value]) is not None
        }
        self._reshaped: set[Value] = set()
        self._taken: set[Value] = set()
        # For the values that share an allocation, the element at which each starts.
        self._starts: dict[Value, int] = {}
        self._objects: dict[str, Any] = {}
        self._sums: dict[Atom, str] = {}
        self._bound: dict[Any, str] = {}
        devices = (value.device for value in placement.buffers)
        self.gpu = next((device for device in devices if device.type == "cuda"), None)

    def line(self, text: str) -> None:
        self._steps[-1].lines.append(text)

    def once(self, source: str, stem: str) -> str:
        """The name of a value that is worked out once in each call, as early as it can be."""
        if self._finder is None or source in self._preamble:
            return self._preamble.setdefault(source, f"{stem}_{len(self._preamble)}")
        if source not in self._late:
            self._late[source] = f"late_{stem}_{len(self._late)}"
            self._finder.lines.append(f"{self._late[source]} = {source}")
        return self._late[source]

    def find(self, size: Size, source: str) -> None:
        """Give a new symbol the value of `source`, or else check that the size has it."""
        atom, self._finder = as_atom(size), self._steps[-1]
        if atom and atom.text in self._unfound:
            self._unfound.remove(atom.text)
            self.line(f"{atom.text} = {source}")
            fault = None if atom.low is None else f"{atom.text} < {self.literal(atom.low)}"
            message = f"Runtime assertion failed for expression {atom.text} >= {atom.low}"
        else:
            fault, message = (
                f"{source} != {self.literal(size)}",
                f"Runtime assertion failed: a size is not {size}",
            )
        if fault:
            self.line(f"if {fault}: raise RuntimeError({message!r})")

    def bind(self, target: Any, stem: str) -> str:
        """The name under which the function sees an object, which must be one that pickle can store."""
        if target not in self._bound:
            is_taken = stem in self._objects or stem in RUNTIME_NAMES
            self._bound[target] = f"{stem}_{len(self._bound)}" if is_taken else stem
            self._objects[self._bound[target]] = target
        return self._bound[target]

    def literal(self, value: Any) -> str:
        """Source for a size, a setting or a tuple of them."""
        if isinstance(value, tuple):
            return f"({', '.join(map(self.literal, value))}{',' * (len(value) == 1)})"
        if isinstance(value, Expr):
            source = render(value, self._atom)
            return source if source.isidentifier() else self.once(source, "size")
        if isinstance(value, torch.device):
            return self.once(f"torch.device({str(value)!r})", value.type)
        if isinstance(value, float):
            return repr(value) if value - value == 0 else f"float('{value}')"
        if value is None or isinstance(value, int | str | torch.dtype | torch.layout | torch.memory_format):
            return repr(value)
        return self.bind(value, "data")

    def _atom(self, atom: Atom) -> str:
        """Sums share their halves, which are therefore worked out once."""
        if atom.op == "+" and atom not in self._sums:
            self._sums[atom] = self.once(" + ".join(map(self.literal, atom.args)), "size")
        return self._sums.get(atom, atom.text)

    def name(self, buffer: Value) -> str:
        """A tensor that starts at the buffer's address. For one of its shape too, use `operand`."""
        if buffer in self._starts:
            return self.view(buffer, Strided(buffer.shape, self._strides(buffer)))
        return self._variable(buffer)

    def _variable(self, buffer: Value) -> str:
        return self._names.setdefault(buffer, f"t{len(self._names)}")

    def address(self, buffer: Value) -> tuple[str, int]:
        """A variable, and how many bytes into its tensor the buffer starts."""
        return self._variable(buffer), self._starts.get(buffer, 0) * buffer.dtype.itemsize

    def view(self, buffer: Value, layout: Strided) -> str:
        layout = layout._replace(offset=layout.offset + self._starts.get(buffer, 0))
        return f"view({self._variable(buffer)}, {', '.join(map(self.literal, layout))})"

    def operand(self, value: Value) -> str:
        """Source for a tensor that is a buffer or a view of one."""
        if value in self._reshaped:
            return self.view(value, Strided(value.shape, self._strides(value)))
        is_buffer = value in self.placement.buffers
        return self.name(value) if is_buffer else self.view(*self.placement.views[value])

    def allocate(self, buffer: Value, layout: Strided | None = None) -> str:
        """`layout` is for an opaque value, which has none in the plan."""
        shape, strides, _ = layout or Strided(buffer.shape, self._strides(buffer))
        name, arguments = self.name(buffer), f"{self.literal(shape)}, {self.literal(strides)}"
        if buffer.device == self.gpu:
            call = f"empty_on_gpu({arguments}, {buffer.dtype})"
        else:
            options = f"dtype={buffer.dtype}, device={self.literal(buffer.device)}"
            call = f"torch.empty_strided({arguments}, {options})"
        self._buffers[name] = Buffer(shape, strides, buffer.dtype)
        self._steps[-1].allocations[name] = f"{name} = {call}"
        return name

    def allocate_together(self, buffers: Iterable[Value]) -> None:
        """Tiny temporaries of one dtype share an allocation, since each would cost the host microseconds."""
        lengths: dict[torch.dtype, dict[Value, int]] = {}
        for buffer in buffers:
            size = extent(buffer.shape, self._strides(buffer)) * buffer.dtype.itemsize
            if isinstance(size, int) and size <= _TINY_BYTES and buffer not in self._returned:
                aligned = size + -size % _VECTOR_BYTES
                lengths.setdefault(buffer.dtype, {})[buffer] = aligned // buffer.dtype.itemsize
            else:
                self.allocate(buffer)
        for sharers in lengths.values():
            *starts, length = itertools.accumulate(sharers.values(), initial=0)
            name = self.allocate(next(iter(sharers)), Strided((length,), (1,)))
            self._names.update(dict.fromkeys(sharers, name))
            self._starts.update(zip(sharers, starts))
            self._taken.update(sharers)

    def leave_out(self, value: Value) -> str:
        """An opaque result that this call has no use for."""
        name = self.name(value)
        self._steps[-1].allocations[name] = f"{name} = None"
        return name

    def take_over(self, result: Value, source: Value) -> bool:
        """Give `result` the memory of `source`, if that fits and nothing will read it after this step."""
        updates = self.placement.updates
        is_update = updates.get(result) is updates.get(source, source)
        if (source.node is None and not is_update) or source in self._returned or source in self._taken:
            return False
        if source.type.opaque or self._last_reader.get(source, -1) >= len(self._steps):
            return False
        if (source.numel, source.dtype, source.device) != (result.numel, result.dtype, result.device):
            return False
        if not all(is_dense(value.shape, self._strides(value)) for value in (source, result)):
            return False
        name = self.name(source)
        if self._buffers[name][:2] != (result.shape, self._strides(result)):
            if result in self._returned and not is_update:
                return False
            self._reshaped.add(result)
        self._taken.add(source)
        if name not in self._steps[-1].reads:
            self._steps[-1].reads.append(name)
        self._names[result] = name
        return True

    def protect(self, buffer: Value) -> None:
        """Let no other value take its memory over."""
        self._taken.add(buffer)

    def is_alone(self, operand: Value, node: Node) -> bool:
        """Whether no other operand of the node lies in the same buffer."""
        buffer_of = self.placement.buffer_of
        return list(map(buffer_of, node.inputs)).count(buffer_of(operand)) == 1

    def continue_in(self, result: Value, base: Value) -> bool:
        """Take over the memory of `base`, if it then holds the same elements in the same places."""
        lies_alike = self.placement.lies_with(base, self._strides(result))
        return lies_alike and self.take_over(result, self.placement.buffer_of(base))

    def start_from(self, result: Value, base: Value, may_overwrite: bool) -> None:
        """Give `result` the elements of `base`, without a copy if that can be."""
        if not (may_overwrite and self.continue_in(result, base)):
            self.line(f"{self.allocate(result)}.copy_({self.operand(base)})")

    def receive(self, results: Iterable[Value]) -> str:
        """The target of an assignment from a call that allocates its own results."""
        names = []
        for value in results:
            names.append(self.name(value))
            if (strides := self.placement.buffers[value]) is not None:
                self._buffers[names[-1]] = Buffer(value.shape, strides, value.dtype)
        self._steps[-1].returned += names
        return ", ".join(names)

    def stream(self, device: torch.device) -> str:
        return self.once(f"current_stream({device.index})", "stream") if device.type == "cuda" else "None"

    def attempt(
        self,
        region: Region,
        function: Any,
        stem: str,
        arguments: str,
        results: Sequence[Value],
        returned: bool = False,
        catching: type[Exception] = Exception,
    ) -> None:
        """Call `function`, which fills `results` or returns them. If it fails, `rescue` computes them."""
        name = self.bind(function, stem)
        statement = (f"[{self.receive(results)}] = " if returned else "") + f"{name}({arguments})"
        device = results[0].device
        if device.type == "cuda" and device != self.gpu:
            self.line("try:")
            self.line(f"    with torch.cuda.device({device.index}): {statement}")
        else:
            self.line(f"try: {statement}")
        inputs = ", ".join([*map(self.operand, region.reads), *self.symbols])
        call = f"rescue({len(self.attempts)}, {name!r}, error, [{inputs}])"
        kind = "Exception" if catching is Exception else self.bind(catching, catching.__name__)
        targets = (self.name(value) + "[...]" * (value in self._starts) for value in results)
        self.line(f"except {kind} as error: [{', '.join(targets)}] = {call}")
        self.attempts.append(Attempt(region, results))

    def write(self, name: str) -> Plan:
        placement, program = self.placement, self.placement.program
        for region in self._regions:
            self._write_step(region)
        values = set(program.outputs)
        outputs = [(self._output(x, values), self.name(placement.buffer_of(x))) for x in program.outputs]
        alive = {buffer for _, buffer in outputs}
        for step in reversed(self._steps):
            touched = dict.fromkeys([*step.reads, *step.made])
            step.released = [buffer for buffer in touched if buffer not in alive]
            alive.update(touched)
        return Plan(
            name,
            [self._names[value] for value in program.inputs],
            program.symbols,
            [f"{target} = {source}" for source, target in self._preamble.items()],
            self._steps,
            outputs,
            [placement.strides_of(value) for value in program.outputs],
            self._buffers,
            self._objects,
            self.gpu,
            any(node.scope.spares_memory for node in program.nodes),
            program.found_symbols,
            [x.node.origin.module if x.node else "" for x in map(placement.buffer_of, program.outputs)],
        )

    def _write_step(self, region: Region) -> None:
        reads = list(dict.fromkeys(map(self._variable, region.reads)))
        operands = list(map(self.operand, region.reads))
        moved = region.moved_bytes()
        step = Step(region.name, reads, region.executor.picoseconds(region, moved), moved, operands)
        self._steps.append(step)
        origins = [node.origin for node in region.roots if node.prim.kind is not Kind.VIEW]
        if origins and (place := format_origin(origins[0])):
            self.line(f"# {place}")
        region.emit(self)
        self.results.append([x for x in region.writes if x in self._names and not x.type.opaque])
        step.results = list(map(self.operand, self.results[-1]))
        step.work = work_of(region, self.results[-1])
        if region.obstacle:
            step.obstacle = region.obstacle
        elif any(value.device != self.gpu for value in (*region.reads, *(x.output for x in region.roots))):
            step.obstacle = "it uses a value from another device"
        elif step.returned and not region.is_capturable:
            step.obstacle = "its library allocates the results"

    def _strides(self, buffer: Value) -> Shape:
        strides = self.placement.buffers[buffer]
        assert strides is not None
        return strides

    def _output(self, value: Value, outputs: set[Value]) -> str:
        buffer = self.placement.buffer_of(value)
        old = self.placement.updates.get(buffer)
        is_in_place = (
            old and old.shape == buffer.shape == value.shape and self._names[old] == self.name(buffer)
        )
        if old and is_in_place and self.placement.lies_with(value, self._strides(old)):
            return self.name(old)
        if buffer is value or buffer not in outputs:
            return self.operand(value)
        # The buffer is saved for backward too. A shared version counter makes a write to it an error.
        shape, strides, _ = map(self.literal, self.placement.views[value][1])
        return f"{self.name(buffer)}.as_strided({shape}, {strides}).detach()"
