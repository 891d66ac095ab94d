"""Whole Hugging Face models in strict mode, and the programs that have broken other compilers."""

import copy

import demo
import pytest
import torch
import torch.nn.functional as F
import transformers
import zoo
from harness import assert_as_accurate, only_graph, peak_bytes

import fusionbackend

SMALL = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 101}
DECODER = SMALL | {"num_key_value_heads": 2, "intermediate_size": 88}
# With heads one wide, the rotary half is an empty slice and Q and K broadcast wider than V.
NARROW_HEADS = DECODER | {
    "hidden_size": 28,
    "num_attention_heads": 28,
    "num_hidden_layers": 1,
    "pad_token_id": 15,
}


def build(target, kind, config, dtype, head="AutoModelForCausalLM"):
    config = transformers.AutoConfig.for_model(kind, **config)
    return getattr(transformers, head).from_config(config, dtype=dtype).to(target.device).train()


def batch(target, rows, length, padded=False, classes=16):
    ids = target.randint(0, classes, rows, length)
    if not padded:
        return {"input_ids": ids, "labels": ids}
    mask = (torch.arange(length) < torch.linspace(length, length // 2, rows)[:, None]).to(target.device)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


@pytest.mark.parametrize(
    ("kind", "config", "padded"),
    [
        ("qwen2", DECODER | {"tie_word_embeddings": True}, False),
        ("qwen2", NARROW_HEADS, False),
        ("llama", DECODER, True),
        ("falcon", SMALL | {"num_kv_heads": 2, "new_decoder_architecture": True}, False),
    ],
    ids=["qwen2", "qwen2-narrow-heads", "llama-padded", "falcon"],
)
@pytest.mark.usefixtures("small_interpreter")
def test_bfloat16_decoder(target, kind, config, padded):
    model = build(target, kind, config, torch.bfloat16)
    inputs = batch(target, 2, 24, padded)
    runs = zoo.results(target.compile(model), model, inputs), zoo.results(model, model, inputs)
    assert_as_accurate(*runs, zoo.exact_results(model, inputs))


@pytest.mark.parametrize(
    ("kind", "head"), [("gpt2", "AutoModelForCausalLM"), ("bert", "AutoModelForMaskedLM")]
)
def test_model_under_autocast(native, kind, head):
    model = build(native, kind, SMALL, torch.float32, head).eval()
    inputs = batch(native, 3, 24, padded=True)
    compiled, exact = native.compile(model, fullgraph=False), zoo.exact_results(model, inputs)
    with torch.autocast(native.device, torch.bfloat16):
        runs = zoo.results(compiled, model, inputs), zoo.results(model, model, inputs)
        with_dropout = zoo.results(compiled.train(), model, inputs)
    assert_as_accurate(*runs, exact)
    assert all(result.isfinite().all() for result in with_dropout.values())
    assert not torch.equal(with_dropout["logits"], runs[0]["logits"])


@pytest.mark.long_if_interpreted
@pytest.mark.usefixtures("small_interpreter")
def test_one_dynamic_compile_of_qwen2_serves_five_sizes(target):
    model = build(target, "qwen2", DECODER | {"num_hidden_layers": 1}, torch.float32)
    compiled = target.compile(model, dynamic=True)
    for rows, length in ((3, 17), (2, 32), (5, 9), (4, 40), (2, 23)):
        inputs = batch(target, rows, length)
        torch.testing.assert_close(
            zoo.results(compiled, model, inputs), zoo.results(model, model, inputs), rtol=1e-3, atol=1e-5
        )
    assert [compiled.name for compiled in only_graph().subgraphs[0].passes] == ["forward", "backward"]


def test_kernels_and_saved_bytes_of_a_decoder_layer(triton, unpacked):
    def measure(layers):
        torch._dynamo.reset()
        config = DECODER | {"num_hidden_layers": layers, "hidden_size": 128, "use_cache": False}
        model = build(triton, "qwen2", config, torch.bfloat16)
        zoo.results(triton.compile(model), model, batch(triton, 1, 64))
        subgraph = fusionbackend.reports()[-1].subgraphs[0]
        passes = [each for each in subgraph.passes if each.name != "mask_check"]
        matmuls = [sum(r.count for r in each.regions if r.name == "matmul") for each in passes]
        return torch.tensor([*(each.launches("triton") for each in passes), *matmuls, subgraph.saved_bytes])

    # Triton's kernels forward and backward, then the matmuls, then the bytes.
    assert (measure(2) - measure(1)).tolist() == [9, 8, 4, 8, 260_624]


def test_200_adamw_steps_follow_eagers_loss_curve(native):
    model = demo.small_qwen2(native.device, hidden=64, layers=2)
    twin, batches = copy.deepcopy(model), demo.text_batches(200, 8, 64, native.device)
    eager, compiled = (
        torch.tensor([loss for loss, _ in demo.train(m, call, batches)])
        for m, call in ((model, model), (twin, native.compile(twin)))
    )
    assert eager[-20:].mean() < 0.6 * eager[0]
    # The demo trains in float32 on the CPU and under bfloat16 autocast on a GPU.
    torch.testing.assert_close(compiled, eager, rtol=0, atol=1e-3 if native.device == "cpu" else 2e-2)


def test_a_checkpointed_llama_needs_no_more_memory_than_in_eager(native):
    model = zoo.build("llama", native.device, num_hidden_layers=6, intermediate_size=256, use_cache=False)
    inputs = zoo.batch("llama", native.device, 8, 128, padded=False)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    peaks = []
    for call in (native.compile(model), model):
        for _ in range(4):
            model.zero_grad()
            peak = peak_bytes(lambda call=call: call(**inputs).loss.backward(), native.device)
        peaks.append(peak)
    assert peaks[0] <= 1.05 * peaks[1]


def test_gradient_checkpointing_compiles_whole_and_saves_less(native):
    model, inputs = (
        build(native, "qwen2", DECODER | {"use_cache": False}, torch.float32),
        batch(native, 2, 24),
    )
    want = zoo.results(model, model, inputs)
    for _ in range(2):
        torch.testing.assert_close(
            zoo.results(native.compile(model), model, inputs), want, rtol=1e-3, atol=1e-5
        )
        model.gradient_checkpointing_enable({"use_reentrant": False})
        torch._dynamo.reset()
    plain, checkpointed = (graph.subgraphs[0].saved_bytes for graph in fusionbackend.reports())
    assert checkpointed < plain / 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("masking", ["none", "causal", "bool", "additive", "empty row"])
@pytest.mark.parametrize("head", [8, 12, 64])
def test_attention(native, dtype, masking, head):
    keep = torch.rand(2, 1, 12, 17, device=native.device) > 0.3
    keep[..., 0] = True
    keep[0, 0, 5] &= masking != "empty row"
    bias = torch.zeros_like(keep, dtype=dtype).masked_fill(~keep, float("-inf"))

    def attend(q, k, v, keep, bias):
        mask = {"bool": keep, "empty row": keep, "additive": bias}.get(masking)
        return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, mask, is_causal=masking == "causal")

    q, k, v = (native.randn(*shape, head, dtype=dtype) for shape in ((2, 12, 3), (2, 3, 17), (2, 3, 17)))
    native.check_accuracy(attend, q, k, v, keep, bias)


def test_attention_with_a_learned_bias_and_grouped_heads(target):
    def attend(q, k, v, bias):
        grouped = F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True)
        return grouped, F.scaled_dot_product_attention(q, k, v, bias, scale=0.2)

    target.check(attend, *(target.randn(2, 4, 8, 16) for _ in range(3)), target.randn(2, 1, 8, 8))


