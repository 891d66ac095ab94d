import json
import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import chart
import float8_training
import pytest
import torch
from benchmarking import backends, catalog, table
from benchmarking.contenders import Contender, paused
from benchmarking.jobs import JOBS
from benchmarking.worker import Setup, Trial, worst_error_ratio
from harness import needs, run_python
from operators.verdicts import _compare

import fusionbackend
from fusionbackend.debugging.accuracy import MAX_ERROR_RATIO
from fusionbackend.lowering.transforms.float8 import layers

SCRIPTS = Path(__file__).parents[1] / "scripts"


def run(script, *arguments):
    return run_python(SCRIPTS / script, *arguments)


def test_demo_prints_losses_timing_and_the_report():
    text = run("demo.py", "--steps", "3")
    assert all(part in text for part in ("eager loss", "ms a step", "1 subgraph, 0 fallbacks"))


def test_benchmark_checks_and_times(tmp_path):
    work = ["--workloads", "k-rmsnorm", "--backends", "eager", "fusionbackend", "--tiny", "--rounds", "1"]
    run("benchmark.py", *work, "--json", tmp_path / "rows.json")
    eager, ours = json.loads((tmp_path / "rows.json").read_text())
    assert (eager["backend"], ours["backend"]) == ("eager", "fusionbackend")
    assert ours["error_ratio"] < MAX_ERROR_RATIO
    assert {"step_ms", "first_step_s"} <= eager.keys() & ours.keys()


@pytest.mark.long
def test_a_fine_tune_by_trainer_has_eagers_losses(tmp_path):
    work = ["--backends", "eager", "fusionbackend", "--tiny", "--steps", "6"]
    assert "ms a step" in run("trainer.py", *work, "--json", tmp_path / "rows.json")
    eager, ours = json.loads((tmp_path / "rows.json").read_text())
    assert ours["losses"] == pytest.approx(eager["losses"], rel=2e-3) and len(ours["losses"]) == 6


def test_benchmark_check_sees_one_wrong_gradient_among_many():
    right = [torch.ones(100), torch.full((2,), 0.5), torch.ones(100)]
    assert worst_error_ratio(right, right, right) == 0
    assert worst_error_ratio([right[0], right[1] * 1.05, right[2]], right, right) > MAX_ERROR_RATIO
    assert worst_error_ratio([right[0] * float("nan"), *right[1:]], right, right) == float("inf")


def test_benchmark_rows_of_a_micro_batched_job(tmp_path):
    work = ["--workloads", "sft", "--backends", "eager", "fusionbackend", "--tiny", "--rounds", "1"]
    text = run("benchmark.py", *work, "--steps", "1", "--json", tmp_path / "rows.json")
    eager, ours = json.loads((tmp_path / "rows.json").read_text())
    assert 0 < ours["error_ratio"] < MAX_ERROR_RATIO
    # One graph for the first length, and one for any length.
    assert (ours["graphs"], ours["fallbacks"]) == (2, 0)
    assert ours["gains"] == {"eager": eager["step_ms"] / ours["step_ms"]}
    assert f"gain {ours['gains']['eager']:.2f} over eager" in text


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=list(map(needs, job.packages))) for name, job in JOBS.items()]
)
def test_a_job_gives_the_same_results_after_more_steps_and_in_float32(name):
    problem = JOBS[name].problem(True)
    first = problem.results(problem.function)
    # More tokens than the tiny cache of `decode` holds.
    for _ in range(40 if name == "decode" else 1):
        problem.step(problem.function)
    again, exact = problem.results(problem.function), problem.exact_results()
    assert all(tensor.dtype == torch.float32 for tensor in exact)
    assert len(first) >= len(problem.batches) + len(problem.leaves)
    assert worst_error_ratio(again, first, exact) < 1.1
    ours, wanted = (torch.cat([tensor.flatten() for tensor in each]) for each in (first, exact))
    assert (ours - wanted).norm() < 0.5 * wanted.norm()


def test_a_step_adds_up_the_gradients_of_its_micro_batches():
    problem = JOBS["sft"].problem(True)
    weight = problem.leaves[-1]
    parts = [torch.autograd.grad(problem.function(**batch).loss, weight)[0] for batch in problem.batches]
    for _ in range(2):
        assert len(problem.step(problem.function)) == 4
        torch.testing.assert_close(weight.grad, sum(parts))


@pytest.mark.parametrize("name", ["adamw", "decode"])
def test_the_check_sees_a_step_that_leaves_its_state_alone(name):
    problem = JOBS[name].problem(True)
    eager, exact = problem.results(problem.function), problem.exact_results()
    outputs = iter(eager)
    assert worst_error_ratio(problem.results(lambda **_: next(outputs)), eager, exact) > MAX_ERROR_RATIO


def test_benchmark_counts_fallbacks_or_fails_on_them(monkeypatch):
    kernel = catalog.EVERYTHING["k-swiglu"]
    unsupported = replace(kernel, function=lambda gate, up: torch.fft.rfft(gate.float() * up).abs())
    monkeypatch.setitem(catalog.EVERYTHING, "fft", unsupported)
    with pytest.raises(Exception, match="strict mode"):
        Trial(Setup("fft", "fusionbackend", tiny=True, strict=True)).first_step()
    fusionbackend.clear_reports()
    trial = Trial(Setup("fft", "fusionbackend", tiny=True, strict=False))
    trial.first_step()
    coverage = trial.coverage()
    assert coverage["fallbacks"] >= 1
    assert "rfft" in "".join(coverage["fallback_reasons"])


