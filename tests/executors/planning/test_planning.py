"""The generated Python, and what happens when an executor fails."""

import pytest
import torch
import torch.nn.functional as F
from harness import Target, needs, only_graph, peak_bytes
from ir_programs import build, index, tensor

import fusionbackend
from fusionbackend.executors.interface import Layouts
from fusionbackend.executors.nvfuser.region import Fusion
from fusionbackend.executors.planning.placement import Placement
from fusionbackend.executors.torch import TorchExecutor
from fusionbackend.executors.torch import executor as torch_executor
from fusionbackend.executors.torch.padding import pad_matmuls
from fusionbackend.executors.triton.codegen import schedule
from fusionbackend.executors.triton.kernel import Kernel
from fusionbackend.executors.triton.launch.launcher import GpuLauncher, Launcher
from fusionbackend.lowering import prims as P


def test_buffers_are_freed_at_their_last_use(cpu):
    def chain(x):
        for _ in range(20):
            x = x.sin() + 1
        return x

    x = cpu.randn(100_000, grad=False)
    compiled = cpu.compile(chain)
    compiled(x)
    assert x.nbytes <= peak_bytes(lambda: compiled(x), "cpu") < 3 * x.nbytes


@pytest.fixture
def softmax_kernels_fail(monkeypatch):
    generate = Kernel.generate

    def failing(self, *args):
        generate(self, *args)
        if any(root.prim.name == "softmax_stats" for root in self.roots):
            raise RuntimeError("injected")

    monkeypatch.setattr(Kernel, "generate", failing)


def two_regions(x, w):
    return ((x * 2).softmax(-1) @ w).tanh()


def test_a_region_that_fails_goes_to_the_next_executor(triton, softmax_kernels_fail):
    with pytest.warns(UserWarning, match="triton failed on .*injected"):
        triton.check(two_regions, triton.randn(3, 20), triton.randn(20, 4), strict=False)
    forward = only_graph().subgraphs[0].passes[0]
    (failure,) = forward.failures
    assert (failure.executor, "@triton.jit" in failure.source) == ("triton", True)
    assert {region.executor for region in forward.regions if "softmax_stats" in region.primitives} == {
        "torch"
    }
    assert {region.executor for region in forward.regions if "tanh" in region.primitives} == {"triton"}


def test_an_executor_prepares_the_nodes_that_it_inherits(triton, softmax_kernels_fail, monkeypatch):
    prepared, prepare = set(), TorchExecutor.prepare

    def watching(self, program, strides, owned):
        prepared.update(node.prim.name for node in owned)
        return prepare(self, program, strides, owned)

    monkeypatch.setattr(TorchExecutor, "prepare", watching)
    with pytest.warns(UserWarning, match="triton failed"):
        triton.check(two_regions, triton.randn(3, 20), triton.randn(20, 4), strict=False)
    assert "softmax_stats" in prepared


def test_backward_is_compiled_with_the_settings_of_forward(triton):
    table, ids = triton.randn(5, 4), triton.randint(0, 5, 9)
    out = triton.compile(F.embedding)(ids, table)
    torch.use_deterministic_algorithms(True)
    try:
        out.sum().backward()
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
    assert {region.executor for region in only_graph().subgraphs[0].passes[1].regions} == {"triton"}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_gradients_in_float32_where_cublas_offers_none(monkeypatch, dtype):
    def function(x, w):
        with torch.autocast("cuda", dtype):
            return sum(F.linear(x * scale, w).float().sin() for scale in (1, 2, 3, 4)) + F.linear(x, w * 2)

    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    monkeypatch.setattr(torch_executor, "_has_bfloat16_units", lambda device: False)
    gpu = Target("cuda", "triton")
    gpu.check_accuracy(function, gpu.randn(64, 32) / 8, gpu.randn(48, 32))


def test_strict_mode_raises_when_an_executor_fails(triton, softmax_kernels_fail):
    with pytest.raises(Exception, match=r"strict mode allows no executor to fail.*injected"):
        triton.compile(two_regions)(triton.randn(3, 20), triton.randn(20, 4))


def test_the_first_executor_in_the_list_wins(triton):
    triton.compile(lambda x: x.exp() + 1, executors="torch,triton")(triton.randn(3))
    assert {region.executor for region in only_graph().subgraphs[0].passes[0].regions} == {"torch"}


def test_repeated_layers_share_their_kernels(triton, tmp_path):
    def layers(x, w):
        for _ in range(5):
            x = (x @ w).tanh().softmax(-1)
        return x

    triton.compile(layers, dump=tmp_path)(triton.randn(4, 8, grad=False), triton.randn(8, 8, grad=False))
    assert only_graph().subgraphs[0].passes[0].launches("triton") == 5
    assert next(tmp_path.rglob("forward_kernels.py")).read_text().count("@triton.jit") == 1


def fail_at_launch(monkeypatch, error, times=1000):
    """Make the launches of every fusing executor raise, and return a list that counts them."""
    raised = []

    def patch(kind):
        launch = kind.__call__

        def failing(self, *args):
            if len(raised) < times:
                raised.append(error)
                raise error
            return launch(self, *args)

        monkeypatch.setattr(kind, "__call__", failing)

    for kind in (Launcher, GpuLauncher, Fusion):
        patch(kind)
    return raised


