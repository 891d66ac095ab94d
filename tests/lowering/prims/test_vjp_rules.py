"""Every VJP rule against central finite differences, in float64."""

import functools

import ir_programs
import pytest
import torch

from fusionbackend.executors.torch import TorchExecutor
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.autodiff.vjp import differentiate
from fusionbackend.lowering.ir import PRIMITIVES, Builder, Context, Primitive, TensorType
from fusionbackend.lowering.ir.verify import verify
from fusionbackend.lowering.prims import solvers
from fusionbackend.lowering.prims.matrices import times, triangle_of
from fusionbackend.lowering.transforms.attention.scoring import Scorer


def real(*shape, low=-2.0, high=2.0):
    return lambda: torch.rand(shape, dtype=torch.float64) * (high - low) + low


def fixed(values, dtype=None):
    return lambda: torch.tensor(values, dtype=dtype)


ANY, POSITIVE, UNIT = real(2, 3), real(2, 3, low=0.5), real(2, 3, low=-0.9, high=0.9)
ROWS, COLUMNS = fixed([2, 0, 2]), fixed([1, 3, 1])
ENDS = fixed([2, 2, 5], torch.int32)
WINDOWS = ((3, 2, 1), (2, 1, 0))
CONVOLUTION = ((2, 1), (1, 0), (1, 1), False, (0, 0), 2)
POOLS = {
    "_adaptive_avg_pool2d": ((2, 2),),
    "max_pool2d_with_indices": ((3, 2), (2, 2), (0, 0), (1, 1), False),
}
HEADS = real(1, 2, 5, 8)
TALL, WIDE, GRID = real(2, 3, 2), real(2, 2, 4), real(1, 2, 2, 2, low=-0.9, high=0.9)


def square():
    return real(2, 3, 3, low=-0.5, high=0.5)() + torch.diag(torch.tensor([1.0, 2, 3]))


def _all_squared(results):
    """Squares do not depend on the sign that a factorisation gives to a vector."""
    return P.cat(*(P.reshape(x * x, shape=(x.numel,)) for x in results), dim=0)


def _attention(q, k, v, *bias, causal=False):
    settings = {"kernel": "cpu", "dropout": 0.0, "causal": causal, "window": None, "scale": 0.4}
    return P.attention(q, k, v, *map(P.stop_gradient, bias), extras=("bias",) * len(bias), **settings)


def _pool(x, op):
    return x.builder.apply(P.pool, [x], {"op": op, "shape": (1, 2, 2, 2), "settings": POOLS[op]})


def _square_with_its_own_rule(x):
    inner = Builder()
    g, _, operand = (inner.input(x.type) for _ in range(3))
    return P.with_gradient_rule([x * x], [x], inner.finish([g * operand * 2]), [0], once=False)[0]


def _log_sum_exp(x):
    peak, total = P.peak_and_total(x, (1,))
    return peak + P.log(total)


UNARY = {
    ANY: "neg abs sign floor ceil trunc round exp exp2 expm1 sin cos atan sinh cosh tanh asinh",
    real(3, 2): "erf erfc sigmoid",
    POSITIVE: "reciprocal sqrt rsqrt log log2 log10 log1p",
    UNIT: "tan asin acos atanh",
    real(2, 3, low=1.2): "acosh",
}


def _squares_with_a_shortcut(x):
    return P.with_shortcut(P.sum(x * x, dims=(1,)), [(x, 2 * x)])


