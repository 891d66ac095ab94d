"""The table of lowerings, and what a lowering is given."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.aten.scalars import HostFloat
from fusionbackend.lowering.ir import Builder, TensorType, Value
from fusionbackend.lowering.ir.dtypes import compute_dtype
from fusionbackend.lowering.symbolic.sizes import Expr
from fusionbackend.lowering.torch_internals import OpOverload, schema_of
from fusionbackend.lowering.unsupported import Reason, Unsupported

Rule = TypeVar("Rule", bound=Callable[..., Any])

aten = torch.ops.aten

LOWERINGS: dict[OpOverload, Callable[..., Any]] = {}
# Ops whose results share memory with their first argument.
VIEWS: set[OpOverload] = set()
# Ops whose rules come from outside the package. Those stand in for the op's own backward too.
REGISTERED: set[OpOverload] = set()
# Rules for other packages' ops, by name, since such an op exists only once its package is imported.
CUSTOM_OPS: dict[str, Callable[..., Any]] = {}
# Ops of which only the first few results matter outside torch's own backward.
USED_RESULTS: dict[OpOverload, int] = {}


@dataclass
class Call:
    """One ATen call being lowered. Its result is cast to eager's dtype afterwards."""

    builder: Builder
    results: Sequence[TensorType | None]
    host_float: Callable[[str], Value]
    random: Callable[[TensorType], Value]
    # New values for arguments, by position, that the op updates besides returning its results.
    side_writes: dict[int, Value] = field(default_factory=dict)

    @property
    def out(self) -> TensorType:
        assert self.results[0]
        return self.results[0]

    def cast(self, x: Any, dtype: torch.dtype | None = None) -> Value:
        """A tensor or number as a value on the result's device, by default in the result's dtype."""
        dtype = dtype or self.out.dtype
        if isinstance(x, complex):
            raise Unsupported("takes a complex number")
        if isinstance(x, HostFloat):
            x = x.build(self.builder, self.host_float)
        if not isinstance(x, Value):
            return P.constant(self.builder, x, dtype, self.out.device)
        return P.convert(P.transfer(x, device=self.out.device), dtype)

    def wide(self, x: Any) -> Value:
        """`x` in the type that eager computes the result in. A number is not rounded on the way."""
        is_number = not isinstance(x, Value) or x.device != self.out.device
        return self.cast(x if is_number else self.cast(x), compute_dtype(self.out.dtype))

    def stored(self, x: Any) -> Value:
        """A number that eager stores as it is, and so refuses if it does not fit the result's dtype."""
        if isinstance(x, int | float):
            try:
                torch.full((), x, dtype=self.out.dtype, device="cpu").expand(2).clone().fill_(x)
            except RuntimeError as error:
                raise Unsupported(str(error)) from None
        return self.cast(x)


def lowers(*ops: OpOverload, view: bool = False, used_results: int | None = None) -> Callable[[Rule], Rule]:
    """Register a rule for some overloads.

    The rule gets a `Call` and the op's arguments, with values for tensors. It also serves the op's
    in-place form.
    """

    def register(rule: Rule) -> Rule:
        for op in ops:
            LOWERINGS[op] = rule
            if view:
                VIEWS.add(op)
            if used_results is not None:
                USED_RESULTS[op] = used_results
        return rule

    return register


def _signature(op: OpOverload) -> list[str]:
    return [str(argument.type) for argument in schema_of(op).arguments]


@functools.cache
def resolve(op: OpOverload) -> tuple[OpOverload, bool]:
    """The op whose rule serves `op`, and whether the result is to be written to the first argument."""
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or not name.endswith("_") or name.endswith("__"):
        return op, False
    if op not in LOWERINGS:
        for candidate in LOWERINGS:
            if candidate.overloadpacket.__name__ == name[:-1] and _signature(candidate) == _signature(op):
                return candidate, True
    return op, True


def has_lowering(op: OpOverload) -> bool:
    if op not in LOWERINGS and op.name() in CUSTOM_OPS:
        LOWERINGS[op] = CUSTOM_OPS[op.name()]
        REGISTERED.add(op)
    return resolve(op)[0] in LOWERINGS


def lowering_of(op: OpOverload) -> Callable[..., Any]:
    if op not in LOWERINGS:
        raise Unsupported(f"{op} has no lowering", Reason.UNSUPPORTED_OP)
    return LOWERINGS[op]


def axis(x: Value, dim: Any, extra: int = 0) -> int:
    """A dimension of `x` as a non-negative number. A 0-d tensor counts as having one."""
    return int(static(dim)) % max(x.rank + extra, 1)


def static(argument: Any) -> Any:
    if isinstance(argument, Expr | HostFloat):
        raise Unsupported("needs an argument to be constant that changes between calls")
    return argument


def at_least_1d(x: Value) -> Value:
    return x if x.rank else P.reshape(x, shape=(1,))
