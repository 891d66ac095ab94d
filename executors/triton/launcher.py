"""Picks the compiled variant of a kernel that fits a call's pointers and sizes, and launches it."""

import functools
import operator
from collections.abc import Sequence
from pathlib import Path

import torch

from fusionbackend.executors.triton import compiler
from fusionbackend.executors.triton.driver import LoadedKernel
from fusionbackend.executors.triton.source import KernelCode

Traits = tuple[bool, ...]


class Launcher:
    """Launches on the CPU, in Triton's interpreter."""

    def __init__(
        self, code: KernelCode, name: str, traits: Traits, device: torch.device, cache: Path
    ) -> None:
        self._code = code
        self._function = compiler.define(code, name)
        # The traits of a kernel whose sizes are all constants.
        self._traits = traits
        self._device = device
        self._cache = cache

    def prepare(self, traits: Traits) -> None:
        """Do ahead of time what the first launch with these traits would."""

    def __call__(
        self,
        stream: int,
        programs: int,
        tensors: Sequence[torch.Tensor],
        scalars: Sequence[float] = (),
        traits: Traits | None = None,
    ) -> None:
        if programs:
            self._function[(programs,)](*tensors, *scalars, compiler.index_type((traits or self._traits)[0]))


class GpuLauncher(Launcher):
    @functools.cached_property
    def _variants(self) -> dict[tuple[Traits, tuple[int, ...]], LoadedKernel]:
        return {}

    def prepare(self, traits: Traits, unaligned: tuple[int, ...] = ()) -> None:
        if (traits, unaligned) in self._variants:
            return
        major, minor = torch.cuda.get_device_capability(self._device)
        compiled = compiler.compile_kernel(self._function, self._code, 10 * major + minor, traits, unaligned)
        types = [type for _, type in self._code.parameters]
        self._variants[traits, unaligned] = LoadedKernel(
            compiled.kernel,
            compiled.name,
            self._device.index,
            self._code.warps,
            compiled.metadata.shared,
            types,
        )

    def __call__(
        self,
        stream: int,
        programs: int,
        tensors: Sequence[torch.Tensor],
        scalars: Sequence[float] = (),
        traits: Traits | None = None,
    ) -> None:
        if not programs:
            return
        addresses = [tensor.data_ptr() for tensor in tensors]
        unaligned: tuple[int, ...] = ()
        if functools.reduce(operator.or_, addresses) & 15:
            unaligned = tuple(position for position, address in enumerate(addresses) if address & 15)
        key = (traits or self._traits, unaligned)
        kernel = self._variants.get(key)
        if kernel is None:
            with compiler.caching_in(self._cache):
                self.prepare(*key)
            kernel = self._variants[key]
        kernel.launch(stream, programs, (*addresses, *scalars))
