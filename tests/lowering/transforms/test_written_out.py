"""Attention that is written out as matmul, softmax and matmul becomes one node, unless that could show."""

import copy
import functools
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from harness import assert_as_accurate, cotangent_for
from ir_programs import CPU, assert_positive, assert_same_values, build, half, names, nodes_of, tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fusionbackend
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.aten.gradients import with_gradient
from fusionbackend.lowering.aten.reductions import first_extreme
from fusionbackend.lowering.ir import Context, Origin, Recompute, Scope, rewrite
from fusionbackend.lowering.ir.verify import verify
from fusionbackend.lowering.prims.unfused_attention import written_out
from fusionbackend.lowering.symbolic.sizes import symbol
from fusionbackend.lowering.transforms.written_attention.written_out import fuse_written_out_attention

# Some sizes are equal, so that no shape rule catches dimensions that are mixed up.
B, H, L, D = 2, 2, 66, 16
CHECKPOINT = Scope("checkpoint", Recompute.ALL, spares_memory=True)
KEEP_MATMULS = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.bmm.default])


def cases(**named):
    return pytest.mark.parametrize("case", named.values(), ids=named)


def single(*shape):
    return tensor(*shape, dtype=torch.float32)


def matrices(x):
    return P.reshape(x, shape=(math.prod(x.shape[:-2]), *x.shape[-2:]))


def times(a, b):
    return P.reshape(P.matmul(matrices(a), matrices(b)), shape=(*a.shape[:-1], b.shape[-1]))


def products(q, k):
    return times(q, P.transpose(k))


def softmax(x, dim=-1, is_safe=False):
    peak, total = P.peak_and_total(x, (dim % x.rank,))
    return P.exp_below(x, peak) * P.reciprocal(P.where(P.eq(total, 0), 1, total) if is_safe else total)


def logsumexp(x):
    peak, total = P.peak_and_total(x, (3,))
    return peak + P.log(total)


def draw(like):
    (seed,) = like.builder.apply(P.seed, (), {"device": CPU})
    return P.uniform(seed, shape=like.shape, stream=1)


def dropped(x, scale=1 / 0.75):
    return x * P.where(P.ge(draw(x), 0.25), scale, P.full_like(x, 0))


def causal(x):
    return P.where(P.ge(P.positions(x, 2), P.positions(x, 3)), x, -math.inf)


def attention(change=lambda scores, bias: scores, weigh=softmax):
    return lambda q, k, v, bias: times(weigh(change(products(q, k), bias)), v)


def program_of(function, length=L, key_length=L):
    """In float32, where results can be compared closely. Only `flex_attention` is fused in that dtype."""

    def as_flex_attention(*inputs):
        inputs[0].builder.origin = Origin(op="flex_attention")
        return function(*inputs)

    keys = single(B, H, key_length, D)
    return build(as_flex_attention, single(B, H, length, D), keys, keys, single(1, H, length, length))


def fused(program, needs_gradient=True):
    context = Context([needs_gradient] * len(program.inputs), scores_attention=lambda device: True)
    after = fuse_written_out_attention(program, context)
    verify(after)
    return after


def assert_fused(before, count=1, **settings):
    after = fused(before, **settings)
    assert len(nodes_of(after, P.scored_attention)) == count
    assert not {"matmul", "softmax_stats"} & set(names(after))
    inputs = [torch.randn([getattr(size, "hint", size) for size in x.shape]) / 2 for x in before.inputs]
    plain = rewrite(
        after, lambda node, given: written_out(node, given) if node.prim is P.scored_attention else None
    )
    assert_same_values(before, plain, inputs)
    return after


def with_sinks(shift=lambda x: 0, sinks_first=False, start=None):
    def function(q, k, v, bias):
        sinks = P.broadcast_to(P.narrow(P.narrow(bias, 2, 0, 1), 3, 0, 1), (*q.shape[:3], 1))
        pieces = [causal(products(q, k)), sinks]
        joined = P.cat(*pieces[:: -1 if sinks_first else 1], dim=3)
        weights = softmax(joined - top if (top := shift(joined)) else joined)
        return times(P.narrow(weights, 3, int(sinks_first) if start is None else start, k.shape[2]), v)

    return function


def in_three_dimensions(q, k, v, bias):
    addend = matrices(P.broadcast_to(bias, (B, H, L, L)))
    scores = P.matmul(matrices(q), P.transpose(matrices(k)), addend)
    return P.matmul(softmax(matrices(causal(P.reshape(scores, shape=(B, H, L, L))))), matrices(v))


def with_heads_last(q, k, v, bias):
    scores = P.permute(products(q, k), dims=(0, 2, 3, 1)) + P.permute(bias, dims=(0, 3, 2, 1))
    weights = P.permute(softmax(scores, 2), dims=(0, 3, 1, 2))
    return times(weights, v), P.log(P.peak_and_total(scores, (2,))[1]) + P.peak_and_total(scores, (2,))[0]


