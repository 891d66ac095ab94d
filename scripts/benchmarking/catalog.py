"""Every workload by name, and which backends run on each."""

import importlib.util
from collections.abc import Iterable

from benchmarking import backends
from benchmarking.jobs import JOBS, Job
from benchmarking.problem import DEVICE
from benchmarking.workloads import VARIANTS, WORKLOADS, Kernel, Model

EVERYTHING: dict[str, Model | Kernel | Job] = {**WORKLOADS, **VARIANTS, **JOBS}
GROUPS = {
    "dense": [name for name, workload in WORKLOADS.items() if isinstance(workload, Model)],
    "kernels": [name for name, workload in WORKLOADS.items() if isinstance(workload, Kernel)],
    "jobs": list(JOBS),
}
# Inductor takes minutes to compile the first of a pair, so the second's peers serve if it runs earlier.
SAME_PEERS = {"sft-loss": "sft"}
# This stands for the peer that has been fastest on a workload: Inductor's default mode, or the one below.
PEER = "peer"
_FASTEST_PEERS = {"packed": "inductor-flex", "adamw": "eager"} | dict.fromkeys(
    [
        *("nanogpt", "nanogpt-flex", "convnext", "resnet", "decode", "decode-8"),
        *("qwen2-1.5b", "gpt2", "bert", "resnet-50", "llama-4l-lora", "vit-base", "t5-small"),
    ],
    "inductor-cudagraphs",
)


def steps_in_a_round(name: str) -> int:
    workload = EVERYTHING[name]
    return workload.steps if isinstance(workload, Job) else Job.steps


def _missing(packages: Iterable[str]) -> str | None:
    absent = [package for package in packages if importlib.util.find_spec(package) is None]
    return f"{absent[0]} is not installed" if absent else None


def _why_not(backend: str) -> str | None:
    if backend == "inductor-flex" and DEVICE == "cpu":
        return "FlexAttention has no backward on the CPU"
    return _missing(backends.packages(backend))


def plan(names: list[str], contenders: list[str]) -> tuple[dict[str, list[str]], list[str]]:
    """The backends to run on each workload, with groups spelled out, and a line for each thing left out."""
    runs: dict[str, list[str]] = {}
    left_out = {}
    for name in dict.fromkeys(member for given in names for member in GROUPS.get(given, [given])):
        workload = EVERYTHING[name]
        if why := _missing(workload.packages):
            left_out[name] = why
            continue
        named = dict.fromkeys(
            _FASTEST_PEERS.get(name, "inductor") if each == PEER else each for each in contenders
        )
        wanted = [each for each in named if each not in backends.SPECIALISTS or each in workload.peers]
        left_out |= {each: why for each in wanted if (why := _why_not(each))}
        runs[name] = [each for each in wanted if each not in left_out]
        if SAME_PEERS.get(name) in runs and not all(map(backends.is_ours, runs[name])):
            left_out[f"the peers of {name}"] = f"those of {SAME_PEERS[name]} serve"
            runs[name] = list(filter(backends.is_ours, runs[name]))
    return runs, [f"skipping {what}: {why}" for what, why in left_out.items()]
