"""Runs a function compiled, in eager and in float64, and tells rounding from a fault."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.ir.dtypes import FLOAT8, LOW_PRECISION
from fusionbackend.lowering.symbolic.strides import may_overlap, with_strides
from fusionbackend.lowering.trees import leaves, map_leaves

Function = Callable[..., Any]
# For each output, its cotangent or None.
Cotangents = Sequence[Tensor | None]
MAX_ERROR_RATIO = 2
_NUDGE = torch.finfo(torch.float32).eps


def error_ratio(ours: Tensor, eager: Tensor, exact: Tensor, rtol: float, noise: float = 0) -> float:
    """Our error over eager's. At `MAX_ERROR_RATIO`, ours is twice eager's plus `rtol` of the result's norm.

    `noise` is an absolute slack for terms that cancel, as in the gradient of a key's bias. It would hide a
    small result, so it counts in full only where eager's has no correct digit either.
    """
    size, error, eagers = (float(x.detach().norm()) for x in (exact, ours - exact, eager - exact))
    # Terms cancel in the float64 run too, where they leave 1e-8 as much as in float32.
    slack = max(rtol * size, noise if eagers >= size else min(noise, 1e-3 * size), 1e-8 * noise)
    unit = eagers + slack / MAX_ERROR_RATIO
    if not math.isfinite(error) or math.isnan(unit):
        return math.inf
    return error / unit if unit else math.inf if error else 0.0


class Difference(NamedTuple):
    """One result's distances from the float64 one, relative to its size."""

    label: str
    ours: float
    eagers: float
    is_fault: bool

    def __str__(self) -> str:
        return f"{self.label} is off by {self.ours:.2g}, and in eager by {self.eagers:.2g}"


class _InFloat64(torch_internals.TorchDispatchMode):
    """Widens every cast and factory, autocast's among them, and notes the coarsest type that it replaced."""

    def __init__(self) -> None:
        super().__init__()
        self.epsilon = torch.finfo(torch.float64).eps

    def widened(self, leaf: Any) -> Any:
        dtype = leaf.dtype if isinstance(leaf, Tensor) else leaf
        if not isinstance(dtype, torch.dtype) or dtype not in (*LOW_PRECISION, torch.float32):
            return leaf
        self.epsilon = max(self.epsilon, torch.finfo(dtype).eps)
        return leaf.double() if isinstance(leaf, Tensor) else torch.float64

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_leaves((args, kwargs or {}), self.widened)
        result = op(*args, **kwargs)
        return self.widened(result) if isinstance(result, Tensor) else result


def copy_of(value: Any) -> Any:
    """A tensor of its own with the same strides, and no history."""
    if not isinstance(value, Tensor):
        return value
    source = value.detach()
    if may_overlap(source.shape, source.stride()) and 0 not in source.stride():
        return source.clone()
    return with_strides(source.clone(), source.stride())


