"""The mask proof, against brute force and on the masks that models build."""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F
import transformers
import zoo
from harness import assert_as_accurate, only_graph
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusionbackend.executors.planning import planner
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Builder, TensorType
from fusionbackend.lowering.recording import attention_choice
from fusionbackend.lowering.symbolic.sizes import evaluate
from fusionbackend.lowering.transforms.attention.masks import prove_mask

CPU = torch.device("cpu")
BATCH, LENGTH = 2, 6
SHAPE = (BATCH, 3, LENGTH, LENGTH)


def random_bias(rng, flags, segments):
    """A random additive mask over the given (batch, position) inputs."""
    scores = P.full(flags.builder, 0, TensorType(SHAPE, torch.float32, CPU))
    query, key = P.positions(scores, 2), P.positions(scores, 3)

    def along(x, dim):
        return P.reshape(x, shape=P.replaced((BATCH, 1, 1, 1), dim, LENGTH))

    def condition(depth):
        shift = rng.choice([0, 0, 0, 1, -1, 2, 3, -7, 7])
        simple = [
            lambda: P.le(key, query),
            lambda: P.gt(key, query - abs(shift)),
            lambda: rng.choice([P.le, P.lt, P.ge, P.gt, P.eq])(key + shift, query),
            lambda: P.ge(query, shift),
            lambda: along(flags, rng.choice([3, 3, 3, 2])),
            lambda: rng.choice([P.eq, P.eq, P.ne])(along(segments, 2), along(segments, 3)),
        ]
        compound = [
            *[lambda: condition(depth - 1) & condition(depth - 1)] * 4,
            lambda: condition(depth - 1) | condition(depth - 1),
            lambda: ~condition(depth - 1),
            lambda: ~(~condition(depth - 1) | ~condition(depth - 1)),
        ]
        return rng.choice(compound if depth and rng.random() < 0.7 else simple)()

    def additive():
        hidden = rng.choice([float("-inf"), float("-inf"), torch.finfo(torch.float32).min, -5.0])
        forms = [
            lambda: P.where(condition(2), scores, hidden),
            lambda: P.where(~condition(2), hidden, scores),
            lambda: (1 - P.convert(condition(2), torch.float32)) * max(hidden, -1e9),
            lambda: P.where(condition(1), scores + 1, hidden),
        ]
        return rng.choice(forms)()

    return P.broadcast_to(additive() + additive() if rng.random() < 0.3 else additive(), SHAPE)


def evaluate_all(builder, tensors):
    values = dict(zip(builder.inputs, tensors))
    for node in builder.nodes:
        values[node.output] = node.prim.reference(*(values[x] for x in node.inputs), **node.params)
    return values


def claimed_visibility(proof, values):
    def element(of, b, k):
        return values[of.value][tuple(evaluate(coordinate, {"b": b, "k": k}) for coordinate in of.at)].item()

    def sees(b, q, k):
        in_band = (k <= q or not proof.causal) and (proof.window is None or q - k < proof.window)
        flagged = all(element(flag, b, k) == expected for flag, expected in proof.key_flags)
        return in_band and flagged and all(element(s, b, k) == element(s, b, q) for s in proof.segments)

    return torch.tensor(
        [[[sees(b, q, k) for k in range(LENGTH)] for q in range(LENGTH)] for b in range(BATCH)]
    )


def test_every_proof_agrees_with_brute_force():
    rng, kinds = random.Random(0), set()
    for _ in range(1500):
        builder = Builder()
        tensors = [torch.rand(BATCH, LENGTH) > 0.3, torch.randint(2, (BATCH, LENGTH))]
        bias = random_bias(rng, *(builder.input(TensorType(tuple(t.shape), t.dtype, CPU)) for t in tensors))
        proof = prove_mask(bias, SHAPE)
        kinds.add(proof and (proof.causal, bool(proof.window), bool(proof.key_flags), bool(proof.segments)))
        if proof:
            values = evaluate_all(builder, tensors)
            visible = claimed_visibility(proof, values)[:, None].expand(SHAPE)
            assert (values[bias][visible] == 0).all()
            assert (values[bias][~visible] <= -60000).all()
    assert {
        None,
        (False,) * 4,
        (True, True, False, False),
        (True, False, True, False),
        (True, False, False, True),
    } <= kinds


