"""The `profile` switch on unedited loops. Calls, bytes and FLOPs are exact, and times only have to exist."""

import copy
import html.parser
import re

import pytest
import torch
import torch.nn.functional as F
from harness import run_python
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusionbackend as fb
from fusionbackend.debugging import labels, limits, traces
from fusionbackend.executors import work
from fusionbackend.executors.cudnn.lengths import with_lengths
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Builder, TensorType
from fusionbackend.lowering.ir.matching import base_of
from fusionbackend.lowering.symbolic.sizes import symbol
from fusionbackend.lowering.torch_internals import ProfilerEvent
from fusionbackend.reporting import folding
from fusionbackend.reporting.records import KernelTime, Place, SavedMemory
from fusionbackend.watching import profiling, steps

ROWS, WIDTH, LAYERS = 16, 8, 3
PRODUCT_FLOPS, HIDDEN_BYTES = 2 * ROWS * WIDTH * 4 * WIDTH, 4 * ROWS * 4 * WIDTH
ENOUGH_STEPS = 16


@pytest.fixture(autouse=True)
def profile_file(fresh, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSIONBACKEND_PROFILE", str(tmp_path / "profile.json"))
    yield tmp_path / "profile.json"
    fb.clear_reports()


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = torch.nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = torch.nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return self.down(self.up(x).tanh())


class Model(torch.nn.Module):
    def __init__(self, call=lambda layer, x: layer(x)):
        super().__init__()
        self.layers, self.call = torch.nn.ModuleList(Layer() for _ in range(LAYERS)), call

    def forward(self, x):
        for layer in self.layers:
            x = self.call(layer, x)
        return x


def train(model, step, count=ENOUGH_STEPS, batches=1, each=lambda index: None, set_to_none=True, **settings):
    optimizer = torch.optim.Adam(model.parameters(), **settings)
    for index in range(count):
        for _ in range(batches):
            x = torch.randn(ROWS, WIDTH, device=next(model.parameters()).device, requires_grad=True)
            step(x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none)
        each(index)
    return fb.current_report().profile


def flops_by_module(profile, phase):
    found = {}
    for each in (each for each in profile.kernels if each.phase == phase and each.flops):
        module = each.place.module.partition(".")[2]
        found[module] = found.get(module, 0) + each.flops
    return pytest.approx(found)


def in_every_linear(flops):
    return {f"layers.{index}.{name}": flops for index in range(LAYERS) for name in ("up", "down")}


@pytest.mark.parametrize("cudagraphs", ["off", pytest.param("on", marks=pytest.mark.gpu)])
def test_a_step_by_module_kind_and_phase(native, cudagraphs, profile_file):
    model = Model().to(native.device)
    profile = train(model, native.compile(model, cudagraphs=cudagraphs))
    assert (profile.steps, profile.batches, fb.Report.load(profile_file).profile) == (3, 3, profile)
    assert flops_by_module(profile, "forward") == in_every_linear(PRODUCT_FLOPS)
    assert flops_by_module(profile, "backward") == in_every_linear(2 * PRODUCT_FLOPS)
    up = next(x for x in profile.kernels if (x.phase, x.place.module) == ("forward", "self.layers.0.up"))
    assert (up.kind, up.place.code) == ("matmul", "return self.down(self.up(x).tanh())")
    assert (up.calls, up.moved_bytes) == pytest.approx((1, 4 * (ROWS + 4 * WIDTH) * WIDTH + HIDDEN_BYTES))
    assert min(up.seconds, up.seconds_for_bytes, up.seconds_for_flops) > 0
    outside = {(each.phase, each.kind) for each in profile.kernels if not each.graph}
    assert {(phase, "elementwise") for phase in ("forward", "backward", "optimizer")} <= outside
    assert 0 < profile.busy_seconds <= profile.step_seconds
    assert sum(each.size for each in profile.saved if each.module) == fb.reports()[0].subgraphs[0].saved_bytes
    assert "layers.* (x3)" in str(fb.current_report())
    if cudagraphs == "on" and native.device == "cuda":
        forward = fb.reports()[0].subgraphs[0].passes[0]
        assert ENOUGH_STEPS / 2 <= forward.graph_replays <= ENOUGH_STEPS - profiling.TRACED_BATCHES


def test_training_gives_the_same_bits_and_nothing_stays_behind(native, monkeypatch):
    model, own = Model().to(native.device), dict(vars(torch.Tensor))
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    step = native.compile(model)
    assert train(model, step)
    assert (vars(torch.Tensor), torch.autograd._profiler_enabled()) == (own, False)
    state = torch.get_rng_state()
    monkeypatch.delattr(type(profiling.profiler), "note_call")
    monkeypatch.delattr(labels._Ranges, "open")
    step(torch.ones(ROWS, WIDTH, device=native.device, requires_grad=True)).sum().backward()
    # Without the switch no pass is labelled.
    monkeypatch.delenv("FUSIONBACKEND_PROFILE")
    monkeypatch.delattr(labels, "labelled")
    torch._dynamo.reset()
    torch.manual_seed(1)
    train(twin, native.compile(twin))
    assert all(map(torch.equal, [state, *model.parameters()], [torch.get_rng_state(), *twin.parameters()]))


@pytest.mark.parametrize("settings", [{"fused": True}, {"set_to_none": False}], ids=["fused", "zeroed"])
def test_a_step_holds_all_the_batches_that_accumulate(native, settings):
    model = Model().to(native.device)
    profile = train(model, native.compile(model), count=8, batches=4, **settings)
    assert (profile.steps, profile.batches) == (1, 4)
    assert flops_by_module(profile, "forward") == in_every_linear(4 * PRODUCT_FLOPS)
    assert any(each.phase == "optimizer" for each in profile.kernels)
    assert "A step of 4 batches takes" in str(profile)


def test_a_compiled_optimizer_is_no_forward(native):
    model = Layer().to(native.device)
    step = native.compile(model)
    update = native.compile(torch.optim.SGD(model.parameters(), foreach=True).step, fullgraph=False)
    for _ in range(ENOUGH_STEPS):
        step(torch.ones(ROWS, WIDTH, device=native.device)).sum().backward()
        update()
    phases = {}
    for each in (each for each in fb.current_report().profile.kernels if each.graph):
        phases.setdefault(each.graph, set()).add(each.phase)
    assert sorted(phases.values(), key=len) == [{"optimizer"}, {"forward", "backward"}]


def test_a_matmul_outside_the_graphs_counts_once_under_autocast(native):
    model, head = Layer().to(native.device), native.randn(WIDTH, 4 * WIDTH)
    compiled = native.compile(model)

    def step(x):
        hidden = compiled(x)
        with torch.autocast(native.device, torch.bfloat16):
            return torch.mm(hidden, head)

    products = [x for x in train(model, step).kernels if x.flops and not x.graph]
    flops = {(x.name, x.phase): x.flops / PRODUCT_FLOPS for x in products if x.seconds_for_flops}
    assert flops == pytest.approx({("aten::mm", "forward"): 1, ("aten::mm", "backward"): 2})


def test_a_loop_without_updates_and_one_without_backward(cpu, monkeypatch):
    monkeypatch.setattr(steps, "MOST_BATCHES_IN_A_STEP", 4)
    step = cpu.compile(Layer())
    for finish in (torch.Tensor.backward, torch.Tensor.detach):
        fb.clear_reports()
        for _ in range(ENOUGH_STEPS):
            finish(step(torch.ones(ROWS, WIDTH)).sum())
        profile = fb.current_report().profile
        assert (profile.steps, bool(profile.saved)) == (3, finish is torch.Tensor.backward)


def test_a_checkpoint_around_compiled_layers(native):
    """Its second forward counts as backward, and only one layer at a time holds what it saves."""
    run = native.compile(Layer.forward)
    model = Model(lambda layer, x: checkpoint(run, layer, x, use_reentrant=False)).to(native.device)
    profile = train(model, model)
    for phase, products in (("forward", 1), ("backward", 3)):
        assert flops_by_module(profile, phase) == dict.fromkeys(
            ("up", "down"), LAYERS * products * PRODUCT_FLOPS
        )
    assert sum(each.size for each in profile.saved) == HIDDEN_BYTES + LAYERS * 4 * ROWS * WIDTH


def test_layers_that_share_a_body_keep_their_names(native):
    class Region(Layer):
        forward = torch.compiler.nested_compile_region(Layer.forward)

    model = Model()
    model.layers = torch.nn.ModuleList(Region() for _ in range(LAYERS))
    profile = train(model.to(native.device), native.compile(model))
    assert any(each.executor == "nested" for each in fb.reports()[0].subgraphs[0].passes[0].regions)
    assert flops_by_module(profile, "forward") == in_every_linear(PRODUCT_FLOPS)


def test_flops_follow_the_sizes_and_leave_out_what_a_causal_mask_hides(native):
    def step(x, w, image):
        attended = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        return attended.sum() + F.conv_transpose2d(image, w, stride=2).sum()

    compiled, w = native.compile(step, dynamic=True), native.randn(3, 5, 2, 2)
    for index in range(ENOUGH_STEPS):
        x = native.randn(2, 3, 32 if index else 24, 16, dtype=torch.bfloat16)
        compiled(x, w, native.randn(2, 3, 7, 7)).backward()
    found = {}
    for each in fb.current_report().profile.kernels:
        found[each.kind, each.phase] = found.get((each.kind, each.phase), 0) + each.flops
    scores, taps = x.numel() * 32, 2 * 2 * 7 * 7 * w.numel()
    expected = {"attention": (2 * scores, 5 * scores), "convolution": (taps, 2 * taps)}
    for kind, flops in expected.items():
        assert (found[kind, "forward"], found[kind, "backward"]) == pytest.approx(flops)


def test_a_kernel_that_picks_from_a_table_reads_only_what_it_picks(triton):
    step = triton.compile(lambda table, index: table.exp().flatten(0, 1).gather(1, index) * 2)
    table, index = triton.randn(4, 4, 64, grad=False), triton.randint(0, 64, 16, 1)
    for _ in range(ENOUGH_STEPS):
        step(table, index)
    (kernel,) = (each for each in fb.current_report().profile.kernels if each.graph)
    assert kernel.moved_bytes == pytest.approx(16 * (4 + 8 + 4))


def test_attention_that_is_padded_for_cudnn_counts_its_true_lengths():
    length, builder = symbol("s0", 32, 2), Builder()
    x = builder.input(TensorType((2, 3, length, 16), torch.bfloat16, torch.device("cpu")))
    settings = {"kernel": "cudnn", "extras": (), "dropout": 0, "causal": True, "window": None, "scale": None}
    plain = builder.apply(P.attention, [x] * 3, settings)[0].node
    padded = base_of(with_lengths(plain, [x] * 3)[0]).node
    assert "key_lengths" in padded.params["extras"]
    assert work._flops(padded) == work._flops(plain) == 2 * x.numel * length


def test_a_compilation_starts_the_warm_up_again(cpu):
    model, other = Model(), cpu.compile(lambda x: x + 1)

    def compile_while_tracing(index):
        if index == 8:
            assert labels.state.recording
            other(torch.ones(2))
            assert not torch.autograd._profiler_enabled()

    assert train(model, step := cpu.compile(model), each=compile_while_tracing) is None
    assert flops_by_module(train(model, step), "forward") == in_every_linear(PRODUCT_FLOPS)


@pytest.mark.parametrize("wait", [0, 8], ids=["before", "during"])
def test_the_scripts_own_profiler_goes_first(native, wait):
    model, names = Model().to(native.device), []
    schedule = torch.profiler.schedule(wait=wait, warmup=8, active=2, repeat=1)
    with torch.profiler.profile(
        schedule=schedule, on_trace_ready=lambda done: names.extend(x.name for x in done.events())
    ) as own:
        profile = train(model, native.compile(model), wait + 10 + ENOUGH_STEPS, each=lambda _: own.step())
    assert not any(labels.PREFIX in name for name in names)
    assert names.count("aten::mm") == 2 * 3 * 2 * LAYERS
    assert any("gemm" in name for name in names) == (native.device == "cuda")
    assert flops_by_module(profile, "forward") == in_every_linear(PRODUCT_FLOPS)


def test_a_run_that_ends_too_soon_says_so(cpu, profile_file):
    model = Model()
    train(model, cpu.compile(model), count=9)
    with pytest.warns(UserWarning, match="took no profile: the run ended after 9 batches"):
        profiling.profiler.finish()
    report = fb.Report.load(profile_file)
    assert (report.profile, report.graphs[0].calls, torch.autograd._profiler_enabled()) == (None, 9, False)


def test_the_file_is_written_again_at_exit(cpu, profile_file):
    model = Model()
    profile = train(model, cpu.compile(model), count=20)
    assert fb.Report.load(profile_file).graphs[0].calls < 20
    profiling.profiler.finish()
    report = fb.Report.load(profile_file)
    assert (report.profile, report.graphs[0].calls) == (profile, 20)


def test_sizes_from_the_data_and_skipped_rows_count_as_they_were(cpu, monkeypatch):
    monkeypatch.setattr("fusionbackend.lowering.transforms.rows.skipping._ON_CPU", (8, 1))
    head = torch.nn.Linear(256, 256, bias=False)
    targets = torch.arange(128).masked_fill(torch.arange(128) >= 32, -100)
    skipping = cpu.compile(lambda x: (F.cross_entropy(logits := head(x), targets), logits))
    picking = cpu.compile(lambda x: (head(x[targets >= 0]).sum(),))
    for step in (skipping, picking):
        fb.clear_reports()
        for _ in range(ENOUGH_STEPS):
            step(torch.ones(128, 256))[0].backward()
            head.zero_grad()
        kernels = fb.current_report().profile.kernels
        assert sum(x.flops for x in kernels if x.phase == "backward") == pytest.approx(2 * 32 * 256 * 256)


def test_measuring_the_limits_stays_out_of_the_scripts_modes():
    limits.flops_per_second.cache_clear()
    with FlopCounterMode(display=False) as counter:
        rates = [
            limits.flops_per_second(torch.device("cpu"), x) for x in (torch.float8_e4m3fn, torch.bfloat16)
        ]
    assert (counter.get_total_flops(), rates[0]) == (0, 2 * rates[1])


def test_stderr_gets_the_summary_and_the_profile_and_a_report_gets_it_too(cpu, capsys, tmp_path):
    model = Model()
    step = cpu.compile(model, profile=True, report=tmp_path / "report.json")
    profile = train(model, lambda x: (y := step(x)) * y.sum().item())
    assert re.search(r"1\. host wait at .*fusionbackend profile: A step takes", capsys.readouterr().err, re.S)
    assert fb.Report.load(tmp_path / "report.json").profile == profile


@pytest.mark.long
def test_a_profiler_that_warms_up_before_the_first_graph():
    script = """if True:
        import torch
        device, names = "cuda" if torch.cuda.is_available() else "cpu", []
        step = torch.compile(lambda w: (w @ w.detach()).sum())
        w = torch.ones(64, 64, device=device, requires_grad=True)
        schedule = torch.profiler.schedule(wait=0, warmup=9, active=2, repeat=1)
        ready = lambda done: names.extend(x.name for x in done.events())
        with torch.profiler.profile(schedule=schedule, on_trace_ready=ready) as own:
            for _ in range(30):
                torch.autograd.grad(step(w), w), own.step()
        assert names.count("aten::mm") == 4 and any("gemm" in name for name in names) == w.is_cuda, names
    """
    assert "A step takes" in run_python("-c", script, FUSIONBACKEND="1", FUSIONBACKEND_PROFILE="1")


def on_gpu(name, start, end, launcher=0):
    return ProfilerEvent(name, start, end, gpu=0, launcher=launcher)


def test_idle_time_is_that_of_the_middle_step_and_streams_overlap():
    marks = [on_gpu("at::cuda::spin_kernel(long)", start, start + 1) for start in (100, 200, 900, 990)]
    kernels = [on_gpu("a", 50, 90), on_gpu("b", 110, 150), on_gpu("nccl", 120, 160), on_gpu("c", 180, 220)]
    elsewhere = ProfilerEvent("d", 100, 200, gpu=1)
    span = traces.middle_step([*kernels, elsewhere, *marks], torch.device("cuda", 0))
    assert span == pytest.approx((100e-9, 70e-9))


def test_kernels_go_to_the_outermost_op_that_launched_them():
    host = [
        ProfilerEvent("aten::linear", 0, 10, number=1, has_grad=True),
        ProfilerEvent("aten::addmm", 1, 9, number=2),
        ProfilerEvent("autograd::engine::evaluate_function: X", 0, 20, thread=2, number=3),
        ProfilerEvent("c10d::allreduce_", 1, 9, thread=2, number=4),
        ProfilerEvent("aten::to", 30, 40, number=5),
        ProfilerEvent("cudaDeviceSynchronize", 50, 60, number=2),
    ]
    kernels = [on_gpu("Memset", 0, 1, 2), on_gpu("nvjet", 1, 9, 2), on_gpu("ncclKernel", 0, 7, 4)]
    kernels += [on_gpu("Memcpy HtoD", 0, 5, 5), on_gpu("users_kernel", 0, 3)]
    rows = traces.kernel_times(host + kernels, [], torch.device("cuda", 0), steps=1)
    assert [(x.name, x.kind, x.phase, x.calls, round(1e9 * x.seconds)) for x in rows] == [
        ("aten::linear", "matmul", "forward", 1, 9),
        ("c10d::allreduce_", "communication", "backward", 1, 7),
        ("aten::to", "transfer", "other", 1, 5),
        ("users_kernel", "other", "other", 1, 3),
    ]


def profile_with(modules, name="fused", code=""):
    kernels = [
        KernelTime(name, name, "forward", name, Place(name, 1, x, code), 1, 1, 1, 1, 1) for x in modules
    ]
    return fb.Profile(name, 1, 1, 99, 9, kernels, [SavedMemory(name, modules[0], 1 << 20)])


def test_layers_fold_but_the_parts_of_a_sequential_do_not():
    modules = [f"net.blocks[{layer}].mlp.{part}" for layer in range(4) for part in (0, 1, 2)]
    profile = profile_with([*modules, "net._modules['a.b']", "net.blocks[0].mlp.0"])
    rows = {(x.depth, x.name): (x.total, x.saved >> 20) for x in folding.by_module(profile)}
    assert rows == {
        (0, "graph at fused"): (14, 1),
        (1, "net"): (14, 1),
        (2, "blocks.* (x4)"): (13, 1),
        (3, "mlp"): (13, 1),
        (4, "0"): (5, 1),
        (4, "1"): (4, 0),
        (4, "2"): (4, 0),
        (2, "a.b"): (1, 0),
    }
    assert [each.calls for each in folding.fold_kernels(profile)] == [5, 4, 4, 1]


def test_users_text_stays_text():
    markup = "<img src='a' onerror=\"b\">\n"
    profile = profile_with([f"{markup}.{layer}.{markup}" for layer in range(3)], markup, markup)
    attributes, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, given: attributes.extend([(tag, None), *given])
    parser.handle_data = texts.append
    parser.feed(fb.Report([], profile=profile).render(".html"))
    assert not {"img", "src", "onerror"} & {name for name, _ in attributes}
    assert ("title", markup) in attributes and {markup, f"{markup}.* (x3)"} <= set(texts)
    plain = profile_with([f"a.{layer}.a" for layer in range(3)])
    assert len(str(profile).splitlines()) == len(str(plain).splitlines())
