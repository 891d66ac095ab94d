"""The doctor's probes, and the commands that it gives. `test_reports.py` runs the whole command."""

import dataclasses
import shlex
import sys

import faults
import pytest
import torch

from fusionbackend import doctor, probes
from fusionbackend.command import main
from fusionbackend.executors import CudnnExecutor, NvfuserExecutor, TritonExecutor

PATHS = {probe.name: probe for probe in probes.FAST_PATHS}


@pytest.mark.parametrize("name", ["fused kernels", "generated attention"])
def test_a_probe_takes_its_path(triton, name):
    assert probes.failure_of(PATHS[name], triton.device, torch.bfloat16) is None


def test_the_probe_of_the_loss_takes_its_path():
    probe = dataclasses.replace(PATHS["loss in chunks"], executor="torch")
    assert probes.failure_of(probe, "cpu", torch.float32) is None


def test_a_probe_fails_if_it_misses_its_path_or_a_gradient_is_wrong(extensions_undone):
    probe = dataclasses.replace(PATHS["fused kernels"], executor="torch")
    assert probes.failure_of(probe, "cpu", torch.float32) == "it took no work"
    faults.wrong_vjp()
    assert "differ from eager's" in probes.failure_of(probe, "cpu", torch.float32)


def test_a_probe_leaves_the_users_report_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSIONBACKEND_REPORT", str(tmp_path / "report.json"))
    monkeypatch.setenv("FUSIONBACKEND_DISABLE", "1")
    assert probes.failure_of(probes.probe_of_executor("torch"), "cpu", torch.float32) is None
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def ampere(monkeypatch):
    """A pretended card with Triton, on which the probes named in the result fail."""
    failures = {}
    monkeypatch.setattr(doctor, "missing_gpu", lambda: None)
    monkeypatch.setattr(doctor, "_capability", lambda: 8.6)
    monkeypatch.setattr(doctor, "has_caching_allocator", lambda: True)
    monkeypatch.setattr(doctor, "failure_of", lambda probe, *_: failures.get(probe.name))
    monkeypatch.setattr(TritonExecutor, "unavailable", lambda _: None)
    for executor in (CudnnExecutor, NvfuserExecutor):
        monkeypatch.setattr(executor, "unavailable", lambda _: "it is not installed")
    return failures


def diagnoses():
    return {each.subject.removeprefix("fast path "): each for each in doctor.examine()}


def test_what_is_missing_gets_its_command(ampere, monkeypatch):
    monkeypatch.setenv("FUSIONBACKEND_CUDAGRAPHS", "off")
    found = diagnoses()
    *command, requirement = shlex.split(found["cuDNN attention"].mend)
    assert command[:4] == [sys.executable, "-m", "pip", "install"]
    assert requirement.startswith("nvidia-cudnn-frontend") and ">=1.23" in requirement
    assert found["CUDA graphs"].mend == "unset FUSIONBACKEND_CUDAGRAPHS"
    assert found["generated matmuls"][1:] == (doctor.MISSING, "it needs compute capability 9.0", "")
    assert found["generated attention"].state == doctor.WORKS
    monkeypatch.setattr(TritonExecutor, "unavailable", lambda _: "Triton is not installed")
    assert shlex.split(diagnoses()["fused kernels"].mend)[-1].startswith("triton")


def test_only_a_failure_sets_the_exit_status(ampere, capsys):
    assert main(["doctor"]) == 0
    ampere["CUDA graphs"] = "a capture\nfailed"
    assert main(["doctor"]) == 1
    *_, line, mend = capsys.readouterr().out.splitlines()
    assert line == "fast path CUDA graphs: FAILS: a capture\\nfailed"
    assert mend.endswith("export FUSIONBACKEND_CUDAGRAPHS=off")


@pytest.mark.parametrize(
    ("build", "visible", "mend"),
    [
        (None, None, "--force-reinstall torch=="),
        ("13.0", "", "unset CUDA_VISIBLE"),
        ("13.0", None, "nvidia-smi"),
    ],
)
def test_a_missing_gpu_gets_the_command_for_its_cause(monkeypatch, build, visible, mend):
    monkeypatch.setattr(doctor, "missing_gpu", lambda: "there is no CUDA GPU")
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert mend in next(doctor.examine()).mend


@pytest.mark.gpu
def test_no_fast_path_fails_on_this_card():
    found = diagnoses()
    assert [each for each in found.values() if each.state == doctor.FAILS] == []
    assert found["CUDA graphs"].state == found["loss in chunks"].state == doctor.WORKS