@pytest.fixture
def attention_nodes(monkeypatch):
    """The forward attention nodes that reach the executors."""
    nodes, place = [], planner._place

    def collect(program, *arguments):
        nodes.extend(node for node in program.nodes if node.prim is P.attention)
        return place(program, *arguments)

    monkeypatch.setattr(planner, "_place", collect)
    return nodes


def pass_names():
    return [compiled.name for compiled in only_graph().subgraphs[0].passes]


def model_of(target, kind="qwen2", head="AutoModelForCausalLM", **config):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 32}
    config = transformers.AutoConfig.for_model(kind, vocab_size=50, **sizes, **config)
    dtype = torch.bfloat16 if target.device == "cuda" else torch.float32
    return getattr(transformers, head).from_config(config, dtype=dtype).to(target.device).eval()


def assert_same_as_eager(compiled, model, length=12, **inputs):
    ids = torch.randint(50, (2, length)).to(model.device)
    inputs = {
        name: torch.tensor(x).to(model.device) if isinstance(x, list) else x for name, x in inputs.items()
    }
    inputs |= {"input_ids": ids, "labels": ids}
    runs = [zoo.results(call, model, inputs) for call in (compiled, model)]
    assert_as_accurate(*runs, zoo.exact_results(model, inputs))
    pooled = [
        (logits.float(), torch.cat([g.flatten().float() for g in rest]))
        for logits, *rest in map(dict.values, runs)
    ]
    for got, want in zip(*pooled):
        assert (got - want).norm() <= (0.02 if ids.is_cuda else 1e-5) * want.norm()


ONES, RIGHT = [[1] * 12] * 2, [[1] * 12, [1] * 7 + [0] * 5]
OTHERS = {
    "left padding": [[1] * 12, [0] * 5 + [1] * 7],
    "a hole": [[1] * 12, [1, 1, 0] + [1] * 9],
    "an empty entry": [[1] * 12, [0] * 12],
}


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_decoder_without_a_mask_gets_the_causal_flag_and_grouped_heads(
    native, attention_nodes, use_cache, dynamic
):
    model = model_of(native, num_key_value_heads=2)
    assert_same_as_eager(native.compile(model, dynamic=dynamic), model, use_cache=use_cache)
    assert len(attention_nodes) == 2
    for node in attention_nodes:
        assert node.params["causal"]
        assert "bias" not in node.params["extras"]
        assert [x.shape[1] for x in node.inputs[:3]] == [4, 2, 2]


@pytest.mark.parametrize("other", OTHERS)
def test_right_padding_takes_the_fast_path_and_any_other_mask_the_general_one(native, attention_nodes, other):
    model = model_of(native, num_key_value_heads=2)
    compiled = native.compile(model)
    for mask in (ONES, RIGHT):
        assert_same_as_eager(compiled, model, attention_mask=mask)
    assert pass_names() == ["forward", "mask_check", "backward"]
    assert all("key_lengths" in node.params["extras"] and node.params["causal"] for node in attention_nodes)
    for mask in (OTHERS[other], RIGHT):
        assert_same_as_eager(compiled, model, attention_mask=mask)
    assert pass_names()[3:] == ["general_forward", "general_backward"]


def test_packed_sequences_take_the_general_path(native):
    model = model_of(native, num_key_value_heads=2, use_cache=False)
    compiled = native.compile(model)
    assert_same_as_eager(compiled, model, position_ids=[list(range(12))] * 2)
    assert "general_forward" not in pass_names()
    assert_same_as_eager(compiled, model, position_ids=[[*range(5), *range(7)]] * 2)
    assert "general_forward" in pass_names()


def test_a_sliding_window_with_padding(native, attention_nodes):
    model = model_of(native, "mistral", num_key_value_heads=2, sliding_window=4, use_cache=False)
    compiled = native.compile(model)
    assert_same_as_eager(compiled, model, attention_mask=[[1] * 12, [1] * 9 + [0] * 3])
    assert [node.params["window"] for node in attention_nodes] == [4, 4]
    # Here the last queries' windows hold only padding.
    assert_same_as_eager(compiled, model, attention_mask=RIGHT)
    assert "general_forward" in pass_names()


def test_an_encoder_gets_key_lengths_with_varying_sizes(native, attention_nodes):
    model = model_of(native, "bert", "AutoModelForMaskedLM")
    compiled = native.compile(model, dynamic=True)
    for length in (12, 9):
        assert_same_as_eager(compiled, model, length, attention_mask=[row[:length] for row in RIGHT])
    assert all(
        "key_lengths" in node.params["extras"] and not node.params["causal"] for node in attention_nodes
    )
    assert "general_forward" not in pass_names()


