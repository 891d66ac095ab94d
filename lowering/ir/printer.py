"""Prints a program so that it reads like Python."""

import os
from typing import Any

import torch

from fusionbackend.lowering import prims
from fusionbackend.lowering.ir.dtypes import SHORT_NAMES
from fusionbackend.lowering.ir.nodes import Origin, Program, TensorType, Value


def format_type(type: TensorType) -> str:
    return "opaque" if type.opaque else f"{SHORT_NAMES[type.dtype]}{list(type.shape)}"


def format_origin(origin: Origin) -> str:
    """One line, whatever the user's names hold, so that it is safe in a comment."""
    place = f"{os.path.basename(origin.file)}:{origin.line}" if origin.file else ""
    text = " ".join(part for part in (origin.op, origin.module, place) if part)
    return text.encode("unicode_escape").decode()


def _format_param(value: Any) -> str:
    return repr(str(value)) if isinstance(value, torch.device) else repr(value)


def format_program(program: Program, name: str = "program") -> str:
    names: dict[Value, str] = {value: f"a{index}" for index, value in enumerate(program.inputs)}
    lines = [f"def {name}("]
    lines += [f"    {names[value]}: {format_type(value.type)},  # {value.device}" for value in program.inputs]
    lines += [f"    {symbol}: int," for symbol in program.symbols]
    lines.append("):")
    place = ""
    for node in program.nodes:
        # A constant is shown where it is used.
        if (constant := prims.constant_value(node.output)) is not None:
            names[node.output] = repr(constant)
            continue
        if (origin := format_origin(node.origin)) != place:
            place = origin
            lines.append(f"    # {origin}")
        for value in node.outputs:
            names[value] = f"t{len(names)}"
        arguments = [names[operand] for operand in node.inputs]
        arguments += [f"{key}={_format_param(value)}" for key, value in node.params.items()]
        targets = ", ".join(names[value] for value in node.outputs)
        types = ", ".join(format_type(value.type) for value in node.outputs)
        lines.append(f"    {targets} = {node.prim}({', '.join(arguments)})  # {types}")
    lines.append(f"    return [{', '.join(names[value] for value in program.outputs)}]")
    return "\n".join(lines) + "\n"
