"""Finds the user's code behind a node of a Dynamo graph."""

import functools
import operator
import os
import re

import torch
from torch import fx

from fusionbackend.lowering.ir import Origin

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in ', re.MULTILINE)
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
# Dynamo also traces the launch of a user's Triton kernel.
_TRITON_LAUNCH = os.path.join("triton", "runtime", "jit.py")


def op_name(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", str(node.target))


def is_in_place(node: fx.Node) -> bool:
    name = op_name(node).split(".")[0]
    by_name = name.endswith("_") and not name.endswith("__") and getattr(operator, name, None) is None
    augmented = getattr(operator, name, None) is node.target and name.startswith("i") and name != "invert"
    return by_name or augmented or name in ("setitem", "__setitem__") or "out" in node.kwargs


@functools.lru_cache(maxsize=4096)
def _innermost_user_frame(stack_trace: str) -> tuple[str, int]:
    frames = [(file, int(line)) for file, line in _FRAME.findall(stack_trace)]
    users = [x for x in frames if not (x[0].startswith(_TORCH_FOLDER) or x[0].endswith(_TRITON_LAUNCH))]
    return (users or frames or [("", 0)])[-1]


def origin_of(node: fx.Node) -> Origin:
    file, line = _innermost_user_frame(node.meta.get("stack_trace") or "")
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    module = re.sub(r"^[LG]\['(\w+)'\]", r"\1", modules[-1][0]) if modules else ""
    return Origin(op_name(node), file, line, module)
