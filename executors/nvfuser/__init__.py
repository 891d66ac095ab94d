"""Fused regions through nvFuser."""

from fusionbackend.executors.nvfuser.executor import NvfuserExecutor

__all__ = ["NvfuserExecutor"]
