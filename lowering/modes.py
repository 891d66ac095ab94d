"""The state that changes what an op does: grad mode, autocast and the choice of attention kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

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