def random_state_kept(values: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
    gpus = {x.device.index for x in leaves(list(values), Tensor) if x.is_cuda}
    devices = sorted(gpus) or range(torch.cuda.device_count() * torch.cuda.is_initialized())
    return torch.random.fork_rng(devices)


class _Fresh(torch.autograd.Function):
    """A tensor that has a history and so, unlike a leaf, may be written to."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return copy_of(x)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Tensor:
        return g


def writable_copies(values: Sequence[Any]) -> list[Any]:
    with torch.enable_grad():
        return [_Fresh.apply(x) if getattr(x, "requires_grad", False) else copy_of(x) for x in values]


def results_of(function: Function, inputs: Sequence[Any], cotangents: Cotangents | None) -> dict[str, Any]:
    """The outputs and the inputs as they end up, or with `cotangents` the gradients."""
    roots = {
        i: x.detach().requires_grad_() for i, x in enumerate(inputs) if getattr(x, "requires_grad", False)
    }
    arguments = writable_copies([roots.get(i, x) for i, x in enumerate(inputs)])
    outputs = [torch.as_tensor(x) for x in function(*arguments)]
    if cotangents is None:
        written = {f"input {i} after the call": x for i, x in enumerate(arguments) if isinstance(x, Tensor)}
        return {f"output {i}": x for i, x in enumerate(outputs)} | written
    live = [(x, g.to(x.dtype)) for x, g in zip(outputs, cotangents) if g is not None and x.requires_grad]
    if not (live and roots):
        return {}
    seeds, seed_cotangents = zip(*live)
    gradients = torch.autograd.grad(seeds, list(roots.values()), seed_cotangents, allow_unused=True)
    return {f"the gradient of input {i}": gradient for i, gradient in zip(roots, gradients)}


def compare(
    compiled: Function,
    eager: Function,
    inputs: Sequence[Any],
    cotangents: Cotangents | None,
    emulation: contextlib.AbstractContextManager[Any] | None = None,
) -> list[Difference]:
    """Forward's results, or backward's for `cotangents`. The inputs and the random state are left alone.

    Eager runs under the `emulation` of float8, if there is one.
    """
    mode = _InFloat64()

    def in_float64(*arguments: Any) -> Any:
        with mode:
            return eager(*arguments)

    def run(function: Function, given: Sequence[Any]) -> dict[str, Any]:
        with random_state_kept(inputs), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
            return results_of(function, given, cotangents)

    ours = run(compiled, inputs)
    with emulation or contextlib.nullcontext():
        eagers = run(eager, inputs)
    with torch.enable_grad():
        wide = [mode.widened(x) for x in inputs]
    exact = run(in_float64, wide)
    sizes = [finite_norm(x) / math.sqrt(max(x.numel(), 1)) for x in exact.values() if _is_float(x)]
    # A gradient that is zero in exact arithmetic is all rounding, of terms as large as the other gradients'.
    floor = 0.01 * max(sizes, default=0) * (cotangents is not None)
    # Sums of float32 terms in another order differ by many roundings.
    tolerance = mode.epsilon if mode.epsilon > 1e-4 else 100 * mode.epsilon
    if emulation:
        # One last bit tips a rounding to float8, so the errors of two deep runs agree only in their order.
        errors = (_difference("", eagers[key], eagers[key], x, tolerance, floor) for key, x in exact.items())
        tolerance = max([tolerance, *(error.eagers for error in errors)])
    found = [_difference(key, ours.get(key), eagers[key], x, tolerance, floor) for key, x in exact.items()]
    if not any(each.is_fault and math.isfinite(each.ours) for each in found):
        return found
    # Terms that cancel leave only their rounding, which eager can escape by the luck of its order.
    with torch.enable_grad():
        nudged = run(in_float64, [x + _NUDGE * x.detach().abs() if _is_float(x) else x for x in wide])
    # A jump, as of `floor`, excuses no more than a sum could lose.
    most = _NUDGE * sum(finite_norm(x) * math.sqrt(x.numel()) for x in wide if _is_float(x))

    def is_rounding(key: str) -> bool:
        if not _is_float(exact[key]) or nudged[key].shape != exact[key].shape:
            return False
        error, reach = (finite_norm(x.double() - exact[key].double()) for x in (ours[key], nudged[key]))
        return error <= min(reach, most)

    return [
        x._replace(is_fault=False) if x.is_fault and math.isfinite(x.ours) and is_rounding(x.label) else x
        for x in found
    ]


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def finite_norm(x: Tensor) -> float:
    return float(x.detach().double().nan_to_num(0, 0, 0).norm())


def _difference(label: str, ours: Any, eager: Any, exact: Any, tolerance: float, floor: float) -> Difference:
    if ours is None or eager is None or (ours.shape, ours.dtype) != (eager.shape, eager.dtype):
        is_fault = ours is not None or eager is not None
        return Difference(label, math.inf if is_fault else 0, 0, is_fault)
    ours, eager, exact = (
        x.detach().float() if x.dtype in FLOAT8 else x.detach() for x in (ours, eager, exact)
    )
    if not ours.is_floating_point():
        shares = [float((x != exact).sum()) / max(x.numel(), 1) for x in (ours, eager)]
        return Difference(label, shares[0], shares[1], shares[0] > MAX_ERROR_RATIO * shares[1] + tolerance)
    finite = eager.isfinite() & exact.isfinite()
    agrees = [(ours == x) | (ours.isnan() & x.isnan()) for x in (eager, exact)]
    if not torch.where(finite, ours.isfinite(), agrees[0] | agrees[1] | exact.isfinite()).all():
        return Difference(label, math.inf, 0, True)
    ours, eager, exact = (x.double().where(finite, 0) for x in (ours, eager, exact))
    floor *= math.sqrt(exact.numel())
    is_fault = error_ratio(ours, eager, exact, tolerance, tolerance * floor) > MAX_ERROR_RATIO
    size = max(finite_norm(exact), floor, 1e-300)
    return Difference(label, finite_norm(ours - exact) / size, finite_norm(eager - exact) / size, is_fault)


def worst(differences: Sequence[Difference]) -> Difference | None:
    return max(differences, key=lambda each: (each.is_fault, each.ours), default=None)


def cotangents_for(function: Function, inputs: Sequence[Any]) -> Cotangents:
    """Random ones, for every output that has a gradient."""
    with random_state_kept(inputs):
        results = results_of(function, inputs, None)
        outputs = [x for label, x in results.items() if label.startswith("output")]
        return [torch.randn_like(x) if x.requires_grad else None for x in outputs]


def is_random(function: Function, inputs: Sequence[Any]) -> bool:
    def state() -> list[Tensor]:
        on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        return [torch.get_rng_state(), *on_gpus]

    with random_state_kept([]):
        before = state()
        results_of(function, inputs, None)
        return not all(map(torch.equal, before, state()))
