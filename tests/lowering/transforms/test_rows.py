"""Rows whose gradients are zero, or that no result needs, are skipped."""

import copy
import random

import experts
import pytest
import rows
import torch
import torch.nn.functional as F
from harness import Target, assert_as_accurate, needs
from rows import any_size, assert_same, batch, passes, skipped, step_of, told  # noqa: F401
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusionbackend.lowering.recording import attention_choice
from fusionbackend.lowering.transforms.attention.scoring import Scorer
from fusionbackend.lowering.transforms.rows import attending, listing, skipping
from fusionbackend.lowering.transforms.rows.listing import Listing
from fusionbackend.lowering.transforms.rows.skipping import RowFacts
from fusionbackend.reporting.records import PassReport
from fusionbackend.runtime.live_rows import RowChoice

SEEDS = [pytest.param(seed, marks=[pytest.mark.long] * (not 3 <= seed < 8)) for seed in range(150)]


def model_on(target, *masks, **settings):
    return rows.Model(*masks, **settings).to(target.device, torch.float64)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_masks_and_losses(native, seed):
    rng = random.Random(seed)
    masks = rng.choices(list(rows.MASKS), k=rng.randint(1, 2))
    model = model_on(native, *masks, checkpoints=rng.random() < 0.4)
    step = step_of(model, list(rows.LOSSES)[seed % 5], returns_logits=seed // 5 % 2)
    compiled = native.compile(step)
    for side in rng.sample(["right", "left", "anywhere"], 3):
        assert_same(compiled, step, model, batch(native, rng, side))
    assert max(skipped()) > 0.4


class AnyScorer(Scorer):
    def suits(self, *_):
        return True


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.long] * (n >= 6)) for n in range(60)])
def test_attention_on_lists_with_any_padding(cpu, monkeypatch, seed):
    monkeypatch.setattr(skipping, "Scorer", AnyScorer)
    on_lists, attend = [], listing.attend_on_list
    monkeypatch.setattr(listing, "attend_on_list", lambda *x: on_lists.append(attend(*x)) or on_lists[-1])
    rng, masks = random.Random(seed), list(rows.MASKS)
    kinds = [masks[seed % 6], *rng.choices(masks, k=seed // 6 % 2)]
    model = model_on(cpu, *kinds, checkpoints=seed % 4 == 1).float()
    plain, loss = copy.copy(model), rng.choice(["labels", "grpo", "dpo"])
    plain.checkpoints = False
    step, plain_step = (step_of(each, loss, returns_logits=False) for each in (model, plain))
    # The backward of torch's CPU kernel loses the count of keys in a row that a huge bias hides whole.
    compiled, by_matmuls = cpu.compile(step, dynamic=None), sdpa_kernel(SDPBackend.MATH)(plain_step)
    for side in ("right", "left", "anywhere"):
        inputs = batch(cpu, rng, side)
        for each in inputs * bool({"causal flag", "none"} & set(kinds)):
            torch._dynamo.mark_dynamic(each, 1)
        inputs[2][1, 0] = side == "left"  # A label on padding, whose query sees no key.
        assert_same(compiled, by_matmuls, model, inputs, tolerance=1e-4)
    assert len(on_lists) == len(model.layers) and all(on_lists)


@pytest.mark.parametrize(("wait", "is_skipped"), [(0.3, False), (0.2, True)])
def test_rows_are_skipped_only_if_that_repays_the_wait(wait, is_skipped):
    facts = RowFacts([1000], [1.0], 8, 32, False, wait)
    choice = RowChoice(facts, [], PassReport("row_count"))
    assert bool(choice.lengths(lambda: [750], [], False)) == is_skipped


@pytest.mark.parametrize(
    "activation",
    [lambda z: F.silu(z[..., :32]) * z[..., 32:], lambda z: F.gelu(z, approximate="tanh")[..., 32:] * 2],
    ids=["swiglu", "gelu"],
)
def test_a_saved_activation_is_made_again_from_its_gathered_sources(triton, monkeypatch, activation):
    def function(x, up, down, labels):
        logits = activation(x @ up) @ down
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits.detach()

    remade, remake = [], Listing._remade
    monkeypatch.setattr(Listing, "_remade", lambda *given: remade.append(remake(*given)) or remade[-1])
    labels = triton.randint(0, 7, 4, 12)
    labels[:, 3:] = -100
    triton.check(function, triton.randn(4, 12, 8), triton.randn(8, 64), triton.randn(32, 7), labels)
    assert len(remade) == 1 and remade[0] and min(skipped()) > 0.5


def matmul_work(step, model, inputs):
    rows.results(step, model, inputs)
    with torch.profiler.profile(with_flops=True) as profiler:
        rows.results(step, model, inputs)
    return sum(event.flops for event in profiler.events() if event.name.endswith("mm"))


@pytest.mark.parametrize(("returns_logits", "most"), [(True, 0.72), (False, 0.55)])
@pytest.mark.parametrize("side", ["right", "left"])
def test_padding_is_skipped_in_every_layer(cpu, side, returns_logits, most):
    model = model_on(cpu, "causal bias", "causal bias")
    step, inputs = step_of(model, "labels", returns_logits), batch(cpu, random.Random(0), side, 6, 16)
    assert matmul_work(cpu.compile(step), model, inputs) < most * matmul_work(step, model, inputs)
    padding = 1 - inputs[1].double().mean().item()
    assert min(skipped()) == pytest.approx(padding, abs=0.03)


@pytest.mark.parametrize("returns_logits", [True, False])
@pytest.mark.parametrize("mask", ["causal flag", "causal", "both ways"])
def test_attention_stops_after_the_last_query_that_matters(cpu, monkeypatch, mask, returns_logits):
    reached, plain = [], rows.past_the_lengths

    def note(x, operands, settings, fill):
        reached.append(operands[-1].tolist() if "query_lengths" in settings["extras"] else None)
        return plain(x, operands, settings, fill)

    monkeypatch.setattr(rows, "past_the_lengths", note)
    model, inputs = model_on(cpu, mask), batch(cpu, random.Random(0))
    step = step_of(model, "labels", returns_logits)
    assert_same(cpu.compile(step), step, model, inputs)
    lengths = inputs[1].sum(1).tolist()
    assert reached == [None if returns_logits else lengths, lengths]


@pytest.mark.gpu
@needs("cudnn")
@pytest.mark.parametrize("returns_logits", [True, False])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("mask", "checkpoints"), [("causal flag", 0), ("causal", 1), ("both ways", 0), ("window", 0)]
)
def test_cudnn_leaves_no_garbage_past_the_last_query(monkeypatch, mask, checkpoints, dynamic, returns_logits):
    monkeypatch.setattr(attending, "_LONGEST", 0)
    target = Target("cuda", "cudnn,triton")
    model = rows.Model(mask, mask, checkpoints=checkpoints).to("cuda", torch.bfloat16)
    exact, inputs = copy.deepcopy(model).double(), batch(target, random.Random(0), "right", 6, 512)
    inputs[2][1] = False
    for x in inputs * dynamic:
        torch._dynamo.mark_dynamic(x, 1)
    step, exact_step = (step_of(each, "labels", returns_logits) for each in (model, exact))
    compiled = target.compile(step)
    for _ in range(2):
        torch.cuda.empty_cache()
        for size, count in ((1 << 17, 256), (1 << 26, 1)):  # The allocator hands these out again.
            [torch.full((size,), torch.nan, device="cuda") for _ in range(count)]
        got = rows.results(compiled, model, inputs)
    want = rows.results(step, model, inputs), rows.results(exact_step, exact, inputs)
    assert_as_accurate(*(dict(enumerate(each[1:])) for each in (got, *want)))
    assert "cudnn" in {region.executor for each in passes() for region in each.regions}
    assert max(skipped()) > 0.4


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("mask", "side"),
    [("causal", "left"), ("window", "right"), ("both ways", "anywhere"), ("causal", "right")],
)
def test_generated_attention_on_lists_of_many_tiles(mask, side):
    target, rng = Target("cuda", "cudnn,triton"), random.Random(0)
    model = rows.Model(mask, mask, checkpoints=side == "left").to("cuda", torch.bfloat16)
    exact = copy.deepcopy(model).double()
    step, wide = (step_of(each, "labels", returns_logits=False) for each in (model, exact))
    compiled = target.compile(step)
    for _ in range(2):
        inputs = batch(target, rng, side, 6, 512)
        runs = (rows.results(*pair, inputs) for pair in ((compiled, model), (step, model), (wide, exact)))
        assert_as_accurate(*(dict(enumerate(each[1:])) for each in runs))
    (forward,) = (each for each in passes() if each.name == "needed_forward")
    assert "scored_attention" in {region.name for region in forward.regions}


