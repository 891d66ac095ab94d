"""An op on lists is recorded once for each kind of item."""

import torch

from fusionbackend.lowering.recording.recorder import Recorder


def test_like_items_share_a_recording(cpu, monkeypatch):
    def work(scale, *given):
        ours, theirs = given[:12], given[12:]
        torch._foreach_mul_(ours, scale)
        shifted = torch._foreach_add(ours, [1.0, 2.0] * 6)
        torch._foreach_addcmul_(theirs, shifted, ours, value=0.5)
        return torch._foreach_norm(shifted)

    runs, run = [], Recorder._run
    monkeypatch.setattr(Recorder, "_run", lambda *args: runs.append(args[1]) or run(*args))
    given = [cpu.randn(*shape, grad=False).T for shape in [(3, 4), (2, 5)] * 12]
    cpu.check(work, cpu.tensor(3.0), *given)
    assert len(runs) == 4 * 2


def test_items_that_autograd_sees_are_recorded_together(cpu):
    cpu.check(lambda a, b: torch._foreach_mul([a, b], [b, a]), cpu.randn(3), cpu.randn(3))
