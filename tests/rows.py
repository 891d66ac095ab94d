"""A small transformer with every kind of mask and loss, for the tests of skipped rows."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusionbackend
from fusionbackend.lowering.prims import attention_kernels
from fusionbackend.lowering.transforms.rows import skipping

WIDTH, CLASSES = 16, 23


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(skipping, "_ON_CPU", (2, 1))
    monkeypatch.setattr(skipping, "_ON_GPU", (8, 1))
    monkeypatch.setenv("FUSIONBACKEND_SKIP_ROWS", "1")
    forward, backward = attention_kernels.forward, attention_kernels.backward

    def careless_forward(*operands, **settings):
        out, *state = forward(*operands, **settings)
        return past_the_lengths(out, operands, settings, 7), *state

    def careless_backward(g, *operands, **settings):
        return backward(past_the_lengths(g, operands, settings, 0), *operands, **settings)

    monkeypatch.setattr(attention_kernels, "forward", careless_forward)
    monkeypatch.setattr(attention_kernels, "backward", careless_backward)


def past_the_lengths(x, operands, settings, fill):
    """Torch's kernels compute all queries, which would hide a wrong length."""
    if settings["extras"][-1:] != ("query_lengths",):
        return x
    is_past = torch.arange(x.shape[2], device=x.device)[:, None] >= operands[-1].view(-1, 1, 1, 1)
    return x.clone().masked_fill_(is_past, fill)


def passes():
    return [each for graph in fusionbackend.reports() for part in graph.subgraphs for each in part.passes]


def skipped():
    """For each set of rows, the share that has been skipped."""
    return [gone / rows for each in passes() for gone, rows in zip(each.skipped_rows, each.rows)]


def told():
    return " ".join(line for each in passes() for line in each.rewrites)


def pairs(shown):
    places = torch.arange(shown.shape[1], device=shown.device)
    return places[:, None] - places, shown[:, None, None, :]


def as_bias(visible, like):
    return torch.zeros_like(visible, dtype=like.dtype).masked_fill(~visible, torch.finfo(like.dtype).min)


# Each takes the queries and a flag for each key, and gives the arguments of SDPA.
MASKS = {
    "causal flag": lambda q, shown: {"is_causal": True},
    "causal": lambda q, shown: {"attn_mask": (pairs(shown)[0] >= 0) & pairs(shown)[1]},
    "causal bias": lambda q, shown: {"attn_mask": as_bias((pairs(shown)[0] >= 0) & pairs(shown)[1], q)},
    "window": lambda q, shown: {
        "attn_mask": (pairs(shown)[0] >= 0) & (pairs(shown)[0] < 3) & pairs(shown)[1]
    },
    "both ways": lambda q, shown: {"attn_mask": pairs(shown)[1]},
    "none": lambda q, shown: {},
}


class Layer(nn.Module):
    def __init__(self, mask, between=None):
        super().__init__()
        self.norm, self.qkv, self.out = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 2 * WIDTH),
            nn.Linear(WIDTH, WIDTH),
        )
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(2 * WIDTH, WIDTH)
        self.mask, self.between = MASKS[mask], between or (lambda x: x)

    def forward(self, x, shown):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (4, -1)).transpose(1, 2).split([2, 1, 1], 1)
        turn = torch.arange(x.shape[1], device=x.device)[:, None].to(x.dtype).cos()
        # Without an epsilon, a row of zeros would turn to NaN here.
        q = torch.cat(q.chunk(2, -1)[::-1], -1) * turn / q.norm(dim=-1, keepdim=True)
        k, v = (each.expand(-1, 2, -1, -1) for each in (k, v))
        attended = F.scaled_dot_product_attention(q, k, v, **self.mask(q, shown))
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, value = self.up(self.between(x / x.norm(dim=-1, keepdim=True))).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


class Model(nn.Module):
    def __init__(self, *masks, between=None, checkpoints=False):
        super().__init__()
        self.embedding, self.head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.layers, self.checkpoints = nn.ModuleList(Layer(mask, between) for mask in masks), checkpoints

    def forward(self, ids, shown):
        x = self.embedding(ids)
        for layer in self.layers:
            x = checkpoint(layer, x, shown, use_reentrant=False) if self.checkpoints else layer(x, shown)
        return self.head(x)


def token_scores(logits, ids):
    return logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None]).squeeze(-1)


def grpo(logits, ids, counts):
    ratio, advantages = (token_scores(logits, ids) + 3).exp(), ids[:, :1] - 11.5
    gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    return (gain * counts[:, 1:].to(gain.dtype)).sum() / counts[:, 1:].sum()


def dpo(logits, ids, counts):
    chosen, rejected = (token_scores(logits, ids) * counts[:, 1:]).sum(-1).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


# Each takes the logits, the tokens, and a flag for each token that counts.
LOSSES = {
    "labels": lambda z, ids, counts: F.cross_entropy(
        z.flatten(0, 1), ids.masked_fill(~counts, -100).flatten()
    ),
    "shifted": lambda z, ids, counts: F.cross_entropy(
        z[:, :-1].transpose(1, 2), ids.masked_fill(~counts, -100)[:, 1:], label_smoothing=0.1
    ),
    "grpo": grpo,
    "dpo": dpo,
    "pooled": lambda z, ids, counts: (z * counts[..., None]).sum(1).square().mean(),
}


def batch(target, rng, side="right", rows=4, length=12):
    """Tokens, which of them are no padding, and which count in the loss."""
    places = torch.arange(length)
    lengths = torch.tensor([length, *(rng.randint(3, length // 2) for _ in range(rows - 1))])[:, None]
    shown = places < lengths
    counts = shown & (places >= lengths // 2)
    if side == "left":
        shown, counts = shown.flip(1), places >= length - lengths // 2
    elif side == "anywhere":
        shown = (torch.rand(rows, length) < 0.5) | (places == 0)
        counts = torch.rand(rows, length) < 0.15
    return target.randint(0, CLASSES, rows, length), shown.to(target.device), counts.to(target.device)


def step_of(model, loss, returns_logits):
    def step(ids, shown, counts):
        logits = model(ids, shown)
        return (LOSSES[loss](logits, ids, counts), *[logits] * returns_logits)

    return step


def results(step, model, inputs):
    outputs = step(*inputs)
    return [*outputs, *torch.autograd.grad(outputs[0], [x for x in model.parameters() if x.requires_grad])]


def assert_same(compiled, step, model, inputs, tolerance=1e-9):
    got, want = (results(each, model, inputs) for each in (compiled, step))
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)
