"""Linear algebra against eager, in float64 so that conditioning plays no part."""

import pytest
import torch
from torch import linalg
from torch.utils.checkpoint import checkpoint


def definite(a):
    return a @ a.mT


def squared(results):
    """A factorisation may choose the sign of each vector."""
    return [x.square() for x in results]


# Functions of a (2, n, n), which is far from singular, and b (2, n, n - 1).
FUNCTIONS = {
    "inverses": lambda a, b: (
        linalg.inv(a),
        *linalg.inv_ex(a[0]),
        linalg.matrix_power(a, -2),
        linalg.pinv(b),
    ),
    "solves": lambda a, b: (
        linalg.solve(a, b),
        linalg.solve(a, b[..., 0]),
        *linalg.solve_ex(a[0], b),
        linalg.solve(a, b[0].T, left=False),
    ),
    "triangular solves": lambda a, b: (
        linalg.solve_triangular(a, b, upper=True),
        linalg.solve_triangular(a[0], b.mT, upper=True, left=False, unitriangular=True),
    ),
    "cholesky": lambda a, b: (
        linalg.cholesky(definite(a)),
        *linalg.cholesky_ex(definite(a), upper=True),
        torch.cholesky_solve(b, a.tril()),
        torch.cholesky_solve(b, a[0], upper=True),
    ),
    "determinants": lambda a, b: (linalg.det(a), *linalg.slogdet(-a), definite(a).logdet()),
    "exponential": lambda a, b: linalg.matrix_exp(a / 4),
    "eigenvalues": lambda a, b: (
        *squared(linalg.eigh(definite(a))),
        linalg.eigvalsh(a, "U"),
        linalg.eigvalsh(a.detach()),
    ),
    "singular values": lambda a, b: (
        *squared(linalg.svd(b, full_matrices=False)),
        *squared(linalg.svd(a)),
        linalg.svdvals(b.detach()),
        linalg.matrix_norm(b.mT, "nuc"),
    ),
    "qr": lambda a, b: (*linalg.qr(b), *linalg.qr(b.mT)),
}


def operands(target, size=4):
    a = target.randn(2, size, size, dtype=torch.float64, grad=False) + 4 * torch.eye(
        size, device=target.device
    )
    return a.requires_grad_(), target.randn(2, size, size - 1, dtype=torch.float64)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(native, name):
    native.check(FUNCTIONS[name], *operands(native))


@pytest.mark.long
@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_in_a_checkpoint_with_changing_sizes(native, name):
    def function(a, b):
        return checkpoint(FUNCTIONS[name], a, b, use_reentrant=False)

    compiled = native.compile(function, dynamic=True)
    for size in (4, 6):
        native.check(function, *operands(native, size), compiled=compiled)


@pytest.mark.parametrize("name", ["inverses", "solves", "cholesky", "determinants"])
def test_second_derivatives(cpu, name):
    def curvature(function):
        total = sum(x.sin().sum() for x in function(a, b) if x.requires_grad)
        (slope,) = torch.autograd.grad(total, a, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), a)

    a, b = operands(cpu)
    torch.testing.assert_close(curvature(cpu.compile(FUNCTIONS[name])), curvature(FUNCTIONS[name]))


@pytest.mark.parametrize("function", [linalg.inv, linalg.cholesky, lambda a: linalg.solve(a, a[0])])
def test_a_singular_matrix_raises_eagers_error(native, function):
    compiled = native.compile(lambda a: function(a * 2))
    with pytest.raises(linalg.LinAlgError) as eager:
        function(torch.zeros(3, 3, device=native.device))
    with pytest.raises(linalg.LinAlgError) as ours:
        compiled(torch.zeros(3, 3, device=native.device))
    assert str(ours.value) == str(eager.value)


def test_the_determinant_of_a_singular_matrix(native):
    native.check(lambda a: linalg.det(a), native.tensor([[[1.0, 2], [2, 4]], [[1, 2], [3, 4]]], grad=True))
