"""Finds the user's code behind a node of a Dynamo graph."""

import functools
import linecache
import operator
import os
import re
import traceback

import torch
from torch import fx

from fusionbackend.lowering.ir import Origin

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in ', re.MULTILINE)
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
# Dynamo also traces the launch of a user's Triton kernel.
_TRITON_LAUNCH = os.path.join("triton", "runtime", "jit.py")
_DYNAMOS_ENTRY = os.path.join("_dynamo", "convert_frame.py")


def op_name(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", str(node.target))


def is_in_place(node: fx.Node) -> bool:
    name = op_name(node).split(".")[0]
    by_name = name.endswith("_") and not name.endswith("__") and getattr(operator, name, None) is None
    augmented = getattr(operator, name, None) is node.target and name.startswith("i") and name != "invert"
    return by_name or augmented or name in ("setitem", "__setitem__") or "out" in node.kwargs


def _is_library(file: str) -> bool:
    return file.startswith(_TORCH_FOLDER) or file.endswith((_TRITON_LAUNCH, os.sep + "contextlib.py"))


def code_at(file: str, line: int) -> str:
    return linecache.getline(file, line).strip()


@functools.lru_cache(maxsize=4096)
def _innermost_user_frame(stack_trace: str) -> tuple[str, int]:
    frames = [(file, int(line)) for file, line in _FRAME.findall(stack_trace)]
    return ([x for x in frames if not _is_library(x[0])] or frames or [("", 0)])[-1]


def user_place(stack_trace: str) -> tuple[str, int]:
    """The user's innermost line in a trace from Dynamo, or else the one that waits for this compile."""
    place = _innermost_user_frame(stack_trace)
    return _waiting_caller() or place if _is_library(place[0]) else place


def has_user_code(stack_trace: str) -> bool:
    return not _is_library(_innermost_user_frame(stack_trace)[0])


def _waiting_caller() -> tuple[str, int] | None:
    frames = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_stack(None)
        if not str(frame.f_globals.get("__name__")).startswith("fusionbackend.")
    ]
    dynamo = min(
        (i for i, (file, _) in enumerate(frames) if file.endswith(_DYNAMOS_ENTRY)), default=len(frames)
    )
    return next((frame for frame in frames[dynamo:] if not _is_library(frame[0])), None)


def origin_of(node: fx.Node) -> Origin:
    file, line = _innermost_user_frame(node.meta.get("stack_trace") or "")
    if file.endswith(_TRITON_LAUNCH):  # After a graph break, a kernel's launch is a graph by itself.
        file, line = _waiting_caller() or (file, line)
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    module = re.sub(r"^[LG]\['(\w+)'\]", r"\1", modules[-1][0]) if modules else ""
    return Origin(op_name(node), file, line, module)
