"""`check` and `detect_anomaly` name the op and the line that made a value non-finite."""

import contextlib
import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fusionbackend as fb
from fusionbackend import extend
from fusionbackend.extend import prims as P

pytestmark = pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected in")
ROW = [0.0, 1.0, 2.0, 100.0]


def checks():
    return [check for graph in fb.reports() for each in graph.subgraphs for check in each.checks]


def only_culprit():
    (check,) = (check for check in checks() if check.verdict == "non_finite")
    finding = fb.current_report().findings[0]
    assert (finding.kind, finding.place.file, finding.place.line) == ("non_finite", __file__, check.line)
    assert finding.place.code.endswith("# planted")
    return check


@contextlib.contextmanager
def silent():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fusionbackend")
        yield
    assert {check.verdict for check in checks()} == {"ok"}


def root_of_zero(x):
    y = (x * x).sqrt()  # planted
    return y.tanh().sum()


def dropped_in_forward(x):
    y = (x - 1.5).sqrt()  # planted
    return torch.where(x > 1.5, y, 0).sum()


def after_a_dropped_nan(x):
    harmless = torch.where(x > 1.5, (x.detach() - 1.5).log(), 0)
    y = (harmless + x).acos()  # planted
    return y.sum()


def overflow_beside_a_mask(x):
    scores = x.masked_fill(x == 1, -torch.inf)
    weights = scores.exp()  # planted
    return (weights / weights.sum()).sum()


def all_masked(x):
    scores = x.masked_fill(x >= 0, -torch.inf)
    return scores.softmax(0).square().sum()  # planted


def masked_label(x):
    logits = x.masked_fill(x == 1, -torch.inf)  # planted
    return -logits.log_softmax(0)[1]


def written_through_a_view(x):
    y = x * 2
    y[:2].sub_(1).log_()  # planted
    return y.sum()


def in_a_checkpoint(x):
    return checkpoint(root_of_zero, x.sin(), use_reentrant=False) * 2


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sqrt()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0] / ctx.saved_tensors[0]


def own_backward(x):
    y = Root.apply(x * 2)  # planted
    return y.sum()


def in_a_fallback(x):
    y = torch.special.bessel_y0(x.detach() - 3)  # planted
    return (x * y).sum()


@pytest.mark.parametrize(
    ("function", "name", "words"),
    [
        (root_of_zero, "backward", "the gradient of sqrt makes an infinity, which the gradient of mul at"),
        (dropped_in_forward, "backward", "the gradient of sqrt makes NaN"),
        (after_a_dropped_nan, "forward", "acos makes NaN"),
        (overflow_beside_a_mask, "forward", "exp makes an infinity, which truediv at"),
        (all_masked, "forward", "softmax makes NaN from the infinities that masked_fill at"),
        (masked_label, "forward", "masked_fill writes an infinity"),
        (written_through_a_view, "forward", "log_ makes NaN"),
        (in_a_checkpoint, "backward", "the gradient of sqrt makes an infinity"),
        (own_backward, "backward", "the gradient of apply makes NaN"),
        (in_a_fallback, "forward", "special_bessel_y0 makes NaN"),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_check_names_the_first_op(cpu, function, name, words):
    step = cpu.compile(function, check=True, strict=False)
    with pytest.warns(UserWarning, match=f"check of {name}: non_finite: {words}") as caught:
        for _ in range(2):
            step(cpu.tensor(ROW, grad=True)).backward()
    assert sum("non_finite" in str(each.message) for each in caught) == 1
    assert only_culprit().name == name
    (subgraph,) = (each for each in fb.reports()[0].subgraphs if only_culprit() in each.checks)
    assert function is in_a_fallback or (name, "ok") not in [(x.name, x.verdict) for x in subgraph.checks]


def test_the_remedy_for_a_nan_in_backward_works(cpu):
    with silent():
        x = cpu.tensor(ROW, grad=True)
        cpu.compile(lambda x: (x * x).clamp(min=1e-6).sqrt().sum(), check=True)(x).backward()
    assert x.grad.tolist() == [0, 1, 1, 1]


def test_a_nan_in_a_late_step_is_found_once_and_changes_no_result(native):
    def step(model, x):
        y = (model(x).abs().sum(1) + 1) * x[:, 0]
        torch._dynamo.graph_break()
        return y.sqrt().sum()  # planted

    layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.1)).to(
        native.device
    )
    batches, runs = [native.randn(8, 4, grad=False).abs() * sign for sign in (1, 1, 1, -1, 1)], []
    for check in (False, True):
        torch.manual_seed(1)
        model = copy.deepcopy(layers)
        compiled, optimizer = (
            native.compile(step, fullgraph=False, check=check),
            torch.optim.SGD(model.parameters()),
        )
        with pytest.warns(UserWarning, match="sqrt makes NaN") if check else contextlib.nullcontext():
            for x in batches:
                compiled(model, x).backward()
                optimizer.step()
        runs.append([model.state_dict(), torch.rand(1, device=native.device)])
    assert only_culprit().op == "sqrt"
    torch.testing.assert_close(*runs, rtol=0, atol=0, equal_nan=True)


