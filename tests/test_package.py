"""The layout's import rules, and installation as a user does it."""

import ast
import collections
import functools
import graphlib
import os
import re
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from fusionbackend.compiling.cache import source_files

ROOT = Path(__file__).parents[1]
FOLDERS = {"backend": "", "splitter": "splitter", "lowering": "lowering", "executors": "executors"}
TORCH_INTERNALS = "lowering/torch_internals"
# What a folder may import besides itself, torch's internals and the single files that lie next to it.
MAY_IMPORT = {
    "lowering": [],
    TORCH_INTERNALS: [],
    "lowering/symbolic": [],
    "lowering/ir": ["lowering/symbolic"],
    "lowering/prims": ["lowering/symbolic", "lowering/ir"],
    "lowering/aten": ["lowering/symbolic", "lowering/ir", "lowering/prims"],
    "lowering/autodiff": ["lowering/symbolic", "lowering/ir", "lowering/prims"],
    "lowering/recording": ["lowering/symbolic", "lowering/ir", "lowering/prims", "lowering/aten"],
    "splitter": ["lowering"],
    "executors": ["lowering"],
    "executors/planning": ["lowering", "executors/runtime"],
    "executors/runtime": ["lowering"],
}
TRAIN = """
import sys, torch
assert {name for name in sys.modules if "fusionb" in name} == {"fusionbackend", "fusionbackend.autoload"}
model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.GELU(), torch.nn.Linear(16, 1))
compiled, x = torch.compile(model, backend="fusionbackend"), torch.randn(32, 4)
optimizer, losses = torch.optim.SGD(model.parameters(), 0.05), []
for _ in range(30):
    losses.append((compiled(x) - x.sum(1, keepdim=True)).square().mean())
    optimizer.zero_grad(); losses[-1].backward(); optimizer.step()
assert losses[-1] < losses[0] / 2
import fusionbackend
assert fusionbackend.__file__.startswith(sys.prefix), fusionbackend.__file__
assert fusionbackend.reports()[0].subgraphs[0].kind == "supported"
"""


SOURCES = {
    ".".join(
        ("fusionbackend", *Path(package, path.relative_to(ROOT / folder)).with_suffix("").parts)
    ).removesuffix(".__init__"): path.relative_to(ROOT)
    for folder, package in FOLDERS.items()
    for path in (ROOT / folder).rglob("*.py")
}


@functools.cache
def tree_of(path):
    return ast.parse((ROOT / path).read_text())


def imports_in(node):
    """Those that run, and so not those that only annotations need."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports_in(child)


def files_imported_by(path):
    names = (name if name in SOURCES else name.rpartition(".")[0] for name in imports_in(tree_of(path)))
    return {SOURCES[name] for name in names if name in SOURCES}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_import_rules(folder):
    allowed = [folder, TORCH_INTERNALS, *MAY_IMPORT[folder]]
    for path in (each for each in SOURCES.values() if each.is_relative_to(folder)):
        for other in files_imported_by(path):
            shared = other.parent == Path(folder).parent and other.name != "__init__.py"
            assert shared or any(map(other.is_relative_to, allowed)), f"{path} imports {other}"


def test_no_files_or_folders_import_each_other_in_a_circle():
    def part_of(path, depth):
        # A primitive's VJP rule is written in other primitives, so their files count as one.
        return path.parts[: 2 if path.is_relative_to("lowering/prims") else depth]

    for depth in (2, 3, 4):
        graph = collections.defaultdict(set)
        for path in SOURCES.values():
            part = part_of(path, depth)
            graph[part] |= {part_of(other, depth) for other in files_imported_by(path)} - {part}
        order = list(graphlib.TopologicalSorter(graph).static_order())
        assert set(order) == set(graph)


def test_private_torch_api_stays_in_one_folder():
    for path in SOURCES.values():
        attributes = (ast.unparse(x) for x in ast.walk(tree_of(path)) if isinstance(x, ast.Attribute))
        for name in (*imports_in(tree_of(path)), *attributes):
            # Users set the memory budget in functorch's settings.
            is_setting = "torch._functorch.config.activation_memory_budget".startswith(name)
            assert is_setting or not re.match(r"torch\._(inductor|functorch)", name), f"{path} uses {name}"
            if re.match(r"torch(\.\w+)*\._[a-zA-Z]", name) and not name.startswith("torch.ops."):
                assert path.is_relative_to(TORCH_INTERNALS), f"{path} uses {name}"


def test_folders_stay_small():
    counts = collections.Counter(path.parent for path in SOURCES.values() if not path.name.startswith("__"))
    assert {folder.name for folder, count in counts.items() if count > 12} <= {"aten", "prims"}


def test_the_caches_key_covers_every_source_file():
    assert len(source_files()) == len(SOURCES)
    assert {path.read_bytes() for path in source_files()} == {
        (ROOT / x).read_bytes() for x in SOURCES.values()
    }


def call(*command, **options):
    environment = {
        key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "TRITON_INTERPRET")
    }
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def checkout(tmp_path):
    """A copy of the project, so that builds leave nothing behind in this one."""
    copy = tmp_path / "checkout"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    return copy


def install_and_train(requirement, tmp_path):
    """The new environment borrows this one's dependencies, which are gigabytes, but not its fusionbackend."""
    call(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    (packages,) = (tmp_path / "env").glob("lib/python*/site-packages")
    borrowed = tmp_path / "borrowed"
    borrowed.mkdir()
    for entry in Path(site.getsitepackages()[0]).iterdir():
        if "fusionbackend" not in entry.name:
            (borrowed / entry.name).symlink_to(entry)
    (packages / "borrowed.pth").write_text(str(borrowed))
    python = tmp_path / "env" / "bin" / "python"
    call(python, "-m", "pip", "install", "--no-index", "--no-build-isolation", requirement)
    call(python, "-c", TRAIN, cwd=tmp_path / "env")


def test_a_wheel_holds_every_source_file_and_trains(checkout, tmp_path):
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path / "dist", checkout)
    (wheel,) = (tmp_path / "dist").iterdir()
    expected = {
        str(Path("fusionbackend", package, path.relative_to(ROOT / folder)))
        for folder, package in FOLDERS.items()
        for path in (ROOT / folder).rglob("*.py")
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".py")} == expected
    install_and_train(wheel, tmp_path)


@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
def test_a_git_url_installs_and_trains(checkout, tmp_path):
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "test"],
    ):
        call("git", *command, cwd=checkout)
    install_and_train(f"git+{checkout.as_uri()}", tmp_path)
