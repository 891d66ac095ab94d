"""`flex_attention` and `create_block_mask` as parts of a supported subgraph."""

import functools
import math

import pytest
import torch
from harness import Target, needs, observe, only_graph
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    and_masks,
    create_block_mask,
    flex_attention,
    or_masks,
)
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fusionbackend
from fusionbackend import Reason, pipeline
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Recompute
from fusionbackend.lowering.recording import flex_attention as recorded

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture(autouse=True)
def backward_on_the_cpu(monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)


@pytest.fixture
def lowered(monkeypatch):
    """The program of each subgraph."""
    programs = []
    monkeypatch.setattr(pipeline, "verify", programs.append)
    return programs


def causal(b, h, q, k):
    return q >= k


def operands(target, batch=2, heads=2, length=20, dtype=torch.float32, grad=True):
    return [target.randn(batch, heads, length, 16, dtype=dtype, grad=grad) for _ in range(3)]


def dense(q, k, v, visible, change=lambda scores: scores):
    """The output and the log-sum-exp, from ordinary ops."""
    wide = torch.promote_types(q.dtype, torch.float32)
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = change(q.to(wide) @ k.to(wide).mT / math.sqrt(q.shape[-1]))
    sees_any = visible.any(-1, keepdim=True)
    scores = scores.masked_fill(~visible & sees_any, -math.inf)
    lse = scores.logsumexp(-1, keepdim=True).masked_fill(~sees_any, -math.inf)
    return (scores.softmax(-1) * sees_any).to(v.dtype) @ v, lse.squeeze(-1)


def with_lse(*args, **kwargs):
    out, aux = flex_attention(*args, **kwargs, return_aux=AuxRequest(lse=True))
    return out, aux.lse


def test_without_a_mask_the_output_lies_like_the_query(cpu):
    def attend(q, k, v):
        return flex_attention(q.transpose(1, 2), k, v, scale=0.3, kernel_options={"BLOCK_M": 16})

    cpu.check(attend, cpu.randn(2, 9, 3, 16), cpu.randn(2, 3, 11, 16), cpu.randn(2, 3, 11, 8))


def test_tensors_that_score_mod_captures_get_gradients(cpu):
    def changing(slopes, relative, bias, gain):
        return lambda score, b, h, i, j: (
            score.tanh() * gain + slopes[h] * (j - i) + relative[i - j, 0] + bias[b, h, i, j]
        )

    # Eager's backward raises for a captured 0-d tensor.
    def reference(q, k, v, *captured):
        at = torch.meshgrid(*map(torch.arange, (2, 2, 20, 20)), indexing="ij")
        return dense(q, k, v, cpu.tensor([True]), lambda scores: changing(*captured)(scores, *at))[0]

    compiled = cpu.compile(lambda q, k, v, *captured: flex_attention(q, k, v, changing(*captured)))
    captured = cpu.randn(2), cpu.randn(40, 2), cpu.randn(2, 2, 20, 20), cpu.randn()
    cpu.check(reference, *operands(cpu), *captured, compiled=compiled)


def test_combined_masks_with_chained_indices_and_rows_that_see_nothing(cpu):
    document = cpu.randint(0, 3, 2, 20).int()
    same = and_masks(lambda b, h, q, k: document[b][q] == document[b][k], lambda b, h, q, k: q > k)
    mask = create_block_mask(or_masks(same, lambda b, h, q, k: q + h == 19), 2, 2, 20, 20, "cpu", 8)
    cpu.check(lambda *qkv: with_lse(*qkv, block_mask=mask), *operands(cpu))


def test_keys_are_shared_by_heads_and_by_the_batch(cpu):
    mask = create_block_mask(causal, 2, None, 20, 20, "cpu")
    q, k, v = cpu.randn(2, 4, 20, 16), *operands(cpu, batch=1)[:2]
    cpu.check(lambda *qkv: flex_attention(*qkv, block_mask=mask, enable_gqa=True), q, k, v)


