"""Times a whole fine-tune by transformers' Trainer under eager, Inductor and FUSIONBACKEND=1.

The batches are ragged, and gradients are accumulated. The three warm up at the same time, in processes with
empty caches, and then take turns. Only the environment tells the two compiled runs apart.
"""

import argparse
import json
import multiprocessing
import os
import random
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from benchmarking.jobs import LLAMA_8L, row_lengths
from benchmarking.problem import DEVICE
from benchmarking.workloads import Model
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

BACKENDS = ("eager", "inductor", "fusionbackend")
_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FUSIONBACKEND_CACHE_DIR")
_BATCH, _ACCUMULATED, _WARM_UP = 8, 4, 3
_PADDING = {"input_ids": 0, "attention_mask": 0, "labels": -100}


def examples(count: int, longest: int, words: int) -> list[dict[str, Tensor]]:
    """Each token mostly follows from the one before, which can be learned. A prompt has no labels."""
    generator, rows = torch.Generator().manual_seed(0), []
    for length in row_lengths(random.Random(0), count, longest):
        steps = torch.randint(words, (length,), generator=generator)
        ids = steps.where(torch.rand(length, generator=generator) < 0.1, 1).cumsum(0) % words
        labels = ids.masked_fill(torch.arange(length) < 0.4 * length, -100)
        rows.append({"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels})
    return rows


def padded(rows: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: pad_sequence([row[name] for row in rows], True, fill) for name, fill in _PADDING.items()}


class Stopwatch(transformers.TrainerCallback):
    def __init__(self, all_warm: Any, turn: Any) -> None:
        self._all_warm, self._turn, self._started = all_warm, turn, time.perf_counter()
        self.figures: dict[str, Any] = {}

    def _lap(self) -> float:
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        started, self._started = self._started, time.perf_counter()
        return self._started - started

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == _WARM_UP:
            self.figures["warm_up_s"] = self._lap()
            torch.cuda.empty_cache()
            self._all_warm.wait()
            self._turn.acquire()
            self._lap()
        elif state.global_step == state.max_steps:
            self.figures["step_ms"] = 1e3 * self._lap() / (state.max_steps - _WARM_UP)
            self.figures["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
            self.figures["reserved_gib"] = torch.cuda.max_memory_reserved() / 2**30
            torch.cuda.empty_cache()
            self._turn.release()


def fine_tune(backend: str, arguments: argparse.Namespace, folder: Path, all_warm: Any, turn: Any) -> None:
    torch.manual_seed(0)
    model, _ = Model("llama", LLAMA_8L, 1, 8).build(arguments.tiny)
    rows = examples(arguments.steps * _ACCUMULATED * _BATCH, *((32, 64) if arguments.tiny else (1024, 2048)))
    settings = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=_BATCH,
        gradient_accumulation_steps=_ACCUMULATED,
        max_steps=arguments.steps,
        learning_rate=2e-4,
        logging_steps=1,
        save_strategy="no",
        torch_compile=backend != "eager",
    )
    stopwatch = Stopwatch(all_warm, turn)
    trainer = transformers.Trainer(model, settings, padded, rows, callbacks=[stopwatch])
    trainer.remove_callback(transformers.ProgressCallback)
    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    (folder / "row.json").write_text(json.dumps({"backend": backend, **stopwatch.figures, "losses": losses}))


def run_all(arguments: argparse.Namespace, scratch: Path) -> list[dict[str, Any]]:
    context, processes = multiprocessing.get_context("spawn"), []
    all_warm, turn = context.Barrier(len(arguments.backends), timeout=arguments.deadline), context.Lock()
    for backend in arguments.backends:
        variables = {name: str(scratch / backend / name) for name in _CACHES}
        with mock.patch.dict(os.environ, variables, FUSIONBACKEND=str(int(backend == "fusionbackend"))):
            given = (backend, arguments, scratch / backend, all_warm, turn)
            processes.append(context.Process(target=fine_tune, args=given))
            processes[-1].start()
    for backend, process in zip(arguments.backends, processes):
        process.join(2 * arguments.deadline)
        if process.exitcode != 0:
            for each in processes:
                each.kill()
            raise SystemExit(f"the run under {backend} failed, or ran out of time")
    return [json.loads((scratch / backend / "row.json").read_text()) for backend in arguments.backends]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument(
        "--steps", type=int, default=33, help=f"optimizer steps, {_WARM_UP} of them to warm up"
    )
    parser.add_argument("--deadline", type=int, default=300, help="seconds allowed for compiling")
    parser.add_argument(
        "--tiny", action="store_true", help="shrink the work, to try the script without a GPU"
    )
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    arguments = parser.parse_args()
    if arguments.steps <= _WARM_UP:
        parser.error(f"--steps must be more than {_WARM_UP}")
    if DEVICE != "cuda" and not arguments.tiny:
        parser.error("it needs a CUDA GPU; pass --tiny to try the script on the CPU")
    with tempfile.TemporaryDirectory() as scratch:
        rows = run_all(arguments, Path(scratch))
    for row in rows:
        gap = max(abs(ours - first) for ours, first in zip(row["losses"], rows[0]["losses"], strict=True))
        print(
            f"{row['backend']:<14}{row['step_ms']:7.1f} ms a step, {row['warm_up_s']:.0f} s to warm up,"
            f" peak {row['peak_gib']:.1f} GiB, reserved {row['reserved_gib']:.1f},"
            f" loss {row['losses'][0]:.3f} to {row['losses'][-1]:.3f},"
            f" at most {gap:.3f} from {rows[0]['backend']}'s"
        )
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
