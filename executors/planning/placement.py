"""Decides which values get a buffer, and with what strides. All others are computed where they are used."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fusionbackend.executors.interface import Layouts
from fusionbackend.executors.planning import layouts
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Program, Value
from fusionbackend.lowering.ir.dtypes import FLOAT8, LOW_PRECISION
from fusionbackend.lowering.ir.matching import Uses, base_of, chain_to
from fusionbackend.lowering.prims import Strided
from fusionbackend.lowering.symbolic.arithmetic import row_major_strides
from fusionbackend.lowering.symbolic.sizes import Shape, hint, product
from fusionbackend.lowering.symbolic.strides import dense_strides, is_dense, memory_order, same_layout

# The most operations that one buffer's expression may hold. It bounds kernels and recursion depth.
_MOST_WORK = 160
# A shared value is stored once its sources are this many times its own size.
_REREAD_LIMIT = 1.25
# Too slow to repeat for every element of a broadcast.
_SLOW_OPS = {
    *(P.exp, P.exp2, P.expm1, P.log, P.log2, P.log10, P.log1p, P.pow, P.erf, P.erfc, P.uniform),
    *(P.sin, P.cos, P.tan, P.asin, P.acos, P.atan, P.atan2, P.sinh, P.cosh, P.tanh, P.fmod),
    *(P.asinh, P.acosh, P.atanh, P.sigmoid),
}


def unrolled_length(node: Node, strides: Shape) -> int | None:
    """The length of a reduction that is short enough to write out, given its operand's strides."""
    if "dims" not in node.params:
        return None
    source, dims = node.inputs[0], node.params["dims"]
    length = product(source.shape[dim] for dim in dims)
    innermost = [dim for dim in memory_order(source.shape, strides) if source.shape[dim] != 1][-1:]
    limit = 4 if set(innermost) <= set(dims) else 16
    return length if isinstance(length, int) and length <= limit else None


def _widens(node: Node) -> bool:
    """Whether it is a cast whose operand is computed, and takes fewer bytes to store."""
    source = node.inputs[0].node if node.prim is P.convert else None
    is_computed = source is not None and source.prim.kind is Kind.POINTWISE
    return is_computed and node.inputs[0].dtype in LOW_PRECISION and node.output.dtype.itemsize > 2


@dataclass(frozen=True)
class _Expression:
    """What computing a value in place would take."""

    # One token for each operation at each distinct coordinate.
    work: frozenset[int]
    # Bytes read from each buffer.
    sources: dict[Value, int]
    slow: bool