def test_rotary_embedding_then_grouped_heads(target):
    def rotate(angles, q, k, v):
        table = torch.cat([angles.mT] * 2, -1)
        cos, sin = table.cos().to(q.dtype)[:, None], table.sin().to(q.dtype)[:, None]
        q, k, v = (t.unflatten(-1, (-1, 16)).transpose(1, 2) for t in (q, k, v))
        q, k = (t * cos + torch.cat([-t[..., 8:], t[..., :8]], -1) * sin for t in (q, k))
        return q, k, v, *(t[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2) for t in (k, v))

    widths = [target.randn(1, 40, width, dtype=torch.bfloat16) for width in (128, 32, 32)]
    target.check_accuracy(rotate, target.randn(1, 8, 40, grad=False), *widths)


@pytest.mark.parametrize("shape", [(1, 1024), (3, 5), (2, 1, 4), (7,)], ids=str)
def test_table_lookup_by_an_index_of_any_rank(target, shape):
    target.check(
        lambda table, positions: table[positions] * 2, target.randn(50, 16), target.randint(-50, 50, *shape)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_softmax_under_a_mask_built_from_positions(target, dtype):
    def causal_softmax(scores):
        i = torch.arange(scores.shape[-1], device=scores.device)
        return torch.where(i[:, None] >= i, scores, float("-inf")).softmax(-1)

    target.check_accuracy(causal_softmax, target.randn(2, 70, 70, dtype=dtype))
