"""`fusionbackend doctor`: tries each executor and fast path, and says how to mend what is missing."""

import importlib.metadata
import os
import platform
import re
import shlex
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch

from fusionbackend.compiling.cache import cache_in
from fusionbackend.cudagraphs.pools import has_caching_allocator
from fusionbackend.executors import EXECUTORS
from fusionbackend.executors.interface import missing_gpu
from fusionbackend.options import PREFIX, Options, read_options
from fusionbackend.probes import FAST_PATHS, Probe, failure_of, probe_of_executor

WORKS, MISSING, FAILS = "works", "not available", "FAILS"
_PACKAGES = ("fusionbackend", "torch", "triton", "nvidia-cudnn-frontend", "transformers")
_ALLOCATOR_VARIABLES = ("PYTORCH_NO_CUDA_MEMORY_CACHING", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


class Diagnosis(NamedTuple):
    subject: str
    state: str
    why: str = ""
    # A shell command, if one helps.
    mend: str = ""


def machine() -> Iterator[str]:
    yield f"python: {platform.python_version()}"
    for package in _PACKAGES:
        yield f"{package}: {_version(package)}"
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    names = [
        f"{card.name} (sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB)" for card in cards
    ]
    yield f"GPU: {', '.join(names) or 'none'}; torch is built for CUDA {torch.version.cuda}"
    for variable in sorted(name for name in os.environ if name.startswith(PREFIX.rstrip("_"))):
        yield f"{variable}={os.environ[variable]}"


def examine() -> Iterator[Diagnosis]:
    options, executors = read_options(), {}
    if no_gpu := missing_gpu():
        yield Diagnosis("CUDA", MISSING, no_gpu, _mend_for_cuda())
    for name, kind in EXECUTORS.items():
        if why := kind(cache_in(options.cache_dir)).unavailable():
            executors[name] = Diagnosis(f"executor {name}", MISSING, why, "" if no_gpu else _install(name))
        else:
            executors[name] = _tried(f"executor {name}", probe_of_executor(name))
        yield executors[name]
    for probe in FAST_PATHS:
        subject = f"fast path {probe.name}"
        if no_gpu:
            yield Diagnosis(subject, MISSING, no_gpu)
        elif obstacle := _obstacle(probe, executors[probe.executor], options):
            yield Diagnosis(subject, MISSING, *obstacle)
        else:
            yield _tried(subject, probe)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _capability() -> float:
    major, minor = torch.cuda.get_device_capability()
    return major + minor / 10


def _tried(subject: str, probe: Probe) -> Diagnosis:
    if missing_gpu():
        why = failure_of(probe, "cpu", torch.float32)
    else:
        why = failure_of(probe, "cuda", torch.bfloat16 if _capability() >= 8 else torch.float16)
    if why is None:
        return Diagnosis(subject, WORKS)
    others = [name for name in Options().executors if name != probe.executor]
    without = "CUDAGRAPHS=off" if probe.uses_cuda_graphs else f"EXECUTORS={','.join(others)}"
    avoid = f"; if it still fails, do without it: export {PREFIX}{without}" * (probe.executor != "torch")
    return Diagnosis(subject, FAILS, why, f"fusionbackend cache clear  # and try again{avoid}")


def _obstacle(probe: Probe, executor: Diagnosis, options: Options) -> tuple[str, str] | None:
    """Why a script would not get this path here, and the command that changes that."""
    lowest, highest = probe.capabilities
    if not lowest <= _capability() <= highest:
        return f"it needs compute capability {lowest:.1f}" + " or later" * (highest > lowest), ""
    if executor.state == MISSING:
        return executor.why, executor.mend
    switched_off = {
        "DISABLE": options.disable,
        "EXECUTORS": probe.executor not in options.executors,
        "CUDAGRAPHS": probe.uses_cuda_graphs and options.cudagraphs == "off",
    }
    if variables := " ".join(PREFIX + name for name, is_off in switched_off.items() if is_off):
        return "it is switched off", f"unset {variables}"
    if probe.uses_cuda_graphs and not has_caching_allocator():
        variables = " ".join(name for name in _ALLOCATOR_VARIABLES if name in os.environ)
        return "torch's caching allocator is not in use", variables and f"unset {variables}"
    return None


def _pip(*words: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", *words])


def _mend_for_cuda() -> str:
    if torch.version.cuda is None:
        wanted = f"torch=={torch.__version__.partition('+')[0]}"
        return _pip("install", "--force-reinstall", wanted) + "  # on Linux, the default build is for CUDA"
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return "unset CUDA_VISIBLE_DEVICES"
    return f"nvidia-smi  # must list a card, with a driver for CUDA {torch.version.cuda}"


def _requirement(package: str, of: str) -> str:
    """With the versions that the package `of` asks for."""
    wanted = (each.partition(";")[0].strip() for each in importlib.metadata.requires(of) or ())
    return next((each for each in wanted if re.match(rf"{package}($|[ <=>~!])", each)), package)


def _install(executor: str) -> str:
    if executor == "triton":
        return _pip("install", _requirement("triton", of="torch"))
    if executor == "cudnn":
        frontend = _requirement("nvidia-cudnn-frontend", of="fusionbackend")
        return _pip("install", "--force-reinstall", "--no-deps", frontend)
    # Its wheels are for one release of torch, and the default executors do not need it.
    if executor == "nvfuser" and torch.__version__.startswith("2.10."):
        build = str(torch.version.cuda).replace(".", "")
        return _pip("install", f"nvfuser-cu{build}-torch210>=0.2.36.dev0") + "  # it is optional"
    return ""
