"""Judges one entry of PyTorch's operator database."""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

import fusionbackend
from fusionbackend.debugging.accuracy import MAX_ERROR_RATIO, error_ratio

# Their values are random or unspecified, so only shapes and dtypes are compared.
_UNREPEATABLE = (
    *("empty", "rand", "dropout", "bernoulli", "normal", "uniform", "multinomial", "rrelu", "cauchy"),
    *("exponential", "geometric", "fractional", "lowrank", "resize"),
)
# Within these a result needs no comparison with float64.
_TOLERANCES = {torch.float32: 2e-4, torch.float64: 1e-9}


class Outcome(enum.Enum):
    COMPILES = "compiles"
    FALLS_BACK = "falls back"
    UNCAPTURED = "is not captured"
    WRONG = "WRONG"


@dataclass(frozen=True)
class Settings:
    device: str
    executors: str
    samples: int
    dynamic: bool = False


@dataclass(frozen=True)
class Verdict:
    name: str
    dtype: str
    outcome: Outcome
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.name} {self.dtype}: {self.outcome.value} {self.detail}".rstrip()


@functools.cache
def entries() -> dict[str, Any]:
    from torch.testing._internal import common_methods_invocations as database

    # Dynamo cannot follow the wrapper that seeds random ops, and `_observe` seeds them anyway.
    vars(database)["wrapper_set_seed"] = lambda op, *args, **kwargs: op(*args, **kwargs)
    return {op.full_name: op for op in database.op_db}


def _observe(function: Callable[..., Any], sample: Any, widened: bool = False) -> list[Any]:
    """The results, and then the inputs' gradients."""

    def leaf(x: torch.Tensor) -> torch.Tensor:
        data = x.detach().double() if widened and x.is_floating_point() else x.detach()
        return data.requires_grad_(x.requires_grad)

    first, args, kwargs = pytree.tree_map_only(torch.Tensor, leaf, (sample.input, sample.args, sample.kwargs))
    if widened:
        args, kwargs = pytree.tree_map_only(
            torch.dtype, lambda x: torch.float64 if x.is_floating_point else x, (args, kwargs)
        )
    torch.manual_seed(0)
    outputs = pytree.tree_leaves(function(first, *args, **kwargs))
    inputs = [x for x in pytree.tree_leaves((first, args, kwargs)) if getattr(x, "requires_grad", False)]
    live = [x for x in outputs if getattr(x, "requires_grad", False)]
    ramps = [(torch.arange(x.numel(), device=x.device) % 5 - 1.5).view(x.shape).to(x.dtype) for x in live]
    return [
        *outputs,
        *(torch.autograd.grad(live, inputs, ramps, allow_unused=True) if live and inputs else ()),
    ]


def _facts(results: list[Any]) -> list[Any]:
    return [(x.shape, x.dtype, x.requires_grad) if isinstance(x, torch.Tensor) else type(x) for x in results]


def _is_as_accurate(got: Any, eager: Any, exact: Any) -> bool:
    """Whether the error against float64 is at most twice eager's, give or take one rounding."""
    if not (isinstance(got, torch.Tensor) and isinstance(exact, torch.Tensor) and got.is_floating_point()):
        return False
    if got.shape != exact.shape or got.layout is not torch.strided:
        return False
    rounding = torch.finfo(got.dtype).eps / 2  # A single op rounds once.
    finite = eager.isfinite() & exact.isfinite()
    agrees = [(got == x) | (got.isnan() & x.isnan()) for x in (eager, exact.to(got.dtype))]
    if not (finite | agrees[0] | agrees[1] | (exact.isfinite() & got.isfinite())).all():
        return False
    got, eager, exact = (x[finite].double() for x in (got, eager, exact))
    return error_ratio(got, eager, exact, rounding, noise=1e-6) <= MAX_ERROR_RATIO


