"""Splits a lowered subgraph into a forward pass and, on demand, its backward passes."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.autodiff.gradient_buffers import gradient_buffers, own_buffer
from fusionbackend.lowering.autodiff.saving import choose_saved
from fusionbackend.lowering.autodiff.second_derivatives import gradient_program
from fusionbackend.lowering.autodiff.vjp import active_values, differentiate, reaching
from fusionbackend.lowering.frontend.subgraph import Lowered
from fusionbackend.lowering.ir import Builder, Node, Program, Value, live_nodes, rewrite
from fusionbackend.lowering.symbolic.sizes import Shape
from fusionbackend.lowering.symbolic.strides import densified
from fusionbackend.lowering.transforms.accumulation import accumulate_in_place
from fusionbackend.lowering.transforms.chunked_loss import chunk_losses
from fusionbackend.lowering.transforms.siblings import merge_siblings
from fusionbackend.lowering.unsupported import Unsupported

# Tells which values a program's executors would write to memory, given its inputs' strides.
StoredValues = Callable[[Program, Sequence[Shape]], Collection[Value]]


class Rewrites(NamedTuple):
    """The rewrites of matmuls that suit the executors."""

    merge: bool
    chunk: bool


class Passes:
    """`forward` returns the subgraph's results and then the values saved for backward.

    `volatile_inputs` and `volatile_results` are the positions of tensors that may be overwritten
    after the subgraph has run. Backward never relies on their memory. `saved_numbers`, from an earlier
    instance for the same subgraph, makes this one save the same values.
    """

    def __init__(
        self,
        lowered: Lowered,
        stored_values: StoredValues,
        rewrites: Rewrites,
        volatile_inputs: Collection[int] = (),
        volatile_results: Collection[int] = (),
        saved_numbers: Sequence[int] | None = None,
    ) -> None:
        self._lowered = lowered
        source = lowered.program
        if not lowered.is_backward:
            source = merge_siblings(source, self._needing_gradients(source)) if rewrites.merge else source
            source = chunk_losses(source) if rewrites.chunk else source
        self._source = source
        self._sources = self._needing_gradients(source)
        # Merged matmuls seem to connect more than they do, so gradient paths are read off the original.
        active = active_values(lowered.program.nodes, self._needing_gradients(lowered.program))
        hidden = {write.result for write in lowered.write_backs if not write.with_grad}
        self.differentiable = [
            position
            for position, value in enumerate(lowered.program.outputs)
            if value in active and position not in hidden
        ]

        builder = self._builder = Builder(values_only=True)
        self._simplified = {value: builder.input(value.type) for value in source.inputs}
        for node in source.nodes:
            builder.replay(node, self._simplified)
            if node.prim is P.equate:
                self._simplified[node.inputs[1]] = self._simplified[node.output]
        results = [self._simplified[value] for value in source.outputs]
        outputs = [own_buffer(value, strides) for value, strides in zip(results, lowered.result_strides)]

        self._saved: list[Value] = []
        every = [*builder.inputs, *(value for node in builder.nodes for value in node.outputs)]
        written = {write.input for write in lowered.write_backs}
        volatile = {builder.inputs[position] for position in (*volatile_inputs, *written)}
        if saved_numbers is not None:
            self._saved = [every[number] for number in saved_numbers]
        elif self.differentiable:
            seeded = [source.outputs[position] for position in self.differentiable]
            needed = list(differentiate(source, self._sources, seeded, self._simplified).residuals.values())
            stored = stored_values(
                builder.finish(outputs, source.symbols), [m.strides for m in lowered.inputs]
            )
            self._saved = choose_saved(live_nodes(builder.nodes, results + needed), needed, stored, volatile)
        numbers = {value: number for number, value in enumerate(every)}
        self.saved_numbers = [numbers[value] for value in self._saved]
        volatile.update(_base_of(results[position]) for position in volatile_results)
        outputs += [
            own_buffer(value) if value in volatile or value.made_by(P.narrow) else value
            for value in self._saved
        ]
        self.forward = _with_copies_hoisted(builder.finish(outputs, source.symbols))
        if any(node.prim is P.uninitialised for node in self.forward.nodes):
            raise Unsupported("a second derivative needs a value that forward does not save")

    def _needing_gradients(self, program: Program) -> list[Value]:
        return [value for value, meta in zip(program.inputs, self._lowered.inputs) if meta.requires_grad]

    def _reached(self, seeded: Sequence[int]) -> set[Value]:
        original = self._lowered.program
        reached = reaching(original.nodes, [original.outputs[i] for i in seeded])
        return {value for value, before in zip(self._source.inputs, original.inputs) if before in reached}

    def differentiable_backward(self, seeded: Sequence[int]) -> tuple[Program, list[int]]:
        """See `gradient_program`. Also returns the position of the input behind each gradient."""
        source = self._source
        results, wanted = [source.outputs[i] for i in seeded], self._reached(seeded)
        program, reached = gradient_program(
            source, self._sources, results, self._simplified, self._builder, self._saved, wanted
        )
        positions = {value: position for position, value in enumerate(source.inputs)}
        return program, [positions[value] for value in reached]

    def backward(self, seeded: Sequence[int]) -> tuple[Program, list[int | None]]:
        """The pass for cotangents of the `seeded` results, and where its outputs hold each input's gradient.

        It takes the saved values and then the cotangents. Equal gradients share no memory, since autograd
        may keep a view of each as some parameter's `.grad`.
        """
        source, reached = self._source, self._reached(seeded)
        adjoint = differentiate(source, self._sources, [source.outputs[i] for i in seeded], self._simplified)
        builder = Builder(values_only=True)
        values = {value: builder.input(value.type) for value in self._saved}
        values.update((value, builder.input(value.type)) for value in adjoint.program.inputs[: len(seeded)])
        for node in adjoint.program.nodes:
            for operand in node.inputs:
                if operand not in values:
                    values[operand] = _recompute(adjoint.residuals[operand], builder, values)
            builder.replay(node, values)

        gradients = {x: values[g] for x, g in zip(adjoint.reached, adjoint.program.outputs) if x in reached}
        # Autograd keeps a gradient without copying it only if it is laid out like its tensor.
        outputs = {
            value: (gradients[value], densified(value.shape, meta.strides))
            for value, meta in zip(source.inputs, self._lowered.inputs)
            if value in gradients
        }
        places = {value: place for place, value in enumerate(outputs)}
        program = builder.finish(gradient_buffers(list(outputs.values())), source.symbols)
        return _with_copies_hoisted(accumulate_in_place(program)), list(map(places.get, source.inputs))


def without_gradients(program: Program) -> Program:
    """The program less the nodes that only steer gradients."""
    return rewrite(program, lambda node, operands: None)


def _base_of(value: Value) -> Value:
    while value.node and isinstance(value.node.prim, P.View):
        value = value.node.inputs[0]
    return value


def _recompute(wanted: Value, builder: Builder, values: dict[Value, Value]) -> Value:
    """Replay the forward nodes between the saved values and `wanted`, just before its first use."""
    pending = [wanted]
    while pending:
        value = pending[-1]
        if value in values:
            pending.pop()
            continue
        assert value.node, "backward needs an input that forward did not save"
        missing = [operand for operand in value.node.inputs if operand not in values]
        if missing:
            pending += reversed(missing)
        else:
            builder.replay(value.node, values)
    return values[wanted]


def _with_copies_hoisted(program: Program) -> Program:
    """Put each output's copy right after its source, where it can join the kernel that makes it."""
    copies: dict[Node | None, list[Node]] = {}
    for node in program.nodes:
        if node.prim is P.copy:
            copies.setdefault(node.inputs[0].node, []).append(node)
    nodes = list(copies.get(None, ()))
    for node in program.nodes:
        if node.prim is not P.copy:
            nodes += [node, *copies.get(node, ())]
    return Program(program.inputs, nodes, program.outputs, program.symbols)
