"""What training loops do around a compiled model."""

import copy

import pytest
import torch
import torch.nn.functional as F
import zoo
from harness import peak_bytes
from torch.utils.checkpoint import checkpoint

import fusionbackend
from fusionbackend import Reason


def network(device):
    layers = [torch.nn.Embedding(20, 16), torch.nn.Linear(16, 16), torch.nn.GELU(), torch.nn.Linear(16, 20)]
    layers[3].weight = layers[0].weight
    layers[1].bias.requires_grad_(False)
    return torch.nn.Sequential(*layers).to(device)


def test_scaling_accumulation_and_clipping_with_tied_and_frozen_weights(native):
    model, batches = network(native.device), native.randint(0, 20, 6, 2, 8)
    twin, runs = copy.deepcopy(model), []
    for call, owner in ((native.compile(model), model), (twin, twin)):
        # The first steps overflow, and must be skipped.
        scaler, scales = torch.amp.GradScaler(native.device, init_scale=2.0**20, backoff_factor=2.0**-6), []
        optimizer = torch.optim.SGD(owner.parameters(), 0.1, momentum=0.9)
        for step in batches:
            optimizer.zero_grad()
            for ids in step:
                with torch.autocast(native.device, torch.float16):
                    scaler.scale(F.cross_entropy(call(ids), ids.roll(1))).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(owner.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        runs.append((scales, list(owner.parameters())))
    torch.testing.assert_close(*runs, rtol=0, atol=2e-3)
    assert runs[0][0][0] < 2.0**20
    assert model[1].bias.grad is None


OPTIMIZERS = {
    "adamw": lambda p: torch.optim.AdamW(p, 0.01, foreach=True),
    "adam, one at a time": lambda p: torch.optim.Adam(p, 0.01, amsgrad=True, foreach=False),
    "sgd": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.1, nesterov=True, foreach=True),
    "rmsprop": lambda p: torch.optim.RMSprop(p, 0.01, centered=True, foreach=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_compiled_optimizer_step(triton, name):
    ours = [torch.nn.Parameter(triton.randn(*shape)) for shape in ((5, 7), (7,), ())]
    theirs = copy.deepcopy(ours)
    steps = triton.compile(OPTIMIZERS[name](ours).step, fullgraph=False), OPTIMIZERS[name](theirs).step
    for _ in range(4):
        for a, b in zip(ours, theirs):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for step in steps:
            step()
    torch.testing.assert_close(ours, theirs)
    assert fusionbackend.reports()


def test_checkpointing_saves_as_much_memory_as_in_eager(native):
    def block(x, gate, up, down):
        h = F.rms_norm(x, (32,))
        return x + (F.silu(h @ gate) * (h @ up)) @ down

    def loss(x, weights):
        for layer in weights:
            x = checkpoint(block, x, *layer, use_reentrant=False)
        return x.square().mean()

    x, peaks = native.randn(1024, 32), []
    weights = [[native.randn(*shape) for shape in ((32, 256), (32, 256), (256, 32))] for _ in range(6)]
    for call in (native.compile(loss), loss):
        for _ in range(4):
            peak = peak_bytes(lambda call=call: call(x, weights).backward(), native.device)
        peaks.append(peak)
    assert peaks[0] <= 1.05 * peaks[1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_a_compiled_function(native, reentrant):
    function = lambda x, w: F.dropout((x @ w).sin(), 0.5) @ w  # noqa: E731
    compiled, x, w, runs = native.compile(function), native.randn(8, 8), native.randn(8, 8), []
    for call in (compiled, lambda *args: checkpoint(compiled, *args, use_reentrant=reentrant)):
        torch.manual_seed(1)
        x.grad = w.grad = None
        call(x, w).square().sum().backward()
        runs.append((x.grad, w.grad))
    torch.testing.assert_close(*runs)


def test_saved_tensors_may_be_moved_to_the_host(native):
    model, ids = network(native.device), native.randint(0, 20, 8)
    compiled, trained = native.compile(model, cudagraphs="on"), [model[0].weight, model[1].weight]
    for _ in range(4):
        with torch.autograd.graph.save_on_cpu():
            loss = compiled(ids).square().sum()
        got, want = (torch.autograd.grad(each, trained) for each in (loss, model(ids).square().sum()))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-2)


def test_deterministic_algorithms_give_the_same_bits(native, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    model, inputs = zoo.build("qwen2", native.device), zoo.batch("qwen2", native.device, 8, 200, padded=True)
    compiled, runs = native.compile(model.bfloat16()), []
    torch.use_deterministic_algorithms(True)
    try:
        for _ in range(4):
            runs.append(torch.autograd.grad(compiled(**inputs).loss, list(model.parameters())))
    finally:
        torch.use_deterministic_algorithms(False)
    for run in runs[1:]:
        torch.testing.assert_close(run, runs[0], rtol=0, atol=0)
    regions = [r for each in fusionbackend.reports()[0].subgraphs[0].passes for r in each.regions]
    assert {region.executor for region in regions if "scatter" in region.primitives} == {"torch"}


class ClippedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, g):
        return g * (ctx.saved_tensors[0].abs() < 1)


@torch.library.custom_op("training_loops::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, g: 7 * g * ctx.x, setup_context=lambda ctx, inputs, output: setattr(ctx, "x", inputs[0])
)


@torch.library.custom_op("training_loops::double_", mutates_args=("x",))
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


def test_users_functions_and_ops_run_with_their_own_backward(native):
    def function(x, count):
        before = x + count
        double_(count)
        return cube(ClippedGradient.apply(before.sin() * 2)).cos() + count

    native.check(function, native.randn(4, 5), native.randn(5, grad=False), strict=False)
    reasons = {fallback.reason for graph in fusionbackend.reports() for fallback in graph.fallbacks}
    assert Reason.COMPILER_ERROR not in reasons


@pytest.mark.gpu
def test_a_users_triton_kernel():
    import triton
    import triton.language as tl
    from harness import Target

    @triton.jit
    def add_one(source, target, count: tl.constexpr):
        tl.store(target + tl.arange(0, count), tl.load(source + tl.arange(0, count)) + 1)

    def function(x):
        y, z = x.sin(), torch.empty_like(x)
        add_one[(1,)](y, z, 64)
        return z * y

    gpu = Target("cuda", "triton")
    gpu.check(function, gpu.randn(64, grad=False), strict=False)
