"""The executors' rewrites by themselves: IR in, IR out. None of them needs its library or a GPU."""

import pytest
import torch
from ir_programs import (
    CPU,
    CUDA,
    S,
    T,
    assert_positive,
    assert_same_values,
    attend,
    build,
    half,
    index,
    listing,
    names,
    nodes_of,
    run,
    sample,
    shapes_of,
    tensor,
)

from fusionbackend.executors.cudnn.lengths import with_lengths
from fusionbackend.executors.nvfuser import rewrites as nvfuser_rewrites
from fusionbackend.executors.torch.convolution import with_biases_apart
from fusionbackend.executors.torch.executor import TorchExecutor
from fusionbackend.executors.torch.padding import pad_matmuls
from fusionbackend.executors.triton import rewrites as triton_rewrites
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir.rewriting import rewrite
from fusionbackend.lowering.symbolic.arithmetic import row_major_strides
from fusionbackend.lowering.symbolic.sizes import evaluate_shape, symbol


def derived(function, *types):
    return build(function, *types, values_only=True)


def strides(program):
    return [row_major_strides(value.shape) for value in program.inputs]


def for_triton(program, owned=None):
    owned = set(program.nodes if owned is None else owned)
    return triton_rewrites.prepare(program, strides(program), owned, processors=16, shared_bytes=0)


def for_nvfuser(program, owned=None):
    return nvfuser_rewrites.prepare(program, set(program.nodes if owned is None else owned))


def for_cublas(program, owned=None):
    return pad_matmuls(program, strides(program), set(program.nodes if owned is None else owned))


def for_cudnn(program):
    return rewrite(program, lambda node, xs: with_lengths(node, xs) if node.prim in P.ATTENTION else None)


# Triton


def scatter_add(base, updates, at):
    return P.scatter(base, updates, at, accumulate=True)


def test_a_crowded_scatter_is_spread_over_copies_of_its_table():
    before = derived(scatter_add, tensor(2, 3), tensor(2048, 3), index(2048))
    after = for_triton(before)
    assert shapes_of(after, P.scatter) == [(32, 2, 3)]
    assert_same_values(before, after)


def test_a_scatter_gets_a_buffer_for_a_base_that_is_computed():
    before = derived(lambda x, *rest: scatter_add(P.exp(x), *rest), tensor(2, 3), tensor(S, 3), index(S))
    after = for_triton(before)
    assert names(after) == ["exp", "copy", "scatter"]
    assert_same_values(before, after)


@pytest.mark.parametrize(
    ("type", "count", "accumulate"), [(tensor, 2046, True), (half, 2048, True), (tensor, 2048, False)]
)
def test_a_scatter_that_is_sparse_or_narrow_or_overwrites_keeps_its_one_table(type, count, accumulate):
    before = derived(lambda *xs: P.scatter(*xs, accumulate=accumulate), type(2), type(count), index(count))
    assert listing(for_triton(before)) == listing(before)


@pytest.mark.parametrize(
    ("look_up", "at"), [(P.gather, index(4)), (lambda x, at: P.pick(x, at, dim=1), index(4, 1))]
)
def test_the_indices_of_a_lookup_are_checked_apart_only_if_part_of_it_is_unread(look_up, at):
    whole = derived(look_up, tensor(4, 3), at)
    assert listing(for_triton(whole)) == listing(whole)
    before = derived(lambda *xs: P.narrow(look_up(*xs), 0, 0, 2), tensor(4, 3), at)
    after = for_triton(before)
    assert names(after) == ["iota", "gather", "copy", *names(before)]
    assert shapes_of(after, P.iota) == [(4,) if look_up is P.gather else (3,)]
    assert_same_values(before, after)


def test_a_sum_down_many_rows_is_taken_in_strips():
    before = derived(lambda x: P.sum(P.permute(x, dims=(2, 0, 1)), dims=(1,)), tensor(70, 4, 5))
    after = for_triton(before)
    assert shapes_of(after, P.strip_sums) == [(17, 20)]
    assert_same_values(before, after)


def log_sum_exp(x, dims):
    peak, total = P.peak_and_total(x, dims)
    return P.log(total) + peak


