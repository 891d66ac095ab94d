"""Backward adds into an existing `.grad`, where nobody can tell that from eager."""

import copy
import random

import pytest
import rows
import torch
import torch.nn.functional as F
from harness import assert_as_accurate, peak_bytes
from rows import passes
from torch import nn

from fusionbackend.lowering.transforms.rows import skipping
from fusionbackend.runtime import accumulation


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(accumulation, "LEAST_BYTES", 0)
    monkeypatch.setenv("FUSIONBACKEND_ADD_INTO_GRAD", "1")


class Tied(nn.Module):
    """Its gradients end in a scatter onto a matmul, a merged matmul, a sum of matmuls, and reductions."""

    def __init__(self, width=8, classes=40):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(classes, width), nn.LayerNorm(width)
        self.a, self.b, self.twice = (nn.Linear(width, width) for _ in range(3))

    def forward(self, ids):
        x = self.norm(self.embedding(ids))
        x = self.twice(self.twice(self.a(x) * self.b(x)).tanh())
        return F.cross_entropy(F.linear(x, self.embedding.weight), ids)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def has_added():
    return any("adding" in each.name for each in passes())


def in_both(target, work, **options):
    """What `work` sees of a compiled model and of an eager one, after one ordinary backward each."""
    model, ids, seen = Tied().to(target.device), target.randint(0, 40, 6), []
    for copied, compiles in ((model, True), (copy.deepcopy(model), False)):
        run = target.compile(copied, **options) if compiles else copied
        run(ids).backward()
        seen.append((work(copied, lambda run=run: run(ids.flip(0) // 2)), gradients(copied)))
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-5)


def test_held_gradients_are_the_ones_that_change(target):
    def work(model, loss):
        held = gradients(model)
        before = [(x.data_ptr(), x._version) for x in held.values()]
        for _ in range(2):
            loss().backward()
        assert all(gradients(model)[name] is x for name, x in held.items())
        assert all(x.data_ptr() == at and x._version > old for x, (at, old) in zip(held.values(), before))

    in_both(target, work)
    assert has_added()


@pytest.mark.parametrize("precision", ["bfloat16", "autocast"])
@pytest.mark.usefixtures("small_interpreter")
def test_low_precision_needs_no_copy_back(triton, monkeypatch, precision):
    # The errors of a few elements would differ too much by chance.
    model, finish = Tied(width=48).to(triton.device), accumulation.finish_adding
    batches = triton.randint(0, 40, 3, 6)
    model = model.bfloat16() if precision == "bfloat16" else model

    def in_place(sums, earlier):
        assert all(sums[position].data_ptr() == x.data_ptr() for position, x in earlier.items())
        finish(sums, earlier)

    # Only cuBLAS adds float32 sums of narrow factors in place.
    if precision == "bfloat16" or triton.device == "cuda":
        monkeypatch.setattr("fusionbackend.runtime.backward.finish_adding", in_place)
    models = model, copy.deepcopy(model), copy.deepcopy(model).double()
    for run in (triton.compile(model), *models[1:]):
        for ids in batches:
            with torch.autocast(triton.device, torch.bfloat16, enabled=precision == "autocast"):
                loss = run(ids)
            loss.backward()
    assert_as_accurate(*map(gradients, models))
    assert has_added()


def with_a_tensor_hook(model, loss):
    seen = []
    model.a.weight.register_hook(lambda x: seen.append(x.clone()) or x * 2)
    loss().backward()
    return seen


def with_hooks_on_the_node(model, loss):
    seen, nodes = [], [torch.autograd.graph.get_gradient_edge(x.weight).node for x in (model.a, model.twice)]
    nodes[0].register_prehook(lambda given: (given[0] * 3,))
    nodes[1].register_hook(lambda _, given: seen.append(given[0].clone()))
    loss().backward()
    return seen


def with_a_hook_after_the_sum(model, loss):
    seen = []
    model.twice.weight.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.clone()))
    loss().backward()
    return seen


def with_a_graph_of_the_gradients(model, loss):
    loss().backward(create_graph=True)
    loss().backward()
    return [x.requires_grad for x in gradients(model).values()]


def with_other_gradients(model, loss):
    model.a.weight.grad, model.b.weight.grad = model.a.weight.grad.T.contiguous().T, None
    model.twice.weight.grad = model.twice.weight.grad.to_sparse()
    loss().backward()


def with_one_gradient_for_two(model, loss):
    model.a.weight.grad = model.b.weight.grad
    loss().backward()


WORK = {
    "autograd.grad": lambda model, loss: torch.autograd.grad(loss(), list(model.parameters())),
    "some inputs": lambda model, loss: loss().backward(inputs=[model.a.weight, model.norm.bias]),
    "used outside too": lambda model, loss: (loss() + loss() + model.a.weight.square().sum()).backward(),
    "a tensor hook": with_a_tensor_hook,
    "hooks on the node": with_hooks_on_the_node,
    "a hook after the sum": with_a_hook_after_the_sum,
    "create_graph": with_a_graph_of_the_gradients,
    "other layouts": with_other_gradients,
    "shared memory": with_one_gradient_for_two,
}


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("name", WORK)
def test_autograd_behaves_as_in_eager(native, name):
    in_both(native, WORK[name])
    assert has_added() == (name not in ("autograd.grad", "create_graph", "shared memory"))


def test_no_second_set_of_gradients_is_held(native):
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(4))).to(native.device)
    compiled, x = native.compile(model, cudagraphs=False), native.randn(2, 512, grad=False)
    for _ in range(2):
        compiled(x).sum().backward()
    assert peak_bytes(lambda: compiled(x).sum().backward(), native.device) < model[0].weight.nbytes / 4


@pytest.mark.parametrize("returns_logits", [True, False])
def test_with_skipped_rows_checkpoints_and_cuda_graphs(native, monkeypatch, returns_logits):
    monkeypatch.setattr(skipping, "_ON_CPU", (2, 1))
    monkeypatch.setattr(skipping, "_ON_GPU", (8, 1))
    model, rng = rows.Model("causal", checkpoints=True).to(native.device, torch.float64), random.Random(0)
    other = copy.deepcopy(model)
    steps = [rows.step_of(each, "labels", returns_logits) for each in (model, other)]
    steps[0] = native.compile(steps[0], skip_rows=True, cudagraphs=True)
    for number in range(12):
        inputs = rows.batch(native, rng)
        for each, step in zip((model, other), steps):
            each.zero_grad() if number % 3 == 0 else None
            step(*inputs)[0].backward()
        torch.testing.assert_close(gradients(model), gradients(other))
    assert has_added() and min(rows.skipped()) > 0.2


def test_a_dense_term_beside_an_embeddings_rows_takes_one_pass_over_the_table(triton, monkeypatch):
    def in_place(sums, earlier):
        assert all(sums[position].data_ptr() == x.data_ptr() for position, x in earlier.items())
        accumulation.finish_adding(sums, earlier)

    def loss(table, ids):
        return F.embedding(ids, table).square().sum() + table.sin().sum()

    monkeypatch.setattr("fusionbackend.runtime.backward.finish_adding", in_place)
    table, ids = triton.randn(40, 8), triton.randint(0, 40, 6)
    compiled, (once,) = triton.compile(loss), torch.autograd.grad(loss(table, ids), table)
    for _ in range(2):
        compiled(table, ids).backward()
    torch.testing.assert_close(table.grad, 2 * once)
    first, adding = (each for each in passes() if each.name.endswith("backward"))
    assert has_added() and len(adding.regions) == len(first.regions)
