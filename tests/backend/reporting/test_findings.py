"""Scripts with planted faults get the right first finding, and the same scripts with its remedy get none."""

import contextlib
import html.parser
import json
import linecache
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fusionbackend as fb
from fusionbackend.compiling import missed_paths
from fusionbackend.lowering.transforms.rows import skipping
from fusionbackend.reporting import output, remedies
from fusionbackend.reporting.records import Place, WaitReport
from fusionbackend.watching import waits


@pytest.fixture(autouse=True)
def report_file(fresh, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSIONBACKEND_REPORT", str(tmp_path / "report.json"))
    monkeypatch.setenv("FUSIONBACKEND_EXECUTORS", "torch")
    yield tmp_path / "report.json"
    fb.clear_reports()


def compiled(function, **settings):
    return torch.compile(function, backend="fusionbackend", **settings)


def train(function, steps=4, **settings):
    step, w = compiled(function, **settings), torch.nn.Parameter(torch.randn(8))
    for _ in range(steps):
        step(torch.randn(8), w).backward()


def only_finding(kind):
    """It must name the line that is marked as planted."""
    (finding,) = fb.current_report().findings
    assert (finding.kind, finding.place.file) == (kind, __file__)
    assert finding.place.code == linecache.getline(__file__, finding.place.line).strip()
    assert finding.place.code.endswith("# planted")
    return finding


@contextlib.contextmanager
def mended():
    fb.clear_reports()
    yield
    summary = fb.current_report().summary
    assert (summary.findings, summary.compiled_share, summary.uncounted_functions) == ([], 1, 0)


def test_a_clean_script_with_evaluation_a_short_batch_and_rare_logging_gets_no_finding(report_file):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
    step, optimizer, losses = compiled(model), torch.optim.Adam(model.parameters()), []
    for index in range(40):
        losses.append(step(torch.randn(3 if index % 8 == 7 else 6, 4)).square().mean())
        losses[-1].backward()
        optimizer.step()
        if index % 10 == 0:
            assert losses[-1].item() > 0
            with torch.no_grad():
                step(torch.randn(6, 4))
    assert all(loss.item() > 0 for loss in losses)
    output.write_final_reports()
    report = fb.Report.load(report_file)
    assert str(report).startswith("fusionbackend: 100% of the work ran compiled. No findings.\n")
    assert sum(graph.calls for graph in report.graphs) == 44


def test_a_break_in_a_helper_is_one_finding():
    def helper(y):
        y = y.cos()
        print(end="")  # planted
        return y.exp()

    train(lambda x, w: helper(x * w).sum())
    finding = only_finding("graph_break")
    assert (finding.times, "`print`" in finding.cause, "outside" in finding.remedy) == (4, True, True)
    with mended():
        train(lambda x, w: (x * w).cos().exp().sum())


def test_a_branch_on_a_tensor():
    def step(x, w):
        y = (x * w).sum()
        return y * 2 if y > 0 else y  # planted

    train(step)
    assert "torch.where" in only_finding("graph_break").remedy
    with mended():
        train(lambda x, w: torch.where((y := (x * w).sum()) > 0, y * 2, y))


def test_a_function_that_dynamo_skips_is_reported_though_no_graph_exists(report_file):
    def step(x, w):
        for _ in range(2):
            x = x * w
            torch._dynamo.graph_break()  # planted
        return x.sum()

    train(step)
    assert "runs all of step (test_findings.py:" in only_finding("graph_break").cause
    assert str(fb.Report.load(report_file)).startswith("fusionbackend: Dynamo left 1 function to eager")


def test_explain_finds_a_skipped_function_each_time():
    def step(x):
        for _ in range(2):
            x = x * x.sum().item()
        return x

    for _ in range(2):
        assert [each.kind for each in fb.explain(step, torch.ones(2)).findings] == ["host_wait"]


class Counting(torch.nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def forward(self, x):
        y = x.sin()
        return y * self.count  # planted


def count_up(model, steps):
    step = compiled(model)
    for index in range(steps):
        torch.testing.assert_close(step(torch.ones(3)), torch.ones(3).sin() * index)
        model.count += 1


def test_recompiles_fold_into_one_entry_with_their_guard():
    count_up(Counting(0), 4)
    finding = only_finding("recompile")
    assert (finding.times, finding.cause.endswith("self.count == 2")) == (3, True)
    assert "in a tensor" in finding.remedy
    text = str(fb.current_report())
    assert (text.count("fusionbackend graph"), text.count("after this guard failed")) == (1, 3)
    with mended():
        count_up(Counting(torch.tensor(0)), 4)


def test_calls_past_the_recompile_limit_count_as_eager(report_file):
    with torch._dynamo.config.patch(recompile_limit=3):
        count_up(Counting(0), 12)
    assert "self.count == " in only_finding("recompile_limit").cause
    output.write_final_reports()
    summary = json.loads(report_file.read_text())["summary"]
    assert summary["compiled_share"] == pytest.approx(3 / 12, abs=0.01)
    assert summary["findings"][0]["times"] == 9
    torch._dynamo.reset()
    count_up(Counting(0), 1)
    assert len(fb.reports()) == 4


def test_the_recompile_limit_still_raises_under_fullgraph():
    step = compiled(lambda x, name: x * len(name), fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=1):
        step(torch.ones(2), "a")
        with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
            step(torch.ones(2), "bc")


def test_recompiles_for_sizes():
    def run(dynamic):
        step = compiled(lambda x: x.sin(), dynamic=dynamic)  # planted
        for length in range(2, 5):
            step(torch.ones(length))

    run(dynamic=False)
    finding = only_finding("recompile")
    assert "size mismatch" in finding.cause and "dynamic=True" in finding.remedy
    with mended():
        run(dynamic=True)


def test_a_heavy_fallback_comes_before_a_light_one():
    @torch.library.custom_op("findings::bessel", mutates_args=())
    def bessel(x: torch.Tensor) -> torch.Tensor:
        return torch.special.bessel_j0(x)

    bessel.register_fake(torch.empty_like)

    def step(x, heavy=torch.special.bessel_j0, light=torch.special.bessel_j1):
        small = light(x[0]).sin()
        return heavy(x * small)  # planted

    compiled(step, options={"fallback": "eager"})(torch.randn(512, 512))
    summary = fb.current_report().summary
    assert [each.place.code.endswith("# planted") for each in summary.findings] == [True, False]
    assert "custom op" in summary.findings[0].remedy
    assert summary.compiled_share == pytest.approx(0.5, abs=0.02)
    with mended():
        compiled(lambda x: step(x, bessel, bessel))(torch.randn(8, 8))


def test_a_graph_that_inductor_takes_has_a_share_of_its_own(monkeypatch):
    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", lambda _, graph, *rest: graph.forward)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fusionbackend")
        compiled(lambda x: torch.special.bessel_j0(x))(torch.randn(1024, 1024))  # planted
    assert "is left to Inductor" in only_finding("fallback").cause
    assert "0% of the work ran compiled, 100% by Inductor." in str(fb.current_report())


def test_a_nested_graph_counts_its_ops():
    def body(x):
        return torch.special.bessel_j0(x.sin().cos().exp())

    report = fb.explain(lambda x: torch.cond(x.sum() > 0, body, body, (x,)), torch.ones(3))
    assert [each.ops >= 8 for each in report.graphs[0].subgraphs if each.kind == "fallback"] == [True]
    assert {each.kind for each in report.findings} == {"fallback", "host_wait"}


READS = [
    lambda loss: loss.item(),  # planted
    lambda loss: f"{loss:.2f}",  # planted
    lambda loss: 1 if loss > 0 else 0,  # planted
]


@pytest.mark.parametrize("read", READS, ids=["item", "format", "test"])
def test_a_read_in_the_loop(read):
    """Each layer is a call of one graph, and a checkpoint calls it again."""
    layers = [compiled(torch.nn.Linear(4, 4)) for _ in range(5)]

    def loop(every):
        total = 0
        for index in range(30):
            x = torch.ones(4)
            for layer in layers:
                x = checkpoint(layer, x, use_reentrant=False)
            x.sum().backward()
            total += x.sum().detach()
            if index % every == 0:
                read(total)

    loop(every=1)
    assert "30 times in the first 30 steps" in only_finding("host_wait").cause
    fb.clear_reports()
    loop(every=10)
    assert fb.current_report().findings == []
    assert [wait.count for wait in fb.current_report().waits] == [3]


GPU_WAITS = {
    '.to("cpu")': lambda loss: loss.to("cpu"),  # planted
    "torch.cuda.synchronize()": lambda _: torch.cuda.synchronize(),  # planted
}


@pytest.mark.gpu
@pytest.mark.parametrize("words", GPU_WAITS)
def test_waits_that_only_a_gpu_has(words):
    def loop(end):
        for _ in range(4):
            end(step(torch.ones(2).to("cuda")))

    step = compiled(lambda x: x.sum())
    loop(GPU_WAITS[words])
    assert only_finding("host_wait").cause.startswith(words)
    fb.clear_reports()
    loop(lambda x: (x.to("cpu", non_blocking=True), x.to("cpu", torch.half, True), x.to(torch.half)))
    assert fb.current_report().waits == []


def test_moving_a_batch_to_the_cpu_that_it_is_on_is_no_wait():
    with mended():
        step = compiled(lambda x: x.to(torch.float64).sum())
        for _ in range(4):
            step(torch.ones(2).to("cpu")).to(device="cpu", dtype=torch.half)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_an_item_in_the_compiled_function(fullgraph):
    def step(x, w):
        scale = x.abs().max().item()  # planted
        return (x * w / scale).sum()

    train(step, fullgraph=fullgraph)
    assert only_finding("host_wait").times == 4
    with mended():
        train(lambda x, w: (x * w / x.abs().max()).sum(), fullgraph=fullgraph)


def test_a_float_argument_is_no_wait():
    with mended():
        step = compiled(lambda x, rate: x * rate)
        for rate in (0.1, 0.2, 0.3, 0.4):
            step(torch.ones(2), rate)


def test_tensors_methods_are_wrapped_only_under_the_switch_and_for_the_first_steps(monkeypatch):
    own, lazy = dict(vars(torch.Tensor)), torch.nn.parameter.UninitializedParameter()
    step = compiled(lambda x: x + 1)
    step(torch.ones(2))
    assert "item" in vars(torch.Tensor)
    # This subclass allows only the methods that it knows.
    assert lazy.cpu() is lazy
    for _ in range(waits.WATCHED_STEPS):
        step(torch.ones(2))
    assert vars(torch.Tensor) == own
    fb.clear_reports()
    monkeypatch.delenv("FUSIONBACKEND_REPORT")
    compiled(lambda x: x + 2)(torch.ones(2))
    assert (vars(torch.Tensor), fb.reports()[0].calls) == (own, 1)


def test_ddps_own_breaks_are_no_finding(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with mended():
            step = compiled(torch.nn.parallel.DistributedDataParallel(Scaled()))
            step(torch.ones(2)).sum().backward()
    finally:
        torch.distributed.destroy_process_group()


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(2))

    def forward(self, x):
        return x * self.scale


@pytest.mark.parametrize(
    ("file", "remedy"),
    [("transformers/trainer.py", remedies.WAIT_IN_TRAINER), ("other/loop.py", remedies.WAIT_IN_PACKAGE)],
)
def test_a_wait_in_an_installed_package_gets_a_remedy_that_needs_no_edit_there(file, remedy):
    wait = WaitReport(Place(f"/env/site-packages/{file}", 1), ".item()", 9, 9, 9)
    assert [each.remedy for each in fb.Report([], [], [wait]).findings] == [remedy]


def test_other_backends_leave_no_record():
    torch.compile(lambda x: x.sin() * x.sum().item(), backend="eager")(torch.ones(2))
    assert fb.current_report() == fb.Report([])


def test_logits_that_are_returned():
    def step(x, w, labels):
        logits = x @ w  # planted
        return F.cross_entropy(logits, labels), logits

    inputs = torch.randn(1024, 2), torch.randn(2, 8192, requires_grad=True), torch.randint(8192, (1024,))
    for is_cached in (False, True):
        torch._dynamo.reset()
        fb.clear_reports()
        compiled(step)(*inputs)
        assert fb.reports()[0].subgraphs[0].passes[0].cached == is_cached
        assert "32.0 MiB of logits" in only_finding("loss").cause
    assert "saves 32.0 MiB for backward" in str(fb.current_report())
    with mended():
        compiled(lambda *given: step(*given)[0])(*inputs)


def test_an_op_that_keeps_padding_from_being_skipped(monkeypatch):
    monkeypatch.setattr(skipping, "_ON_CPU", (8, 1))
    layer, head = torch.nn.Linear(256, 256), torch.nn.Linear(256, 256)

    def step(x, labels, mixes):
        hidden = layer(x)
        hidden = hidden.cumsum(0) if mixes else hidden  # planted
        return F.cross_entropy(logits := head(hidden), labels), logits

    def run(labelled, mixes):
        labels = torch.randint(256, (128,)).masked_fill(torch.arange(128) >= labelled, -100)
        loss, _ = compiled(step)(torch.randn(128, 256), labels, mixes)
        torch.autograd.grad(loss, [layer.weight, head.weight])

    for is_cached in (False, True):
        torch._dynamo.reset()
        fb.clear_reports()
        run(labelled=32, mixes=True)
        assert fb.reports()[0].subgraphs[0].passes[-1].cached == is_cached
        assert only_finding("skipped_rows").cause.startswith("75% of the rows get no gradient")
    for labelled, mixes in ((128, True), (32, False)):
        torch._dynamo.reset()
        with mended():
            run(labelled, mixes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_that_stores_its_scores(triton, monkeypatch, dtype):
    monkeypatch.setattr(missed_paths, "_LEAST_SECONDS", 0)

    def attend(q):
        weights = (q @ q.mT).softmax(-1)  # planted
        return weights @ q, weights

    q = triton.randn(1, 1, 64, 16, dtype=dtype, grad=False)
    triton.compile(attend)(q)
    assert ("bfloat16" if dtype is torch.float32 else "neither return") in only_finding("attention").remedy
    with mended(), torch.autocast(triton.device, torch.bfloat16):
        triton.compile(lambda q: attend(q)[0])(q)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "executors", "remedy"),
    [(torch.float32, "cudnn,triton", remedies.WIDE_ATTENTION), (torch.bfloat16, "triton", remedies.NO_CUDNN)],
)
def test_attention_that_misses_cudnn(dtype, executors, remedy):
    def attend(q):
        return F.scaled_dot_product_attention(q, q, q, is_causal=True)  # planted

    q = torch.randn(4, 8, 1024, 64, device="cuda")
    compiled(attend, options={"executors": executors})(q.to(dtype))
    assert only_finding("attention").remedy == remedy
    with mended():
        compiled(attend, options={"executors": "cudnn,triton"})(q.bfloat16())


