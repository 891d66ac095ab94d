"""Finds the fast paths that a pass misses. To add one for forward, list its finder at the end."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fusionbackend.compiling.derivation import Derivation
from fusionbackend.executors import Executor, likely_picoseconds
from fusionbackend.lowering import prims as P
from fusionbackend.lowering.ir import Kind, Node, Origin, Program, Value
from fusionbackend.lowering.ir.dtypes import LOW_PRECISION
from fusionbackend.lowering.ir.matching import Uses
from fusionbackend.lowering.ir.printer import format_origin
from fusionbackend.lowering.transforms.heads.chunking import SMALLEST_BYTES
from fusionbackend.lowering.transforms.rows.dims import PRODUCTS
from fusionbackend.lowering.transforms.rows.skipping import Skipping
from fusionbackend.reporting import remedies
from fusionbackend.reporting.findings import BYTES_PER_SECOND
from fusionbackend.reporting.records import Finding, Place
from fusionbackend.reporting.text import mebibytes

# How many more times forward and backward move scores that are stored, and logits that stay whole.
_TRIPS_OF_SCORES, _TRIPS_OF_LOGITS = 8, 2
# What torch's kernels lose against cuDNN in forward and backward, in units of forward's time.
_LOSS_WITHOUT_CUDNN = 1.5
# What FP8 saves in a layer's three products, in units of forward's time.
_GAIN_OF_FLOAT8 = 1.0
# A path that saves less than a kernel's launch is not worth the user's time.
_LEAST_SECONDS = 2e-6


class Miss(NamedTuple):
    kind: str
    origin: Origin
    cause: str
    remedy: str
    # What each call loses, roughly.
    seconds: float

    def as_finding(self) -> Finding:
        return Finding(self.kind, Place.of(self.origin), self.cause, self.remedy, self.seconds)


Finder = Callable[[Program, Derivation, Sequence[Executor]], Iterator[Miss]]


def missed_paths(derivation: Derivation, executors: Sequence[Executor]) -> list[Miss]:
    programs = _with_bodies(derivation.forward)
    misses = (
        miss for program in programs for find in _FINDERS for miss in find(program, derivation, executors)
    )
    return [miss for miss in misses if miss.seconds >= _LEAST_SECONDS]


def unskipped_rows(backward: Skipping) -> list[Miss]:
    """Its seconds are those of the matmuls that take all rows. Only a run tells how many are of no use."""
    if (node := backward.obstacle) is None:
        return []
    whole = (x for x in backward.program.nodes if x.prim in PRODUCTS and not backward.root_at(x))
    name = format_origin(node.origin) or node.prim.name
    cause = f"no row is skipped below {name}, which joins rows or has a rule of its own"
    remedy = remedies.matching(remedies.UNSKIPPED_ROWS, node.origin.op) or ""
    return [Miss("skipped_rows", node.origin, cause, remedy, sum(map(likely_picoseconds, whole)) / 1e12)]


def _with_bodies(program: Program) -> list[Program]:
    bodies = (body for node in program.nodes if node.prim in (P.routine, P.branch) for body in node.programs)
    return [program, *(inner for body in bodies for inner in _with_bodies(body))]


def _stored_scores(program: Program, derivation: Derivation, _: Sequence[Executor]) -> Iterator[Miss]:
    softmaxes = [node for node in program.nodes if node.prim is P.softmax_stats and node.output.rank > 2]
    uses = Uses(program) if softmaxes else {}
    for node in softmaxes:
        scores = node.inputs[0]
        if scores.device.type != "cuda" and not derivation.context.scores_attention(scores.device):
            continue
        before = _product_near(scores, lambda x: [(x.node, x.node.inputs)] if x.node else [])
        after = _product_near(node.outputs[0], lambda x: [(user, user.outputs) for user in uses[x]])
        if before and after:
            is_written_out = node.origin.op not in ("scaled_dot_product_attention", "flex_attention")
            remedy = remedies.WRITTEN_OUT_ATTENTION if is_written_out else remedies.UNFUSED_ATTENTION
            if is_written_out and before.output.dtype not in LOW_PRECISION:
                remedy = remedies.WIDE_WRITTEN_OUT_ATTENTION
            size = scores.likely_bytes
            cause = f"This attention runs in no fused kernel, so it stores {mebibytes(size)} of scores."
            yield Miss("attention", node.origin, cause, remedy, _TRIPS_OF_SCORES * size / BYTES_PER_SECOND)


def _product_near(
    start: Value, neighbours: Callable[[Value], list[tuple[Node, Sequence[Value]]]]
) -> Node | None:
    """A batched matmul that only elementwise work, views and copies keep apart from `start`."""
    seen, pending = {start}, [start]
    while pending:
        for node, values in neighbours(pending.pop()):
            if node.prim is P.matmul and node.output.rank > 2:
                return node
            if node.prim.kind in (Kind.POINTWISE, Kind.VIEW, Kind.MOVEMENT):
                pending += [value for value in values if value not in seen]
                seen.update(values)
    return None


def _attention_without_cudnn(
    program: Program, derivation: Derivation, executors: Sequence[Executor]
) -> Iterator[Miss]:
    libraries = [executor for executor in executors if executor.takes_flags]
    for node in program.nodes:
        if node.prim is not P.attention or node.output.device.type != "cuda":
            continue
        if node.output.dtype not in LOW_PRECISION:
            why, remedy = "it is in float32", remedies.WIDE_ATTENTION
        elif not libraries:
            why, remedy = "the cudnn executor is not in use", remedies.NO_CUDNN
        elif not derivation.context.takes_flags(node):
            why = "; ".join(f"{each.name} declined {why}" for each in libraries for why in each.declined)
            remedy = remedies.UNFUSED_ATTENTION
        else:
            continue
        seconds = _LOSS_WITHOUT_CUDNN * likely_picoseconds(node) / 1e12
        yield Miss(
            "attention", node.origin, f"Torch's kernel runs it instead of cuDNN: {why}.", remedy, seconds
        )


def _whole_logits(program: Program, derivation: Derivation, _: Sequence[Executor]) -> Iterator[Miss]:
    for node in program.nodes:
        if node.prim is P.matmul and (size := node.output.likely_bytes) >= SMALLEST_BYTES:
            opening = f"the logits of {format_origin(node.origin) or 'a matmul'} stay whole: "
            for why in {
                line.removeprefix(opening) for line in derivation.rewrites if line.startswith(opening)
            }:
                if remedy := remedies.matching(remedies.WHOLE_LOGITS, why):
                    cause = (
                        f"All {mebibytes(size)} of logits are stored, and not a few rows at a time: {why}."
                    )
                    yield Miss("loss", node.origin, cause, remedy, _TRIPS_OF_LOGITS * size / BYTES_PER_SECOND)


def _layers_without_float8(program: Program, derivation: Derivation, _: Sequence[Executor]) -> Iterator[Miss]:
    if program is not derivation.forward:
        return
    for node, why in derivation.float8_obstacles.items():
        if remedy := remedies.matching(remedies.NO_FLOAT8, why):
            seconds = _GAIN_OF_FLOAT8 * likely_picoseconds(node) / 1e12
            yield Miss("fp8", node.origin, f"This layer does not run in FP8, since {why}.", remedy, seconds)


_FINDERS: list[Finder] = [_stored_scores, _attention_without_cudnn, _whole_logits, _layers_without_float8]