def attend_to_some(shows, fill=None):
    def attend(q, k, v, bound):
        shown = shows(torch.arange(k.shape[2], device=k.device), bound.view(-1, 1, 1, 1))
        mask = shown if fill is None else torch.where(shown, 0, fill).to(q.dtype)
        return F.scaled_dot_product_attention(q, k, v, mask)

    return attend


def check_each_bound(target, attend, dynamic=False):
    """Among them are bounds that show no key, and ones beyond the last."""
    # Eager's cuDNN backward can give NaN for one query without keys.
    is_gpu = target.device == "cuda"
    dtype, tolerance = (torch.float16, {"rtol": 0.02, "atol": 0.02}) if is_gpu else (torch.float32, None)
    q, k, v = (target.randn(2, 2, length, 16, dtype=dtype, grad=not is_gpu) for length in (1, 24, 24))
    compiled = target.compile(attend, dynamic=dynamic)
    for bounds in ([5, 22], [0, 23], [-1, 1], [24, -9], [2**63 - 1, -(2**63)]):
        target.check(attend, q, k, v, target.tensor(bounds), compiled=compiled, tolerance=tolerance)


PREFIXES = {
    "le": lambda key, bound: key <= bound,
    "shifted": lambda key, bound: bound > key + 2,
    "negated": lambda key, bound: ~(key >= bound),
    "two bounds": lambda key, bound: (key <= bound) & (key < bound.flip(0)),
}


@pytest.mark.parametrize(("prefix", "dynamic"), [*((name, False) for name in PREFIXES), ("le", True)])
def test_keys_up_to_a_position_need_no_check(native, attention_nodes, prefix, dynamic):
    check_each_bound(native, attend_to_some(PREFIXES[prefix]), dynamic)
    assert set(pass_names()) <= {"forward", "backward"}
    assert ["key_lengths" in node.params["extras"] for node in attention_nodes] == [True]


def test_an_empty_prefix_that_only_shifts_the_scores_shows_every_key(native):
    """So does a boolean mask where eager picks cuDNN. The shift rounds eager's scores to 1/128."""
    attend = attend_to_some(PREFIXES["le"], fill=-65504.0)
    q, k, v = (native.randn(2, 2, length, 16, dtype=torch.float16, grad=False) for length in (3, 24, 24))
    compiled = native.compile(attend)
    native.check_accuracy(attend, q, k, v, native.tensor([-1, 7]), compiled=compiled)
    assert pass_names() == ["forward"]


@pytest.mark.parametrize(
    ("shows", "fill"),
    [
        (lambda key, bound: key >= bound, None),
        (lambda key, bound: 9 - key <= bound, None),
        (lambda key, bound: key <= bound + key % 2 * 4, None),
        (PREFIXES["le"], torch.finfo(torch.float32).min),
    ],
    ids=["a suffix", "counted back", "a bound for each key", "a number that absorbs scores"],
)
def test_other_comparisons_with_a_position_are_checked(cpu, shows, fill):
    check_each_bound(cpu, attend_to_some(shows, fill))
    assert {"mask_check", "general_forward"} <= set(pass_names())


@pytest.mark.parametrize("is_finite", [False, True])
def test_a_token_for_a_static_cache_needs_no_check(native, attention_nodes, monkeypatch, is_finite):
    def as_for_cudnn(q, k, v, attn_mask, **settings):
        bias = torch.where(attn_mask, 0.0, q.new_full((), -65504.0))
        return F.scaled_dot_product_attention(q, k, v, bias, **settings)

    if is_finite:
        monkeypatch.setattr(attention_choice, "attend", as_for_cudnn)
    model, ids = model_of(native, num_key_value_heads=2), native.randint(0, 50, 2, 8)
    runs = []
    with torch.no_grad():
        for call in (native.compile(model), model):
            cache = transformers.StaticCache(model.config, max_cache_len=8)
            model(input_ids=ids[:, :5], past_key_values=cache)
            runs.append([call(input_ids=x, past_key_values=cache).logits for x in ids[:, 5:].split(1, 1)])
    got, want = (torch.cat(logits).float() for logits in runs)
    assert (got - want).norm() <= (0.02 if ids.is_cuda else 1e-5) * want.norm()
    assert pass_names() == ["forward"]
    assert ["key_lengths" in node.params["extras"] for node in attention_nodes] == [True, True]