@pytest.mark.gpu
def test_sizes_that_never_recur_miss_cuda_graphs():
    def chain(x, w):
        for _ in range(20):
            x = (x @ w).tanh()  # planted
        return x

    def run(lengths):
        torch._dynamo.reset()
        step = compiled(chain, dynamic=True, options={"executors": "triton"})
        w = torch.randn(16, 16, device="cuda")
        for length in lengths:
            step(torch.randn(length, 16, device="cuda"), w)

    run(range(20, 60))
    assert "Pad the batches" in only_finding("cuda_graphs").remedy
    with mended():
        run([32, 64] * 20)


@pytest.mark.parametrize(
    ("why", "gpu_seconds", "replays", "is_found"),
    [
        ("its sizes have not recurred", 1e-4, 0, True),
        ("some of its tensors have new addresses at every call", 1e-4, 0, True),
        ("its sizes have not recurred", 1e-4, 95, False),
        ("its sizes have not recurred", 1e-1, 0, False),
        ("the host keeps ahead of the GPU", 1e-4, 0, False),
    ],
)
def test_cuda_graphs_are_missed_only_if_they_would_gain(why, gpu_seconds, replays, is_found):
    forward = fb.PassReport("forward", [fb.RegionReport("triton", "fused", [], 100)], without_graph=[why])
    forward.likely_seconds, forward.graph_replays = gpu_seconds, replays
    graph = fb.GraphReport(0, "a.py", 3, [fb.SubgraphReport(0, "supported", 9, passes=[forward])], calls=100)
    assert [each.kind for each in fb.Report([graph]).findings] == ["cuda_graphs"] * is_found
    assert any(why in path.read_text() for path in (Path(fb.__file__).parent / "cudagraphs").glob("*.py"))