@pytest.mark.parametrize("reduce", [P.sum, P.amax, P.amin, log_sum_exp], ids=["sum", "max", "min", "softmax"])
@pytest.mark.parametrize("length", [32768, 32771, symbol("n", 32768, 2)], ids=str)
def test_a_few_long_rows_are_reduced_in_parts_and_the_padding_never_counts(reduce, length):
    before = derived(lambda x: reduce(x, dims=(1,)), tensor(2, length))
    after = for_triton(before)
    assert shapes_of(after, before.nodes[0].prim)[0] == (2, 8, 1)
    assert ("splice" in names(after)) == (length != 32768)
    # One row is below zero and the other above. A symbolic length is far from its hint.
    (x,) = sample(before, n=37)
    assert_same_values(before, after, [x + torch.tensor([[-20], [20]])], n=37)


@pytest.mark.parametrize(
    ("reduce", "type", "dim"),
    [
        (P.sum, tensor(63, 16), 0),
        (P.sum, tensor(64, 15), 0),
        (P.sum, index(64, 16), 0),
        (P.amax, tensor(64, 16), 0),
        (P.sum, tensor(64, 64), 1),
        (P.sum, tensor(2, 32767), 1),
        (P.sum, tensor(16, 32768), 1),
    ],
)
def test_any_other_reduction_stays_in_one_stage(reduce, type, dim):
    before = derived(lambda x: reduce(x, dims=(dim,)), type)
    assert listing(for_triton(before)) == listing(before)


# nvFuser


def test_a_slice_moves_up_through_elementwise_ops_and_views_onto_the_inputs():
    def function(x, row, column):
        return P.narrow(P.transpose(P.exp(x) * row + column), 0, 1, 2, 2)

    before = derived(function, tensor(S, 5), tensor(1, 5), tensor(S, 1))
    after = for_nvfuser(before)
    assert [node.inputs[0] for node in nodes_of(after, P.narrow)] == after.inputs[:2]
    assert shapes_of(after, P.exp) == [(S, 2)]
    assert_same_values(before, after, s=3)


def test_a_slice_moves_past_six_ops_at_most():
    def function(x):
        for _ in range(8):
            x = P.sin(x)
        return P.narrow(x, 0, 1, 2)

    before = derived(function, tensor(5))
    after = for_nvfuser(before)
    assert names(after) == ["sin"] * 2 + ["narrow"] + ["sin"] * 6
    assert_same_values(before, after)


def test_a_slice_stays_after_the_cast_of_a_reduction():
    before = derived(lambda x: P.narrow(P.sum_widely(x, (1,)), 0, 1, 2), half(5, 3))
    assert listing(for_nvfuser(before)) == listing(before)


def test_a_slice_whose_size_is_the_whole_only_by_hints_is_moved_and_not_dropped():
    before = derived(lambda x, _: P.narrow(P.exp(x), 0, 0, T), tensor(S), tensor(T))
    after = for_nvfuser(before)
    assert names(after) == ["narrow", "exp"]
    assert_same_values(before, after, s=5, t=3)


@pytest.mark.parametrize(
    ("update", "paddings"),
    [(lambda x: x, 1), (lambda x: P.narrow(x, 1, 0, 1), 0), (lambda x: P.full_like(x, 7), 0)],
    ids=["slice", "one column", "constant"],
)
def test_a_splice_becomes_a_selection_and_at_most_a_padding(update, paddings):
    before = derived(lambda x, y: P.splice(x, update(y), dim=1, start=2, step=1), tensor(S, 6), tensor(S, 3))
    after = for_nvfuser(before)
    assert names(after)[-1] == "where"
    assert [P.constant_value(node.inputs[0]) for node in nodes_of(after, P.splice)] == [0] * paddings
    assert_same_values(before, after)


def test_a_padding_stays_a_padding():
    before = derived(lambda x: P.pad(x, 0, 1, 2, fill=7), tensor(3))
    assert listing(for_nvfuser(before)) == listing(before)


def test_random_numbers_are_drawn_into_a_flat_buffer_and_stay_the_same():
    before = derived(lambda seed, x: P.uniform(seed, shape=x.shape, stream=3), index(), tensor(S, 3))
    after = for_nvfuser(before)
    assert names(after) == ["uniform", "copy", "reshape"]
    assert shapes_of(after, P.uniform) == [(3 * S,)]
    assert_same_values(before, after)


# Torch


def linear(x, weight, bias):
    return P.matmul(x, P.transpose(weight), P.broadcast_to(bias, (x.shape[0], bias.numel)))


