"""Attention on the GPU, through cuDNN and through torch's kernels."""

import pytest
import torch
import torch.nn.functional as F
from harness import Target, needs, only_graph

from fusionbackend.executors.cudnn import graphs

pytestmark = [pytest.mark.gpu, needs("cudnn")]

CUDNN, TORCH = Target("cuda", "cudnn,triton"), Target("cuda", "triton")
MASKS = ["none", "causal", "window", "lengths", "causal lengths", "holes", "pattern", "learned bias"]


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
