"""CUDA graphs give eager's results whatever the loop does, and the usual loops replay them."""

import copy
import gc
import threading

import pytest
import torch
import torch.nn.functional as F
from harness import Target, only_graph

import fusionbackend
from fusionbackend.cudagraphs import parts, recordings
from fusionbackend.cudagraphs.capture import Graph
from fusionbackend.executors.runtime import cuda_driver

pytestmark = pytest.mark.gpu
GPU = Target("cuda", "cudnn,triton")
CLOSE = {"rtol": 1e-3, "atol": 1e-5}


class Network(torch.nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in range(10))
        self.dropout = dropout

    def forward(self, x):
        for layer in self.layers:
            x = x + F.dropout(layer(F.layer_norm(x, (64,))).tanh(), self.dropout, self.training)
        return x.square().mean(), x


class Twins:
    """A compiled network, and an eager one with the same weights."""

    def __init__(self, **options):
        self.eager = Network().cuda()
        self.model = copy.deepcopy(self.eager)
        self.compiled = GPU.compile(self.model, **{"cudagraphs": "on", **options})

    def both(self, work):
        torch.testing.assert_close(work(self.compiled, self.model), work(self.eager, self.eager), **CLOSE)

    def step(self, rows=32):
        x = batch(rows)
        self.both(lambda call, model: gradients_of(call(x)[0], model))


def batch(rows=32):
    return GPU.randn(rows, 64, grad=False)


def gradients_of(loss, model):
    return loss, torch.autograd.grad(loss, list(model.parameters()))


def passes():
    return [each for graph in fusionbackend.reports() for each in graph.subgraphs[0].passes]


def counts():
    return [(each.graph_captures, each.graph_replays) for each in passes()]


def assert_replays(step, warm_up=12):
    """Once warm, each step replays every pass and captures nothing."""
    for _ in range(warm_up):
        step()
    before = counts()
    for _ in range(6):
        step()
    for (captures, replays), (later_captures, later_replays) in zip(before, counts(), strict=True):
        assert (later_captures, later_replays >= replays + 6) == (captures, True), only_graph()


@pytest.mark.parametrize("clearing", ["before forward", "before backward", "to zeros"])
def test_the_usual_loop_replays_and_follows_eager(clearing):
    twins, losses, last = Twins(cudagraphs="auto"), [], {}
    optimizers = {
        model: torch.optim.SGD(model.parameters(), 0.01, 0.9) for model in (twins.model, twins.eager)
    }

    def train(call, model, x):
        optimizer = optimizers[model]
        if clearing != "before backward":
            optimizer.zero_grad(set_to_none=clearing != "to zeros")
        last[model] = call(x)
        if clearing == "before backward":
            optimizer.zero_grad()
        last[model][0].backward()
        optimizer.step()
        losses.append(last[model][0].detach())
        return last[model]

    def step():
        x = batch()
        twins.both(lambda call, model: train(call, model, x))

    assert_replays(step)
    torch.testing.assert_close(losses[::2], losses[1::2], **CLOSE)


def test_outputs_and_gradients_that_are_held_are_never_overwritten():
    twins, got, want = Twins(), [], []
    for number in range(30):
        x = batch()
        for call, model, kept in ((twins.compiled, twins.model, got), (twins.eager, twins.eager, want)):
            loss, y = call(x)
            gradients = gradients_of(loss, model)[1]
            if number % 7 in (4, 5):
                kept.append((loss.detach(), y.detach()[1:], gradients[number % 5].T))
    torch.testing.assert_close(got, want, **CLOSE)
    assert all(replays for _, replays in counts())


def test_holding_every_output_is_right_and_reported():
    twins, inputs = Twins(), [batch() for _ in range(24)]
    with torch.no_grad():
        twins.both(lambda call, model: [call(x) for x in inputs])
    (forward,) = passes()
    assert forward.graph_captures <= 4
    assert "some of its tensors have new addresses at every call" in forward.without_graph


def test_gradient_accumulation():
    twins = Twins()

    def accumulate(call, model, inputs):
        model.zero_grad()
        for x in inputs:
            call(x)[0].backward()
        return [parameter.grad for parameter in model.parameters()]

    def step():
        inputs = [batch() for _ in range(3)]
        twins.both(lambda call, model: accumulate(call, model, inputs))

    assert_replays(step)


