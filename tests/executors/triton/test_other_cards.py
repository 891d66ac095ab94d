"""Generated kernels compile for Hopper and for other cards, which needs no GPU."""

import dataclasses
import functools
import itertools
import json
import os
import pickle
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from fusionbackend.executors.triton.attention.regions import AttentionRegion
from fusionbackend.executors.triton.codegen.source import KernelCode
from fusionbackend.executors.triton.kernel import Kernel
from fusionbackend.executors.triton.packs import Pack
from fusionbackend.executors.triton.products.skeleton import Skeleton

COMPILE = """
import json, pickle, sys
from fusionbackend.executors.triton.launch import compiler
results = []
capability, limit = map(int, sys.argv[1:])
for name, code, traits in pickle.load(sys.stdin.buffer):
    compiled = compiler.compile_kernel(compiler.define(code, name), code, capability, traits, (), limit)
    results.append([compiled.metadata.shared, compiled.kernel[:4].hex(), compiled.asm["ptx"]])
print(json.dumps(results))
"""
# The most shared memory that one block may ask for, by compute capability, from the CUDA programming guide.
SHARED_KIB = {75: 64, 80: 163, 89: 99, 90: 227, 120: 99}


def block(table, ids, weight, scale):
    x = F.dropout(F.embedding(ids, table), 0.1)
    x = F.layer_norm(x, (64,), weight) * scale
    x = torch.cat([-x[..., 32:], x[..., :32]], -1).erf().amax(1)
    return F.cross_entropy(x.float(), ids[:, 0]), x.T.double().exp().contiguous()


@pytest.fixture
def kernels(monkeypatch):
    """The name, code and traits of each kernel that is generated."""
    found = {}

    def collect(self, generate, *args):
        generate(self, *args)
        found[self.generated.code] = (self.name, self.generated.code, self.generated.likely_traits())

    for kind in (Kernel, Pack):
        monkeypatch.setattr(kind, "generate", functools.partialmethod(collect, kind.generate))
    return found


def compile_for(capability, jobs, cache):
    """The PTX of each, and what Triton complained of."""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment["TRITON_CACHE_DIR"] = str(cache / "sm90")
    limit = SHARED_KIB[capability] << 10
    child = subprocess.run(
        [sys.executable, "-c", COMPILE, str(capability), str(limit)],
        input=pickle.dumps(jobs),
        capture_output=True,
        env=environment,
    )
    assert child.returncode == 0, child.stderr.decode()
    results = json.loads(child.stdout)
    assert all(magic == b"\x7fELF".hex() and f".target sm_{capability}" in ptx for _, magic, ptx in results)
    assert max(shared for shared, *_ in results) <= limit
    return [ptx for *_, ptx in results], child.stderr.decode()


def test_kernels_of_every_schedule_compile(triton, kernels, kernel_cache):
    table, weight = (triton.randn(*shape, dtype=torch.bfloat16) for shape in ((64, 64), (64,)))
    loss, other = triton.compile(block)(table, triton.randint(0, 64, 4, 32), weight, 0.5)
    (loss + other.sum()).backward()
    triton.compile(lambda x: x.softmax(-1), dynamic=True)(
        triton.randn(3, 4096, dtype=torch.bfloat16, grad=False)
    )

    jobs = list(kernels.values())
    name, code, traits = jobs[-1]
    jobs.append((name, code, (True, *traits[1:])))
    results, _ = compile_for(90, jobs, kernel_cache)
    assert len(results) >= 8
    # A row length that is a run-time argument must not cost the 16-byte loads.
    assert "ld.global.v4.b32" in results[-2]


def test_a_kernel_that_does_not_compile_names_the_cause_first(kernel_cache):
    code = KernelCode((("p0", "*fp32"),), "    fb.parts(tl.load(p0), 2)", 4, (), True, None, None, False)
    with pytest.raises(AssertionError, match=r"ValueError: .*out of range"):
        compile_for(90, [("broken", code, (False,))], kernel_cache)


