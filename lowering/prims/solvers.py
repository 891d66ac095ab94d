"""Solvers and factorisations, which torch's kernels run on batches of matrices.

A *status* is LAPACK's: one integer for each matrix, which is zero unless the routine failed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

import fusionbackend.lowering.prims as P
from fusionbackend.lowering.ir import Kind, Node, Primal, Primitive, TensorType, Value
from fusionbackend.lowering.prims.matrices import (
    as_column,
    as_row,
    mirrored,
    times,
    triangle_of,
    with_diagonal,
)
from fusionbackend.lowering.prims.views import transpose
from fusionbackend.lowering.symbolic.sizes import Size


class Solver(Primitive):
    """Its rule takes the cotangents, the results and the operands. Operands have equal batch dimensions."""

    kind = Kind.LIBRARY

    def __init__(
        self, name: str, function: Callable[..., Any], types: Callable[..., Any], rule: Callable[..., Any]
    ) -> None:
        super().__init__(name)
        self.function, self.types, self.rule = function, types, rule

    def results(self, *operands: Value, **params: Any) -> tuple[Value, ...]:
        return operands[0].builder.apply(self, operands, params)

    def infer(self, *operands: TensorType, **params: Any) -> Any:
        return self.types(*operands)

    def reference(self, *operands: torch.Tensor, **params: Any) -> Any:
        return self.function(*operands, **params)

    def vjp(self, primal: Primal, *cotangents: Value | None, **params: Any) -> Sequence[Value | None]:
        gradients = self.rule(*cotangents, *primal.outputs, *primal.inputs, **params)
        return gradients if isinstance(gradients, list) else [gradients]


class StatusCheck(Primitive):
    """Raises torch's `LinAlgError` unless every status is zero. As in eager, the host waits for that."""

    kind = Kind.LIBRARY
    has_effect = True

    def infer(self, status: TensorType, **_: Any) -> TensorType:
        return status

    def reference(self, status: torch.Tensor, caller: str, is_matrix: bool) -> torch.Tensor:
        torch.ops.aten._linalg_check_errors(status.contiguous(), caller, is_matrix=is_matrix)
        return torch.empty_like(status)

    def differentiable(self, node: Node) -> tuple[Sequence[Value], Sequence[Value]]:
        return (), ()


class ThinFactorisation(Solver):
    """`rank` is the shorter side, in the form that torch's guards give it."""

    def infer(self, *operands: TensorType, **params: Any) -> Any:
        return self.types(*operands, params["rank"])

    def reference(self, *operands: torch.Tensor, **params: Any) -> Any:
        return self.function(*operands)

    def vjp(self, primal: Primal, *cotangents: Value | None, **params: Any) -> Sequence[Value | None]:
        return super().vjp(primal, *cotangents)


def _like_last(*operands: TensorType) -> TensorType:
    return operands[-1]


def _one_each(a: TensorType) -> TensorType:
    return a.with_shape(a.shape[:-2])


def _with_status(*operands: TensorType) -> list[TensorType]:
    return [operands[-1], _one_each(operands[0]).with_dtype(torch.int32)]


def _thin_factors(a: TensorType, rank: Size) -> list[TensorType]:
    """The left factor, the values between, and the right factor."""
    *batch, rows, columns = a.shape
    return [a.with_shape((*batch, *sizes)) for sizes in ((rows, rank), (rank,), (rank, columns))]


def _inverse_rule(g: Value, _: None, inverted: Value, *__: Value) -> Value:
    return -times(transpose(inverted), g, transpose(inverted))


def _solve_rule(g: Value, _: None, x: Value, status: Value, a: Value, b: Value) -> list[Value]:
    to_b = solve(transpose(a), g)
    return [-times(to_b, transpose(x)), to_b]


def _triangular_rule(g: Value, x: Value, a: Value, b: Value, upper: bool, unitriangular: bool) -> list[Value]:
    to_b = solve_triangular(transpose(a), g, upper=not upper, unitriangular=unitriangular)
    return [triangle_of(-times(to_b, transpose(x)), upper, strict=unitriangular), to_b]


def _over_upper(upper: Value, b: Value) -> Value:
    return solve_triangular(upper, b, upper=True, unitriangular=False)


def _cholesky_rule(g: Value, _: None, factor: Value, *__: Value) -> Value:
    upper = transpose(factor)
    middle = mirrored(times(upper, g), upper=False) * 0.5
    return _over_upper(upper, transpose(_over_upper(upper, middle)))


def _cholesky_solve_rule(g: Value, x: Value, factor: Value, b: Value) -> list[Value]:
    to_b = cholesky_solve(factor, g)
    outer = times(to_b, transpose(x))
    return [-times(outer + transpose(outer), factor), to_b]


def _for_each_element(numbers: Value) -> Value:
    return P.reshape(numbers, shape=(*numbers.shape, 1, 1))


def _determinant_rule(g: Value, value: Value, a: Value) -> Value | None:
    if a.numel == 0:
        return None
    if a.shape[-1] == 1:
        return _for_each_element(g)
    # Eager gives a singular matrix a gradient of zeros.
    scale = _for_each_element(g * value)
    return P.where(P.eq(_for_each_element(value), 0), 0, scale * transpose(inverse(a)))


def _log_determinant_rule(
    _: Value | None, g: Value | None, sign: Value, size: Value, a: Value
) -> Value | None:
    return g and _for_each_element(g) * transpose(inverse(a))