@pytest.mark.parametrize("returns_logits", [True, False])
def test_a_boolean_mask_that_torch_makes_finite_still_hides(cpu, monkeypatch, returns_logits):
    def as_for_cudnn(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, torch.where(mask, 0.0, q.new_full((), -65504.0)))

    monkeypatch.setattr(attention_choice, "attend", as_for_cudnn)
    model, inputs = rows.Model("causal", "causal").bfloat16(), batch(cpu, random.Random(0), "right", 6, 16)
    rows.results(cpu.compile(step_of(model, "labels", returns_logits)), model, inputs)
    assert min(skipped()) > 0.4
    assert any(each.name.endswith("mask_check") for each in passes())


@pytest.mark.parametrize("returns_logits", [True, False])
def test_a_label_on_padding_brings_in_the_keys_that_it_sees(cpu, returns_logits):
    model = model_on(cpu, "causal bias")
    step, (ids, shown, counts) = (
        step_of(model, "labels", returns_logits),
        batch(cpu, random.Random(0), "left"),
    )
    counts[1, 0] = True
    assert_same(cpu.compile(step), step, model, (ids, shown, counts))
    # It sees no key, and so attends to its whole sequence.
    assert min(skipped()) == pytest.approx((~shown[2:]).sum().item() / shown.numel(), abs=0.03)