class Placement:
    def __init__(
        self,
        program: Program,
        input_strides: Sequence[Shape | None],
        is_fused: Callable[[Node], bool],
        layouts_of: Callable[[Node], Layouts],
        in_memory: Callable[[Node], Sequence[Value]] = lambda _: (),
    ) -> None:
        self.program = program
        self.natural = layouts.natural_strides(program, input_strides, layouts_of)
        # Strides of the values in memory. An opaque value has none.
        self.buffers: dict[Value, Shape | None] = dict(zip(program.inputs, input_strides))
        # Library operands and outputs that are views of a buffer.
        self.views: dict[Value, tuple[Value, Strided]] = {}
        # The buffers that hold nothing but an input's new value, laid out as the input is.
        self.updates: dict[Value, Value] = {}
        self._is_fused = is_fused
        self._users = Uses(program)
        self._wanted = self._wanted_strides()

        for node in program.nodes:
            if not is_fused(node) and node.prim.kind is not Kind.VIEW and node.prim is not P.copy:
                self._place_call(node, layouts_of(node))
            elif node.prim.kind is Kind.SCATTER:  # It updates its base, or else a copy of it.
                self._place_operand(node.inputs[0], lambda _: True, any_size=True)
                self._require(node.output, self.natural[node.inputs[0]])
            for value in in_memory(node):
                self._place_operand(value, lambda _: True, any_size=True)
        self._place_outputs()
        self._place_fused_values()
        self._place_copies()

    def allow_updates(self, inputs_by_output: Mapping[int, int]) -> None:
        outputs = self.program.outputs
        sharers = Counter(map(self.buffer_of, outputs))
        for output, position in inputs_by_output.items():
            new, old = outputs[output], self.program.inputs[position]
            if self.lies_with(new, self.buffers[old] or ()) and sharers[self.buffer_of(new)] == 1:
                self.updates.update(dict.fromkeys(self._updated_in_turn(self.buffer_of(new)), old))
        # A program rescales only the inputs that it may overwrite.
        rescalings = (node for node in self.program.nodes if node.prim is P.rescale)
        self.updates.update((x.output, x.inputs[0]) for x in rescalings if x.inputs[0].node is None)

    def _updated_in_turn(self, buffer: Value) -> Iterator[Value]:
        """A buffer, and the earlier sums that a matmul or a scatter continues in it."""
        yield buffer
        node = buffer.made_by(P.matmul) or buffer.made_by(P.scatter)
        if node is None:
            return
        for value in node.inputs[2:] if node.prim is P.matmul else node.inputs[:1]:
            is_base = node.prim is P.scatter and self.buffers.get(value) == self.buffers[buffer]
            is_sum = value.made_by(P.matmul) or (is_base and base_of(value, P.copy).made_by(P.add))
            if is_sum and self._users.is_single(value):
                yield from self._updated_in_turn(value)

    def roots(self) -> Iterator[Node]:
        """The nodes that fill a buffer, in order."""
        return (node for node in self.program.nodes if node.output in self.buffers)

    def strides_of(self, value: Value) -> Shape | None:
        return self.buffers[value] if value in self.buffers else self.views[value][1].strides

    def lies_with(self, value: Value, strides: Shape) -> bool:
        """Whether these strides put its elements where its own do."""
        return same_layout(value.shape, self.strides_of(value) or (), strides)

    def buffer_of(self, value: Value) -> Value:
        return value if value in self.buffers else self.views[value][0]

    def unrolled_length(self, node: Node) -> int | None:
        return unrolled_length(node, self.natural[node.inputs[0]])

    def _wanted_strides(self) -> dict[Value, Shape]:
        """The strides with which a value could be an output's buffer, or be read in its user's order."""
        wanted: dict[Value, Shape] = {}
        for node in reversed(self.program.nodes):
            strides = None
            if node.prim is P.copy and node.output.dtype in FLOAT8:
                continue  # The cast turns it, where it has the fewest bytes.
            if node.prim is P.copy and is_dense(node.output.shape, node.params["strides"]):
                strides = node.params["strides"]
            elif node.prim is P.broadcast and (users := self._users[node.output]):
                reader = users[0].output
                if users[0].prim.kind is Kind.POINTWISE:
                    order = memory_order(reader.shape, self.natural[reader])
                    wanted.setdefault(node.inputs[0], dense_strides(node.inputs[0].shape, order))
                elif self._is_looked_up(node.output):
                    wanted.setdefault(node.inputs[0], row_major_strides(node.inputs[0].shape))
            elif node.prim.kind is Kind.POINTWISE and node.output in wanted:
                for operand in node.inputs:
                    wanted.setdefault(operand, wanted[node.output])
            elif node.prim is P.matmul and node.output in wanted and node.inputs[-1].made_by(P.matmul):
                wanted.update(dict.fromkeys(node.inputs[2:], wanted[node.output]))
            elif node.prim.kind is Kind.VIEW and node.output in wanted:
                strides = layouts.strides_of_source(node, wanted[node.output])
            if strides is not None:
                wanted[node.inputs[0]] = strides
        return wanted

    def _is_looked_up(self, value: Value) -> bool:
        """Whether a gather takes rows of some view of it."""
        return any(
            self._is_looked_up(user.output) if user.prim.kind is Kind.VIEW else user.prim is P.gather
            for user in self._users[value]
        )

    def _require(self, value: Value, strides: Shape | None = None) -> None:
        if value in self.buffers:
            return
        assert value.node
        for result in value.node.outputs:
            chosen = strides if result is value and strides is not None else None
            self.buffers[result] = chosen or self._wanted.get(result) or self.natural[result]
        if not self._is_fused(value.node) and value.node.prim.kind is Kind.VIEW:
            self._place_operand(value.node.inputs[0], lambda _: True)

    def _place_outputs(self) -> None:
        """A saved value may be a matmul's result in another shape, once a rewrite has moved its cast."""
        chains = {value: self._chain_to(value) for value in self.program.outputs}
        sharers = Counter(base_of(value, Kind.VIEW, P.copy) for value in chains)
        for value, (base, views) in chains.items():
            is_whole = all(view.prim is P.reshape for view in views) and sharers[base] == 1
            is_view = (
                is_whole and base.made_by(P.matmul) and self.buffers[base] == row_major_strides(base.shape)
            )
            if not (is_view or base.made_by(P.copy)):
                self._require(value)

    def _place_call(self, node: Node, library: Layouts) -> None:
        for position, operand in enumerate(node.inputs):
            if model := library.model_for(node, position):
                self._place_operand(model, lambda _: True)
            if not operand.type.opaque:
                suits = functools.partial(library.suits, node, position)
                preferred = self.strides_of(model) if model else library.preferred(node, position)
                self._place_operand(operand, suits, preferred)
        predicted = library.results(node, [self.strides_of(operand) for operand in node.inputs])
        for position, value in enumerate(node.outputs):
            strides = predicted[position] if predicted else self.natural[value]
            if value in self._wanted and library.can_write(node, Strided(value.shape, self._wanted[value])):
                strides = self._wanted[value]
            self.buffers[value] = None if value.type.opaque else strides

    def _chain_to(self, value: Value) -> tuple[Value, list[Node]]:
        """The nearest buffer or computed value above `value`, and the views in between."""
        return chain_to(value, Kind.VIEW, until=self.buffers)

    def _place_operand(
        self,
        operand: Value,
        suits: Callable[[Strided], bool],
        preferred: Shape | None = None,
        any_size: bool = False,
    ) -> None:
        """Make `operand` a view of a buffer, storing as little as possible."""
        if operand in self.buffers or operand in self.views:
            return
        base, views = self._chain_to(operand)
        if base.made_by(P.copy):
            self._place_copy(base)
        for start, stored in enumerate([base, *(view.output for view in views)]):
            if not (any_size or stored in self.buffers) and hint(stored.numel) > 4 * hint(operand.numel):
                continue
            for strides in self._stride_choices(stored, views[start:], preferred):
                layout = P.viewed(Strided(stored.shape, strides), views[start:])
                if layout and suits(layout):
                    self._require(stored, strides)
                    if stored is not operand:
                        self.views[operand] = (stored, layout)
                    return
        self._require(operand, row_major_strides(operand.shape))

    def _stride_choices(self, value: Value, views: list[Node], preferred: Shape | None) -> list[Shape]:
        if value in self.buffers:
            choices = [self.buffers[value]]
        else:
            contiguous: Shape | None = row_major_strides(views[-1].output.shape if views else value.shape)
            for view in reversed(views):
                preferred, contiguous = (
                    None if strides is None else layouts.strides_of_source(view, strides)
                    for strides in (preferred, contiguous)
                )
            choices = [preferred, self._wanted.get(value), self.natural[value], contiguous]
            choices.append(row_major_strides(value.shape))
        return [strides for strides in choices if strides is not None]

    def _place_fused_values(self) -> None:
        consumers: dict[Value, int] = {}
        stretch: dict[Value, int] = {}
        for node in reversed(self.program.nodes):
            for value in node.outputs:
                users = self._users[value]
                views = [u.output for u in users if u.prim.kind is Kind.VIEW and u.output not in self.buffers]
                consumers[value] = len(users) - len(views) + sum(consumers[view] for view in views)
                stretch[value] = max([hint(value.numel), *(stretch[view] for view in views)])

        expressions: dict[Value, _Expression] = {}
        for node in self.program.nodes:
            if node.output in self.buffers or not (self._is_fused(node) or node.prim.kind is Kind.VIEW):
                continue
            if (repeats := self._repeats(node)) is None:
                self._require(node.output)
            elif node.prim is not P.copy:
                expression = self._expression(node, repeats, expressions)
                value = node.output
                if not self._is_worth_storing(value, expression, consumers[value], stretch[value]):
                    expressions.update(dict.fromkeys(node.outputs, expression))
                elif _widens(node) and node.inputs[0] in expressions:
                    del expressions[node.inputs[0]]
                    self._require(node.inputs[0])
                    expressions[value] = self._expression(node, repeats, expressions)
                else:
                    self._require(value)

    def _repeats(self, node: Node) -> int | None:
        """How many elements of its operand each of its own reads, or None if it needs a buffer."""
        if node.prim in P.WINDOWS:
            widths = (
                -(-width // step) if node.prim is P.window_spread else width
                for width, step, _ in node.params["axes"]
            )
            return None if node.prim is P.largest_tap else math.prod(widths)
        return self.unrolled_length(node) if node.prim.kind is Kind.REDUCTION else 1

    def _expression(self, node: Node, repeats: int, known: dict[Value, _Expression]) -> _Expression:
        work = {id(node)}
        sources: dict[Value, int] = {}
        slow = node.prim in _SLOW_OPS or repeats > 1
        reach = hint(node.output.numel) * repeats
        for position, operand in enumerate(node.inputs):
            part = known.get(operand) or _Expression(
                frozenset([id(operand)]), {operand: operand.likely_bytes}, False
            )
            if node.prim.kind is Kind.POINTWISE:
                work |= part.work
            else:
                work.update(
                    hash((token, id(node), position, i)) for token in part.work for i in range(repeats)
                )
            for source, size in part.sources.items():
                sources[source] = max(sources.get(source, 0), min(size, reach * source.dtype.itemsize))
            slow |= part.slow
        return _Expression(frozenset(work), sources, slow)

    def _is_worth_storing(self, value: Value, expression: _Expression, consumers: int, stretch: int) -> bool:
        assert value.node
        if value.node.prim.kind is Kind.VIEW:
            return len(expression.work) > 2 * _MOST_WORK and self._is_fused(value.node)
        if len(expression.work) > _MOST_WORK or (expression.slow and stretch >= 4 * hint(value.numel)):
            return True
        return consumers > 1 and sum(expression.sources.values()) > _REREAD_LIMIT * value.likely_bytes

    def _place_copies(self) -> None:
        """An output needs no copy if it can be a view of a fresh buffer that no other output has taken."""
        taken = set(self.program.inputs)
        chains = {value: self._chain_to(value) for value in self.program.outputs}
        outputs = {base for base, _ in chains.values()}
        for node in self.program.nodes:
            if node.prim is not P.copy or node.output in self.buffers:
                continue
            value, strides = node.output, node.params["strides"]
            base, views = self._chain_to(node.inputs[0])
            held = self.buffers.get(base)
            layout = None if held is None else P.viewed(Strided(base.shape, held), views)
            whole = layout is not None and base.numel == value.numel and layout.offset == 0
            if (
                layout
                and whole
                and value in outputs
                and base not in taken
                and same_layout(value.shape, layout.strides, strides)
            ):
                taken.add(base)
                self.views[value] = (base, Strided(value.shape, strides))
            else:
                self._place_copy(value)
        for value, (base, views) in chains.items():
            if views:
                layout = P.viewed(Strided(base.shape, self.strides_of(base) or ()), views)
                assert layout
                self.views[value] = (self.buffer_of(base), layout)

    def _place_copy(self, value: Value) -> None:
        assert value.node
        self.buffers[value] = value.node.params["strides"]
        if not self._is_fused(value.node):
            self._place_operand(value.node.inputs[0], lambda _: True)
