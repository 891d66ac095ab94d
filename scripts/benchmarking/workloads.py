"""Dense models and single kernels."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarking import twins
from benchmarking.problem import DEVICE, Arguments, Function, Problem, VaryingLengths


@dataclass(frozen=True)
class Model:
    """A Hugging Face model. A step is one forward, and one backward from the loss."""

    kind: str
    config: dict[str, Any]
    batch: int
    length: int
    head: str = "AutoModelForCausalLM"
    # Float32 weights under bfloat16 autocast, with dropout, as opposed to plain bfloat16.
    mixed: bool = False
    mask: str | None = None
    # The compiled function returns the loss and no logits.
    loss_only: bool = False
    checkpointing: bool = False
    # Timed steps have lengths from an eighth of `length` up to all of it.
    dynamic: bool = False
    # Only LoRA adapters of this rank are trained.
    lora_rank: int = 0
    # Every backend gets the model with Liger's Triton kernels in it.
    liger: bool = False

    @property
    def packages(self) -> tuple[str, ...]:
        return ("peft",) * bool(self.lora_rank) + ("liger_kernel",) * self.liger

    @property
    def peers(self) -> tuple[str, ...]:
        return ("liger",) if self.kind in ("qwen2", "llama") and not self.liger else ()

    def problem(self, tiny: bool) -> Problem:
        model, batch = self.build(tiny)
        if self.liger:
            return Problem(twins.with_traceable_liger(model), [batch], reference=model)
        kind = VaryingLengths if self.dynamic else Problem
        return kind(model, [batch], mixed=self.mixed, dropout=self.mixed, loss_only=self.loss_only)

    def build(self, tiny: bool) -> tuple[Any, Arguments]:
        import transformers

        batch, length = (2, 16) if tiny else (self.batch, self.length)
        config = transformers.AutoConfig.for_model(self.kind, **self.config)
        if tiny:
            config = transformers.AutoConfig.for_model(self.kind, **_shrunk(self.config))
        dtype = torch.float32 if self.mixed else torch.bfloat16
        with torch.device(DEVICE):
            model = getattr(transformers, self.head).from_config(config, dtype=dtype).train()
            if self.checkpointing:
                model.gradient_checkpointing_enable({"use_reentrant": False})
                model.config.use_cache = False
            if self.lora_rank:
                model = _with_adapters(model, self.lora_rank)
            if self.head.endswith("ImageClassification"):
                return _with_images(model, batch, getattr(config, "image_size", length))
            ids = torch.randint(config.vocab_size, (batch, length))
            if self.mask is None:
                return model, {"input_ids": ids, "labels": ids}
            lengths = torch.linspace(length, length // 2 if self.mask == "padded" else length, batch).long()
            mask = torch.arange(length) < lengths[:, None]
        return model, {
            "input_ids": ids,
            "attention_mask": mask.long(),
            "labels": ids.masked_fill(~mask, -100),
        }


def _with_adapters(model: Any, rank: int) -> Any:
    import peft

    adapters = peft.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, adapters)


def _with_images(model: Any, batch: int, side: int) -> tuple[Any, Arguments]:
    pixels = torch.randn(batch, 3, side, side).to(memory_format=torch.channels_last)
    labels = torch.randint(model.config.num_labels, (batch,))
    return model.to(memory_format=torch.channels_last), {"pixel_values": pixels, "labels": labels}


def _shrunk(config: dict[str, Any]) -> dict[str, Any]:
    sizes = {"intermediate_size": 96, "num_key_value_heads": 2, "num_kv_heads": 2, "head_dim": 16}
    sizes |= {"sliding_window": 8, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    small = {"num_hidden_layers": 1, "vocab_size": 128, "hidden_size": 64, "num_attention_heads": 4}
    return config | {key: size for key, size in sizes.items() if key in config} | small


@dataclass(frozen=True)
class Kernel:
    """A function of random tensors. A step is one forward, and one backward from fixed random cotangents."""

    function: Function
    shapes: dict[str, tuple[int, ...]]
    # The arguments that need no gradient, with their dtypes. An int64 one holds class labels.
    constants: dict[str, torch.dtype]
    packages: tuple[str, ...] = ()
    peers: tuple[str, ...] = ()

    def problem(self, tiny: bool) -> Problem:
        function, arguments = self.build(tiny)
        with torch.no_grad():
            outputs = function(**arguments)
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs
        return Problem(function, [arguments], cotangents=[torch.randn_like(output) for output in outputs])

    def build(self, tiny: bool) -> tuple[Function, Arguments]:
        arguments: Arguments = {}
        for name, shape in self.shapes.items():
            shape = tuple(min(size, 64) for size in shape) if tiny else shape
            dtype = self.constants.get(name, torch.bfloat16)
            if dtype is torch.int64:
                arguments[name] = torch.randint(arguments["logits"].shape[-1], shape, device=DEVICE)
            else:
                needs_grad = name not in self.constants
                arguments[name] = torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=needs_grad)
        return self.function, arguments


def causal_softmax(x: Tensor) -> Tensor:
    i = torch.arange(x.shape[-1], device=x.device)
    return torch.where(i[:, None] >= i, x, float("-inf")).float().softmax(-1).to(x.dtype)


def rope_gqa(freqs: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    emb = torch.cat([freqs.transpose(1, 2)] * 2, -1)
    cos, sin = emb.cos().to(q.dtype)[:, None], emb.sin().to(q.dtype)[:, None]
    q, k, v = (t.unflatten(-1, (-1, 64)).transpose(1, 2) for t in (q, k, v))
    q, k = (t * cos + torch.cat([-t[..., 32:], t[..., :32]], -1) * sin for t in (q, k))
    k, v = (t[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2) for t in (k, v))
    return q, k, v


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    h = x + residual
    f = h.float()
    return h, weight * (f * torch.rsqrt(f.pow(2).mean(-1, keepdim=True) + 1e-6)).to(h.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels)


def decoder(
    hidden: int, mlp: int, layers: int, heads: int, kv: int, vocab: int, tied: bool
) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv,
        "vocab_size": vocab,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 32768,
    }


LLAMA_1B = decoder(2048, 8192, 16, 32, 8, 128256, tied=True)
_QWEN_7B = decoder(3584, 18944, 4, 28, 4, 152064, tied=False)
_FALCON = {
    "hidden_size": 8192,
    "num_hidden_layers": 2,
    "num_attention_heads": 128,
    "num_kv_heads": 8,
    "new_decoder_architecture": True,
    "vocab_size": 65024,
}

WORKLOADS: dict[str, Model | Kernel] = {
    "qwen2.5-7b-4l": Model("qwen2", _QWEN_7B, 1, 4096),
    "qwen2-1.5b": Model("qwen2", decoder(1536, 8960, 28, 12, 2, 151936, tied=True), 1, 1024),
    "llama-1b-padded": Model("llama", LLAMA_1B, 2, 2048, mask="padded"),
    "falcon-40b-2l": Model("falcon", _FALCON, 1, 2048),
    "gpt2": Model("gpt2", {}, 8, 1024, mixed=True),
    "bert": Model("bert", {}, 16, 512, head="AutoModelForMaskedLM", mixed=True, mask="padded"),
    "k-softmax": Kernel(causal_softmax, {"x": (2, 16, 4096, 4096)}, {"x": torch.bfloat16}),
    "k-rope": Kernel(
        rope_gqa,
        {"freqs": (1, 32, 2048), "q": (8, 2048, 2048), "k": (8, 2048, 512), "v": (8, 2048, 512)},
        {"freqs": torch.float32},
    ),
    "k-rmsnorm": Kernel(add_rms_norm, {"x": (16384, 3584), "residual": (16384, 3584), "weight": (3584,)}, {}),
    "k-swiglu": Kernel(swiglu, {"gate": (4096, 18944), "up": (4096, 18944)}, {}),
    "k-xent": Kernel(cross_entropy, {"logits": (4096, 152064), "labels": (4096,)}, {"labels": torch.int64}),
}
# Run only when asked for by name.
VARIANTS: dict[str, Model | Kernel] = {
    "qwen2.5-7b-4l-masked": Model("qwen2", _QWEN_7B, 1, 4096, mask="ones"),
    "qwen2.5-7b-4l-loss": Model("qwen2", _QWEN_7B, 1, 4096, loss_only=True),
    "qwen2.5-7b-4l-ckpt": Model("qwen2", _QWEN_7B, 1, 4096, checkpointing=True),
    "qwen2.5-7b-4l-liger": Model("qwen2", _QWEN_7B, 1, 4096, liger=True),
    "llama-4l-dynamic": Model(
        "llama", decoder(2048, 8192, 4, 32, 8, 128256, tied=True), 4, 2048, dynamic=True
    ),
    "qwen3-1.7b-6l": Model("qwen3", decoder(2048, 6144, 6, 16, 8, 151936, tied=True), 2, 2048),
    "gemma3-1b-6l": Model(
        "gemma3_text", decoder(1152, 6912, 6, 4, 1, 262144, tied=True) | {"sliding_window": 512}, 2, 2048
    ),
    "llama-4l-lora": Model("llama", decoder(2048, 8192, 4, 32, 8, 32000, tied=False), 2, 2048, lora_rank=16),
    "t5-small": Model(
        "t5", {"decoder_start_token_id": 0}, 16, 512, "AutoModelForSeq2SeqLM", mixed=True, mask="padded"
    ),
    "vit-base": Model("vit", {"num_labels": 1000}, 64, 224, "AutoModelForImageClassification", mixed=True),
    "resnet-50": Model(
        "resnet", {"num_labels": 1000}, 64, 224, "AutoModelForImageClassification", mixed=True
    ),
    **{
        f"qwen2-{layers}l": Model("qwen2", decoder(512, 1408, layers, 8, 2, 32000, tied=True), 1, 512)
        for layers in (8, 80)
    },
}
