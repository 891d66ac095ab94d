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
from fusionbackend.executors.triton.products.epilogue import Epilogue


def _slope_of_gelu(x: Tensor) -> Tensor:
    wide = x.float()
    return (0.5 + 0.5 * (wide * 0.5**0.5).erf() + 0.3989423 * wide * (-0.5 * wide * wide).exp()).to(x.dtype)


def _rotated(z: Tensor, angles: Tensor) -> Tensor:
    heads = z.unflatten(1, (-1, 128))
    a, b = heads.chunk(2, -1)
    return heads * angles[:, None, :128] + torch.cat([-b, a], -1) * angles[:, None, 128:256]


# Each takes the product and two matrices of its shape, and returns what training would store.
EPILOGUES: dict[str, Callable[[Tensor, Tensor, Tensor], Any]] = {
    "residual": lambda z, x, y: z + x,
    "relu2": lambda z, x, y: (z, z.relu().square()),
    "relu2-gradient": lambda z, x, y: 2 * z * x.relu(),
    "gelu": lambda z, x, y: (z, F.gelu(z)),
    "gelu-bias-gradient": lambda z, x, y: (g := z * _slope_of_gelu(x), g.sum(0)),
    "swiglu": lambda z, x, y: (z, F.silu(x) * z),
    "swiglu-merged": lambda z, x, y: (z, F.silu(z.chunk(2, 1)[0]) * z.chunk(2, 1)[1]),
    "swiglu-gradient": lambda z, x, y: (z * F.silu(x), torch.ops.aten.silu_backward(z * y, x)),
    "rope": lambda z, x, y: _rotated(z, x),
}
# The rows, the terms of each sum and the columns, from the benchmark's models.
SHAPES = {"nanogpt": (16384, 768, 3072), "llama-1b": (8192, 2048, 8192), "llama-8b": (8192, 4096, 14336)}
# cuBLAS and a kernel, and the generated matmul with large tiles, with small ones, and reading them back.
WAYS = ("apart", "large", "paired", "read-back")
_ROUNDS, _WARM_UP, _MILLISECONDS = 3, 5, 15


def _way_of(body: Epilogue) -> str:
    return "read-back" if body.later else "paired" if body.tile.at_once > 1 else "large"


def compiled(epilogue: str, operands: list[Tensor], way: str) -> tuple[Callable[..., Any], str, str]:
    """The function with a way forced on it if it can be, the way that it took, and the model's choice."""
    is_faster, tile_time, bodies = choice.is_faster, choice.tile_time, []
    taken = chosen = "apart"

    def preference(body: Epilogue) -> bool:
        bodies.append(body)
        return _way_of(body) != way

    def forced(body: Epilogue, *facts: Any) -> bool:
        nonlocal taken, chosen
        with mock.patch.object(choice, "tile_time", tile_time):
            best = min(bodies, key=tile_time)
            chosen = _way_of(best) if is_faster(best, *facts) else "apart"
        taken = way if _way_of(body) == way else "apart"
        return taken != "apart"

    # The cache does not know what has been forced.
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.multiple(choice, is_faster=forced, tile_time=preference),
    ):
        options = {"strict": True, "cudagraphs": False, "cache_dir": cache}
        function = torch.compile(
            lambda a, b, x, y: EPILOGUES[epilogue](a @ b, x, y),
            backend=lambda *graph: fusionbackend.compile_graph(*graph, options=options),
            fullgraph=True,
            dynamic=False,
        )
        function(*operands)
    return function, taken, chosen


def prepare(shape: str, epilogue: str) -> Callable[[], None]:
    """A gradient's weight lies in rows, and that of forward in columns. Returns what prints the row."""
    rows, depth, columns = SHAPES[shape]
    sizes = ((rows, depth), (depth, columns), (rows, columns), (rows, columns))
    a, b, x, y = (torch.randn(size, device="cuda", dtype=torch.bfloat16) for size in sizes)
    operands = [a * depth**-0.5, b if epilogue.endswith("gradient") else b.T.contiguous().T, x, y]
    torch.compiler.reset()
    trials = [compiled(epilogue, operands, way) for way in WAYS]
    functions, chosen = {taken: function for function, taken, _ in trials}, trials[0][2]

    def print_row() -> None:
        rounds = [[_microseconds(f, operands) for f in functions.values()] for _ in range(_ROUNDS)]
        times = dict(zip(functions, map(statistics.median, zip(*rounds))))
        cells = "".join(f"{way} {f'{times[way]:.0f}' if way in times else '-':>5} us, " for way in WAYS)
        behind = times[chosen] / min(times.values()) - 1
        print(f"{shape:<10}{epilogue:<20}{cells}{chosen} is chosen, {behind:.1%} behind", flush=True)

    return print_row


def _microseconds(function: Callable[..., Any], operands: list[Tensor]) -> float:
    return 1e3 * float(do_bench(lambda: function(*operands), _WARM_UP, _MILLISECONDS, return_mode="median"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--epilogues", nargs="+", choices=EPILOGUES, default=list(EPILOGUES))
    arguments = parser.parse_args()
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        parser.error("it needs a CUDA GPU of compute capability 9.0")
    for shape in arguments.shapes:
        for epilogue in arguments.epilogues:
            prepare(shape, epilogue)()


if __name__ == "__main__":
    main()
