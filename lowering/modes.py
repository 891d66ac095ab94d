"""The state that changes what an op does: grad mode, autocast and the choice of attention kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fusionbackend.lowering import torch_internals

_AUTOCAST_DEVICES = ("cpu", "cuda")


@dataclass(frozen=True)
class Mode:
    grad_enabled: bool
    autocast: tuple[tuple[bool, torch.dtype], ...]
    attention: tuple[tuple[bool, ...], tuple[int, ...]]

    @staticmethod
    def current() -> Mode:
        autocast = tuple(
            (torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in _AUTOCAST_DEVICES
        )
        return Mode(torch.is_grad_enabled(), autocast, torch_internals.attention_choices())

    @property
    def autocast_dtypes(self) -> dict[str, torch.dtype]:
        return {
            device: dtype for device, (enabled, dtype) in zip(_AUTOCAST_DEVICES, self.autocast) if enabled
        }

    def switch_from(self, previous: Mode) -> None:
        """Set whatever differs from `previous`, and leave the rest as the caller has it."""
        if self.grad_enabled != previous.grad_enabled:
            torch.set_grad_enabled(self.grad_enabled)
        if self.autocast != previous.autocast:
            for device, (enabled, dtype) in zip(_AUTOCAST_DEVICES, self.autocast):
                torch.set_autocast_enabled(device, enabled)
                torch.set_autocast_dtype(device, dtype)
        if self.attention != previous.attention:
            torch_internals.set_attention_choices(self.attention)


@contextlib.contextmanager
def mode_restored() -> Iterator[Mode]:
    """Undo every switch made inside, even on an error. Yields the mode on entry."""
    entry = Mode.current()
    torch.autocast_increment_nesting()
    try:
        yield entry
    finally:
        entry.switch_from(Mode.current())
        # Casts of weights that autocast cached inside would be stale after an optimizer step.
        if torch.autocast_decrement_nesting() == 0:
            torch.clear_autocast_cache()


class KernelSettings(NamedTuple):
    """Torch's switches that decide which kernels a pass may use. Backward gets those of its forward."""

    cudnn_attention: bool
    deterministic: bool

    @staticmethod
    def under(modes: Iterable[Mode]) -> KernelSettings:
        """For ops that run in these modes."""
        allowed = all(torch_internals.allows_cudnn_attention(mode.attention) for mode in modes)
        return KernelSettings(allowed, torch.are_deterministic_algorithms_enabled())

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if (before := torch.backends.cuda.cudnn_sdp_enabled()) != self.cudnn_attention:
                undo.callback(torch.backends.cuda.enable_cudnn_sdp, before)
                torch.backends.cuda.enable_cudnn_sdp(self.cudnn_attention)
            if (before := torch.are_deterministic_algorithms_enabled()) != self.deterministic:
                warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
                undo.callback(torch.use_deterministic_algorithms, before, warn_only=warn_only)
                torch.use_deterministic_algorithms(self.deterministic, warn_only=True)
            yield
