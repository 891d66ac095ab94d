"""Ops that torch's own decompositions reduce to ones with a lowering.

A decomposition is written for values. An op is listed only if its gradient is eager's too.
"""

from fusionbackend.lowering.aten.registry import aten

DECOMPOSED = frozenset(
    [
        aten.eye.default,
        aten.eye.m,
        aten.linspace.default,
        aten.pixel_shuffle.default,
        aten.pixel_unshuffle.default,
    ]
)
