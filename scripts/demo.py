"""Trains a small Qwen2 on English text, in eager and through fusionbackend, from the same start."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import fusionbackend


def small_qwen2(device: str, hidden: int = 256, layers: int = 4) -> torch.nn.Module:
    config = transformers.Qwen2Config(
        vocab_size=256,
        hidden_size=hidden,
        intermediate_size=hidden * 3,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).to(device).train()


def text_batches(steps: int, batch: int, length: int, device: str) -> torch.Tensor:
    """Random passages of Python's language reference, one byte to a token."""
    text = torch.tensor(list("\n".join(topics.values()).encode()))
    starts = torch.randint(len(text) - length, (steps, batch, 1), generator=torch.Generator().manual_seed(0))
    return text[starts + torch.arange(length)].to(device)


def train(
    model: torch.nn.Module, forward: Callable[..., Any], batches: torch.Tensor
) -> list[tuple[float, float]]:
    """The loss and the seconds of each AdamW step."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4)
    history = []
    for ids in batches:
        started = time.perf_counter()
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=ids.is_cuda):
            loss = forward(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append((loss.item(), time.perf_counter() - started))
    return history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    steps = parser.parse_args().steps
    if steps < 2:
        parser.error("--steps must be at least 2")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    batches = text_batches(steps, *((32, 512) if device == "cuda" else (4, 64)), device)
    model = small_qwen2(device)
    twin = copy.deepcopy(model)

    eager = train(model, model, batches)
    compiled = train(twin, torch.compile(twin, backend="fusionbackend"), batches)

    print(f"Qwen2 on {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}\n")
    print(f"{'step':>6}{'eager loss':>14}{'fusionbackend':>16}")
    for step in sorted({*range(0, steps, max(steps // 10, 1)), steps - 1}):
        print(f"{step + 1:>6}{eager[step][0]:>14.4f}{compiled[step][0]:>16.4f}")
    print(f"\nlargest gap between the losses: {max(abs(a[0] - b[0]) for a, b in zip(eager, compiled)):.2g}")
    for name, history in (("eager", eager), ("fusionbackend", compiled)):
        later = statistics.median(seconds for _, seconds in history[1:])
        print(f"{name}: first step {history[0][1]:.2f} s, then {later * 1e3:.1f} ms a step")
    if device == "cpu":
        print("Kernels are fused only on a GPU, so expect no speed-up here.")
    for report in fusionbackend.reports():
        print(f"\n{report}")


if __name__ == "__main__":
    main()
