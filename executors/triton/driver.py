"""Loads and launches compiled kernels through the CUDA driver.

Triton's own launcher builds a C extension for each signature, which costs start-up time and needs
a C compiler on the user's machine.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch

_MOST_ARGUMENTS = 512
_INVALID_CONTEXT = 201
_OUT_OF_MEMORY = 2
_MAX_DYNAMIC_SHARED_BYTES = 8
_DEFAULT_SHARED_BYTES = 48 * 1024
_WARP_SIZE = 32


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libcuda.so.1")
    library.cuLaunchKernel.argtypes = [ctypes.c_void_p, *[ctypes.c_uint] * 7, *[ctypes.c_void_p] * 3]
    return library


def _check(status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, ctypes.byref(text))
        error = torch.OutOfMemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise error(f"CUDA error: {(text.value or b'unknown').decode()}")


@functools.cache
def _primary_context(device_index: int) -> ctypes.c_void_p:
    """The context that torch uses for a device."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _check(_library().cuInit(0))
    _check(_library().cuDeviceGet(ctypes.byref(device), device_index))
    _check(_library().cuDevicePrimaryCtxRetain(ctypes.byref(context), device))
    return context


class _Arguments(threading.local):
    """One 8-byte slot for each argument, and the table of their addresses that the driver reads."""

    def __init__(self) -> None:
        slots = (ctypes.c_uint64 * _MOST_ARGUMENTS)()
        start = ctypes.addressof(slots)
        self._table = (ctypes.c_void_p * _MOST_ARGUMENTS)(*range(start, start + 8 * _MOST_ARGUMENTS, 8))
        self.slots_and_table = (slots, ctypes.addressof(self._table))


_arguments = _Arguments()


class Binary(NamedTuple):
    cubin: bytes
    name: str
    warps: int
    shared_bytes: int


class LoadedKernel:
    def __init__(self, binary: Binary, device_index: int, types: Sequence[str]) -> None:
        cubin, name, warps, shared_bytes = binary
        library = _library()
        self._context = _primary_context(device_index)
        module, function = ctypes.c_void_p(), ctypes.c_void_p()
        _check(library.cuCtxPushCurrent_v2(self._context))
        try:
            _check(library.cuModuleLoadData(ctypes.byref(module), cubin))
            _check(library.cuModuleGetFunction(ctypes.byref(function), module, name.encode()))
            if shared_bytes > _DEFAULT_SHARED_BYTES:
                _check(library.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes))
        finally:
            library.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
        self._function = function.value
        self._threads = warps * _WARP_SIZE
        self._shared_bytes = shared_bytes
        self._launch = library.cuLaunchKernel
        # Triton appends pointers to scratch memory, which these kernels never use: they get zeros.
        self._pack = struct.Struct(
            "<" + "".join("d" if t == "fp64" else "q" for t in types) + "32x"
        ).pack_into

    def launch(self, stream: int, programs: int, arguments: Sequence[float]) -> None:
        slots, table = _arguments.slots_and_table
        self._pack(slots, 0, *arguments)
        launch = (
            self._function,
            programs,
            1,
            1,
            self._threads,
            1,
            1,
            self._shared_bytes,
            stream,
            table,
            None,
        )
        status = self._launch(*launch)
        if status == _INVALID_CONTEXT:  # A new thread has none until torch makes a CUDA call on it.
            _check(_library().cuCtxSetCurrent(self._context))
            status = self._launch(*launch)
        if status:
            _check(status)