def with_grouped_rows(q, k, v, bias):
    """As einsum has it: the heads that share keys are rows of one matrix, and in another order at the end."""
    k, v = (matrices(P.narrow(x, 1, 0, 1)) for x in (k, v))
    scores = P.reshape(products(P.reshape(q, shape=(B, H * L, D)), k), shape=(B, H, L, L))
    return P.matmul(P.reshape(P.transpose(softmax(scores + bias), 1, 2), shape=(B, L * H, L)), v)


def with_values_on_the_left(q, k, v, bias):
    return times(P.transpose(v), P.transpose(softmax(products(q, k) + bias)))


def with_logsumexp_before_the_values(q, k, v, bias):
    scores = causal(products(q, k))
    total = P.exp(logsumexp(scores) * 0.5)
    return times(softmax(scores, is_safe=True), P.sin(v)), total


@cases(
    plain=attention(),
    capped=attention(lambda s, bias: causal(P.tanh(s * 0.25) * 4 + bias)),
    scores_read_twice=attention(lambda s, bias: s * P.sigmoid(s)),
    changed_in_place=attention(lambda s, bias: P.overwrite(s + bias, s)),
    rows_without_keys=attention(
        lambda s, bias: P.where(P.gt(P.positions(s, 2), 3), s, -math.inf), lambda s: softmax(s, is_safe=True)
    ),
    sinks=with_sinks(),
    sinks_first=with_sinks(sinks_first=True),
    sinks_less_their_max=with_sinks(lambda x: first_extreme(P.amax, x, 3)[0]),
    less_a_detached_max=attention(lambda s, bias: s - P.amax(P.stop_gradient(s), dims=(3,))),
    three_dimensions=in_three_dimensions,
    heads_last=with_heads_last,
    grouped_rows=with_grouped_rows,
    values_on_the_left=with_values_on_the_left,
    logsumexp=with_logsumexp_before_the_values,
)
def test_a_form_becomes_one_node(case):
    assert_fused(program_of(case))


def test_sizes_may_be_restated_between_the_matmuls():
    length, key_length = symbol("s", L, 2), symbol("t", L, 2)

    def function(q, k, v, bias):
        scores = P.restate(products(q, k), shape=(B, H, length, length))
        return times(softmax(scores + bias), P.restate(v, shape=q.shape))

    assert_fused(program_of(function, length, key_length))


def test_a_small_operand_stays_small():
    def function(q, k, v, bias):
        by_key = P.reshape(P.narrow(P.narrow(q, 2, 0, 1), 3, 0, 1), shape=(B * H, 1, 1))
        scores = P.reshape(matrices(products(q, k)) * by_key, shape=(B, H, L, L))
        return times(softmax(scores), v)

    (node,) = nodes_of(assert_fused(program_of(function)), P.scored_attention)
    assert node.inputs[0].shape == (B, H, L, D)
    assert not any(x.shape[2:] == (L, L) for x in node.inputs)


def test_attentions_that_share_their_scores_are_fused_together_or_not_at_all():
    def function(q, k, v, bias):
        weights = softmax(products(q, k))
        return times(weights, v), times(weights, k), times(softmax(causal(products(q, k))), v)

    assert_fused(program_of(function), count=3)
    before = program_of(lambda q, k, *rest: [*function(q, k, *rest), causal(products(q, k))])
    assert fused(before) is before


def test_markers_do_not_count_where_nothing_needs_a_gradient():
    function = attention(lambda s, bias: P.stop_gradient(s), lambda s: P.stop_gradient(softmax(s)))
    assert_fused(program_of(function), needs_gradient=False)


def test_the_node_takes_over_the_draw_and_the_scope():
    def function(q, k, v, bias):
        v = P.sin(v)
        q.builder.scope = CHECKPOINT
        return times(dropped(softmax(products(q, k))), v)

    after = fused(program_of(function))
    (node,), (uniform,) = nodes_of(after, P.scored_attention), nodes_of(after, P.uniform)
    assert node.scope == uniform.scope == CHECKPOINT
    assert uniform.params["stream"] == 1 and uniform.output.numel < B * H * L * L


def also(extra, weigh=softmax):
    def function(q, k, v, bias):
        scores = products(q, k) + bias
        weights = weigh(scores)
        return times(weights, v), extra(scores, weights, v)

    return function


def across_scopes(q, k, v, bias):
    scores = products(q, k)
    q.builder.scope = CHECKPOINT
    return times(softmax(scores), v)


def with_an_effect_after_the_logsumexp(q, k, v, bias):
    total = logsumexp(products(q, k))
    assert_positive(P.abs(v))
    return times(softmax(products(q, k)), P.sqrt(v)), total