def test_two_forwards_before_a_backward():
    twins = Twins()

    def step():
        x, y = batch(), batch()
        twins.both(lambda call, model: gradients_of(call(x)[0] * 2 + call(y)[0], model))

    assert_replays(step)


def test_a_retained_graph_gives_the_same_gradients_after_other_steps():
    twins = Twins()
    loss = twins.compiled(batch())[0]
    first = torch.autograd.grad(loss, list(twins.model.parameters()), retain_graph=True)
    assert_replays(twins.step)
    torch.testing.assert_close(gradients_of(loss, twins.model)[1], first, rtol=0, atol=0)


def test_replaced_parameters():
    twins = Twins()
    assert_replays(twins.step)
    old = list(twins.model.parameters())
    weight, bias = torch.randn(64, 64, device="cuda") / 8, torch.randn(64, device="cuda")
    for model in (twins.model, twins.eager):
        model.layers[2].weight = torch.nn.Parameter(weight.clone())
        model.layers[7].bias.data = bias.clone()
    assert_replays(twins.step)
    assert old[4] is not twins.model.layers[2].weight


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("most_steps", [128, 3])
def test_convolutions_and_pooling_are_inside_the_graphs(monkeypatch, autocast, most_steps):
    monkeypatch.setattr(parts, "_MOST_STEPS", most_steps)
    nn = torch.nn
    layers = [
        nn.Conv2d(8, 16, 3),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 16, 3, groups=16),
    ]
    model = nn.Sequential(*layers, nn.Tanh(), nn.Conv2d(16, 8, 1)).to(
        "cuda", memory_format=torch.channels_last
    )
    twin = copy.deepcopy(model)
    calls = [
        GPU.compile(lambda x: model(x), cudagraphs="on"),
        GPU.compile(lambda x: twin(x), cudagraphs="off"),
    ]

    def step():
        x = GPU.randn(4, 8, 12, 12, grad=False).to(memory_format=torch.channels_last)
        with (
            torch.autocast("cuda", torch.bfloat16, enabled=autocast),
            torch.backends.cudnn.flags(True, deterministic=True),
        ):
            losses = [call(x).float().square().sum() for call in calls]
            got, want = (gradients_of(*pair) for pair in zip(losses, (model, twin)))
        torch.testing.assert_close((got, list(model.buffers())), (want, list(twin.buffers())), rtol=0, atol=0)

    for _ in range(12):
        step()
    replayed = fusionbackend.reports()[0].subgraphs[0].passes
    assert [each.graph_replays > 0 for each in replayed] == [True, True]
    assert not [why for each in replayed for why in each.without_graph]


def test_batches_that_require_grad_replay_although_each_has_a_new_address():
    twins, held = Twins(), []

    def step():
        held.append(batch().requires_grad_())
        twins.both(lambda call, model: torch.autograd.grad(call(held[-1])[0], held[-1]))

    assert_replays(step)


def test_evaluation_between_steps():
    twins = Twins()

    def step():
        twins.step()
        x = batch()
        with torch.inference_mode():
            twins.both(lambda call, model: call(x))

    assert_replays(step)


def test_dropout_is_fresh_at_each_replay_and_follows_the_seed():
    def attend(q, model):
        return model(F.scaled_dot_product_attention(q, q, q, dropout_p=0.3).float())[0]

    model, q = Network(dropout=0.3).cuda(), GPU.randn(2, 2, 64, 64, dtype=torch.bfloat16)
    runs = []
    for setting in ("off", "on"):
        torch._dynamo.reset()
        compiled = GPU.compile(attend, cudagraphs=setting)
        torch.manual_seed(1)
        runs.append(
            [
                [x.cpu() for x in (loss.detach(), *torch.autograd.grad(loss, q))]
                for _ in range(8)
                for loss in [compiled(q, model)]
            ]
        )
    torch.testing.assert_close(*runs, rtol=0.02, atol=1e-5)
    assert len({loss.item() for loss, _ in runs[1]}) == 8
    assert all(replays for _, replays in counts()[2:])