def _exponential_rule(g: Value, _: Value, a: Value) -> Value:
    """The derivative is the upper right block of the exponential of [[A', G], [0, A']]."""
    size, rows, columns, turned = a.shape[-1], a.rank - 2, a.rank - 1, transpose(a)
    blocks = P.cat(P.cat(turned, g, dim=columns), P.pad(turned, columns, size, 0), dim=rows)
    return P.narrow(P.narrow(matrix_exp(blocks), rows, 0, size), columns, size, size)


def _over_gaps(numerators: Value, values: Value) -> Value:
    """Each element over the difference of its column's value and its row's, and zeros on the diagonal."""
    return with_diagonal(numerators / with_diagonal(as_row(values) - as_column(values), 1), 0)


def _eigh_rule(
    to_values: Value | None, to_vectors: Value | None, values: Value, vectors: Value, _: Value, UPLO: str
) -> Value:
    middle = P.full_like(vectors, 0)
    if to_vectors:
        turn = times(transpose(vectors), to_vectors)
        middle = _over_gaps((turn - transpose(turn)) * 0.5, values)
    if to_values:
        middle = with_diagonal(middle, as_row(to_values))
    return times(vectors, middle, transpose(vectors))


def _svd_rule(
    to_u: Value | None, to_s: Value | None, to_vh: Value | None, u: Value, s: Value, vh: Value, a: Value
) -> Value:
    left = to_u and times(transpose(u), to_u)
    right = to_vh and times(vh, transpose(to_vh))
    middle = P.full_like(s, 0, (*s.shape, s.shape[-1]))
    if left:
        middle = middle + _over_gaps(left - transpose(left), s * s) * as_row(s)
    if right:
        middle = middle + as_column(s) * _over_gaps(right - transpose(right), s * s)
    gradient = times(u, with_diagonal(middle, as_row(to_s)) if to_s else middle, vh)
    # The vectors of the longer side can also move out of the space that they span.
    if to_u and left and a.shape[-2] != s.shape[-1]:
        gradient = gradient + times((to_u - times(u, left)) / as_row(s), vh)
    if to_vh and right and a.shape[-1] != s.shape[-1]:
        gradient = gradient + times(u, (to_vh - times(transpose(right), vh)) / as_column(s))
    return gradient


def _qr_rule(to_q: Value | None, to_r: Value | None, q: Value, r: Value, a: Value) -> Value:
    to_q, to_r = to_q or P.full_like(q, 0), to_r or P.full_like(r, 0)
    columns, rank = a.rank - 1, q.shape[-1]
    if (extra := a.shape[-1] - rank) != 0:  # The last columns of R are Q' times those of A.
        rest, to_rest = (P.narrow(x, columns, rank, extra) for x in (a, to_r))
        to_square, *square = (P.narrow(x, columns, 0, rank) for x in (to_r, r, a))
        to_q = to_q + times(rest, transpose(to_rest))
        return P.cat(_qr_rule(to_q, to_square, q, *square), times(q, to_rest), dim=columns)
    middle = mirrored(times(to_r, transpose(r)) - times(transpose(q), to_q), upper=True)
    return transpose(_over_upper(r, transpose(to_q + times(q, middle))))


def _pseudoinverse_rule(
    g: Value, inverted: Value, a: Value, *tolerances: Value, **_: Any
) -> list[Value | None]:
    turned, h = transpose(inverted), transpose(g)
    left, right = times(h, inverted, turned), times(times(turned, inverted), h)
    outside = left - times(a, times(inverted, left)) + right - times(times(right, inverted), a)
    return [outside - times(turned, g, turned), *(None for _ in tolerances)]


def _pseudoinverse(
    a: torch.Tensor, *tolerances: torch.Tensor, named: Sequence[str], hermitian: bool
) -> torch.Tensor:
    return torch.linalg.pinv(a, hermitian=hermitian, **dict(zip(named, tolerances)))


inverse: Solver = Solver("inverse", torch.linalg.inv_ex, _with_status, _inverse_rule)
solve: Solver = Solver("solve", torch.linalg.solve_ex, _with_status, _solve_rule)
solve_triangular: Solver = Solver(
    "solve_triangular", torch.linalg.solve_triangular, _like_last, _triangular_rule
)
cholesky = Solver("cholesky", torch.linalg.cholesky_ex, _with_status, _cholesky_rule)
cholesky_solve: Solver = Solver(
    "cholesky_solve", lambda factor, b: torch.cholesky_solve(b, factor), _like_last, _cholesky_solve_rule
)
determinant = Solver("determinant", torch.linalg.det, _one_each, _determinant_rule)
log_determinant = Solver(
    "log_determinant", torch.linalg.slogdet, lambda a: [_one_each(a)] * 2, _log_determinant_rule
)
matrix_exp: Solver = Solver("matrix_exp", torch.linalg.matrix_exp, _like_last, _exponential_rule)
eigh = Solver("eigh", torch.linalg.eigh, lambda a: [a.with_shape(a.shape[:-1]), a], _eigh_rule)
svd = ThinFactorisation("svd", lambda a: torch.linalg.svd(a, full_matrices=False), _thin_factors, _svd_rule)
qr = ThinFactorisation("qr", torch.linalg.qr, lambda a, rank: _thin_factors(a, rank)[::2], _qr_rule)
pseudoinverse = Solver(
    "pseudoinverse",
    _pseudoinverse,
    lambda a, *_: a.with_shape((*a.shape[:-2], a.shape[-1], a.shape[-2])),
    _pseudoinverse_rule,
)
status_check = StatusCheck("status_check")
