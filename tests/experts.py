"""A layer of experts as transformers writes it, with the routing given."""

import torch
import torch.nn.functional as F
import transformers.integrations.moe  # noqa: F401


def grouped(rows, matrices, ends):
    if rows.dtype is torch.bfloat16:
        return F.grouped_mm(rows, matrices, offs=ends)
    return torch.ops.transformers.grouped_mm_fallback(rows, matrices, ends)


def layer(x, choices, weights, up, down, *biases):
    """A choice of `len(up)` sends the token to no expert."""
    count, each = len(up), choices.shape[1]
    torch._check(len(x) == len(choices))
    torch._check(len(x) == len(weights))
    sorted_choices, order = choices.flatten().sort()
    ends = (sorted_choices <= torch.arange(count, device=x.device)[:, None]).sum(1, dtype=torch.int32)
    is_lost, experts = (sorted_choices >= count)[:, None], sorted_choices.clamp(max=count - 1)

    def linear(rows, matrices, position):
        out = grouped(rows, matrices, ends)
        return (out.add_(biases[position][experts]) if biases else out).masked_fill(is_lost, 0)

    gate, value = linear(x[order // each].masked_fill(is_lost, 0), up.mT, 0).chunk(2, -1)
    out = linear(F.silu(gate) * value, down, 1) * weights.flatten()[order, None]
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order), device=x.device)
    return out[inverse].view(len(x), each, -1).sum(1).to(x.dtype)


def operands(target, tokens, dtype, *, width=32, hidden=8, biases=False, weights=None):
    """Of five experts the first gets most tokens and the third none, and some tokens go to none."""
    choices = target.tensor([0, 0, 0, 1, 3, 4, 5])[target.randint(0, 7, tokens, 2)]
    shapes = [(5, 2 * hidden, width), (5, hidden, width), *[(5, 2 * hidden), (5, width)] * biases]
    matrices = ((target.randn(*shape, dtype=dtype, grad=False) / 4).requires_grad_() for shape in shapes)
    x = target.randn(tokens, width, dtype=dtype)
    return x, choices, target.randn(tokens, 2, dtype=weights or dtype), *matrices


def saved_shapes(function, *operands):
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape) or x, lambda x: x):
        function(*operands)
    return shapes