JOINING = {
    "mean": lambda x: x + x.mean(1, keepdim=True),
    "batch_norm": lambda x: F.batch_norm(x.flatten(0, 1), None, None, training=True).view(x.shape),
    "conv1d": lambda x: F.conv1d(x.mT, x.new_ones(rows.WIDTH, 1, 3), padding=1, groups=rows.WIDTH).mT,
    "cumsum": lambda x: x.cumsum(1),
    "roll": lambda x: x.roll(1, 1),
}


@pytest.mark.parametrize("returns_logits", [True, False])
@pytest.mark.parametrize("op", JOINING)
def test_an_op_that_joins_rows_ends_the_proof(cpu, op, returns_logits):
    model = model_on(cpu, "causal", between=JOINING[op])
    step = step_of(model, "labels", returns_logits)
    assert_same(cpu.compile(step), step, model, batch(cpu, random.Random(0)))
    assert len(skipped()) == 1
    assert not returns_logits or ("no row is skipped below" in told() and "test_rows.py" in told())


@pytest.mark.parametrize("returns_logits", [True, False])
def test_a_loss_on_all_rows_beside_the_labels(cpu, returns_logits):
    """As a router's balance loss is."""
    model = model_on(cpu, "causal")

    def step(ids, shown, counts):
        logits = model(ids, shown)
        balance = logits.softmax(-1).mean((0, 1)).square().sum()
        return (rows.LOSSES["labels"](logits, ids, counts) + balance, *[logits] * returns_logits)

    assert_same(cpu.compile(step), step, model, batch(cpu, random.Random(0)))
    assert not any(skipped())


def test_attention_without_a_mask_needs_whole_sequences(cpu):
    model = model_on(cpu, "none")
    step, (ids, shown, counts) = step_of(model, "labels", True), batch(cpu, random.Random(0))
    counts[3] = False
    assert_same(cpu.compile(step), step, model, (ids, shown, counts))
    assert min(skipped()) == 1 / 4


def test_a_loss_outside_the_graph_shows_its_rows_in_the_cotangent(native):
    model, rng = model_on(native, "causal"), random.Random(0)
    compiled, step = step_of(native.compile(model), "labels", True), step_of(model, "labels", True)
    for _ in range(2):
        assert_same(compiled, step, model, batch(native, rng))
    assert min(skipped()) > 0.3


