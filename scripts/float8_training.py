"""Trains a new Llama on the bytes of a text file, in bfloat16 and in FP8, and compares held-out losses.

It downloads nothing. Runs with one seed share their first weights and their batches.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import fusionbackend

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BFLOAT16 = "bfloat16"
_POINTS, _HELD_OUT_BATCHES = 10, 8
# FP8 passes if its last held-out loss is at most this much above bfloat16's.
_MOST_EXCESS = 0.01


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("text", type=Path, help="with the defaults, each run reads 4 MB of it")
    parser.add_argument("--recipes", nargs="+", default=["tensor"], choices=["tensor", "row"], help="of FP8")
    numbers = {"steps": 500, "seeds": 3, "width": 2048, "layers": 2, "batch": 8, "length": 1024}
    for name, default in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="a positive number")
    parser.add_argument("--rate", type=float, default=3e-4, help="the peak learning rate")
    parser.add_argument("--json", type=Path, help="where to write every curve")
    arguments = parser.parse_args()
    if min(getattr(arguments, name) for name in numbers) < 1 or arguments.width % 64:
        parser.error("the numbers must be positive, and --width a multiple of 64")
    least = 2 * _HELD_OUT_BATCHES * arguments.batch * arguments.length
    if not arguments.text.is_file() or arguments.text.stat().st_size < least:
        parser.error(f"{arguments.text} must be a file of at least {least} bytes")
    return arguments


def split_text(arguments: argparse.Namespace) -> tuple[torch.Tensor, torch.Tensor]:
    """Sequences to train on, and held-out batches from all over the file."""
    data = torch.frombuffer(bytearray(arguments.text.read_bytes()), dtype=torch.uint8)
    sequences = data[: len(data) - len(data) % arguments.length].view(-1, arguments.length)
    sequences = sequences[torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))].to(
        DEVICE
    )
    count = _HELD_OUT_BATCHES * arguments.batch
    return sequences[count:], sequences[:count].long().view(_HELD_OUT_BATCHES, arguments.batch, -1)


def new_model(arguments: argparse.Namespace, seed: int) -> Any:
    sizes = {"hidden_size": arguments.width, "intermediate_size": 4 * arguments.width, "vocab_size": 256}
    counts = {"num_hidden_layers": arguments.layers, "num_attention_heads": arguments.width // 64}
    config = transformers.AutoConfig.for_model("llama", **sizes, **counts, use_cache=False)
    torch.manual_seed(seed)
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def train(
    arguments: argparse.Namespace, precision: str, seed: int, training: torch.Tensor, held_out: torch.Tensor
) -> dict[int, float]:
    """The held-out loss after some of the steps. Eager measures it, in bfloat16."""
    model, steps = new_model(arguments, seed), arguments.steps
    options: Any = {"strict": True, "fp8": precision != BFLOAT16 and precision}
    compiled = torch.compile(model, backend="fusionbackend", options=options, dynamic=False)
    optimizer = torch.optim.AdamW(
        model.parameters(), arguments.rate, (0.9, 0.95), weight_decay=0.1, fused=True
    )
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)
    epochs = range(steps * arguments.batch // len(training) + 1)
    order = torch.cat([torch.randperm(len(training)) for _ in epochs]).to(DEVICE)
    curve = {}
    for step, picked in enumerate(order.split(arguments.batch)[:steps], 1):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = compiled(ids := training[picked].long(), labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % max(steps // _POINTS, 1) == 0 or step == steps:
            with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16):
                curve[step] = statistics.fmean(model(ids, labels=ids).loss.item() for ids in held_out)
    return curve


def layers_in_float8() -> list[str]:
    passes = (each for graph in fusionbackend.reports() for part in graph.subgraphs for each in part.passes)
    return list({line: None for each in passes for line in each.rewrites if line.startswith("in FP8")})


def main() -> int:
    arguments = parse()
    training, held_out = split_text(arguments)
    millions = new_model(arguments, 0).num_parameters() / 1e6
    print(f"{millions:.0f} million parameters, {training.numel()} bytes of text")
    curves: dict[str, list[dict[int, float]]] = {each: [] for each in (*arguments.recipes, BFLOAT16)}
    for precision, runs in curves.items():
        for seed in range(arguments.seeds):
            started = time.perf_counter()
            runs.append(train(arguments, precision, seed, training, held_out))
            loss, seconds = runs[-1][arguments.steps], time.perf_counter() - started
            print(f"{precision}, seed {seed}: {loss:.4f} in {seconds:.0f} s", flush=True)
            if not layers_in_float8():
                sys.exit("no layer ran in FP8, so there is nothing to compare: raise --width or --batch")
    if arguments.json:
        arguments.json.write_text(json.dumps(curves, indent=1))

    print(*layers_in_float8(), "The mean held-out loss, with the lowest and highest of the seeds:", sep="\n")
    print(f"| Step | {' | '.join(curves)} |\n|{' --- |' * (len(curves) + 1)}")
    for step in curves[BFLOAT16][0]:
        losses = ([run[step] for run in runs] for runs in curves.values())
        cells = (f"{statistics.fmean(each):.4f} ({min(each):.4f} to {max(each):.4f})" for each in losses)
        print(f"| {step} | {' | '.join(cells)} |")
    last = {name: statistics.fmean(run[arguments.steps] for run in runs) for name, runs in curves.items()}
    excesses = {recipe: last[recipe] / last[BFLOAT16] - 1 for recipe in arguments.recipes}
    print(*(f"{recipe} ends {excess:+.2%} from bfloat16" for recipe, excess in excesses.items()), sep="\n")
    return int(not all(excess <= _MOST_EXCESS for excess in excesses.values()))


if __name__ == "__main__":
    sys.exit(main())