def test_changing_shapes_keep_memory_bounded():
    twins, reserved = Twins(dynamic=True), []
    for _ in range(7):
        for rows in range(20, 34):
            twins.step(rows)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[-3]
    forward = passes()[0]
    assert forward.graph_replays
    assert {"its sizes have not recurred", "8 other sets of sizes have graphs already"} <= set(
        forward.without_graph
    )


def test_memory_comes_back_when_the_compiled_function_goes():
    def cycle():
        assert_replays(Twins().step, warm_up=5)
        torch._dynamo.reset()
        fusionbackend.clear_reports()
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    assert len({cycle() for _ in range(3)}) == 1


def test_a_number_that_changes_is_never_baked_in():
    function = lambda x, w, scale: ((x @ w).tanh() * scale) @ w  # noqa: E731
    compiled, w = GPU.compile(function, dynamic=None, cudagraphs="on"), GPU.randn(64, 64, grad=False)
    for step in range(8):
        x = batch()
        torch.testing.assert_close(
            compiled(x, w, 0.5 + step), function(x, w, 0.5 + step), rtol=1e-3, atol=1e-3
        )
    assert any("a value from another device" in why for why in passes()[-1].without_graph)


def test_a_mask_that_stops_being_right_padded():
    def attend(q, keep):
        return F.scaled_dot_product_attention(q * 2, q, q, keep[:, None, None]).sin()

    compiled = GPU.compile(attend, cudagraphs="on")
    for step in range(14):
        keep = torch.arange(64, device="cuda") < GPU.randint(1, 64, 2, 1)
        q = GPU.randn(2, 2, 64, 64, dtype=torch.bfloat16)
        GPU.check_accuracy(attend, q, keep.flip(1) if step % 5 == 4 else keep, compiled=compiled)


def test_writes_to_inputs_happen_at_each_replay():
    compiled, count = (
        GPU.compile(lambda count: count.add_(1) * 2, cudagraphs="on"),
        torch.zeros(8, device="cuda"),
    )
    assert [compiled(count)[0].item() for _ in range(8)] == list(range(2, 18, 2))
    assert counts()[0][1]


def test_counters_that_are_written_back_cost_no_copy_each():
    def step(cache, counts, key):
        for row, count in zip(cache, counts):
            position = count + torch.arange(1, device="cuda")
            count.add_(1)
            row.index_copy_(0, position, key * 2)

    cache = [torch.zeros(16, device="cuda") for _ in range(8)]
    counts = [torch.zeros((), dtype=torch.int64, device="cuda") for _ in cache]
    compiled, key = GPU.compile(step, cudagraphs="on"), torch.ones(1, device="cuda")
    for _ in range(8):
        compiled(cache, counts, key)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        compiled(cache, counts, key)
        torch.cuda.synchronize()
    assert torch.stack(cache).tolist() == [[2] * 9 + [0] * 7] * 8
    assert passes()[0].graph_replays
    assert not [event.name for event in profiler.events() if "Memcpy" in event.name]


