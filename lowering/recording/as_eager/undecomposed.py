"""Calls that reach the recording as the op whose kernel eager runs, and not as torch's decomposition."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fusionbackend.lowering import torch_internals


class _SymbolicKernels(torch_internals.TorchDispatchMode):
    """Once autograd has taken an op whole, its fake kernel needs Python's decompositions again."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_internals.with_python_decompositions():
            return op(*args, **kwargs or {})


def undecomposed(op: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    with torch_internals.without_python_decompositions(), _SymbolicKernels():
        return op(*args, **kwargs)
