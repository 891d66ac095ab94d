"""The `check` switch, and repros."""

import ast
import copy
import linecache
import runpy
import sys
import warnings
from pathlib import Path

import faults
import pytest
import torch
import torch.nn.functional as F
import zoo
from harness import only_graph, run_python

import fusionbackend
from fusionbackend.debugging import accuracy
from fusionbackend.debugging.accuracy import MAX_ERROR_RATIO, error_ratio
from fusionbackend.executors.triton.codegen import formulas
from fusionbackend.executors.triton.kernel import Kernel
from fusionbackend.repro import make_inputs

TESTS = Path(__file__).parents[2]


def checks():
    return [check for graph in fusionbackend.reports() for each in graph.subgraphs for check in each.checks]


def train_qwen2(target, dtype=torch.float32, **options):
    model = zoo.build("qwen2", target.device, num_hidden_layers=2, initializer_range=0.2).to(dtype)
    target.compile(model, check=True, strict=False, **options)(
        **zoo.batch("qwen2", target.device, 2, 8, True)
    ).loss.backward()


@pytest.mark.parametrize(
    ("fault", "name"),
    [
        pytest.param("wrong_vjp", "backward", marks=pytest.mark.long_if_interpreted),
        ("wrong_kernel", "forward"),
    ],
)
@pytest.mark.usefixtures("small_interpreter")
def test_a_fault_is_traced_to_its_line_and_its_repro_fails(
    triton, extensions_undone, monkeypatch, tmp_path, fault, name
):
    monkeypatch.setattr(formulas, "_FLOAT32", dict(formulas._FLOAT32))
    getattr(faults, fault)()
    with pytest.warns(UserWarning, match=f"check of {name}: fault"):
        train_qwen2(triton, torch.bfloat16 if triton.device == "cuda" else torch.float32, cache_dir=tmp_path)
    (check,) = [check for check in checks() if check.verdict != "ok"]
    assert (check.op, "silu" in check.region) == ("silu", fault == "wrong_kernel")
    assert "silu(" in linecache.getline(check.file, check.line)
    assert check.module.endswith("mlp.act_fn")
    # The faults, and without a GPU the interpreter, have to be put into the new process too.
    prelude = (
        "import interpreter; interpreter.install(); " * (triton.device == "cpu") + "import faults, runpy; "
    )
    script = prelude + f"runpy.run_path({check.repro!r}, run_name='__main__')"
    settings = {"INJECTED_FAULT": fault, "FUSIONBACKEND_CACHE_DIR": str(tmp_path / "other")}
    assert f"{name}: FAULT" in run_python("-c", script, cwd=TESTS, expect=1, **settings)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_without_a_fault_it_is_silent(native, dtype):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fusionbackend")
        train_qwen2(native, dtype)
    assert [(check.name, check.verdict) for check in checks()] == [("forward", "ok"), ("backward", "ok")]


def test_checking_disturbs_neither_writes_nor_random_numbers(native):
    layers = [torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.5)]
    model, x, runs = torch.nn.Sequential(*layers).to(native.device), native.randn(16, 8), []
    for check in (False, True):
        torch._dynamo.reset()
        torch.manual_seed(1)
        twin = copy.deepcopy(model)
        compiled = native.compile(twin, check=check)
        with torch.autocast(native.device, torch.bfloat16):
            outputs = [compiled(x) for _ in range(3)]
        sum(outputs).float().square().sum().backward()
        runs.append([outputs, twin.state_dict(), twin[0].weight.grad, torch.rand(3, device=native.device)])
    torch.testing.assert_close(*runs, rtol=0, atol=0)
    assert [check.verdict for check in checks()] == ["ok"] * 4


def test_a_fault_is_found_beside_dropout_and_raises_in_strict_mode(cpu, extensions_undone):
    faults.wrong_vjp()
    output = cpu.compile(lambda x: F.dropout(F.silu(x * 2), 0.5), check=True)(cpu.randn(40))
    with pytest.raises(fusionbackend.StrictModeError, match="starts in silu"):
        output.sum().backward()


@pytest.mark.parametrize("factor", [0, 1, 1.5])
def test_the_allowance_for_zero_gradients_does_not_hide_a_small_one(factor):
    def function(x, small, factor=1):
        small.register_hook(lambda gradient: gradient * factor)
        return [x + 1e-6 * small]

    inputs = [torch.randn(32, dtype=torch.bfloat16, requires_grad=True) for _ in range(2)]
    cotangents = accuracy.cotangents_for(function, inputs)
    differences = accuracy.compare(lambda *both: function(*both, factor), function, inputs, cotangents)
    assert [each.is_fault for each in differences] == [False, factor != 1]


