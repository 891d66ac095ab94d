"""The Triton code generator."""

from fusionbackend.executors.triton.executor import TritonExecutor

__all__ = ["TritonExecutor"]
