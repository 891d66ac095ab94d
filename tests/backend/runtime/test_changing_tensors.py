"""Tensors that change between calls, or between forward and backward."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import only_graph
from torch import nn

import fusionbackend
from fusionbackend import FusionBackendError, Reason


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.places = nn.Parameter(torch.randn(1, 3, 2, 2).bfloat16(), requires_grad=False)
        self.head = nn.Linear(12, 5)
        self.register_buffer("shift", torch.randn(5))

    def forward(self, x):
        # Dynamo writes the dtype into the graph, so only a new trace can follow a change of it.
        x = (x + self.places).to(self.places.dtype).float()
        return self.head(x.tanh().flatten(1)) + self.shift


def assign(tensor, change):
    tensor.data = change(tensor.data)


CHANGES = {
    "channels last": lambda net: net.to(memory_format=torch.channels_last),
    "strides": lambda net: assign(net.head.weight, lambda w: w.T.contiguous().T),
    "dtype": lambda net: assign(net.places, torch.Tensor.float),
    "shape": lambda net: assign(net.shift, lambda x: x[:1].clone()),
    "unfrozen": lambda net: net.places.requires_grad_(),
    "frozen": lambda net: net.head.bias.requires_grad_(False),
}


def step(call, net, x):
    net.zero_grad()
    out = call(x)
    out.square().sum().backward()
    return out.detach(), [parameter.grad for parameter in net.parameters()]


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_parameter_is_compiled_for(native, change):
    net, x = Net().to(native.device), native.randn(2, 3, 2, 2, grad=False)
    twin, compiled = copy.deepcopy(net), native.compile(net)
    for _ in range(3):
        step(compiled, net, x)
    CHANGES[change](net), CHANGES[change](twin)
    torch.testing.assert_close(step(compiled, net, x), step(twin, twin, x))
    assert len(fusionbackend.reports()) == 2


@pytest.mark.parametrize("change", ["strides", "shape", "unfrozen"])
def test_a_change_is_seen_even_without_dynamos_guards(cpu, change):
    net, x = Net(), cpu.randn(2, 3, 2, 2, grad=False)
    twin = copy.deepcopy(net)
    compiled = cpu.compile(net, strict=False, guard_filter_fn=lambda guards: [False] * len(guards))
    step(compiled, net, x)
    CHANGES[change](net), CHANGES[change](twin)
    torch.testing.assert_close(step(compiled, net, x), step(twin, twin, x))
    assert [each.reason for each in only_graph().fallbacks] == [Reason.UNEXPECTED_INPUT] * (
        change != "strides"
    )


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda w: assign(w, lambda x: x[:2].clone()),
            r"was torch.float32\[64, 3\].*now torch.float32\[2, 3\]",
        ),
        (lambda w: assign(w, lambda x: x.new_empty(0)), r"now torch.float32\[0\]"),
        (lambda w: assign(w, torch.Tensor.half), "now torch.float16"),
        (lambda w: w.untyped_storage().resize_(0), "storage .* has shrunk"),
        (lambda w: w.untyped_storage().resize_(16), "storage .* has shrunk"),
    ],
)
def test_backward_refuses_a_saved_tensor_that_it_cannot_read(target, spoil, message):
    x, w = target.randn(2, 3), target.randn(64, 3)
    out = target.compile(lambda x, w: (x[:, None] * w).sin())(x, w)
    spoil(w)
    with pytest.raises(FusionBackendError, match=message):
        out.sum().backward()


def test_backward_refuses_what_a_hook_has_narrowed(cpu):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.half(), lambda x: x):
        out = cpu.compile(lambda x, w: (x @ w).sin())(cpu.randn(2, 3), cpu.randn(3, 4))
    with pytest.raises(FusionBackendError, match=r"now torch\.float16"):
        out.sum().backward()


COPIES = {
    "clone": lambda w: w.clone(),
    "clone, then a function": lambda w: w.clone().exp(),
    "cast": lambda w: w.double(),
    "contiguous": lambda w: w.T.contiguous().T,
    "times one": lambda w: w * 1,
    "cat": lambda w: torch.cat([w[:2], w[2:]]),
    "rows": lambda w: w[torch.arange(6, device=w.device).flip(0)],
}
FUNCTIONS = {"exp": torch.exp, "scaled": lambda w: w * 2}


@pytest.mark.parametrize("through_data", [False, True])
@pytest.mark.parametrize(
    ("kind", "name"),
    [(kind, name) for kind in ("buffer", "parameter") for name in [*COPIES, *FUNCTIONS]]
    + [("activation", name) for name in COPIES],
)
def test_what_eager_does_not_save_may_be_overwritten(native, kind, name, through_data):
    derive = (COPIES | FUNCTIONS)[name]

    def function(x, w):
        return (x * derive(w)).sin().sum()

    def gradient(call):
        torch.manual_seed(0)
        x, w = native.randn(6, 4), native.randn(6, 4, grad=kind != "buffer")
        w = nn.Parameter(w) if kind == "parameter" else w
        loss = call(x, w)
        with torch.no_grad():
            (w.data if through_data else w).fill_(3)
        loss.backward()
        return x.grad, w.grad

    torch.testing.assert_close(gradient(native.compile(function)), gradient(function))


def test_a_result_may_be_overwritten_where_eager_saves_its_copy(target):
    def function(x, w):
        h = x @ w
        return h, h.clone().sin().sum()

    def gradient(call):
        torch.manual_seed(0)
        x = target.randn(3, 4)
        h, loss = call(x, target.randn(4, 4))
        h.mul_(2)
        return torch.autograd.grad(loss + h.sum(), x)

    torch.testing.assert_close(gradient(target.compile(function)), gradient(function))


@pytest.mark.parametrize("wrap", [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_spectral_norm_runs_twice_before_backward(cpu, wrap):
    def gradients(compile):
        torch.manual_seed(0)
        critic = nn.Sequential(wrap(nn.Linear(6, 8)), nn.Tanh(), wrap(nn.Linear(8, 1)))
        call = compile(critic)
        (call(torch.randn(5, 6)).mean() - call(torch.randn(5, 6)).mean()).backward()
        return [parameter.grad for parameter in critic.parameters()], list(critic.buffers())

    got = gradients(lambda critic: cpu.compile(critic, strict=False, fullgraph=False))
    torch.testing.assert_close(got, gradients(lambda critic: critic))


def test_versions_advance_only_where_eagers_do(target):
    norm = nn.BatchNorm1d(4).to(target.device)

    def function(x, hidden, plain):
        hidden.data.mul_(2)
        plain.mul_(2)
        return norm(x)

    def advanced(call):
        tensors = [target.randn(4, grad=False), target.randn(4, grad=False), *norm.buffers()]
        before = [tensor._version for tensor in tensors]
        call(target.randn(8, 4), *tensors[:2])
        return [tensor._version > version for tensor, version in zip(tensors, before)]

    assert advanced(target.compile(function)) == advanced(function) == [False, True, False, False, True]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("how", ["assign", "other strides", "write", "restore"])
def test_data_changed_inside_forward(native, how, dynamic):
    def function(x, w):
        before = F.linear(x, w).sum() + (x[:, :3] @ w).sum()
        if how == "write":
            w.data.mul_(0.5)
        elif how == "other strides":
            w.data = w.data.clamp(-0.5, 0.5).T.contiguous().T
        else:
            original = w.data.clone()
            w.data = w.data.sign()
        out = F.linear(x, w).tanh() + before
        if how == "restore":
            w.data = original
        return out

    def history(call):
        torch.manual_seed(0)
        w, seen = nn.Parameter(native.randn(3, 4)), []
        for _ in range(2):
            x = native.randn(2, 4)
            out = call(x, w)
            seen.append((out.detach(), torch.autograd.grad(out.sum(), (x, w)), w.detach().clone()))
        return seen

    compiled = native.compile(function, strict=False, fullgraph=False, dynamic=dynamic)
    torch.testing.assert_close(history(compiled), history(function))


@pytest.mark.parametrize("alias", [torch.from_dlpack, lambda x: torch.from_numpy(x.numpy())])
def test_a_write_reaches_an_alias_with_a_storage_of_its_own(cpu, alias):
    x = torch.zeros(4)
    assert cpu.compile(lambda a, b: (a.add_(1), b * 2)[1], strict=False)(x, alias(x)[1:]).tolist() == [2] * 3


def test_neighbours_in_one_buffer_are_told_apart_without_looking_at_each_pair(cpu, monkeypatch):
    flat = torch.zeros(160)
    pieces, ones = list(flat.split(4)), [torch.ones(4) for _ in range(40)]
    compiled = cpu.compile(lambda pieces, ones: torch._foreach_add_(pieces, ones))
    compiled(pieces, ones)
    reads, address = [], torch.Tensor.data_ptr
    monkeypatch.setattr(torch.Tensor, "data_ptr", lambda x: reads.append(1) or address(x))
    compiled(pieces, ones)
    assert flat.tolist() == [2] * 160
    assert len(reads) <= 4 * 40


@pytest.mark.parametrize("view", [lambda x: x.view(3), lambda x: x[None].squeeze(0), lambda x: x])
def test_equal_gradients_do_not_share_memory(target, view):
    x, y = (target.randn(3) for _ in range(2))
    compiled = target.compile(lambda a, b: a * 2 + b * 2)
    for _ in range(2):
        compiled(view(x), view(y)).sum().backward()
    assert x.grad.tolist() == y.grad.tolist() == [4] * 3


def test_a_cotangent_may_be_a_subclass_or_come_from_a_collective(cpu, tmp_path, monkeypatch):
    from torch.distributed import _functional_collectives as collectives

    class Tagged(torch.Tensor):
        pass

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        for wrap in (
            lambda g: collectives.all_reduce(g, "sum", dist.group.WORLD),
            lambda g: g.as_subclass(Tagged),
        ):
            x = cpu.randn(3)
            out = cpu.compile(torch.sin)(x)
            out.register_hook(wrap)
            out.backward(torch.full((3,), 2.0))
            torch.testing.assert_close(x.grad, 2 * x.cos())
    finally:
        dist.destroy_process_group()
