"""Seeded random programs of views, writes, joins, gathers and reductions, against eager.

Half of them also have checkpoints, functions and custom ops, and an input is changed before backward.

`--long` runs many more, and RANDOM_PROGRAMS says how many.
"""

import os
import random
import re

import pytest
import torch
import torch.nn.functional as F
from harness import only_graph
from torch.utils.checkpoint import checkpoint

SEEDS = [
    pytest.param(seed, marks=[pytest.mark.long] * (seed >= 24))
    for seed in range(int(os.environ.get("RANDOM_PROGRAMS", "200")))
]
SIZES = [1, 2, 3, 4, 5, 6, 8, 16, 17, 33, 70]


class Skewed(torch.autograd.Function):
    """Its backward is not its derivative, and it returns a view of its input too."""

    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x.cos(), y * 1)
        return x.sin() * y.sum(), y.view_as(y)

    @staticmethod
    def backward(ctx, g, h):
        cosine, y = ctx.saved_tensors
        return g * cosine * 2, h * y + g.sum()


@torch.library.custom_op("random_programs::mixed", mutates_args=())
def mixed(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return (x.tanh() + y.sum().sin()).contiguous()


@torch.library.custom_op("random_programs::nudge", mutates_args=("x",))
def nudge(x: torch.Tensor, y: torch.Tensor) -> None:
    x.add_(y.sum().cos())


mixed.register_fake(lambda x, y: x.new_empty(x.shape))
mixed.register_autograd(
    lambda ctx, g: (mixed(g, ctx.saved_tensors[0]), ctx.saved_tensors[0].sin() * g.sum()),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
)
NAMES = {"torch": torch, "F": F, "checkpoint": checkpoint, "Skewed": Skewed, "mixed": mixed, "nudge": nudge}


def nested_statement(rng, names, values):
    a, b = (rng.choice(names) for _ in range(2))
    inner = random_statement(rng, names, values)

    def checkpointed(expression):
        """It gets copies, since eager would run it again on whatever has been written to its operands."""
        used = sorted(set(re.findall(r"\w+", expression)) & set(names))
        copies = ", ".join(f"{name}.clone()" for name in used)
        return f"checkpoint(lambda {', '.join(used)}: ({expression}).sin(), {copies}, use_reentrant=False)"

    # Dynamo loses a gradient if a function gets one tensor twice.
    return rng.choice(
        [
            f"Skewed.apply({a}, {b} * 1)[0]",
            f"Skewed.apply({a} * 1, {b})[1] * 1",
            f"mixed({a}, {b})",
            f"{a} * (nudge(state[1:], {b}.detach()), state.sum())[1]",
            f"{a} * index.sum() + state[0]",
            checkpointed(f"mixed(Skewed.apply({a}.sin(), {b})[0], {a} * 1)"),
            *[checkpointed(inner)] * 2 * ("_(" not in inner),
        ]
    )


def random_statement(rng, names, values):
    """Source for an expression over the earlier values, or for a write to one. It may be invalid."""
    a, b = (rng.choice(names[-3:] if rng.random() < 0.7 else names) for _ in range(2))
    rank = max(values[a].dim(), 1)
    d, e = rng.randrange(rank), rng.randrange(rank)
    part = "[" + ":, " * d + rng.choice(["1:", ":-1", "::2", "1::3", "0", "-1", "2:4", "None"]) + "]"
    keep = rng.random() < 0.5
    return rng.choice(
        [
            f"{a} + {b}",
            f"{a} * {b}.sin()",
            f"torch.where({a} > 0.1, {a}, {b})",
            f"{a}.tanh()",
            f"{a} * torch.arange({a}.shape[-1], device={a}.device).cos()",
            f"{a}{part}",
            f"{a}.transpose({d}, {e})",
            f"{a}.flatten({min(d, e)}, {max(d, e)})",
            f"{a}.unflatten({d}, (2, -1))",
            f"{a}.reshape(-1, {a}.shape[0])",
            f"{a}.unsqueeze({d}).expand(*{a}.shape[:{d}], 3, *{a}.shape[{d}:])",
            f"{a}.contiguous()",
            f"{a}.flip({d})",
            f"{a}.roll(2, {d})",
            f"torch.cat([{a}, {b}, {a}{part}], {d})",
            f"torch.cat([{a} * 2, {a}], {d})",
            f"F.pad({a}, ({rng.randint(-1, 2)}, {rng.randint(0, 3)}), value=0.5)",
            f"{a}.index_select({d}, index % {a}.shape[{d}])",
            f"{a}.index_add({d}, index % {a}.shape[{d}], {a}.index_select({d}, index * 0))",
            f"{a}.sum({d}, keepdim={keep})",
            f"{a}.mean(({min(d, e)}, -1), keepdim={keep})",
            f"{a} - {a}.logsumexp({d}, keepdim=True)",
            f"{a}.softmax({d})",
            f"{a} @ {b}.mT * 0.1",
            f"{a}{part}.mul_(0.5).add_(1)",
            f"{a}{part}.copy_({b}.sum().cos())",
            f"{a} * state.mul_(0.5).add_({b}.detach().sum().sin())[0].clone()",
        ]
    )


def random_program(rng, inputs, nests):
    """Source whose every statement, and whose backward, is valid in eager."""
    lines, names = ["a = x * 1", "b = y * 1"], ["a", "b"]

    def run(lines):
        values = {**NAMES, **dict(zip(("x", "y", "index"), inputs)), "state": inputs[3].clone()}
        exec("\n".join(lines), values)
        return values

    values = run(lines)
    for attempt in range(40):
        name = f"v{attempt}"
        draw = nested_statement if nests and rng.random() < 0.4 else random_statement
        line = f"{name} = {draw(rng, names, values)}"
        try:
            trial = run([*lines, line])
            torch.autograd.grad(sum(trial[each].sum() for each in [*names, name]), inputs[:2])
        except (RuntimeError, IndexError, ZeroDivisionError):
            continue
        written_twice = "_(" in line and 0 in trial[name].stride()
        if trial[name].numel() <= 4000 and not written_twice and len(names) < 14:
            lines, names, values = [*lines, line], [*names, name], trial
    returned = ", ".join([names[-1], *rng.sample(names, 3)])
    return "\n    ".join(["def program(x, y, index, state):", *lines, f"return {returned}"])


def overwriting_inputs(program):
    """Eager's backward does not read the state, so the caller may change it first."""

    def call(x, y, index, state):
        results = program(x, y, index, state)
        state.mul_(-3)
        return results

    return call


@pytest.mark.parametrize("seed", SEEDS)
def test_random_program(target, seed):
    rng = random.Random(seed)
    shape = [rng.choice(SIZES[:7]), rng.choice(SIZES), rng.choice(SIZES[:9])][rng.randrange(2) :]
    if seed % 8 == 7:
        shape[rng.randrange(len(shape))] = 0
    x = target.randn(*shape, dtype=torch.float64)
    y = target.randn(*reversed(shape), dtype=torch.float64, grad=False)
    inputs = x, y.permute(*reversed(range(y.dim()))).requires_grad_(), target.randint(0, 100, 5)
    inputs += (target.randn(3, dtype=torch.float64, grad=False),)
    # An invalid statement would cost a GPU its context.
    on_host = [each.detach().cpu().requires_grad_(each.requires_grad) for each in inputs]
    nests = seed % 16 >= 8
    source, namespace = random_program(rng, on_host, nests), dict(NAMES)
    print(source)
    exec(source, namespace)
    # nvFuser hits internal asserts on some of these. The next executor must then give the right values.
    strict = "nvfuser" not in target.executors
    tolerance = {"rtol": 1e-5, "atol": 1e-5}
    program = namespace["program"]
    compiled = target.compile(program, dynamic=seed % 3 == 0, strict=strict)
    if nests:
        program, compiled = map(overwriting_inputs, (program, compiled))
    target.check(program, *inputs, compiled=compiled, tolerance=tolerance)
    assert not only_graph().fallbacks
