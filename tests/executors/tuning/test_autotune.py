"""`mode="max-autotune"`. Times are made up here, so that each choice can be forced."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from harness import Target, needs, only_graph
from products import generated

import fusionbackend
from fusionbackend.executors.triton.codegen import schedule
from fusionbackend.executors.triton.executor import TritonExecutor, _Card
from fusionbackend.executors.triton.products.choice import Form
from fusionbackend.executors.tuning import competition, timing
from fusionbackend.options import read_options

GPU = Target("cuda", "triton")


def norm_then_loss(x, weight, labels):
    y = F.layer_norm(x, x.shape[-1:], weight)
    return F.cross_entropy(y, labels - 2), (y.T * 2).contiguous()


def operands(target, rows=70, columns=600):
    return target.randn(rows, columns), target.randn(columns), target.randint(2, columns, rows)


def test_modes_set_switches_and_variables_win(monkeypatch):
    modes = [None, "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
    assert [(each.autotune, each.cudagraphs) for each in (read_options(mode=mode) for mode in modes)] == [
        (False, "auto"),
        (False, "on"),
        (True, "auto"),
        (True, "off"),
    ]
    monkeypatch.setenv("FUSIONBACKEND_CUDAGRAPHS", " False")
    assert read_options(mode="reduce-overhead").cudagraphs == "off"


@pytest.mark.parametrize(
    ("choice", "dynamic"),
    [pytest.param(n, n % 2 == 1, marks=[pytest.mark.long] * (n not in (2, 5))) for n in range(8)],
)
def test_every_schedule_that_is_tried_is_right(triton, monkeypatch, choice, dynamic):
    choose = schedule.choose_schedule

    def other(*arguments):
        options = schedule.neighbours(choose(*arguments)) or [choose(*arguments)]
        return options[choice % len(options)]

    monkeypatch.setattr(schedule, "choose_schedule", other)
    triton.check(norm_then_loss, *operands(triton), dynamic=dynamic, tolerance={"rtol": 1e-3, "atol": 1e-3})


@pytest.mark.gpu
def test_tuning_keeps_the_fastest_and_measures_once(monkeypatch, tmp_path):
    measure, clock = timing.microseconds, itertools.count()
    monkeypatch.setattr(timing, "microseconds", lambda *a: measure(*a) * 0 + 20 * 0.9 ** next(clock))
    arguments, state, sources = operands(GPU), torch.cuda.get_rng_state(), []
    for number, autotune in enumerate((False, True, True)):
        torch._dynamo.reset()
        dump = tmp_path / str(number)
        GPU.check(
            norm_then_loss,
            *arguments,
            autotune=autotune,
            cache_dir=tmp_path,
            dump=dump,
            tolerance={"rtol": 1e-3, "atol": 1e-3},
        )
        sources.append(next(dump.rglob("backward1_kernels.py")).read_text())
        if autotune:
            monkeypatch.setattr(timing, "microseconds", None)
    assert sources[0] != sources[1] == sources[2]
    assert torch.equal(state, torch.cuda.get_rng_state())


@pytest.mark.gpu
@needs("nvfuser_direct")
@pytest.mark.parametrize(("margin", "winner"), [(-1e9, "nvfuser"), (1e9, "triton")])
def test_nvfuser_gets_the_regions_that_it_wins(monkeypatch, margin, winner):
    monkeypatch.setattr(competition, "MARGIN_MICROSECONDS", margin)
    for cached in (False, True):
        torch._dynamo.reset()
        fusionbackend.clear_reports()
        GPU.check(lambda x: x.sin() * 2, GPU.randn(30, 40), autotune=True, dynamic=True)
        for each in only_graph().subgraphs[0].passes:
            assert (each.cached, [region.executor for region in each.regions]) == (cached, [winner])


@pytest.mark.parametrize("joined_time", [50, 99])
def test_a_generated_matmul_is_timed_against_the_library_once(triton, monkeypatch, tmp_path, joined_time):
    """The cost model would never choose so small a product."""
    times = [joined_time, 100]
    monkeypatch.setattr(timing, "microseconds", lambda launch, _: (launch(), times.pop(0))[1])
    monkeypatch.setattr(TritonExecutor, "tune", lambda *_: {})
    monkeypatch.setattr(TritonExecutor, "_card", lambda *_: _Card(forms=Form.DENSE))
    monkeypatch.setenv("FUSIONBACKEND_CACHE_DIR", str(tmp_path))
    x, w = (triton.randn(40, 40, dtype=torch.bfloat16, grad=False) for _ in "xw")
    triton.check_accuracy(lambda x, w: ((x @ w).relu() @ w).relu(), x, w, autotune=True)
    assert (generated(), times) == ([["matmul_relu"] * (joined_time == 50)], [])
