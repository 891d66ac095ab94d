"""The stage `hoist_copies` by itself: IR in, IR out."""

from ir_programs import S, assert_same_values, build, names, tensor
from stage_programs import copied, staged

from fusionbackend.lowering import prims as P


def test_each_copy_moves_to_just_after_its_source():
    before = build(lambda x: list(map(copied, [P.exp(x), P.sin(P.exp(x)), P.exp(x), x])), tensor(S, 3))
    after = staged("hoist_copies", before)
    assert names(after) == ["copy", "exp", "copy", "copy", "sin", "copy"]
    assert_same_values(before, after)


def test_copies_that_follow_their_sources_stay_there():
    before = build(lambda x: [copied(P.exp(x)), copied(P.sin(x))], tensor(2))
    assert staged("hoist_copies", before) is before


def test_a_copy_of_a_copy_moves_with_it():
    before = build(lambda x: [P.exp(x), copied(copied(x))], tensor(2))
    assert names(staged("hoist_copies", before)) == ["copy", "copy", "exp"]
