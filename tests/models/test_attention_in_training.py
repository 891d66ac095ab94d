"""Our attention kernels together with the other features of a training run."""

import pytest
import torch
import torch.nn.functional as F
import transformers
import zoo
from harness import Target, assert_as_accurate, needs
from torch.nn.attention import flex_attention as flex

import fusionbackend
from fusionbackend.executors.triton.attention.regions import AttentionRegion
from fusionbackend.runtime.compiled_program import CompiledProgram


def passes():
    return [each for graph in fusionbackend.reports() for part in graph.subgraphs for each in part.passes]


def launches(name="scored_attention"):
    return sum(x.count for each in passes() for x in each.regions if (x.executor, x.name) == ("triton", name))


def llama(target, dtype=torch.bfloat16, layers=1, attention="sdpa"):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 32}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=layers, use_cache=False, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)
    return model.to(target.device)


def packed(target, *lengths):
    ids = target.randint(0, 50, 1, sum(lengths))
    positions = torch.cat([torch.arange(length) for length in lengths])[None].to(target.device)
    return {"input_ids": ids, "labels": ids, "position_ids": positions}


def padded(target, before, after, length=70):
    at, ids = torch.arange(length, device=target.device), target.randint(0, 50, 2, length)
    mask = torch.stack([at >= 0, (at >= before) & (at < length - after)])
    # The first token after padding is predicted by a row that sees no key, which each kernel has its own way.
    labels = ids.masked_fill(~(mask & mask.roll(1, 1)), -100)
    return {"input_ids": ids, "labels": labels, "attention_mask": mask.long()}


def assert_trains_as_eager(compiled, model, inputs):
    runs = [zoo.results(compiled, model, inputs), zoo.results(model, model, inputs)]
    runs.append(zoo.exact_results(model, inputs))
    for run in runs if "attention_mask" in inputs else ():
        run["logits"] = run["logits"][inputs["attention_mask"].bool()]
    assert_as_accurate(*runs)


@needs("peft")
@pytest.mark.long_if_interpreted
@pytest.mark.usefixtures("small_interpreter")
def test_packed_rows_of_changing_length_with_lora_and_checkpoints(triton):
    import peft

    model = llama(triton)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False)).train()
    compiled = triton.compile(model, dynamic=None, fullgraph=False)
    counts = []
    for lengths in ((30, 40), (5, 3, 12), (9, 8)):
        assert_trains_as_eager(compiled, model, packed(triton, *lengths))
        counts.append((len(passes()), launches("scored_attention_backward")))
    assert counts[1] == counts[2] == (len(passes()), 2)


@pytest.mark.parametrize("attention", ["sdpa", pytest.param("eager", marks=pytest.mark.long_if_interpreted)])
@pytest.mark.usefixtures("small_interpreter")
def test_under_autocast_the_keys_stay_grouped(triton, attention, monkeypatch):
    heads, generate = [], AttentionRegion.generate

    def note_heads(self, *args):
        heads.extend(x.shape[1] for x in self.roots[0].inputs[:3] if self.name == "scored_attention")
        generate(self, *args)

    monkeypatch.setattr(AttentionRegion, "generate", note_heads)
    model = llama(triton, torch.float32, attention=attention)
    inputs = packed(triton, 30, 40)
    runs = []
    for call in (triton.compile(model), model):
        runs.append(zoo.results(torch.autocast(triton.device, torch.bfloat16)(call), model, inputs))
    assert_as_accurate(*runs, zoo.exact_results(model, inputs))
    assert heads == [2, 1, 1]


@pytest.mark.usefixtures("small_interpreter")
def test_layers_that_are_compiled_alone_read_the_mask_as_a_tensor(triton):
    model, reference = llama(triton, layers=2), llama(triton, layers=2)
    reference.load_state_dict(model.state_dict())
    for layer in model.model.layers:
        layer.forward = triton.compile(layer.forward)
    for before, after in ((0, 9), (66, 0)):
        inputs = padded(triton, before, after)
        runs = [zoo.results(x, x, inputs) for x in (model, reference)] + [
            zoo.exact_results(reference, inputs)
        ]
        assert_as_accurate(*({name: x for name, x in run.items() if name != "logits"} for run in runs))
    assert (len(fusionbackend.reports()), launches()) == (1, 1)


