"""Splits a program into a forward pass and, on demand, its backward passes."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.autodiff.budget import within_budget
from fusionbackend.lowering.autodiff.gradient_buffers import gradient_buffers, own_buffer
from fusionbackend.lowering.autodiff.saving import SavingPolicy, choose_saved, implied_masks
from fusionbackend.lowering.autodiff.vjp import Adjoint, Way, differentiate
from fusionbackend.lowering.ir import Builder, Node, Program, Value, live_nodes
from fusionbackend.lowering.ir.matching import base_of
from fusionbackend.lowering.ir.rewriting import Copier
from fusionbackend.lowering.symbolic.sizes import Shape
from fusionbackend.lowering.symbolic.strides import densified


@dataclass(frozen=True)
class Border:
    """What the caller of a program gives and expects."""

    input_strides: Sequence[Shape]
    needs_gradient: Sequence[bool]
    result_strides: Sequence[Shape]
    # Positions of tensors that may be overwritten before backward, which never relies on their memory.
    volatile_inputs: Collection[int] = ()
    volatile_results: Collection[int] = ()
    # The share of the usual saved bytes that forward may save.
    memory_budget: float = 1.0


class Passes:
    """Gradients come from `source`. Values come from a copy without the nodes that only steer gradients.

    Choose the `saved` values before asking for a pass.
    """

    def __init__(self, source: Program, border: Border) -> None:
        self.source, self.border = source, border
        # Those of backward, which is told the sizes that forward has found.
        self.symbols = source.symbols + source.found_symbols
        self.sources = [value for value, needed in zip(source.inputs, border.needs_gradient) if needed]
        copier = Copier(Builder(values_only=True))
        copier.add_inputs(source.inputs)
        for node in source.nodes:
            copier.add(node)
            if node.prim is P.equate:
                copier.values[node.inputs[1]] = copier.values[node.output]
        self.builder, self.simplified = copier.builder, copier.values
        self._results = [self.simplified[value] for value in source.outputs]
        self._outputs = list(map(own_buffer, self._results, border.result_strides))
        self._volatile = {self.builder.inputs[position] for position in border.volatile_inputs}
        # Numbers name the values in another process too.
        self._numbered = [*self.builder.inputs, *(x for node in self.builder.nodes for x in node.outputs)]
        self.saved: list[Value] = []
        # Backward computes these first, and then treats them as saved.
        self._restored: list[Value] = []
        # Masks that backward reads off a saved value instead.
        self._implied: dict[Value, Value] = {}

    def save_cheapest(
        self,
        differentiable: Sequence[int],
        stored_by: Callable[[Program], Collection[Value]],
        time_of: Callable[[Node], float],
    ) -> None:
        """Enough for cotangents of any of these results, and for second derivatives.

        `stored_by` tells what gets a buffer anyway.
        """
        needed = list(self._adjoint(differentiable, Way.SHORT | Way.LONG).residuals.values())
        stored = stored_by(self.builder.finish(self._outputs, self.source.symbols))
        nodes = live_nodes(self.builder.nodes, self._results + needed)
        self.saved = choose_saved(needed, SavingPolicy(nodes, stored, self._volatile))
        if self.border.memory_budget < 1:
            self.saved, self._restored = within_budget(self.saved, needed, self.border.memory_budget, time_of)
        self._imply(implied_masks(self.saved, nodes))

    @property
    def saved_numbers(self) -> list[list[int]]:
        numbers = {value: number for number, value in enumerate(self._numbered)}
        lists = self.saved, self._restored, self._implied, self._implied.values()
        return [[numbers[value] for value in each] for each in lists]

    def save_numbered(self, numbers: Sequence[Sequence[int]]) -> None:
        self.saved, self._restored, masks, results = ([self._numbered[x] for x in each] for each in numbers)
        self._imply(dict(zip(masks, results)))

    def _imply(self, implied: dict[Value, Value]) -> None:
        self._implied, instead = implied, {}
        for mask, result in implied.items():
            assert mask.node
            self.builder.enter(mask.node)
            instead[mask] = P.le(result, mask.node.inputs[1])
        self.saved = [value for value in self.saved if value not in implied]
        self.simplified = {value: instead.get(copy, copy) for value, copy in self.simplified.items()}

    def forward(self) -> Program:
        """It returns the results and then the saved values."""
        volatile = self._volatile | {base_of(self._results[i]) for i in self.border.volatile_results}
        kept = [own_buffer(x) if x in volatile or x.made_by(P.narrow) else x for x in self.saved]
        return self.builder.finish(self._outputs + kept, self.source.symbols)

    def backward(self, seeded: Sequence[int], wanted: Collection[int]) -> tuple[Program, list[int]]:
        """The pass from saved values and the `seeded` results' cotangents to the `wanted` inputs' gradients.

        Also returns the input behind each of its outputs. Equal gradients share no memory, since autograd
        may keep a view of each as some parameter's `.grad`.
        """
        adjoint = self._adjoint(seeded, Way.SHORT)
        copier = Copier(Builder(values_only=True))
        copier.add_inputs([*self.saved, *adjoint.program.inputs[: len(seeded)]])
        self._restore(copier)
        for node in adjoint.program.nodes:
            # A forward value that was not saved is computed again just before its first use.
            copier.values.update(
                (x, copier[adjoint.residuals[x]]) for x in node.inputs if x not in copier.values
            )
            copier.add(node)
        gradients = {x: adjoint.residuals.get(g, g) for x, g in zip(adjoint.reached, adjoint.program.outputs)}
        inputs, strides = self.source.inputs, self.border.input_strides
        positions = [i for i, value in enumerate(inputs) if value in gradients and i in wanted]
        # Autograd keeps a gradient without copying it only if it is laid out like its tensor.
        outputs = [(copier[gradients[inputs[i]]], densified(inputs[i].shape, strides[i])) for i in positions]
        return copier.builder.finish(gradient_buffers(outputs), self.symbols), positions

    def from_inputs(self, program: Program) -> Program:
        """A program that reads only saved values of backward's inputs, as one that takes forward's."""
        copier = Copier(Builder(values_only=True))
        copier.add_inputs(self.builder.inputs)
        inner, read = Copier(copier.builder), {x for node in program.nodes for x in node.inputs}
        inner.values.update((x, copier[value]) for x, value in zip(program.inputs, self.saved) if x in read)
        return copier.builder.finish([inner[x] for x in program.outputs], self.source.symbols)

    def _restore(self, copier: Copier) -> None:
        """Without a copy, what follows from a value would be shared with this first run, and stay alive."""
        first = Copier(copier.builder)
        first.values.update(copier.values)
        restored = {x: first[x] for x in self._restored}
        copier.values.update((x, new if x.type.opaque else own_buffer(new)) for x, new in restored.items())

    def _adjoint(self, seeded: Sequence[int], way: Way) -> Adjoint:
        results = [self.source.outputs[i] for i in seeded]
        return differentiate(self.source, self.sources, results, self.simplified, way)
