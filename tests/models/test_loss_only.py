"""Whole models behind a function that returns only the loss, so that their heads run in chunks."""

import copy

import pytest
import torch
import zoo
from harness import assert_as_accurate, needs

import fusionbackend
from fusionbackend.lowering.transforms.heads import chunking, finding

IN_FORWARD = "whose gradients forward takes"


@pytest.fixture(autouse=True)
def small_heads(monkeypatch):
    monkeypatch.setattr(chunking, "SMALLEST_BYTES", 0)
    monkeypatch.setattr(finding, "FEWEST_CLASSES", 60)


def loss_of(model):
    return lambda inputs: model(**inputs).loss


def accumulated(loss, model, batches):
    model.zero_grad()
    losses = {}
    for index, inputs in enumerate(batches):
        losses[index] = loss(inputs)
        (losses[index] / len(batches)).backward()
    return losses | {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def assert_of_every_head(report):
    subgraphs = [subgraph for graph in fusionbackend.reports() for subgraph in graph.subgraphs]
    told = [line for subgraph in subgraphs for each in subgraph.passes for line in each.rewrites]
    assert told and all(report in line for line in told), told


@pytest.mark.parametrize("family", ["llama", "gemma2", "falcon", "bert", "mixtral"])
def test_a_family_in_float32(native, family):
    extra = {"output_router_logits": True} if family == "mixtral" else {}
    model = zoo.build(family, native.device, **extra)
    batches = [zoo.batch(family, native.device, 4, 24, padded=True)]
    want = accumulated(loss_of(model), model, batches)  # A first call takes a lock, which Dynamo cannot.
    got = accumulated(native.compile(loss_of(model)), model, batches)
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-5)
    assert_of_every_head(IN_FORWARD)


def test_after_a_graph_break_the_model_returns_its_logits(cpu):
    model, batches = zoo.build("t5", "cpu"), [zoo.batch("t5", "cpu", 4, 24, padded=True)]
    losses = cpu.compile(loss_of(model), fullgraph=False), loss_of(model)
    torch.testing.assert_close(*(accumulated(loss, model, batches) for loss in losses), rtol=1e-3, atol=1e-5)
    assert_of_every_head("stay whole: they are returned, or needed after a graph break")


@pytest.mark.parametrize(
    "family", [pytest.param("qwen2", marks=pytest.mark.long), pytest.param("lora", marks=needs("peft"))]
)
@pytest.mark.usefixtures("small_interpreter")
def test_changing_lengths_with_checkpoints_autocast_and_accumulation(triton, family):
    model = zoo.build(family, triton.device, use_cache=False, tie_word_embeddings=True)
    zoo.checkpoint_layers(model)
    model.disable_input_require_grads()  # Dynamo breaks the graph in its hook.
    batches = [zoo.batch(family, triton.device, 3, length, padded=True) for length in (40, 27, 6)]
    wide, autocast = copy.deepcopy(model).double(), torch.autocast(triton.device, torch.bfloat16)
    compiled = triton.compile(loss_of(model), dynamic=True)
    runs = (accumulated(autocast(loss), model, batches) for loss in (compiled, loss_of(model)))
    assert_as_accurate(*runs, accumulated(loss_of(wide), wide, batches))
    assert_of_every_head(IN_FORWARD)