CASES = [
    *(("shortcut", _squares_with_a_shortcut, [real(rows, 3)]) for rows in (1, 2)),
    *((name, PRIMITIVES[name], [make]) for make, names in UNARY.items() for name in names.split()),
    *(
        (name, PRIMITIVES[name], [ANY, POSITIVE])
        for name in ["add", "sub", "mul", "div", "trunc_div", "fmod"]
    ),
    *((name, PRIMITIVES[name], [ANY, ANY]) for name in ["atan2", "maximum", "minimum", "exp_below"]),
    ("pow", P.pow, [POSITIVE, ANY]),
    ("where", P.where, [fixed([[True, False, True]] * 2), ANY, ANY]),
    ("overwrite", P.overwrite, [ANY, ANY]),
    # Its gradient is that of the second operand, so both must be equal for differences to see it.
    ("revalue", lambda x: P.revalue(x * x, P.pow(x, 2)), [POSITIVE]),
    ("equate", lambda x: P.equate(x * x, P.pow(x, 2)), [POSITIVE]),
    ("in_mixed_tiles", lambda x: P.in_mixed_tiles(x * x), [ANY]),
    ("either", lambda x: P.either(x * x, P.pow(x, 2)), [POSITIVE]),
    ("convert", lambda x: P.convert(P.convert(x, torch.float32), torch.float64), [ANY]),
    ("transfer", lambda x: x.builder.append(P.transfer, [x], {"device": x.device})[0], [ANY]),
    ("copy", lambda x: P.copy(x, strides=(1, 2)), [ANY]),
    ("reshape", lambda x: P.reshape(x, shape=(3, 1, 2)), [ANY]),
    ("permute", lambda x: P.permute(x, dims=(1, 2, 0)), [real(2, 3, 4)]),
    ("broadcast", lambda x: P.broadcast(x, shape=(4, 3, 2)), [real(1, 3, 1)]),
    ("narrow", lambda x: P.narrow(x, 1, 1, 3, 2), [real(2, 7)]),
    ("cat", lambda *pieces: P.cat(*pieces, dim=1), [ANY, real(2, 0), real(2, 1)]),
    ("splice", lambda base, new: P.splice(base, new, dim=1, start=1, step=2), [real(2, 7), ANY]),
    ("flip", lambda x: P.flip(x, dims=(1,)), [ANY]),
    *(
        (name, lambda x, name=name: PRIMITIVES[name](x, dims=(0, 2)), [real(2, 3, 4)])
        for name in ["sum", "amax", "amin"]
    ),
    ("softmax_stats", _log_sum_exp, [ANY]),
    ("cumsum", lambda x: P.cumsum(x, dim=1), [ANY]),
    ("cumprod", lambda x: P.cumprod(x, dim=1), [lambda: real(4, 4)() * torch.ones(4, 4).triu().roll(1, 1)]),
    ("logcumsumexp", lambda x: P.logcumsumexp(x, dim=1), [ANY]),
    *(
        (
            "scatter_reduce",
            functools.partial(P.scatter_reduce, dim=0, reduce=reduce, include_self=keeps),
            [real(4), real(3), ROWS],
        )
        for reduce in ("amax", "amin", "prod")
        for keeps in (True, False)
    ),
    ("grouped_matmul", P.grouped_product, [real(6, 2), real(3, 2, 4), ENDS]),
    (
        "grouped_matmul",
        functools.partial(P.grouped_product, transposed=True),
        [real(6, 2), real(3, 4, 2), ENDS],
    ),
    ("grouped_outer", P.grouped_outer, [real(6, 2), real(6, 3), ENDS]),
    ("gather", P.gather, [real(3, 4, 2), ROWS, COLUMNS]),
    ("pick", lambda x, index: P.pick(x, index, dim=1), [ANY, fixed([[2], [0]])]),
    ("scatter", lambda *args: P.scatter(*args, accumulate=True), [real(3, 4), real(3), ROWS, COLUMNS]),
    ("scatter", lambda *args: P.scatter(*args, accumulate=False), [real(3, 4), real(2, 4), fixed([2, 0])]),
    ("matmul", P.matmul, [ANY, real(3, 4)]),
    ("matmul", P.matmul, [real(2, 2, 3), real(2, 3, 4), real(2, 2, 4)]),
    (
        "convolution",
        lambda *args: P.convolution(*args, shape=(1, 4, 3, 3), settings=CONVOLUTION),
        [real(1, 2, 5, 4), real(4, 1, 3, 2), real(4)],
    ),
    *(
        (
            "convolution_backward",
            lambda *args, at=at: P.convolution_backward(*args, operand=at, settings=CONVOLUTION),
            [real(1, 4, 3, 3), real(1, 2, 5, 4), real(4, 1, 3, 2)],
        )
        for at in (0, 1)
    ),
    *(("pool", lambda x, op=op: _pool(x, op)[0], [real(1, 2, 5, 4)]) for op in POOLS),
    *(
        (
            "pool_backward",
            lambda g, x, op=op: P.pool_backward(g, x, *_pool(x, op)[1:], op=op, settings=POOLS[op]),
            [real(1, 2, 2, 2), real(1, 2, 5, 4)],
        )
        for op in POOLS
    ),
    *(
        case
        for chosen in ([], [lambda: torch.tensor([[[3, 2], [1, 5]]], dtype=torch.int8)])
        for case in (
            (
                "window_sum",
                functools.partial(P.window_sum, axes=WINDOWS, shape=(1, 2, 2)),
                [real(1, 4, 3), *chosen],
            ),
            (
                "window_spread",
                functools.partial(P.window_spread, axes=WINDOWS, shape=(1, 4, 3)),
                [real(1, 2, 2), *chosen],
            ),
        )
    ),
    ("erfinv", P.erfinv, [UNIT]),
    *((name, PRIMITIVES[name], [ANY]) for name in ("erfcx", "log_ndtr", "bessel_i0", "bessel_i1")),
    ("ndtri", P.ndtri, [real(2, 3, low=0.1, high=0.9)]),
    ("grid_sample", functools.partial(P.grid_sample, settings=(0, 0, False)), [real(1, 2, 3, 4), GRID]),
    *((name, PRIMITIVES[name], [square]) for name in ("inverse", "determinant", "matrix_exp")),
    ("log_determinant", lambda a: solvers.log_determinant.results(a)[1], [square]),
    ("solve", solvers.solve, [square, TALL]),
    *(
        ("solve_triangular", functools.partial(solvers.solve_triangular, **how), [square, TALL])
        for how in ({"upper": True, "unitriangular": False}, {"upper": False, "unitriangular": True})
    ),
    ("cholesky", lambda a: solvers.cholesky(times(a, P.transpose(a))), [square]),
    ("cholesky_solve", lambda a, b: solvers.cholesky_solve(triangle_of(a, upper=False), b), [square, TALL]),
    ("eigh", lambda a: _all_squared(solvers.eigh.results(a + P.transpose(a), UPLO="L")), [square]),
    *(
        (name, lambda a, name=name: _all_squared(PRIMITIVES[name].results(a, rank=min(a.shape[1:]))), [make])
        for name in ("svd", "qr")
        for make in (square, TALL, WIDE)
    ),
    *(
        ("pseudoinverse", functools.partial(solvers.pseudoinverse, named=(), hermitian=False), [make])
        for make in (TALL, WIDE)
    ),
    ("custom_gradient", _square_with_its_own_rule, [ANY]),
    ("restate", lambda x: x.builder.append(P.restate, [x], {"shape": x.shape})[0], [ANY]),
    ("lgamma", P.lgamma, [POSITIVE]),
    ("polygamma", lambda x: P.polygamma(x, order=2), [POSITIVE]),
    ("prod", lambda x: P.prod(x, dim=1), [lambda: real(3, 3)() * torch.ones(3, 3).tril()]),
    ("attention", lambda *args: _attention(*args, causal=True), [HEADS] * 3),
    ("attention", lambda q, k, v: _attention(q, k, v, P.full_like(q, 0.5, (1, 2, 5, 5))), [HEADS] * 3),
]


