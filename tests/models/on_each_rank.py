"""DTensor programs and collectives beside eager. `test_distributed.py` runs this file on each rank."""

import contextlib
import random
import sys

import float8
import rows
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from harness import Target
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fusionbackend
from fusionbackend.lowering.transforms.float8 import layers
from fusionbackend.lowering.transforms.rows import skipping
from fusionbackend.runtime import accumulation
from fusionbackend.runtime.boundary import CompiledSubgraph

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
MESH, RANK = init_device_mesh(DEVICE, (dist.get_world_size(),)), dist.get_rank()
R, S0, S1 = Replicate(), Shard(0), Shard(1)


def mlp(x, up, down, bias):
    return F.linear(F.gelu(F.linear(x, up)), down, bias).redistribute(placements=[R]) + x


def gathered_weight(x, w):
    whole = w.redistribute(placements=[R]).to_local(grad_placements=[Partial()])
    return (x.to_local() @ whole).tanh()


def by_hand(x, w):
    local = x.to_local()
    y = collectives.all_gather_tensor_autograd(local.sin(), 0, MESH) @ w.to_local()
    total = local.detach().sum(0)
    dist.all_reduce(total)
    return collectives.reduce_scatter_tensor_autograd(y.contiguous(), "sum", 0, MESH) * total


def embedded(table, w):
    ids = DTensor.from_local(torch.arange(6, device=DEVICE) * 5 % 8, MESH, [R], run_check=False)
    return F.embedding(ids, table).redistribute(placements=[S0]) @ w


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return g * 2


def sgd(w, g):
    with torch.no_grad():
        w.add_(g, alpha=-0.1)
    return w * 1


# Each has the placement of each 8 by 8 operand, or of a vector.
PROGRAMS = {
    "mlp": (mlp, [R, S0, S1, (R,)]),
    "mlp in a checkpoint": (lambda *args: checkpoint(mlp, *args, use_reentrant=False), [R, S0, S1, (R,)]),
    "a partial result": (lambda x, w: x @ w, [S1, S0]),
    "a partial gradient": (lambda x, w, b: F.layer_norm(x, (8,), b, b) @ w, [S0, R, (R,)]),
    "implicit collectives": (lambda x, w: (x @ w).softmax(0) * w.T, [S0, S0]),
    "a mean over ranks": (lambda x, w: (x * w).mean() + x.sum(0).square().sum(), [S0, R]),
    "a gathered weight": (gathered_weight, [S0, S0]),
    "collectives by hand": (by_hand, [S0, R]),
    "a sharded embedding": (embedded, [S0, R]),
    "a function": (lambda x, w: Doubled.apply(x @ w), [R, S1]),
    "a write": (sgd, [S0, S0]),
}


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor and hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented
        self.calls += [op.name()] * ("c10d" in op.namespace)
        return op(*args, **(kwargs or {}))


def observe(function, placements):
    torch.manual_seed(0)
    wholes = [
        (torch.randn(8), *each) if isinstance(each, tuple) else (torch.randn(8, 8), each)
        for each in placements
    ]
    operands = [
        distribute_tensor(x.to(DEVICE), MESH, [placement]).requires_grad_() for x, placement in wholes
    ]
    result = function(*operands)
    whole = result.full_tensor() if isinstance(result, DTensor) else result
    (whole * torch.arange(whole.numel(), device=DEVICE).view(whole.shape).cos()).sum().backward()
    tensors = [result, *operands, *(x.grad for x in operands if x.grad is not None)]
    return [getattr(x, "placements", None) for x in tensors], [
        x.full_tensor() if isinstance(x, DTensor) else x for x in tensors
    ]


def compiled(function, **options):
    torch._dynamo.reset()
    fusionbackend.clear_reports()
    return torch.compile(
        function, backend="fusionbackend", fullgraph=True, options={"strict": True, **options}
    )


def assert_agrees(name, function):
    program, placements = PROGRAMS[name]
    got, want = observe(function, placements), observe(program, placements)
    # A gradient is sharded like its tensor, whereas eager may leave it sharded in another way.
    for index, (own, eagers) in enumerate(zip(want[0][1:], want[0][1 + len(placements) :])):
        if dist.get_world_size() > 1 and (own[0].is_shard() or eagers[0].is_shard()):
            want[0][1 + len(placements) + index] = own
    assert got[0] == want[0], (name, got[0], want[0])
    torch.testing.assert_close(got[1], want[1], rtol=1e-4, atol=1e-4, msg=lambda text: f"{name}: {text}")


