"""A GPT written for torch.compile, with no Hugging Face masks or unused outputs to gain from."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Attend = Callable[[Tensor, Tensor, Tensor], Any]


def _norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:])


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        def rotate(t: Tensor) -> Tensor:
            a, b = _norm(t).chunk(2, -1)
            return torch.cat([a * cos + b * sin, b * cos - a * sin], -1).type_as(t)

        q, k, v = self.qkv(_norm(x)).unflatten(-1, (3, -1, 2 * cos.shape[-1])).permute(2, 0, 3, 1, 4)
        x = x + self.out(attend(rotate(q), rotate(k), v).transpose(1, 2).flatten(2))
        return x + self.down(F.relu(self.up(_norm(x))).square())


class NanoGPT(nn.Module):
    """Returns the loss, over soft-capped logits."""

    def __init__(self, width: int, head: int, depth: int, vocab: int, length: int, attend: Attend) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocab, width), nn.Linear(width, vocab, bias=False)
        self.blocks = nn.ModuleList(_Block(width) for _ in range(depth))
        self.to(torch.bfloat16)
        angles = torch.arange(length)[:, None] / 10000 ** torch.linspace(0, 1, head // 2)
        self.cos, self.sin, self.attend = angles.cos(), angles.sin(), attend

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x, self.cos, self.sin, self.attend)
        logits = 30 * torch.tanh(self.head(_norm(x)).float() / 30)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def flex_within(document: Tensor) -> Attend:
    """Causal attention within documents. `document` numbers the one that each token is in."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def visible(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (q >= k) & (document[q] == document[k])

    mask = create_block_mask(visible, None, None, len(document), len(document), document.device)
    return lambda q, k, v: flex_attention(q, k, v, block_mask=mask)


def one_by_one(document: Tensor) -> Attend:
    """The same without the whole matrix of scores, which uncompiled FlexAttention writes out."""
    lengths = document.unique_consecutive(return_counts=True)[1].tolist()
    return lambda q, k, v: torch.cat(list(map(causal, *(x.split(lengths, 2) for x in (q, k, v)))), 2)
