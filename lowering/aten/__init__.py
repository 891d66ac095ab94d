"""Lowerings from ATen ops to primitives. Importing a module registers its rules."""

from fusionbackend.lowering.aten import (
    activations,
    distances,
    factories,
    flex_parts,
    float8,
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
    sampling,
    searches,
    segments,
    solvers,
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
