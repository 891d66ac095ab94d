"""Assumptions move out of a program, into a check of their own."""

import pytest
import torch
from ir_programs import CPU, S, assert_positive, build, names, run, tensor

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import IRError
from fusionbackend.lowering.ir.verify import verify
from fusionbackend.lowering.transforms.assumptions import assume_none, split_off_check


def test_assumptions_move_into_a_check_that_counts_the_exceptions_and_assertions_stay():
    def function(x, y):
        assume_none("sign", P.lt(x, 0))
        assert_positive(y)
        assume_none("size", P.gt(x, 9))
        assume_none("sign", P.lt(y, 0))
        return P.exp(x)

    after, check = split_off_check(build(function, tensor(S), tensor()))
    verify(after)
    verify(check.program)
    assert names(after) == ["constant", "gt", "assertion", "exp"]
    assert check.name == "sign_size_check"
    assert not check.program.has_effect and "exp" not in names(check.program)
    for x, y, count in [([1, 2, 3], 1, 0), ([-1, -2, 10], 1, 3), ([1, 2, 3], -1, 1)]:
        assert run(check.program, [torch.tensor(x).double(), torch.tensor(y).double()], s=3) == [count]


def test_a_program_that_assumes_nothing_has_no_check():
    before = build(lambda x: assert_positive(x) or x, tensor(2))
    assert split_off_check(before) == (before, None)


def test_an_assumption_about_random_numbers_is_refused():
    def function(x):
        (seed,) = x.builder.apply(P.seed, (), {"device": CPU})
        assume_none("luck", P.lt(P.uniform(seed, shape=(2,), stream=0), 0.5))
        return x

    with pytest.raises(IRError, match="depends on random numbers"):
        split_off_check(build(function, tensor(2)))