def with_values_from_the_logsumexp(q, k, v, bias):
    return times(softmax(products(q, k)), v * logsumexp(products(q, k)))


def less_the_max(scores):
    return scores - P.amax(scores, dims=(3,))


def hooked(x):
    return with_gradient(x, [x], lambda g, _: [g * 2])


@cases(
    weights_returned=also(lambda scores, weights, v: weights),
    scores_returned=also(lambda scores, weights, v: scores),
    scores_summed=also(lambda scores, weights, v: P.sum(scores, dims=(3,))),
    draw_read=also(lambda scores, weights, v: P.sum(draw(weights), dims=(3,)), lambda s: dropped(softmax(s))),
    one_dropout_for_two=also(lambda scores, weights, v: times(weights, -v), lambda s: dropped(softmax(s))),
    dropout_without_its_scale=attention(weigh=lambda s: dropped(softmax(s), scale=1)),
    weights_scaled=attention(weigh=lambda s: softmax(s) * 2),
    weights_truncated=attention(weigh=lambda s: P.convert(P.convert(softmax(s), torch.int32), s.dtype)),
    weights_detached=attention(weigh=lambda s: P.stop_gradient(softmax(s))),
    scores_detached=attention(lambda s, bias: P.stop_gradient(s) + bias),
    weights_hooked=attention(weigh=lambda s: hooked(softmax(s))),
    scores_hooked=attention(lambda s, bias: hooked(s)),
    softmax_over_queries=attention(weigh=lambda s: softmax(s, 2)),
    weights_transposed=attention(weigh=lambda s: P.transpose(softmax(s))),
    heads_swapped_with_batch=attention(weigh=lambda s: P.transpose(softmax(s), 0, 1)),
    scores_made_symmetric=attention(lambda s, bias: s + P.transpose(s)),
    scores_normalised=attention(lambda s, bias: s / P.sum(s * s, dims=(3,))),
    less_the_max_of_columns=attention(lambda s, bias: s - P.amax(s, dims=(2,))),
    shifted_statistics=also(
        lambda scores, weights, v: logsumexp(less_the_max(scores)), lambda s: softmax(less_the_max(s))
    ),
    shifted_and_safe=attention(weigh=lambda s: softmax(less_the_max(s), is_safe=True)),
    wrong_column_dropped=with_sinks(start=1),
    values_of_another_dtype=lambda q, k, v, bias: times(
        P.convert(softmax(products(q, k)), torch.float16), P.convert(v, torch.float16)
    ),
    across_scopes=across_scopes,
    effect_in_between=with_an_effect_after_the_logsumexp,
    values_from_the_logsumexp=with_values_from_the_logsumexp,
)
def test_a_form_is_left_alone(case):
    before = program_of(case)
    assert fused(before) is before


def test_it_takes_low_precision_enough_queries_and_an_executor():
    def function(q, k, v):
        return times(P.convert(softmax(P.widen(products(q, k))), v.dtype), v)

    suitable, short, wide = (
        build(function, *[x] * 3) for x in (half(B, L, D), half(B, 8, D), single(B, L, D))
    )
    assert "scored_attention" in names(fused(suitable))
    assert fused(short) is short and fused(wide) is wide
    assert fuse_written_out_attention(suitable, Context()) is suitable


# From the user's code to the kernels


def fused_launches(kernels=("scored_attention", "attention")):
    """In each pass that has any. With cuDNN, plain scores are its work."""
    passes = (each for graph in fusionbackend.reports() for part in graph.subgraphs for each in part.passes)
    counts = (
        sum(x.count for x in each.regions if x.name.removesuffix("_backward") in kernels) for each in passes
    )
    return [count for count in counts if count]


def manual(q, k, v, dropout=0.0):
    scores = (q @ k.transpose(-2, -1)) * (1 / math.sqrt(k.size(-1)))
    is_future = torch.ones(scores.shape[-2:], device=q.device).tril() == 0
    return F.dropout(F.softmax(scores.masked_fill(is_future, -math.inf), dim=-1), dropout) @ v


def in_place_with_logsumexp(q, k, v):
    scores = q @ k.mT
    scores *= 0.25
    scores = scores.clamp(-2, 2)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def grouped_einsum(q, k, v):
    scores = torch.einsum(
        "bhgqd,bhkd->bhgqk",
        q.unsqueeze(1),
        k[:, :1],
    )
    return torch.einsum("bhgqk,bhkd->bqhgd", (scores / 4).softmax(-1), v[:, :1])


