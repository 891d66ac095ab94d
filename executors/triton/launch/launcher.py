"""Picks the compiled variant of a kernel that fits a call's pointers and sizes, and launches it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from fusionbackend.executors.interface import Cache
from fusionbackend.executors.triton.codegen.source import KernelCode
from fusionbackend.executors.triton.launch import compiler
from fusionbackend.executors.triton.launch.driver import Binary, LoadedKernel
from fusionbackend.executors.triton.launch.table import Table

Traits = tuple[bool, ...]
# The traits of a call, and the positions of its pointers that are not aligned.
Variant = tuple[Traits, tuple[int, ...]]


class Launcher:
    """Launches on the CPU, in Triton's interpreter."""

    def __init__(
        self, code: KernelCode, name: str, traits: Traits, device: torch.device, cache: Cache
    ) -> None:
        self._code = code
        self._name = name
        # The traits of a kernel whose sizes are all constants.
        self._traits = traits
        self._device = device
        self._cache = cache
        self._binaries: dict[Variant, Binary] = {}
        self._loaded: dict[Variant, LoadedKernel] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        definition = (self._code, self._name, self._traits, self._device, self._cache)
        return launcher_for, definition, (dict(self._binaries),)

    def __setstate__(self, state: tuple[dict[Variant, Binary]]) -> None:
        self._binaries.update(*state)

    @functools.cached_property
    def _function(self) -> Any:
        return compiler.define(self._code, self._name)

    def prepare(self, traits: Traits) -> None:
        """Do ahead of time what the first launch with these traits would."""

    def __call__(
        self,
        stream: int,
        programs: int,
        tensors: Sequence[torch.Tensor],
        scalars: Sequence[float] = (),
        traits: Traits | None = None,
        table: Table | None = None,
        numbers: Sequence[int] = (),
    ) -> None:
        constants = {"INDEX": compiler.index_type((traits or self._traits)[0])}
        if self._code.has_descriptors:
            constants["DESCRIPTORS"] = not any(tensor.data_ptr() & 15 for tensor in tensors)
        if table:
            entries, constants["ALIGNED"] = table.filled(numbers, tensors)
            tensors = [torch.frombuffer(bytearray(entries), dtype=torch.int64)]
        if programs:
            self._function[(programs,)](*tensors, *scalars, **constants)


class GpuLauncher(Launcher):
    def prepare(self, traits: Traits, unaligned: tuple[int, ...] = ()) -> None:
        variant = (traits, unaligned)
        if variant not in self._binaries:
            self._binaries[variant] = self._binary(variant)
        if variant not in self._loaded:
            types = [type for _, type in self._code.parameters]
            self._loaded[variant] = LoadedKernel(self._binaries[variant], self._device.index, types)

    def _binary(self, variant: Variant) -> Binary:
        card: Any = torch.cuda.get_device_properties(self._device)
        capability, limit = 10 * card.major + card.minor, card.shared_memory_per_block_optin
        key = repr(("kernel", compiler.version(), capability, limit, self._name, self._code, variant))
        if (binary := self._cache.get(key)) is None:
            compiled = compiler.compile_kernel(self._function, self._code, capability, *variant, limit)
            needs = (compiled.metadata.shared, compiled.metadata.global_scratch_size)
            binary = Binary(compiled.kernel, compiled.name, self._code.warps, *needs)
            self._cache.put(key, binary)
        return binary

    def __call__(
        self,
        stream: int,
        programs: int,
        tensors: Sequence[torch.Tensor],
        scalars: Sequence[float] = (),
        traits: Traits | None = None,
        table: Table | None = None,
        numbers: Sequence[int] = (),
    ) -> None:
        if not programs:
            return
        if table:
            entries, is_aligned = table.filled(numbers, tensors)
            kernel = self._kernel((traits or self._traits, () if is_aligned else (0,)))
            kernel.launch(stream, programs, (0, *scalars, 0), entries)
            return
        addresses = [tensor.data_ptr() for tensor in tensors]
        unaligned: tuple[int, ...] = ()
        if functools.reduce(operator.or_, addresses) & 15:
            unaligned = tuple(position for position, address in enumerate(addresses) if address & 15)
        variant = (traits or self._traits, unaligned)
        kernel = self._loaded.get(variant) or self._kernel(variant)
        if kernel.scratch_bytes:
            scratch = torch.empty(programs * kernel.scratch_bytes, dtype=torch.uint8, device=self._device)
            kernel.launch(stream, programs, (*addresses, *scalars, scratch.data_ptr()))
        else:
            kernel.launch(stream, programs, (*addresses, *scalars, 0))

    def _kernel(self, variant: Variant) -> LoadedKernel:
        if variant not in self._loaded:
            with compiler.without_tritons_cache():
                self.prepare(*variant)
        return self._loaded[variant]


class InTurn:
    """Launches that make up one step."""

    def __init__(self, launchers: Sequence[Launcher]) -> None:
        self._launchers = launchers

    def __call__(self, *arguments: Any) -> None:
        for launcher, given in zip(self._launchers, arguments, strict=True):
            launcher(*given)


_launchers: dict[tuple[KernelCode, torch.device, Traits], Launcher] = {}


def launcher_for(code: KernelCode, name: str, traits: Traits, device: torch.device, cache: Cache) -> Launcher:
    """Equal kernels share their compiled code, across layers, passes and graphs."""
    key = (code, device, traits)
    if key not in _launchers:
        kind = GpuLauncher if device.type == "cuda" else Launcher
        _launchers[key] = kind(code, name, traits, device, cache)
    return _launchers[key]
