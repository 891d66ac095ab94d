"""Philox 4x32-10 in torch, bit for bit what Triton's `tl.philox` computes."""

import math

import torch

ROUNDS = 10
WORD = 0xFFFFFFFF
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def philox_uniform(seed: torch.Tensor, shape: tuple[int, ...], stream: int) -> torch.Tensor:
    """Element `i` is the top 24 bits of word `i % 4` of the block for counter `(i // 4, stream)`."""
    count = math.prod(shape)
    block = torch.arange((count + 3) // 4, device=seed.device)
    words = [block & WORD, block >> 32, torch.full_like(block, stream), torch.zeros_like(block)]
    keys = [seed & WORD, (seed >> 32) & WORD]
    for _ in range(ROUNDS):
        # The products wrap around in int64, which leaves both halves' bits right.
        first, second = words[0] * MULTIPLIERS[0], words[2] * MULTIPLIERS[1]
        words = [
            ((second >> 32) ^ words[1] ^ keys[0]) & WORD,
            second & WORD,
            ((first >> 32) ^ words[3] ^ keys[1]) & WORD,
            first & WORD,
        ]
        keys = [(key + step) & WORD for key, step in zip(keys, KEY_STEPS)]
    bits = torch.stack(words, -1).flatten()[:count] >> 8
    return (bits.to(torch.float32) * 2.0**-24).view(shape)
