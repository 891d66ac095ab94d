"""Every schedule of the generator, at sizes that leave tiles part full."""

import re

import pytest
import torch
import torch.nn.functional as F
from harness import kernel_counts

from fusionbackend.executors.triton import kernel
from fusionbackend.executors.triton.codegen import schedule
from fusionbackend.lowering.prims.philox import philox_uniform

LOOSE = {"rtol": 1e-3, "atol": 1e-3}


def rms_norm(x, residual, weight):
    h = x + residual
    f = h.float()
    return h, weight * (f * torch.rsqrt(f.pow(2).mean(-1, keepdim=True) + 1e-6)).to(h.dtype)


def rotate(q, cos, sin):
    q = q.unflatten(-1, (-1, 32)).transpose(1, 2)
    return q * cos + torch.cat([-q[..., 16:], q[..., :16]], -1) * sin


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("shape", [(3, 5), (70, 33), (2, 1500), (2, 20000), (1, 70001), (300, 17)], ids=str)
def test_row_reductions(triton, shape, dynamic):
    def function(x):
        return x.softmax(-1), x - x.mean(-1, keepdim=True), x.amax(-1), x.var(-1), x.argmin(-1)

    triton.check(function, triton.randn(*shape), dynamic=dynamic, tolerance=LOOSE)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("shape", [(9, 40), (70, 33), (67, 1100), (600, 3)], ids=str)
def test_column_reductions(triton, shape, dynamic):
    triton.check(
        lambda x: (x.sum(0), x.amin(0), x.softmax(0)), triton.randn(*shape), dynamic=dynamic, tolerance=LOOSE
    )


@pytest.mark.parametrize("dims", [(1,), (0, 2), (0, 1), (0, 1, 2)], ids=str)
def test_reductions_of_a_permuted_tensor(triton, dims):
    x = triton.randn(18, 5, 21, grad=False).permute(2, 0, 1).requires_grad_()
    triton.check(lambda x: (x.sum(dims), x * x.amax(dims, keepdim=True)), x, tolerance=LOOSE)


def test_transposes_and_gaps(triton):
    x, y = triton.randn(70, 90), triton.randn(90, 150, grad=False)[:, 3:143:2]
    triton.check(lambda x, y: ((x.T + y).contiguous(), (x * 2).T.reshape(-1), y.T.flip(0) * x), x, y)


def test_inputs_that_start_at_odd_addresses(triton):
    function = lambda x: x.exp() * 2  # noqa: E731
    compiled, pool = triton.compile(function), triton.randn(4100, grad=False)
    for start in (0, 1, 4, 3):
        torch.testing.assert_close(compiled(pool[start : start + 4096]), function(pool[start : start + 4096]))


@pytest.mark.parametrize("rows", [6, 130])
def test_a_norm_is_one_kernel_each_way(triton, rows, unpacked):
    tensors = [triton.randn(*shape, dtype=torch.bfloat16) for shape in ((rows, 200), (rows, 200), (200,))]
    triton.check_accuracy(rms_norm, *tensors)
    # Backward's second kernel finishes the weight's gradient.
    assert kernel_counts() == [1, 2]


def test_layer_norm_backward_reads_its_rows_once(triton):
    triton.check(
        lambda x, w, b: F.layer_norm(x, (48,), w, b),
        triton.randn(4, 33, 48),
        triton.randn(48),
        triton.randn(48),
    )
    assert kernel_counts() == [1, 2]


def test_batch_norm_reads_its_input_twice_each_way_and_updates_its_statistics_in_place(triton, tmp_path):
    def function(x, w, b, mean, variance):
        return F.batch_norm(x, mean, variance, w, b, training=True).relu()

    x = triton.randn(4, 6, 6, 32, dtype=torch.bfloat16, grad=False).permute(0, 3, 1, 2).requires_grad_()
    operands = [x, *(triton.randn(32, grad=index < 2) for index in range(4))]
    triton.check_accuracy(function, *operands, dump=tmp_path)
    assert kernel_counts() == [3, 3]
    assert re.search(r"return \[t\d+, a\d, a\d,", next(tmp_path.rglob("forward_run.py")).read_text())