def run(program, tensors):
    values = dict(zip(program.inputs, tensors, strict=True))
    for node in program.nodes:
        results = node.prim.reference(*(values[operand] for operand in node.inputs), **node.params)
        values.update(zip(node.outputs, results if len(node.outputs) > 1 else [results]))
    return values


@pytest.mark.parametrize(("name", "function", "makers"), CASES, ids=[case[0] for case in CASES])
def test_rule_matches_finite_differences(name, function, makers):
    tensors = [make() for make in makers]
    builder = Builder()
    inputs = [builder.input(TensorType(tuple(t.shape), t.dtype, t.device)) for t in tensors]
    forward = builder.finish([function(*inputs)])
    assert PRIMITIVES[name] in {node.prim for node in forward.nodes}
    (output,) = forward.outputs
    values = run(forward, tensors)
    cotangent = torch.randn(output.shape, dtype=torch.float64)

    sources = [value for value in inputs if value.dtype is torch.float64]
    adjoint = differentiate(forward, sources, [output])
    verify(adjoint.program)
    results = run(adjoint.program, [cotangent, *(values[value] for value in adjoint.residuals.values())])
    gradients = dict(zip(adjoint.reached, (results[value] for value in adjoint.program.outputs)))

    # Differences of values that were rounded to float32 need a longer step.
    step, tolerance = (1e-2, 1e-4) if name == "convert" else (1e-6, 1e-6)
    for source in sources:
        flat = values[source].view(-1)
        expected = torch.zeros_like(flat)
        for index, original in enumerate(flat.tolist()):
            for sign in (1, -1):
                flat[index] = original + sign * step
                expected[index] += sign * (run(forward, tensors)[output] * cotangent).sum() / (2 * step)
            flat[index] = original
        gradient = gradients[source].reshape(-1) if source in gradients else torch.zeros_like(flat)
        torch.testing.assert_close(gradient, expected, rtol=tolerance, atol=tolerance)


