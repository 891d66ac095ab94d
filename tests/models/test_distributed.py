"""DDP, FSDP2 and tensor parallelism, through the example that users start with torchrun."""

import re
from pathlib import Path

import pytest
from harness import torchrun

SCRIPT = Path(__file__).parents[2] / "scripts" / "distributed.py"


def test_two_gloo_ranks_match_eager(tmp_path):
    text = torchrun(
        2,
        SCRIPT,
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


@pytest.mark.long
def test_a_torchtitan_block_compiles_whole_on_a_mesh_of_two_by_two():
    text = torchrun(4, SCRIPT, "--strategies", "titan", CUDA_VISIBLE_DEVICES="", FUSIONBACKEND_STRICT="1")
    assert "titan: matches eager" in text and "titan: fallbacks: none" in text


def test_dtensors_and_collectives_match_eager():
    text = torchrun(2, Path(__file__).with_name("on_each_rank.py"), CUDA_VISIBLE_DEVICES="")
    assert text.count("all agree") == 2


@pytest.mark.gpu
def test_nccl_with_cuda_graphs_and_the_cache(tmp_path):
    settings = {"FUSIONBACKEND_CACHE_DIR": str(tmp_path), "FUSIONBACKEND_CUDAGRAPHS": "on"}
    text = torchrun(1, SCRIPT, "--strategies", "ddp", "fsdp", "ddp", **settings)
    rows = [tuple(map(int, row)) for row in re.findall(r"(\d+) passes, (\d+) cached, (\d+) graph", text)]
    assert [replays > 0 for _, _, replays in rows] == [True] * 3
    assert rows[2][0] == rows[2][1]


@pytest.mark.gpu
def test_nccl_with_dtensors():
    assert "titan: matches eager" in torchrun(1, SCRIPT, "--strategies", "titan", FUSIONBACKEND_STRICT="1")
    assert "all agree" in torchrun(1, Path(__file__).with_name("on_each_rank.py"))
