"""The primitives. Each is defined in one place, with its shape rule, torch reference and VJP rule."""

from fusionbackend.lowering.prims.attending import attention, attention_backward
from fusionbackend.lowering.prims.indexing import coordinates_along, gather, order, pick, scatter, take_along
from fusionbackend.lowering.prims.linalg import convolution, convolution_backward, matmul
from fusionbackend.lowering.prims.movement import cat, copy, flip, pad, splice, transfer
from fusionbackend.lowering.prims.pointwise import Pointwise, abs, acos, acosh, add, asin, asinh, atan, atan2, atanh, bitwise_and, bitwise_not, bitwise_or, bitwise_xor, ceil, convert, cos, cosh, div, eq, erf, erfc, exp, exp2, exp_below, expm1, floor, fmod, ge, gt, holds_exactly, isnan, le, log, log10, log1p, log2, lt, maximum, minimum, mul, ne, neg, overwrite, pow, reciprocal, revalue, round, rsqrt, sigmoid, sign, sin, sinh, sqrt, stop_gradient, sub, tan, tanh, trunc, trunc_div, where, widen
from fusionbackend.lowering.prims.reductions import amax, amin, cumsum, mean, peak_and_total, softmax_stats, strip_sums, sum, sum_widely
from fusionbackend.lowering.prims.sources import TensorData, constant, constant_value, full, full_like, iota, literal, positions, seed, uniform
from fusionbackend.lowering.prims.views import Strided, View, broadcast, broadcast_shape, broadcast_to, inverse_permutation, move_dims, narrow, permute, replaced, reshape, transpose
