"""Faults to put into the compiler. A process has those that the variable INJECTED_FAULT names."""

import os

import torch

from fusionbackend import extend
from fusionbackend.executors.triton.codegen import formulas
from fusionbackend.extend import prims as P


def wrong_vjp():
    extend.register_op(torch.ops.aten.silu, vjp=lambda g, x: g * P.sigmoid(x))


def wrong_kernel():
    formulas._FLOAT32["sigmoid"] = "1.0 / (1.25 + tl.exp(-{0}))"


if "INJECTED_FAULT" in os.environ:
    globals()[os.environ["INJECTED_FAULT"]]()
