"""What a repro script runs: it makes the inputs, checks the function against eager, and can time it."""

from __future__ import annotations

import argparse
import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fusionbackend.autoload import torchs_own_compile
from fusionbackend.debugging import accuracy
from fusionbackend.lowering.symbolic.strides import extent


@dataclass
class Input:
    """A tensor's layout, and what its values are like. Inputs with the same `memory` share it."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: str
    memory: int
    offset: int = 0
    grad: bool = False
    mean: float | None = None
    std: float = 1.0
    low: float | None = None
    high: float | None = None
    # A value outside the range that some elements have.
    marker: int | None = None
    distinct: bool = False

    def draw(self) -> torch.Tensor:
        if self.dtype is torch.bool:
            return torch.rand(self.shape) < (0.5 if self.mean is None else self.mean)
        if self.dtype.is_floating_point:
            values = torch.randn(self.shape, dtype=torch.float64) * self.std + (self.mean or 0)
            return values if self.low is None else values.clamp(self.low, self.high)
        # Without a range, 0 is the likeliest valid index.
        low, high = int(self.low or 0), int(self.high or 0)
        count, span = math.prod(self.shape), high - low + 1
        if self.distinct and count <= span <= 1 << 26:
            values = torch.randperm(span)[:count].view(self.shape) + low
        else:
            values = torch.randint(low, min(high + 1, 2**63 - 1), self.shape)
        if self.marker is not None:
            values.view(-1)[1::4] = self.marker
        return values


def make_inputs(inputs: Sequence[Input], saved: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    lengths: dict[int, int] = {}
    for each in inputs:
        end = (each.offset + int(extent(each.shape, each.strides))) * each.dtype.itemsize  # type: ignore[arg-type]
        lengths[each.memory] = max(lengths.get(each.memory, 0), end + -end % 8, 8)
    memories: dict[int, torch.Tensor] = {}
    tensors = []
    for position, each in enumerate(inputs):
        if each.memory not in memories:
            memories[each.memory] = torch.zeros(lengths[each.memory], dtype=torch.uint8, device=each.device)
        tensor = memories[each.memory].view(each.dtype).as_strided(each.shape, each.strides, each.offset)
        once = tuple(slice(None) if stride else slice(1) for stride in each.strides)
        tensor[once] = (saved[str(position)] if saved else each.draw())[once]
        tensors.append(tensor)
    return [tensor.detach().requires_grad_(each.grad) for tensor, each in zip(tensors, inputs)]


def _milliseconds(
    function: Callable[..., Any], inputs: list[torch.Tensor], cotangents: accuracy.Cotangents
) -> float:
    def step() -> None:
        live = [(x, g) for x, g in zip(function(*inputs), cotangents) if g is not None]
        if live:
            outputs, seeds = zip(*live)
            torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], seeds, allow_unused=True)

    def seconds(steps: int) -> float:
        started = time.perf_counter()
        for _ in range(steps):
            step()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - started

    seconds(5)
    return seconds(20) / 20 * 1e3


def main(
    function: Callable[..., Any], inputs: Sequence[Input], executors: str, script: str | None = None
) -> int:
    """Returns 1 on a fault. `script` is given if the real tensors lie beside it."""
    parser = argparse.ArgumentParser(description="Checks one function, forward and backward, against eager.")
    parser.add_argument(
        "--executors", nargs="+", default=[executors], help="lists such as cudnn,triton; each is run"
    )
    parser.add_argument("--time", action="store_true", help="also time them against eager and Inductor")
    arguments = parser.parse_args()
    saved = {}
    if script:
        from safetensors.torch import load_file

        saved = load_file(Path(script).with_suffix(".safetensors"))
    torch.manual_seed(0)
    tensors = make_inputs(inputs, saved)
    cotangents = accuracy.cotangents_for(function, tensors)
    compile = functools.partial(torchs_own_compile(), function, dynamic=False)
    switches = {"strict": True, "check": False, "fp8": False}
    contenders = {
        names: compile(backend="fusionbackend", options={"executors": names, **switches})
        for names in arguments.executors
    }
    is_random, faults = accuracy.is_random(function, tensors), False
    for names, compiled in contenders.items():
        for name, seeds in (("forward", None), ("backward", cotangents)):
            worst = accuracy.worst(accuracy.compare(compiled, function, tensors, seeds))
            if is_random:
                print(f"{names} {name}: runs; it draws random numbers, so its values are not compared")
            elif worst:
                print(f"{names} {name}: {'FAULT' if worst.is_fault else 'ok'}: {worst}")
                faults |= worst.is_fault
    if arguments.time:
        for name, contender in {
            "eager": function,
            "inductor": compile(backend="inductor"),
            **contenders,
        }.items():
            try:
                print(f"{name}: {_milliseconds(contender, tensors, cotangents):.3f} ms")
            except Exception as error:
                print(f"{name}: cannot be timed: {str(error).strip().splitlines()[0]}")
    return int(faults)