def test_heads_repeated_in_another_order_are_not_grouped(cpu, attention_nodes):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1))

    cpu.check(attend, cpu.randn(1, 4, 5, 8), cpu.randn(1, 2, 5, 8), cpu.randn(1, 2, 5, 8))
    assert attention_nodes[0].inputs[1].shape[1] == 4


@pytest.fixture
def gpus_rule_for_masks(monkeypatch, native):
    """On a CPU too, no fused kernel takes a mask whose keys are not neighbours in memory."""

    def attend(q, k, v, mask, *rest, **named):
        is_refused = mask is not None and mask.stride(-1) != 1
        with sdpa_kernel(SDPBackend.MATH) if is_refused else contextlib.nullcontext():
            return F.scaled_dot_product_attention(q, k, v, mask, *rest, **named)

    if native.device == "cpu":
        monkeypatch.setattr(attention_choice, "attend", attend)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_encoder_without_a_mask_gets_fused_attention(
    native, attention_nodes, gpus_rule_for_masks, dynamic
):
    model = model_of(native, "bert", "AutoModelForMaskedLM")
    assert_same_as_eager(native.compile(model, dynamic=dynamic), model)
    assert len(attention_nodes) == 2
    assert not any("bias" in node.params["extras"] for node in attention_nodes)
    assert pass_names() == ["forward", "backward"]


def attend_with_turned_bias(x, w, bias, shown):
    q, k, v = (x @ w).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
    mask = torch.where(shown, bias.permute(2, 0, 1), torch.finfo(torch.bfloat16).min)
    attend = F.scaled_dot_product_attention if torch.compiler.is_compiling() else attention_choice.attend
    return attend(q, k, v, mask.mT.contiguous().mT, scale=1.0)


def turned_bias_operands(target, dtype, length=24):
    shown = torch.ones(2, 1, length, length, dtype=torch.bool, device=target.device).tril()
    w = (target.randn(32, 96, dtype=dtype, grad=False) / 6).requires_grad_()
    # The CPU's fused kernel has no gradient for a bias.
    bias = target.randn(length, length, 2, dtype=dtype, grad=target.device == "cuda")
    return target.randn(2, length, 32, dtype=dtype), w, bias, shown


@pytest.mark.parametrize("length", [24, 13])
def test_a_turned_bias_is_fused_unless_it_hides_a_whole_row(
    native, attention_nodes, gpus_rule_for_masks, length
):
    *operands, shown = turned_bias_operands(native, torch.bfloat16, length)
    compiled = native.compile(attend_with_turned_bias)
    native.check_accuracy(attend_with_turned_bias, *operands, shown, compiled=compiled)
    assert pass_names() == ["forward", "mask_check", "backward"]
    shown[1, 0, 5] = False
    native.check_accuracy(attend_with_turned_bias, *operands, shown, compiled=compiled)
    assert pass_names()[3:] == ["general_forward", "general_backward"]
    assert len(attention_nodes) == 1


def test_a_turned_bias_keeps_eagers_matmuls_in_float32(native, attention_nodes, gpus_rule_for_masks):
    operands = turned_bias_operands(native, torch.float32)
    native.check(attend_with_turned_bias, *operands, tolerance={"rtol": 1e-3, "atol": 1e-3})
    assert not attention_nodes


def test_operands_that_were_not_rounded_keep_eagers_matmuls(native, attention_nodes, gpus_rule_for_masks):
    def attend(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, bias.mT, scale=1.0)

    operands = [native.randn(2, 2, 16, 16, dtype=torch.bfloat16, grad=i < 3) for i in range(4)]
    native.check_accuracy(attend, *operands)
    assert not attention_nodes


@pytest.mark.parametrize("dynamic", [False, True])
def test_one_head_of_keys_for_all_becomes_a_group(native, attention_nodes, dynamic):
    def attend(x, w):
        q, k, v = (x @ w).unflatten(-1, (6, 16)).transpose(1, 2).split([4, 1, 1], 1)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    native.check_accuracy(attend, *turned_bias_operands(native, torch.bfloat16)[:2], dynamic=dynamic)
    assert [[x.shape[1] for x in node.inputs[:3]] for node in attention_nodes] == [[4, 1, 1]]
