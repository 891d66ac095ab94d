"""Chooses the linear layers that run in float8, and tells why each other matmul does not."""

import fnmatch
import itertools
import re
from collections import Counter
from collections.abc import Container, Iterator, Sequence

import torch

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.autodiff.vjp import active_values
from fusionbackend.lowering.ir import Context, Kind, Node, Program, Value, rewrite
from fusionbackend.lowering.ir.matching import Uses, base_of
from fusionbackend.lowering.ir.printer import format_origin
from fusionbackend.lowering.ir.stages import Float8Request
from fusionbackend.lowering.symbolic.sizes import depends_on_data, hint
from fusionbackend.lowering.transforms.heads.finding import find_logits
from fusionbackend.lowering.transforms.siblings import is_weight

RECIPES = {
    "tensor": P.Rounding(by_row=False, cotangent_dtype=torch.float8_e5m2),
    "row": P.Rounding(by_row=True, cotangent_dtype=torch.float8_e4m3fn),
}
# Routers and adapters are narrower.
_LEAST_WIDTH = 512
# A returned product that is this wide is taken for logits, even in a graph with no other layer.
_SMALL_VOCABULARY = 16384
# On an H100: what float8 saves on each multiplication, and the time to move a byte and to run a small kernel.
_SAVED_SECONDS, _BYTE_SECONDS, _KERNEL_SECONDS = 1.3e-15, 3.8e-13, 2e-6
_LEAST_GAIN = 1.1
# A wide product can add an adapter's update by itself. After a float8 one, each element takes another trip.
_UPDATE_BYTES = 5
# A layer that widens is as a rule followed by an activation, which only a wide product takes as its epilogue.
_EPILOGUE_BYTES = 2
_LAYER_NUMBER = re.compile(r"(?<=\.)(\d+)(?=\.|$)")


def choose_layers(program: Program, context: Context) -> Program:
    if not (request := context.float8):
        return program
    obstacles = obstacles_in(program, context.needs_gradient, request)
    for line in _report(obstacles, request.recipe):
        context.tell(line)
    for node, obstacle in obstacles.items():
        if obstacle:
            context.note_float8_obstacle(node, obstacle)
    chosen = {node for node, obstacle in obstacles.items() if obstacle is None}

    def rule(node: Node, operands: list[Value]) -> list[Value] | None:
        return [P.matmul(*operands, float8=RECIPES[request.recipe])] if node in chosen else None

    return rewrite(program, rule) if chosen else program


def obstacles_in(
    program: Program, needs_gradient: Sequence[bool], request: Float8Request
) -> dict[Node, str | None]:
    """For each matmul, why it keeps its precision."""
    products = [node for node in program.nodes if node.prim in (P.matmul, P.grouped_matmul, P.grouped_outer)]
    uses = Uses(program)
    heads = _heads(program, uses, [node for node in products if _is_linear(node)])
    found = {node: _obstacle(node, heads, request) for node in products}
    active = active_values(program.nodes, list(itertools.compress(program.inputs, needs_gradient)))
    candidates = [node for node in products if found[node] is None]
    readers = Counter(node.inputs[0] for node in candidates)
    for node in candidates:
        if not _gains(node, active, readers[node.inputs[0]], _is_adapted(node.output, uses)):
            found[node] = "it is too small for the casts to pay"
    return found


def _is_linear(node: Node) -> bool:
    return node.prim is P.matmul and node.output.rank == 2 and is_weight(node.inputs[1])


def _obstacle(node: Node, heads: Container[Node], request: Float8Request) -> str | None:
    x, weight = node.inputs[:2]
    if pattern := next((each for each in request.excluded if _names(each, node.origin.module)), None):
        return f"fp8_exclude has {pattern!r}"
    if node.prim is not P.matmul:
        return "it is a grouped product"
    if not _is_linear(node):
        return "it is not a linear layer, whose second factor is one stored matrix"
    if node in heads:
        return "it is an output head"
    if x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return f"it is in {x.dtype}"
    if x.device.type not in ("cuda", "cpu"):
        return f"it runs on {x.device}"
    if min(map(hint, weight.shape)) < _LEAST_WIDTH:
        return f"its weight has a side below {_LEAST_WIDTH}, as those of routers and adapters do"
    if not all(isinstance(size, int) and size % P.FLOAT8_ALIGNMENT == 0 for size in weight.shape):
        return f"its weight has a side that is not a fixed multiple of {P.FLOAT8_ALIGNMENT}"
    return "its number of rows depends on data" if depends_on_data(x.shape) else None


def _names(pattern: str, module: str) -> bool:
    """Whether the pattern matches a run of whole parts of the module's path."""
    return bool(module) and fnmatch.fnmatchcase(f".{_path(module)}.", f"*.{pattern}.*")


