"""An output head and its loss in chunks of rows: eager's results, no full logits, no second matmul."""

import re

import pytest
import torch
import torch.nn.functional as F
from harness import only_graph, peak_bytes
from torch.utils.checkpoint import checkpoint

import fusionbackend
from fusionbackend.executors.torch import TorchExecutor, padding
from fusionbackend.executors.triton.executor import TritonExecutor
from fusionbackend.executors.triton.kernel import Kernel
from fusionbackend.lowering.transforms.heads import chunking, finding

CLASSES, WIDTH = 123, 8
IN_FORWARD, AGAIN, WHOLE = "whose gradients forward takes", "again in backward", "stay whole"


@pytest.fixture(autouse=True)
def small_heads(monkeypatch):
    monkeypatch.setattr(chunking, "SMALLEST_BYTES", 0)
    monkeypatch.setattr(chunking, "SMALLEST_RECOMPUTED_BYTES", 0)
    monkeypatch.setattr(finding, "FEWEST_CLASSES", 100)


def passes():
    return [each for subgraph in only_graph().subgraphs for each in subgraph.passes]


def told():
    return "\n".join(line for each in passes() for line in each.rewrites)


def matmuls():
    """For each chunk, in each pass."""
    chunks = re.search(r"in (\d+) chunks", told())
    counts = (sum(x.count for x in each.regions if "matmul" in x.primitives) for each in passes())
    return [count / int(chunks[1] if chunks else 1) for count in counts]


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def entropy_of(z, y, **settings):
    return F.cross_entropy(wide(z).flatten(0, 1), y.flatten(), **settings)


def chosen(z, y):
    return wide(z).log_softmax(-1).gather(-1, y.clamp(min=0)[..., None]).squeeze(-1)


def entropy(z):
    return -(wide(z).softmax(-1) * wide(z).log_softmax(-1)).sum(-1)


def policy_gradient(z, y):
    ratio, gain = (chosen(z[:, :-1] / 0.7, y[:, 1:]) + 6).exp(), y[:, :1] % 3 - 0.5
    mask = y[:, 1:] > 20
    return -(torch.min(ratio * gain, ratio.clamp(0.8, 1.2) * gain) * mask).sum() / mask.sum()


def smoothed_by_hand(z, y):
    target = (y[..., None] == torch.arange(CLASSES, device=y.device)) * 0.9 + 0.1 / CLASSES
    return -(target * wide(z).log_softmax(-1)).sum() / y.numel()


def preference(z, y):
    good, bad = chosen(z, y)
    return -F.logsigmoid(good - bad).mean().square() + (good.sum() * bad.sum()).tanh()


def by_logsumexp(z, y):
    return (wide(z).logsumexp(-1) - wide(z).gather(-1, y.clamp(min=0)[..., None])[..., 0]).mean()


def with_accuracy(z, y):
    return entropy_of(z, y), (z[:, :-1].argmax(-1) == y[:, 1:]).float().sum()


SUMS = {
    "plain": entropy_of,
    "low precision": lambda z, y: F.cross_entropy(z.flatten(0, 1), y.flatten(), reduction="sum"),
    "shifted": lambda z, y: entropy_of(z[:, :-1], y[:, 1:]),
    "capped": lambda z, y: entropy_of((z / 3).tanh() * 3, y),
    "smoothed": lambda z, y: entropy_of(z, y, label_smoothing=0.1),
    "smoothed by hand": smoothed_by_hand,
    "class weights": lambda z, y: entropy_of(z, y, weight=wide(z.new_ones(CLASSES)).cumsum(0)),
    "z-loss": lambda z, y: entropy_of(z, y) + 0.01 * wide(z).logsumexp(-1).square().mean(),
    "entropy bonus": lambda z, y: entropy_of(z[:, 1:], y[:, 1:]) - 0.1 * entropy(z).mean(),
    "accuracy": with_accuracy,
    "gather minus logsumexp": by_logsumexp,
    "policy gradient": policy_gradient,
    "classes second": lambda z, y: F.cross_entropy(wide(z).transpose(1, 2), y),
    "positions first": lambda z, y: entropy_of(z.transpose(0, 1)[::2], y.T[::2]),
    "padded vocabulary": lambda z, y: entropy_of(z[..., :110], y.clamp(max=109)),
    "mean of each sequence": lambda z, y: (chosen(z, y).sum(1) / (y >= 0).sum(1)).mean().neg().exp(),
}
OTHERS = {"each token": lambda z, y: entropy_of(z, y, reduction="none"), "preference": preference}