def test_a_pack_indexes_its_parameter_and_keeps_its_vectors(triton, always, kernels, kernel_cache):
    given = [triton.randn(size, grad=False) for size in (48, 1040, 3072)]
    triton.compile(lambda a, b, c: (a * 2, b * 2, c.sum()))(*given)
    ((name, *_),) = jobs = list(kernels.values())
    (ptx,), _ = compile_for(75, jobs, kernel_cache)
    assert f".b8 {name}_param_0[512]" in ptx and ".local" not in ptx
    assert ptx.count("ld.global") == ptx.count("ld.global.v4.b32") > 0


def test_a_kernel_that_triton_cannot_vectorise_still_compiles(triton, kernels, kernel_cache):
    norm = torch.nn.BatchNorm2d(64).to(triton.device)
    x = triton.randn(2, 12, 12, 64, dtype=torch.bfloat16, grad=False).permute(0, 3, 1, 2)
    triton.compile(lambda x: norm(x).relu())(x)
    _, complaints = compile_for(90, list(kernels.values()), kernel_cache)
    assert "error" not in complaints
    ((name, code, traits),) = (job for job in kernels.values() if not job[1].vectorised)
    assert compile_for(90, [(name, dataclasses.replace(code, vectorised=True), traits)], kernel_cache)[0]


def add_and_normalise(x, residual, weight):
    h = x + residual
    return h, (weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6))).bfloat16()


@pytest.mark.parametrize(
    "capability", [pytest.param(x, marks=[pytest.mark.long] * (x in (80, 90, 120))) for x in SHARED_KIB]
)
def test_the_backward_of_a_wide_norm_fits_each_cards_shared_memory(triton, kernels, kernel_cache, capability):
    for width in (4096, 12288):
        arguments = (
            triton.randn(64, width),
            triton.randn(64, width, dtype=torch.bfloat16),
            triton.randn(width),
        )
        outputs = triton.compile(add_and_normalise)(*arguments)
        torch.autograd.backward(outputs, list(map(torch.ones_like, outputs)))
    pipelined = [job for job in kernels.values() if job[1].stages]
    assert len(pipelined) == 2
    ptx, _ = compile_for(capability, pipelined, kernel_cache)
    assert all(".v4.b32" in text for text in ptx)


@pytest.mark.parametrize(
    ("capability", "head"),
    [
        (89, 256),
        (90, 256),
        *(pytest.param(*x, marks=pytest.mark.long) for x in [(80, 128), (90, 64), (120, 64)]),
    ],
)
def test_attention_fits_each_cards_shared_memory(triton, monkeypatch, kernel_cache, capability, head):
    jobs, generate = [], AttentionRegion.generate

    def for_the_card(self, _):
        if self.name.startswith("scored_attention"):
            generate(self, SHARED_KIB[capability] << 10)
            jobs.extend((each.name, each.code, each.likely_traits()) for each in self.sources)
        generate(self, _)

    monkeypatch.setattr(AttentionRegion, "generate", for_the_card)
    q, bias = triton.randn(1, 1, 70, head, dtype=torch.bfloat16), triton.randn(1, 1, 70, 70, grad=False)
    attend = lambda q, bias: F.scaled_dot_product_attention(q, q, q, bias)  # noqa: E731
    triton.compile(attend)(q, bias.bfloat16()).sum().backward()
    ptx, _ = compile_for(capability, jobs, kernel_cache)
    assert ["wgmma" in text for text in ptx] == [capability == 90] * 3
    assert all("mma" in text and "cp.async" in text for text in ptx)
    assert ["cp.async.bulk.tensor" in text for text in ptx] == [(capability, head) == (90, 256)] * 3


def every_form(x, few, weight, down, up, matrices, ends, places):
    adapted = (F.linear(x, weight) + F.linear(F.linear(x.float(), down), up)).bfloat16()
    dense, decoded = (F.linear(rows, weight).relu() for rows in (x.flip(0), few))
    return adapted, dense, decoded, F.linear(few[:1], weight), F.grouped_mm(x[places], matrices, offs=ends)


