import json
from pathlib import Path

import torch
from benchmarking.worker import error_ratio
from harness import run_python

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
    assert ours["error_ratio"] < 2
    assert {"step_ms", "first_step_s"} <= eager.keys() & ours.keys()


def test_benchmark_check_sees_one_wrong_gradient_among_many():
    right = [torch.ones(100), torch.full((2,), 0.5), torch.ones(100)]
    assert error_ratio(right, right, right) == 0
    assert error_ratio([right[0], right[1] * 1.05, right[2]], right, right) > 2
    assert error_ratio([right[0] * float("nan"), *right[1:]], right, right) == float("inf")


def test_a_share_of_pytorchs_operator_samples(tmp_path):
    names = ["add", "floor_divide", "index_select", "linspace", "nn.functional.layer_norm", "softmax", "var"]
    text = run("check_operators.py", *names, "fft.rfft", "--jobs", "1", "--page", tmp_path / "page.md")
    for name in names:
        assert f"{name} float32: compiles" in text
        assert f"{name} bfloat16: compiles" in text
    assert "fft.rfft float32: falls back" in text
    assert "| float32 | 8 | 7 (88%) | 1 | 0 | 0 |" in (tmp_path / "page.md").read_text()
