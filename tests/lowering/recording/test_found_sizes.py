"""Sizes and numbers that depend on data: the pass reads each off, and goes on."""

import pytest
import torch
from harness import only_graph
from torch.utils.checkpoint import checkpoint

import fusionbackend


def selected(x, w, keep):
    y = (x * w)[keep]
    return (y @ w.outer(w)).tanh().sum(0) + y.mean(1).sum(), y.softmax(1)


def scattered_back(x, w, keep):
    (rows,) = torch.where(keep)
    return torch.zeros_like(x).index_add(0, rows, torch.nn.functional.layer_norm(x[rows], w.shape, w))


def split_by_counts(x, w, keep):
    count = keep.sum()
    parts = x.split(torch.stack([count, keep.shape[0] - count]).tolist())
    return torch.cat([parts[0] * w, parts[1].sin()]) + x


def by_a_count(x, w, keep):
    count = keep.sum().item()
    torch._check(count >= 0)
    torch._check(count <= x.shape[0])
    return x[:count] * w * count, torch.ones(count, device=x.device).sum(), count + 1


def by_a_float(x, w, keep):
    largest = x.detach().abs().max().item()
    return x * w / (largest + 1), largest


def repeated(x, w, keep):
    return (x * w).repeat_interleave(keep.long() * 2, dim=0).cos()


def distinct(x, w, keep):
    values, inverse = torch.unique(keep.long() * 2, return_inverse=True)
    return x[values] * w, inverse


PROGRAMS = {
    "a mask of rows": selected,
    "a mask of elements": lambda x, w, keep: (x * w)[(x > 0) & keep[:, None]].exp().sum(),
    "masked_select": lambda x, w, keep: (x * w).masked_select(keep[:, None]) * 2,
    "the same mask twice": lambda x, w, keep: x[keep] * (x * w)[keep],
    "a mask and an index": lambda x, w, keep: (x * w)[keep, 1:] + x[keep, 0, None],
    "nonzero": lambda x, w, keep: ((x > 0) & keep[:, None]).nonzero(),
    "where": scattered_back,
    "a mean": lambda x, w, keep: (x * w)[keep].mean(0),
    "cross entropy": lambda x, w, keep: torch.nn.functional.cross_entropy((x * w)[keep], x.argmax(1)[keep]),
    "splits by counts": split_by_counts,
    "a count": by_a_count,
    "a float": by_a_float,
    "repeat_interleave": repeated,
    "unique": distinct,
    "in a checkpoint": lambda x, w, keep: checkpoint(scattered_back, x.sin(), w, keep, use_reentrant=False),
    "out of a checkpoint": lambda x, w, keep: checkpoint(selected, x, w, keep, use_reentrant=False)[1] * w,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_subgraph_serves_every_count(target, small_interpreter, name):
    compiled = target.compile(PROGRAMS[name], dynamic=None)
    for rows, count in ((6, 3), (6, 0), (6, 1), (9, 9), (7, 1), (7, 0)):
        keep = (torch.randperm(rows) < count).to(target.device)
        target.check(PROGRAMS[name], target.randn(rows, 8), target.randn(8), keep, compiled=compiled)
    assert [len(graph.subgraphs) for graph in fusionbackend.reports()] == [1, 1]


def foreign_calls():
    return [each.launches("foreign") for each in only_graph().subgraphs[0].passes]


@pytest.mark.parametrize("name", ["the same mask twice", "in a checkpoint"])
def test_a_size_is_found_once_and_backward_is_told_it(native, name):
    native.check(
        PROGRAMS[name], native.randn(4, 8), native.randn(8), native.tensor([True, False, True, True])
    )
    assert foreign_calls() == [1, 0]


@pytest.mark.parametrize("counts", [[1, 2], [5, -1]])
def test_wrong_counts_are_an_error(native, counts):
    compiled = native.compile(lambda x, counts: [part * 2 for part in x.split(counts.tolist())])
    with pytest.raises(RuntimeError, match="Runtime assertion failed"):
        compiled(native.randn(4), native.tensor(counts))


@pytest.mark.filterwarnings("ignore:_check_is_size will be removed")
def test_a_number_that_is_checked_to_be_a_size_may_be_zero_but_not_out_of_bounds(cpu):
    def function(x, counts):
        torch._check_is_size(size := counts.sum().item(), max=3)
        return x * size

    compiled = cpu.compile(function)
    for count in (0, 3):
        cpu.check(function, cpu.randn(3), cpu.tensor([count, 0]), compiled=compiled)
    for count in (-1, 4):
        with pytest.raises(RuntimeError, match="Runtime assertion failed"):
            compiled(cpu.randn(3), cpu.tensor([count, 0]))


def test_a_checked_equality_still_is_checked(native):
    def function(x, keep):
        y = x[keep]
        torch._check(y.shape[0] == 2)
        return y + x[:2]

    compiled = native.compile(function)
    native.check(function, native.randn(3), native.tensor([True, False, True]), compiled=compiled)
    with pytest.raises(RuntimeError, match="Runtime assertion failed"):
        compiled(native.randn(3), native.tensor([True, False, False]))


@pytest.mark.parametrize("name", ["a mask of rows", "a count", "a float", "splits by counts"])
@pytest.mark.parametrize("op", ["mul", "item,getitem"])
def test_found_sizes_cross_between_subgraphs(cpu, name, op):
    compiled = cpu.compile(PROGRAMS[name], fallback_ops=op)
    for keep in ([True, False, True], [False] * 3):
        cpu.check(PROGRAMS[name], cpu.randn(3, 8), cpu.randn(8), cpu.tensor(keep), compiled=compiled)
    assert {subgraph.kind for subgraph in only_graph().subgraphs} == {"supported", "fallback"}


@pytest.mark.parametrize("name", ["a mask of rows", "a count"])
def test_the_check_switch_and_timing_handle_found_sizes(native, name):
    arguments = native.randn(3, 8), native.randn(8), native.tensor([True, False, True])
    native.check(PROGRAMS[name], *arguments, check=True)
    assert {check.verdict for check in only_graph().subgraphs[0].checks} == {"ok"}


def test_a_tensor_that_is_given_as_a_size_falls_back_with_that_reason(cpu):
    def function(x):
        half = torch.div(x.size(0), 2, rounding_mode="trunc")
        return x.exp().view(half, -1) + torch.arange(half)[:, None]

    cpu.check(function, cpu.randn(6), strict=False, fullgraph=False)
    reasons = {fallback.op: fallback.reason for fallback in only_graph().fallbacks}
    assert reasons == dict.fromkeys(("view", "arange"), fusionbackend.Reason.DATA_DEPENDENT)


def test_a_given_output_size_needs_no_symbol(native):
    def function(x, counts):
        return x.repeat_interleave(counts, dim=0, output_size=5).sin()

    native.check(function, native.randn(3, 2), native.tensor([2, 0, 3]))


def test_a_second_derivative_through_a_selection(cpu):
    def penalty(function, x):
        (gradient,) = torch.autograd.grad(function(x), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)

    def function(x):
        return x[x > 0].sin().sum()

    x = cpu.randn(9)
    torch.testing.assert_close(penalty(cpu.compile(function), x), penalty(function, x))
