"""Which of a subgraph's tensors eager's backward reads, and which it reads only copies of.

The user may overwrite any other before backward, so ours must not rely on it.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fusionbackend.lowering import prims as P
from fusionbackend.lowering.frontend.aliases import Storage
from fusionbackend.lowering.ir import Kind, Value
from fusionbackend.lowering.ir.matching import base_of

_MARKERS = (P.stop_gradient, P.overwrite, P.revalue, P.either)


class EagerUse(NamedTuple):
    """Positions among some tensors."""

    saved: frozenset[int] = frozenset()
    copied: frozenset[int] = frozenset()


def use_of_inputs(inputs: Sequence[Storage], saved: Sequence[tuple[Storage, Value]]) -> EagerUse:
    """A copy may be a cast, a part, or joined to other tensors."""
    pending = [value for _, value in saved]
    reached = set(pending)
    while pending:
        node = pending.pop().node
        if node is None:
            continue
        if node.prim is P.custom_gradient:
            sources = node.inputs[: node.params["count"]]
        elif node.prim in (P.convert, *_MARKERS):
            sources = node.inputs[:1]
        else:
            sources = node.inputs if node.prim.kind in (Kind.VIEW, Kind.MOVEMENT) else ()
        pending += (source for source in sources if source not in reached)
        reached.update(sources)
    return EagerUse(_among(inputs, saved), frozenset(i for i, x in enumerate(inputs) if x.input in reached))


def use_of_outputs(outputs: Sequence[Storage], saved: Sequence[tuple[Storage, Value]]) -> EagerUse:
    """A copy holds each element once, in the same dtype."""
    held = {_original(value) for _, value in saved}
    copied = frozenset(i for i, storage in enumerate(outputs) if _original(storage.value) in held)
    return EagerUse(_among(outputs, saved), copied)


def _among(storages: Sequence[Storage], saved: Iterable[tuple[Storage, Value]]) -> frozenset[int]:
    held = {storage for storage, _ in saved}
    return frozenset(position for position, storage in enumerate(storages) if storage in held)


def _original(value: Value) -> Value:
    return base_of(value, P.reshape, P.restate, P.permute, *_MARKERS)
