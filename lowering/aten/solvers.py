"""Linear systems, determinants and factorisations."""

from typing import Any

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.aten.registry import Call, aten, lowers
from fusionbackend.lowering.ir import TensorType, Value
from fusionbackend.lowering.prims import solvers as S
from fusionbackend.lowering.prims.matrices import as_column
from fusionbackend.lowering.symbolic.arithmetic import nonnegative
from fusionbackend.lowering.symbolic.sizes import Shape
from fusionbackend.lowering.unsupported import Unsupported


def _turned(x: Value, condition: bool) -> Value:
    return P.transpose(x) if condition else x


def _system(a: Value, b: Value) -> tuple[Value, Value]:
    """A square matrix and its right-hand sides, with the same batch dimensions."""
    if a.dtype != b.dtype or not a.shape[-2] == a.shape[-1] == b.shape[-2]:
        raise Unsupported("has operands whose dtypes or sizes may not fit")
    batch = P.broadcast_shape([a.shape[:-2], b.shape[:-2]])
    return P.broadcast_to(a, batch + a.shape[-2:]), P.broadcast_to(b, batch + b.shape[-2:])


def _before_broadcast(x: Value, shape: Shape) -> Value:
    for dim, size in enumerate((1,) * (x.rank - len(shape)) + shape):
        x = P.narrow(x, dim, 0, size)
    return x


def _type(call: Call, position: int) -> TensorType:
    type = call.results[position]
    assert type
    return type


def _unused(call: Call, position: int) -> Value:
    """The empty tensor that torch returns for a result that was not asked for."""
    return P.full(call.builder, 0, _type(call, position))


@lowers(aten._linalg_check_errors.default)
def check_errors(call: Call, status: Value, caller: str, is_matrix: bool) -> Value:
    return S.status_check(status, caller=caller, is_matrix=is_matrix)


def _checked(status: Value, caller: str, is_asked: bool = True) -> Value:
    if is_asked:
        S.status_check(status, caller=caller, is_matrix=not status.rank)
    return status


@lowers(aten.linalg_inv_ex.default)
def inverse(call: Call, a: Value, check_errors: bool = False) -> Any:
    inverted, status = S.inverse.results(a)
    return inverted, _checked(status, "linalg.inv_ex", check_errors)


@lowers(aten._linalg_solve_ex.default)
def solve(call: Call, a: Value, b: Value, left: bool = True, check_errors: bool = False) -> Any:
    has_vectors = b.rank == 1 or b.shape == a.shape[:-1]
    if has_vectors and not left:
        raise Unsupported("solves for a vector from the right")
    b = as_column(b) if has_vectors else b
    x, status = S.solve.results(*_system(_turned(a, not left), _turned(b, not left)))
    if status.numel == 0 and _type(call, 3).shape != status.shape:
        raise Unsupported("has no right-hand sides")
    status = P.reshape(_before_broadcast(status, a.shape[:-2]), shape=a.shape[:-2])
    return _turned(x, not left), None, None, _checked(status, "torch.linalg.solve_ex", check_errors)


@lowers(aten.linalg_solve_triangular.default)
def solve_triangular(
    call: Call, a: Value, b: Value, upper: bool, left: bool = True, unitriangular: bool = False
) -> Value:
    system = _system(_turned(a, not left), _turned(b, not left))
    return _turned(S.solve_triangular(*system, upper=upper == left, unitriangular=unitriangular), not left)


@lowers(aten.linalg_cholesky_ex.default)
def cholesky_and_status(call: Call, a: Value, upper: bool = False, check_errors: bool = False) -> Any:
    factor, status = S.cholesky.results(_turned(a, upper))
    return _turned(factor, upper), _checked(status, "linalg.cholesky_ex", check_errors)


# Newer releases of torch have dropped it.
@lowers(*[aten.cholesky.default] if hasattr(aten, "cholesky") else [])
def cholesky(call: Call, a: Value, upper: bool = False) -> Value:
    factor, status = cholesky_and_status(call, a, upper)
    _checked(status, "cholesky")
    return factor


@lowers(aten.cholesky_solve.default)
def cholesky_solve(call: Call, b: Value, factor: Value, upper: bool = False) -> Value:
    return S.cholesky_solve(*_system(_turned(factor, upper), b))


@lowers(aten._linalg_det.default, used_results=1)
def determinant(call: Call, a: Value) -> Value:
    return S.determinant(a)


@lowers(aten._linalg_slogdet.default, used_results=2)
def log_determinant(call: Call, a: Value) -> Any:
    return S.log_determinant.results(a)


@lowers(aten.linalg_matrix_exp.default)
def matrix_exp(call: Call, a: Value) -> Value:
    return S.matrix_exp(a)


@lowers(aten._linalg_eigh.default)
def eigh(call: Call, a: Value, triangle: str = "L", with_vectors: bool = True) -> Any:
    if with_vectors:
        return S.eigh.results(a, UPLO=triangle)
    return P.look_up("linalg_eigvalsh", [a], call.out, triangle), _unused(call, 1)


@lowers(aten._linalg_svd.default)
def svd(
    call: Call, a: Value, full: bool = False, with_vectors: bool = True, driver: str | None = None
) -> Any:
    if not with_vectors:
        return (
            _unused(call, 0),
            P.look_up("linalg_svdvals", [a], _type(call, 1), driver=driver),
            _unused(call, 2),
        )
    if driver or (full and a.shape[-2] != a.shape[-1]):
        raise Unsupported("names a driver, or asks for more vectors than there are singular values")
    return S.svd.results(a, rank=_type(call, 1).shape[-1])


@lowers(aten.linalg_qr.default)
def qr(call: Call, a: Value, mode: str = "reduced") -> Any:
    if mode == "r" or (mode == "complete" and not nonnegative(a.shape[-1] - a.shape[-2])):
        raise Unsupported("asks for a form that has no gradient")
    return S.qr.results(a, rank=call.out.shape[-1])


@lowers(aten.linalg_pinv.atol_rtol_tensor)
def pseudoinverse(call: Call, a: Value, hermitian: bool = False, **tolerances: Value | None) -> Value:
    given = {name: P.stop_gradient(x) for name, x in tolerances.items() if x}
    return S.pseudoinverse(a, *given.values(), named=tuple(given), hermitian=hermitian)
