"""The layout's import rules, and installation as a user does it."""

import ast
import os
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = {"backend": "", "splitter": "splitter", "lowering": "lowering", "executors": "executors"}
MAY_IMPORT = {
    "lowering": {"lowering"},
    "splitter": {"splitter", "lowering"},
    "executors": {"executors", "lowering"},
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


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", FOLDERS)
def test_import_rules(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for name in imports_of(path):
            package, *parts = name.split(".")
            if package == "fusionbackend" and folder in MAY_IMPORT:
                assert parts[0] in MAY_IMPORT[folder], f"{path} imports {name}"
            if package == "torch" and any(part.startswith("_") for part in parts):
                assert path.name == "torch_internals.py", f"{path} imports {name}"
            assert "_inductor" not in parts and "_functorch" not in parts, f"{path} imports {name}"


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