def test_logits_with_a_cotangent_of_their_own_get_the_full_pass(cpu):
    model, inputs = model_on(cpu, "causal"), batch(cpu, random.Random(0))
    step = step_of(model, "labels", True)
    compiled = cpu.compile(step)
    assert_same(compiled, step, model, inputs)
    both = [lambda *x, f=f: [sum(y.square().sum() for y in f(*x))] for f in (compiled, step)]
    assert_same(*both, model, inputs)
    assert [each.name for each in passes() if "backward" in each.name] == ["live_backward", "backward"]


@pytest.mark.parametrize("returns_logits", [True, False])
@pytest.mark.parametrize("loss", ["labels", "grpo"])
def test_any_number_of_rows_needs_no_other_compilation(native, loss, returns_logits):
    model = model_on(native, "causal")
    step, (ids, shown, counts) = step_of(model, loss, returns_logits), batch(native, random.Random(0))
    compiled = native.compile(step)
    assert_same(compiled, step, model, (ids, shown, counts))
    before, one = len(passes()), F.one_hot(native.tensor(13), 48).view(4, 12).bool()
    for flags in (counts & False, one, counts | True, counts):
        assert_same(compiled, step, model, (ids, shown | flags, flags))
    assert len(passes()) == before


@pytest.mark.parametrize("returns_logits", [True, False])
def test_batches_with_nothing_to_skip_run_the_plain_program_and_are_seldom_counted(
    cpu, monkeypatch, returns_logits
):
    model, counted = model_on(cpu, "causal"), []
    monkeypatch.setattr("fusionbackend.runtime.live_rows.read_later", lambda x: counted.append(x) or x.tolist)
    step, (ids, shown, counts) = step_of(model, "labels", returns_logits), batch(cpu, random.Random(0))
    compiled = cpu.compile(step)
    for _ in range(16):
        rows.results(compiled, model, (ids, shown | True, counts | True))
    assert len(counted) <= 6 * (2 - returns_logits) and not any(skipped())
    assert not any(each.name.endswith(("live_backward", "needed_forward")) for each in passes())


@pytest.mark.parametrize("returns_logits", [True, False])
def test_dropout_draws_the_same_numbers_for_the_rows_that_stay(cpu, returns_logits):
    model = model_on(cpu, "causal", between=lambda x: F.dropout(x, 0.3), checkpoints=True)
    step, inputs, runs = step_of(model, "labels", returns_logits), batch(cpu, random.Random(0)), []
    for skips in "01":
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FUSIONBACKEND_SKIP_ROWS", skips)
            torch.compiler.reset()
            torch.manual_seed(1)
            runs.append(rows.results(cpu.compile(step), model, inputs))
    torch.testing.assert_close(*runs)
    assert min(skipped()) > 0.3


def test_a_checkpoint_around_the_call_repeats_its_choice(cpu):
    model = model_on(cpu, "causal")
    step, (ids, shown, counts) = step_of(model, "labels", False), batch(cpu, random.Random(0))
    compiled = cpu.compile(step)

    def outer(*inputs):
        return torch.utils.checkpoint.checkpoint(compiled, *inputs, use_reentrant=False)

    for flags in (counts, *[counts | True] * 4, counts):
        assert_same(outer, step, model, (ids, shown | flags, flags))


@pytest.mark.parametrize("returns_logits", [True, False])
def test_second_derivatives(cpu, returns_logits):
    model = model_on(cpu)
    step = step_of(model, "grpo", returns_logits)

    def penalty_of(function):
        def penalty(*inputs):
            gradients = torch.autograd.grad(function(*inputs)[0], list(model.parameters()), create_graph=True)
            return [sum(each.square().sum() for each in gradients)]

        return penalty

    assert_same(penalty_of(cpu.compile(step)), penalty_of(step), model, batch(cpu, random.Random(0)))


