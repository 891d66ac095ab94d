"""Fills the table that a pack's kernel takes by value, so that a CUDA graph holds a copy of its own."""

import struct
from collections.abc import Sequence
from typing import Any

import torch


class Table:
    def __init__(self, pointers: Sequence[tuple[int, int]]) -> None:
        """Each pointer is the position of a tensor among the launch's, and a count of bytes into it."""
        self._pointers = pointers
        self._last: tuple[Any, tuple[bytes, bool]] = (None, (b"", False))

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self._pointers,)

    def filled(self, numbers: Sequence[int], tensors: Sequence[torch.Tensor]) -> tuple[bytes, bool]:
        """Its entries, and whether all its pointers are aligned. Most calls have those of the last."""
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        given, result = self._last
        if given != (numbers, addresses):
            pointers = [addresses[position] + offset for position, offset in self._pointers]
            entries = struct.pack(f"<{len(numbers) + len(pointers)}q", *numbers, *pointers)
            result = (entries, not any(pointer & 15 for pointer in pointers))
            self._last = ((numbers, addresses), result)
        return result
