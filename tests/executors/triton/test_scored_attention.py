"""Our own attention kernels, behind a masked `scaled_dot_product_attention`."""

import pytest
import torch
import torch.nn.functional as F
from harness import Target, assert_as_accurate, peak_bytes
from ir_programs import build, tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import fusionbackend
from fusionbackend.executors import EXECUTORS, compile_pass
from fusionbackend.executors.triton import rewrites
from fusionbackend.executors.triton.attention.regions import AttentionRegion
from fusionbackend.executors.triton.executor import TritonExecutor, _Card
from fusionbackend.executors.triton.launch import launcher
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.prims.scored import FULL_TILE
from fusionbackend.lowering.recording import attention_choice

HALF = torch.float16
MASKS = {
    "documents": lambda i, j, doc, keep: (j <= i) & (doc[:, None, :, None] == doc[:, None, None, :]),
    "holes": lambda i, j, doc, keep: (keep & (j % 5 != 1))[:, None, None],
    "prefix": lambda i, j, doc, keep: (j <= i) | (j < doc.sum(1).view(-1, 1, 1, 1) // 2),
    "chunks in a window": lambda i, j, doc, keep: (i // 96 == j // 96) & ((i - j).abs() < 40),
}


def regions(name="scored_attention"):
    passes = (each for graph in fusionbackend.reports() for part in graph.subgraphs for each in part.passes)
    found = (x for each in passes for x in each.regions if x.name == name and x.executor == "triton")
    return [region for region in found for _ in range(region.count)]


def attend_with(mask, dropout=0.0):
    def attend(q, k, v, doc, keep):
        i, j = torch.arange(q.shape[2], device=q.device)[:, None], torch.arange(k.shape[2], device=q.device)
        k, v = (x[:, :, None].expand(-1, -1, q.shape[1] // x.shape[1], -1, -1).flatten(1, 2) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, mask(i, j, doc, keep), dropout)

    return attend


def operands(target, length=150, head=16, dtype=HALF, heads=(2, 1, 1)):
    position = torch.arange(length, device=target.device)
    doc, keep = (
        (position > target.tensor([[30], [length - 9]])).long(),
        position >= target.tensor([[0], [70]]),
    )
    q, k, v = (target.randn(2, length, count, head, dtype=dtype, grad=False) for count in heads)
    return *(x.transpose(1, 2).requires_grad_() for x in (q, k, v)), doc, keep


@pytest.fixture
def sources(monkeypatch):
    """The code of each attention region that is generated."""
    found, generate = [], AttentionRegion.generate
    monkeypatch.setattr(
        AttentionRegion, "generate", lambda x, *args: generate(x, *args) or found.append(x.source)
    )
    return found


@pytest.fixture
def launches(monkeypatch):
    """The name and the tensors of each kernel that is launched."""
    seen = []
    for kind in (launcher.Launcher, launcher.GpuLauncher):

        def launch(self, stream, programs, tensors, *rest, call=kind.__call__, **named):
            call(self, stream, programs, tensors, *rest, **named)
            seen.append((self._name, tensors))

        monkeypatch.setattr(kind, "__call__", launch)
    return seen


@pytest.mark.parametrize("masking", MASKS)
def test_a_mask_whose_expression_is_known_is_never_built(triton, masking, launches):
    triton.check_accuracy(attend_with(MASKS[masking]), *operands(triton), cudagraphs=False)
    assert len(regions()) == len(regions("scored_attention_backward")) == 1
    assert max(x.numel() for _, tensors in launches for x in tensors) < 150 * 150


@pytest.mark.parametrize("head", [8, 40, 128, 256])
def test_head_sizes(triton, head):
    arguments = operands(triton, 130, head, torch.bfloat16, heads=(1, 1, 1))
    triton.check_accuracy(attend_with(MASKS["documents"]), *arguments, executors="triton")
    assert regions()


@pytest.mark.parametrize("offset", [0, 1], ids=["descriptors", "unaligned"])
def test_a_large_head_whose_slope_is_infinite_at_zero(triton, sources, offset):
    def attend(q, k, v):
        scores = q @ k.mT / 16
        return (scores * scores.abs().sqrt()).softmax(-1) @ v

    flat = (triton.randn(70 * 192 + 1, dtype=HALF, grad=False).abs() + 0.1 for _ in "qkv")
    given = (x[offset : offset + 70 * 192].view(1, 1, 70, 192).requires_grad_() for x in flat)
    triton.check_accuracy(attend, *given)
    assert sum(source.count("make_tensor_descriptor") for source in sources) == 8


@pytest.mark.parametrize(
    ("processors", "parts"),
    [pytest.param(1, 1, marks=pytest.mark.long), (6, 2), pytest.param(132, 4, marks=pytest.mark.long)],
)
@pytest.mark.long_if_interpreted
def test_heads_that_share_keys_are_spread_over_programs_if_those_are_few(
    triton, monkeypatch, processors, parts
):
    monkeypatch.setattr(TritonExecutor, "_card", lambda *_: _Card(processors, 99 << 10))
    seen, generate = [], AttentionRegion.generate
    monkeypatch.setattr(
        AttentionRegion, "generate", lambda x, *args: seen.extend(x.roots) or generate(x, *args)
    )

    def mask(i, j, doc, keep):
        return j <= i + 40 * torch.arange(8, device=i.device).view(1, -1, 1, 1)

    triton.check_accuracy(attend_with(mask), *operands(triton, heads=(8, 2, 2)))
    assert [node.params["parts"] for node in seen if node.prim is P.scored_attention_backward] == [parts]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [HALF, torch.bfloat16], ids=str)
@pytest.mark.parametrize("head", [32, 64, 80, 128, 256])
@pytest.mark.parametrize("length", [512, 777])
def test_long_rows_on_tensor_cores(dtype, head, length):
    target = Target("cuda", "triton")
    target.check_accuracy(attend_with(MASKS["documents"]), *operands(target, length, head, dtype, (4, 2, 2)))
    assert regions()


def test_empty_tiles_are_skipped_and_full_ones_are_known(triton, launches):
    q, k, v, *_ = operands(triton, 256)
    doc = (torch.arange(256, device=triton.device) >= 192).long().expand(2, -1)
    with torch.no_grad():
        triton.compile(attend_with(MASKS["documents"]), cudagraphs=False)(q, k, v, doc, doc)
    (lists,) = (tensors[0] for name, tensors in launches if name == "tile_lists")
    assert lists[0, 0].tolist() == [
        [0, 1, 0, 1, 2, 3, 0],
        [1, 2, 0, 1, 2, 3, 0],
        [2, 3, 0, 1, 2, 3, 0],
        [0, 1, 3, 0, 1, 2, 0],
    ]


def test_a_block_masks_lists_decide_its_tiles_before_its_function_is_asked(triton, launches, sources):
    document = torch.arange(300, device=triton.device) // 270
    visible = lambda b, h, q, k: (q >= k) & (document[q] == document[k])  # noqa: E731
    mask = create_block_mask(visible, None, None, 300, 300, triton.device)
    q = triton.randn(1, 1, 300, 16, dtype=HALF, grad=False)
    triton.compile(lambda q: flex_attention(q, q, q, block_mask=mask), cudagraphs=False)(q)
    (counts,) = (tensors[-1] for name, tensors in launches if name == "tile_counts")
    at = torch.arange(300, device=triton.device)
    entries = F.pad(visible(0, 0, at[:, None], at), (0, 20, 0, 20)).view(5, 64, 5, 64)
    assert torch.equal(counts[0, 0], 2 * entries.sum((1, 3)))
    (source,) = (source for source in sources if "def tile_counts" in source)
    assert [part.count("tl.load") for part in source.split("    if ")] == [2, 2]


@pytest.mark.parametrize("merged", [1, 2])
def test_lists_longer_than_a_block(triton, merged):
    counts = triton.tensor([0, 1, FULL_TILE, FULL_TILE], torch.int32)[triton.randint(0, 4, 2, 1, 3, 600)]
    given = tensor(*counts.shape, dtype=counts.dtype, device=counts.device)
    program = build(lambda x: P.tile_lists(x, merged=merged), given)
    cache = type("NoCache", (), {"get": lambda *_: None, "put": lambda *_: None})()
    compiled = compile_pass("lists", program, [counts.stride()], [EXECUTORS["triton"](cache)], pytest.fail)
    (got,) = compiled.plan.load(compiled.rescue)([counts])
    assert torch.equal(got, P.tile_lists.reference(counts, merged))


def test_layers_share_one_summary_of_their_mask(triton):
    def layers(q, k, v, mask):
        for _ in range(3):
            q = F.scaled_dot_product_attention(q, k, v, mask)
        return q

    q, k, v, doc, _ = operands(triton, 70, heads=(1, 1, 1))
    triton.check_accuracy(layers, q, k, v, doc[:, None, :, None] == doc[:, None, None, :])
    assert (len(regions()), len(regions("tile_lists"))) == (3, 1 + 2)


@pytest.mark.parametrize("form", ["boolean", "lowest", "infinite", "bias"])
def test_a_mask_that_arrives_as_a_tensor_is_read_at_every_call(triton, form):
    q, k, v, *_ = operands(triton, dtype=torch.bfloat16, heads=(1, 1, 1))
    attend = lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask)  # noqa: E731
    compiled, ones = triton.compile(attend), torch.ones(2, 1, 150, 150, dtype=torch.bool, device=q.device)
    mask = torch.empty_like(ones, dtype=torch.bool if form == "boolean" else q.dtype)
    for shown in (ones.tril(), ones.triu(-20)):
        fill = torch.finfo(q.dtype).min if form == "lowest" else -torch.inf
        added = torch.randn(shown.shape).to(q.device) * (form == "bias")
        mask.data.copy_(shown if form == "boolean" else torch.where(shown, added, fill))
        triton.check_accuracy(attend, q, k, v, mask, compiled=compiled)
    assert len(regions()) == 1


@pytest.mark.parametrize("is_masked", [False, True])
def test_a_bias_by_buckets_is_worked_out_once_and_alone_is_left_to_a_library(triton, sources, is_masked):
    def attend(q, k, v, table, keep):
        at = torch.arange(70, device=q.device)
        bias = F.embedding((at - at[:, None]).abs().log1p().long(), table).permute(2, 0, 1)[None].contiguous()
        hidden = torch.where(keep[:, None, None], 0, -1e30).to(q.dtype)
        return F.scaled_dot_product_attention(q, k, v, bias + hidden if is_masked else bias)

    q, k, v, doc, _ = operands(triton, 70, dtype=torch.bfloat16, heads=(2, 2, 2))
    arguments = (q, k, v, triton.randn(5, 2, dtype=q.dtype, grad=False), doc > 0)
    triton.check_accuracy(attend, *arguments)
    assert len(regions()) == is_masked
    assert not any("log1p" in source for source in sources)


@pytest.mark.parametrize("form", ["boolean", "lowest"])
def test_rows_that_see_no_key_are_eagers(triton, form):
    """With a boolean mask, that depends on eager's kernel. A finite mask leaves a uniform row."""

    def mask(i, j, doc, keep):
        shown = (j <= i) & keep[:, None, None]
        return shown if form == "boolean" else torch.where(shown, 0, -1e30).bfloat16()

    q, k, v, doc, keep = operands(triton, dtype=torch.bfloat16)
    got, want = (f(q, k, v, doc, keep) for f in (triton.compile(attend_with(mask)), attend_with(mask)))
    torch.testing.assert_close(got, want, rtol=0.03, atol=0.03)
    if form == "boolean":
        g = torch.randn_like(got)
        gradients = (torch.autograd.grad(out, (q, k, v), g) for out in (got, want))
        torch.testing.assert_close(*gradients, rtol=0.05, atol=0.08)
    assert regions()


@pytest.mark.parametrize("copies", [True, False])
def test_operands_and_cotangents_with_any_strides(triton, monkeypatch, copies):
    if not copies:  # As for a buffer that another of its readers has laid out.
        monkeypatch.setattr(rewrites, "with_channels_together", lambda node, given, strides: given)
    q, k, v = (triton.randn(2, 1, *shape, dtype=HALF) for shape in ((16, 70), (70, 33), (1, 16)))
    mask = (triton.randint(0, 3, 70, 70) > 0).T
    written = lambda q, k, v: (q @ k.mT / 4).masked_fill(~mask, -torch.inf).softmax(-1) @ v  # noqa: E731

    def results(function, *leaves):
        q, k, v = leaves
        out = function(q.mT, k[..., 1::2], v + k[..., :16])
        return dict(enumerate([out, *torch.autograd.grad(out.sum(), leaves)]))

    wide = (x.detach().double().requires_grad_() for x in (q, k, v))
    assert_as_accurate(
        results(triton.compile(written), q, k, v), results(written, q, k, v), results(written, *wide)
    )
    assert regions()


def test_hidden_keys_stay_hidden_at_large_scores(triton):
    q, k, v, doc, keep = (x.detach() for x in operands(triton, dtype=torch.bfloat16))
    function, q, k = attend_with(MASKS["documents"]), q * 256, k * 256
    want = function(q.double(), k.double(), v.double(), doc, keep)
    assert (triton.compile(function)(q, k, v, doc, keep) - want).abs().max() < 0.05


def test_new_lengths_compile_nothing(triton, sources):
    function = attend_with(MASKS["documents"])
    compiled, counts = triton.compile(function, dynamic=None), []
    for length in (100, 70, 128, 3, 131):
        triton.check_accuracy(function, *operands(triton, length), compiled=compiled)
        counts.append(len(sources))
    assert 0 < counts[0] < counts[1] == counts[-1]


def test_dropout_follows_the_seed_and_backward_repeats_it(triton, monkeypatch):
    def fused_on_a_cpu(q, k, v, mask, dropout):
        bias = torch.where(mask, 0, -torch.inf).to(q.dtype)
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, dropout, attn_mask=bias)[0]

    if triton.device == "cpu":  # There torch would take matmuls for dropout.
        monkeypatch.setattr(attention_choice, "attend", fused_on_a_cpu)
    q, k, _, doc, keep = operands(triton, 64, 64, heads=(2, 2, 2))
    # With an identity for the values, the output is the matrix of kept weights itself.
    v = torch.eye(64, device=q.device, dtype=HALF).repeat(2, 2, 1, 1).requires_grad_()
    mask = lambda i, j, doc, keep: (i + j) % 16 != 0  # noqa: E731
    compiled, outputs = triton.compile(attend_with(mask, dropout=0.25)), []
    for seed in (2, 1, 1):
        torch.manual_seed(seed)
        outputs.append(compiled(q / 4, k, v, doc, keep))
    assert torch.equal(outputs[1], outputs[2])
    assert not torch.equal(outputs[0], outputs[1])
    out = outputs[2]
    want = attend_with(mask)(q.double() / 4, k.double(), v.double(), doc, keep)
    is_kept = (out != 0).double()
    assert abs(is_kept[want > 0].mean() - 0.75) < 0.02
    g, weights = torch.randn_like(out), want * is_kept / 0.75
    torch.testing.assert_close(out.double(), weights, rtol=0.01, atol=1e-3)
    expected = (*torch.autograd.grad(weights, (q, k), g.double()), weights.mT.half() @ g)
    torch.testing.assert_close(torch.autograd.grad(out, (q, k, v), g), expected, rtol=0.02, atol=0.01)
    assert regions()


@pytest.mark.gpu
def test_backward_repeats_bit_for_bit():
    target = Target("cuda", "cudnn,triton")
    arguments = operands(target, 777, 64, torch.bfloat16, (4, 2, 2))
    compiled = target.compile(attend_with(MASKS["documents"]))
    first, *others = (
        torch.autograd.grad(compiled(*arguments).square().sum(), arguments[:3]) for _ in range(5)
    )
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other))