def test_every_rule_has_a_case():
    def has_rule(prim):
        return bool(prim.partials) if isinstance(prim, P.Pointwise) else type(prim).vjp is not Primitive.vjp

    with_rules = {name for name, prim in PRIMITIVES.items() if has_rule(prim)} | {"convert", "polygamma"}
    # The rules of these backwards only say that there is none.
    without = {"stop_gradient", "attention_backward", "grid_sample_backward"}
    assert with_rules - without == {case[0] for case in CASES} | {"scored_attention"}


def test_the_rule_of_scored_attention_matches_finite_differences():
    """Its scores are float32, so it takes a long step along one random direction for each operand."""
    shapes = [(1, 4, 5, 8), (1, 2, 6, 8), (1, 2, 6, 3), (4, 1, 1), (1, 1, 6), (4, 5, 6), (4, 1, 1)]

    def function(q, k, v, slope, by_key, by_pair, sinks):
        def change(products):
            scores = P.tanh(products * slope * 0.3) + by_key + by_pair
            return P.where(P.ge(P.positions(scores, 2), P.positions(scores, 3)), scores, -torch.inf)

        scorer = Scorer(q.builder, Context(needs_gradient=[True] * len(shapes)))
        out, peak, total = scorer.attend(q, k, v, change, sinks=sinks)
        return out * (peak + P.log(total))

    def plainly(program):
        return TorchExecutor(None).prepare(program, [], set(program.nodes))

    forward = ir_programs.build(function, *(ir_programs.tensor(*x, dtype=torch.float32) for x in shapes))
    adjoint = differentiate(forward, forward.inputs, forward.outputs)
    forward.outputs += adjoint.residuals.values()
    forward, tensors = plainly(forward), [torch.randn(shape) for shape in shapes]
    out, *residuals = ir_programs.run(forward, tensors)
    cotangent = torch.randn_like(out)
    gradients = ir_programs.run(plainly(adjoint.program), [cotangent, *residuals])
    assert len(gradients) == len(tensors)
    for position, gradient in enumerate(gradients):
        step = torch.randn_like(gradient) * 0.003
        moved = ([x + sign * step if i == position else x for i, x in enumerate(tensors)] for sign in (1, -1))
        after, before = ((ir_programs.run(forward, each)[0].double() * cotangent).sum() for each in moved)
        assert float((gradient * step).sum()) == pytest.approx(float(after - before) / 2, rel=2e-3, abs=3e-6)


def test_no_gradient_passes_stop_gradient():
    builder = Builder()
    x, y = (builder.input(TensorType((3,), torch.float64, torch.device("cpu"))) for _ in range(2))
    forward = builder.finish([P.stop_gradient(x) * y])
    assert differentiate(forward, [x, y], forward.outputs).reached == [y]
