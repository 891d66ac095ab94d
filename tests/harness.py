"""Runs a function in eager and compiled, and compares all that a user could observe."""

import copy
import importlib.util
import itertools
import os
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch

import fusionbackend
from fusionbackend.debugging.accuracy import MAX_ERROR_RATIO, error_ratio


def needs(package):
    return pytest.mark.skipif(importlib.util.find_spec(package) is None, reason=f"needs {package}")


@dataclass(frozen=True)
class Target:
    device: str
    executors: str

    def compile(self, function, *, strict=True, dynamic=False, fullgraph=True, **options):
        options = {"strict": strict, "executors": self.executors, **options}
        return torch.compile(
            function, backend="fusionbackend", fullgraph=fullgraph, dynamic=dynamic, options=options
        )

    def randn(self, *shape, dtype=torch.float32, grad=True):
        return torch.randn(shape).to(self.device, dtype).requires_grad_(grad)

    def randint(self, low, high, *shape):
        return torch.randint(low, high, shape).to(self.device)

    def tensor(self, data, dtype=None, grad=False):
        return torch.tensor(data, dtype=dtype, device=self.device, requires_grad=grad)

    def check(self, function, *args, compiled=None, tolerance=None, **settings):
        """Values, dtypes, strides, aliasing, writes to the inputs, and gradients must be eager's."""
        want = observe(function, args)
        got = observe(compiled or self.compile(function, **settings), args)
        assert fusionbackend.reports(), "no graph reached the backend"
        assert got.pop("facts") == want.pop("facts")
        torch.testing.assert_close(got, want, equal_nan=True, **(tolerance or {"rtol": 1e-4, "atol": 2e-5}))

    def check_accuracy(self, function, *args, compiled=None, **settings):
        """In low precision, the error against float64 must be at most twice eager's."""
        wide = [a.detach().double().requires_grad_(a.requires_grad) if _is_float(a) else a for a in args]
        runs = (
            observe(compiled or self.compile(function, **settings), args),
            observe(function, args),
            observe(function, wide),
        )
        assert runs[0]["facts"] == runs[1]["facts"]
        results = ([x for x in run["outputs"] + run["gradients"] if x is not None] for run in runs)
        assert_as_accurate(*(dict(enumerate(each)) for each in results))


def _is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def assert_as_accurate(compiled, eager, exact):
    """Judges each result by itself, so that a small one cannot hide among the others."""
    assert compiled.keys() == eager.keys() == exact.keys()
    ratios = {}
    for name, got in compiled.items():
        assert (got.shape, got.dtype) == (eager[name].shape, eager[name].dtype), name
        ratios[name] = error_ratio(got, eager[name], exact[name], torch.finfo(got.dtype).eps, noise=1e-6)
    wrong = {name: ratio for name, ratio in ratios.items() if ratio > MAX_ERROR_RATIO}
    assert not wrong, f"times eager's error: {wrong}"


def cotangent_for(output):
    """Uneven and exact in every dtype, so that misplaced gradients do not cancel."""
    return (torch.arange(output.numel(), device=output.device) % 7 - 2.5).view(output.shape).to(output.dtype)


def _duplicate(args):
    """Fresh leaves with the same strides, offsets and sharing of memory."""
    copies = copy.deepcopy([arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args])
    return [
        new.requires_grad_() if getattr(old, "requires_grad", False) else new
        for old, new in zip(args, copies)
    ]


def observe(function, args):
    args = _duplicate(args)
    returned = function(*args)
    returned = list(returned) if isinstance(returned, tuple | list) else [returned]
    outputs = [item for item in returned if isinstance(item, torch.Tensor)]
    inputs = [arg for arg in args if isinstance(arg, torch.Tensor)]
    homes = [tensor.untyped_storage().data_ptr() for tensor in inputs + outputs if tensor.numel()]
    facts = {
        "numbers": [item for item in returned if not isinstance(item, torch.Tensor)],
        "requires_grad": [output.requires_grad for output in outputs],
        "shared_memory": [homes.index(home) for home in homes],
        "strides": [[s for n, s in zip(o.shape, o.stride()) if n > 1] for o in outputs if o.numel()],
        "grad_mode": torch.is_grad_enabled(),
    }
    seen = {"facts": facts, "outputs": [output.detach().clone() for output in outputs]}
    live = [output for output in outputs if output.requires_grad]
    if live:
        torch.autograd.backward(live, [cotangent_for(output) for output in live])
    seen["gradients"] = [tensor.grad for tensor in inputs if tensor.is_leaf]
    seen["inputs"] = [tensor.detach() for tensor in inputs]
    return seen


def only_graph():
    (graph,) = fusionbackend.reports()
    return graph


def kernel_counts():
    """Triton launches in each pass of the one graph that has been compiled."""
    return [
        compiled.launches("triton") for subgraph in only_graph().subgraphs for compiled in subgraph.passes
    ]


def peak_bytes(work, device):
    """The most memory that `work` holds at once, beyond what was held before."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes, initial=0))


def run_python(*arguments, expect=0, cwd=None, **variables):
    """Runs Python as a user would, and returns what it printed."""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"} | variables
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=cwd, timeout=900)
    assert done.returncode == expect, done.stdout + done.stderr
    return done.stdout + done.stderr


def torchrun(ranks, script, *arguments, **variables):
    launcher = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launcher += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    paths = [os.path.dirname(__file__), os.environ.get("PYTHONPATH")]
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return run_python(
        *launcher, script, *arguments, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", **variables
    )
