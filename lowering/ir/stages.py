"""The loop that runs every list of rewrites."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fusionbackend.lowering.ir.nodes import IRError, Node, Primitive, Program
from fusionbackend.lowering.ir.verify import verify

# Takes a stage's name, the program after it, and the seconds that it took.
Watcher = Callable[[str, Program, float], None]


class Float8Request(NamedTuple):
    """What the switches `fp8` and `fp8_exclude` say."""

    recipe: str
    excluded: tuple[str, ...]


@dataclass(frozen=True)
class Context:
    """What a stage may know besides its program."""

    # For each input. It is empty once gradients have been derived.
    needs_gradient: Sequence[bool] = ()
    # Whether a stage may state assumptions about the inputs, which each call then checks.
    may_assume: bool = False
    # Whether some executor fuses kernels, and whether the first that does compiles many of them quickly.
    fuses: bool = True
    compiles_quickly: bool = True
    # Whether some executor generates attention kernels for a device.
    scores_attention: Callable[[torch.device], bool] = lambda _: False
    # Whether some executor has a fast kernel on a device for a primitive that only a rewrite brings in.
    generates: Callable[[Primitive, torch.device], bool] = lambda *_: False
    # Whether some library runs an `attention` node from its window and lengths, with no matrix for them.
    takes_flags: Callable[[Node], bool] = lambda _: False
    # Whether a stage that may not assume may still rely on generous bounds, which each call then checks.
    may_bound: bool = False
    # Puts a line in the report, on a rewrite that users look for.
    tell: Callable[[str], None] = lambda _: None
    # Set if large linear layers are to run in float8.
    float8: Float8Request | None = None
    # Takes each matmul that then keeps its precision, and why it does.
    note_float8_obstacle: Callable[[Node, str], None] = lambda *_: None


class Stage(NamedTuple):
    name: str
    # With nothing to do it may return the program that it was given, which is then not verified again.
    rewrite: Callable[[Program, Context], Program]


def run_stages(stages: Iterable[Stage], program: Program, context: Context, watch: Watcher | None) -> Program:
    for name, rewrite in stages:
        started, before = time.perf_counter(), program
        try:
            program = rewrite(program, context)
            if program is not before:
                verify(program)
        except IRError as error:
            raise IRError(f"in the stage {name}: {error}") from error
        if watch:
            watch(name, program, time.perf_counter() - started)
    return program
