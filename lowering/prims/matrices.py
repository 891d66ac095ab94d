"""Arithmetic on batches of matrices, in which the rules of linear algebra are written."""

import fusionbackend.lowering.prims as P
from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.symbolic.sizes import product


def times(first: Value, *others: Value) -> Value:
    """The product of matrices that have the same batch dimensions."""
    batch = first.shape[:-2]
    flat = (product(batch),) if batch else ()
    result, *factors = (P.reshape(x, shape=flat + x.shape[-2:]) for x in (first, *others))
    for factor in factors:
        result = P.matmul(result, factor)
    return P.reshape(result, shape=batch + result.shape[-2:])


def above_diagonal(x: Value) -> Value:
    """How far each element lies to the right of the diagonal."""
    return P.positions(x, x.rank - 1) - P.positions(x, x.rank - 2)


def triangle_of(x: Value, upper: bool, strict: bool = False) -> Value:
    distance = above_diagonal(x)
    return P.where(P.ge(distance if upper else -distance, int(strict)), x, 0)


def with_diagonal(x: Value, diagonal: Value | float) -> Value:
    return P.where(P.eq(above_diagonal(x), 0), diagonal, x)


def as_row(vectors: Value) -> Value:
    return P.reshape(vectors, shape=(*vectors.shape[:-1], 1, vectors.shape[-1]))


def as_column(vectors: Value) -> Value:
    return P.reshape(vectors, shape=(*vectors.shape, 1))


def mirrored(x: Value, upper: bool) -> Value:
    """The symmetric matrix that one triangle of `x` stands for."""
    return triangle_of(x, upper) + P.transpose(triangle_of(x, upper, strict=True))
