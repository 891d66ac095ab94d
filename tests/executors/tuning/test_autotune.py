"""`mode="max-autotune"`. Times are made up here, so that each choice can be forced."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from harness import Target, needs, only_graph

import fusionbackend
from fusionbackend.executors.triton.codegen import schedule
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
