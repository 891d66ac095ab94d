"""What is particular to nvFuser. The general tests run on it too, through the `target` fixture."""

import sys

import pytest
import torch
from benchmarking import workloads
from harness import Target, assert_as_accurate, needs, only_graph

from fusionbackend.lowering.prims.philox import philox_uniform

NVFUSER = Target("cuda", "nvfuser")
FUSERS = [
    pytest.param(Target("cuda", "triton"), id="triton"),
    pytest.param(NVFUSER, id="nvfuser", marks=needs("nvfuser_direct")),
]


def test_a_wheel_for_another_torch_costs_one_line_of_the_report(cpu, tmp_path, monkeypatch):
    (tmp_path / "nvfuser_direct.py").write_text(
        "raise ImportError('_C.so: undefined symbol: _ZN3c10\\nmore')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "nvfuser_direct", raising=False)
    cpu.check(lambda x: x.exp(), cpu.randn(3), executors="nvfuser")
    (line,) = [line for line in str(only_graph()).splitlines() if "nvfuser is not in use" in line]
    assert f"does not load under torch {torch.__version__}" in line


@pytest.mark.gpu
@needs("nvfuser_direct")
def test_random_numbers_are_those_of_the_other_executors():
    x = NVFUSER.randn(5, 1, 9, grad=False)
    torch.manual_seed(3)
    drawn = NVFUSER.compile(lambda x: torch.rand_like(x) + 0 * x)(x)
    torch.manual_seed(3)
    assert torch.equal(drawn, philox_uniform(torch.randint(2**63 - 1, (), device="cuda"), x.shape, stream=1))
    regions = only_graph().subgraphs[0].passes[0].regions
    assert [region.executor for region in regions if "uniform" in region.primitives] == ["nvfuser"]


@pytest.mark.gpu
@pytest.mark.parametrize("fuser", FUSERS)
def test_causal_softmax_at_full_size(fuser):
    x = torch.randn(2, 16, 4096, 4096, dtype=torch.bfloat16, device="cuda")
    got = fuser.compile(workloads.causal_softmax)(x)
    for index in ((0, 0), (1, 15)):
        exact = torch.where(
            torch.ones_like(x[index], dtype=torch.bool).tril(), x[index].double(), -torch.inf
        ).softmax(-1)
        assert_as_accurate({index: got[index]}, {index: workloads.causal_softmax(x[index])}, {index: exact})


@pytest.mark.gpu
@pytest.mark.parametrize("fuser", FUSERS)
def test_rope_that_also_returns_its_broadcast_tables(fuser):
    def rope(freqs, q, k, v):
        emb = torch.cat([freqs.transpose(1, 2)] * 2, -1)
        tables = [
            t.to(q.dtype)[:, None].expand(8, 32, -1, -1).to(freqs.dtype) for t in (emb.cos(), emb.sin())
        ]
        return *workloads.rope_gqa(freqs, q, k, v), *tables, emb.cos()[:, None].expand(8, 32, -1, -1)

    _, arguments = workloads.WORKLOADS["k-rope"].build(tiny=False)
    fuser.check_accuracy(rope, *arguments.values())


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_ops_after_interleaved_repeats(fuser, dim):
    def function(x):
        repeated = x.repeat_interleave(3, dim)
        return (
            x.repeat_interleave(7, dim).float(),
            repeated.mT.neg(),
            repeated.exp() * 2,
            x.repeat(2, 1, 3) + 1,
        )

    fuser.check_accuracy(function, fuser.randn(2, 4, 6, dtype=torch.bfloat16, grad=False))
    # nvFuser fails an assertion on the sums of this backward, which the next executor must then get right.
    torch._dynamo.reset()
    fuser.check_accuracy(
        function, fuser.randn(2, 4, 6, dtype=torch.bfloat16), strict="nvfuser" not in fuser.executors
    )