def test_a_matmul_is_padded_in_its_innermost_dimensions_and_its_bias_stays_a_vector():
    before = derived(linear, half(257, 258), half(259, 258), half(259))
    after = for_cublas(before)
    ((x, weight, bias),) = (node.inputs for node in nodes_of(after, P.matmul))
    assert [x.shape, weight.shape] == [(257, 264), (264, 264)]
    assert weight.made_by(P.permute) and bias.made_by(P.broadcast).inputs[0].shape == (1, 264)
    assert_same_values(before, after)


def test_a_transposed_left_operand_is_padded_in_its_rows_and_the_product_stays_wide():
    def function(a, b):
        return P.matmul(P.transpose(a), b, dtype=torch.float32)

    before = derived(function, half(257, 258), half(257, 256))
    after = for_cublas(before)
    assert shapes_of(after, P.splice) == [(257, 264)]
    assert shapes_of(after, P.matmul) == [(264, 256)]
    assert_same_values(before, after)


ODD = symbol("odd", 257, 2)


@pytest.mark.parametrize(
    "types",
    [
        (half(256, 264), half(264, 256)),
        (half(255, 257), half(257, 257)),
        (tensor(257, 257), tensor(257, 257)),
        (half(2, 257, 257), half(2, 257, 257)),
        (half(256, ODD), half(ODD, ODD)),
    ],
    ids=["aligned", "small", "wide dtype", "batched", "unaligned only by hints"],
)
def test_a_matmul_that_would_not_gain_is_not_padded(types):
    before = derived(P.matmul, *types)
    assert for_cublas(before) is before


def test_a_transposed_product_that_is_copied_into_rows_writes_them_itself():
    def function(base, a, b):
        return P.write_rows(base, P.transpose(P.matmul(a, b)), start=1)

    before = derived(function, tensor(5, 3), tensor(3, S), tensor(S, 2))
    after = TorchExecutor(cache=None).prepare(before, strides(before), set(before.nodes))
    assert names(after) == ["permute", "permute", "write_rows"]
    assert_same_values(before, after)


