"""Users' Triton kernels inside a pass. Dynamo traces their launches only on a GPU."""

import copy

import pytest
import torch
import triton
import triton.language as tl
from harness import Target, assert_as_accurate, needs, only_graph
from torch.utils.checkpoint import checkpoint

import fusionbackend

pytestmark = pytest.mark.gpu
GPU = Target("cuda", "cudnn,triton")


@triton.jit
def scale_rows(source, target, weights, source_step, target_step, width, factor, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside = columns < width
    values = tl.load(source + row * source_step + columns, inside) * tl.load(weights + columns, inside)
    tl.store(target + row * target_step + columns, values * factor, inside)


@triton.autotune([triton.Config({"BLOCK": size}) for size in (16, 64)], key=["count"])
@triton.jit
def cube(source, target, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + index, index < count)
    tl.store(target + index, x * x * x, index < count)


def scaled(x, w, target=None, factor=2.0):
    target = torch.empty_like(x) if target is None else target
    scale_rows[(x.shape[0],)](
        x, target, w, x.stride(0), target.stride(0), x.shape[1], factor, BLOCK=16, num_warps=1
    )
    return target


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return scaled(x.contiguous(), w)

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        weights = (g * x).sum(0)
        g = g.clone(memory_format=torch.contiguous_format)
        return scaled(g, w, g, 3.0), weights


def tuned(x, w):
    source, target = (x * w).detach(), torch.empty_like(x)
    cube[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](source, target, x.numel())
    return target * w


def into_a_slice(x, w):
    y = (x * w).detach()
    scaled(y[:, :4], w.detach()[4:], y[:, 4:])
    return y * w


@torch.library.triton_op("kernels::scaled", mutates_args=())
def as_an_op(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    target = torch.empty_like(x)
    launch = torch.library.wrap_triton(scale_rows)[(x.shape[0],)]
    launch(x, target, w, x.stride(0), target.stride(0), x.shape[1], 2.0, BLOCK=16)
    return target


as_an_op.register_autograd(
    lambda ctx, g: (as_an_op(g.contiguous(), ctx.saved_tensors[0]), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
)

PROGRAMS = {
    "a function": lambda x, w: Scale.apply(x.sin(), w).cos(),
    "in a checkpoint": lambda x, w: checkpoint(
        lambda x: Scale.apply(x.sin(), w).cos(), x, use_reentrant=False
    ),
    "autotuned": tuned,
    "into a slice": into_a_slice,
    "a triton_op": lambda x, w: as_an_op(x.exp(), w.detach()) * w,
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("cudagraphs", ["off", "on"])
def test_kernels_match_eager_over_changing_sizes(name, cudagraphs):
    compiled = GPU.compile(PROGRAMS[name], dynamic=None, cudagraphs=cudagraphs)
    for rows in (3, 3, 3, 3, 5, 6):
        GPU.check(PROGRAMS[name], GPU.randn(rows, 8), GPU.randn(8), compiled=compiled)
    assert [len(graph.subgraphs) for graph in fusionbackend.reports()] == [1, 1]
    assert (fusionbackend.reports()[0].subgraphs[0].passes[0].graph_replays > 0) == (cudagraphs == "on")


def test_a_kernel_writes_to_an_input_in_place_and_an_empty_tensor_is_not_filled():
    GPU.check(
        lambda x, w, out: scaled(scaled(x, w), w, out),
        *(GPU.randn(*s, grad=False) for s in ((3, 8), (8,), (3, 8))),
    )
    (forward,) = only_graph().subgraphs[0].passes
    assert [(each.executor, each.name, each.count) for each in forward.regions] == [
        ("foreign", "scale_rows", 2)
    ]


@needs("liger_kernel")
@pytest.mark.parametrize("how", ["whole", "whole with checkpoints", "with Liger's graph breaks"])
def test_a_model_patched_by_liger_trains(how, monkeypatch):
    import transformers
    from liger_kernel.ops.rope import LigerRopeFunction
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    def mlp(self, x):
        return self.down_proj(LigerSiLUMulFunction.apply(self.gate_proj(x), self.up_proj(x)))

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "vocab_size": 512}
    plain = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes)).cuda()
    ids = GPU.randint(0, 512, 2, 64)

    def results(model, call):
        loss = call(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        return {"loss": loss.detach().float()} | {name: x.grad for name, x in model.named_parameters()}

    plain = plain.bfloat16()
    exact = results(wide := copy.deepcopy(plain).double(), wide)
    for name in ("LlamaRMSNorm", "LlamaMLP", "apply_rotary_pos_emb"):  # So that Liger's changes are undone.
        monkeypatch.setattr(modeling_llama, name, getattr(modeling_llama, name))
    # Liger calls these two functions through a dispatcher that it hides from Dynamo.
    if is_whole := how.startswith("whole"):
        monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", mlp)
        monkeypatch.setattr(
            modeling_llama, "apply_rotary_pos_emb", lambda *args: LigerRopeFunction.apply(*args)
        )
    runs = []
    for wrap in (lambda model: GPU.compile(model, fullgraph=is_whole), lambda model: model):
        model, parts = copy.deepcopy(plain), {"rope": not is_whole, "swiglu": not is_whole}
        apply_liger_kernel_to_llama(model=model, fused_linear_cross_entropy=False, **parts)
        if "checkpoints" in how:
            model.gradient_checkpointing_enable()
        runs.append(results(model, wrap(model)))
    assert_as_accurate(*runs, exact)
    if is_whole:
        (subgraph,) = only_graph().subgraphs
        assert all(each.launches("foreign") >= 9 for each in subgraph.passes if each.name.endswith("ward"))
