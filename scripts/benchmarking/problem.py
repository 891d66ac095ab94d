"""What a step is, and how to get the same results in float32."""

import copy
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Arguments = dict[str, Tensor]
Function = Callable[..., Any]


def _tensors(result: Any) -> list[Tensor]:
    if hasattr(result, "loss"):
        return [result.loss]
    return [result] if isinstance(result, Tensor) else list(result)


@dataclass
class Problem:
    """A step runs forward and backward on each batch, and accumulates the gradients.

    Methods take the function to call, which is `function` or a compiled form of it.
    """

    function: Function
    batches: list[Arguments]
    # Float32 weights under bfloat16 autocast.
    mixed: bool = False
    dropout: bool = False
    # The compiled function returns the loss and no logits.
    loss_only: bool = False
    # Each decoder layer is compiled alone, and the rest stays eager.
    by_layer: bool = False
    # Where backward starts, if not from a loss.
    cotangents: list[Tensor] | None = None
    # A module with the same parameters that stands in for `function` in the float32 run.
    reference: nn.Module | None = None
    # Tell Inductor's CUDA graphs where a step starts, so that gradients outlive their micro-batch.
    marks_steps: bool = False

    def __post_init__(self) -> None:
        function = self.function
        tensors = function.parameters() if isinstance(function, nn.Module) else self.batches[0].values()
        self.leaves = [tensor for tensor in tensors if tensor.requires_grad]

    def drop_gradients(self) -> None:
        for leaf in self.leaves:
            leaf.grad = None

    def step(self, function: Function, batches: list[Arguments] | None = None) -> list[Tensor]:
        self.drop_gradients()
        if self.marks_steps:
            torch.compiler.cudagraph_mark_step_begin()
        results = []
        for batch in batches or self.batches:
            with torch.autocast(DEVICE, torch.bfloat16, enabled=self.mixed):
                outputs = _tensors(function(**batch))
            if self.leaves:
                torch.autograd.backward(outputs, self.cotangents)
            results += [output.detach() for output in outputs]
        return results

    def timed_batches(self, steps: int) -> list[list[Arguments]]:
        return [self.batches] * steps

    def warm_up_batches(self, steps: int) -> list[list[Arguments]]:
        """For the steps that refill the allocator's cache before `steps` timed ones."""
        return self.timed_batches(3)

    def results(self, function: Function) -> list[Tensor]:
        """Everything to compare, the same at each call. Copies, since CUDA graphs reuse their outputs."""
        outputs = self.step(function)
        gradients = [leaf.grad for leaf in self.leaves if leaf.grad is not None]
        self.drop_gradients()
        return [tensor.clone() for tensor in outputs + gradients]

    def exact_results(self) -> list[Tensor]:
        function, batches = self.function if self.reference is None else self.reference, self.batches
        if isinstance(function, nn.Module):
            function = _in_float32(function)
        else:
            batches = [{name: _widened(x) for name, x in batch.items()} for batch in batches]
        cotangents = self.cotangents and [cotangent.float() for cotangent in self.cotangents]
        return Problem(function, batches, cotangents=cotangents).results(function)


def _widened(x: Tensor) -> Tensor:
    return x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x


def _in_float32(module: nn.Module) -> nn.Module:
    """A copy that checkpoints its layers if it can, since the other workers hold memory too."""
    module = copy.deepcopy(module).float()
    parts: Any = module.modules()
    for part in parts:
        if getattr(part, "supports_gradient_checkpointing", False):
            part.gradient_checkpointing_enable({"use_reentrant": False})
            part.config.use_cache = False
            break
    return module


class VaryingLengths(Problem):
    """Each timed step has a new length, spread evenly from an eighth of the batch's up to all of it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._random = random.Random(0)
        torch._dynamo.maybe_mark_dynamic(self.batches[0]["input_ids"], 1)

    def timed_batches(self, steps: int) -> list[list[Arguments]]:
        ids = self.batches[0]["input_ids"]
        shares = [(1 + 7 * (step + self._random.random()) / steps) / 8 for step in range(steps)]
        cuts = [ids[:, : int(share * ids.shape[1])].contiguous() for share in shares]
        for cut in cuts:
            torch._dynamo.maybe_mark_dynamic(cut, 1)
        return [[{"input_ids": cut, "labels": cut}] for cut in cuts]

    def warm_up_batches(self, steps: int) -> list[list[Arguments]]:
        return self.timed_batches(steps)
