"""Independent kernels share a launch."""

import copy
import ctypes
import random
import struct
import types

import pytest
import torch
from harness import kernel_counts, only_graph

import fusionbackend
from fusionbackend.cudagraphs.parts import size_in_bytes
from fusionbackend.executors.planning import updates
from fusionbackend.executors.runtime import cuda_driver
from fusionbackend.executors.triton import packs
from fusionbackend.executors.triton.codegen import source
from fusionbackend.executors.triton.launch import driver, launcher
from fusionbackend.executors.triton.launch.table import Table
from fusionbackend.lowering.symbolic.sizes import hint

pytestmark = pytest.mark.usefixtures("always")

SHAPES = [(48,), (16, 80), (1040,), (3, 16, 2)]


def packs_in(passes):
    return [region for each in passes for region in each.regions if isinstance(region, packs.Pack)]


def tensors(target, shapes, **settings):
    return [target.randn(*shape, grad=False, **settings) for shape in shapes]


def averaged(*both):
    half = len(both) // 2
    torch._foreach_lerp_(both[:half], both[half:], 0.25)


def test_an_optimizer_moves_each_byte_once_in_a_few_launches(triton, passes):
    """There are more tensors than fusion looks back over."""
    parameters = [torch.nn.Parameter(x) for x in tensors(triton, SHAPES * 7)]
    twins = copy.deepcopy(parameters)
    optimizers = [
        torch.optim.SGD(x, 0.1, momentum=0.9, weight_decay=0.1, foreach=True) for x in (parameters, twins)
    ]

    def step(optimizer):
        norm = torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0, foreach=True)
        optimizer.step()
        return norm

    for run in (step, *[triton.compile(step, fullgraph=False)] * 2):
        for ours, theirs in zip(parameters, twins):
            ours.grad = torch.randn_like(ours)
            theirs.grad = ours.grad.clone()
        versions = [x._version for x in parameters]
        torch.testing.assert_close(run(optimizers[0]), step(optimizers[1]))
        assert all(x._version > before for x, before in zip(parameters, versions))
    states = [[(x, x.grad, each.state[x]) for x in each.state] for each in optimizers]
    torch.testing.assert_close(*states)

    clipping, update = (each.plan for each in passes)
    assert (len(clipping.steps), len(update.steps)) == (4, 1)
    assert hint(update.steps[0].moved_bytes) == 5 * sum(x.nbytes for x in parameters)
    assert [len(step.made) for step in (*clipping.steps, *update.steps)] == [1, 1, 3, 0, 0]


def test_a_counter_is_updated_in_place_after_its_last_reader(triton, passes):
    def step(*both):
        counts, weights = both[:26], both[26:]
        torch._foreach_add_(counts, 1)
        torch._foreach_mul_(weights, torch._foreach_pow(counts, 2))

    triton.check(step, *(triton.tensor(float(i)) for i in range(26)), *tensors(triton, [(16,)] * 26))
    assert not any(step.made for step in passes[0].plan.steps)
    assert kernel_counts()[0] <= 2


def test_kernels_of_every_form_share_a_launch(triton):
    def work(a, b, c, d, table, ids, cache, count):
        cache.index_copy_(0, ids, c[:3] * 2)
        count += 1
        return a.exp().bfloat16(), b.softmax(-1), c.T.contiguous(), d.amax(), table[ids] > 0

    given = tensors(triton, [(1500,), (5, 24), (40, 32), (3000,), (9, 16)])
    triton.check(work, *given, triton.tensor([4, 0, 8]), *tensors(triton, [(9, 32)]), triton.tensor(3))
    assert kernel_counts() == [1]


def test_the_source_does_not_grow_and_a_full_table_starts_another(triton, passes, monkeypatch):
    monkeypatch.setattr(packs, "MOST_ENTRIES", 21)
    triton.check(averaged, *tensors(triton, [(16 * count,) for count in range(1, 11)] * 2))
    assert [len(pack.roots) for pack in packs_in(passes)] == [4, 4, 2]
    assert len({pack.launcher for pack in packs_in(passes)}) == 1


@pytest.mark.parametrize("limit", [source._NARROW_INDEX_LIMIT, 0], ids=["narrow", "wide"])
def test_changing_sizes_and_numbers(triton, monkeypatch, limit):
    def work(a, b, c, scale):
        return a * scale, b.sin(), c.sum(-1) / c.shape[0]

    monkeypatch.setattr(source, "_NARROW_INDEX_LIMIT", limit)
    compiled = triton.compile(work, dynamic=True)
    for length, scale in ((32, 0.5), (1031, 1.5)):
        given = tensors(triton, [(length,), (length + 16,), (3, length + 2)])
        triton.check(work, *given, scale, compiled=compiled)
    assert any(region.name.startswith("packed") for region in only_graph().subgraphs[0].passes[0].regions)


def test_new_and_unaligned_addresses(triton):
    compiled = triton.compile(averaged)
    for start in (0, 1, 4):
        given = [x[start : start + 64] for x in tensors(triton, [(80,)] * 4)]
        triton.check(averaged, *given, compiled=compiled)
    assert kernel_counts() == [1]


