"""The stage `join_slices` by itself: IR in, IR out."""

from ir_programs import S, T, assert_same_values, build, names, nodes_of, shapes_of, tensor
from stage_programs import cases, spread, staged

from fusionbackend.lowering import prims as P


def test_padded_slices_that_tile_a_tensor_are_joined_in_the_order_of_their_places():
    pieces = tensor(S, 2), tensor(S, 1), tensor(S, 2)
    before = build(lambda a, b, c: spread(a, 3) + spread(b, 0) + spread(c, 1), *pieces)
    after = staged("join_slices", before)
    assert names(after) == ["cat"]
    assert_same_values(before, after, s=3)


def test_a_last_slice_of_symbolic_length_is_joined_if_it_provably_ends_the_tensor():
    before = build(lambda a, b: spread(a, 0, S + 2) + spread(b, 2, S + 2), tensor(3, 2), tensor(3, S))
    after = staged("join_slices", before)
    assert names(after) == ["cat"]
    assert_same_values(before, after, s=7)


def test_slices_that_are_products_are_written_in_turn_into_one_buffer():
    def function(x, a, b):
        return spread(P.matmul(x, a), 3) + spread(P.matmul(x, b), 0)

    before = build(function, tensor(6, S), tensor(S, 2), tensor(S, 3))
    after = staged("join_slices", before)
    assert shapes_of(after, P.uninitialised) == [(5, 6)]
    assert [node.params["start"] for node in nodes_of(after, P.write_rows)] == [3, 0]
    assert {"add", "splice", "cat"}.isdisjoint(names(after))
    assert_same_values(before, after)


@cases(
    gap=lambda a, b, *_: spread(a, 0, 6) + spread(b, 3, 6),
    overlap=lambda a, b, *_: spread(a, 0) + spread(b, 1),
    short=lambda a, b, *_: spread(a, 0, 6) + spread(b, 2, 6),
    not_zeros=lambda a, b, *_: spread(a, 0, fill=1) + spread(b, 2),
    strided=lambda a, b, *_: spread(a, 0, step=2) + spread(b, 2),
    other_dimensions=lambda a, b, *_: spread(a, 0) + spread(P.transpose(b), 2, dim=0),
    piece_returned=lambda a, b, *_: [spread(a, 0) + spread(b, 2), spread(a, 0)],
    tiled_only_by_hints=lambda a, _, s, t: spread(a, 0, T + 2) + spread(s, 2, T + 2),
)
def test_slices_that_do_not_tile_zeros_are_not_joined(case):
    before = build(case, tensor(5, 2), tensor(5, 3), tensor(5, S), tensor(5, T))
    assert staged("join_slices", before) is before
