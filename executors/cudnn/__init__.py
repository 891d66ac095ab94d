"""Attention through cuDNN frontend's graph API."""

from fusionbackend.executors.cudnn.executor import CudnnExecutor

__all__ = ["CudnnExecutor"]
