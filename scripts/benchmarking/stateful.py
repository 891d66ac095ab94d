"""Steps that change their own inputs, and so must be put back before they are compared."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from benchmarking.problem import DEVICE, Arguments, Function, Problem


class AdamW(Problem):
    """Gradient clipping and AdamW. Uncompiled, it is torch's fused AdamW."""

    def __init__(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        plain, fused = (
            torch.optim.AdamW(parameters, torch.tensor(1e-4), fused=each) for each in (None, True)
        )

        def step() -> Tensor:
            norm = nn.utils.clip_grad_norm_(parameters, 1.0)
            (plain if torch.compiler.is_compiling() else fused).step()
            return norm

        super().__init__(step, [{}])
        self._parameters, self._optimizers = parameters, (plain, fused)

    def results(self, function: Function) -> list[Tensor]:
        """The norms, clipped gradients and updates of an optimizer's first two steps.

        The first alone is just the gradient's sign, and an error in an update vanishes beside the parameter.
        """
        weights = [parameter.detach() for parameter in self._parameters]
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        start = [weight.clone() for weight in weights]
        for optimizer in self._optimizers:
            for state in optimizer.state.values():
                for tensor in state.values():
                    tensor.zero_()
        generator, results = torch.Generator(DEVICE).manual_seed(0), []
        for _ in range(2):
            for gradient in gradients:
                gradient.normal_(generator=generator)
            results += [norm.clone() for norm in self.step(function)]
        results += [gradient.clone() for gradient in gradients]
        for weight, before in zip(weights, start):
            results.append(weight - before)
            weight.copy_(before)
        return results

    def exact_results(self) -> list[Tensor]:
        """Eager is in float32 already."""
        return self.results(self.function)


class Decode(Problem):
    """One token for each sequence, after `prompt` has gone into a static cache of `capacity` tokens."""

    def __init__(self, model: Any, prompt: Tensor, capacity: int) -> None:
        from transformers import StaticCache

        cache = StaticCache(model.config, max_cache_len=capacity)
        model(input_ids=prompt, past_key_values=cache)

        def step(ids: Tensor) -> Tensor:
            return model(input_ids=ids, past_key_values=cache).logits

        super().__init__(step, [{"ids": prompt[:, :1].clone()}])
        self._model, self._prompt, self._capacity = model, prompt, capacity
        self._layers: list[Any] = cache.layers
        self._filled, self._decoded = prompt.shape[1], 0

    def _rewind(self) -> None:
        self._decoded = 0
        for layer in self._layers:
            layer.cumulative_length.fill_(self._filled)

    def step(self, function: Function, batches: list[Arguments] | None = None) -> list[Tensor]:
        # Often enough to keep the work level and inside the cache, and too seldom to show in the time.
        if self._decoded == self._capacity // 16:
            self._rewind()
        self._decoded += 1
        return super().step(function, batches)

    def results(self, function: Function) -> list[Tensor]:
        """The logits of the two tokens after the prompt, and what they wrote into the cache."""
        self._rewind()
        written = [x[:, :, self._filled :] for layer in self._layers for x in (layer.keys, layer.values)]
        for rows in written:
            rows.zero_()
        logits = [self.step(function)[0].clone() for _ in range(2)]
        return logits + [rows.clone() for rows in written]

    def exact_results(self) -> list[Tensor]:
        exact = Decode(copy.deepcopy(self._model).float(), self._prompt, self._capacity)
        return exact.results(exact.function)
