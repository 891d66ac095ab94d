"""Small models of each family that must compile whole, batches for them, and their results."""

import copy

import torch
import transformers
from torch.utils.checkpoint import checkpoint

SMALL = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1, "vocab_size": 67}
ENCODER = SMALL | {"intermediate_size": 48}
DECODER = ENCODER | {
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# One layer with a window and one without.
ALTERNATING = DECODER | {
    "num_hidden_layers": 2,
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
}
WHISPER = {
    **{
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 48))
    },
    **{f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")},
    "d_model": 32,
    "vocab_size": 67,
    "num_mel_bins": 8,
    "max_source_positions": 10,
}
T5 = {
    "d_model": 32,
    "d_kv": 8,
    "d_ff": 48,
    "num_layers": 1,
    "num_heads": 4,
    "vocab_size": 67,
    "decoder_start_token_id": 0,
}
RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "num_labels": 5}

FAMILIES = {
    "qwen2": ("CausalLM", DECODER),
    "qwen3": ("CausalLM", DECODER),
    "llama": ("CausalLM", DECODER),
    "mistral": ("CausalLM", DECODER | {"sliding_window": 5}),
    "gemma2": ("CausalLM", ALTERNATING),
    "gemma3_text": ("CausalLM", ALTERNATING),
    "phi3": ("CausalLM", DECODER),
    "falcon": ("CausalLM", SMALL),
    "gpt2": ("CausalLM", SMALL | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)),
    "bert": ("MaskedLM", ENCODER | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}),
    "t5": ("Seq2SeqLM", T5 | {"dropout_rate": 0.0}),
    "vit": ("ImageClassification", ENCODER | {"image_size": 16, "patch_size": 4, "num_labels": 5}),
    "whisper": ("SpeechSeq2Seq", WHISPER),
    "resnet": ("ImageClassification", RESNET),
    "lora": ("CausalLM", DECODER),
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
DEEPSEEK = {
    **{key: value for key, value in DECODER.items() if key not in ("head_dim", "num_key_value_heads")},
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "n_routed_experts"), 8),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "moe_intermediate_size"), 16),
    "num_key_value_heads": 4,
    "first_k_dense_replace": 0,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 2,
}
IMAGE_TOKEN, PATCHES = 2, 4
LLAVA = {
    "text_config": DECODER | {"model_type": "llama"},
    "vision_config": ENCODER | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4},
    "vision_feature_layer": -1,
    "image_token_index": IMAGE_TOKEN,
}
WAV2VEC2 = {
    **ENCODER,
    **{f"{part}_dropout": 0.0 for part in ("hidden", "activation", "attention", "feat_proj", "final")},
    "conv_dim": (16, 16),
    "conv_stride": (3, 2),
    "conv_kernel": (6, 3),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "layerdrop": 0.0,
    "mask_time_prob": 0.0,
    "classifier_proj_size": 16,
    "num_labels": 5,
}
# They route, scatter or pool by positions that are data, or bring an `autograd.Function`.
ROUTING_FAMILIES = {
    "mixtral": ("CausalLM", DECODER | EXPERTS),
    "qwen3_moe": ("CausalLM", DECODER | EXPERTS | {"moe_intermediate_size": 16, "norm_topk_prob": True}),
    "gpt_oss": ("CausalLM", DECODER | EXPERTS | {"sliding_window": 5}),
    "deepseek_v3": ("CausalLM", DEEPSEEK),
    "llava": ("ImageTextToText", LLAVA),
    "bloom": ("CausalLM", SMALL),
    "wav2vec2": ("AudioClassification", WAV2VEC2),
}


def build(family, device, **changes):
    head, settings = (FAMILIES | ROUTING_FAMILIES)[family]
    settings = copy.deepcopy(settings | changes)
    config = transformers.AutoConfig.for_model("llama" if family == "lora" else family, **settings)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    if family == "lora":
        import peft

        adapters = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, adapters)
    if family == "llava":  # The language model reads the features before this norm.
        model.model.vision_tower.post_layernorm.requires_grad_(False)
    if family == "resnet":
        model.to(memory_format=torch.channels_last)
    return model.to(device).train()


class Checkpointed(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)


def checkpoint_layers(model):
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    else:
        stages = model.base_model.encoder.stages
        for position, stage in enumerate(stages):
            stages[position] = Checkpointed(stage)


def batch(family, device, rows, length, padded):
    if family in ("vit", "resnet"):
        side = 16 if family == "vit" else length + 12
        layout = torch.channels_last if family == "resnet" else torch.contiguous_format
        pixels = torch.randn(rows, 3, side, side).to(device, memory_format=layout)
        return {"pixel_values": pixels, "labels": torch.randint(5, (rows,)).to(device)}
    ids = torch.randint(3, 67, (rows, length)).to(device)
    mask = (torch.arange(length) < torch.linspace(length, length // 2, rows)[:, None]).to(device)
    labels = ids.masked_fill(~mask, -100) if padded else ids
    if family == "wav2vec2":
        heard = mask.repeat_interleave(8, 1)
        inputs = {"input_values": torch.randn(heard.shape).to(device), "labels": ids[:, 0] % 5}
        return inputs | ({"attention_mask": heard.long()} if padded else {})
    if family == "whisper":
        inputs = {"input_features": torch.randn(rows, 8, 20).to(device), "labels": labels}
        return inputs | ({"decoder_attention_mask": mask.long()} if padded else {})
    inputs = {"input_ids": ids, "labels": labels}
    if family == "llava":
        ids[:, 1 : 1 + PATCHES] = IMAGE_TOKEN
        inputs["pixel_values"] = torch.randn(rows, 3, 8, 8).to(device)
    return inputs | ({"attention_mask": mask.long()} if padded else {})


def results(call, model, inputs, loss=False):
    """The logits, each gradient under its parameter's name, and the loss if asked for."""
    output = call(**inputs)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    gradients = torch.autograd.grad(output.loss, list(trained.values()))
    return {"logits": output.logits, **dict(zip(trained, gradients))} | (
        {"loss": output.loss} if loss else {}
    )


def exact_results(model, inputs):
    wide = copy.deepcopy(model).double()
    floats = {name: x.double() for name, x in inputs.items() if torch.is_tensor(x) and x.is_floating_point()}
    return results(wide, wide, inputs | floats)