def head_operands(target, dtype=torch.float32, length=20, frozen=False):
    labels = target.randint(0, CLASSES, 2, length)
    labels[0, :2] = target.tensor([CLASSES - 1, -100])
    x, w, b = (
        target.randn(*shape, grad=False) for shape in ((2, length, WIDTH), (CLASSES, WIDTH), (CLASSES,))
    )
    trained = ((x, True), (w / 3, not frozen), (b, not frozen))
    return *(each.to(dtype).requires_grad_(flag) for each, flag in trained), labels


def after_head(loss):
    return lambda x, w, b, y: loss(F.linear(x, w, b), y)


@pytest.mark.parametrize(
    "dtype",
    [pytest.param(torch.float32, marks=pytest.mark.long_if_interpreted), torch.bfloat16],
    ids=["float32", "bfloat16"],
)
@pytest.mark.parametrize("loss", SUMS)
def test_a_sum_over_rows_gets_its_gradients_in_forward(triton, loss, dtype):
    check = triton.check if dtype is torch.float32 else triton.check_accuracy
    check(after_head(SUMS[loss]), *head_operands(triton, dtype))
    assert IN_FORWARD in told()
    assert matmuls() == [3, 0]


def test_the_chunks_do_not_add_up_the_residual_stream_again(triton):
    def function(x, weight, head, labels):
        for _ in range(6):
            x = x + F.rms_norm(x, (WIDTH,)) @ weight
        return entropy_of(F.rms_norm(x, (WIDTH,)) @ head, labels)

    weights = (triton.randn(WIDTH, columns) for columns in (WIDTH, CLASSES))
    generate, read = Kernel.generate, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Kernel, "generate", lambda self, *x: read.append(self.reads) or generate(self, *x))
        triton.compile(function)(triton.randn(2, 12, WIDTH), *weights, triton.randint(0, CLASSES, 2, 12))
    assert IN_FORWARD in told()
    assert max(sum(x.numel == 24 * WIDTH for x in each) for each in read) <= 2


@pytest.mark.parametrize("loss", [*SUMS, *OTHERS])
def test_changing_lengths_down_to_empty_chunks(native, loss):
    function = after_head((SUMS | OTHERS)[loss])
    compiled = native.compile(function, dynamic=True)
    for length in (21, 9, 5):
        native.check(function, *head_operands(native, length=length), compiled=compiled)
    assert "4 chunks" in told()


@pytest.mark.parametrize("loss", ["smoothed", "each token"])
def test_a_later_call_may_have_fewer_rows_than_there_are_chunks(triton, loss):
    function = after_head((SUMS | OTHERS)[loss])
    compiled = triton.compile(function, dynamic=None)

    def with_any_length(x, w, b, y):
        torch._dynamo.mark_dynamic(x, 1)
        torch._dynamo.mark_dynamic(y, 1)
        return compiled(x, w, b, y)

    for length in (41, 2):
        x, w, b, y = head_operands(triton, torch.bfloat16, length)
        x, y = x[1:].detach().requires_grad_(), y[1:].clone()
        triton.check_accuracy(function, x, w, b, y, compiled=with_any_length)
    assert "chunks" in told()


@pytest.mark.parametrize("loss", OTHERS)
def test_any_other_loss_has_its_logits_computed_again(triton, loss):
    triton.check_accuracy(after_head(OTHERS[loss]), *head_operands(triton, torch.bfloat16))
    assert AGAIN in told() and "weighted sum" in told()
    assert matmuls() == [1, 3]
    assert only_graph().subgraphs[0].saved_bytes < 40 * CLASSES * 2 / 4


@pytest.mark.parametrize("loss", OTHERS)
def test_a_frozen_head_needs_no_second_matmul_for_any_loss_of_each_row(triton, loss):
    triton.check_accuracy(after_head(OTHERS[loss]), *head_operands(triton, torch.bfloat16, frozen=True))
    assert matmuls() == [2, 0]


def test_without_gradients_forward_only_makes_the_logits(triton):
    with torch.no_grad():
        triton.check(after_head(with_accuracy), *head_operands(triton))
    assert matmuls() == [1]
    assert told().endswith("in 4 chunks of rows")


