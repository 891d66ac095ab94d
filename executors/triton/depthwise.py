"""Depthwise convolutions of images whose channels lie side by side.

A thread takes a run of neighbouring results, so that each element that it loads serves several of them.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

from fusionbackend.executors.interface import Executor
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.triton.codegen.body import Body, Domain
from fusionbackend.executors.triton.codegen.terms import ROW
from fusionbackend.executors.triton.products import tiles
from fusionbackend.executors.triton.products.matrices import Matrix
from fusionbackend.executors.triton.products.skeleton import Skeleton, SkeletonPrinter
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Node, Value
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION
from fusionbackend.lowering.symbolic.arithmetic import ceil_div, row_major_strides
from fusionbackend.lowering.symbolic.sizes import Shape, depends_on_data, hint

# The weight's gradient keeps a sum for each tap in registers.
_WIDEST = 7
_CHANNELS_LAST = (0, 2, 3, 1)


def _operands_of(node: Node) -> Sequence[Value]:
    """The image and the weight."""
    return node.inputs[:2] if node.prim is P.convolution else node.inputs[1:]


def _pair(setting: tuple[int, ...]) -> tuple[int, ...]:
    return setting * (2 // len(setting))


def is_depthwise(node: Node) -> bool:
    if node.prim not in (P.convolution, P.convolution_backward) or node.output.dtype not in LOW_PRECISION:
        return False
    (x, weight), (steps, paddings, dilations, is_transposed, _, groups) = (
        _operands_of(node),
        node.params["settings"],
    )
    if x.rank != 4 or is_transposed or set(dilations) != {1} or 0 in x.shape or depends_on_data(x.shape):
        return False
    sides = zip(weight.shape[2:], _pair(paddings))
    fits = all(isinstance(side, int) and padding < side <= _WIDEST for side, padding in sides)
    most_step = 1 if node.params.get("operand") == 0 else 2
    return (
        fits
        and max(steps) <= most_step
        and groups > 1
        and weight.shape[:2] == (groups, 1)
        and x.shape[1] == groups
    )


def has_channels_together(node: Node, natural: Mapping[Value, Shape]) -> bool:
    return natural[_operands_of(node)[0]][1] == 1


def as_depthwise(
    node: Node, operands: Sequence[Value], natural: Mapping[Value, Shape], processors: int
) -> Value:
    steps, paddings = map(_pair, node.params["settings"][:2])
    first, shape = P.permute(operands[0], dims=_CHANNELS_LAST), node.output.shape
    if natural[node.inputs[0]][1] != 1:  # A cotangent.
        first = P.copy(first, strides=row_major_strides(first.shape))
    if node.params.get("operand") == 1:
        tile, runs = tiles.for_depthwise(hint(shape[0]), per_thread=2), hint(_domain(first).rows)
        terms = min(-(-runs // tile.rows), max(3 * processors * tile.columns // hint(shape[0]), 1))
        params = {"shape": (terms, *shape[2:], shape[0]), "steps": steps, "paddings": paddings}
        sums = P.depthwise_sums(P.permute(operands[1], dims=_CHANNELS_LAST), first, **params)
        return P.convert(P.permute(P.sum(sums, dims=(0,)), dims=(3, 0, 1, 2)), node.output.dtype)
    weight, *bias = operands[1:] if node.prim is P.convolution else operands[2:]
    if node.prim is P.convolution_backward:
        weight = P.flip(weight, dims=(2, 3))
        paddings = tuple(hint(side) - 1 - padding for side, padding in zip(weight.shape[2:], paddings))
    taps = P.reshape(P.permute(weight, dims=(1, 2, 3, 0)), shape=(*weight.shape[2:], weight.shape[0]))
    taps = P.copy(taps, strides=row_major_strides(taps.shape))
    out = P.depthwise(
        first, taps, shape=tuple(shape[dim] for dim in _CHANNELS_LAST), steps=steps, paddings=paddings
    )
    return P.permute(sum(bias, out), dims=P.inverse_permutation(_CHANNELS_LAST))


def _run(image: Value) -> int:
    """The length that wastes least at the end of a row."""
    return min(range(8, 3, -1), key=lambda length: -hint(image.shape[2]) % length)


def _domain(image: Value) -> Domain:
    """The runs of an image, and its channels."""
    batch, height, width, channels = image.shape
    return Domain(batch * height * ceil_div(width, _run(image)), channels)


class _Printer(SkeletonPrinter):
    """`result` is the convolution's, or its cotangent."""

    def __init__(self, body: Body, node: Node, result: Value, per_thread: int) -> None:
        super().__init__(body, tiles.for_depthwise(hint(result.shape[3]), per_thread))
        self.node, self.result, self.run = node, result, _run(result)
        self.x, self.other, self.out = (Matrix.of(x, body.placement) for x in (*node.inputs, node.output))
        self.across = ceil_div(result.shape[3], self.tile.columns)
        self.line(f"program, across = tl.program_id(0).to(INDEX), {self.index(self.across)}")
        self.channels = self.span(f"program % across * {self.tile.columns}", self.tile.columns, axis=1)
        self.on_channels = self.below(self.channels, result.shape[3], self.tile.columns)

    def start_runs(self, first: str) -> None:
        height, runs = map(self.grouped, (self.result.shape[1], ceil_div(self.result.shape[2], self.run)))
        self.start_rows(first, self.index(self.body.domain.rows))
        self.line(f"image, top = {ROW} // {runs} // {height}, {ROW} // {runs} % {height}")
        self.line(f"left = {ROW} % {runs} * {self.run}")

    def in_run(self, position: int) -> tuple[Sequence[str], Sequence[str]]:
        """The coordinates of one result of each run, and the conditions for it to exist."""
        column = self.fresh(f"left + {position}")
        inside = ["row_mask", *self.below(column, self.result.shape[2], self.run), *self.on_channels]
        return ("image", "top", column, self.channels), inside

    def wide(self, matrix: Matrix, at: Sequence[str], conditions: Sequence[str]) -> str:
        return self.fresh(f"{self.loaded(matrix, at, conditions)}.to(tl.float32)")

    def along_row(self, tap_row: str, taps: int) -> Iterator[tuple[str, int, int]]:
        """Load a row of each run's windows. Gives each element, a result that it serves, and the tap."""
        (down, right), (above, before) = self.node.params["steps"], self.node.params["paddings"]
        height, width = map(self.index, self.x.layout.shape[1:3])
        row = self.fresh(f"top * {down} + {tap_row} - {above}")
        has_row = self.fresh(" & ".join([f"row_mask & ({row} >= 0) & ({row} < {height})", *self.on_channels]))
        for offset in range((self.run - 1) * right + taps):
            column = self.fresh(f"left * {right} + {offset - before}")
            inside = [has_row, f"({column} >= 0)", f"({column} < {width})"]
            element = self.wide(self.x, ("image", row, column, self.channels), inside)
            served = ((position, offset - position * right) for position in range(self.run))
            yield from ((element, position, tap) for position, tap in served if 0 <= tap < taps)