def test_inside_a_graph_that_the_caller_captures():
    twins, x, graph = Twins(), batch(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        for _ in range(3):
            twins.compiled(x)
        with torch.cuda.graph(graph):
            outputs = twins.compiled(x)
        x.copy_(batch())
        graph.replay()
        torch.testing.assert_close(outputs, twins.eager(x), **CLOSE)
    assert "the caller is capturing a graph of its own" in passes()[0].without_graph


def test_threads_on_streams_of_their_own():
    twins, inputs, results = Twins(fullgraph=False), [batch() for _ in range(20)], {}
    twins.step()
    torch.cuda.synchronize()

    def work(name):
        with torch.cuda.stream(torch.cuda.Stream()):
            results[name] = [gradients_of(twins.compiled(x)[0], twins.model)[1][0].cpu() for x in inputs]

    threads = [threading.Thread(target=work, args=(name,)) for name in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    want = [gradients_of(twins.eager(x)[0], twins.eager)[1][0].cpu() for x in inputs]
    torch.testing.assert_close(results, {"a": want, "b": want}, **CLOSE)


def test_a_capture_that_fails_costs_only_the_graph(monkeypatch):
    forbidden = lambda arguments: torch.cuda.current_stream().synchronize()  # noqa: E731
    monkeypatch.setattr(recordings.PartFunctions, "captured", staticmethod(forbidden))
    twins = Twins()
    for _ in range(4):
        twins.step()
    assert torch.rand(3, device="cuda").isfinite().all()
    assert all(not each.graph_replays and "a capture failed" in each.without_graph[-1] for each in passes())


def test_out_of_memory_is_raised_and_leaves_the_function_usable():
    function = lambda x: (x[:, None] * x).exp()  # noqa: E731
    compiled = GPU.compile(function, dynamic=True, cudagraphs="on")
    for _ in range(4):
        with pytest.raises(torch.OutOfMemoryError):
            compiled(GPU.randn(1 << 19, grad=False))
    for x in [GPU.randn(50, grad=False) for _ in range(6)]:
        torch.testing.assert_close(compiled(x), function(x))
    assert counts()[0][1]


def test_auto_leaves_large_work_alone_and_off_all():
    twins = Twins(cudagraphs="off")
    for _ in range(3):
        twins.step()
    torch._dynamo.reset()
    compiled = GPU.compile(twins.model)
    with torch.no_grad():
        for _ in range(3):
            compiled(torch.randn(1 << 20, 64, device="cuda"))
    assert set(counts()) == {(0, 0)}
    assert passes()[-1].without_graph == ["the host keeps ahead of the GPU"]


def test_memsets_become_kernels_that_clear_the_same_bytes():
    x, driver = torch.zeros(2000, dtype=torch.uint8, device="cuda").add_(1), cuda_driver.api()

    def launches():
        x.add_(1)
        driver.cuMemsetD32Async(x[4:].data_ptr(), 0, 300, torch.cuda.current_stream().cuda_stream)
        x.add_(1)

    graph = Graph(launches, 0, torch.cuda.current_stream().cuda_stream)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        graph.launch()
        torch.cuda.synchronize()
    assert x.tolist() == [3] * 4 + [1] * 1200 + [3] * 796
    assert "clear_bytes" in {event.name for event in profiler.events()}


def test_reserved_memory_comes_back_with_each_model():
    def train(batch):
        convolution = torch.nn.Conv2d(32, 64, 3, padding=1).cuda()
        compiled = Target("cuda", "triton").compile(
            lambda x: torch.nn.functional.max_pool2d(convolution(x), 2).square().mean(), cudagraphs="on"
        )
        for _ in range(5):
            compiled(torch.randn(batch, 32, 64, 64, device="cuda")).backward()
        assert passes()[-1].graph_captures

    reserved = []
    for batch in (16, 64, 192):
        train(batch)
        torch._dynamo.reset()
        gc.collect()
        gc.collect()
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[0] + (4 << 20)


def wide_layers():
    return torch.nn.Sequential(
        *(m for _ in range(12) for m in (torch.nn.Linear(3072, 3072), torch.nn.Tanh()))
    )


def reserved_over_peak(steps):
    """Of what the steps add, once the compiler and the libraries have had the first ones."""
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved(), torch.cuda.memory_allocated()
    for number, _ in enumerate(steps):
        if number == 3:
            torch.cuda.reset_peak_memory_stats()
    return (torch.cuda.max_memory_reserved() - before[0]) / (torch.cuda.max_memory_allocated() - before[1])


def wide_steps(lengths, **options):
    model = wide_layers().cuda()
    compiled = GPU.compile(lambda x: model(x).square().mean(), **options)
    for length in lengths:
        model.zero_grad()
        yield compiled(torch.ones(length, 3072, device="cuda")).backward()


def test_gradients_take_the_memory_of_the_activations():
    assert reserved_over_peak(wide_steps([2304] * 8, cudagraphs="on")) < 1.3
    assert all(replays for _, replays in counts())


def test_longer_batches_do_not_add_to_the_memory_of_shorter_ones():
    lengths = [4000, 5000, 3000, 6000, 7000, 3500, 7100, 8000, 5500]
    assert reserved_over_peak(wide_steps(lengths, dynamic=True, cudagraphs="off")) < 1.3
