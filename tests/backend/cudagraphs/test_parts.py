"""Where a plan is cut into graphs, which needs no GPU."""

from types import SimpleNamespace

import pytest
import torch

from fusionbackend.cudagraphs import parts
from fusionbackend.executors.runtime.plan import Buffer, Step


def chain(kinds, megabytes=100):
    """Each step frees an input and the result before its own. A library ("L") allocates its own result."""
    steps = []
    for index, kind in enumerate(kinds):
        reads, result = [f"a{index}", *[f"t{index - 1}"] * bool(index)], f"t{index}"
        made = {"returned": [result]} if kind == "L" else {"allocations": {result: ""}}
        steps.append(Step(kind, reads, 0, 0, [], released=reads, **made))
    buffer = Buffer((megabytes << 20,), (1,), torch.uint8)
    buffers = {f"{stem}{index}": buffer for stem in "at" for index in range(len(kinds))}
    plan = SimpleNamespace(steps=steps, buffers=buffers, inputs=[name for name in buffers if "a" in name])
    return ["".join(step.name for step in part.steps) for part in parts.cut(plan, (), spare_memory=False)]


@pytest.mark.parametrize(
    ("kinds", "wanted"),
    [
        ("kkkk", ["kk", "k", "k"]),
        ("kLkk", ["k", "Lk", "k"]),
        ("LLLkk", ["LLLk", "k"]),
        ("L" * 13 + "k", ["L" * 11, "LLk"]),
    ],
    ids=["no library", "ends earlier", "ends later", "holds only so much"],
)
def test_a_part_ends_where_no_result_of_a_library_must_be_copied(kinds, wanted):
    assert chain(kinds) == wanted
