"""FUSIONBACKEND=1, on scripts that never name the backend."""

import json

import pytest
import torch
from harness import needs, run_python

import fusionbackend
from fusionbackend import OptionError, autoload

MODEL = """
import torch, transformers
config = transformers.Qwen2Config(
    hidden_size=32, intermediate_size=48, num_attention_heads=4, num_key_value_heads=2, num_hidden_layers=1,
    vocab_size=67,
)
model, ids = transformers.Qwen2ForCausalLM(config), torch.randint(67, (8, 12))
"""
SCRIPTS = {
    "plain": """
model, optimizer = torch.compile(model), torch.optim.AdamW(model.parameters())
for batch in ids.split(2):
    model(input_ids=batch, labels=batch).loss.backward()
    optimizer.step()
""",
    "trainer": """
settings = transformers.TrainingArguments(
    "out", torch_compile=True, per_device_train_batch_size=2, max_steps=3, save_strategy="no", report_to=[]
)
rows = [{"input_ids": row, "labels": row} for row in ids]
transformers.Trainer(model, settings, train_dataset=rows).train()
""",
}


@pytest.mark.parametrize("script", ["plain", pytest.param("trainer", marks=needs("accelerate"))])
def test_an_unedited_script_runs_through_the_backend(tmp_path, script):
    text = run_python(
        "-c", MODEL + SCRIPTS[script], cwd=tmp_path, FUSIONBACKEND="1", FUSIONBACKEND_REPORT="report.json"
    )
    assert text.count("fusionbackend is active") == 1
    graphs = json.loads((tmp_path / "report.json").read_text())["graphs"]
    assert "backward" in {
        each["name"] for graph in graphs for s in graph["subgraphs"] for each in s["passes"]
    }


@pytest.fixture
def switch(monkeypatch):
    def set_to(value):
        monkeypatch.setenv("FUSIONBACKEND", value)
        monkeypatch.setattr(torch, "compile", torch.compile)
        autoload.activate()

    return set_to


@pytest.mark.parametrize(
    "compile",
    [
        lambda f: torch.compile(f),
        lambda f: torch.compile(dynamic=True)(f),
        lambda f: torch.compiler.compile(f, backend="inductor", mode="reduce-overhead"),
        lambda f: torch.compile(f, options={"triton.cudagraphs": True, "strict": True}),
    ],
)
def test_default_and_inductor_calls_are_sent_here(switch, compile):
    switch(" On ")
    assert compile(lambda x: x * 2)(torch.ones(2)).tolist() == [2, 2]
    assert len(fusionbackend.reports()) == 1


def test_other_backends_are_left_alone(switch):
    switch("1")
    torch.compile(lambda x: x * 2, backend="eager")(torch.ones(2))
    assert not fusionbackend.reports()


@pytest.mark.parametrize("value", ["", "0", "False"])
def test_nothing_changes_while_it_is_off(switch, monkeypatch, value):
    monkeypatch.setattr(torch, "compile", lambda model, **settings: settings)
    switch(value)
    assert torch.compile(abs, mode="default") == {"mode": "default"}


def test_a_bad_value_is_named(switch):
    switch("please")
    with pytest.raises(OptionError, match="FUSIONBACKEND='please': expected one of 1, true"):
        torch.compile(abs)


@pytest.mark.gpu
def test_generate_compiles_its_decoding_step_here(switch):
    import zoo

    model, prompt = (
        zoo.build("llama", "cuda", initializer_range=0.5).eval(),
        torch.randint(3, 67, (2, 5)).cuda(),
    )
    settings = {
        "max_new_tokens": 12,
        "min_new_tokens": 12,
        "cache_implementation": "static",
        "do_sample": False,
    }
    want = model.generate(prompt, disable_compile=True, **settings)
    switch("1")
    assert torch.equal(model.generate(prompt, **settings), want)
    passes = [each for graph in fusionbackend.reports() for s in graph.subgraphs for each in s.passes]
    assert any(each.graph_replays for each in passes)
