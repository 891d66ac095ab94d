"""`generate()`, and GPT-2 with its real weights, which `--pretrained` downloads."""

import copy

import demo
import pytest
import torch
import transformers
import zoo

import fusionbackend


def assert_same_tokens(target, model, prompt, cache, count):
    settings = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "disable_compile": True}
    settings |= {"attention_mask": torch.ones_like(prompt), "cache_implementation": cache, "pad_token_id": 0}
    want = model.generate(prompt, **settings)
    model.forward = target.compile(model.forward, dynamic=None, fullgraph=False)
    assert torch.equal(model.generate(prompt, **settings), want)
    assert 0 < len(fusionbackend.reports()) < count


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_greedy_tokens_are_eagers(native, cache):
    model = zoo.build("llama", native.device, initializer_range=0.5).eval()
    assert_same_tokens(native, model, native.randint(3, 67, 2, 5), cache, 12)


def gpt2(device):
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return transformers.AutoModelForCausalLM.from_pretrained("gpt2", **dropouts).to(device)


@pytest.mark.pretrained
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_gpt2_writes_eagers_text(native, cache):
    prompt = transformers.AutoTokenizer.from_pretrained("gpt2")(
        "A compiler is", return_tensors="pt"
    ).input_ids
    assert_same_tokens(native, gpt2(native.device).eval(), prompt.to(native.device), cache, 24)


@pytest.mark.pretrained
def test_gpt2_fine_tunes_along_eagers_loss_curve(native):
    text = transformers.AutoTokenizer.from_pretrained("gpt2")(demo.__doc__ * 200, verbose=False).input_ids
    batches = torch.tensor(text[: 10 * 2 * 32], device=native.device).view(10, 2, 32)
    model, curves = gpt2(native.device).train(), []
    twin = copy.deepcopy(model)
    for call, owner in ((native.compile(model, fullgraph=False), model), (twin, twin)):
        optimizer, losses = torch.optim.AdamW(owner.parameters(), 1e-4), []
        for ids in batches:
            optimizer.zero_grad()
            losses.append(call(input_ids=ids, labels=ids).loss)
            losses[-1].backward()
            optimizer.step()
        curves.append(torch.stack(losses).detach())
    torch.testing.assert_close(*curves, rtol=0, atol=5e-3)
    assert curves[0][-1] < curves[0][0] / 2