def test_changing_kinds_of_padding_waste_no_forward_and_compile_nothing(native, monkeypatch):
    forwards, run = [], CompiledProgram.run_forward
    monkeypatch.setattr(CompiledProgram, "run_forward", lambda *args: forwards.append(None) or run(*args))
    model = llama(native)
    compiled = native.compile(model)
    for before, after in ((0, 9), (0, 5), (7, 0)):
        assert_trains_as_eager(compiled, model, padded(native, before, after))
    forwards.clear()
    compiled_so_far = len(passes())
    kinds = [(0, 3), (0, 4), (66, 0), (0, 1), (5, 5)]
    for before, after in kinds:
        assert_trains_as_eager(compiled, model, padded(native, before, after))
    assert (len(forwards), len(passes())) == (len(kinds), compiled_so_far)


@pytest.mark.gpu
def test_cuda_graphs_follow_new_documents():
    target = Target("cuda", "cudnn,triton")
    model = llama(target, layers=2)
    compiled = target.compile(model, cudagraphs=True)
    for first in (30, 64, 100, 1, 129, 77):
        assert_trains_as_eager(compiled, model, packed(target, first, 200 - first))
    assert [each.name for each in passes() if each.graph_replays] == ["general_forward", "general_backward"]


def written_out(q, k, v, bias):
    at = torch.arange(q.shape[2], device=q.device)
    scores = 5 * torch.tanh(q @ k.mT / 20) + bias
    return scores.masked_fill(at > at[:, None], -torch.inf).softmax(-1) @ v


def half_operands(target, length=70):
    shapes = [(1, 2, length, 16)] * 3 + [(2, 1, length)]
    return [target.randn(*shape, dtype=torch.float16) for shape in shapes]


def test_attention_that_is_written_out_keeps_its_second_derivative(triton):
    def penalty_gradients(function, operands):
        first = torch.autograd.grad(function(*operands).square().sum(), operands, create_graph=True)
        second = torch.autograd.grad(sum(x.float().square().mean() for x in first), operands)
        return dict(enumerate([*first, *second]))

    operands = half_operands(triton)
    wide = [x.detach().double().requires_grad_() for x in operands]
    runs = ((triton.compile(written_out), operands), (written_out, operands), (written_out, wide))
    assert_as_accurate(*(penalty_gradients(*run) for run in runs))
    assert launches()


def test_a_row_of_minus_infinity_is_nan_where_eagers_is(triton):
    q, k, v, bias = half_operands(triton)
    bias = bias.detach().index_fill(2, triton.tensor([0, 1]), -torch.inf)
    triton.check(written_out, q, k, v, bias, tolerance={"rtol": 0.02, "atol": 0.02})
    assert launches()


def test_in_a_repeated_region_and_under_a_memory_budget(triton):
    region = torch.compiler.nested_compile_region(written_out)

    def layers(q, k, v, bias):
        return written_out(region(region(q, k, v, bias), k, v, bias), k, v, bias)

    triton.check_accuracy(layers, *half_operands(triton), memory_budget=0.1)
    assert launches()


@pytest.mark.parametrize("head", [32, 128])
def test_flex_attention_in_float32_has_float32s_accuracy(triton, monkeypatch, head):
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # Eager has no backward for it on a CPU.
    mask = flex.create_block_mask(lambda b, h, q, k: q >= k, None, None, 70, 70, triton.device)
    compiled = triton.compile(lambda q, k, v: flex.flex_attention(q, k, v, block_mask=mask))
    operands = [triton.randn(1, 1, 70, head) for _ in range(3)]
    triton.check(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), *operands, compiled=compiled)
    assert launches()
