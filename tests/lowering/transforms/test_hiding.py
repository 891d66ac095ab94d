"""Ways to mask scores, in which it matters what a row that sees no key gives."""

import pytest
import torch
from harness import only_graph


def added(shown, fill=-1e30):
    return torch.where(shown, 0, fill).bfloat16()


# Each takes the scores, a learned bias, a causal mask and a mask for left padding.
CHANGES = {
    "a fill of -1e9": lambda s, bias, past, kept: s.masked_fill(~(past & kept), -1e9),
    "too small to hide": lambda s, bias, past, kept: s + added(past, -1e4),
    "before the scale": lambda s, bias, past, kept: (s + added(past & kept)) / 2,
    "two in turn": lambda s, bias, past, kept: torch.where(past, s, -1e30) + added(kept),
    "one too deep to take off": lambda s, bias, past, kept: torch.where(
        past, (s + added(kept)) * 1.01, -1e30
    ),
    "infinite and finite": lambda s, bias, past, kept: s.masked_fill(~past, -torch.inf) + added(kept),
    "a bias after the fill": lambda s, bias, past, kept: torch.where(past & kept, s, -1e30) + bias,
    "a mask from the bias": lambda s, bias, past, kept: torch.where((bias > 0) | ~kept, s + bias, -torch.inf),
    "a floor": lambda s, bias, past, kept: torch.max(s + added(past & kept), s.new_tensor(-1e30)),
    "by arithmetic": lambda s, bias, past, kept: s + (1 - (past & kept).to(s.dtype)) * -1e30,
    "a negative scale": lambda s, bias, past, kept: (s * -2).masked_fill(~past, -torch.inf),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_fused_kernel_is_as_accurate_as_eager(triton, change):
    def attend(q, k, v, bias):
        at = torch.arange(70, device=q.device)
        return CHANGES[change](q @ k.mT / 4, bias, at <= at[:, None], at >= 20).softmax(-1) @ v

    shapes = [(1, 1, 70, 16)] * 3 + [(70, 70)]
    triton.check_accuracy(attend, *(triton.randn(*shape, dtype=torch.bfloat16) for shape in shapes))
    assert "scored_attention" in [region.name for region in only_graph().subgraphs[0].passes[0].regions]
