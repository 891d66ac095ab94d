import os

import interpreter
import pytest
import torch

HAS_GPU = torch.cuda.is_available()
# Triton decides once for a process whether it interprets. With a GPU the same tests run on that instead.
if not HAS_GPU:
    interpreter.install()

from harness import Target, needs  # noqa: E402

import fusionbackend  # noqa: E402
from fusionbackend import extend  # noqa: E402
from fusionbackend.compiling import cached_passes  # noqa: E402
from fusionbackend.compiling.compilation import Compilation  # noqa: E402
from fusionbackend.executors import EXECUTORS  # noqa: E402
from fusionbackend.executors.triton.executor import TritonExecutor  # noqa: E402
from fusionbackend.executors.triton.products import choice  # noqa: E402
from fusionbackend.lowering.aten.registry import LOWERINGS, REGISTERED  # noqa: E402
from fusionbackend.lowering.ir import PRIMITIVES  # noqa: E402
from fusionbackend.lowering.transforms.float8 import layers  # noqa: E402

torch.set_num_threads(1)

CPU_TORCH = pytest.param(Target("cpu", "torch"), id="cpu-torch")
CPU_TRITON = pytest.param(
    Target("cpu", "triton"),
    id="cpu-triton",
    marks=pytest.mark.skipif(HAS_GPU, reason="Triton compiles for the GPU in this process"),
)
SLOW_CPU_TRITON = pytest.param(
    *CPU_TRITON.values, id=CPU_TRITON.id, marks=[*CPU_TRITON.marks, pytest.mark.long]
)
GPU_TRITON = pytest.param(Target("cuda", "cudnn,triton"), id="gpu-triton", marks=pytest.mark.gpu)
GPU_NVFUSER = pytest.param(
    Target("cuda", "cudnn,nvfuser"), id="gpu-nvfuser", marks=[pytest.mark.gpu, needs("nvfuser_direct")]
)


OPT_IN = {
    "long": "are too slow for CI",
    "pretrained": "download weights from the Hugging Face hub",
    "trl": "fine-tune with TRL, which the trl extra installs",
}


def pytest_addoption(parser):
    for marker, why in OPT_IN.items():
        parser.addoption(f"--{marker}", action="store_true", help=f"also run the tests that {why}")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("long_if_interpreted") and CPU_TRITON.id in item.name:
            item.add_marker(pytest.mark.long)
    unwanted = {marker for marker in OPT_IN if not config.getoption(marker)}
    left_out = {item for item in items if any(map(item.get_closest_marker, unwanted))}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session")
def kernel_cache(tmp_path_factory):
    """One folder for all of a run's workers."""
    base = tmp_path_factory.getbasetemp()
    return (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "kernels"


@pytest.fixture(autouse=True)
def fresh(monkeypatch, kernel_cache, request):
    for variable in [name for name in os.environ if name.startswith("FUSIONBACKEND")]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("FUSIONBACKEND_CACHE_DIR", str(kernel_cache))
    # Tests share compiled kernels. Passes are kept apart, since some tests put faults into the compiler.
    environment = Compilation.environment
    monkeypatch.setattr(Compilation, "environment", lambda self: [request.node.nodeid, *environment(self)])
    # Threads that call a function compiled with `dynamic=False` at the same time can leave this off.
    torch._dynamo.config.automatic_dynamic_shapes = True
    torch._dynamo.reset()
    fusionbackend.clear_reports()
    torch.manual_seed(0)


@pytest.fixture(params=[CPU_TORCH, CPU_TRITON, GPU_TRITON, GPU_NVFUSER])
def target(request):
    """Every executor that runs general primitives."""
    return request.param


@pytest.fixture(params=[CPU_TRITON, GPU_TRITON])
def triton(request):
    return request.param


@pytest.fixture(params=[CPU_TRITON, GPU_TRITON, GPU_NVFUSER])
def fuser(request):
    return request.param


@pytest.fixture(params=[CPU_TORCH, GPU_TRITON])
def native(request):
    """What users get by default on each device. For work too large for Triton's interpreter."""
    return request.param


@pytest.fixture(params=[CPU_TORCH, SLOW_CPU_TRITON, GPU_TRITON])
def thorough(request):
    """`native`, and with `--long` the interpreter too."""
    return request.param


@pytest.fixture(params=[CPU_TRITON])
def interpreted(request):
    """For a failed assertion in a kernel, after which a process could not use its GPU again."""
    return request.param


@pytest.fixture
def cpu():
    return Target("cpu", "torch")


@pytest.fixture
def always(monkeypatch):
    """Generate every matmul and pack that can be. With few processors, each program takes several tiles."""
    card = TritonExecutor._card
    monkeypatch.setattr(choice, "is_faster", lambda *_: True)
    monkeypatch.setattr(choice, "tile_time", lambda body: (bool(body.later), body.tile.at_once))
    monkeypatch.setattr(choice, "_LEAST_WEIGHT", 0)
    monkeypatch.setattr(
        TritonExecutor, "_card", lambda *x: card(*x)._replace(processors=2, forms=~choice.Form(0))
    )


@pytest.fixture
def any_width(monkeypatch):
    """Run a layer in FP8 even if it is too small to gain."""
    monkeypatch.setattr(layers, "_LEAST_WIDTH", 16)
    monkeypatch.setattr(layers, "_gains", lambda *_: True)


@pytest.fixture
def small_interpreter(monkeypatch):
    """The interpreter takes its programs one by one, so a test of something else plans for few."""
    card = TritonExecutor._card
    if not HAS_GPU:
        monkeypatch.setattr(TritonExecutor, "_card", lambda *x: card(*x)._replace(processors=4))


@pytest.fixture
def unpacked(monkeypatch):
    """For counting the kernels that fusion leaves, whether or not the card lets them share launches."""
    monkeypatch.delattr(TritonExecutor, "pack")


@pytest.fixture
def extensions_undone():
    tables = (LOWERINGS, REGISTERED, PRIMITIVES, EXECUTORS, extend._modules)
    before = [table.copy() for table in tables]
    yield
    for table, content in zip(tables, before):
        table.clear()
        table.update(content)


@pytest.fixture
def read_back(always, monkeypatch):
    """Of the two ways to run an epilogue, take that which reads the tile back, wherever it can be."""
    monkeypatch.setattr(choice, "tile_time", lambda body: not body.later)


@pytest.fixture
def passes(monkeypatch):
    """Those that get compiled."""
    found, compile_pass = [], cached_passes.compile_pass
    monkeypatch.setattr(
        cached_passes, "compile_pass", lambda *args: found.append(compile_pass(*args)) or found[-1]
    )
    return found
