"""Runs PyTorch's own operator samples through the backend, forward and backward, against eager.

Needs the `expecttest` package. Exits with 1 if any result is wrong.
"""

import argparse
import sys
import warnings
from collections import Counter
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import fusionbackend

# Their results are random or unspecified.
UNREPEATABLE = ("empty", "rand", "dropout", "bernoulli", "normal", "uniform", "multinomial", "rrelu")
UNREPEATABLE += ("cauchy", "exponential", "geometric", "fractional", "lowrank", "attention", "resize")


def observe(function: Any, sample: Any, differentiable: bool) -> list[Any]:
    def leaf(x: torch.Tensor) -> torch.Tensor:
        return x.detach().requires_grad_(x.requires_grad and differentiable)

    first, args, kwargs = pytree.tree_map_only(torch.Tensor, leaf, (sample.input, sample.args, sample.kwargs))
    outputs = pytree.tree_leaves(function(first, *args, **kwargs))
    inputs = [x for x in pytree.tree_leaves((first, args, kwargs)) if getattr(x, "requires_grad", False)]
    live = [x for x in outputs if getattr(x, "requires_grad", False)]
    ramps = [(torch.arange(x.numel(), device=x.device) % 5 - 1.5).view(x.shape).to(x.dtype) for x in live]
    return [outputs, torch.autograd.grad(live, inputs, ramps, allow_unused=True) if live and inputs else ()]


def verdict(op: Any, device: str, samples: int, dynamic: bool) -> str:
    outcome = "never reaches the backend"
    every = list(op.sample_inputs(device, torch.float32, requires_grad=op.supports_autograd))
    for sample in every[:: max(len(every) // samples, 1)]:
        try:
            want = observe(op.op, sample, op.supports_autograd)
        except Exception:
            continue
        torch.compiler.reset()
        fusionbackend.clear_reports()
        compiled = torch.compile(lambda *a, **k: op.op(*a, **k), backend="fusionbackend", dynamic=dynamic)
        try:
            got = observe(compiled, sample, op.supports_autograd)
            torch.testing.assert_close(got, want, equal_nan=True, rtol=1e-3, atol=1e-3)
        except Exception as error:
            if fusionbackend.reports():
                return f"WRONG: {type(error).__name__}: {' '.join(str(error).split())[:200]}"
        reasons = {fallback.reason for report in fusionbackend.reports() for fallback in report.fallbacks}
        if fusionbackend.Reason.COMPILER_ERROR in reasons:
            return f"WRONG: {fusionbackend.reports()[-1].fallbacks}"
        if fusionbackend.reports():
            outcome = "falls back" if reasons or outcome == "falls back" else "compiles"
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="operators to run; all by default")
    parser.add_argument("--samples", type=int, default=6, help="about how many samples for each operator")
    parser.add_argument("--dynamic", action="store_true")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    warnings.simplefilter("ignore")
    counts: Counter[str] = Counter()
    for op in op_db:
        wanted = (
            op.name in arguments.names if arguments.names else not any(x in op.name for x in UNREPEATABLE)
        )
        if wanted and torch.float32 in op.supported_dtypes(device):
            outcome = verdict(op, device, max(arguments.samples, 1), arguments.dynamic)
            counts[outcome.partition(":")[0]] += 1
            print(f"{op.full_name}: {outcome}", flush=True)
    print(dict(counts))
    return counts["WRONG"] > 0


if __name__ == "__main__":
    sys.exit(main())
