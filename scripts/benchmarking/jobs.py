"""Training as people run it: ragged batches, packing, experts, their own losses, the optimizer."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarking import nanogpt, twins
from benchmarking.problem import DEVICE, Problem
from benchmarking.stateful import AdamW, Decode
from benchmarking.workloads import LLAMA_1B, WORKLOADS, Model, decoder


@dataclass(frozen=True)
class Job:
    # Takes whether to be tiny.
    problem: Callable[[bool], Problem]
    packages: tuple[str, ...] = ()
    # The backends that run only where they are named here.
    peers: tuple[str, ...] = ()
    # How many are timed in a round.
    steps: int = 8


_NO_CACHE = {"use_cache": False}
LLAMA_8L = decoder(2048, 8192, 8, 32, 8, 128256, tied=True) | _NO_CACHE
_LLAMA_8B = Model("llama", decoder(4096, 14336, 4, 32, 8, 32000, tied=False) | _NO_CACHE, 2, 4096)
_MOE = _NO_CACHE | {
    "hidden_size": 2048,
    "num_hidden_layers": 3,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "vocab_size": 32000,
    "norm_topk_prob": True,
    "output_router_logits": True,
}
_GEMMA = _NO_CACHE | {
    "num_hidden_layers": 4,
    "intermediate_size": 9216,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "vocab_size": 32000,
    "sliding_window": 2048,
}


def row_lengths(rng: random.Random, count: int, longest: int) -> list[int]:
    """Log-normal, as the lengths of instruction data are."""
    drawn = (int(rng.lognormvariate(0, 0.6) * longest / 3) for _ in range(count))
    return [max(longest // 32, min(longest, length)) for length in drawn]


def _positions(tokens: int, longest: int) -> Tensor:
    """Each token's position within its document."""
    lengths = row_lengths(random.Random(0), 256, longest)
    return torch.cat([torch.arange(length) for length in lengths])[:tokens].to(DEVICE)


def _sft(tiny: bool, lora: bool = False, checkpointing: bool = False, loss_only: bool = False) -> Problem:
    """Four micro-batches, each padded to its longest row. The first 40% of a row has no labels."""
    model, _ = Model("llama", LLAMA_8L, 1, 8, checkpointing=checkpointing).build(tiny)
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    rng, batches = random.Random(0), []
    for _ in range(4):
        lengths = torch.tensor(row_lengths(rng, 8, 32 if tiny else 1024), device=DEVICE)[:, None]
        places = torch.arange(int(lengths.max()), device=DEVICE)
        ids = torch.randint(model.config.vocab_size, (8, len(places)), device=DEVICE)
        labels = ids.masked_fill((places >= lengths) | (places < 0.4 * lengths), -100)
        batches.append({"input_ids": ids, "attention_mask": (places < lengths).long(), "labels": labels})
    return Problem(model, batches, loss_only=loss_only)


def _packed(tiny: bool) -> Problem:
    """Documents in one row, told apart by `position_ids`, as from TRL's padding-free collator."""
    model, batch = Model("llama", LLAMA_8L, 1, 8192).build(tiny)
    ids = batch["input_ids"]
    positions = _positions(ids.shape[1], 8 if tiny else 2048).expand_as(ids)
    labels = ids.masked_fill(positions == 0, -100)
    return Problem(model, [batch | {"position_ids": positions, "labels": labels}])


def _softcap(tiny: bool) -> Problem:
    """Gemma 2 with attention written out, since SDPA leaves out its soft cap."""
    model, batch = Model("gemma2", _GEMMA, 1, 4096).build(tiny)
    model.set_attn_implementation("eager")
    return Problem(model, [batch])


