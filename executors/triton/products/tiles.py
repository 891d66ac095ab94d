"""How a generated matmul tiles its work, and whether that beats a library's matmul and a second kernel."""

from collections.abc import Sequence
from typing import NamedTuple

from fusionbackend.executors.triton.products.epilogue import Epilogue
from fusionbackend.executors.triton.products.matrices import Columns

# How many terms of each sum a step takes.
DEPTH = 64
MOST_COLUMNS = 2


class Tiling(NamedTuple):
    rows: int = 128
    # Of all of a kernel's products together.
    columns: int = 256
    warps: int = 8
    stages: int = 3
    # How many programs share a processor.
    programs: int = 1
    # How many columns the epilogue takes at a time.
    part: int = 64
    prefetches: bool = True
    is_flat: bool = True


def is_faster(body: Epilogue, columns: Sequence[Columns], processors: int) -> bool:
    return False


def choose(body: Epilogue, columns: Sequence[Columns], processors: int) -> Tiling | None:
    return Tiling() if is_faster(body, columns, processors) else None
