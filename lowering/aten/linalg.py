"""Matrix products, convolution and attention."""

from typing import Any

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.aten.registry import Call, aten, lowers, static
from fusionbackend.lowering.ir import Value
from fusionbackend.lowering.trees import map_leaves
from fusionbackend.lowering.unsupported import Unsupported


def _as_matrices(a: Value, b: Value) -> tuple[Value, Value]:
    if a.dtype != b.dtype:
        raise Unsupported("multiplies matrices of different dtypes")
    return (
        P.reshape(a, shape=(1, *a.shape)) if a.rank == 1 else a,
        P.reshape(b, shape=(*b.shape, 1)) if b.rank == 1 else b,
    )


@lowers(aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default, aten.vdot.default)
def matmul(call: Call, a: Value, b: Value) -> Value:
    return P.matmul(*_as_matrices(a, b))


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
def addmm(call: Call, addend: Value, a: Value, b: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    if addend.dtype != a.dtype:
        raise Unsupported("adds a tensor of another dtype")
    a, b = _as_matrices(a, b)
    addend = P.reshape(P.broadcast_to(addend, call.out.shape), shape=(*a.shape[:-1], b.shape[-1]))
    if beta == 1 and alpha == 1:
        return P.matmul(a, b, addend)
    scaled = P.widen(P.matmul(a, b)) * call.wide(alpha)
    if beta == 0:  # The addend is then ignored, NaNs and all.
        return P.overwrite(scaled, P.widen(addend)) if a.dtype.is_floating_point else scaled
    return scaled + P.widen(addend) * call.wide(beta)


@lowers(aten.addbmm.default)
def addbmm(call: Call, addend: Value, a: Value, b: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    count, rows, inner = a.shape
    side_by_side = P.reshape(P.transpose(a, 0, 1), shape=(rows, count * inner))
    return addmm(call, addend, side_by_side, P.reshape(b, shape=(count * inner, b.shape[2])), beta, alpha)


@lowers(aten.addr.default)
def addr(call: Call, addend: Value, a: Value, b: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    if not call.out.dtype.is_floating_point:
        raise Unsupported("takes integers")
    outer = P.reshape(call.wide(a), shape=(a.numel, 1)) * call.wide(b) * call.wide(alpha)
    return P.overwrite(outer, call.wide(addend)) if beta == 0 else outer + call.wide(addend) * call.wide(beta)


@lowers(aten._trilinear.default)
def bilinear(call: Call, a: Value, weight: Value, b: Value, *dims: Any) -> Value:
    if [list(each) for each in dims[:4]] != [
        [1, 3],
        [0],
        [1, 2],
        [2, 3],
    ] or not a.dtype == weight.dtype == b.dtype:
        raise Unsupported("is not the form that a bilinear layer has")
    (rows, inner), (outputs, _, columns) = a.shape, weight.shape
    side_by_side = P.reshape(P.transpose(weight, 0, 1), shape=(inner, outputs * columns))
    halfway = P.reshape(P.matmul(a, side_by_side), shape=(rows, outputs, columns))
    return P.matmul(halfway, P.reshape(b, shape=(rows, columns, 1)))


@lowers(aten.convolution.default)
def convolution(call: Call, x: Value, weight: Value, bias: Value | None, *settings: Any) -> Value:
    fixed = tuple(tuple(item) if isinstance(item, list) else item for item in map_leaves(settings, static))
    return P.convolution(x, weight, *([bias] if bias else []), shape=call.out.shape, settings=fixed)


def _attend(kernel: str, *operands: Value | None, dropout: float, causal: bool, scale: float | None) -> Value:
    given = [operand for operand in operands if operand]
    settings = {"dropout": static(dropout), "causal": causal, "window": None, "scale": static(scale)}
    return P.attention(*given, kernel=kernel, extras=("bias",) * (len(given) - 3), **settings)


@lowers(aten._scaled_dot_product_flash_attention_for_cpu.default, used_results=1)
def cpu_attention(
    call: Call,
    q: Value,
    k: Value,
    v: Value,
    dropout: float = 0.0,
    causal: bool = False,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> Value:
    return _attend("cpu", q, k, v, attn_mask, dropout=dropout, causal=causal, scale=scale)


@lowers(aten._scaled_dot_product_flash_attention.default, used_results=1)
def flash_attention(
    call: Call,
    q: Value,
    k: Value,
    v: Value,
    dropout: float = 0.0,
    causal: bool = False,
    debug_mask: bool = False,
    scale: float | None = None,
) -> Value:
    return _attend("flash", q, k, v, dropout=dropout, causal=causal, scale=scale)


def _lower_masked_attention(op: Any, kernel: str) -> None:
    @lowers(op, used_results=1)
    def attention(
        call: Call,
        q: Value,
        k: Value,
        v: Value,
        bias: Value | None,
        keep_row_sums: bool,
        dropout: float = 0.0,
        causal: bool = False,
        debug_mask: bool = False,
        scale: float | None = None,
    ) -> Value:
        return _attend(kernel, q, k, v, bias, dropout=dropout, causal=causal, scale=scale)


_lower_masked_attention(aten._scaled_dot_product_efficient_attention.default, "efficient")
_lower_masked_attention(aten._scaled_dot_product_cudnn_attention.default, "cudnn")
