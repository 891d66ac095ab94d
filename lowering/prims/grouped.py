"""Products of a matrix whose rows are divided into groups, as the tokens of a mixture of experts are.

`ends` holds the row at which each group ends. Rows past the last end belong to no group.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

import fusionbackend.lowering.prims as P
from fusionbackend.lowering.ir import Kind, Node, Primal, Primitive, TensorType, Value, require

# Torch's grouped kernel takes addresses and strides that are multiples of this many bytes.
_ALIGNMENT = 16
_MOST_GROUPS_IN_ONE_KERNEL = 1023


class GroupedMatmul(Primitive):
    """Each group of rows times its own matrix, or that matrix's transpose. Other rows are uninitialised."""

    kind = Kind.LIBRARY

    def infer(self, rows: TensorType, matrices: TensorType, ends: TensorType, transposed: bool) -> TensorType:
        require(len(rows.shape) == 2 and len(matrices.shape) == 3, "the ranks are wrong")
        require(rows.dtype == matrices.dtype and ends.dtype is torch.int32, "the dtypes are wrong")
        inner, columns = matrices.shape[:0:-1] if transposed else matrices.shape[1:]
        require(rows.shape[1] == inner and ends.shape == matrices.shape[:1], "the shapes do not match")
        return rows.with_shape((rows.shape[0], columns))

    def reference(
        self, rows: torch.Tensor, matrices: torch.Tensor, ends: torch.Tensor, transposed: bool
    ) -> torch.Tensor:
        matrices = matrices.mT if transposed else matrices
        if _has_one_kernel(rows, matrices, ends):
            matrices = _aligned(matrices.mT).mT if matrices.stride(1) == 1 else _aligned(matrices)
            return torch.ops.aten._grouped_mm(_aligned(rows), matrices, ends.contiguous())
        result = rows.new_empty(len(rows), matrices.shape[2])
        for group, matrix in zip(_groups(ends), matrices):
            torch.mm(rows[group], matrix, out=result[group])
        return result

    def fold(self, rows: Value, matrices: Value, ends: Value, transposed: bool) -> Value | None:
        """Taking in a transpose gives the gradient the layout of the weights as they are stored."""
        turn = matrices.made_by(P.permute)
        if turn is None or turn.params["dims"] != (0, 2, 1):
            return None
        return self(rows, turn.inputs[0], ends, transposed=not transposed)

    def vjp(self, primal: Primal, g: Value, transposed: bool) -> list[Value | None]:
        rows, matrices, ends = primal.inputs
        pair = (g, rows) if transposed else (rows, g)
        return [grouped_product(g, matrices, ends, not transposed), grouped_outer(*pair, ends), None]


class GroupedOuter(Primitive):
    """`left[group].T @ right[group]` for each group, stacked."""

    kind = Kind.LIBRARY

    def infer(self, left: TensorType, right: TensorType, ends: TensorType) -> TensorType:
        require(len(left.shape) == len(right.shape) == 2 and len(ends.shape) == 1, "the ranks are wrong")
        require(left.dtype == right.dtype and ends.dtype is torch.int32, "the dtypes are wrong")
        require(left.shape[0] == right.shape[0], "the shapes do not match")
        return left.with_shape((ends.shape[0], left.shape[1], right.shape[1]))

    def reference(self, left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        if _has_one_kernel(left, right, ends):
            return torch.ops.aten._grouped_mm(_aligned(left).T, _aligned(right), ends.contiguous())
        result = left.new_empty(len(ends), left.shape[1], right.shape[1])
        for group, matrix in zip(_groups(ends), result):
            torch.mm(left[group].T, right[group], out=matrix)
        return result

    def vjp(self, primal: Primal, g: Value) -> list[Value | None]:
        left, right, ends = primal.inputs
        return [grouped_product(right, g, ends, transposed=True), grouped_product(left, g, ends), None]


class Listed(Primitive):
    """A grouped product with two lists that follow from its ends, for a generated kernel.

    If `picked` is a position, that factor is a table, and a last operand picks its rows. -1 picks zeros.
    """

    kind = Kind.LIBRARY

    def __init__(self, name: str, plain: Primitive) -> None:
        super().__init__(name)
        self._plain = plain

    def infer(self, *operands: TensorType, picked: int | None, **params: Any) -> Any:
        require(len(operands) == 5 + (picked is not None), "wrong number of lists")
        plain = list(operands[:3])
        if picked is not None:
            plain[picked] = plain[picked].with_shape((*operands[5].shape, plain[picked].shape[1]))
        return self._plain.infer(*plain, **params)

    def reference(self, *operands: torch.Tensor, picked: int | None, **params: Any) -> Any:
        plain = list(operands[:3])
        if picked is not None:
            plain[picked] = plain[picked][operands[5]].masked_fill_(operands[5][:, None] < 0, 0)
        return self._plain.reference(*plain, **params)

    def differentiable(self, node: Node) -> tuple[Sequence[Value], Sequence[Value]]:
        return (), ()


def _has_one_kernel(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor) -> bool:
    """For other dtypes torch too reads the ends on the host and multiplies group by group."""
    is_empty = 0 in (a.numel(), b.numel(), len(ends))
    return a.dtype is torch.bfloat16 and not is_empty and len(ends) <= _MOST_GROUPS_IN_ONE_KERNEL


def _groups(ends: torch.Tensor) -> Iterator[slice]:
    return itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()]))


def _aligned(x: torch.Tensor) -> torch.Tensor:
    """`x` in aligned rows. A group may then start at any row, which it could not in columns."""
    step, width = _ALIGNMENT // x.element_size(), x.shape[-1]
    *outer, inner = x.stride()
    lies_in_rows = inner == 1 and outer[-1] >= width and all(n > 0 and n % step == 0 for n in outer)
    if lies_in_rows and x.data_ptr() % _ALIGNMENT == 0:
        return x
    return x.new_empty(*x.shape[:-1], width + -width % step)[..., :width].copy_(x)


grouped_matmul = GroupedMatmul("grouped_matmul")
grouped_outer = GroupedOuter("grouped_outer")
listed_matmul = Listed("listed_matmul", grouped_matmul)
listed_outer = Listed("listed_outer", grouped_outer)


def grouped_product(rows: Value, matrices: Value, ends: Value, transposed: bool = False) -> Value:
    """`grouped_matmul` with zeros in the rows of no group."""
    product = grouped_matmul(rows, matrices, ends, transposed=transposed)
    if ends.shape == (0,):
        return P.overwrite(P.full_like(product, 0), product)
    last = P.convert(P.narrow(ends, 0, ends.shape[0] - 1, 1), torch.int64)
    masked = P.where(P.lt(P.positions(product, 0), last), product, 0)
    # The VJP rule reads no cotangent of those rows, so that needs no mask.
    return P.revalue(P.stop_gradient(masked), product)
