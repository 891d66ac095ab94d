"""Whether the `fp8` switch applies to a subgraph."""

import functools
import warnings

import torch

from fusionbackend.errors import StrictModeError
from fusionbackend.lowering.ir import Program
from fusionbackend.lowering.ir.dtypes import has_float8
from fusionbackend.lowering.ir.stages import Float8Request
from fusionbackend.options import Options

_DEFAULT_RECIPE = "tensor"


def float8_request(program: Program, options: Options) -> Float8Request | None:
    if options.fp8 is None:
        return None
    for device in dict.fromkeys(value.device for value in program.inputs):
        if not has_float8(device):
            cause = (
                f"the fp8 switch is on, but {torch.cuda.get_device_name(device)} has no FP8 matmuls, "
                "which need an NVIDIA card of compute capability 8.9 or later"
            )
            if options.strict:
                raise StrictModeError(f"strict mode allows no change of precision: {cause}")
            _warn_once(cause)
            return None
    return Float8Request(_DEFAULT_RECIPE if options.fp8 == "default" else options.fp8, options.fp8_exclude)


@functools.cache
def _warn_once(cause: str) -> None:
    warnings.warn(f"fusionbackend: {cause}. Every layer keeps its usual precision.", stacklevel=2)