def test_a_gated_activation_is_one_kernel_each_way(triton):
    triton.check_accuracy(
        lambda a, b: F.silu(a) * b, *(triton.randn(9, 130, dtype=torch.bfloat16) for _ in range(2))
    )
    assert kernel_counts() == [1, 1]


def test_slices_and_cats_fuse_with_their_neighbours(triton):
    triton.check(rotate, triton.randn(2, 11, 96), *(triton.randn(11, 32, grad=False) for _ in range(2)))
    assert kernel_counts() == [1, 1]


@pytest.mark.parametrize("classes", [50, 17000])
def test_cross_entropy_needs_no_scatter(triton, classes):
    logits, labels = triton.randn(6, classes, dtype=torch.bfloat16), triton.tensor([3, -100, 49, 0, 3, 7])
    triton.check_accuracy(
        lambda x, y: F.cross_entropy(x.to(torch.promote_types(x.dtype, torch.float32)), y), logits, labels
    )
    assert kernel_counts() == [2, 1]


@pytest.mark.parametrize("rows", [4, 500])
def test_embedding_gradients_add_up_in_float32(triton, rows):
    table, ids = triton.randn(rows, 40, dtype=torch.bfloat16), triton.randint(0, 4, 3, 60)
    triton.check_accuracy(lambda table, ids: F.embedding(ids, table) * 2, table, ids)


@pytest.mark.parametrize("dynamic", [False, True])
def test_many_updates_of_a_small_table_are_spread_over_copies(triton, dynamic, tmp_path):
    def function(table, ids, counts):
        return F.embedding(ids, table).permute(2, 0, 1), counts.index_add_(0, ids.flatten(), ids.flatten())

    operands = triton.randn(3, 4), triton.randint(0, 3, 70, 50), triton.randint(0, 9, 3)
    triton.check(function, *operands, dynamic=dynamic, dump=tmp_path)
    assert "f32[36, " in next(tmp_path.rglob("backward*_prepared_ir.py")).read_text()


def test_a_long_chain_compiles_without_recursion(triton):
    def function(x):
        for step in range(400):
            x = x.roll(1) * 0.5 + x * 0.5 if step % 40 == 0 else x * 1.001
        return x

    triton.check(function, triton.randn(10), tolerance=LOOSE)


def test_dropout_drops_its_share_and_backward_uses_the_same_mask(target):
    x = target.randn(50, 401)
    compiled = target.compile(lambda x: (F.dropout(x, 0.25), F.dropout(x.T, 0.25).T))
    first, second = compiled(x)
    (first + 2 * second).sum().backward()
    kept = [output != 0 for output in (first, second)]
    torch.testing.assert_close(first, x * kept[0] / 0.75)
    torch.testing.assert_close(x.grad, (kept[0] + 2.0 * kept[1]) / 0.75)
    assert abs(kept[0].float().mean() - 0.75) < 0.015
    assert abs((kept[0] & kept[1]).float().mean() - 0.75**2) < 0.015
    assert not torch.equal(compiled(x)[0], first)


@pytest.mark.parametrize("shape", [(7, 9), (5, 64)])
def test_both_executors_draw_the_same_numbers_from_a_seed(triton, shape):
    x = triton.randn(*shape, grad=False)
    torch.manual_seed(3)
    drawn = triton.compile(lambda x: torch.rand_like(x) + 0 * x[0])(x)
    torch.manual_seed(3)
    assert torch.equal(drawn, philox_uniform(torch.randint(2**63 - 1, (), device=x.device), shape, stream=1))


def test_random_distributions(target):
    like = target.randn(20000, grad=False)
    normal, narrow, coins = target.compile(
        lambda x: (torch.randn_like(x), torch.rand_like(x, dtype=torch.bfloat16), x.clone().bernoulli_(0.3))
    )(like)
    assert abs(normal.mean()) < 0.03
    assert abs(normal.std() - 1) < 0.03
    assert 0 <= narrow.min() < narrow.max() < 1
    assert abs(coins.mean() - 0.3) < 0.02


