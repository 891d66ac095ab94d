"""The pieces of a cat are read once: their reductions write their slices, and twins share their loads."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fusionbackend.executors.triton import joins
from fusionbackend.executors.triton.codegen import schedule
from fusionbackend.executors.triton.launch.launcher import GpuLauncher, Launcher

pytestmark = pytest.mark.usefixtures("small_interpreter", "unpacked")

HEAD = 32


def launches_of_joins(compiled):
    """For each step that writes slices, how many kernels it launches."""
    found = [x for x in compiled.regions if isinstance(x, joins.Join | joins._SliceKernel)]
    return [len(x.kernels) if isinstance(x, joins.Join) else 1 for x in found]


def stored_row_sums(compiled):
    return [value for results in compiled.results for value in results if value.shape[-1:] == (1,)]


def normed(x, weight=None):
    return F.rms_norm(x, x.shape[-1:], weight)


def rotated(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos + b * sin, b * cos - a * sin], -1).type_as(x)


def stacked_heads(x, weight, cos, sin):
    q, k, v = F.linear(x, weight).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(rotated(normed(q), cos, sin), rotated(normed(k), cos, sin), v)


def stacked_operands(target, length=8, dtype=torch.float32):
    tables = [target.randn(length, HEAD // 2, grad=False) for _ in range(2)]
    return target.randn(2, length, 24, dtype=dtype), target.randn(6 * HEAD, 24, dtype=dtype), *tables


def grouped_heads(qkv, q_weight, k_weight):
    q, k, v = (x.unflatten(-1, (-1, HEAD)) for x in qkv.split([2 * HEAD, HEAD, HEAD], -1))
    return normed(q, q_weight), normed(k, k_weight), v * 2


def grouped_operands(target):
    return target.randn(2, 40, 4 * HEAD), target.randn(HEAD), target.randn(HEAD)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_one_kernel_makes_the_gradient_of_normed_queries_keys_and_values(triton, passes, checkpointed):
    def function(*args):
        return checkpoint(stacked_heads, *args, use_reentrant=False) if checkpointed else stacked_heads(*args)

    triton.check_accuracy(function, *stacked_operands(triton, dtype=torch.bfloat16))
    assert launches_of_joins(passes[-1]) == [1]
    assert checkpointed or not stored_row_sums(passes[-1])


def test_pieces_of_other_sizes_get_a_kernel_of_their_own(triton, passes):
    """The norms' weights get their gradients in the same kernels."""
    triton.check(grouped_heads, *grouped_operands(triton))
    assert launches_of_joins(passes[-1]) == [2]
    assert not stored_row_sums(passes[-1])


def test_slices_start_at_symbolic_offsets(triton, passes):
    def function(a, b, c):
        return torch.cat([a.softmax(-1), c, normed(b)])

    compiled = triton.compile(function, dynamic=True)
    for rows, others, width in [(5, 3, 20), (2, 9, 70)]:
        operands = [triton.randn(count, width, grad=False) for count in (rows, others, others)]
        triton.check(function, *operands, compiled=compiled)
    assert list(map(launches_of_joins, passes)) == [[2]]


@pytest.mark.parametrize(
    ("finish", "launches"),
    [
        (lambda x: x.half().float().flatten(), [1]),
        (lambda x: x.permute(1, 0, 2).contiguous(), [1]),
        (lambda x: x.mT.contiguous(), []),
    ],
    ids=["cast", "permuted", "transposed"],
)
def test_a_cat_may_be_cast_and_rearranged_on_its_way_to_memory(triton, passes, finish, launches):
    def function(a, b):
        return finish(torch.cat([a - a.amax(-1, keepdim=True), b], -1))

    triton.check(function, *(triton.randn(3, 5, 20, grad=False) for _ in range(2)))
    assert launches_of_joins(passes[-1]) == launches


def test_other_readers_of_a_reduction_follow_it(triton, passes):
    def function(a, b, weight):
        sums = a.sum(-1, keepdim=True)
        return sums.T @ weight, torch.cat([a * sums, b], -1)

    triton.check(function, *(triton.randn(6, 20, grad=False) for _ in range(3)))
    assert launches_of_joins(passes[-1]) == [1]


@pytest.mark.parametrize(
    "other",
    [lambda b, sums: b * sums.flip(0), lambda b, sums: b * sums.cumsum(0), lambda b, sums: b[:, :7] * sums],
    ids=["other rows", "through a library", "other width"],
)
def test_a_reduction_that_another_piece_needs_first_stays_apart(triton, passes, other):
    def function(a, b):
        sums = a.sum(-1, keepdim=True)
        return torch.cat([a * sums, other(b, sums)], -1)

    triton.check(function, *(triton.randn(6, 20, grad=False) for _ in range(2)))
    assert not launches_of_joins(passes[-1])


def test_a_cat_of_a_joined_cat_reads_it_from_memory(triton):
    def function(a, b):
        sums = a.sum(-1, keepdim=True)
        first = torch.cat([a * sums, b], -1)
        return first, torch.cat([first[:, 20:] * sums, a], -1)

    triton.check(function, *(triton.randn(6, 20, grad=False) for _ in range(2)))


@pytest.mark.parametrize("is_large", [False, True])
def test_more_launches_must_save_many_bytes(triton, passes, monkeypatch, is_large):
    def function(a, b, c):
        return torch.cat([normed(a), b, c], -1)

    monkeypatch.setattr(schedule, "is_small", lambda _: not is_large)
    triton.check(function, *(triton.randn(6, width, grad=False) for width in (20, 7, 9)))
    assert launches_of_joins(passes[-1]) == [3] * is_large


@pytest.mark.parametrize("widths", [(20, 20, 20), (20, 30, 30)], ids=["one kernel", "second of two"])
def test_the_next_executor_finishes_a_join_whose_last_launch_fails(triton, passes, monkeypatch, widths):
    def function(a, b, c):
        return torch.cat([normed(a), normed(b), c], -1)

    launches = []
    for kind in (Launcher, GpuLauncher):

        def failing(self, *args, launch=kind.__call__):
            launches.append(self)
            if len(launches) == len(set(widths)):
                raise RuntimeError("injected")
            launch(self, *args)

        monkeypatch.setattr(kind, "__call__", failing)
    with pytest.warns(UserWarning, match="injected"):
        triton.check(function, *(triton.randn(6, width, grad=False) for width in widths), strict=False)
    assert launches_of_joins(passes[-1]) == [len(set(widths))]


def test_the_halves_of_rope_share_their_loads(triton, passes):
    """The slice and the pad shift the coordinates, and take some out of range."""

    def function(x, cos, sin):
        return F.pad(rotated(x, cos, sin)[..., 3:], (2, 1))

    operands = [triton.randn(*shape, grad=False) for shape in [(3, 5, 48), (5, 24), (5, 24)]]
    triton.check(function, *operands)
    (kernel,) = passes[-1].regions
    assert kernel.source.count("tl.load(") == 4


def test_reductions_do_not_wait_for_a_cat_with_large_operands_in_hand(triton, passes):
    def function(x, weight):
        return torch.cat([(chunk @ weight).logsumexp(-1) for chunk in x.chunk(3)])

    triton.check(function, triton.randn(12, 8, grad=False), triton.randn(8, 200, grad=False))
    (forward,) = passes
    assert launches_of_joins(forward) == []
    assert [x.name == "matmul" for x in forward.regions[:4]] == [True, False, True, False]
