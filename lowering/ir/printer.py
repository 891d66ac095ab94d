"""Prints a program so that it reads like Python."""

import os
import textwrap
from typing import Any

import torch

from fusionbackend.lowering.ir.dtypes import DTYPES
from fusionbackend.lowering.ir.matching import base_of
from fusionbackend.lowering.ir.nodes import PRIMITIVES, Origin, Program, TensorType, Value


def format_type(type: TensorType) -> str:
    return "opaque" if type.opaque else f"{DTYPES[type.dtype].short}{list(type.shape)}"


def format_origin(origin: Origin) -> str:
    """One line, whatever the user's names hold, so that it is safe in a comment."""
    place = f"{os.path.basename(origin.file)}:{origin.line}" if origin.file else ""
    text = " ".join(part for part in (origin.op, origin.module, place) if part)
    return text.encode("unicode_escape").decode()


def _format_param(key: str, value: Any) -> str:
    if isinstance(value, Program):  # It goes by the name that its definition has just been given.
        return key
    return repr(str(value) if isinstance(value, torch.device) else value)


def format_program(program: Program, name: str = "program") -> str:
    names: dict[Value, str] = {value: f"a{index}" for index, value in enumerate(program.inputs)}
    lines = [f"def {name}("]
    lines += [f"    {names[value]}: {format_type(value.type)},  # {value.device}" for value in program.inputs]
    lines += [f"    {symbol}: int," for symbol in program.symbols]
    lines.append("):")
    place = ""
    for node in program.nodes:
        # A constant is shown where it is used.
        if node.outputs and (source := base_of(node.output).made_by(PRIMITIVES["constant"])):
            names[node.output] = repr(source.params["value"])
            continue
        scope = f" [{node.scope.name}]" if node.scope.name else ""
        if (origin := format_origin(node.origin) + scope) != place:
            place = origin
            lines.append(f"    # {origin}")
        nested = (format_program(x, key) for key, x in node.params.items() if isinstance(x, Program))
        lines += [textwrap.indent(text.rstrip(), "    ") for text in nested]
        for value in node.outputs:
            names[value] = f"t{len(names)}"
        arguments = [names[operand] for operand in node.inputs]
        arguments += [f"{key}={_format_param(key, value)}" for key, value in node.params.items()]
        targets = ", ".join(names[value] for value in node.outputs) or "()"
        types = ", ".join(format_type(value.type) for value in node.outputs)
        lines.append(f"    {targets} = {node.prim}({', '.join(arguments)})  # {types}")
    lines.append(f"    return [{', '.join(names[value] for value in program.outputs)}]")
    return "\n".join(lines) + "\n"