@pytest.mark.gpu
def test_a_tensor_beyond_two_to_the_31_elements():
    x = torch.ones(2**21 + 3, 1024, dtype=torch.int8, device="cuda")
    x[-1] = 5
    for dynamic in (False, True):
        compiled = torch.compile(
            lambda x: (x + 1, x.amax(1)), backend="fusionbackend", dynamic=dynamic, options={"strict": 1}
        )
        shifted, peaks = compiled(x)
        assert (shifted[-1] == 6).all()
        assert (shifted[:-1] == 2).all()
        assert torch.equal(peaks, x[:, 0])


@pytest.mark.gpu
def test_kernels_run_on_the_current_stream():
    compiled = torch.compile(lambda x: x * 2 + 1, backend="fusionbackend", options={"strict": 1})
    x = torch.zeros(1 << 20, device="cuda")
    compiled(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        y = compiled(x.add_(1))
    torch.cuda.synchronize()
    assert (y == 3).all()


@pytest.mark.gpu
def test_tensors_on_the_host_mix_with_tensors_on_the_gpu():
    def function(x, scale, table):
        return x * scale.exp() + table.to(x.device), (x + 1).cpu() * table

    from harness import Target

    gpu = Target("cuda", "triton")
    gpu.check(function, gpu.randn(4, 3), torch.tensor(0.3, requires_grad=True), torch.randn(3))


CATS = {
    "last": lambda a, b: torch.cat([a.exp(), b[:, 0] * 2, a.flip(1)], 1),
    "middle": lambda a, b: torch.cat([b.sin(), rotate(a[:, None], 2, 3).flatten(1)[:, None]], 1),
    "pad": lambda a, b: (F.pad(a.exp(), (128, 256), value=3.0), b.flatten(1).cos()[:, :512]),
}


@pytest.mark.parametrize("cat", CATS)
def test_a_program_computes_one_piece_of_a_large_cat(triton, monkeypatch, cat):
    written, write = [], kernel.write_pieces
    monkeypatch.setattr(schedule, "_LEAST_FOR_PIECES", 0)
    monkeypatch.setattr(kernel, "write_pieces", lambda *given: written.append(given) or write(*given))
    compiled = triton.compile(CATS[cat], dynamic=None)
    for rows in (11, 6):
        triton.check(CATS[cat], triton.randn(rows, 128), triton.randn(rows, 4, 128), compiled=compiled)
    assert len(written) >= 2


def test_tanh_is_within_four_roundings_everywhere(triton):
    sizes = torch.cat([torch.logspace(-38, 38, 500), torch.linspace(0, 10, 4000), torch.tensor([torch.inf])])
    x = torch.cat([sizes, -sizes, torch.tensor([torch.nan])]).to(triton.device)
    got, exact = triton.compile(lambda x: x.tanh())(x), x.double().tanh()
    torch.testing.assert_close(got.double(), exact, rtol=2.0**-22, atol=0, equal_nan=True)
    assert got[:-1].signbit().equal(x[:-1].signbit())


def test_sigmoid_keeps_its_accuracy_down_to_subnormal_results(triton):
    x = torch.cat(
        [torch.linspace(-88.5, 20, 4000), torch.tensor([-200, 200, -torch.inf, torch.inf, torch.nan])]
    )
    got, exact = triton.compile(lambda x: x.sigmoid())(x.to(triton.device)).cpu(), x.double().sigmoid()
    # The exponent and its factor are rounded to float32, which costs two roundings for each unit of it.
    limit = (4 + 2 * x.abs().clamp(max=100)) * 2.0**-24 * exact + 2.0**-148
    assert ((got - exact).abs() <= limit)[:-1].all() and got[-1].isnan()


def test_a_shift_of_whole_rows_does_not_cut_a_kernel_into_pieces(triton, monkeypatch):
    def function(x, shifts):
        return x * F.pad(shifts, (0, 1))[:, 1:, None]

    monkeypatch.setattr(schedule, "_LEAST_FOR_PIECES", 0)
    monkeypatch.setattr(kernel, "write_pieces", None)
    triton.check(function, triton.randn(2, 3, 1024, grad=False), triton.randn(2, 3, grad=False))