def _path(module: str) -> str:
    """As `named_modules` writes it. Dynamo may write an index or a lookup."""
    return re.sub(r"\[['\"]?([^]'\"]*)['\"]?\]", r".\1", module).replace("._modules.", ".")


def _heads(program: Program, uses: Uses, layers: Sequence[Node]) -> set[Node]:
    """The layers whose result is scored, or is wide and only returned, or whose weight is an embedding."""
    logits = {value for group in find_logits(program) for value in group}
    tables = {_stored(node.inputs[0]) for node in program.nodes if node.prim is P.gather}

    def is_only_returned(value: Value) -> bool:
        return all(_keeps_logits(node) and is_only_returned(node.output) for node in uses[value])

    def is_wide(node: Node) -> bool:
        inner, width = map(hint, node.inputs[1].shape)
        return width > inner and (width >= _SMALL_VOCABULARY or (len(layers) > 1 and node is layers[-1]))

    return {
        node
        for node in layers
        if node.output in logits
        or _stored(node.inputs[1]) in tables
        or (is_wide(node) and is_only_returned(node.output))
    }


def _stored(weight: Value) -> Value:
    return base_of(weight, Kind.VIEW, P.convert, P.stop_gradient)


def _keeps_logits(node: Node) -> bool:
    """Views, casts, biases, scales and caps do."""
    if node.prim.kind is not Kind.POINTWISE:
        return node.prim.kind is Kind.VIEW
    return sum(base_of(x).numel == node.output.numel for x in node.inputs) == 1


def _is_adapted(result: Value, uses: Uses) -> bool:
    """Whether a product of low rank is added to it, as in LoRA."""

    def is_update(value: Value) -> bool:
        node = base_of(value, Kind.VIEW, P.convert, P.mul).made_by(P.matmul)
        return node is not None and hint(node.inputs[0].shape[-1]) < _LEAST_WIDTH

    return any(
        _is_adapted(node.output, uses)
        if node.prim in (P.reshape, P.convert)
        else node.prim is P.add and any(is_update(x) for x in node.inputs if x is not result)
        for node in uses[result]
    )


def _gains(layer: Node, active: Container[Value], readers: int, is_adapted: bool) -> bool:
    """Whether its products save more time than its casts take. All `readers` of its input share that cast."""
    x, weight = layer.inputs[:2]
    to_input, to_weight = x in active, weight in active
    has_backward = to_input or to_weight
    # A maximum and a cast each read the matrix, and each product reads a copy of its own.
    size = _stored(weight).dtype.itemsize
    moved = hint(weight.numel) * (2 * size + 1 + (size + 1) * to_input)
    moved += hint(x.numel) * (3 + 2 * to_weight) // readers
    moved += hint(layer.output.numel) * (2 * has_backward + to_input + to_weight)
    moved += hint(layer.output.numel + x.numel * to_input) * _UPDATE_BYTES * is_adapted
    moved += hint(layer.output.numel) * _EPILOGUE_BYTES * (hint(weight.shape[1]) > hint(weight.shape[0]))
    kernels = 3 + to_input + (2 + to_weight) / readers + 2 * has_backward
    saved = hint(x.numel * weight.shape[1]) * (1 + to_input + to_weight) * _SAVED_SECONDS
    return saved > _LEAST_GAIN * (moved * _BYTE_SECONDS + kernels * _KERNEL_SECONDS)


def _report(obstacles: dict[Node, str | None], recipe: str) -> Iterator[str]:
    """Repeated layers share one name, such as `layers.{0..3}.up`."""
    places: dict[str, dict[tuple[str, str], list[str]]] = {}
    for node, obstacle in obstacles.items():
        emulated = ", emulated on the CPU" * (node.output.device.type == "cpu")
        verdict = f"not in FP8, since {obstacle}" if obstacle else f"in FP8 by the {recipe} recipe{emulated}"
        name = _path(node.origin.module) or format_origin(node.origin) or node.prim.name
        before, *rest = _LAYER_NUMBER.split(name, maxsplit=1)
        places.setdefault(verdict, {}).setdefault((before, "".join(rest[1:])), []).extend(rest[:1])
    for verdict, names in places.items():
        listed = (before + _span(numbers) + after for (before, after), numbers in names.items())
        yield f"{verdict}: {', '.join(listed)}"


def _span(numbers: Sequence[str]) -> str:
    ordered = sorted(set(map(int, numbers)))
    if len(ordered) < 2:
        return "".join(map(str, ordered))
    is_run = ordered[-1] - ordered[0] + 1 == len(ordered)
    return f"{{{ordered[0]}..{ordered[-1]}}}" if is_run else f"{{{','.join(map(str, ordered))}}}"
