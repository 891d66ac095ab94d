"""The loops of dense matmuls: a persistent one for large tiles, and one for few rows."""

import contextlib
from collections.abc import Sequence

from fusionbackend.executors.triton.codegen.source import KernelSource
from fusionbackend.executors.triton.codegen.terms import ROW
from fusionbackend.executors.triton.products import tiles
from fusionbackend.executors.triton.products.epilogue import SUMS, Epilogue
from fusionbackend.executors.triton.products.persistent import TilePrinter
from fusionbackend.executors.triton.products.skeleton import SkeletonPrinter
from fusionbackend.executors.triton.products.tiles import BAND, PARTS
from fusionbackend.lowering.symbolic.arithmetic import ceil_div
from fusionbackend.lowering.symbolic.sizes import Size, hint


def print_persistent(name: str, body: Epilogue, processors: int) -> KernelSource:
    """A program goes through its share of the tiles, and finishes each by the epilogue."""
    printer, (product, *short), rows = TilePrinter(body), body.products, body.domain.rows
    (height, width, depth, *_), line = body.tile, printer.line
    down, across = ceil_div(rows, height), printer.across
    left = printer.described(product.left, ("top", "start"), (height, depth))
    right = printer.described(product.right, ("start", "side"), (depth, width))
    in_each_part = []
    for update in short:
        terms = tiles.short_depth(hint(update.left.layout.shape[1]))
        short_left = printer.described(update.left, ("top", "0"), (height, terms))
        at = ("0", f"side + part * {width // PARTS}")
        short_right = printer.described(update.right, at, (terms, width // PARTS))
        in_each_part.append(f"{SUMS[1]} = fb.dot(short_left, {short_right})")
    line(f"down, across = {printer.index(down)}, {printer.index(across)}")
    line(f"first, end = tl.program_id(0), {printer.index(rows)}")
    with printer.tiles_up_to("down * across"):
        line(f"band = tile // ({BAND} * across) * {BAND}")
        line(f"height = tl.minimum(down - band, {BAND})")
        line(f"top = (band + tile % height) * {height}")
        with printer.tile_at(f"tile % ({BAND} * across) // height", in_each_part):
            with printer.loop(f"range(0, {printer.index(product.left.layout.shape[1])}, {depth})"):
                line(f"whole = fb.dot_onto({left}, {right}, whole)")
            if short:
                line(f"short_left = {short_left}")
    return printer.spread_over(name, down * across, processors)


def print_few_rows(name: str, bodies: Sequence[Epilogue], processors: int) -> KernelSource:
    """A program takes all rows and a few columns of one product, so that every processor reads a weight."""
    tile = tiles.for_few_rows(sum(hint(body.domain.columns) for body in bodies), processors)
    printer = SkeletonPrinter(bodies[0], tile)
    printer.line("program = tl.program_id(0).to(INDEX)")
    first: Size = 0
    for body in bodies:
        end = first + ceil_div(body.domain.columns, tile.columns)
        is_own = f"if (program >= {printer.index(first)}) & (program < {printer.index(end)})"
        with printer.block(is_own) if len(bodies) > 1 else contextlib.nullcontext():
            printer.turn_to(body)
            printer.line(f"side = (program - {printer.grouped(first)}) * {tile.columns}")
            _print_narrow_tile(printer, body)
        first = end
    return printer.finished(name, first)


def _print_narrow_tile(printer: SkeletonPrinter, body: Epilogue) -> None:
    (product,), (rows, columns), tile = body.products, body.domain, printer.tile
    terms = product.left.layout.shape[1]
    printer.start_rows("0", printer.index(rows))
    across = printer.span("side", tile.columns, axis=1)
    printer.start_sums()
    with printer.loop(f"range(0, {printer.index(terms)}, {tile.depth})"):
        along, down = printer.span("start", tile.depth, axis=1), printer.span("start", tile.depth, axis=0)
        left = printer.loaded(
            product.left, (ROW, along), ["row_mask", *printer.below(along, terms, tile.depth)]
        )
        inside = [*printer.below(down, terms, tile.depth), *printer.below(across, columns, tile.columns)]
        printer.line(
            f"whole = fb.dot_onto({left}, {printer.loaded(product.right, (down, across), inside)}, whole)"
        )
    printer.print_epilogue(1)