@pytest.mark.parametrize("has_full_blocks", [False, True])
def test_only_listed_blocks_are_seen_and_full_ones_ignore_mask_mod(cpu, has_full_blocks):
    def lists(counts, indices):
        return [cpu.tensor(x, torch.int32)[None, None] for x in (counts, indices)]

    partial = lists([1, 2, 0], [[0, 99, -7], [2, 1, 0], [1, 1, 1]])
    full = lists([1, 0, 1], [[2, 1, 1], [0, 0, 0], [0, 2, 2]]) if has_full_blocks else []
    mask = BlockMask.from_kv_blocks(*partial, *full, BLOCK_SIZE=(8, 7), mask_mod=causal, seq_lengths=(20, 20))
    q, k = torch.arange(20)[:, None], torch.arange(20)
    visible = cpu.tensor([[1, 0, 0], [0, 1, 1], [0, 0, 0]], torch.bool)[q // 8, k // 7] & (q >= k)
    visible |= cpu.tensor([[0, 0, 1], [0, 0, 0], [1, 0, 0]], torch.bool)[q // 8, k // 7] & has_full_blocks
    compiled = cpu.compile(lambda *qkv: with_lse(*qkv, block_mask=mask))
    cpu.check(lambda *qkv: dense(*qkv, visible), *operands(cpu), compiled=compiled)


@pytest.mark.parametrize("dynamic", [True, None])
def test_one_graph_serves_all_lengths(cpu, dynamic):
    def attend(q, k, v, mask):
        length = q.shape[2]
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + (j - i) / length, mask), flex_attention(
            q, k, v
        )

    compiled = cpu.compile(attend, dynamic=dynamic)
    for length in (20, 27, 41):
        mask = create_block_mask(causal, None, None, length, length, "cpu", 8)
        cpu.check(attend, *operands(cpu, heads=7, length=length), mask, compiled=compiled)
    assert len(fusionbackend.reports()) == (1 if dynamic else 2)


def test_a_block_mask_of_the_wrong_size_raises_as_in_eager(cpu):
    mask = create_block_mask(causal, None, None, 16, 16, "cpu")
    attend, kinds = lambda *qkv: flex_attention(*qkv, block_mask=mask), []
    for call in (attend, cpu.compile(attend, fullgraph=False)):
        with pytest.raises((ValueError, RuntimeError), match="created for a smaller length") as caught:
            call(*operands(cpu))
        kinds.append(caught.type)
    assert kinds[0] is kinds[1]


def test_autocast_rounds_the_operands_but_not_the_scores(cpu):
    def attend(q, k, v):
        with torch.autocast("cpu", torch.bfloat16):
            return with_lse(q * 4, k, v)

    cpu.check(attend, *operands(cpu, grad=False), tolerance={"rtol": 1e-2, "atol": 1e-4})


def test_in_a_checkpoint_and_without_gradients(cpu):
    mask = create_block_mask(causal, None, None, 20, 20, "cpu")

    def attend(q, k, v):
        with torch.no_grad():
            frozen = flex_attention(q, k, v, block_mask=mask)
        return frozen, checkpoint(flex_attention, q, k, v + frozen, None, mask, use_reentrant=False)

    cpu.check(attend, *operands(cpu, dtype=torch.float64))


def test_layers_share_one_small_mask_and_each_has_one_reduction(cpu, lowered):
    document = cpu.randint(0, 3, 20)
    visible = and_masks(causal, lambda b, h, q, k: document[q] == document[k])
    mask = create_block_mask(visible, None, None, 20, 20, "cpu", 8)

    def layers(q, k, v):
        return with_lse(flex_attention(q, k, v, block_mask=mask), k, v, block_mask=mask)

    cpu.compile(layers)(*operands(cpu))
    (program,) = lowered
    reductions = [node for node in program.nodes if isinstance(node.prim, type(P.sum).__base__)]
    assert [(node.prim, node.origin.op) for node in reductions] == [(P.softmax_stats, "flex_attention")] * 2
    (stretched,) = {node.inputs[0].node.inputs[0] for node in reductions}
    assert stretched.made_by(P.broadcast).inputs[0].shape == (1, 1, 20, 20)


def test_a_score_mod_that_does_not_lower_falls_back(cpu):
    def attend(q, k, v):
        return flex_attention(q, k, v, lambda score, *_: score + torch.special.bessel_j0(score.detach()))

    cpu.check(attend, *operands(cpu), strict=False, fallback="eager")
    (fallback,) = only_graph().fallbacks
    assert (fallback.op, fallback.reason) == ("flex_attention", Reason.UNSUPPORTED_OP)
    assert "bessel_j0" in fallback.detail


def test_a_score_mod_that_no_kernel_could_hold_falls_back(triton):
    def attend(q, k, v, gains):
        return flex_attention(q, k, v, lambda score, *_: (score * gains).tanh().sum())

    args = *operands(triton, 1, 1, 64, grad=False), triton.randn(3, grad=False)
    triton.check(attend, *args, strict=False, fallback="eager")
    assert "not elementwise" in only_graph().fallbacks[0].detail


def test_indexing_by_positions_is_a_view_unless_it_repeats_one(cpu, lowered):
    def function(x):
        i, j = torch.arange(3), torch.arange(4)[:, None]
        return x[i, j], x[:, j, i], x[i, torch.arange(1)], x[i, i]

    cpu.check(function, cpu.randn(4, 5, 3))
    assert [node.prim for node in lowered[0].nodes].count(P.gather) == 1


@pytest.mark.parametrize(
    ("shape", "dtype", "has_kernel", "obstacle"),
    [
        ((64, 256), torch.float16, True, None),
        ((63, 512), torch.float64, False, None),
        ((64, 64), torch.float64, True, "float64"),
        ((64, 257), torch.float16, True, "up to 256"),
        ((64, 64), torch.float16, False, "triton"),
    ],
)
def test_what_keeps_a_gpu_from_the_kernel(shape, dtype, has_kernel, obstacle):
    x = torch.empty(1, 1, *shape, dtype=dtype)
    found = recorded._obstacle_to_kernel(x, x, has_kernel)
    assert obstacle in found if obstacle else found is None


def attention_kernels():
    """How many each pass launches."""
    (subgraph,) = only_graph().subgraphs
    return [
        sum(region.count for region in each.regions if region.name.startswith("scored_attention"))
        for each in subgraph.passes
    ]


def test_the_kernel_gives_the_log_sum_exp_and_its_gradient(triton):
    at = torch.arange(140, device=triton.device)
    document, slopes = at // 90, triton.tensor([0.01, 0.02])
    visible = and_masks(causal, lambda b, h, q, k: document[q] == document[k])
    mask = create_block_mask(visible, None, None, 140, 140, triton.device)

    def attend(q, k, v):
        return with_lse(q, k, v, lambda s, b, h, i, j: s + slopes[h] * (j - i), mask, enable_gqa=True)

    def reference(q, k, v):
        seen = (at[:, None] >= at) & (document[:, None] == document)
        return dense(q, k, v, seen, lambda scores: scores + slopes[:, None, None] * (at - at[:, None]))

    q, k, v = (triton.randn(1, heads, 140, 16, dtype=torch.float16) for heads in (2, 1, 1))
    triton.check_accuracy(reference, q, k, v, compiled=triton.compile(attend))
    assert all(attention_kernels())


def test_the_kernel_serves_all_lengths_without_gradients(triton):
    def attend(q, k, v, mask):
        with torch.no_grad():
            return flex_attention(q, k, v, lambda score, *_: (score / 3).tanh() * 3, mask)

    compiled = triton.compile(attend, dynamic=True)
    for length in (140, 150):
        mask = create_block_mask(lambda b, h, q, k: q > k, None, None, length, length, triton.device)
        args = operands(triton, 1, 1, length, torch.float16, grad=False)
        triton.check(attend, *args, mask, compiled=compiled, tolerance={"rtol": 4e-3, "atol": 4e-3})
    assert attention_kernels() == [1]


def test_a_selective_checkpoint_is_asked_about_the_whole_op(cpu, lowered):
    asked = []

    def policy(ctx, op, *args, **kwargs):
        asked.append(str(op))
        return CheckpointPolicy.MUST_SAVE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    cpu.compile(lambda *qkv: checkpoint(flex_attention, *qkv, use_reentrant=False, context_fn=contexts))(
        *operands(cpu)
    )
    assert asked.count("flex_attention") == 1
    (body,) = (inner for node in lowered[0].nodes for inner in node.programs)
    assert [node.scope.recompute for node in body.nodes if node.prim is P.matmul] == [
        Recompute.ALL,
        Recompute.NONE,
    ]


@torch.library.custom_op("flex_tests::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Like `varlen_attn`, it hands its backward a generator's state."""
    return x * 3, torch.tensor([3, 0], dtype=torch.uint64, device=x.device)


@torch.library.custom_op("flex_tests::scaled_backward", mutates_args=())
def scaled_backward(g: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
    return g * state.tolist()[0]


scaled.register_fake(lambda x: (torch.empty_like(x), x.new_empty(2, dtype=torch.uint64)))
scaled_backward.register_fake(lambda g, state: torch.empty_like(g))
scaled.register_autograd(
    lambda ctx, g, _: scaled_backward(g, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
)


def test_a_custom_op_may_save_unsigned_words_for_its_backward(triton):
    triton.check(lambda x: scaled(x.sin())[0].cos(), triton.randn(5))


def test_arithmetic_on_unsigned_words_falls_back(cpu):
    cpu.check(lambda x: scaled(x)[1].float(), cpu.randn(5, grad=False), strict=False)
    assert [each.reason for each in only_graph().fallbacks] == [Reason.UNSUPPORTED_TENSOR]


@pytest.mark.gpu
def test_varlen_attn_stays_in_the_subgraph():
    from torch.nn.attention.varlen import varlen_attn

    gpu = Target("cuda", "cudnn,triton")
    starts = gpu.tensor([0, 100, 256], torch.int32)

    def attend(q, k, v):
        return varlen_attn(q * 2, k, v, starts, starts, 156, 156, window_size=(-1, 0)) * 2

    args = (gpu.randn(256, 2, 64, dtype=torch.float16) for _ in range(3))
    gpu.check(attend, *args, tolerance={"rtol": 1e-2, "atol": 1e-2})
    assert [each.kind for each in only_graph().subgraphs] == ["supported"]


def tensors_of(mask):
    return [x for x in mask.as_tuple() if isinstance(x, torch.Tensor)]


def test_create_block_mask_compiles(native):
    document = native.randint(0, 2, 2, 50).sort().values

    def visible(b, h, q, k):
        return (document[b, q] == document[b][k]) & (q + h >= k)

    arguments = (visible, 2, 3, 50, 45, native.device, 8)
    got, want = native.compile(create_block_mask)(*arguments), create_block_mask(*arguments)
    torch.testing.assert_close(tensors_of(got), tensors_of(want))
    assert [each.kind for each in only_graph().subgraphs] == ["supported"]


def test_a_mask_is_made_and_used_in_one_graph_for_all_lengths(cpu):
    def attend(q, k, v, document):
        length = len(document)
        visible = and_masks(causal, lambda b, h, i, j: document[i] == document[j])
        return flex_attention(q, k, v, block_mask=create_block_mask(visible, 1, 1, length, length, "cpu", 8))

    compiled = cpu.compile(attend, dynamic=True)
    for length in (20, 35):
        cpu.check(attend, *operands(cpu, length=length), cpu.randint(0, 3, length), compiled=compiled)
    only_graph()


def test_vmap_has_gradients_views_and_writes(cpu):
    def function(x, w, y):
        def row(a, b):
            b.mul_(2)
            return (a @ w).sin() * a.sum(), b[1:]

        return torch.vmap(row, (1, 0), (1, 0))(x + 1, y)

    cpu.check(function, cpu.randn(4, 3), cpu.randn(4, 5), cpu.randn(3, 6, grad=False))


def test_a_vmap_that_does_not_lower_is_one_fallback(cpu):
    cpu.check(lambda x: torch.vmap(torch.histc)(x + 1).sin(), cpu.randn(3, 4, grad=False), strict=False)
    assert [(each.op, each.reason) for each in only_graph().fallbacks] == [("vmap", Reason.UNSUPPORTED_OP)]
    assert "histc" in only_graph().fallbacks[0].detail


@needs("transformers")
def test_a_transformers_model_with_padding(cpu):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Gemma2Config(
        vocab_size=50, num_hidden_layers=2, head_dim=16, sliding_window=8, **sizes
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    ids, kept = cpu.randint(1, 50, 2, 20), torch.arange(20) < cpu.tensor([[20], [13]])

    def run(embedded):
        return model(inputs_embeds=embedded, attention_mask=kept, use_cache=False).last_hidden_state[:, :13]

    embedded = model.embed_tokens(ids).detach().requires_grad_()
    want = observe(run, [embedded])
    model.set_attn_implementation("flex_attention")
    got = observe(cpu.compile(run, fullgraph=False), [embedded])
    assert got.pop("facts") == want.pop("facts")
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
