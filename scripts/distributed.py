"""Trains small models on several ranks, compiled and in eager, and checks that the two agree.

torchrun --standalone --nproc-per-node 2 scripts/distributed.py

With four ranks, "titan" shards its weights over two and its tensors over two.
"""

import argparse
import copy
import os
from typing import Any

import demo
import titan
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fusionbackend


def data_parallel(model: Any, device: str, compiled: bool) -> Any:
    wrapped = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    return torch.compile(wrapped, backend="fusionbackend") if compiled else wrapped


def fully_sharded(model: Any, device: str, compiled: bool) -> Any:
    """Each layer is compiled, and gathers its weights outside its graph."""
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for layer in model.model.layers:
        if compiled:
            layer.compile(backend="fusionbackend")
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model: Any, device: str, compiled: bool) -> Any:
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for layer in model.model.layers:
        plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        parallelize_module(layer.mlp, mesh, plan)
        if compiled:
            layer.compile(backend="fusionbackend")
    return model


def two_dimensional(model: Any, device: str, compiled: bool) -> Any:
    """Tensor and sequence parallelism, selective checkpoints and FSDP2, in torchtitan's order."""
    width = 2 - dist.get_world_size() % 2
    mesh = init_device_mesh(
        device, (dist.get_world_size() // width, width), mesh_dim_names=("data", "tensor")
    )
    titan.parallelize(model, mesh["tensor"])
    for index, block in enumerate(model.blocks):
        model.blocks[index] = block = checkpoint_wrapper(block, context_fn=titan.keeping_matmuls)
        if compiled:
            block.compile(backend="fusionbackend", fullgraph=True)
        fully_shard(block, mesh=mesh["data"])
    return fully_shard(model, mesh=mesh["data"])


STRATEGIES = {"ddp": data_parallel, "fsdp": fully_sharded, "tp": tensor_parallel, "titan": two_dimensional}


def train(model: Any, batches: list[torch.Tensor]) -> list[torch.Tensor]:
    """The losses, and then the trained weights."""
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1, foreach=False), []
    for ids in batches:
        optimizer.zero_grad()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    weights = (x.full_tensor() if isinstance(x, DTensor) else x for x in model.parameters())
    return [torch.stack(losses), *weights]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--strategies", nargs="+", choices=list(STRATEGIES), default=list(STRATEGIES))
    arguments = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this script with torchrun")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    for name in arguments.strategies:
        torch.manual_seed(0)
        torch.compiler.reset()
        fusionbackend.clear_reports()
        model: Any = (
            titan.Model().to(device) if name == "titan" else demo.small_qwen2(device, hidden=192, layers=2)
        )
        # Ranks that share one model by its tensors must see the same batch.
        torch.manual_seed({"tp": 0, "titan": dist.get_rank() // 2}.get(name, dist.get_rank()))
        lengths = [16, 16, 24, 12] if name == "titan" else [16] * 8
        batches = [torch.randint(titan.VOCABULARY, (2, length), device=device) for length in lengths]
        ours, eager = (
            train(STRATEGIES[name](copy.deepcopy(model), device, flag), batches) for flag in (True, False)
        )
        torch.testing.assert_close(ours, eager, rtol=1e-3, atol=1e-4)
        graphs = fusionbackend.reports()
        passes = [each for graph in graphs for subgraph in graph.subgraphs for each in subgraph.passes]
        reasons = sorted({fallback.detail for graph in graphs for fallback in graph.fallbacks})
        if dist.get_rank() == 0:
            cached, replays = sum(each.cached for each in passes), sum(each.graph_replays for each in passes)
            print(f"{name}: matches eager; {len(passes)} passes, {cached} cached, {replays} graph replays")
            print(f"{name}: fallbacks: {'; '.join(reasons) or 'none'}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