def test_stderr_ends_with_the_summary(capsys):
    train(lambda x, w: (torch.special.bessel_j0(x) * w).sum(), options={"report": "stderr"})
    capsys.readouterr()
    output.write_final_reports()
    assert capsys.readouterr().err == f"{fb.current_report().summary}\n"


def test_users_text_stays_text_in_the_summary_and_the_recompiles():
    markup = "<img src='a' onerror=\"b\">\n"

    class Layer(torch.nn.Module):
        def forward(self, x, name):
            return torch.special.bessel_j0(x) * len(name)  # <img src="c">

    model = torch.nn.ModuleDict({markup: Layer()})
    step = compiled(lambda x, name: model[markup](x, name))
    for index in range(3):
        step(torch.ones(2), markup * (index + 1))
    report, tags, texts = fb.current_report(), set(), []
    parser = html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = (lambda tag, _: tags.add(tag)), texts.append
    parser.feed(report.render(".html"))
    assert "img" not in tags
    recompile, fallback = report.findings
    assert "<img" in recompile.cause and "<img" in fallback.place.module and "<img" in fallback.place.code
    assert {recompile.cause, fallback.place.code} <= set(texts)
    assert len(str(report.summary).splitlines()) == 9


def test_a_layer_whose_width_keeps_it_from_fp8():
    def run(width):
        def step(x, weight):
            return torch.nn.functional.linear(x, weight).sum()  # planted

        weight = torch.nn.Parameter(torch.randn(width, 528))
        compiled(step, options={"fp8": True})(torch.randn(256, 528), weight).backward()

    run(1000)
    assert "multiples of 16" in only_finding("fp8").remedy
    with mended():
        run(1008)