class DepthwiseKernel(Skeleton):
    def __init__(self, executor: Executor, node: Node, placement: Placement) -> None:
        self._result = node.output if node.prim is P.depthwise else node.inputs[1]
        super().__init__(executor, node.prim.name, [node], Body(placement, _domain(self._result)))

    def generate(self, needed: Collection[Value], processors: int) -> None:
        (self._convolve if self.roots[0].prim is P.depthwise else self._add_up)()

    def _convolve(self) -> None:
        printer = _Printer(self.body, self.roots[0], self._result, per_thread=4)
        height, width, _ = map(hint, printer.other.layout.shape)
        printer.start_runs(f"program // across * {printer.tile.rows}")
        for position in range(printer.run):
            printer.start_sums(f"sum{position}")
        with printer.block(f"for tap_row in range({height})"):
            places = (("tap_row", str(tap), printer.channels) for tap in range(width))
            taps = [printer.wide(printer.other, at, printer.on_channels) for at in places]
            for element, position, tap in printer.along_row("tap_row", width):
                printer.line(f"sum{position} = tl.fma({element}, {taps[tap]}, sum{position})")
        for position in range(printer.run):
            printer.stored(printer.out, *printer.in_run(position), f"sum{position}")
        down = ceil_div(self.body.domain.rows, printer.tile.rows)
        self.generated = printer.finished(self.name, down * printer.across)

    def _add_up(self) -> None:
        printer = _Printer(self.body, self.roots[0], self._result, per_thread=2)
        (terms, height, width, _), rows = map(hint, printer.out.layout.shape), printer.tile.rows
        taps = list(itertools.product(range(height), range(width)))
        for row, tap in taps:
            printer.start_sums(f"sum{row}_{tap}")
        end = printer.index(self.body.domain.rows)
        with printer.loop(f"range(program // across * {rows}, {end}, {terms * rows})"):
            printer.start_runs("start")
            results = list(map(printer.in_run, range(printer.run)))
            cotangents = [printer.wide(printer.other, *each) for each in results]
            for row in range(height):
                for element, position, tap in printer.along_row(str(row), width):
                    added = f"tl.fma({element}, {cotangents[position]}, sum{row}_{tap})"
                    if is_partial := printer.below(
                        results[position][0][2], self._result.shape[2], printer.run
                    ):
                        # Past the end of a row the cotangent is zero, but the element may be infinite.
                        added = f"tl.where({is_partial[0]}, {added}, sum{row}_{tap})"
                    printer.line(f"sum{row}_{tap} = {added}")
        for row, tap in taps:
            at = ("(program // across)", str(row), str(tap), printer.channels)
            printer.stored(printer.out, at, printer.on_channels, f"tl.sum(sum{row}_{tap}, 0, keep_dims=True)")
        self.generated = printer.finished(self.name, terms * printer.across)
