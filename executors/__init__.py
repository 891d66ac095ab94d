"""Executors claim primitives, fuse them, and run them from one straight-line function for each pass."""

from fusionbackend.executors.costs import likely_picoseconds
from fusionbackend.executors.cudnn import CudnnExecutor
from fusionbackend.executors.interface import Executor, Region, any_scores_attention
from fusionbackend.executors.nvfuser import NvfuserExecutor
from fusionbackend.executors.planning.planner import (
    CompiledPass,
    ExecutorFailure,
    compile_pass,
    stored_values,
)
from fusionbackend.executors.runtime.plan import Plan
from fusionbackend.executors.torch import TorchExecutor
from fusionbackend.executors.triton import TritonExecutor

EXECUTORS: dict[str, type[Executor]] = {
    executor.name: executor for executor in (CudnnExecutor, TritonExecutor, NvfuserExecutor, TorchExecutor)
}

__all__ = [
    "EXECUTORS",
    "CompiledPass",
    "Executor",
    "ExecutorFailure",
    "Plan",
    "Region",
    "any_scores_attention",
    "compile_pass",
    "likely_picoseconds",
    "stored_values",
]