def test_a_nan_in_the_data_is_blamed_on_no_op(cpu):
    with pytest.warns(UserWarning, match="sin gets NaN from outside the compiled graph"):
        cpu.compile(lambda x: x.sin().cos(), check=True)(cpu.tensor([torch.nan, 1]))  # planted
    assert "the data" in fb.current_report().findings[0].remedy
    assert only_culprit().op == "sin"


def test_masks_are_not_blamed(cpu):
    def attend(q):
        mask = torch.full((4, 4), -torch.inf).triu(1)
        far = (q @ q.mT).detach().masked_fill(mask < 0, torch.inf)
        torch._dynamo.graph_break()
        scores = q @ q.mT + mask
        out = scores.softmax(-1) @ q + F.scaled_dot_product_attention(q, q, q, mask)
        return out.sum() + far.amin(), scores.log_softmax(-1), far + 1

    with silent(), torch.autograd.detect_anomaly():
        cpu.compile(attend, fullgraph=False, check=True)(cpu.randn(1, 1, 4, 8))[0].backward()


@pytest.mark.parametrize("function", [root_of_zero, after_a_dropped_nan, own_backward])
def test_detect_anomaly_names_the_line_in_a_graph_that_was_compiled_before(native, function):
    step = native.compile(function)
    step(native.tensor(ROW, grad=True)).backward()
    assert checks() == []
    with (
        torch.autograd.detect_anomaly(),
        pytest.warns(UserWarning, match="non_finite"),
        pytest.raises(RuntimeError, match="a compiled backward returned NaN") as caught,
    ):
        step(native.tensor(ROW, grad=True)).backward()
    check = only_culprit()
    assert f"{check.op} makes" in str(caught.value) and f"{__file__}:{check.line}" in str(caught.value)


def test_a_nan_that_eager_lacks_is_said_to_be_so(cpu, extensions_undone):
    extend.register_op(torch.ops.aten.silu, vjp=lambda g, x: g * P.log(x - 50))
    with (
        torch.autograd.detect_anomaly(),
        pytest.warns(UserWarning),
        pytest.raises(RuntimeError, match="but not when it is run again in eager"),
    ):
        cpu.compile(lambda x: F.silu(x).sum())(cpu.tensor(ROW, grad=True)).backward()


def test_a_functions_backward_compiles_under_detect_anomaly(cpu):
    with torch.autograd.detect_anomaly():
        cpu.check(own_backward, cpu.tensor([1.0, 2.0], grad=True))


def test_a_graph_with_a_collective_is_not_run_again(cpu, tmp_path):
    def step(x):
        total = x.log()
        torch.distributed.all_reduce(total)
        return total

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with (
            torch.autograd.detect_anomaly(),
            pytest.warns(UserWarning, match="other ranks would have to join"),
        ):
            cpu.compile(step)(cpu.tensor([-1.0]))
    finally:
        torch.distributed.destroy_process_group()
