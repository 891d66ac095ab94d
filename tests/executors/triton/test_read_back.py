"""Epilogues that read their tile back from memory, and so can take any of its elements."""

import random

import experts
import pytest
import torch
import torch.nn.functional as F
from products import generated, library_products, matrix, regions

HALF = torch.bfloat16
pytestmark = pytest.mark.usefixtures("read_back")


def reading_back():
    """How many kernels of each pass do."""
    return [sum("_read_back" in x.name for x in each) for each in regions()]


def rotated(z, like, head):
    heads, angles = z.unflatten(1, (-1, head)), like[:, None, :head]
    a, b = heads.chunk(2, -1)
    return heads * angles + torch.cat([-b, a], -1) * angles.sin()


def gate(z):
    a, b = z.chunk(2, -1)
    return F.silu(a) * b


# Each takes the product and a matrix of its shape.
EPILOGUES = {
    "in place": lambda z, like: F.gelu(z) * like,
    "two results": lambda z, like: (z * like, z.tanh()),
    "kept": lambda z, like: (z, z.relu().square()),
    "wider": lambda z, like: z.float() * 3,
    "gate": lambda z, like: gate(z),
    "gradient of a gate": lambda z, like: torch.cat([z * like, z * like.sigmoid()], 1),
    "picked rows": lambda z, like: z * like[(like[:, 0] * 9).long()],
    "rope": lambda z, like: rotated(z, like, 16),
    "column sums": lambda z, like: (y := z * like, y.sum(0)),
}
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 4))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_random_shapes_and_layouts(triton, epilogue, seed):
    rng, most = random.Random(f"{epilogue}{seed}"), 2000 if triton.device == "cuda" else 300
    rows, depth, columns = (unit * rng.randint(6, most // unit) for unit in (24, 8, 16))
    rows = min(rows, 1000)  # The fixture's two processors have strips for no more.
    dtype = rng.choice([torch.float16, HALF])
    a, b = matrix(triton, rng, rows, depth, dtype), matrix(triton, rng, depth, columns, dtype, depth**-0.5)
    operands = a.detach(), b.detach(), triton.randn(rows, columns, dtype=dtype, grad=False)
    triton.check_accuracy(lambda a, b, like: EPILOGUES[epilogue](a @ b, like), *operands)
    assert reading_back() == [1] and library_products() == [0]


@pytest.mark.parametrize(
    "function",
    [
        lambda z: rotated(z, z, 24),
        lambda z: z + z.roll(1, 1),
        lambda z: z + z.roll(48, 1) * z.roll(1, 0),
        lambda z: z[:, 1:49] * z[:, 48:],
        lambda z: torch.cat([z, z.flip(0)], 1),
        lambda z: torch.cat([z, z.flatten().roll(96).view(z.shape)], 1),
    ],
    ids=["heads across tiles", "next column", "next row", "shifted half", "other rows", "a whole row later"],
)
def test_work_that_reads_other_tiles_stays_apart(triton, function):
    a, b = (triton.randn(*shape, dtype=HALF, grad=False) for shape in ((140, 128), (128, 96)))
    triton.check_accuracy(lambda a, b: function(a @ b / 8), a, b)
    assert library_products() == [1]


def test_a_picked_row_out_of_range_is_an_error(interpreted):
    a, b = (interpreted.randn(*shape, dtype=HALF, grad=False) for shape in ((20, 64), (64, 64)))
    compiled, places = interpreted.compile(lambda places: (a @ b) * b[places]), torch.arange(20)
    compiled(places)
    assert reading_back() == [1]
    with pytest.raises(Exception, match="out of range"):
        compiled(places * 4)


def test_an_mlp_sums_the_gradient_of_its_bias_in_the_matmul(triton):
    def mlp(x, up, bias, down):
        return F.linear(F.gelu(F.linear(x, up, bias)), down)

    shapes = [(150, 72), (264, 72), (264,), (72, 264)]
    triton.check_accuracy(
        mlp, *(triton.randn(*x, dtype=HALF).div(4).detach().requires_grad_() for x in shapes)
    )
    assert reading_back() == [1, 1]
    assert ["strip_sums" in x.primitives for x in regions()[1] if "_read_back" in x.name] == [True]


def test_changing_rows_with_gate_and_up_in_one_weight(triton):
    def block(x, both, down):
        return F.linear(gate(F.linear(x, both)), down)

    weights = [torch.nn.Parameter(triton.randn(*x, dtype=HALF) / 8) for x in ((544, 136), (136, 272))]
    compiled = triton.compile(block, dynamic=None)
    for rows in (140, 3):
        x = triton.randn(rows, 136, dtype=HALF)
        triton.check_accuracy(block, x, *weights, compiled=compiled)
    assert reading_back() == [1, 1] * 2


@pytest.mark.parametrize("epilogue", ["in place", "column sums"])
def test_check_agrees_with_each_kernel(triton, epilogue):
    operands = (triton.randn(*x, dtype=HALF, grad=False) / 3 for x in ((140, 72), (72, 48), (140, 48)))
    triton.check_accuracy(lambda a, b, like: EPILOGUES[epilogue](a @ b, like), *operands, check=True)
    assert reading_back() == [1]


def test_the_gate_of_experts(triton):
    triton.check_accuracy(experts.layer, *experts.operands(triton, 70, HALF, width=80))
    assert "silu" in generated("grouped_matmul")[0][0]
