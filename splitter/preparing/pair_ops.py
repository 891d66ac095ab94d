"""Ops on complex tensors, each written for *pairs*: real tensors with a last dimension of 2.

As in eager, a conjugate shares its memory with the original, and takes effect where it is read.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# How an operand holds its number.
REAL, PAIRS, CONJUGATE = "real", "pairs", "conjugate"


def _parts(x: Any, form: str, dtype: torch.dtype) -> tuple[Any, Any]:
    if not isinstance(x, Tensor):
        return (x.real, x.imag) if isinstance(x, complex) else (x, 0.0)
    if form == REAL:
        return x.to(dtype), 0.0
    real, imaginary = x.to(dtype).unbind(-1)
    return real, -imaginary if form == CONJUGATE else imaginary


def _paired(real: Tensor, imaginary: Any, order: Sequence[int]) -> Tensor:
    imaginary = (
        imaginary.to(real.device) if isinstance(imaginary, Tensor) else torch.full_like(real, imaginary)
    )
    pairs = torch.stack([part.permute(order) for part in torch.broadcast_tensors(real, imaginary)], -1)
    return pairs.contiguous().permute(*map(order.index, range(len(order))), len(order))


def _polar(length: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    if length.requires_grad:  # Eager's gradient has the length's sign as a factor.
        length = torch.where(length < 0, 2 * length.detach() - length, length.abs())
    return length * angle.cos(), length * angle.sin()


# Each takes the real and the imaginary part of every operand.
_FORMULAS: dict[str, Callable[..., tuple[Any, Any]]] = {
    "add": lambda a, b, c, d: (a + c, b + d),
    "sub": lambda a, b, c, d: (a - c, b - d),
    "mul": lambda a, b, c, d: (a * c - b * d, a * d + b * c),
    "neg": lambda a, b: (-a, -b),
    "conj_physical": lambda a, b: (a, -b),
    "complex": lambda a, _, c, __: (a, c),
    "polar": lambda a, _, c, __: _polar(a, c),
}
# The number of operands of each.
ARITHMETIC = {name: formula.__code__.co_argcount // 2 for name, formula in _FORMULAS.items()}


def complex_arithmetic(
    name: str, forms: Sequence[str], dtype: torch.dtype, order: Sequence[int], *operands: Any
) -> Tensor:
    """`dtype` is that of the result's parts, and `order` its dimensions from outermost to innermost."""
    parts = (part for x, form in zip(operands, forms) for part in _parts(x, form, dtype))
    return _paired(*_FORMULAS[name](*parts), order)


def _dim(pairs: Tensor, dim: int, extra: int = 0) -> int:
    return dim % max(pairs.dim() - 1 + extra, 1)


def _listed(items: Sequence[Any]) -> Sequence[Any]:
    return items[0] if len(items) == 1 and isinstance(items[0], tuple | list) else items


def _getitem(pairs: Tensor, index: Any) -> Tensor:
    has_ellipsis = index is ... or (isinstance(index, tuple) and any(item is ... for item in index))
    if not has_ellipsis:
        return pairs[index]
    return operator.getitem(pairs, (*(index if isinstance(index, tuple) else [index]), slice(None)))


# Each takes pairs, then the method's other arguments, and moves whole pairs.
MOVEMENTS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("view_as_real", "view_as_complex", "conj"), lambda x: x.view(x.shape)),
    "real": lambda x: x[..., 0],
    "imag": lambda x: x[..., 1],
    "getitem": _getitem,
    "view": lambda x, *shape: x.view(*_listed(shape), 2),
    "reshape": lambda x, *shape: x.reshape(*_listed(shape), 2),
    "expand": lambda x, *shape: x.expand(*_listed(shape), 2),
    "repeat": lambda x, *counts: x.repeat(*_listed(counts), 1),
    "permute": lambda x, *dims: x.permute(*(_dim(x, dim) for dim in _listed(dims)), -1),
    "transpose": lambda x, dim0, dim1: x.transpose(_dim(x, dim0), _dim(x, dim1)),
    "unsqueeze": lambda x, dim: x.unsqueeze(_dim(x, dim, extra=1)),
    "squeeze": lambda x, dim=None: x.squeeze() if dim is None else x.squeeze(_dim(x, dim)),
    "flatten": lambda x, start_dim=0, end_dim=-1: x.flatten(_dim(x, start_dim), _dim(x, end_dim)),
    "narrow": lambda x, dim, start, length: x.narrow(_dim(x, dim), start, length),
    "select": lambda x, dim, index: x.select(_dim(x, dim), index),
    "index_select": lambda x, dim, index: x.index_select(_dim(x, dim), index),
    "contiguous": lambda x: x.contiguous(),
    "clone": lambda x: x.clone(),
    "detach": lambda x: x.detach(),
    "to": lambda x, device, dtype: x.to(device, dtype),
}


def complex_movement(name: str, *args: Any, **kwargs: Any) -> Tensor:
    return MOVEMENTS[name](*args, **kwargs)
