"""Each family of models compiles whole, and gives eager's loss, gradients and buffers."""

import copy
import functools
import importlib.util
import itertools

import pytest
import torch
import zoo
from harness import assert_as_accurate

import fusionbackend
from fusionbackend import Reason

SETTINGS = list(itertools.product(("unpadded", "padded"), ("static", "dynamic"), ("float32", "autocast")))
QUICK = [
    ("padded", "static", "autocast"),
    ("unpadded", "static", "float32"),
    ("padded", "dynamic", "float32"),
]
CASES = [
    pytest.param(family, *setting, marks=[] if setting == QUICK[number % 3] else [pytest.mark.long])
    for number, family in enumerate(zoo.FAMILIES)
    if family != "lora" or importlib.util.find_spec("peft")
    for setting in SETTINGS
]
step = functools.partial(zoo.results, loss=True)


@pytest.mark.parametrize(("family", "padding", "shapes", "precision"), CASES)
def test_family(native, family, padding, shapes, precision):
    model = zoo.build(family, native.device)
    twin = copy.deepcopy(model)
    compiled = native.compile(model, dynamic=shapes == "dynamic", fullgraph=False)
    for rows, length in [(3, 13), (6, 9)][: 1 + (shapes == "dynamic")]:
        inputs = zoo.batch(family, native.device, rows, length, padding == "padded")
        with (
            torch.autocast(native.device, torch.bfloat16, enabled=precision == "autocast"),
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        ):
            got, want = step(compiled, model, inputs), step(twin, twin, inputs)
        if precision == "autocast":
            torch.testing.assert_close(got.pop("loss"), want.pop("loss"), rtol=0.02, atol=0)
            assert_as_accurate(got, want, zoo.exact_results(twin, inputs))
        else:
            torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
        tolerance = 1e-2 if precision == "autocast" else 1e-4
        torch.testing.assert_close(
            list(model.buffers()), list(twin.buffers()), rtol=tolerance, atol=tolerance
        )
    assert fusionbackend.reports()


@pytest.mark.parametrize("factor", [0, 1.5])
@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "model.layers.0.post_attention_layernorm.weight"),
        # Its elements are some 1e-5 of the largest gradient's.
        ("bert", "bert.encoder.layer.0.attention.self.query.bias"),
    ],
)
def test_the_family_check_names_one_wrong_small_gradient(cpu, monkeypatch, family, name, factor):
    model = zoo.build(family, "cpu")
    # The copies that it is compared with do not inherit the hook.
    model.get_parameter(name).register_hook(lambda gradient: gradient * factor)
    monkeypatch.setattr(zoo, "build", lambda *_: model)
    with pytest.raises(AssertionError, match=rf"eager's error: {{'{name}': [\d.]+}}"):
        test_family(cpu, family, "padded", "static", "autocast")


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(
            x,
            marks=[pytest.mark.long]
            * (x in ("t5", "vit", "whisper", "mistral", "gemma3_text", "falcon", "gpt2")),
        )
        for x in dict.fromkeys(case.values[0] for case in CASES)
    ],
)
def test_family_with_checkpoints_and_changing_lengths(native, family):
    model = zoo.build(family, native.device)
    zoo.checkpoint_layers(model)
    compiled = native.compile(model, dynamic=None, fullgraph=False)
    graphs = []
    for rows, length in [(3, 13), (6, 9), (5, 11)]:
        inputs = zoo.batch(family, native.device, rows, length, padded=True)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            got, want = step(compiled, model, inputs), step(model, model, inputs)
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
        graphs.append(len(fusionbackend.reports()))
    assert 0 < graphs[0] < graphs[1]


def test_switching_checkpoints_on_again_costs_no_compile(cpu):
    model, inputs = zoo.build("llama", "cpu"), zoo.batch("llama", "cpu", 2, 6, padded=False)
    compiled, graphs = cpu.compile(model, fullgraph=False), []
    for _ in range(3):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        step(compiled, model, inputs)
        graphs.append(len(fusionbackend.reports()))
    assert graphs == [graphs[0]] * 3


def test_a_loop_over_experts_falls_back_only_where_data_decides(native):
    model, inputs = (
        zoo.build("mixtral", native.device),
        zoo.batch("mixtral", native.device, 2, 12, padded=True),
    )
    model.set_experts_implementation("eager")
    compiled = native.compile(model, strict=False, fullgraph=False)
    torch.testing.assert_close(
        step(compiled, model, inputs), step(model, model, inputs), rtol=1e-3, atol=1e-4
    )
    fallbacks = [fallback for graph in fusionbackend.reports() for fallback in graph.fallbacks]
    assert all(each.reason is Reason.DATA_DEPENDENT for each in fallbacks), fallbacks