@pytest.mark.parametrize("shift", [0, 1])
def test_distillation_from_a_second_head(triton, shift):
    def function(x, w, b, y, teacher, features):
        z = wide(F.linear(x, w, b))[:, shift:]
        with torch.no_grad():
            target = wide(F.linear(features.tanh(), teacher))[:, shift:].div(2).softmax(-1)
        return F.kl_div((z / 2).log_softmax(-1), target, reduction="batchmean") + entropy_of(z, y[:, shift:])

    teacher = triton.randn(CLASSES, 5, grad=False), triton.randn(2, 20, 5, grad=False)
    triton.check(function, *head_operands(triton), *teacher)
    assert matmuls() == [4, 0]


@pytest.mark.parametrize("trains_both", [False, True])
def test_two_heads_that_meet_only_in_a_number_for_each_row(native, trains_both):
    def function(x, w, b, y, other):
        difference = chosen(F.linear(x, w, b), y) - chosen(F.linear(x.detach().sin(), other), y)
        return (difference.exp() - difference).mean()

    native.check(function, *head_operands(native), native.randn(CLASSES, WIDTH, grad=trains_both))
    assert told().count("4 chunks") == 2
    assert matmuls() == ([4, 2] if trains_both else [4, 0])


def test_other_terms_and_trained_factors_get_their_gradients(triton):
    def function(x, w, b, y, temperature, weights):
        z = F.linear(x, w, b)[:, 1:] / temperature
        return -(chosen(z, y[:, 1:]) * weights).sum() * temperature + x.square().mean()

    triton.check(function, *head_operands(triton), triton.tensor(0.8, grad=True), triton.randn(2, 19))
    assert matmuls() == [3, 0]


def test_a_result_besides_the_loss_may_get_a_cotangent_too(native):
    def function(x, w, b, y):
        z = F.linear(x, w, b)
        parts = entropy_of(z, y), entropy(z).mean()
        return parts[0] - parts[1], *parts, chosen(z, y)

    operands, compiled = head_operands(native), native.compile(function)
    for seeded in ([0], [1], [0, 3]):
        got, want = (
            torch.autograd.grad(sum(results[i].sum() for i in seeded), operands[:3])
            for results in (compiled(*operands), function(*operands))
        )
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
    assert matmuls() == [3, 0, 3, 3]


def test_backward_twice_and_a_second_derivative(native):
    function = lambda *operands: after_head(entropy_of)(*operands).square()  # noqa: E731
    operands = head_operands(native, torch.float64)

    def derivatives(loss):
        once, twice = (torch.autograd.grad(loss * k, operands[:3], retain_graph=True) for k in (3, 5))
        first = torch.autograd.grad(loss, operands[:3], create_graph=True)
        return once, twice, torch.autograd.grad(sum(each.square().sum() for each in first), operands[:3])

    torch.testing.assert_close(
        derivatives(native.compile(function)(*operands)), derivatives(function(*operands))
    )
    assert IN_FORWARD in told()


def test_a_hook_between_the_rows_and_the_loss_sees_the_true_cotangent(native):
    def function(x, w, b, y):
        losses = entropy_of(F.linear(x, w, b), y, reduction="none")
        losses.register_hook(lambda g: g.clamp(-0.01, 0.01))
        return losses.mean()

    native.check(function, *head_operands(native))
    assert AGAIN in told()


def test_float16_gradients_wait_for_the_scale_of_the_loss(native):
    x, w, b, y = head_operands(native, torch.float16)
    function = lambda x, w, b: entropy_of(F.linear(x, w, b), y) * 1e-5 * 1.0  # noqa: E731
    compiled = native.compile(function)
    scaled = lambda call: lambda *operands: call(*operands) * 65536  # noqa: E731
    native.check_accuracy(scaled(function), x, w, b, compiled=scaled(compiled))
    assert "float16" in told()


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_rows_that_a_slice_drops_give_no_gradient_whatever_they_hold(native, bad):
    def function(x, w, b, y, shift):
        z = (F.linear(x, w, b) + shift)[:, :-1]
        return (z.abs().sqrt() * z).sum(-1).mean() + entropy_of(z, y[:, 1:])

    shift = native.randn(2, 20, 1, grad=False)
    shift[:, -1] = bad
    native.check(function, *head_operands(native), shift)
    assert IN_FORWARD in told()