def step_with_a_write(x, table, ids, count):
    count += 1
    return torch.cat([F.embedding(ids, table), x * count]).softmax(-1).sum(0) * x.shape[0]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_launch_that_fails_is_finished_by_the_next_executor(fuser, monkeypatch, dynamic):
    raised = fail_at_launch(monkeypatch, RuntimeError("INTERNAL ASSERT FAILED"))
    compiled = fuser.compile(step_with_a_write, strict=False, dynamic=dynamic)
    arguments = fuser.randn(70, 20), fuser.randn(5, 20), fuser.randint(0, 5, 3), fuser.randn(20, grad=False)
    with pytest.warns(UserWarning, match="failed on fused.*INTERNAL ASSERT") as caught:
        fuser.check(step_with_a_write, *arguments, compiled=compiled)
    assert sum("fusionbackend" in str(warning.message) for warning in caught) == 1
    assert all(each.failures and each.failures[0].source for each in only_graph().subgraphs[0].passes)
    attempts = len(raised)
    fuser.check(step_with_a_write, *arguments, compiled=compiled)
    assert len(raised) == attempts


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("none left"), RuntimeError("in run: CUDA out of memory")]
)
def test_out_of_memory_is_no_failure_of_the_executor(fuser, monkeypatch, error):
    fail_at_launch(monkeypatch, error, times=1)
    compiled = fuser.compile(lambda x: x.exp() + 1, strict=False)
    with pytest.raises(torch.OutOfMemoryError):
        compiled(fuser.randn(3))
    fuser.check(lambda x: x.exp() + 1, fuser.randn(3), compiled=compiled)
    assert not any(each.failures for each in only_graph().subgraphs[0].passes)


@pytest.mark.gpu
@pytest.mark.parametrize("executors", ["triton", pytest.param("nvfuser", marks=needs("nvfuser_direct"))])
def test_a_smaller_batch_works_after_running_out_of_memory(executors):
    gpu, function = Target("cuda", executors), lambda x: (x[:, None] * x).exp()
    compiled = gpu.compile(function, dynamic=True)
    with pytest.raises(torch.OutOfMemoryError):
        compiled(gpu.randn(1 << 19))
    gpu.check(function, gpu.randn(100), compiled=compiled, tolerance={"rtol": 1e-3, "atol": 1e-3})
    assert not any(each.failures for each in only_graph().subgraphs[0].passes)


@pytest.mark.parametrize("sizes", [(256, 264, 259), (257, 259, 256)], ids=str)
def test_unaligned_matmuls_are_padded(native, monkeypatch, sizes):
    shapes = []

    def prepare(self, program, input_strides, owned):
        program = pad_matmuls(program, input_strides, owned)
        shapes.extend(node.output.shape for node in program.nodes if node.prim.name == "matmul")
        return program

    monkeypatch.setattr(TorchExecutor, "prepare", prepare)
    rows, inner, columns = sizes
    tensors = [
        native.randn(*shape, dtype=torch.bfloat16) for shape in ((rows, inner), (columns, inner), (columns,))
    ]
    native.check_accuracy(lambda x, w, b: F.linear(x, w, b), *tensors)
    assert len(shapes) == 3
    assert all(width % 8 == 0 for _, width in shapes)


def test_a_pass_from_the_cache_is_rescued_too(fuser, monkeypatch):
    arguments = fuser.randn(3, 20), fuser.randn(20, 4)
    fuser.check(two_regions, *arguments)
    torch._dynamo.reset()
    fusionbackend.clear_reports()
    fail_at_launch(monkeypatch, RuntimeError("injected"))
    with pytest.warns(UserWarning, match="failed on fused.*injected"):
        fuser.check(two_regions, *arguments, strict=False)
    assert all(each.cached and each.failures for each in only_graph().subgraphs[0].passes)


def test_a_result_takes_the_memory_of_an_operand_that_is_dead(triton):
    function = lambda x, w: ((x @ w).tanh() * 2) @ w.T  # noqa: E731
    x, w = triton.randn(512, 4, grad=False), triton.randn(4, 256, grad=False)
    compiled = triton.compile(function)
    triton.check(function, x, w, compiled=compiled, tolerance={"rtol": 1e-3, "atol": 1e-3})
    assert peak_bytes(lambda: compiled(x, w), triton.device) < 1.5 * 512 * 256 * 4


def test_an_operand_that_is_read_elsewhere_keeps_its_memory(triton):
    def function(x, w):
        y, z = x @ w, w @ x
        return (y + y.T) @ w, (z * z[0]) @ w, (x @ x).flip(0) @ w

    triton.check(function, *(triton.randn(70, 70, dtype=torch.float64) for _ in range(2)))


def test_the_last_pass_along_a_long_row_overwrites_the_row(triton, monkeypatch):
    monkeypatch.setattr(schedule, "_LONGEST_HELD_ROW", 64)
    function = lambda x, w: (x @ w).softmax(-1) @ w.T  # noqa: E731
    x, w = triton.randn(16, 4, grad=False), triton.randn(4, 2500, grad=False)
    compiled = triton.compile(function)
    triton.check(function, x, w, compiled=compiled)
    assert peak_bytes(lambda: compiled(x, w), triton.device) < 1.5 * 16 * 2500 * 4


def test_a_stretched_table_that_is_looked_up_is_stored_in_rows():
    def function(angles, places):
        table = P.cos(P.transpose(angles))
        rows = P.reshape(P.broadcast_to(table, (3, *table.shape)), shape=(15, 8))
        return P.gather(rows, places), table

    program = build(function, tensor(8, 5), index(64))
    placement = Placement(program, [(5, 1), (1,)], lambda _: True, lambda _: Layouts())
    assert placement.natural[program.outputs[1]] == (1, 5) and placement.buffers[program.outputs[1]] == (8, 1)
