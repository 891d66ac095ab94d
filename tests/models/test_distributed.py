"""DDP, FSDP2 and tensor parallelism, through the example that users start with torchrun."""

import os
import re
from pathlib import Path

import pytest
from harness import run_python

SCRIPT = Path(__file__).parents[2] / "scripts" / "distributed.py"


def torchrun(ranks, *arguments, script=SCRIPT, **variables):
    launcher = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launcher += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return run_python(
        *launcher, script, *arguments, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", **variables
    )


def test_two_gloo_ranks_match_eager(tmp_path):
    text = torchrun(
        2,
        "--strategies",
        "ddp",
        "fsdp",
        "tp",
        CUDA_VISIBLE_DEVICES="",
        FUSIONBACKEND_REPORT=str(tmp_path / "report.json"),
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.rank0.json", "report.rank1.json"]
    for name in ("ddp", "fsdp", "tp"):
        assert f"{name}: matches eager" in text and f"{name}: fallbacks: none" in text


def test_a_torchtitan_block_compiles_whole_on_a_mesh_of_two_by_two():
    text = torchrun(4, "--strategies", "titan", CUDA_VISIBLE_DEVICES="", FUSIONBACKEND_STRICT="1")
    assert "titan: matches eager" in text and "titan: fallbacks: none" in text


def test_dtensors_and_collectives_match_eager():
    text = torchrun(2, script=Path(__file__).with_name("on_each_rank.py"), CUDA_VISIBLE_DEVICES="")
    assert text.count("all agree") == 2


UNEDITED = """
import torch
torch.distributed.init_process_group("gloo")
class Network(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()
model = torch.compile(torch.nn.parallel.DistributedDataParallel(Network(4, 4)))
model(torch.randn(2, 4)).sum().backward()
torch.distributed.destroy_process_group()
"""


def test_the_variable_alone_takes_over_every_rank(tmp_path):
    (tmp_path / "train.py").write_text(UNEDITED)
    switches = {"FUSIONBACKEND": "1", "FUSIONBACKEND_REPORT": str(tmp_path / "report.txt")}
    torchrun(2, script=tmp_path / "train.py", CUDA_VISIBLE_DEVICES="", **switches)
    assert all("backward" in (tmp_path / f"report.rank{rank}.txt").read_text() for rank in range(2))


@pytest.mark.gpu
def test_nccl_with_cuda_graphs_and_the_cache(tmp_path):
    settings = {"FUSIONBACKEND_CACHE_DIR": str(tmp_path), "FUSIONBACKEND_CUDAGRAPHS": "on"}
    text = torchrun(1, "--strategies", "ddp", "fsdp", "ddp", **settings)
    rows = [tuple(map(int, row)) for row in re.findall(r"(\d+) passes, (\d+) cached, (\d+) graph", text)]
    assert [replays > 0 for _, _, replays in rows] == [True] * 3
    assert rows[2][0] == rows[2][1]


@pytest.mark.gpu
def test_nccl_with_dtensors():
    assert "titan: matches eager" in torchrun(1, "--strategies", "titan", FUSIONBACKEND_STRICT="1")
    assert "all agree" in torchrun(1, script=Path(__file__).with_name("on_each_rank.py"))
