"""Packed documents with large heads go to cuDNN as a ragged batch. On a CPU, torch's kernel stands in."""

import pytest
import torch
import torch.nn.functional as F
import transformers
import zoo
from harness import Target, assert_as_accurate, needs, peak_bytes
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusionbackend
from fusionbackend.executors.cudnn.calls import AttentionCall
from fusionbackend.executors.torch import TorchExecutor
from fusionbackend.lowering.prims.attention_kernels import DOCUMENTS

HALF = torch.bfloat16
GPU = Target("cuda", "cudnn,triton")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=[pytest.mark.gpu, needs("cudnn")])])
def ragged(request, monkeypatch):
    monkeypatch.setattr(TorchExecutor, "takes_flags", request.param == "cpu")
    return Target("cpu", "torch") if request.param == "cpu" else GPU


def passes():
    return [each for graph in fusionbackend.reports() for part in graph.subgraphs for each in part.passes]


def pass_names():
    return [each.name for each in passes()]


def within_documents(shown=lambda i, j: j <= i):
    def attend(q, k, v, document):
        at = torch.arange(q.shape[2], device=q.device)
        mask = shown(at[:, None], at) & (document[:, None, :, None] == document[:, None, None])
        k, v = (x[:, :, None].expand(-1, -1, q.shape[1] // x.shape[1], -1, -1).flatten(1, 2) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, mask)

    return attend


def operands(target, *rows, head=256, heads=(4, 2, 2), by_heads=False):
    """Each row is the lengths of its documents."""
    document = torch.stack([torch.arange(len(row)).repeat_interleave(torch.tensor(row)) for row in rows])
    tensors = (target.randn(*document.shape, n, head, dtype=HALF, grad=False).transpose(1, 2) for n in heads)
    return *((x.contiguous() if by_heads else x).requires_grad_() for x in tensors), document.to(
        target.device
    )


@pytest.mark.parametrize(
    ("shown", "layout"),
    [
        (lambda i, j: j <= i, {}),
        (lambda i, j: (j <= i) & (j > i - 30), {"by_heads": True}),
        (lambda i, j: j >= 0, {"heads": (1, 1, 1)}),
    ],
    ids=["causal", "window", "both ways"],
)
def test_rows_of_documents(ragged, shown, layout):
    ragged.check_accuracy(within_documents(shown), *operands(ragged, (70, 1, 129), (200,), **layout))
    assert pass_names() == ["forward", "mask_check", "general_forward", "documents_check", "general_backward"]
    executors = {x.executor for each in passes() for x in each.regions if x.name.startswith("attention")}
    assert executors == {"cudnn" if ragged is GPU else "torch"}


def test_changing_lengths_share_one_program(ragged):
    function = within_documents()
    compiled = ragged.compile(function, dynamic=None)
    counts = []
    for row in ((60, 40), (100, 30, 20), (7, 200), (300, 1, 1)):
        ragged.check_accuracy(function, *operands(ragged, row), compiled=compiled)
        counts.append(len(passes()))
    assert counts[1] == counts[-1]
    assert pass_names().count("documents_check") == 2


@pytest.mark.parametrize("fault", ["too many", "a number comes back"])
def test_other_documents_get_a_program_without_bounds(ragged, fault):
    function = within_documents()
    compiled = ragged.compile(function)
    *tensors, document = operands(ragged, (3,) * 31 + (7,))
    ragged.check_accuracy(function, *tensors, document, compiled=compiled)
    assert "unbounded_forward" not in pass_names()
    document[0, -2:] = 32 if fault == "too many" else 0
    ragged.check_accuracy(function, *tensors, document, compiled=compiled)
    assert "unbounded_forward" in pass_names()


def test_smaller_heads_gain_nothing_from_it(ragged):
    ragged.check_accuracy(within_documents(), *operands(ragged, (70, 58), head=128))
    assert "documents_check" not in pass_names()


def test_a_packed_model_with_checkpoints_and_cuda_graphs(ragged):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 32}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, head_dim=256, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=HALF).to(ragged.device).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    compiled = ragged.compile(model, fullgraph=False, cudagraphs=True)
    for first in (30, 64, 1, 129, 77):
        ids = ragged.randint(0, 50, 1, 200)
        positions = torch.cat([torch.arange(first), torch.arange(200 - first)])[None].to(ragged.device)
        inputs = {"input_ids": ids, "labels": ids, "position_ids": positions, "use_cache": False}
        runs = zoo.results(compiled, model, inputs), zoo.results(model, model, inputs)
        assert_as_accurate(*runs, zoo.exact_results(model, inputs))
    assert "documents_check" in pass_names()


def test_a_plan_serves_every_length_up_to_a_power_of_two():
    call = AttentionCall(0, DOCUMENTS, 0.0, True, None, None)

    def described(length):
        q, k = (torch.zeros(2, heads, length, 16) for heads in (4, 1))
        results = [q.transpose(1, 2).contiguous().transpose(1, 2), torch.zeros(2, 4, length, 1), None]
        starts = torch.tensor([0, 5, length, 2 * length])
        tensors = call.forward_tensors(results, q, k, k, starts, starts.diff().int())
        offsets = [tensors[f"{name}_offsets"].flatten() for name in ("q", "k", "stats")]
        assert torch.equal(torch.stack(offsets), torch.tensor([[64], [16], [4]]) * starts)
        return call.problem(tensors)

    assert described(130) == described(256) != described(257)
    assert dict(described(130).tensors)["q"][:2] == ((3, 4, 256, 16), (256 * 64, 16, 64, 1))


@pytest.mark.gpu
@needs("cudnn")
def test_a_row_of_65536_tokens_takes_memory_for_its_length_alone():
    q, k, v, document = operands(GPU, (1000,) * 65 + (536,))
    compiled, outputs = GPU.compile(within_documents(), cudagraphs=False), []

    def step():
        outputs.append(compiled(q, k, v, document))
        outputs[0].sum().backward()

    assert peak_bytes(step, "cuda") < 16 * q.nbytes
    last = [x.detach()[:, :, 65000:].double().requires_grad_() for x in (q, k, v)]
    with sdpa_kernel(SDPBackend.MATH):
        want = F.scaled_dot_product_attention(*last, is_causal=True, enable_gqa=True)
    got = [x[:, :, 65000:].double() for x in (outputs[0], q.grad, k.grad, v.grad)]
    torch.testing.assert_close(got, [want, *torch.autograd.grad(want.sum(), last)], rtol=0.03, atol=0.06)
