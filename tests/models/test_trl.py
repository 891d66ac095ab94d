"""FUSIONBACKEND=1 on a TRL script with TRL's defaults, which include bfloat16 and gradient checkpointing."""

import json
import random
from pathlib import Path

import pytest
from harness import run_python

import fusionbackend

pytestmark = pytest.mark.trl

LAYERS, STEPS = 2, 12
# The largest relative error of one rounding to bfloat16.
EPSILON = 2**-8
WORDS = [f"w{number}" for number in range(125)]
SCRIPT = f"""
import json, sys
import datasets, peft, torch, transformers, trl

method, tuning, mode = sys.argv[1:]
transformers.set_seed(0)
settings = getattr(trl, method + "Config")(
    output_dir=mode,
    per_device_train_batch_size=2,
    max_steps={STEPS},
    logging_steps=1,
    report_to=[],
    use_cpu=not torch.cuda.is_available(),
    torch_compile=mode == "compiled",
)
trainer = getattr(trl, method + "Trainer")(
    model="model",
    args=settings,
    train_dataset=datasets.Dataset.from_list(json.load(open("rows.json"))),
    processing_class=transformers.PreTrainedTokenizerFast.from_pretrained("model"),
    peft_config=peft.LoraConfig(task_type="CAUSAL_LM") if tuning == "lora" else None,
)
trainer.train()
trainer.save_state()
"""
# No report tells of code that Dynamo left alone, so this runs the script and notes what ran in eager.
WATCHER = """
import collections, json, runpy, sys
import torch, transformers
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen2 import modeling_qwen2 as qwen2

seen = {"lengths": [], "trained in eager": collections.Counter(), "scored in eager": collections.Counter()}

def watch(kind):
    forward = kind.forward
    def watched(self, *args, **kwargs):
        if not torch.compiler.is_compiling():
            seen["trained in eager" if torch.is_grad_enabled() else "scored in eager"][kind.__name__] += 1
        return forward(self, *args, **kwargs)
    kind.forward = watched

for module, family in ((llama, "Llama"), (qwen2, "Qwen2")):
    for part in ("DecoderLayer", "Attention", "MLP"):
        watch(getattr(module, family + part))

def training_step(self, model, inputs, *rest, step=transformers.Trainer.training_step):
    seen["lengths"].append(inputs["input_ids"].shape[1])
    seen["defaults"] = [self.args.bf16, self.model.is_gradient_checkpointing]
    return step(self, model, inputs, *rest)

transformers.Trainer.training_step = training_step
runpy.run_path("train.py", run_name="__main__")
json.dump(seen, open(sys.argv[-1] + "/seen.json", "w"))
"""


def save_model(family, folder):
    import tokenizers
    import transformers

    vocabulary = {word: index for index, word in enumerate(["<pad>", "<eos>", "<unk>", *WORDS])}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>"
    )
    tokenizer.save_pretrained(folder)
    config = getattr(transformers, f"{family}Config")(
        hidden_size=64,
        intermediate_size=96,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_hidden_layers=LAYERS,
        vocab_size=len(vocabulary),
        pad_token_id=0,
        eos_token_id=1,
        # With the usual 0.02, so small a model's loss would hardly depend on its layers.
        initializer_range=0.1,
    )
    getattr(transformers, f"{family}ForCausalLM")(config).save_pretrained(folder)


def rows_for(method):
    """On some GPUs TRL pads to multiples of 128, so the lengths span several of those."""
    generator = random.Random(0)

    def text(shortest, longest):
        return "".join(
            f" {word}" for word in generator.choices(WORDS, k=generator.randint(shortest, longest))
        )

    answers = ["completion"] if method == "SFT" else ["chosen", "rejected"]
    # A batch is as long as its longest row, so short rows have to be common.
    limits = [5 + row**2 for row in range(2 * STEPS)]
    return [{"prompt": text(limit, limit + 9)} | {key: text(4, 16) for key in answers} for limit in limits]


def train(folder, method, tuning, mode, **variables):
    # Offline, TRL also sends no telemetry.
    run_python("watch.py", method, tuning, mode, cwd=folder, HF_HUB_OFFLINE="1", **variables)
    history = json.loads((folder / mode / "trainer_state.json").read_text())["log_history"]
    curves = {key: [row[key] for row in history if key in row] for key in history[0]}
    return json.loads((folder / mode / "seen.json").read_text()) | curves


def is_in_trls_head(fallback):
    """TRL scores tokens with its own `autograd.Function`, and on a GPU with a mask and a Triton kernel."""
    return "trl" in Path(fallback.file).parts[-3:] and ".layers" not in fallback.module


@pytest.mark.parametrize(
    ("method", "tuning", "family"),
    [("SFT", "full", "Qwen2"), ("SFT", "lora", "Llama"), ("DPO", "full", "Llama"), ("DPO", "lora", "Qwen2")],
)
def test_the_decoder_layers_compile_and_train_as_in_eager(tmp_path, method, tuning, family):
    save_model(family, tmp_path / "model")
    for name, text in (
        ("train.py", SCRIPT),
        ("watch.py", WATCHER),
        ("rows.json", json.dumps(rows_for(method))),
    ):
        (tmp_path / name).write_text(text)
    want = train(tmp_path, method, tuning, "eager")
    got = train(tmp_path, method, tuning, "compiled", FUSIONBACKEND="1", FUSIONBACKEND_REPORT="report.json")
    report = fusionbackend.Report.load(tmp_path / "report.json")

    assert got["defaults"] == [True, True]
    assert got["lengths"] == want["lengths"] and len({-length // 128 for length in got["lengths"]}) >= 4

    # The eager run shows that the watcher sees all three parts of each layer.
    assert [calls >= LAYERS * STEPS for calls in want["trained in eager"].values()] == [True] * 3
    assert got["trained in eager"] == {}
    # With LoRA, DPO's reference is the model without its adapters, and TRL calls that one uncompiled.
    assert got["scored in eager"] == (want["scored in eager"] if (method, tuning) == ("DPO", "lora") else {})

    assert [str(each) for each in report.fallbacks if not is_in_trls_head(each)] == []
    passes = [each for graph in report.graphs for subgraph in graph.subgraphs for each in subgraph.passes]
    assert [str(failure) for each in passes for failure in each.failures] == []
    primitives = {name for each in passes for region in each.regions for name in region.primitives}
    assert {"attention", "attention_backward"} <= primitives

    # At DPO's learning rate the loss stays near log 2, so the log-probabilities and gradients say more.
    assert len(got["loss"]) == STEPS
    for key in ["loss", *["logps/chosen", "logps/rejected"] * (method == "DPO")]:
        assert got[key] == pytest.approx(want[key], rel=EPSILON, abs=2 * EPSILON), key
    assert got["grad_norm"] == pytest.approx(want["grad_norm"], rel=4 * EPSILON)
