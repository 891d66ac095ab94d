"""The element types that the IR has."""

import torch

LOW_PRECISION = (torch.float16, torch.bfloat16)

SHORT_NAMES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type that arithmetic on `dtype` is carried out in."""
    return torch.float32 if dtype in LOW_PRECISION else dtype


def lowest(dtype: torch.dtype) -> float:
    if dtype.is_floating_point:
        return float("-inf")
    return False if dtype is torch.bool else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> float:
    if dtype.is_floating_point:
        return float("inf")
    return True if dtype is torch.bool else torch.iinfo(dtype).max