for name in sys.argv[1:] or PROGRAMS:
    assert_agrees(name, compiled(PROGRAMS[name][0]))
    assert len(fusionbackend.reports()[0].subgraphs) == 1, name

# Ranks that differ in what they compile still meet in every collective.
for name in ("mlp in a checkpoint", "implicit collectives"):
    assert_agrees(
        name,
        compiled(PROGRAMS[name][0], **({"fallback_ops": "gelu,softmax"} if RANK else {"memory_budget": 0})),
    )
    with_failure = compiled(PROGRAMS[name][0], strict=not RANK, fallback="eager")
    build, CompiledSubgraph.__init__ = CompiledSubgraph.__init__, None if RANK else CompiledSubgraph.__init__
    assert_agrees(name, with_failure)
    CompiledSubgraph.__init__ = build


def overlapping(x):
    total = collectives.all_reduce(x.sin(), "sum", MESH)
    other = collectives.all_reduce(x.cos(), "sum", MESH)
    return total + other


x = torch.ones(4, device=DEVICE)
function = compiled(overlapping)
function(x)
with Collectives() as seen:
    torch.testing.assert_close(function(x), dist.get_world_size() * (x.sin() + x.cos()))
assert [name.rpartition("::")[2] for name in seen.calls] == ["all_reduce"] * 2 + ["wait_tensor"] * 2, (
    seen.calls
)


def accumulated(strategy, compiles):
    """Two steps of two batches each. The ranks skip different rows, and the second once has none."""
    torch.manual_seed(0)
    torch._dynamo.reset()
    fusionbackend.clear_reports()
    model, options = (
        rows.Model("causal", "causal").to(DEVICE),
        {"strict": True, "skip_rows": True, "add_into_grad": True},
    )
    for layer in model.layers if strategy == "fsdp" else ():
        layer.compile(backend="fusionbackend", options=options) if compiles else None
        fully_shard(layer, mesh=MESH)
    run = wrapped = (
        fully_shard(model, mesh=MESH) if strategy == "fsdp" else DDP(model, gradient_as_bucket_view=True)
    )
    if compiles and strategy == "ddp":
        run = torch.compile(wrapped, backend="fusionbackend", options=options)
    for number in range(4):
        ids, shown, counts = rows.batch(Target(DEVICE, ""), random.Random(number + 4 * RANK))
        is_last, is_full = number % 2 == 1, RANK * number == 2
        if strategy == "fsdp":
            model.set_requires_gradient_sync(is_last)
        with wrapped.no_sync() if strategy == "ddp" and not is_last else contextlib.nullcontext():
            rows.LOSSES["labels"](run(ids, shown | is_full), ids, counts | is_full).backward()
    return [x.grad.full_tensor() if strategy == "fsdp" else x.grad for x in model.parameters()]


skipping._ON_CPU, skipping._ON_GPU, accumulation.LEAST_BYTES = (2, 1), (8, 1), 0
for strategy in ("ddp", "fsdp"):
    torch.testing.assert_close(
        accumulated(strategy, False), accumulated(strategy, True), rtol=1e-4, atol=1e-5
    )
    assert max(rows.skipped()) > 0.2 and any("adding" in each.name for each in rows.passes()), strategy


def in_float8(strategy):
    """Each rank scales its own batch, so the gradients are the mean of those that the ranks get alone."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 16)).to(DEVICE)
    run = compiled(model, fp8=True)
    if strategy == "fsdp":
        model.forward = compiled(model.forward, fp8=True)
        run = fully_shard(model, mesh=MESH, reshard_after_forward=True)
    elif strategy == "ddp":
        run = DDP(run)
    run(
        torch.arange(16.0 * (20 + RANK), device=DEVICE).view(-1, 16).sin() * 10**RANK
    ).square().mean().backward()
    assert float8.products() == [(2, 0), (3, 0)], strategy
    return [x.grad.full_tensor() if strategy == "fsdp" else x.grad for x in model.parameters()]


layers._LEAST_WIDTH, layers._gains = 16, lambda *_: True
means = [collectives.all_reduce(x, "sum", MESH) / dist.get_world_size() for x in in_float8("alone")]
for strategy in ("ddp", "fsdp"):
    torch.testing.assert_close(in_float8(strategy), means)

print("all agree", flush=True)
dist.destroy_process_group()
