"""Times attention kernels alone on a CUDA GPU: TFLOP/s of visible entries, and left against right padding."""

import argparse
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

TOKENS, CHANNELS, WINDOW, DOCUMENTS = 8192, 2048, 1024, 13
OURS: dict[str, Any] = {"backend": "fusionbackend", "options": {"strict": True, "cudagraphs": False}}
_REPEATS = 10


def milliseconds(work: Callable[[], Any]) -> float:
    """The GPU time of all its kernels, those that summarise a mask included."""
    work()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(_REPEATS):
            work()
        torch.cuda.synchronize()
    return sum(event.self_device_time_total for event in profiler.key_averages()) / _REPEATS / 1000


def both_passes(attend: Callable[..., Any], batch: int, length: int, head: int) -> tuple[float, float]:
    shape = (batch, length, CHANNELS // head, head)
    q, k, v, g = (torch.randn(shape, device="cuda", dtype=torch.bfloat16).transpose(1, 2) for _ in range(4))
    operands = [x.requires_grad_() for x in (q, k, v)]
    forward = milliseconds(lambda: attend(*operands))
    return forward, milliseconds(lambda: torch.autograd.grad(attend(*operands), operands, g)) - forward


def masks() -> dict[str, Callable[..., Tensor]]:
    starts = torch.randperm(TOKENS, generator=torch.Generator().manual_seed(0))[: DOCUMENTS - 1].cuda()
    document = (torch.arange(TOKENS, device="cuda")[:, None] >= starts).sum(1)
    return {
        "causal": lambda b, h, q, k: q >= k,
        "window": lambda b, h, q, k: (q >= k) & (q - k < WINDOW),
        "documents": lambda b, h, q, k: (q >= k) & (document[q] == document[k]),
    }


def _cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def print_rates(heads: list[int], backends: list[str]) -> None:
    """Backward counts as two and a half forwards."""
    positions = torch.arange(TOKENS, device="cuda")
    for head, (name, visible) in itertools.product(heads, masks().items()):
        operations = 4 * CHANNELS * int(visible(0, 0, positions[:, None], positions).sum()) / 1e9
        block_mask = create_block_mask(visible, None, None, TOKENS, TOKENS)
        cells = []
        for backend in (each for each in backends if each != "cudnn" or name == "causal"):
            torch.compiler.reset()
            compiled = torch.compile(
                flex_attention, dynamic=False, **(OURS if backend == "fusionbackend" else {})
            )
            attend = _cudnn if backend == "cudnn" else functools.partial(compiled, block_mask=block_mask)
            forward, backward = both_passes(attend, 1, TOKENS, head)
            cells.append(f"{backend} {operations / forward:.0f}/{2.5 * operations / backward:.0f}")
        print(f"head {head:<4}{name:<10} TFLOP/s forward/backward: {', '.join(cells)}", flush=True)


def print_padding(head: int) -> None:
    """Four rows of 2,048 positions, of which 19% are padding."""

    def attend(q: Tensor, k: Tensor, v: Tensor, keep: Tensor) -> Tensor:
        at = torch.arange(keep.shape[1], device="cuda")
        return F.scaled_dot_product_attention(q, k, v, (at <= at[:, None]) & keep[:, None, None])

    torch.compiler.reset()
    compiled = torch.compile(attend, dynamic=False, **OURS)
    kept = torch.arange(2048, device="cuda") < torch.tensor([[2048], [1800], [1500], [1300]], device="cuda")
    right, left = (
        sum(both_passes(functools.partial(compiled, keep=x), 4, 2048, head)) for x in (kept, kept.flip(1))
    )
    print(
        f"head {head:<4}right padding {right:.2f} ms, left {left:.2f} ms: {left / right:.2f} times",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    backends = ["fusionbackend", "inductor", "cudnn"]
    parser.add_argument("--heads", nargs="+", type=int, choices=[64, 128, 256], default=[64, 128, 256])
    parser.add_argument("--backends", nargs="+", choices=backends, default=backends)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a CUDA GPU")
    print_rates(arguments.heads, arguments.backends)
    for head in arguments.heads:
        print_padding(head)


if __name__ == "__main__":
    main()