@pytest.mark.parametrize("loss", ["plain", "smoothed", "policy gradient", "divided outside"])
def test_a_batch_without_labels_gives_what_eager_gives(triton, loss):
    *operands, labels = head_operands(triton)
    function = after_head(SUMS.get(loss, SUMS["low precision"]))
    count = 1 if loss in SUMS else 0
    compiled = triton.compile(function)
    eager, ours = (lambda *args, call=call: call(*args) / count for call in (function, compiled))
    triton.check(eager, *operands, labels.fill_(-100), compiled=ours)
    assert IN_FORWARD in told()


def test_a_tied_weight_under_autocast_and_accumulation(triton):
    def function(table, y):
        with torch.autocast(triton.device, torch.bfloat16):
            return entropy_of(F.linear(F.embedding(y.clamp(min=0), table).tanh(), table), y) / 3

    triton.check_accuracy(function, triton.randn(CLASSES, WIDTH), head_operands(triton)[-1])
    assert matmuls() == [3, 0]


def saved_head_gradient(loss):
    return next(x for x in loss.grad_fn.saved_tensors if x.numel() == CLASSES * WIDTH and not x.requires_grad)


@pytest.mark.parametrize("factor", [1.0, -0.3, torch.inf])
@pytest.mark.parametrize("is_tied", [False, True], ids=["untied", "tied"])
def test_backward_scales_the_heads_gradient_where_forward_left_it(triton, factor, is_tied):
    def function(x, w, y):
        return entropy_of(F.linear(x + F.embedding(y.clamp(min=0), w) if is_tied else x, w), y)

    (x, w, _, y), compiled = head_operands(triton), triton.compile(function)
    y = y if factor < torch.inf else torch.full_like(y, -100)
    loss = compiled(x, w, y)
    address = saved_head_gradient(loss).data_ptr()
    got, want = (torch.autograd.grad(each * factor, (x, w)) for each in (loss, function(x, w, y)))
    torch.testing.assert_close(got, want)
    assert got[1].data_ptr() == address


def test_a_saved_gradient_that_something_else_holds_is_left_alone(triton):
    function, operands, kept = after_head(entropy_of), head_operands(triton), []
    compiled, want = triton.compile(function), torch.autograd.grad(function(*operands) * 3, operands[:3])
    loss = compiled(*operands)
    gradients = [torch.autograd.grad(loss * 3, operands[:3], retain_graph=keeps) for keeps in (True, False)]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append((x, x.clone())) or x, lambda x: x):
        gradients.append(torch.autograd.grad(compiled(*operands) * 3, operands[:3]))
    torch.testing.assert_close(gradients, [want] * 3)
    assert kept and all(x.equal(before) for x, before in kept)


@pytest.mark.parametrize("cudagraphs", ["off", "on"])
def test_steps_that_accumulate_after_one_that_took_forwards_memory(triton, cudagraphs):
    function, (x, w, b, y) = after_head(entropy_of), head_operands(triton)
    compiled, results = triton.compile(function, cudagraphs=cudagraphs), []
    for each in (compiled, function):
        results.append([])
        for step in range(6):
            w.grad = w.grad if step % 2 else None
            (each(x * (step + 1), w, b, y) / (step % 3 + 1)).backward()
            results[-1].append(w.grad)
    torch.testing.assert_close(*results)


def test_in_a_checkpoint_nothing_of_the_head_is_kept(native):
    function = lambda *operands: checkpoint(after_head(entropy_of), *operands, use_reentrant=False)  # noqa: E731
    native.check(function, *head_operands(native))
    assert "in a checkpoint" in told()
    assert only_graph().subgraphs[0].saved_bytes == 0


def test_a_memory_budget_keeps_the_gradients_that_forward_took(native):
    native.check(after_head(entropy_of), *head_operands(native), memory_budget=0.0)
    assert matmuls() == [3, 0]


@pytest.mark.parametrize(("length", "chunks"), [(9, 2), (13, 3)])
def test_a_large_weight_is_summed_in_few_chunks_without_a_float32_copy(triton, length, chunks):
    triton.check_accuracy(after_head(entropy_of), *head_operands(triton, torch.bfloat16, length=length))
    assert f"{chunks} chunks" in told()


