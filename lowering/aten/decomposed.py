"""Ops that torch's own decompositions reduce to ones with a lowering.

A decomposition is written for values. An op is listed only if its gradient is eager's too.
"""

from fusionbackend.lowering.aten.registry import aten

DECOMPOSED = frozenset(
    [
        aten.block_diag.default,
        aten.count_nonzero.default,
        aten.count_nonzero.dim_IntList,
        aten.diag_embed.default,
        aten.eye.default,
        aten.eye.m,
        aten.heaviside.default,
        aten.im2col.default,
        aten.linalg_cross.default,
        aten.linspace.default,
        aten.logspace.default,
        aten.pixel_shuffle.default,
        aten.pixel_unshuffle.default,
        aten.mvlgamma.default,
        aten.rot90.default,
        aten.trace.default,
    ]
)
