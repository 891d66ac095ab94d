"""The index algebra against brute force."""

import itertools
import operator
import random

import pytest

from fusionbackend.lowering.symbolic import arithmetic as A
from fusionbackend.lowering.symbolic.sizes import evaluate, index_symbol, symbol
from fusionbackend.lowering.symbolic.strides import reshaped_strides

S, T = symbol("s", 3, low=2), symbol("t", 4, low=2)


def random_expression(rng, depth, leaves):
    """An expression, and a function that computes it with no simplification."""
    if depth == 0:
        leaf = rng.choice([*leaves, rng.randint(-8, 8)])
        return leaf, lambda env: evaluate(leaf, env)
    a, plain_a = random_expression(rng, depth - 1, leaves)
    kind = rng.choice("++-*//%%")
    if kind in "+-":
        b, plain_b = random_expression(rng, rng.randrange(depth), leaves)
        op = operator.add if kind == "+" else operator.sub
        return op(a, b), lambda env: op(plain_a(env), plain_b(env))
    factor = rng.choice([1, 2, 3, 4, 6, 8, 12, S, T, 2 * S, S * T, S + 1])
    ours, op = {"*": (operator.mul,) * 2, "/": (A.floor_div, operator.floordiv), "%": (A.mod, operator.mod)}[
        kind
    ]
    return ours(a, factor), lambda env: op(plain_a(env), evaluate(factor, env))


@pytest.mark.parametrize("seed", range(8))
def test_simplification_and_bounds_are_sound(seed):
    rng = random.Random(seed)
    for _ in range(150):
        extents = {"x": rng.choice([4, 6, S, S * T]), "r": rng.choice([2, 8, T, S + 1])}
        leaves = [index_symbol(name, extent) for name, extent in extents.items()] * 2 + [S]
        expression, plain = random_expression(rng, rng.randint(1, 5), leaves)
        expression = A.linearize((expression,), (1,))
        low, high = A.lower_bound(expression), A.upper_bound(expression)
        for sizes in ({"s": 2, "t": 2}, {"s": 5, "t": 3}):
            for x, r in itertools.product(*(range(evaluate(extent, sizes)) for extent in extents.values())):
                env = {**sizes, "x": x, "r": r}
                value = plain(env)
                assert evaluate(expression, env) == value == eval(str(expression), dict(env))
                assert low is None or evaluate(low, env) <= value
                assert high is None or value <= evaluate(high, env)
                assert value >= 0 or not A.nonnegative(expression)


@pytest.mark.parametrize("shape", [(2, 3, 4), (S, 1, T, 8), (4, S + 1, T), (S, 7, 2, T)])
def test_splitting_an_index_and_joining_it_gives_it_back(shape):
    count = A.row_major_strides((1, *shape))[0]
    index = index_symbol("r", count)
    assert A.linearize(A.delinearize(index, shape), A.row_major_strides(shape)) == index


def test_a_likely_fact_is_not_a_proof():
    assert A.nonnegative(S - 2)
    assert not A.nonnegative(S - 3)
    assert not A.nonnegative(T - S)
    with pytest.raises(TypeError, match="not known at compile time"):
        bool(S - 3)


def test_reshape_needs_a_copy_only_where_strides_do_not_line_up():
    assert reshaped_strides((S, T, 8), (8 * T, 8, 1), (S * T, 2, 4)) == (8, 4, 1)
    assert reshaped_strides((S, T, 8), (8, 8 * S, 1), (S * T, 8)) is None
