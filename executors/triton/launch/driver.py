"""Loads and launches compiled kernels through the CUDA driver.

Triton's own launcher builds a C extension for each signature, which costs start-up time and needs
a C compiler on the user's machine.
"""

import ctypes
import struct
import threading
from collections.abc import Sequence
from typing import NamedTuple

from fusionbackend.executors.runtime import cuda_driver

_MOST_ARGUMENTS = 512
_WARP_SIZE = 32


class _Arguments(threading.local):
    """One 8-byte slot for each argument, and the table of their addresses that the driver reads."""

    def __init__(self) -> None:
        slots = (ctypes.c_uint64 * _MOST_ARGUMENTS)()
        start = ctypes.addressof(slots)
        self._table = (ctypes.c_void_p * _MOST_ARGUMENTS)(*range(start, start + 8 * _MOST_ARGUMENTS, 8))
        self.slots_and_table = (slots, ctypes.addressof(self._table))
        # A pack's first argument is an array, which has memory of its own.
        array = ctypes.create_string_buffer(8 * _MOST_ARGUMENTS)
        self._packs_table = (ctypes.c_void_p * _MOST_ARGUMENTS)(ctypes.addressof(array), *self._table[1:])
        self.array_and_table = (array, ctypes.addressof(self._packs_table))


_arguments = _Arguments()


class Binary(NamedTuple):
    cubin: bytes
    name: str
    warps: int
    shared_bytes: int
    # The global memory in which each program keeps its descriptors.
    scratch_bytes: int


class LoadedKernel:
    def __init__(self, binary: Binary, device_index: int, types: Sequence[str]) -> None:
        cubin, name, warps, shared_bytes, self.scratch_bytes = binary
        self._device_index = device_index
        self._function = cuda_driver.load_function(cubin, name, device_index, shared_bytes)
        self._threads = warps * _WARP_SIZE
        self._shared_bytes = shared_bytes
        self._launch = cuda_driver.api().cuLaunchKernel
        # Triton appends a pointer to scratch memory, and others for its profiler, which get zeros.
        self._pack = struct.Struct(
            "<" + "".join("d" if t == "fp64" else "q" for t in types) + "q24x"
        ).pack_into

    def launch(self, stream: int, programs: int, arguments: Sequence[float], entries: bytes = b"") -> None:
        """`entries` take the place of the first argument."""
        slots, table = _arguments.slots_and_table
        if entries:
            array, table = _arguments.array_and_table
            array.raw = entries
        self._pack(slots, 0, *arguments)
        launch = (self._function, programs, 1, 1, self._threads, 1, 1, self._shared_bytes, stream, table, 0)
        if (outcome := self._launch(*launch))[0]:
            cuda_driver.retry_in_context(outcome, self._device_index, lambda: self._launch(*launch))
