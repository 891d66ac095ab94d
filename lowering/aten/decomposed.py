"""Ops that torch's own decompositions reduce to ones with a lowering.

A decomposition is written for values. An op is listed only if its gradient is eager's too.
"""

from fusionbackend.lowering.aten.registry import aten

_RANGE_FORMS = ("default", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")

DECOMPOSED = frozenset(
    [
        aten._chunk_cat.default,
        aten._softmax_backward_data.default,
        aten._unsafe_masked_index.default,
        aten._unsafe_masked_index_put_accumulate.default,
        aten.affine_grid_generator.default,
        aten.block_diag.default,
        aten.col2im.default,
        aten.count_nonzero.default,
        aten.count_nonzero.dim_IntList,
        aten.diag_embed.default,
        aten.eye.default,
        aten.eye.m,
        aten.heaviside.default,
        aten.im2col.default,
        aten.linalg_cross.default,
        *(getattr(packet, form) for packet in (aten.linspace, aten.logspace) for form in _RANGE_FORMS),
        aten.pixel_shuffle.default,
        aten.pixel_unshuffle.default,
        aten.mvlgamma.default,
        aten.rot90.default,
        aten.trace.default,
    ]
)
