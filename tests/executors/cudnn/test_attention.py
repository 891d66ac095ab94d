"""Attention on the GPU, through cuDNN and through torch's kernels."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from harness import Target, needs, only_graph
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from fusionbackend.executors import TritonExecutor
from fusionbackend.executors.cudnn import graphs
from fusionbackend.lowering.prims import cudnn_faults

pytestmark = [pytest.mark.gpu, needs("cudnn")]

CUDNN, TORCH = Target("cuda", "cudnn,triton"), Target("cuda", "triton")
MASKS = ["none", "causal", "window", "lengths", "causal lengths", "holes", "pattern", "learned bias"]


@pytest.fixture(autouse=True)
def only_libraries(monkeypatch):
    """As on a card that our own kernel does not run on."""
    monkeypatch.setattr(TritonExecutor, "scores_attention", lambda *_: False)


def attention_executors():
    passes = only_graph().subgraphs[0].passes
    return {
        region.executor for each in passes for region in each.regions if region.name.startswith("attention")
    }


def attend_with(masking, dropout=0.0):
    def attend(q, k, v, keep, bias):
        i, j = torch.arange(q.shape[2], device=q.device)[:, None], torch.arange(k.shape[2], device=q.device)
        keep = keep[:, None, None]
        masks = {
            "causal": j <= i,
            "window": (j <= i) & (j > i - 20),
            "lengths": keep,
            "causal lengths": keep & (j <= i),
            "holes": keep & (j % 5 != 1),
            "pattern": (i + j) % 3 != 0,
            "learned bias": bias,
        }
        k, v = (x[:, :, None].expand(-1, -1, q.shape[1] // x.shape[1], -1, -1).flatten(1, 2) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, masks.get(masking), dropout, scale=0.15)

    return attend


def operands(dtype, head, groups=4, layout="bshd", length=72):
    def make(heads):
        x = CUDNN.randn(2, heads, length, head + (layout == "odd"), dtype=dtype, grad=False)[..., :head]
        return (x.transpose(1, 2).contiguous().transpose(1, 2) if layout == "bshd" else x).requires_grad_()

    keep = torch.arange(length, device="cuda") < CUDNN.tensor([[length], [length - 9]])
    return make(4), make(groups), make(groups), keep, CUDNN.randn(1, 4, length, length, dtype=dtype)


@pytest.mark.parametrize("masking", MASKS)
@pytest.mark.parametrize(
    ("dtype", "head", "layout", "groups"),
    [
        (torch.bfloat16, 64, "bshd", 2),
        (torch.bfloat16, 128, "bhsd", 4),
        (torch.bfloat16, 8, "bhsd", 1),
        (torch.float16, 64, "bhsd", 1),
        (torch.float16, 80, "bshd", 4),
        (torch.float16, 256, "bshd", 2),
    ],
    ids=str,
)
def test_cudnn_against_float64(dtype, head, layout, groups, masking):
    CUDNN.check_accuracy(attend_with(masking), *operands(dtype, head, groups, layout))
    assert attention_executors() == {"cudnn"} or head == 256


@pytest.mark.parametrize("masking", MASKS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_torchs_kernels_take_what_cudnn_does_not(dtype, masking):
    target = CUDNN if dtype is torch.float32 else TORCH
    run = target.check if dtype is torch.float32 else target.check_accuracy
    run(attend_with(masking), *operands(dtype, 64, 2))
    assert attention_executors() == {"torch"}
    declined = only_graph().subgraphs[0].passes[0].declined
    assert any("float32" in note for note in declined) == (dtype is torch.float32)


@pytest.mark.parametrize("head", [1, 12])
@pytest.mark.parametrize("masking", ["none", "causal lengths"])
def test_head_sizes_that_cudnn_lacks(head, masking):
    CUDNN.check_accuracy(attend_with(masking), *operands(torch.bfloat16, head, 2))


def test_strides_that_no_kernel_takes():
    q, k, v, *_ = operands(torch.bfloat16, 64, layout="odd")
    attend = lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True)  # noqa: E731
    want = attend(q.double(), k.double(), v.double())
    torch.testing.assert_close(CUDNN.compile(attend)(q, k, v).double(), want, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("target", [CUDNN, TORCH], ids=["cudnn", "torch"])
def test_dropout_follows_the_seed_and_backward_repeats_it(target):
    q, k, _, keep, bias = operands(torch.bfloat16, 64, length=64)
    # With an identity for the values, the output is the matrix of kept weights itself.
    v = torch.eye(64, device="cuda", dtype=q.dtype).repeat(2, 4, 1, 1).requires_grad_()
    compiled = target.compile(attend_with("lengths", dropout=0.25))
    outputs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outputs.append(compiled(q, k, v, keep, bias))
    assert torch.equal(outputs[0], outputs[1])
    assert not torch.equal(outputs[0], outputs[2])
    assert not torch.equal(outputs[2], compiled(q, k, v, keep, bias))
    assert abs((outputs[0][0] == 0).float().mean() - 0.25) < 0.02
    g = torch.randn_like(outputs[0])
    torch.testing.assert_close(
        torch.autograd.grad(outputs[0], v, g)[0], outputs[0].mT @ g, rtol=0.03, atol=0.03
    )


@pytest.mark.parametrize("masking", ["causal", "causal lengths", "holes", "learned bias"])
def test_new_lengths_reuse_a_plan(masking):
    compiled, builds = CUDNN.compile(attend_with(masking), dynamic=True), []
    for length in (130, 200, 177, 255):
        arguments = operands(torch.bfloat16, 64, 2, length=length)
        CUDNN.check_accuracy(attend_with(masking), *arguments, compiled=compiled)
        builds.append(graphs.plan_for.cache_info().misses)
    assert attention_executors() == {"cudnn"}
    assert len(set(builds)) == 1


def test_cudnn_runs_on_the_current_stream():
    q, k, v, keep, bias = operands(torch.bfloat16, 64)
    compiled = CUDNN.compile(attend_with("causal"))
    compiled(q, k, v, keep, bias)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        v.detach().fill_(2)
        out = compiled(q, k, v, keep, bias)
    torch.cuda.synchronize()
    torch.testing.assert_close(out, torch.full_like(out, 2), rtol=0.01, atol=0)


@pytest.mark.parametrize("failing", ["forward", "backward"])
@pytest.mark.parametrize("masking", ["causal lengths", "learned bias"])
def test_a_plan_that_fails_hands_over_to_torch(monkeypatch, failing, masking):
    execute = graphs.execute

    def sabotaged(problem, tensors, cache):
        if ("dO" in tensors) == (failing == "backward"):
            raise RuntimeError("injected")
        execute(problem, tensors, cache)

    monkeypatch.setattr(graphs, "execute", sabotaged)
    with pytest.warns(UserWarning, match="cudnn failed on attention.*injected"):
        CUDNN.check_accuracy(attend_with(masking), *operands(torch.bfloat16, 64, 2), strict=False)


@pytest.mark.parametrize("target", [CUDNN, TORCH], ids=["cudnn", "torch"])
@pytest.mark.parametrize("masking", ["none", "causal", "lengths", "holes", "learned bias"])
@pytest.mark.parametrize(
    ("queries", "keys", "dynamic"), [(192, 192, False), (192, 192, True), (1, 128, False), (40, 100, False)]
)
def test_very_negative_scores_give_finite_gradients(target, masking, queries, keys, dynamic):
    q, k = (
        CUDNN.randn(2, 4, length, 64, grad=False) / 10 + shift for length, shift in ((queries, 4), (keys, -4))
    )
    v, bias = CUDNN.randn(2, 4, keys, 64, grad=False), CUDNN.randn(1, 4, queries, keys, grad=False)
    q, k, v, bias = (x.bfloat16().requires_grad_() for x in (q, k, v, bias))
    keep = torch.arange(keys, device="cuda") < CUDNN.tensor([[keys], [keys - 36]])
    out = target.compile(attend_with(masking), dynamic=dynamic)(q, k, v, keep, bias)
    gradients = torch.autograd.grad(out, (q, k, v, bias), torch.randn_like(out), materialize_grads=True)
    assert [bool(x.isfinite().all()) for x in (out, *gradients)] == [True] * 5


@pytest.mark.parametrize("target", [CUDNN, TORCH], ids=["cudnn", "torch"])
@pytest.mark.parametrize("masking", ["window", "causal lengths"])
def test_hidden_keys_stay_hidden_at_large_scores(target, masking):
    q, k, v, keep, bias = (x.detach() for x in operands(torch.bfloat16, 64, length=300))
    function, q, k = attend_with(masking), q * 256, k * 256
    want = function(q.double(), k.double(), v.double(), keep, bias)
    got = target.compile(function)(q, k, v, keep, bias)
    assert ((got - want).abs().amax(-1) < 0.05).float().mean() == 1


def test_a_shared_head_with_whole_tiles_hidden():
    def function(x, w, keep):
        q, k = x @ w, (x @ w)[:, :1]
        return F.scaled_dot_product_attention(q, k, k, keep[:, None, None])

    keep = torch.arange(384, device="cuda") >= CUDNN.tensor([[0], [300]])
    x, w = CUDNN.randn(2, 4, 384, 64, dtype=torch.bfloat16), CUDNN.randn(64, 64, dtype=torch.bfloat16) / 16
    CUDNN.check_accuracy(function, x, w, keep)
    assert attention_executors() == {"cudnn"}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("around", ["forward", "backward", "the op"])
def test_a_choice_of_kernel_around_one_pass(around, dynamic):
    def choice(place):
        return sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION]) if around == place else contextlib.nullcontext()

    def function(*arguments):
        with choice("the op"):
            return attend_with("causal lengths")(*arguments)

    arguments = operands(torch.bfloat16, 64)
    with choice("forward"):
        out = CUDNN.compile(function, dynamic=dynamic)(*arguments)
    with choice("backward"):
        got = torch.autograd.grad(out.sum(), arguments[:3])
    want = torch.autograd.grad(function(*arguments).sum(), arguments[:3])
    torch.testing.assert_close(got, want, rtol=0.03, atol=0.03)
    assert attention_executors() == {"cudnn" if around == "backward" else "torch"}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_call_repeats_its_dropout(reentrant):
    def function(q, k, v, keep, bias):
        q = q * q.square().mean(-1, keepdim=True).rsqrt()
        return F.dropout(attend_with("lengths", dropout=0.3)(q, k, v, keep, bias), 0.5)

    compiled = CUDNN.compile(function)
    for is_left_padded in (False, False, True, False):
        q, k, v, keep, bias = operands(torch.bfloat16, 64)
        keep = keep.flip(1) if is_left_padded else keep
        out = checkpoint(compiled, q, k, v, keep, bias, use_reentrant=reentrant)
        out.backward(out.detach())
        # The output is linear in the values.
        assert ((v.grad.double() * v).sum() / out.double().square().sum()).item() == pytest.approx(
            1, abs=0.02
        )


def test_a_plan_that_cannot_be_stored_is_still_used(monkeypatch, tmp_path):
    import cudnn

    monkeypatch.setattr(cudnn.pygraph, "serialize", None)
    CUDNN.check_accuracy(attend_with("causal"), *operands(torch.bfloat16, 64), cache_dir=tmp_path)
    assert attention_executors() == {"cudnn"}


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "why"),
    [(66000, 2, 8, "65535"), (2, 8, 1, "torch keeps"), (2, 1, 8, "Blackwell")],
)
def test_cudnn_is_kept_from_what_it_gets_wrong(monkeypatch, batch, queries, keys, why):
    monkeypatch.setattr(cudnn_faults, "is_blackwell", lambda device: True)
    q, k = (CUDNN.randn(batch, 2, length, 16, dtype=torch.bfloat16, grad=False) for length in (queries, keys))
    CUDNN.check_accuracy(lambda q, k: F.scaled_dot_product_attention(q, k, k), q, k)
    assert attention_executors() == {"torch"}
    assert why in only_graph().subgraphs[0].passes[0].declined[0]