def _with_poisoned_memory(op: Any, sample: Any) -> list[Any]:
    """Eager's results when fresh memory holds NaN, or the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        return _observe(op.op, sample)
    finally:
        torch.use_deterministic_algorithms(False)


def _where_written(ours: Any, eager: Any, poisoned: Any) -> Any:
    """`ours`, with eager's values in the elements that eager never writes."""
    if not isinstance(eager, torch.Tensor) or eager.layout is not torch.strided or eager.dtype is torch.bool:
        return ours
    if eager.is_floating_point() or eager.is_complex():
        return torch.where(poisoned.isnan() & ~eager.isnan(), eager, ours)
    # The GPU has few kernels for unsigned integers.
    largest = torch.iinfo(eager.dtype).max
    rows = zip(*(x.flatten().tolist() for x in (ours, eager, poisoned)))
    merged = [theirs if poison == largest != theirs else mine for mine, theirs, poison in rows]
    return torch.tensor(merged, dtype=eager.dtype).view(eager.shape).to(eager.device)


def _compare(op: Any, sample: Any, got: list[Any], want: list[Any], dtype: torch.dtype) -> None:
    assert _facts(got) == _facts(want), f"{_facts(got)} instead of {_facts(want)}"
    if any(word in op.name for word in _UNREPEATABLE) or sample.kwargs.get("dropout_p"):
        return
    if "multi_head" in op.name and sample.args[9]:  # Its dropout probability.
        return
    # Integers can give results in float32, such as a distance.
    floats = {x.dtype for x in want if isinstance(x, torch.Tensor) and x.is_floating_point()}
    judged = dtype if dtype.is_floating_point or len(floats) != 1 else floats.pop()
    tolerance = _TOLERANCES.get(judged, 0)
    assert_close = functools.partial(
        torch.testing.assert_close, equal_nan=True, rtol=tolerance, atol=tolerance
    )
    poisoned = functools.cache(lambda: _with_poisoned_memory(op, sample))

    @functools.cache
    def exact() -> list[Any]:
        try:
            return _observe(op.op, sample, widened=True)
        except RuntimeError:  # The op has no float64 kernel.
            return [None] * len(want)

    for position, (ours, eager) in enumerate(zip(got, want)):
        try:
            assert_close(ours, eager)
        except AssertionError:
            if judged is torch.float64 or not _is_as_accurate(ours, eager, exact()[position]):
                written = _where_written(ours, eager, poisoned()[position])
                assert_close(written, eager, msg=f"result {position}: {{}}".format)


def _chosen_samples(op: Any, dtype: torch.dtype, settings: Settings) -> list[Any]:
    torch.manual_seed(0)
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes(settings.device)
    every = list(op.sample_inputs(settings.device, dtype, requires_grad=differentiable))
    count = min(settings.samples, len(every))
    return [every[index * len(every) // count] for index in range(count)]


def verdict_on(name: str, dtype: torch.dtype, outcome: Outcome, detail: str = "") -> Verdict:
    return Verdict(name, str(dtype).removeprefix("torch."), outcome, detail)


def judge(name: str, dtype: torch.dtype, settings: Settings) -> Verdict:
    op = entries()[name]
    verdict = functools.partial(verdict_on, name, dtype)
    result = verdict(Outcome.UNCAPTURED)
    for sample in _chosen_samples(op, dtype, settings):
        try:
            want = _observe(op.op, sample)
        except Exception:
            continue
        torch.compiler.reset()
        fusionbackend.clear_reports()
        compiled = torch.compile(
            lambda *args, **kwargs: op.op(*args, **kwargs),
            backend="fusionbackend",
            dynamic=settings.dynamic,
            options={"executors": settings.executors},
        )
        try:
            _compare(op, sample, _observe(compiled, sample), want, dtype)
        except Exception as error:
            if fusionbackend.reports():
                return verdict(Outcome.WRONG, f"{type(error).__name__}: {' '.join(str(error).split())[:240]}")
        reports = fusionbackend.reports()
        fallbacks = [fallback for report in reports for fallback in report.fallbacks]
        failures = [f for report in reports for s in report.subgraphs for p in s.passes for f in p.failures]
        if faults := [f.detail for f in fallbacks if f.reason is fusionbackend.Reason.COMPILER_ERROR]:
            return verdict(Outcome.WRONG, faults[0])
        if fallbacks or failures:
            result = verdict(Outcome.FALLS_BACK, fallbacks[0].detail if fallbacks else str(failures[0]))
        elif reports and result.outcome is Outcome.UNCAPTURED:
            result = verdict(Outcome.COMPILES)
    return result