def run_repro(path, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [str(path), *arguments])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(path), run_name="__main__")
    return stop.value.code


def lookup(table, part, ids, labels):
    with torch.autocast("cpu", torch.bfloat16):
        logits = F.linear(table[ids] * part[:, :1].mean(), table)
    first, _ = logits.float().flatten(0, 1).split([5, 1])
    return F.cross_entropy(first.masked_fill(first > 99, float("-inf")), labels[: first.shape[0]])


@pytest.mark.parametrize("save", [False, True])
def test_a_repro_keeps_layouts_and_valid_indices(cpu, tmp_path, monkeypatch, capsys, save):
    table = cpu.randn(8, 30, grad=False).T
    inputs = [
        table.requires_grad_(),
        table.detach()[2:5],
        cpu.randint(20, 30, 2, 3),
        cpu.tensor([3, -100, 29, 7, 7, 7]),
    ]
    cpu.compile(lookup, repro=tmp_path, repro_tensors=save, dynamic=True)(*inputs).backward()
    whole, *regions = only_graph().subgraphs[0].repros
    assert len(list(tmp_path.glob("*.safetensors"))) == save
    made = {x.shape: x for x in make_inputs(runpy.run_path(whole)["INPUTS"], {})}
    assert [made[x.shape].stride() for x in inputs] == [x.stride() for x in inputs]
    assert made[3, 8].data_ptr() == made[30, 8][2].data_ptr()
    assert set(made[(6,)].tolist()) <= {-100, *range(3, 30)}
    for path in [whole, *regions[:: 4 if save else 1000]]:
        assert run_repro(path, monkeypatch) == 0
    assert "backward: ok" in capsys.readouterr().out


def test_a_repro_times_executors(cpu, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", lambda _, graph, *rest, **more: graph)
    cpu.compile(lambda x: x.exp().sum(0), repro=tmp_path)(cpu.randn(3, 4))
    assert run_repro(only_graph().subgraphs[0].repros[0], monkeypatch, "--time", "--executors", "torch") == 0
    assert [line.split(":")[0] for line in capsys.readouterr().out.splitlines() if line.endswith(" ms")] == [
        "eager",
        "inductor",
        "torch",
    ]


def test_a_failure_writes_a_repro_in_which_names_stay_text(triton, monkeypatch, tmp_path):
    name = 'a\'b"""\nraise SystemExit # <script>'
    model = torch.nn.ModuleDict({name: torch.nn.LayerNorm(8)}).to(triton.device)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="repro: "):
        patch.setattr(Kernel, "generate", lambda *_: 1 / 0)
        triton.compile(lambda x: model[name](x), strict=False, cache_dir=tmp_path)(triton.randn(3, 8))
    path = Path(only_graph().subgraphs[0].passes[0].failures[0].repro)
    assert "raise SystemExit" in path.read_text()
    assert not any(isinstance(node, ast.Raise) for node in ast.walk(ast.parse(path.read_text())))
    assert run_repro(path, monkeypatch) == 0


def test_the_rounding_of_the_float64_run_itself_is_no_fault():
    exact = torch.tensor([1e-16, 0.0], dtype=torch.float64)
    assert error_ratio(-exact, exact, exact, rtol=2**-8, noise=1e-6) <= MAX_ERROR_RATIO
    assert error_ratio(exact + 1e-12, exact, exact, rtol=2**-8, noise=1e-6) > MAX_ERROR_RATIO


def test_a_sum_that_cancels_is_no_fault(triton):
    """With dropout each kernel is compared alone. Deviations from a mean add up to rounding errors."""

    def function(x):
        return (
            F.dropout(x, 0.1),
            (x - x.mean(1, keepdim=True)).sum(1),
            F.batch_norm(x, None, None, training=True),
        )

    for shape in ((8, 4), (70, 300)):
        triton.compile(function, check=True)(triton.randn(*shape) + 1)
    assert [check.verdict for check in checks()] == ["ok", "ok"]


@pytest.mark.parametrize(("error", "is_fault"), [(0, False), (1e-5, True)])
def test_eagers_luck_with_terms_that_cancel_is_no_standard(error, is_fault):
    terms = torch.tensor([1, -1, 1e-8])
    in_order, other = (lambda x: [x[0] + x[1] + x[2]]), (lambda x: [x[2] + x[0] + x[1] + error])
    assert accuracy.worst(accuracy.compare(other, in_order, [terms], None)).is_fault == is_fault


def test_a_jump_in_the_function_excuses_no_fault():
    wrong, right = (lambda x: [x.floor() + 1]), (lambda x: [x.ceil()])
    assert accuracy.worst(accuracy.compare(wrong, right, [torch.tensor([1.0, 2.0])], None)).is_fault
