"""Long runs, long programs and several threads."""

import gc
import threading

import pytest
import torch

import fusionbackend
from fusionbackend.lowering.ir import Node


def census(device):
    """Live tensors and IR nodes, and the bytes on the GPU."""
    gc.collect()
    kinds = [type(each) for each in gc.get_objects()]
    return (
        kinds.count(torch.Tensor),
        kinds.count(Node),
        torch.cuda.memory_allocated() if device == "cuda" else 0,
    )


def test_memory_is_flat_over_2000_steps(native):
    model = torch.nn.Sequential(
        *(layer for _ in range(9) for layer in (torch.nn.Linear(8, 8), torch.nn.Tanh()))
    ).to(native.device)
    compiled, optimizer, counts = (
        native.compile(model),
        torch.optim.AdamW(model.parameters(), foreach=True),
        [],
    )
    for step in range(2001):
        optimizer.zero_grad()
        compiled(native.randn(4, 8, grad=False)).square().sum().backward()
        optimizer.step()
        if step in (50, 2000):
            counts.append((census(native.device), len(gc.get_objects())))
    assert all(later <= earlier for earlier, later in zip(counts[0][0], counts[1][0]))
    assert counts[1][1] - counts[0][1] < 200


def test_memory_is_flat_over_50_compiles(native):
    counts = []
    for cycle in range(51):
        layer = torch.nn.Linear(64, 64).to(native.device)
        compiled = native.compile(
            lambda x, layer=layer, scale=cycle % 3: layer(x).sin() * scale, cudagraphs="on"
        )
        for _ in range(3):
            compiled(native.randn(32, 64)).sum().backward()
        del compiled, layer
        torch._dynamo.reset()
        if cycle in (8, 50):
            counts.append(census(native.device))
    assert all(later <= earlier for earlier, later in zip(*counts))


@pytest.mark.parametrize("length", [2000, pytest.param(20_000, marks=pytest.mark.long)])
def test_a_long_chain_compiles_without_recursion(triton, length):
    graph = torch.fx.Graph()
    x = triton.randn(4, 4, dtype=torch.float64)
    node = graph.placeholder("x")
    steps = [(torch.mul, 1.0001), (torch.transpose, 0, 1), (torch.add, 0.001), (torch.sin,)]
    for index in range(length):
        function, *arguments = steps[index % 4]
        node = graph.call_function(function, (node, *arguments))
        node.meta["example_value"] = x
    graph.output((node,))
    module = torch.fx.GraphModule({}, graph)
    compiled = fusionbackend.compile_graph(
        module, [x], options={"strict": True, "executors": triton.executors}
    )
    triton.check(module, x, compiled=compiled)


def test_two_threads_call_one_compiled_function(native):
    function = lambda x, w: (x @ w).softmax(-1).square().sum()  # noqa: E731
    # With fullgraph=True, Dynamo sets a global that two threads would leave set.
    compiled, w, results = native.compile(function, fullgraph=False), native.randn(16, 16), {}
    batches = {name: [native.randn(8, 16) for _ in range(40)] for name in "ab"}
    compiled(batches["a"][0], w)

    def gradients(call, name):
        return [torch.autograd.grad(call(x, w), (x, w)) for x in batches[name]]

    threads = [
        threading.Thread(target=lambda name=name: results.update({name: gradients(compiled, name)}))
        for name in batches
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(results, {name: gradients(function, name) for name in batches})
