"""Builds cuDNN's graphs for attention, and caches their plans."""

import contextlib
import functools
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from fusionbackend.executors.interface import Cache
from fusionbackend.lowering import torch_internals
from fusionbackend.lowering.ir.dtypes import DTYPES
from fusionbackend.lowering.prims.cudnn_faults import known_fault

_RESULTS = {False: ("o", "stats"), True: ("dq", "dk", "dv")}
# After a tensor's name, it names the offsets of that tensor's entries in a ragged batch.
OFFSETS = "_offsets"


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Problem(NamedTuple):
    """All that a plan depends on. The tensors are named as cuDNN names them; "dO" makes it a backward."""

    tensors: tuple[tuple[str, Layout], ...]
    device: int
    dropout: float
    causal: bool
    window: int | None
    scale: float
    # A bound on the tokens of a ragged batch, which bounds the workspace of its backward.
    tokens: int | None = None


class _Handles(threading.local):
    """A handle belongs to one device, and to one thread at a time."""

    def __init__(self) -> None:
        self.by_device: dict[int, int] = {}


_handles = _Handles()


def _handle(device: int) -> int:
    import cudnn

    if device not in _handles.by_device:
        with torch.cuda.device(device):
            _handles.by_device[device] = cudnn.create_handle()
    cudnn.set_stream(handle=_handles.by_device[device], stream=torch_internals.current_raw_stream(device))
    return _handles.by_device[device]


def _supported_graph(problem: Problem) -> Any:
    import cudnn

    layouts = dict(problem.tensors)
    uids = {name: uid for uid, name in enumerate(layouts, 1)}
    is_backward = "dO" in layouts
    types = {dtype: getattr(cudnn.data_type, facts.cudnn) for dtype, facts in DTYPES.items() if facts.cudnn}
    graph = cudnn.pygraph(
        io_data_type=types[layouts["q"].dtype],
        intermediate_data_type=cudnn.data_type.FLOAT,
        compute_data_type=cudnn.data_type.FLOAT,
        handle=_handle(problem.device),
    )
    arguments = {
        name: graph.tensor(dim=list(shape), stride=list(strides), data_type=types[dtype], uid=uids[name])
        for name, (shape, strides, dtype) in problem.tensors
        if name not in _RESULTS[is_backward]
    }
    offsets = {name: arguments.pop(name + OFFSETS) for name in layouts if name + OFFSETS in layouts}
    for name in offsets.keys() & arguments.keys():
        arguments[name].set_ragged_offset(offsets[name])
    if problem.tokens and is_backward:
        arguments |= dict.fromkeys(("max_total_seq_len_q", "max_total_seq_len_kv"), problem.tokens)
    if "dBias" in arguments:
        arguments["dBias"].set_output(True)
    if problem.dropout:
        arguments["dropout"] = (problem.dropout, arguments.pop("seed"), arguments.pop("offset"))
    arguments |= {
        "attn_scale": problem.scale,
        "use_padding_mask": "seq_len_kv" in layouts,
        "diagonal_band_right_bound": 0 if problem.causal else None,
        "diagonal_band_left_bound": problem.window,
    }
    results = (
        graph.sdpa_backward(**arguments) if is_backward else graph.sdpa(generate_stats=True, **arguments)
    )
    for name, result in zip(_RESULTS[is_backward], results):
        shape, strides, dtype = layouts[name]
        result.set_output(True).set_dim(list(shape)).set_stride(list(strides))
        result.set_data_type(types[dtype]).set_uid(uids[name])
        if name in offsets:
            result.set_ragged_offset(offsets[name])
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A])
    graph.check_support()
    return graph


@functools.lru_cache(maxsize=256)
def refusal(problem: Problem) -> str | None:
    """Why cuDNN has no engine for a problem. Asking takes milliseconds, as it compiles nothing."""
    try:
        with torch.cuda.device(problem.device):
            _supported_graph(problem)
    except Exception as error:
        return f"cuDNN answers: {' '.join(str(error).split())[:160]}"
    return None


def versions() -> str:
    import cudnn

    return f"{cudnn.__version__} {cudnn.backend_version()}"


@functools.cache
def plan_for(problem: Problem, cache: Cache) -> tuple[Any, int]:
    """The built graph and the bytes of workspace that it needs. CUDA graphs rely on it staying loaded."""
    import cudnn

    device = torch.device("cuda", problem.device)
    if why := known_fault(dict(problem.tensors)["q"].shape, device, cudnn.backend_version()):
        raise RuntimeError(why)  # A symbolic size has grown since the executor took the node.
    key = repr(("cudnn", versions(), torch.cuda.get_device_name(device), problem._replace(device=0)))
    if stored := cache.get(key):
        with contextlib.suppress(Exception):
            graph = cudnn.pygraph(handle=_handle(problem.device))
            graph.deserialize(_handle(problem.device), list(stored))
            return graph, graph.get_workspace_size()
    graph = _supported_graph(problem)
    graph.build_plans()
    with contextlib.suppress(Exception):  # Not every engine's plan can be stored.
        cache.put(key, bytes(graph.serialize()))
    return graph, graph.get_workspace_size()


def execute(problem: Problem, tensors: Mapping[str, torch.Tensor], cache: Cache) -> None:
    graph, workspace_bytes = plan_for(problem, cache)
    workspace = tensors["q"].new_empty(workspace_bytes, dtype=torch.uint8)
    addresses = {uid: tensor.data_ptr() for uid, tensor in enumerate(tensors.values(), 1)}
    graph.execute(addresses, workspace.data_ptr(), handle=_handle(problem.device))
