"""What a pass needs at run time around a call of foreign code."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.symbolic.strides import with_strides
from fusionbackend.lowering.unsupported import Reason, Unsupported


@dataclass(frozen=True)
class Op:
    """An op by its name, which is all that the cache can store of it."""

    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return torch_internals.op_named(self.name)(*args, **kwargs)


def as_foreseen(
    result: Any,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    name: str,
) -> Tensor:
    """Kernels take a tensor's layout on trust, and an op's fake kernel may be wrong about it."""
    if not isinstance(result, Tensor) or (result.shape, result.dtype, result.device) != (
        shape,
        dtype,
        device,
    ):
        found = (
            f"{result.dtype}{list(result.shape)} on {result.device}" if isinstance(result, Tensor) else result
        )
        raise Unsupported(
            f"{name} returned {found}, where its fake kernel gives {dtype}{list(shape)} on {device}",
            Reason.UNEXPECTED_INPUT,
        )
    return with_strides(result, strides)


@contextlib.contextmanager
def same_numbers(state: Tensor, devices: Sequence[torch.device]) -> Iterator[None]:
    """The first run notes the generators' state. A later one starts from that, and its draws are undone."""
    generators = [torch.default_generator]
    generators += (torch.cuda.default_generators[device.index] for device in devices if device.type == "cuda")
    now = [generator.get_state() for generator in generators]
    if not state.numel():
        torch.cat(now, out=state)
        yield
        return
    for generator, part in zip(generators, state.split([len(x) for x in now])):
        generator.set_state(part.clone())
    try:
        yield
    finally:
        for generator, before in zip(generators, now):
            generator.set_state(before)
