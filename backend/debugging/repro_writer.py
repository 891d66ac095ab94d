"""Writes a standalone script for an excerpt. It describes the inputs, and saves them only if asked."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fusionbackend import extend
from fusionbackend.debugging.excerpt import IMPORTS, Excerpt
from fusionbackend.lowering import torch_internals
from fusionbackend.options import Options
from fusionbackend.reporting.output import write_file

_HEADER = '''"""Checks one function, forward and backward, against eager. --time also times it."""

'''


def write_repro(name: str, excerpt: Excerpt, options: Options) -> Path:
    inputs = excerpt.inputs
    folder = options.repro or options.cache_dir / "repros"
    path = folder / f"process{os.getpid()}_{re.sub(r'[^A-Za-z0-9_]+', '_', name)[:120]}.py"
    homes = list(map(torch_internals.storage_identity, inputs))
    lines = [f"    Input({_layout(x, homes.index(home))}{_contents(x)})," for x, home in zip(inputs, homes)]
    modules = extend.importable_modules()
    imports = [f"import {module}" for module in (*IMPORTS, "sys")]
    imports.append("from fusionbackend.repro import Input, main")
    imports += [f"sys.path.append({str(home)!a})\nimport {module}" for module, home in modules.items()]
    data = path.with_suffix(".safetensors")
    has_data = options.repro_tensors and _save(inputs, data)
    call = f"sys.exit(main(function, INPUTS, {','.join(options.executors)!r}{', __file__' * has_data}))"
    parts = [
        "\n".join(imports),
        excerpt.source,
        "\n".join(["INPUTS = [", *lines, "]"]),
        f'if __name__ == "__main__":\n    {call}',
    ]
    write_file(path, _HEADER + "\n\n".join(parts) + "\n")
    return path


def _layout(x: torch.Tensor, memory: int) -> str:
    shape, strides, (offset,) = (
        tuple(map(torch_internals.seen_value, sizes)) for sizes in (x.shape, x.stride(), [x.storage_offset()])
    )
    text = f"{shape}, {strides}, {x.dtype}, {str(x.device)!r}, memory={memory}"
    return text + f", offset={offset}" * bool(offset) + ", grad=True" * x.requires_grad


def _contents(x: torch.Tensor) -> str:
    """A few figures from which values of the same kind can be drawn."""
    if torch_internals.is_fake(x) or not x.numel():
        return ""
    values = x.detach().flatten()
    figures: Mapping[str, Any]
    if x.dtype is torch.bool:
        figures = {"mean": float(values.float().mean())}
    elif x.is_floating_point():
        wide = values.double()
        finite = wide[wide.isfinite()]
        spread = (finite.mean(), finite.std(correction=0), finite.min(), finite.max()) if len(finite) else ()
        figures = {
            name: float(f"{figure:.4g}") for name, figure in zip(("mean", "std", "low", "high"), spread)
        }
    else:
        # One negative value among the others marks labels to ignore, and those between are not valid.
        negative = values[values < 0].unique()
        is_marker = len(negative) == 1 and bool((values >= 0).any())
        plain = values[values >= 0] if is_marker else values
        figures = {"low": int(plain.min()), "high": int(plain.max())}
        figures |= {"marker": int(negative)} if is_marker else {}
        figures |= {"distinct": True} if len(values) > 1 and len(values.unique()) == len(values) else {}
    return "".join(f", {name}={value}" for name, value in figures.items())


def _save(inputs: Sequence[torch.Tensor], path: Path) -> bool:
    if any(map(torch_internals.is_fake, inputs)):
        return False
    try:
        from safetensors.torch import save_file

        path.parent.mkdir(parents=True, exist_ok=True)
        copies = (x.detach().cpu().clone(memory_format=torch.contiguous_format) for x in inputs)
        save_file({str(i): x for i, x in enumerate(copies)}, path)
    except Exception as error:
        warnings.warn(f"fusionbackend could not save a repro's tensors: {error}", stacklevel=2)
        return False
    return True
