"""Times an activation as the epilogue of a generated matmul against cuBLAS and a kernel, on a CUDA GPU."""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.testing import do_bench

import fusionbackend
from fusionbackend.executors.triton.products import choice

# Each takes the product and a second matrix, and returns what training would store.
EPILOGUES: dict[str, Callable[[Tensor, Tensor], Any]] = {
    "residual": lambda z, x: z + x,
    "relu2": lambda z, x: (z, z.relu().square()),
    "relu2-gradient": lambda z, x: 2 * z * x.relu(),
    "gelu": lambda z, x: (z, F.gelu(z)),
    "swiglu": lambda z, x: (z, F.silu(x) * z),
    "swiglu-gradient": lambda z, x: (z * F.silu(x), torch.ops.aten.silu_backward(z, x)),
}
# The rows, the terms of each sum and the columns, from the benchmark's models.
SHAPES = {"nanogpt": (16384, 768, 3072), "llama-1b": (8192, 2048, 8192), "llama-8b": (8192, 4096, 14336)}
_ROUNDS, _MILLISECONDS = 3, 40


def compiled(epilogue: str, operands: list[Tensor], is_generated: bool) -> tuple[Callable[..., Any], bool]:
    """The function with one way forced on it, and whether the cost model would have generated the matmul."""
    answers, is_faster = [], choice.is_faster

    def forced(*facts: Any) -> bool:
        answers.append(is_faster(*facts))
        return is_generated

    # The cache does not know what has been forced.
    with tempfile.TemporaryDirectory() as cache, mock.patch.object(choice, "is_faster", forced):
        options = {"strict": True, "cudagraphs": False, "cache_dir": cache}
        function = torch.compile(
            lambda a, b, x: EPILOGUES[epilogue](a @ b, x),
            backend=lambda *graph: fusionbackend.compile_graph(*graph, options=options),
            fullgraph=True,
            dynamic=False,
        )
        function(*operands)
    return function, any(answers)


def print_row(shape: str, epilogue: str) -> None:
    """A gradient's weight lies in rows, and that of forward in columns."""
    rows, depth, columns = SHAPES[shape]
    sizes = ((rows, depth), (depth, columns), (rows, columns))
    a, b, x = (torch.randn(size, device="cuda", dtype=torch.bfloat16) for size in sizes)
    operands = [a * depth**-0.5, b if epilogue.endswith("gradient") else b.T.contiguous().T, x]
    torch.compiler.reset()
    (apart, _), (together, is_chosen) = (compiled(epilogue, operands, way) for way in (False, True))
    rounds = [
        [
            do_bench(lambda f=f: f(*operands), rep=_MILLISECONDS, return_mode="median")
            for f in (apart, together)
        ]
        for _ in range(_ROUNDS)
    ]
    times = [1e3 * statistics.median(each) for each in zip(*rounds)]
    cells = f"cuBLAS and a kernel {times[0]:6.0f} us, generated {times[1]:6.0f} us"
    verdict = (
        f"{'generated' if is_chosen else 'cuBLAS'} is chosen, {times[is_chosen] / min(times) - 1:.1%} behind"
    )
    print(f"{shape:<10}{epilogue:<17}{cells}; {verdict}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--epilogues", nargs="+", choices=EPILOGUES, default=list(EPILOGUES))
    arguments = parser.parse_args()
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        parser.error("it needs a CUDA GPU of compute capability 9.0")
    for shape in arguments.shapes:
        for epilogue in arguments.epilogues:
            print_row(shape, epilogue)


if __name__ == "__main__":
    main()