def test_more_chunks_need_no_more_kernels_compiled(triton, monkeypatch):
    codes, launcher = [], TritonExecutor.launcher

    def note_code(self, source, device):
        codes.append(source.code)
        return launcher(self, source, device)

    monkeypatch.setattr(TritonExecutor, "launcher", note_code)
    counts = []
    for chunks in (4, 7):
        torch._dynamo.reset()
        codes.clear()
        monkeypatch.setattr(chunking, "_FEWEST_CHUNKS", chunks)
        rows = 8 * chunks
        x, w, labels = triton.randn(1, rows, 2), triton.randn(1000, 2), triton.randint(0, 1000, 1, rows)
        triton.check(lambda x, w, y: entropy_of(F.linear(x, w), y), x, w, labels)
        counts.append((len(codes), len(set(codes))))
    assert counts[1] == (counts[0][0] + 3, counts[0][1])


@pytest.mark.parametrize("length", [9, 80], ids=["narrow sums", "float32 sums"])
def test_a_vocabulary_that_is_padded_for_cublas(triton, monkeypatch, length):
    widths = []

    def prepare(self, *arguments):
        program = padding.pad_matmuls(*arguments)
        widths.extend(node.output.shape[1] for node in program.nodes if node.prim.name == "matmul")
        return program

    monkeypatch.setattr(TorchExecutor, "prepare", prepare)
    monkeypatch.setattr(padding, "_LEAST_REUSE", 1)
    triton.check_accuracy(after_head(SUMS["shifted"]), *head_operands(triton, torch.bfloat16, length))
    assert IN_FORWARD in told() and set(widths) == {WIDTH, 128}


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (lambda z, y: (entropy_of(z, y), z), "they are returned"),
        (lambda z, y: (entropy_of(z, y), z.topk(3).values), "topk test_heads.py"),
        (lambda z, y: entropy_of(z, y) + z.mean(1).square().sum(), "mean test_heads.py"),
        (lambda z, y: entropy_of(z - z.amax(-1).mean(), y), "sub test_heads.py"),
        (lambda z, y: entropy_of(z[:, 1:] + z[:, :-1], y[:, 1:]), "add test_heads.py"),
    ],
)
def test_the_report_says_why_logits_stay_whole(cpu, loss, reason):
    cpu.check(after_head(loss), *head_operands(cpu))
    assert WHOLE in told() and reason in told()
    assert told() in str(only_graph())
    assert matmuls()[0] == 1


def test_the_cache_keeps_what_the_report_says(cpu):
    said = []
    for _ in range(2):
        torch._dynamo.reset()
        fusionbackend.clear_reports()
        cpu.compile(after_head(entropy_of))(*head_operands(cpu))
        said.append((passes()[0].cached, told()))
    assert said == [(False, told()), (True, told())] and IN_FORWARD in told()


@pytest.mark.parametrize("label", [CLASSES, -1])
def test_a_label_out_of_range_fails_in_chunks_too(cpu, label):
    *operands, labels = head_operands(cpu)
    labels[1, 1] = label
    with pytest.raises(IndexError):
        cpu.compile(after_head(entropy_of))(*operands, labels)


@pytest.mark.parametrize("loss", ["plain", "z-loss", "each token"])
def test_the_full_logits_never_exist(native, loss, monkeypatch):
    if native.device == "cuda":
        rows, width, classes, dtype = 8192, 256, 50257, torch.bfloat16
    else:  # With no fusion, each step of the loss holds a chunk of its own.
        rows, width, classes, dtype = 512, 4, 500, torch.float32
        monkeypatch.setattr(chunking, "_CHUNK_BYTES", 1)
    x, w = (native.randn(*shape, dtype=dtype) for shape in ((1, rows, width), (classes, width)))
    labels = native.randint(0, classes, 1, rows)
    function = lambda x, w: (SUMS | OTHERS)[loss](F.linear(x, w), labels)  # noqa: E731
    compiled = native.compile(function)
    for _ in range(3):  # A CUDA graph is captured by then.
        native.check_accuracy(function, x, w, compiled=compiled)
    peak = peak_bytes(lambda: torch.autograd.grad(compiled(x, w).sum(), (x, w)), native.device)
    assert peak < rows * classes * dtype.itemsize / 2