def test_benchmark_plans_groups_and_says_once_what_it_leaves_out(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    monkeypatch.setitem(sys.modules, "liger_kernel", None)
    monkeypatch.setitem(backends.PACKAGES, "inductor-torchao", [])
    contenders = ["fusionbackend", "inductor", "inductor-torchao", "liger"]
    runs, left_out = catalog.plan(["dense", "jobs", "sft"], contenders)
    assert runs["qwen2-1.5b"] == runs["sft"] == contenders[:2]
    assert runs["llama-8b-4l"] == contenders[:3]
    assert runs["sft-loss"] == contenders[:1]
    assert not {"resnet", "k-rope"} & runs.keys()
    assert left_out.count("skipping liger: liger_kernel is not installed") == 1
    assert "skipping resnet: timm is not installed" in left_out


def test_benchmark_gives_each_workload_its_usual_peer_once():
    runs, _ = catalog.plan(["sft", "sft-loss", "gpt2", "adamw"], ["fusionbackend", "peer", "eager"])
    assert {name: each[1:] for name, each in runs.items()} == {
        "sft": ["inductor", "eager"],
        "sft-loss": [],
        "gpt2": ["inductor-cudagraphs", "eager"],
        "adamw": ["eager"],
    }


def test_a_paused_worker_is_stopped_and_its_first_step_leaves_the_pause_out(tmp_path):
    contender = Contender(Setup("k-swiglu", "eager", tiny=True, strict=True), str(tmp_path))
    try:
        contender.send("first_step")
        with paused([contender]):
            (process,) = contender.processes()
            assert os.waitid(os.P_PID, process.pid, os.WSTOPPED).si_code == os.CLD_STOPPED
            assert not contender.is_idle(deadline=300)
        contender.receive(300)
        assert contender.row["first_step_s"] > 0
        contender.pauses = [(0, 2), (3, 4), (9, 12), (20, 30)]
        assert contender.seconds_awake(1, 10) == 6
    finally:
        contender.close()


def test_the_best_peer_is_the_fastest_of_the_same_precision(tmp_path):
    times = {"fusionbackend": 2, "fusionbackend:torch": 1, "eager": 8, "inductor": 6, "inductor-torchao": 3}
    rows = [{"workload": "sft", "backend": name, "step_ms": ms} for name, ms in times.items()]
    rows += [{"workload": "sft", "backend": "thunder", "failure": "ran out of time"}]
    rows += [{"workload": "sft-loss", "backend": "fusionbackend", "step_ms": 1}]
    assert table.gains(rows[0], rows) == {"inductor": 3, "inductor-torchao": 1.5}
    assert table.gains(rows[-1], rows)["inductor"] == 6
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    assert chart.step_times([tmp_path / "rows.json"])["sft"]["Inductor"] == 6


def test_a_share_of_pytorchs_operator_samples(tmp_path):
    names = ["add", "floor_divide", "index_select", "linspace", "nn.functional.layer_norm", "softmax", "var"]
    text = run("check_operators.py", *names, "fft.rfft", "--jobs", "1", "--page", tmp_path / "page.md")
    for name in names:
        assert f"{name} float32: compiles" in text
        assert f"{name} bfloat16: compiles" in text
    assert "fft.rfft float32: falls back" in text
    assert "| float32 | 8 | 7 (88%) | 1 | 0 | 0 |" in (tmp_path / "page.md").read_text()


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_the_operator_check_passes_over_unwritten_elements_only(dtype):
    def half_written(x):
        result = torch.empty(2, dtype=dtype)
        result[0] = x
        return result

    op = SimpleNamespace(name="half_written", op=half_written)
    sample = SimpleNamespace(input=torch.tensor(3.0), args=(), kwargs={})
    eager = [torch.tensor([3, 5], dtype=dtype)]
    _compare(op, sample, [torch.tensor([3, 8], dtype=dtype)], eager, torch.float32)
    with pytest.raises(AssertionError, match="result 0"):
        _compare(op, sample, [torch.tensor([400, 5], dtype=dtype)], eager, torch.float32)


@pytest.mark.parametrize("script", ["attention.py", "matmuls.py"])
def test_a_benchmark_of_kernels_says_that_it_needs_a_gpu(script):
    assert "it needs a CUDA GPU" in run_python(SCRIPTS / script, expect=2, CUDA_VISIBLE_DEVICES="")


@pytest.mark.long
def test_the_training_comparison_prints_both_curves_or_says_that_nothing_ran_in_fp8(monkeypatch, capsys):
    sizes = ["--steps=4", "--seeds=2", "--width=64", "--layers=1", "--batch=2", "--length=32"]
    monkeypatch.setenv("FUSIONBACKEND_EXECUTORS", "torch")
    monkeypatch.setattr(sys, "argv", ["", __file__, *sizes])
    with pytest.raises(SystemExit, match="no layer ran in FP8"):
        float8_training.main()
    torch._dynamo.reset()
    monkeypatch.setattr(layers, "_LEAST_WIDTH", 64)
    monkeypatch.setattr(layers, "_gains", lambda *_: True)
    monkeypatch.setattr(fusionbackend.extend, "is_extended", lambda: True)  # The cache has the first choice.
    assert float8_training.main() == 0
    assert re.search(r"\| 4( \| [\d.]+ \([\d.]+ to [\d.]+\)){2} \|\ntensor ends", capsys.readouterr().out)
