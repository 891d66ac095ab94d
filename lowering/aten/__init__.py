"""Lowerings from ATen ops to primitives. Importing a module registers its rules."""

from fusionbackend.lowering.aten import (
    activations,
    factories,
    grouped,
    indexing,
    linalg,
    losses,
    masked_writes,
    movement,
    norms,
    pointwise,
    pooling,
    reductions,
    searches,
    segments,
    special,
    views,
)
from fusionbackend.lowering.aten.decomposed import DECOMPOSED
from fusionbackend.lowering.aten.registry import (
    REGISTERED,
    USED_RESULTS,
    VIEWS,
    Call,
    has_lowering,
    lowering_of,
    resolve,
)
