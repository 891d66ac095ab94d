"""Nested arguments: tuples, lists, dicts and slices."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def map_leaves(tree: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(tree, tuple):
        # A named tuple keeps its class, since the function that gets it may read its fields.
        return getattr(tree, "_make", tuple)(map_leaves(item, function) for item in tree)
    if isinstance(tree, list):
        return [map_leaves(item, function) for item in tree]
    if isinstance(tree, dict):
        return {key: map_leaves(item, function) for key, item in tree.items()}
    if isinstance(tree, slice):
        return slice(*map_leaves((tree.start, tree.stop, tree.step), function))
    return function(tree)


def leaves(tree: Any, kind: type[T]) -> list[T]:
    found: list[T] = []
    map_leaves(tree, lambda leaf: found.append(leaf) if isinstance(leaf, kind) else None)
    return found
