"""Small functions that each take one executor or fast path. The doctor runs them beside eager."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusionbackend.options import Options
from fusionbackend.reporting.output import reports
from fusionbackend.reporting.records import PassReport

# A probe is to show a broken path, and not to judge its rounding.
_TOLERANCE = 0.05


@dataclasses.dataclass(frozen=True)
class Probe:
    name: str
    executor: str
    function: Callable[..., Tensor]
    # Those of its arguments, which are random and get gradients.
    shapes: Sequence[tuple[int, ...]]
    # Whether forward took the path.
    is_taken: Callable[[PassReport], bool]
    # The range of compute capabilities that has the path.
    capabilities: tuple[float, float] = (0, float("inf"))
    uses_cuda_graphs: bool = False


def _attention(x: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(x, x, x) * 2


def _gated_norm(x: Tensor, gate: Tensor) -> Tensor:
    return F.layer_norm(x * F.silu(gate), x.shape[-1:])


def _causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def _attention_in_chunks(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    positions = torch.arange(q.shape[2], device=q.device)
    is_hidden = positions[:, None] // 48 != positions // 48
    return (q @ k.mT / 8).masked_fill(is_hidden, -torch.inf).softmax(-1) @ v


def _head_and_loss(hidden: Tensor, weight: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), torch.arange(len(hidden), device=hidden.device))


def _squared_relu(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x, weight).relu().square()


def _two_layers(x: Tensor, weight: Tensor) -> Tensor:
    return ((x @ weight / 8).tanh() @ weight / 8).tanh()


def _has(executor: str, name: str = "") -> Callable[[PassReport], bool]:
    return lambda forward: any(x.executor == executor and x.name.startswith(name) for x in forward.regions)


def probe_of_executor(name: str) -> Probe:
    return Probe(name, name, _attention, [(1, 2, 64, 64)], _has(name))


_HEADS = [(1, 2, 128, 64)] * 3
FAST_PATHS = [
    Probe("fused kernels", "triton", _gated_norm, [(64, 256)] * 2, _has("triton")),
    Probe("cuDNN attention", "cudnn", _causal_attention, _HEADS, _has("cudnn"), (8, float("inf"))),
    Probe(
        "generated attention",
        "triton",
        _attention_in_chunks,
        _HEADS,
        _has("triton", "scored_attention"),
        (8, float("inf")),
    ),
    Probe(
        "loss in chunks",
        "triton",
        _head_and_loss,
        [(1024, 16), (16384, 16)],
        lambda forward: any("chunks of rows" in line for line in forward.rewrites),
    ),
    Probe(
        "generated matmuls",
        "triton",
        _squared_relu,
        [(8192, 1024), (4096, 1024)],
        _has("triton", "matmul_"),
        (9, 9),
    ),
    Probe(
        "CUDA graphs",
        "triton",
        _two_layers,
        [(32, 64), (64, 64)],
        lambda forward: forward.graph_replays > 0,
        uses_cuda_graphs=True,
    ),
]


def failure_of(probe: Probe, device: str, dtype: torch.dtype) -> str | None:
    """Why the probe fails or misses its path, in forward or backward."""
    # An empty value is the default, whatever the variables say.
    options: dict[str, Any] = {x.name: "" for x in dataclasses.fields(Options) if x.name != "cache_dir"}
    options |= {"executors": probe.executor, "strict": True, "cudagraphs": probe.uses_cuda_graphs}
    try:
        torch.compiler.reset()
        compiled = torch.compile(probe.function, backend="fusionbackend", dynamic=False, options=options)
        inputs = [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in probe.shapes]
        cotangent = torch.randn_like(probe.function(*inputs))
        wanted = _results(probe.function, inputs, cotangent)
        # Graphs are captured in the second call or later, and must then get the same addresses.
        for _ in range(8 if probe.uses_cuda_graphs else 1):
            error = _error(_results(compiled, inputs, cotangent), wanted)
            if not error <= _TOLERANCE:
                return f"its results differ from eager's by {error:.0%}"
    except Exception as error:
        return str(error).strip()[:300] or repr(error)
    passes = [each for subgraph in reports()[-1].subgraphs for each in subgraph.passes]
    if any(probe.is_taken(each) for each in passes if each.name == "forward"):
        return None
    notes = (note for each in passes for note in (*each.declined, *each.without_graph, *each.rewrites))
    return "; ".join(dict.fromkeys(notes)) or "it took no work"


def _results(function: Callable[..., Tensor], inputs: Sequence[Tensor], cotangent: Tensor) -> list[Tensor]:
    output = function(*inputs)
    return [output.detach(), *torch.autograd.grad(output, inputs, cotangent)]


def _error(got: Sequence[Tensor], wanted: Sequence[Tensor]) -> float:
    """Unlike Python's `max`, torch's keeps a NaN."""
    return float(torch.stack([(x - y).float().norm() / y.float().norm() for x, y in zip(got, wanted)]).max())
