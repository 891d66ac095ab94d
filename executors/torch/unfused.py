"""What the executors that make one library call for each node have in common."""

from fusionbackend.executors.interface import Executor
from fusionbackend.executors.torch.layouts import TORCH_LAYOUTS


class UnfusedExecutor(Executor):
    fuses = False
    layouts = TORCH_LAYOUTS
