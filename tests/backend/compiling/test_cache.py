"""The disk cache of compiled passes and kernels."""

import os
import re
import threading

import pytest
import torch
from harness import run_python

import fusionbackend
from fusionbackend.compiling import cache


def layer(x, w):
    y = (x @ w).tanh()
    return y.softmax(-1).sum(0), y


def hits():
    return [each.cached for each in fusionbackend.reports()[-1].subgraphs[0].passes]


def again(target, function, *args, **options):
    torch._dynamo.reset()
    target.check(function, *args, **options)
    return hits()


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_second_compile_derives_nothing(target, tmp_path, monkeypatch, dynamic):
    arguments = target.randn(5, 8), target.randn(8, 6)
    assert again(target, layer, *arguments, dynamic=dynamic, cache_dir=tmp_path) == [False, False]
    monkeypatch.setattr("fusionbackend.runtime.compiled_program.derive", None)
    assert again(target, layer, *arguments, dynamic=dynamic, cache_dir=tmp_path) == [True, True]
    first, second = (graph.subgraphs[0] for graph in fusionbackend.reports())
    assert (first.saved_bytes, first.passes[1].regions) == (second.saved_bytes, second.passes[1].regions)


def test_a_new_backward_fits_a_cached_forward(triton, tmp_path):
    x, w = triton.randn(5, 8), triton.randn(8, 6)
    again(triton, layer, x, w, cache_dir=tmp_path)
    torch._dynamo.reset()
    got, want = (
        torch.autograd.grad(call(x, w)[1].square().sum(), (x, w))
        for call in (triton.compile(layer, cache_dir=tmp_path), layer)
    )
    torch.testing.assert_close(got, want)
    assert hits() == [True, False]


def test_whatever_is_baked_in_is_part_of_the_key(triton, tmp_path):
    def function(x):
        return x * scale + torch.tensor(table, device=x.device)

    x, scale, table = triton.randn(3, 3), 2.0, [1.0, 2.0, 3.0]
    assert not any(again(triton, function, x, cache_dir=tmp_path))
    assert all(again(triton, function, x, cache_dir=tmp_path))
    assert not any(again(triton, function, x.detach().T.requires_grad_(), cache_dir=tmp_path))
    assert not any(again(triton, function, x.detach().double().requires_grad_(), cache_dir=tmp_path))
    assert not any(again(triton, function, x.detach(), cache_dir=tmp_path))
    assert not any(again(triton, function, x, cache_dir=tmp_path, executors="torch"))
    scale = 2.5
    assert not any(again(triton, function, x, cache_dir=tmp_path))
    table = [1.0, 2.0, 4.0]
    assert not any(again(triton, function, x, cache_dir=tmp_path))


def test_other_source_or_versions_miss(cpu, tmp_path, monkeypatch):
    arguments = cpu.randn(5, 8), cpu.randn(8, 6)
    again(cpu, layer, *arguments, cache_dir=tmp_path)
    monkeypatch.setattr(cache, "_installation", lambda: b"another release")
    assert not any(again(cpu, layer, *arguments, cache_dir=tmp_path))


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"tanh", b"sinh")]
)
def test_a_damaged_entry_is_rebuilt(triton, tmp_path, damage):
    arguments = triton.randn(5, 8), triton.randn(8, 6)
    again(triton, layer, *arguments, cache_dir=tmp_path)
    for path in entries(tmp_path):
        path.write_bytes(damage(path.read_bytes()))
    assert not any(again(triton, layer, *arguments, cache_dir=tmp_path))
    assert all(again(triton, layer, *arguments, cache_dir=tmp_path))


def test_entries_are_private_and_a_folder_that_is_not_is_never_read(tmp_path):
    cache.DiskCache(tmp_path).put("key", 1)
    (path,) = entries(tmp_path)
    assert (path.stat().st_mode & 0o077, path.parent.stat().st_mode & 0o077) == (0, 0)
    assert cache.DiskCache(tmp_path).get("key") == 1
    path.parent.chmod(0o777)
    with pytest.warns(UserWarning, match="other users can write"):
        assert cache.DiskCache(tmp_path).get("key") is None


def test_the_entries_used_longest_ago_make_room(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 10_000)
    store = cache.DiskCache(tmp_path)
    for number in range(30):
        store.put(str(number), bytes(1000))
        for path in entries(tmp_path):
            os.utime(path, (0, path.stat().st_mtime - 10))
        assert store.get("0")
    assert sum(path.stat().st_size for path in entries(tmp_path)) <= 10_000
    assert (store.get("1"), store.get("29")) == (None, bytes(1000))


def test_writers_of_one_entry_never_show_a_reader_half_of_it(tmp_path):
    cache.DiskCache(tmp_path).put("key", bytes(1 << 18))
    seen = []

    def work(byte):
        store = cache.DiskCache(tmp_path)
        for _ in range(30):
            store.put("key", bytes([byte]) * (1 << 18))
            seen.append(store.get("key"))

    threads = [threading.Thread(target=work, args=(byte,)) for byte in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [len(data) for data in seen] == [1 << 18] * 120
    assert len(entries(tmp_path)) == 1


PROCESS = """
import sys, torch, fusionbackend
import torch.nn.functional as F
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
def function(x, keep):
    y = F.scaled_dot_product_attention(x, x, x, keep[:, None, None])
    return F.layer_norm(y, (16,)).sin().sum(), y
compiled = torch.compile(function, backend="fusionbackend", dynamic=True, options={"strict": True})
for length in (24, 40):
    x = torch.randn(3, 2, length, 16, device=device, dtype=dtype, requires_grad=True)
    keep = (torch.arange(length, device=device) < 20).repeat(3, 1)
    got, want = (torch.autograd.grad(f(x, keep)[int(sys.argv[1])].sum(), x)[0] for f in (compiled, function))
    assert (got - want).norm() < 0.03 * want.norm()
print(*[each.cached for each in fusionbackend.reports()[0].subgraphs[0].passes])
"""


def test_another_process_reads_the_passes_and_adds_a_backward(tmp_path):
    def run(output, seed):
        settings = {"FUSIONBACKEND_CACHE_DIR": str(tmp_path), "PYTHONHASHSEED": seed}
        return re.findall("^(?:True|False).*", run_python("-c", PROCESS, output, **settings), re.M)[0].split()

    assert run("0", "1") == ["False", "False", "False"]
    assert run("1", "2") == ["True", "True", "False"]