@cases(
    manual=manual,
    in_place_with_logsumexp=in_place_with_logsumexp,
    grouped_einsum=grouped_einsum,
    checkpointed=lambda *operands: checkpoint(manual, *operands, use_reentrant=False),
    selectively_checkpointed=lambda *operands: checkpoint(
        manual, *operands, use_reentrant=False, context_fn=KEEP_MATMULS
    ),
)
def test_a_function_is_as_accurate_as_eager(triton, case):
    triton.check_accuracy(case, *(triton.randn(1, H, L, D, dtype=torch.float16) for _ in "qkv"))
    assert len(fused_launches()) == 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_row_that_a_finite_number_hides_is_uniform_as_in_eager(triton, dtype):
    def function(q, k, v, is_hidden):
        mask = torch.zeros_like(is_hidden, dtype=dtype).masked_fill(is_hidden, torch.finfo(dtype).min)
        return (q @ k.mT / 4 + mask).softmax(-1) @ v

    operands = [triton.randn(1, 1, L, D, dtype=dtype, grad=False) for _ in "qkv"]
    is_hidden = torch.ones(L, L, dtype=torch.bool, device=triton.device).triu(-2)
    got, want = (each(*operands, is_hidden)[0, 0, :3] for each in (triton.compile(function), function))
    torch.testing.assert_close(got, want, rtol=0, atol=torch.finfo(dtype).eps)
    assert fused_launches() == [1]


@cases(manual=manual, in_place_with_logsumexp=in_place_with_logsumexp)
def test_inference_is_fused(triton, case):
    with torch.no_grad():
        triton.check_accuracy(case, *(triton.randn(1, H, L, D, dtype=torch.bfloat16) for _ in "qkv"))
    assert fused_launches() == [1]


def test_backward_drops_what_forward_dropped(triton):
    q, k = (triton.randn(1, 1, 64, D, dtype=torch.float16) for _ in "qk")
    identity = torch.eye(64, dtype=q.dtype, device=q.device).view(1, 1, 64, 64).requires_grad_()
    weights = triton.compile(manual)(q, k, identity, 0.25)
    weights.backward(identity.detach())
    undropped = manual(q.float(), k.float(), identity.float())
    assert 0.7 < weights.count_nonzero() / undropped.count_nonzero() < 0.8
    torch.testing.assert_close(weights, (undropped * (weights != 0) / 0.75).half(), rtol=2e-3, atol=1e-5)
    torch.testing.assert_close(identity.grad, weights.mT)
    assert len(fused_launches()) == 2


DECODER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
GROUPED = DECODER | {"num_key_value_heads": 1, "head_dim": D}
MODELS = {
    "llama": GROUPED,
    "gemma2": GROUPED | {"attn_logit_softcapping": 0.5, "sliding_window": 30, "query_pre_attn_scalar": 1},
    # Its last padded queries see nothing but the sink.
    "gpt_oss": GROUPED | {"num_local_experts": 1, "num_experts_per_tok": 1, "sliding_window": 20},
    "bloom": {"hidden_size": 32, "n_layer": 1, "n_head": 2},
    "mpt": {"d_model": 32, "n_layers": 1, "n_heads": 2},
    "t5": {"d_model": 32, "d_kv": D, "num_heads": 2, "num_layers": 2, "d_ff": 16, "dropout_rate": 0},
    "gpt2": {"n_embd": 32, "n_layer": 1, "n_head": 2},
    "bert": DECODER,
}


@pytest.mark.parametrize(
    ("family", "dynamic"),
    [
        *((family, family == "bloom") for family in ("gemma2", "gpt_oss", "bloom", "t5")),
        *(pytest.param(x, True, marks=pytest.mark.long) for x in MODELS if x != "bloom"),
    ],
)
def test_a_model_with_eager_attention(triton, small_interpreter, family, dynamic):
    config = transformers.AutoConfig.for_model(family, vocab_size=32, use_cache=False, **MODELS[family])
    kind = transformers.AutoModelForTextEncoding if family == "t5" else transformers.AutoModel
    model = kind.from_config(config, attn_implementation="eager").eval().to(triton.device, torch.float16)
    if family == "gpt_oss":  # Its experts take no float64.
        model.layers[0].mlp.forward = lambda x: (x, None)
    tokens = triton.randint(1, 32, 2, L)
    mask = (torch.arange(L) < torch.tensor([[L], [40]])).to(triton.device, torch.int64)

    def results(call, owner):
        hidden = call(input_ids=tokens, attention_mask=mask).last_hidden_state
        hidden.backward(cotangent_for(hidden) / 16)
        gradients = {name: x.grad for name, x in owner.named_parameters() if x.grad is not None}
        return {"hidden": hidden.detach(), **gradients}

    eager, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    got = results(triton.compile(model, dynamic=dynamic), model)
    assert_as_accurate(got, results(eager, eager), results(exact, exact))
    assert fused_launches()[0] == config.num_hidden_layers