def convolution(rank=2, groups=1, transposed=False, bias=True, dtype=torch.bfloat16, device=CUDA):
    settings = ((1,) * rank, (1,) * rank, (1,) * rank, transposed, (0,) * rank, groups)
    shapes = [(S, 4, *(4,) * rank), (4, 4 // groups, *(3,) * rank), (4,)][: 2 + bias]
    types = (tensor(*shape, dtype=dtype, device=device) for shape in shapes)
    return derived(lambda *xs: P.convolution(*xs, shape=shapes[0], settings=settings), *types)


@pytest.mark.parametrize("rank", [2, 3])
def test_the_bias_of_a_convolution_for_cudnn_is_added_apart(rank):
    before = convolution(rank)
    after = with_biases_apart(before)
    assert [len(node.inputs) for node in nodes_of(after, P.convolution)] == [2]
    assert names(after)[-1] == "add"
    assert_same_values(before, after)


@pytest.mark.parametrize(
    "change",
    [
        {"rank": 1},
        {"groups": 2},
        {"transposed": True},
        {"bias": False},
        {"dtype": torch.float32},
        {"device": CPU},
    ],
    ids=lambda change: next(iter(change)),
)
def test_any_other_convolution_is_left_as_it_is(change):
    before = convolution(**change)
    assert with_biases_apart(before) is before


# cuDNN


def heads(length):
    return tensor(2, 2, length, 8)


def with_gradients(g, *operands):
    results = attend(*operands)
    params = results[0].node.params | {"bias_gradient": False}
    return [results[0], *g.builder.apply(P.attention_backward, [g, *results, *operands], params)]


def extras_of(node):
    return dict(zip(node.params["extras"], P.attended(node)[3:], strict=True))


def test_symbolic_lengths_are_padded_each_to_its_own_bucket_and_passed_as_data():
    before = derived(with_gradients, heads(S), heads(S), heads(T), heads(T))
    after = for_cudnn(before)
    for prim in P.ATTENTION:
        (node,) = nodes_of(after, prim)
        lengths = tuple(x.shape[2] for x in P.attended(node)[:3])
        assert evaluate_shape(lengths, {"s": 3, "t": 130}) == (128, 256, 256)
        constants = {name: P.constant_value(value) for name, value in extras_of(node).items()}
        assert constants == {"key_lengths": T, "query_lengths": S}
    assert_same_values(before, after, s=3, t=130)


def test_a_bias_is_padded_only_where_it_is_not_stretched():
    def function(q, k, bias):
        return attend(q, k, k, P.broadcast_to(bias, (2, 2, S, T)))[0]

    before = derived(function, heads(S), heads(T), tensor(2, 1, 1, T))
    after = for_cudnn(before)
    bias = extras_of(*nodes_of(after, P.attention))["bias"]
    assert evaluate_shape(bias.made_by(P.broadcast).inputs[0].shape, {"t": 5}) == (2, 1, 1, 128)
    assert_same_values(before, after, s=3, t=5)


def test_given_key_lengths_are_kept_and_get_query_lengths_beside_them():
    def function(q, lengths):
        return attend(q, q, q, lengths, extras=("key_lengths",))[0]

    before = derived(function, heads(4), tensor(2, dtype=torch.int32))
    after = for_cudnn(before)
    extras = extras_of(*nodes_of(after, P.attention))
    assert extras["key_lengths"] is after.inputs[1] and P.constant_value(extras["query_lengths"]) == 4
    assert "splice" not in names(after)
    assert_same_values(before, after, [sample(before)[0], torch.tensor([2, 4], dtype=torch.int32)])


def test_results_past_given_query_lengths_are_zeros_whatever_cudnn_leaves_there():
    def function(q, lengths):
        return attend(q, q, q, lengths, extras=("query_lengths",), causal=True)[0]

    before = derived(function, heads(4), tensor(2, dtype=torch.int32))
    after = for_cudnn(before)
    extras = extras_of(*nodes_of(after, P.attention))
    assert extras["query_lengths"] is after.inputs[1] and extras["key_lengths"].made_by(P.minimum)
    assert after.outputs[0].made_by(P.where)


def test_attentions_with_dropout_share_one_seed_as_their_last_operand():
    after = for_cudnn(derived(lambda q: [attend(q, q, q, dropout=0.5)[0] for _ in range(2)], heads(4)))
    assert names(after) == ["seed", "reshape", "attention", "attention"]
    assert [extras_of(node) for node in after.nodes[2:]] == [{"seed": after.nodes[1].output}] * 2


def test_attention_over_fixed_lengths_needs_nothing_more():
    before = derived(with_gradients, *[heads(128)] * 4)
    assert listing(for_cudnn(before)) == listing(before)


# All of them


@pytest.mark.parametrize("prepare", [for_triton, for_nvfuser, for_cublas])
def test_an_executor_rewrites_only_its_own_nodes_and_keeps_assertions(prepare):
    def function(x):
        assert_positive(x)
        return P.narrow(-P.matmul(x, x), 0, 0, 2), P.sum(x, dims=(0,))

    before = derived(function, half(257, 257))
    assert listing(prepare(before, owned=())) == listing(before)
    after = prepare(before)
    assert names(after) != names(before)
    with pytest.raises(RuntimeError, match="not positive"):
        run(after, sample(after))


@pytest.mark.parametrize("fill", [1.0, torch.inf])
def test_a_stretched_factor_is_padded_with_zeros(fill):
    def product(a, b):
        return P.matmul(P.broadcast_to(a, (256, 257)), P.broadcast_to(b, (257, 256)))

    padded = for_cublas(derived(product, half(256, 1), half(1, 1)))
    assert nodes_of(padded, P.matmul)[0].inputs[0].shape == (256, 264)
    (result,) = run(padded, [torch.full((256, 1), fill).bfloat16(), torch.ones(1, 1).bfloat16()])
    assert torch.equal(result, torch.full((256, 256), 257 * fill).bfloat16())


def test_a_scatter_into_an_empty_table_is_not_spread():
    after = for_triton(derived(scatter_add, tensor(2, 0), tensor(3, 0), index(3)))
    assert all(shape == (2, 0) for shape in shapes_of(after, P.scatter))


@pytest.mark.parametrize(("count", "gathers"), [(4, 1), (9, 2)])
def test_a_range_is_checked_unless_it_provably_fits_the_table(count, gathers):
    before = derived(lambda x: P.narrow(P.gather(x, P.iota(x.builder, count, CPU)), 0, 0, 2), tensor(4))
    assert names(for_triton(before)).count("gather") == gathers


def test_a_product_with_an_addend_does_not_write_rows_itself():
    def function(base, a, addend):
        return P.write_rows(base, P.transpose(P.matmul(a, a, addend)), start=1)

    before = derived(function, tensor(5, 3), tensor(3, 3), tensor(3, 3))
    assert_same_values(before, TorchExecutor(cache=None).prepare(before, strides(before), set(before.nodes)))