def test_what_a_mask_is_made_from_may_be_overwritten_before_backward(triton):
    q, k, v, doc, keep = operands(triton, 70)
    function, gradients = attend_with(MASKS["documents"]), []
    # Eager's cuDNN plan for these shapes may stem from another test, with other strides for the cotangent.
    for call, dtype in ((triton.compile(function), HALF), (function, torch.float64)):
        reused = doc.clone()
        out = call(q.to(dtype), k.to(dtype), v.to(dtype), reused, keep)
        reused.zero_()
        gradients.append(torch.autograd.grad(out.square().sum(), (q, k, v)))
    torch.testing.assert_close(*gradients, rtol=0.02, atol=0.02)
    assert regions()


def test_inside_a_checkpoint(triton):
    def function(*arguments):
        return checkpoint(attend_with(MASKS["documents"]), *arguments, use_reentrant=False).sin()

    triton.check_accuracy(function, *operands(triton, 100))
    assert len(regions()) == 2


@pytest.mark.parametrize(
    "failing", ["scored_attention", "scored_attention_backward", "tile_counts", "tile_lists"]
)
def test_a_kernel_that_fails_hands_over_to_ordinary_primitives(triton, monkeypatch, failing):
    generate = AttentionRegion.generate

    def sabotaged(self, *args):
        if self.name == failing:
            raise RuntimeError("injected")
        generate(self, *args)

    monkeypatch.setattr(AttentionRegion, "generate", sabotaged)
    with pytest.warns(UserWarning, match=f"triton failed on {failing}.*injected"):
        triton.check_accuracy(attend_with(MASKS["documents"]), *operands(triton, 100), strict=False)


def test_check_agrees_with_each_kernel(triton):
    triton.check_accuracy(attend_with(MASKS["documents"]), *operands(triton, 70), check=True)
    assert regions()


@pytest.mark.gpu
def test_a_packed_row_of_65536_tokens_takes_memory_for_its_length_alone():
    target = Target("cuda", "cudnn,triton")
    q, k, v = (target.randn(1, 2, 65536, 64, dtype=torch.bfloat16) for _ in range(3))
    doc = (torch.arange(65536, device="cuda") // 1000)[None]
    compiled, outputs = target.compile(attend_with(MASKS["documents"]), cudagraphs=False), []

    def step():
        outputs.append(compiled(q, k, v, doc, doc))
        outputs[0].sum().backward()

    assert peak_bytes(step, "cuda") < 16 * q.nbytes
    last = [x.detach()[:, :, 65000:].double().requires_grad_() for x in (q, k, v)]
    want = F.scaled_dot_product_attention(*last, is_causal=True)
    got = [x[:, :, 65000:].double() for x in (outputs[0], q.grad, k.grad, v.grad)]
    torch.testing.assert_close(got, [want, *torch.autograd.grad(want.sum(), last)], rtol=0.03, atol=0.03)
