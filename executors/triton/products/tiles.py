"""The tiles of generated matmuls. None affects results."""

from typing import NamedTuple

import torch

from fusionbackend.executors.triton.codegen.body import Domain
from fusionbackend.executors.triton.codegen.schedule import Schedule, clamp, column_block_for, power_of_two
from fusionbackend.lowering.symbolic.sizes import hint

_REGISTERS = 1 << 16


class Tile(NamedTuple):
    rows: int
    columns: int
    # How many terms of its sums a step takes.
    depth: int
    warps: int
    stages: int
    # How many programs share a processor.
    at_once: int = 1

    @property
    def registers(self) -> int | None:
        return _REGISTERS // (32 * self.warps * self.at_once) if self.at_once > 1 else None


# Measured on an H100. The other tiles follow from that card's shared memory and registers.
LARGE = Tile(128, 256, 64, warps=8, stages=3)
# These multiply more slowly, but one program keeps the tensor cores busy during the other's epilogue.
PAIRED = LARGE._replace(columns=128, at_once=2)
# A float32 factor is held as three narrow pieces beside itself.
_WIDE = LARGE._replace(columns=128, depth=32)
# Triton gives half of the stages to loads of indices that change with each step.
STAGES_FOR_PICKING = 5
# The registers cannot hold a whole tile of each operand of the epilogue beside the sums.
PARTS = 4
# Tiles are taken in bands of this many rows of them, so that their operands stay in the cache.
BAND = 8
# The least side of a product on tensor cores.
FEW_ROWS = 16
# The terms of a product that is added to a large tile in one step.
MOST_SHORT_TERMS = 128
# Partial sums that a later kernel adds up without a loop.
_MOST_PARTS = 16


def _at_most(limit: int) -> int:
    """The largest power of two up to `limit`, or 1."""
    return power_of_two(limit // 2 + 1)


def for_groups(dtype: torch.dtype) -> Tile:
    return _WIDE if dtype is torch.float32 else LARGE


def short_depth(terms: int) -> int:
    return max(power_of_two(terms), FEW_ROWS)


def for_few_rows(columns: int, processors: int) -> Tile:
    width = clamp(_at_most(columns // processors), 16, 64)
    return Tile(FEW_ROWS, width, 128 if width == 64 else 256, warps=min(width // 8, 4), stages=5)


def for_thin(columns: int) -> Tile:
    width = clamp(power_of_two(columns), 16, 64)
    return Tile(64, width, 64, warps=4, stages=4 if width == 16 else 3)


def thin_parts(rows: int, terms: int, columns: int, processors: int) -> int:
    """Into how many parts to cut the sums of a thin product, so that it fills the card."""
    tile = for_thin(columns)
    count = -(-rows // tile.rows) * -(-columns // tile.columns)
    # With more, shared memory would leave some programs for a second round.
    at_once = processors * (2 if tile.columns == 64 else 3)
    return clamp(min(at_once // count, terms // 256), 1, _MOST_PARTS)


def for_vectors(domain: Domain, weights: int, processors: int) -> Schedule:
    """A program holds some whole rows of each of the weights."""
    width = power_of_two(hint(domain.columns))
    height = _at_most(min(16384 // (weights * width), hint(domain.rows) // (2 * processors)))
    return Schedule(domain, height, width, warps=clamp(width // 256, 2, 16))


def for_depthwise(channels: int, per_thread: int) -> Tile:
    """Its rows are runs of results, and each thread takes some channels of one run."""
    width = column_block_for(channels, 32)
    return Tile(128 * per_thread // width, width, depth=1, warps=4, stages=1)