class _PolicyLoss(nn.Module):
    """A clipped policy gradient over the log-probabilities of the chosen tokens."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, old: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
        logits = self.model(input_ids=ids).logits[:, :-1].float() / 0.7
        ratio = (logits.log_softmax(-1).gather(-1, ids[:, 1:, None]).squeeze(-1) - old).exp()
        gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        return -(gain * mask).sum() / mask.sum()


def _grpo(tiny: bool) -> Problem:
    config = decoder(1536, 8960, 4, 12, 2, 151936, tied=True) | _NO_CACHE
    model, batch = Model("qwen2", config, 8, 1024).build(tiny)
    ids = batch["input_ids"]
    old = torch.full(ids[:, 1:].shape, -5.0 if tiny else -12.5, device=DEVICE)
    mask = (torch.arange(old.shape[1], device=DEVICE) >= old.shape[1] // 4).expand_as(old).float()
    advantages = torch.randn(len(ids), 1, device=DEVICE)
    return Problem(_PolicyLoss(model), [{"ids": ids, "old": old, "advantages": advantages, "mask": mask}])


def _nanogpt(tiny: bool, flex: bool = False) -> Problem:
    width, head, depth, vocab = (32, 16, 1, 128) if tiny else (768, 128, 12, 50304)
    tokens, row, longest = (128, 32, 32) if tiny else (16384, 1024, 2048)
    document = (_positions(tokens, longest) == 0).cumsum(0)
    length, attend = (tokens, nanogpt.flex_within(document)) if flex else (row, nanogpt.causal)
    with torch.device(DEVICE):
        model = nanogpt.NanoGPT(width, head, depth, vocab, length, attend)
        ids = torch.randint(vocab, (tokens // length, length))
    reference = None
    if flex:
        # FlexAttention has no backward on the CPU.
        reference = twins.of(model.requires_grad_(DEVICE != "cpu"))
        reference.attend = nanogpt.one_by_one(document)
    return Problem(model, [{"ids": ids, "targets": ids.roll(-1)}], reference=reference)


class _SmoothedLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.model(images), labels, label_smoothing=0.1)


def _classifier(name: str, tiny_sizes: dict[str, Any], tiny: bool) -> Problem:
    import timm

    model = timm.create_model(name, **(tiny_sizes if tiny else {}))
    model = model.to(DEVICE, memory_format=torch.channels_last).train()
    images = torch.randn((4, 3, 64, 64) if tiny else (128, 3, 224, 224), device=DEVICE)
    batch = {
        "images": images.contiguous(memory_format=torch.channels_last),
        "labels": torch.randint(1000, (len(images),), device=DEVICE),
    }
    return Problem(_SmoothedLoss(model), [batch], mixed=True)


def _adamw(tiny: bool) -> Problem:
    """Over GPT-2's 148 float32 tensors."""
    return AdamW(list(Model("gpt2", {}, 1, 8, mixed=True).build(tiny)[0].parameters()))


def _decode(tiny: bool, batch: int = 1) -> Problem:
    model = Model("llama", LLAMA_1B, 1, 8).build(tiny)[0].eval().requires_grad_(False)
    filled = 16 if tiny else 1024
    return Decode(model, torch.randint(model.config.vocab_size, (batch, filled), device=DEVICE), 2 * filled)


def _by_layer(tiny: bool, cache: bool = True) -> Problem:
    """With its cache, each layer is a graph of its own, up to Dynamo's limit of eight."""
    problem = WORKLOADS["llama-1b-padded"].problem(tiny)
    model: Any = problem.function
    model.config.use_cache = cache
    return replace(problem, by_layer=True)


def _converted_by_torchao(tiny: bool) -> Problem:
    model, batch = _LLAMA_8B.build(tiny)
    return Problem(twins.in_float8(model), [batch], reference=model)


_TINY_CONVNEXT = {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 16)}
_TINY_RESNET = {"layers": (1, 1, 1, 1), "channels": (8, 8, 8, 8)}

JOBS = {
    "sft": Job(_sft, steps=4),
    "sft-loss": Job(partial(_sft, loss_only=True), steps=4),
    "sft-ckpt": Job(partial(_sft, checkpointing=True), steps=4),
    "sft-lora": Job(partial(_sft, lora=True), packages=("peft",), steps=4),
    "packed": Job(_packed, peers=("inductor-flex",)),
    "moe": Job(Model("qwen3_moe", _MOE, 4, 2048).problem),
    "softcap": Job(_softcap),
    "grpo": Job(_grpo),
    "nanogpt": Job(_nanogpt),
    "nanogpt-flex": Job(partial(_nanogpt, flex=True)),
    "llama-1b-padded-layers": Job(_by_layer),
    "llama-1b-no-cache-layers": Job(partial(_by_layer, cache=False)),
    "llama-8b-4l": Job(_LLAMA_8B.problem, peers=("inductor-torchao",)),
    "llama-8b-4l-torchao": Job(_converted_by_torchao, packages=("torchao",)),
    "convnext": Job(partial(_classifier, "convnext_tiny", _TINY_CONVNEXT), packages=("timm",)),
    "resnet": Job(partial(_classifier, "resnet50", _TINY_RESNET), packages=("timm",)),
    "adamw": Job(_adamw, steps=100),
    "decode": Job(_decode, steps=100),
    "decode-8": Job(partial(_decode, batch=8), steps=100),
}
