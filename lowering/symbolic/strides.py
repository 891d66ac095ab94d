"""How tensors lie in memory."""

from collections.abc import Iterable, Sequence

import torch

from fusionbackend.lowering.symbolic.arithmetic import row_major_strides
from fusionbackend.lowering.symbolic.sizes import Shape, Size, hint, memoised


def dense_strides(shape: Shape, order: Sequence[int]) -> Shape:
    """Strides without gaps, with the dimensions in `order` from outermost to innermost."""
    by_dim = dict(zip(order, row_major_strides([shape[dim] for dim in order])))
    return tuple(by_dim[dim] for dim in range(len(shape)))


@memoised
def memory_order(shape: Shape, strides: Shape) -> tuple[int, ...]:
    """Dimensions from outermost to innermost. One that takes no room keeps its place."""
    movable = [dim for dim, size in enumerate(shape) if size != 1 and strides[dim] != 0]
    ranked = iter(sorted(movable, key=lambda dim: -hint(strides[dim])))
    return tuple(next(ranked) if dim in movable else dim for dim in range(len(shape)))


def same_layout(shape: Shape, a: Shape, b: Shape) -> bool:
    return 0 in shape or all(size == 1 or p == q for size, p, q in zip(shape, a, b, strict=True))


@memoised
def densified(shape: Shape, strides: Shape) -> Shape:
    """The strides of a gapless tensor that is ordered like the given one."""
    dense = dense_strides(shape, memory_order(shape, strides))
    return strides if same_layout(shape, strides, dense) else dense


def is_dense(shape: Shape, strides: Shape) -> bool:
    return densified(shape, strides) == strides


def extent(shape: Shape, strides: Shape) -> Size:
    """How many elements lie from the first to the last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


def may_overlap(shape: Shape, strides: Shape) -> bool:
    """False only if no two elements share memory, whatever the symbols' values."""
    if is_dense(shape, strides):
        return False
    reach = 1
    for dim in reversed(memory_order(shape, strides)):
        size, stride = shape[dim], strides[dim]
        if not (isinstance(size, int) and isinstance(stride, int)) or (size > 1 and stride < reach):
            return True
        reach += (size - 1) * stride
    return False


@memoised
def reshape_groups(old: Shape, new: Shape) -> tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]:
    """The shortest runs of old and new dimensions that hold the same elements. Ones are left out."""
    old_dims = [dim for dim, size in enumerate(old) if size != 1]
    new_dims = [dim for dim, size in enumerate(new) if size != 1]
    groups = []
    while old_dims or new_dims:
        left: list[int] = []
        right: list[int] = []
        left_size: Size = 1
        right_size: Size = 1
        while (old_dims or new_dims) and (left_size != right_size or not left):
            if old_dims and (not new_dims or hint(left_size) <= hint(right_size)):
                left.append(old_dims.pop(0))
                left_size = left_size * old[left[-1]]
            else:
                right.append(new_dims.pop(0))
                right_size = right_size * new[right[-1]]
        groups.append((tuple(left), tuple(right)))
    return tuple(groups)


@memoised
def reshaped_strides(old: Shape, strides: Shape, new: Shape) -> Shape | None:
    """The strides of a reshape, if it needs no copy."""
    result = list(row_major_strides(new))
    if 0 in old or 0 in new:
        return tuple(result)
    for old_dims, new_dims in reshape_groups(old, new):
        if any(strides[a] != strides[b] * old[b] for a, b in zip(old_dims, old_dims[1:])):
            return None
        step = strides[old_dims[-1]] if old_dims else 1
        for dim in reversed(new_dims):
            result[dim] = step
            step = step * new[dim]
    # Libraries inspect the strides of ones too, so those get the conventional value.
    for dim in reversed(range(len(new) - 1)):
        if new[dim] == 1:
            spans = [size * stride for size, stride in zip(new[dim + 1 :], result[dim + 1 :])]
            result[dim] = max(spans, key=hint)
    return tuple(result)


def with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """`tensor`, or a copy of it if its elements do not lie as `strides` says."""
    if tensor.stride() == strides or same_layout(tensor.shape, tensor.stride(), strides):
        return tensor
    result = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    first = tuple(slice(None) if stride else slice(1) for stride in strides)
    result[first] = tensor[first]
    return result


def tile_exactly(spans: Iterable[tuple[int, Size]], length: Size) -> bool:
    """Whether spans, each a start and a size, cover `length` elements with no gap or overlap."""
    reached: Size = 0
    for start, size in sorted(spans, key=lambda span: span[0]):
        if start != reached or size == 0:
            return False
        reached = start + size
    return reached == length