def test_nothing_is_overwritten_that_the_same_launch_reads(triton):
    def work(x, y, w):
        product, old = x @ w, y.flip(0) * 2
        y.add_(1)
        return product.exp(), product.flip(0, 1).sin(), old

    triton.check(work, *tensors(triton, [(64, 8), (2500,), (8, 40)]))


STATEMENTS = (
    lambda a, b: a.mul_(0.5).add_(b.flip(0)),
    lambda a, b: a.lerp_(b, 0.25),
    lambda a, b: a.copy_(b.T),
    lambda a, b: a.sub_(b.mean()),
    lambda a, b: a[1:3].add_(b[:2] * 1),
    lambda a, b: a.index_copy_(0, torch.arange(2, device=a.device), b[2:4].sin()),
    lambda a, b: (a * b).tanh(),
    lambda a, b: (a @ b).cos(),
    lambda a, b: a.softmax(0) - b.amax(1),
)


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(x, marks=pytest.mark.long) for x in range(3, 150))])
def test_random_writes_keep_their_order(triton, monkeypatch, seed):
    chance = random.Random(seed)
    script = [
        (chance.choice(STATEMENTS), *chance.sample(range(8), 2), chance.randrange(8)) for _ in range(16)
    ]

    def work(*given):
        named = list(given)
        for statement, a, b, target in script:
            if (result := statement(named[a], named[b])).shape == (8, 8) and result is not named[a]:
                named[target] = result
        return named

    monkeypatch.setattr(updates, "WINDOW", seed % 3)
    triton.check(work, *tensors(triton, [(8, 8)] * 8), dynamic=seed % 4 == 1)


@pytest.mark.parametrize("keeps", [True, False])
def test_casts_move_only_where_the_peak_allows(triton, passes, keeps):
    def work(x, *weights):
        kept = []
        for weight in weights:
            kept.append(weight.double())
            x = x @ kept[-1]
        return [x.T @ x, kept[0] @ kept[1], *kept] if keeps else x

    given = [triton.randn(2, 512, dtype=torch.float64, grad=False), *tensors(triton, [(512, 512)] * 3)]
    triton.check(work, *given)
    plan, alive, peak = passes[0].plan, set(), 0
    for step in plan.steps:
        alive.update(step.made)
        peak = max(peak, sum(size_in_bytes(plan.buffers[name]) for name in alive))
        alive.difference_update(step.released)
    assert kernel_counts() == [1 if keeps else 3]
    assert peak < (11 if keeps else 3) << 20


def test_a_pack_that_fails_to_launch_is_rescued(triton, monkeypatch):
    def work(*given):
        norms = torch.stack(torch._foreach_norm(given[:9]))
        given[9].mul_(2)
        return norms

    def fail(*_):
        raise RuntimeError("refused")

    monkeypatch.setattr(Table, "filled", fail)
    with pytest.warns(UserWarning, match="refused"):
        triton.check(work, *tensors(triton, [(32,)] * 10), strict=False)
    (failure,) = only_graph().subgraphs[0].passes[0].failures
    assert failure.region.startswith("packed")


def test_the_cache_and_the_check_switch_take_packs(triton):
    given = tensors(triton, SHAPES * 2)
    for options, is_cached in (({}, False), ({}, True), ({"check": True}, False)):
        torch._dynamo.reset()
        fusionbackend.clear_reports()
        triton.check(averaged, *given, **options)
        assert (kernel_counts(), only_graph().subgraphs[0].passes[0].cached) == ([1], is_cached)


def test_the_driver_gets_the_table_by_value(monkeypatch):
    seen = []

    def launch(*arguments):
        table, size, scratch = (ctypes.c_void_p * 3).from_address(arguments[9])
        seen.append(
            struct.unpack(
                "<6q", ctypes.string_at(table, 32) + ctypes.string_at(size, 8) + ctypes.string_at(scratch, 8)
            )
        )
        return (0,)

    def binary(self, variant):
        seen.append(variant)
        return driver.Binary(b"", "pack", 4, 0, 0)

    monkeypatch.setattr(cuda_driver, "api", lambda: types.SimpleNamespace(cuLaunchKernel=launch))
    monkeypatch.setattr(cuda_driver, "load_function", lambda *_: None)
    monkeypatch.setattr(launcher.GpuLauncher, "_binary", binary)
    code = source.KernelCode((("table", "i64"), ("s0", "index")), "", 4, (), True, None, table_entries=64)
    run, table = (
        launcher.GpuLauncher(code, "pack", (False,), torch.device("cuda", 0), None),
        Table([(0, 0), (0, 16)]),
    )
    x = torch.empty(64)
    for tensor in (x, x[1:]):
        run(0, 3, [tensor], (77,), table=table, numbers=(1, 5))
    at = x.data_ptr()
    assert seen == [
        ((False,), ()),
        (1, 5, at, at + 16, 77, 0),
        ((False,), (0,)),
        (1, 5, at + 4, at + 20, 77, 0),
    ]
