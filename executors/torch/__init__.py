"""The executor that runs any primitive, one torch call at a time."""

from fusionbackend.executors.torch.executor import TorchExecutor

__all__ = ["TorchExecutor"]