def test_a_token_out_of_range_is_an_error_in_a_skipped_row_too(cpu):
    model, (ids, shown, counts) = model_on(cpu), batch(cpu, random.Random(0))
    compiled = cpu.compile(lambda ids, targets: rows.grpo(model(ids, shown), targets, counts))
    compiled(ids, ids)
    assert min(skipped()) > 0.5
    wrong = ids.masked_fill(~shown, rows.CLASSES)
    for arguments in ((wrong, ids), (ids, wrong)):
        with pytest.raises(IndexError):
            compiled(*arguments)


def test_a_nan_in_a_skipped_row_does_not_reach_the_gradients(cpu):
    def function(x, weight, labels):
        return F.cross_entropy(logits := x @ weight, labels), logits

    x, weight, labels = cpu.randn(8, 3, grad=False), cpu.randn(3, 5), cpu.tensor([1, 2, *[-100] * 6])
    (want,) = torch.autograd.grad(function(x, weight, labels)[0], weight)
    x[5] = torch.nan
    loss, logits = cpu.compile(function)(x, weight, labels)
    assert logits[5].isnan().all()
    torch.testing.assert_close(torch.autograd.grad(loss, weight)[0], want)


@pytest.mark.parametrize(
    ("side", "returns_logits"),
    [("left", True), ("right", False), pytest.param("left", False, marks=pytest.mark.long)],
)
@pytest.mark.usefixtures("small_interpreter")
def test_generated_kernels_with_changing_lengths(triton, side, returns_logits):
    model, rng = (
        rows.Model("causal bias", checkpoints=returns_logits).to(triton.device).bfloat16(),
        random.Random(0),
    )
    exact = copy.deepcopy(model).double()
    step, wide = (step_of(each, "labels", returns_logits) for each in (model, exact))
    compiled = triton.compile(step, dynamic=None)
    for length in (10, 14):
        inputs = batch(triton, rng, side, 3, length)
        for each in inputs:
            torch._dynamo.mark_dynamic(each, 1)
        runs = (rows.results(*pair, inputs) for pair in ((compiled, model), (step, model), (wide, exact)))
        assert_as_accurate(*(dict(enumerate(each)) for each in runs))
    assert min(skipped()) > 0.2


@pytest.mark.parametrize("checkpoints", [False, True])
def test_rows_are_skipped_in_experts_and_below_them(native, checkpoints):
    _, _, _, *matrices = experts.operands(native, 1, torch.float32, width=rows.WIDTH, biases=True)
    router = native.randn(rows.WIDTH, 5)

    def mixture(x):
        tokens = x.flatten(0, 1)
        weights, choices = (tokens @ router).softmax(-1).topk(2)
        return (
            experts.layer(tokens, choices, weights / weights.sum(-1, keepdim=True), *matrices).view(x.shape)
            + x
        )

    model = rows.Model("causal", between=mixture, checkpoints=checkpoints).to(native.device)
    model.parameters = lambda own=model.parameters: [*own(), router, *matrices]
    step, rng = step_of(model, "labels", True), random.Random(0)
    compiled = native.compile(step)
    for _ in range(2):
        assert_same(compiled, step, model, batch(native, rng), tolerance=2e-5)
    assert len(skipped()) == 2 and not told()
    assert matmul_work(compiled, model, inputs := batch(native, rng)) < (
        0.8 if checkpoints else 0.7
    ) * matmul_work(step, model, inputs)


def test_a_weight_of_all_routed_rows_counts_each_once(cpu):
    def function(x, keys, scale, head, labels):
        order = keys.argsort()
        routed = ((x @ head.T @ head)[order // 2] * scale).tanh()[order.argsort()]
        return F.cross_entropy(logits := routed.view(9, 2, 3).sum(1) @ head.T, labels), logits

    x, keys, labels = cpu.randn(9, 3), cpu.randn(18, grad=False), cpu.tensor([1, -100, 2, 0, *[-100] * 5])
    weights = cpu.randn(3), cpu.randn(4, 3)
    runs = (f(x, keys, *weights, labels)[0] for f in (cpu.compile(function), function))
    torch.testing.assert_close(*(torch.autograd.grad(loss, (x, *weights)) for loss in runs))
    assert skipped() == [5 / 9] and not told()
