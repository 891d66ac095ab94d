"""Cuts the programs of a `scored_attention` out of the program around it, and derives their gradient."""

from collections.abc import Callable, Container
from typing import Any

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.autodiff.vjp import differentiate
from fusionbackend.lowering.ir import Builder, Copier, Kind, Program, Value
from fusionbackend.lowering.transforms.attention.regions import PairwiseRegion, first_along


class _Core:
    """The pointwise nodes that gradients pass, with every operand stretched to the shape of the scores.

    Its derivative then needs no sums, and is one more pointwise program.
    """

    def __init__(
        self, products: Value, scores: Value, dependent: Container[Value], is_active: Callable[[Value], bool]
    ) -> None:
        self._dependent, self._is_active, self._shape = dependent, is_active, products.shape
        self._builder = Builder()
        # The core's input for each value that it starts from.
        self.inputs = {products: self._builder.input(products.type)}
        self._copies = dict(self.inputs)
        self.program = self._builder.finish([self._copy(scores)])

    def _copy(self, value: Value) -> Value:
        if value not in self._copies:
            node, type = value.node, value.type.with_shape(self._shape)
            is_pairwise = self._is_active(value) and 1 not in value.shape[2:]
            if (number := P.constant_value(value)) is not None:
                copy = P.full(self._builder, number, type)
            elif node and node.prim is P.broadcast:
                copy = self._copy(node.inputs[0])
            elif node and node.prim.kind is Kind.POINTWISE and (value in self._dependent or is_pairwise):
                copy = node.prim(*map(self._copy, node.inputs), **node.params)
            else:
                copy = self.inputs[value] = self._builder.input(type)
            self._copies[value] = copy
        return self._copies[value]


def cut_programs(
    products: Value,
    results: tuple[Value, Value, Value],
    dependent: Container[Value],
    is_active: Callable[[Value], bool],
    region: PairwiseRegion,
) -> tuple[list[Value], dict[str, Any]]:
    """The tensors that the programs read, and the node's parameters. `results` are those of its `score`."""
    core = _Core(products, results[0], dependent, is_active)
    _, *sides = core.inputs
    candidates = list(filter(is_active, sides))
    sources = [core.inputs[value] for value in (products, *candidates)]
    adjoint = differentiate(core.program, sources, core.program.outputs)
    gradients = dict(zip(adjoint.reached, adjoint.program.outputs))
    learned = [value for value in candidates if core.inputs[value] in gradients]
    fixed = [value for value in (*sides, *results[1:]) if value not in learned]
    read = list(dict.fromkeys([*learned, *region.reads(fixed)]))

    def start(builder: Builder) -> tuple[Copier, Copier]:
        outer, inner = Copier(builder, keeps_origins=False), Copier(builder, keeps_origins=False)
        outer.add_inputs([products, *read])
        inner.inline(core.program, [P.broadcast_to(outer[value], products.shape) for value in core.inputs])
        return outer, inner

    outer, inner = start(Builder())
    score = outer.builder.finish([inner[core.program.outputs[0]], *map(outer.__getitem__, results[1:])])

    builder = Builder()
    cotangent = builder.input(products.type)
    _, inner = start(builder)
    residuals = map(inner.__getitem__, adjoint.residuals.values())
    found = dict(zip(adjoint.reached, Copier(builder).inline(adjoint.program, [cotangent, *residuals])))
    wanted = (found.get(core.inputs[x]) or P.full_like(cotangent, 0) for x in (products, *learned))
    return read, {"score": score, "gradient": builder.finish(wanted), "learned": tuple(range(len(learned)))}


def cut_mask(visible: Value, plain: Value, region: PairwiseRegion) -> tuple[list[Value], Program]:
    """The operands and the program of a `tile_counts`."""
    read = region.reads([visible, plain])
    copier = Copier(Builder(), keeps_origins=False)
    copier.add_inputs(read)
    alike = region.alike_along(visible, plain)
    return read, copier.builder.finish(first_along(copier[x], alike) for x in (visible, plain))