@pytest.mark.parametrize(
    "work", ["gate", *(pytest.param(x, marks=pytest.mark.long) for x in ("picked rows", "column sums"))]
)
def test_an_epilogue_that_reads_back_leaves_the_loop_pipelined(
    triton, read_back, monkeypatch, kernel_cache, work
):
    def function(a, b, places):
        z = a @ b
        return {"gate": F.glu(z), "picked rows": z * b[places], "column sums": z.float().exp().sum(0)}[work]

    jobs, emit = [], Skeleton.emit
    monkeypatch.setattr(Skeleton, "emit", lambda self, writer: jobs.append(self) or emit(self, writer))
    a, b = (triton.randn(*shape, dtype=torch.bfloat16, grad=False) for shape in ((70, 512), (512, 32)))
    triton.compile(function)(a, b, triton.randint(0, 512, 70))
    (ptx,), _ = compile_for(
        90, [(x.name, x.generated.code, x.generated.likely_traits()) for x in jobs], kernel_cache
    )
    # The loads of the first steps come before the loop.
    assert "read_back" in jobs[0].name and ptx.count("cp.async.bulk.tensor") >= 6


def test_each_generated_matmul_loads_ahead_on_hopper(triton, always, monkeypatch, kernel_cache):
    jobs, emit = {}, Skeleton.emit

    def note(self, writer):
        jobs.setdefault(self.name, []).append(
            (self.name, self.generated.code, self.generated.likely_traits())
        )
        emit(self, writer)

    monkeypatch.setattr(Skeleton, "emit", note)
    half = functools.partial(triton.randn, dtype=torch.bfloat16, grad=False)
    adapter = triton.randn(8, 512, grad=False), triton.randn(64, 8, grad=False)
    groups = half(2, 512, 64, grad=True), triton.tensor([30, 70], torch.int32), triton.randint(0, 70, 70)
    triton.compile(every_form)(half(70, 512), half(8, 512), half(64, 512), *adapter, *groups)[
        -1
    ].sum().backward()
    by_descriptors = ["wgmma.mma_async.sync.aligned.m64n256k16", "cp.async.bulk.tensor"]
    wanted = {
        "matmul_low_rank": [by_descriptors],
        "matmul_relu": [by_descriptors, ["mma.sync", "cp.async.cg"]],
        "matvec_linear": [["ld.global.v4.b32"]],
        # Without the subtraction, the tensor cores would do all the adding.
        "thin_matmul": [["wgmma", "cp.async.cg", "sub.rn.f32"]],
        "grouped_matmul_grouped_mm": [[*by_descriptors, "cp.async.cg"]],
        "grouped_outer": [["wgmma", "cp.async.cg"]],
    }
    ptx, _ = compile_for(90, [job for name in wanted for job in jobs[name]], kernel_cache)
    for text, words in zip(ptx, itertools.chain(*wanted.values()), strict=True):
        assert all(word in text for word in words), words


@pytest.mark.parametrize("capability", [90, pytest.param(89, marks=pytest.mark.long)])
def test_float8_casts_are_single_instructions_and_store_vectors_both_ways(
    triton, any_width, unpacked, kernels, kernel_cache, capability
):
    weight, x = (triton.randn(128, 128, dtype=torch.bfloat16) for _ in range(2))
    triton.compile(F.linear, fp8=True)(x, weight).backward(torch.ones_like(x))
    casts = [job for job in kernels.values() if "fp8" in str(job[1].parameters)]
    kernels.clear()
    triton.compile(lambda x: F.pad(x.to(torch.float8_e5m2), (0, 0, 1, 1), value=2).to(torch.float8_e4m3fn))(
        x.detach()
    )
    results, _ = compile_for(capability, [*casts, *kernels.values()], kernel_cache)
    (both_ways,) = (ptx for ptx in results[:-1] if "cvt.rn.satfinite.e5m2x2" in ptx)
    # Outside the block in `fb.saturate`, ptxas could give a reader of a cast's result a stale register.
    assert {x for ptx in results for x in re.findall(r"cvt.rn.satfinite.\w+.f32 (\S+),", ptx)} == {
        "low",
        "high",
    }
    assert both_ways.count("st.global") == both_ways.count("st.global.v4.b32") == 4
