"""Mixtures of experts, multimodal and speech models, graph networks and recommenders compile whole."""

import copy
import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
import zoo
from harness import assert_as_accurate
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusionbackend

step = functools.partial(zoo.results, loss=True)
SIZES = [(3, 13), (6, 9), (5, 11)]
MIXTURES = ["mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3"]
QUICK = {
    "mixtral": ("checkpoints", "dynamic"),
    "qwen3_moe": ("plain", "static"),
    "gpt_oss": ("checkpoints", "static"),
    "deepseek_v3": ("plain", "dynamic"),
    "llava": ("checkpoints", "static"),
    "bloom": ("checkpoints", "dynamic"),
    "wav2vec2": ("plain", "static"),
}
CASES = [
    pytest.param(family, *setting, marks=[] if setting == QUICK[family] else [pytest.mark.long])
    for family in zoo.ROUTING_FAMILIES
    for setting in itertools.product(("plain", "checkpoints"), ("static", "dynamic"))
]


@pytest.mark.parametrize(("family", "layers", "shapes"), CASES)
def test_family(native, family, layers, shapes):
    model = zoo.build(family, native.device)
    if layers == "checkpoints":
        zoo.checkpoint_layers(model)
    compiled = native.compile(model, dynamic=shapes == "dynamic", fullgraph=False)
    for rows, length in SIZES if shapes == "dynamic" else SIZES[:1]:
        inputs = zoo.batch(family, native.device, rows, length, padded=True)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            got, want = step(compiled, model, inputs), step(model, model, inputs)
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
    assert fusionbackend.reports()


@pytest.mark.parametrize(
    ("family", "precision"),
    [
        pytest.param(*case, marks=[] if case == ("mixtral", "bfloat16") else [pytest.mark.long])
        for case in itertools.product(zoo.ROUTING_FAMILIES, ("bfloat16", "autocast"))
    ],
)
def test_family_in_low_precision(native, family, precision):
    """Every token goes to every expert, so that no rounding changes the choice."""
    everywhere = (
        {"num_experts_per_tok": 8, "topk_group": 4} if family == "deepseek_v3" else {"num_experts_per_tok": 4}
    )
    model = zoo.build(family, native.device, **everywhere if family in MIXTURES else {})
    inputs = zoo.batch(family, native.device, 3, 13, padded=True)
    if precision == "bfloat16":
        model.bfloat16()
        inputs |= {name: x.bfloat16() for name, x in inputs.items() if x.is_floating_point()}
    with torch.autocast(native.device, torch.bfloat16, enabled=precision == "autocast"):
        got = zoo.results(native.compile(model, fullgraph=False), model, inputs)
        want = zoo.results(model, model, inputs)
    if family in MIXTURES:  # The grouped product takes no float64.
        model.set_experts_implementation("eager")
    assert_as_accurate(got, want, zoo.exact_results(model, inputs))
    assert fusionbackend.reports()


class GraphNetwork(nn.Module):
    """Attention over each node's edges, then several aggregations, and a mean over each graph."""

    def __init__(self):
        super().__init__()
        self.score, self.mix, self.head = nn.Linear(16, 1, bias=False), nn.Linear(24, 8), nn.Linear(8, 3)

    def layer(self, nodes, edges):
        senders, receivers = edges
        messages, zeros = nodes[senders], torch.zeros_like(nodes)
        scores = self.score(torch.cat([messages, nodes[receivers]], 1)).tanh()[:, 0].float()
        peaks = zeros[:, 0].scatter_reduce(0, receivers, scores.detach(), "amax", include_self=False)
        weights = (scores - peaks[receivers]).exp()
        weights = weights / zeros[:, 0].index_add(0, receivers, weights)[receivers]
        index = receivers[:, None].expand_as(messages)
        pooled = [
            zeros.scatter_reduce(0, index, messages, how, include_self=False) for how in ("mean", "amax")
        ]
        return self.mix(torch.cat([zeros.index_add(0, receivers, messages * weights[:, None]), *pooled], 1))

    def forward(self, run, nodes, edges, graphs, labels):
        nodes = run(self.layer, F.gelu(run(self.layer, nodes, edges)).float() + nodes, edges)
        zeros = nodes.new_zeros(len(labels), 8)
        pooled = zeros.scatter_reduce(0, graphs[:, None].expand_as(nodes), nodes, "mean", include_self=False)
        return F.cross_entropy(self.head(pooled), labels)

    @staticmethod
    def batch(rows, length):
        graphs = torch.randint(rows, (length,)).sort().values
        return (
            torch.randn(length, 8),
            torch.randint(length, (2, 3 * length)),
            graphs,
            torch.randint(3, (rows,)),
        )


class Recommender(nn.Module):
    """Bags of ids and dense features, the products of each pair of those, and the chance of a click."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(20, 8, mode=mode) for mode in ("sum", "mean", "max"))
        self.bottom, self.top = nn.Linear(4, 8), nn.Linear(8 + 6, 1)

    def interact(self, dense, ids, offsets):
        dense = self.bottom(dense).relu()
        features = torch.stack([dense, *(table(ids, offsets) for table in self.tables)], 1)
        rows, columns = torch.tril_indices(4, 4, -1, device=dense.device)
        return torch.cat([dense, (features @ features.mT)[:, rows, columns]], 1)

    def forward(self, run, dense, ids, offsets, clicks):
        chances = self.top(run(self.interact, dense, ids, offsets) / 8)[:, 0].sigmoid()
        with torch.autocast(dense.device.type, enabled=False):
            return F.binary_cross_entropy(chances.float(), clicks)

    @staticmethod
    def batch(rows, length):
        offsets = F.pad(torch.randint(length, (rows - 1,)).sort().values, (1, 0))
        return torch.randn(rows, 4), torch.randint(20, (length,)), offsets, torch.randint(2, (rows,)).float()


@pytest.mark.parametrize("setting", ["plain", "checkpoints", "autocast"])
@pytest.mark.parametrize("kind", [GraphNetwork, Recommender])
def test_model_with_changing_sizes(native, kind, setting):
    def run(function, *args):
        return (
            checkpoint(function, *args, use_reentrant=False) if setting == "checkpoints" else function(*args)
        )

    model = kind().to(native.device)
    twin, compiled = copy.deepcopy(model), native.compile(model, dynamic=True)
    tolerance = {"rtol": 0.05, "atol": 5e-3} if setting == "autocast" else {"rtol": 1e-4, "atol": 1e-5}
    for sizes in [(5, 13), (6, 9), (7, 11)]:
        inputs = [x.to(native.device) for x in kind.batch(*sizes)]
        with torch.autocast(native.device, torch.bfloat16, enabled=setting == "autocast"):
            losses = compiled(run, *inputs), twin(run, *inputs)
        got, want = (
            (x, *torch.autograd.grad(x, list(m.parameters()))) for x, m in zip(losses, (model, twin))
        )
        torch.testing.assert_close(got, want, **tolerance)
    assert len(fusionbackend.reports()) == 1
