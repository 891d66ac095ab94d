"""The element types that the IR has, each with all that is known of it."""

from typing import NamedTuple

import torch


class DType(NamedTuple):
    # Its name in printed programs, and in each library that has it.
    short: str
    triton: str
    nvfuser: str | None = None
    cudnn: str | None = None
    # The type that arithmetic on it is carried out in, if that is another.
    computed_in: torch.dtype | None = None


DTYPES = {
    torch.bool: DType("bool", "int1", "Bool"),
    torch.uint8: DType("u8", "uint8"),
    torch.int8: DType("i8", "int8"),
    torch.int16: DType("i16", "int16"),
    torch.int32: DType("i32", "int32", "Int32", "INT32"),
    torch.int64: DType("i64", "int64", "Int", "INT64"),
    # Only foreign code makes and reads it, as the state of a generator that its backward needs.
    torch.uint64: DType("u64", "uint64"),
    torch.float8_e4m3fn: DType("e4m3", "float8e4nv", computed_in=torch.float32),
    torch.float8_e5m2: DType("e5m2", "float8e5", computed_in=torch.float32),
    torch.float16: DType("f16", "float16", "Half", "HALF", computed_in=torch.float32),
    torch.bfloat16: DType("bf16", "bfloat16", "BFloat16", "BFLOAT16", computed_in=torch.float32),
    torch.float32: DType("f32", "float32", "Float", "FLOAT"),
    torch.float64: DType("f64", "float64", "Double"),
}
LOW_PRECISION = tuple(dtype for dtype, facts in DTYPES.items() if facts.computed_in and dtype.itemsize == 2)
# These are only cast, moved, and multiplied by `scaled_matmul`.
FLOAT8 = tuple(dtype for dtype in DTYPES if dtype.is_floating_point and dtype.itemsize == 1)
# That of the first NVIDIA cards that convert and multiply them.
_FLOAT8_CAPABILITY = (8, 9)


def has_float8(device: torch.device) -> bool:
    """Other devices than GPUs emulate it."""
    if device.type != "cuda":
        return True
    return not torch.version.hip and torch.cuda.get_device_capability(device) >= _FLOAT8_CAPABILITY


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return DTYPES[dtype].computed_in or dtype


def lowest(dtype: torch.dtype) -> float:
    if dtype.is_floating_point:
        return float("-inf")
    return False if dtype is torch.bool else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> float:
    if dtype.is_floating_point:
        return float("inf")
    return True if dtype is torch.bool else torch.iinfo(dtype).max
