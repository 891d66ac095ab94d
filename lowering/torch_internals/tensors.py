"""What a tensor is and holds: fakes, subclasses, storages and versions."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._dynamo import guards as _guards
from torch._guards import detect_fake_mode
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

suggested_memory_format = suggest_memory_format
# Several times cheaper to call than `as_strided`. The view's offset is relative to its base's, and
# autograd does not know that it is a view.
untracked_view = _guards._reinterpret_tensor  # type: ignore[attr-defined]


def fake_mode_of(examples: Sequence[Any]) -> FakeTensorMode:
    tensors = (
        x for example in examples if isinstance(example, torch.Tensor) for x in plain_tensors_in(example)
    )
    fakes = [x for x in (*examples, *tensors) if isinstance(x, FakeTensor)]
    return fakes[0].fake_mode if fakes else detect_fake_mode() or FakeTensorMode(shape_env=ShapeEnv())


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter, FakeTensor)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg() or tensor.is_conj() or tensor.is_meta)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def is_wrapper_type(kind: type) -> bool:
    """Whether a tensor subclass holds its data in plain tensors, and can be taken apart into them."""
    return hasattr(kind, "__tensor_flatten__") and hasattr(kind, "__tensor_unflatten__")


def plain_tensors_in(tensor: torch.Tensor) -> list[torch.Tensor]:
    if not is_wrapper_type(type(tensor)):
        return [tensor] * is_plain_tensor(tensor)
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])  # type: ignore[attr-defined]
    return [inner for part in parts if isinstance(part, torch.Tensor) for inner in plain_tensors_in(part)]


def holds_its_elements(tensor: torch.Tensor) -> bool:
    """Like `is_plain_tensor`, but also true of a subclass that leaves ops to torch's own kernels."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    with torch._C.DisableTorchFunctionSubclass():
        return is_plain_tensor(tensor.as_subclass(torch.Tensor))


def awaited(tensor: torch.Tensor) -> torch.Tensor:
    """The result of the collective that a tensor stands for, or else the tensor itself."""
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    if collectives and isinstance(tensor, collectives.AsyncCollectiveTensor):
        return tensor.elem if is_fake(tensor.elem) else tensor.trigger_wait()
    return tensor


def likeness_test(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Tests in one C++ call that its arguments have these tensors' types, layouts and `requires_grad`.

    It holds none of them. It also fails if autocast has been switched since.
    """
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def known_data(tensor: torch.Tensor) -> torch.Tensor | None:
    """The real data behind a tensor that turned up while tracing."""
    return tensor.constant if isinstance(tensor, FakeTensor) else tensor


def was_written(tensor: torch.Tensor) -> bool:
    return tensor._version > 0


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def storage_identity(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def is_sole_owner(tensor: torch.Tensor) -> bool:
    """Whether no other tensor has its memory."""
    storage = tensor.untyped_storage()  # It counts as an owner too.
    return torch._C._storage_Use_Count(storage._cdata) == 2


def memory_identity(tensor: torch.Tensor) -> int:
    """Its storage's, or its own if it has no plain storage."""
    return storage_identity(tensor) if is_plain_tensor(tensor) else id(tensor)


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in torch.utils._pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
