"""Seeded random masks and score changes, written out, against float64."""

import functools
import operator
import random

import pytest
import torch
from harness import only_graph

MASKS = [
    lambda i, j, t: j <= i + t["offset"],
    lambda i, j, t: (i + t["offset"] - j).abs() < 45,
    lambda i, j, t: t["query_doc"][:, None, :, None] == t["key_doc"][:, None, None, :],
    lambda i, j, t: t["keep"][:, None, None, :],
    lambda i, j, t: i // 70 >= j // 70,
    lambda i, j, t: j < 64 * (1 + t["head"] % 3),
    lambda i, j, t: t["dense"],
]
CHANGES = [
    lambda s, i, j, t: 8 * torch.tanh(s / 8),
    lambda s, i, j, t: s + (t["slope"] * (j - i) / 32).to(s.dtype),
    lambda s, i, j, t: s + t["pair_bias"],
    lambda s, i, j, t: s + t["table"][(i - j).clamp(-7, 7) + 7].permute(2, 0, 1),
    lambda s, i, j, t: s * t["query_gain"],
    lambda s, i, j, t: s + t["key_bias"],
    lambda s, i, j, t: torch.where(i >= j, s, s * -0.5),
]
WAYS_TO_HIDE = [
    lambda s, shown: s.masked_fill(~shown, -torch.inf),
    lambda s, shown: torch.where(shown, s, torch.finfo(torch.bfloat16).min),
    lambda s, shown: s + torch.where(shown, 0, -1e30).to(s.dtype),
]


def random_problem(target, rng, scale):
    batch, groups, repeats = rng.choice([1, 2]), rng.choice([1, 2]), rng.choice([1, 2])
    queries = rng.choice([64, 70, 128, 135]) * scale
    keys, heads = rng.choice([queries, queries + 20, 50 * scale]), groups * repeats
    channels = rng.choice([16, 24] if scale == 1 else [16, 64, 96, 128, 256])
    way = rng.choice(WAYS_TO_HIDE)
    dtype = rng.choice([torch.float16, torch.bfloat16]) if way is WAYS_TO_HIDE[0] else torch.bfloat16
    masks, changes = rng.sample(MASKS, rng.randint(0, 3)), rng.sample(CHANGES, rng.randint(0, 2))
    join, has_sinks = rng.choice([operator.and_, operator.and_, operator.or_]), rng.random() < 0.3

    def floats(*shape, grad=None):
        return target.randn(*shape, dtype=dtype, grad=rng.random() < 0.6 if grad is None else grad)

    def documents(length):
        return (torch.rand(batch, length) < 0.015).cumsum(1).to(target.device)

    tensors = {
        "q": floats(batch, heads, queries, channels, grad=True),
        "k": floats(batch, groups, keys, channels, grad=True),
        "v": floats(batch, groups, keys, rng.choice([channels, 32]), grad=True),
        "query_doc": documents(queries),
        "key_doc": documents(keys),
        "keep": documents(keys) > 0,
        "dense": target.randint(0, 3, batch, 1, queries, keys) > 0,
        "slope": floats(heads, 1, 1),
        "pair_bias": floats(heads, queries, keys),
        "table": floats(15, heads),
        "query_gain": floats(batch, heads, queries, 1),
        "key_bias": floats(batch, rng.choice([1, heads]), 1, keys),
        "sinks": floats(heads, 1, 1),
    }

    def attend(*given):
        t = dict(zip(tensors, given), offset=keys - queries)
        i, j, t["head"] = (torch.arange(size, device=target.device) for size in (queries, keys, heads))
        i, t["head"] = i[:, None], t["head"][:, None, None]
        k, v = (t[name][:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2) for name in "kv")
        scores = t["q"] @ k.mT * channels**-0.5
        for change in changes:
            scores = change(scores, i, j, t)
        if masks:
            shown = functools.reduce(join, [mask(i, j, t) for mask in masks])
            # A row of -inf alone would be NaN, which leaves nothing to compare.
            scores = way(scores, shown | (j == 0) if way is WAYS_TO_HIDE[0] and not has_sinks else shown)
        if has_sinks:
            scores = torch.cat([scores, t["sinks"].expand(batch, -1, queries, -1)], -1)
        return scores.softmax(-1)[..., :keys] @ v

    return attend, tensors.values()


def check(target, seed):
    torch.manual_seed(seed)
    attend, tensors = random_problem(target, random.Random(seed), 3 if target.device == "cuda" else 1)
    target.check_accuracy(attend, *tensors)
    regions = [region for each in only_graph().subgraphs[0].passes for region in each.regions]
    ours = {region.name for region in regions if region.executor == "triton"}
    assert {"scored_attention", "scored_attention_backward"} <= ours


@pytest.mark.parametrize("seed", range(14))
def test_random_attention(triton, seed):
    check(triton, seed)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(14, 200))
def test_more_random_attention(triton, seed):
    check(triton, seed)
