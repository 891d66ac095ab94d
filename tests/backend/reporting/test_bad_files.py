"""A bad report file or a bad path costs one line, which names the cause."""

import copy
import dataclasses
import errno
import functools
import io
import json
import operator
import os
import sys
import warnings
from pathlib import Path

import pytest
import torch
from harness import run_python

import fusionbackend as fb
from fusionbackend import FusionBackendError, OptionError, Report
from fusionbackend.command import main
from fusionbackend.options import read_options
from fusionbackend.reporting import records
from fusionbackend.reporting.document import SUFFIXES


def full_report():
    """Every class, with no list empty and no field null."""
    region = fb.RegionReport("triton", "fused_sin", ["sin"], 2, 1.5, 30.0)
    failure = fb.FailureReport("cudnn", "attention", "no plan", "source", "repro.py")
    forward = fb.PassReport("forward", [region], [failure], ["why"], without_graph=["why"])
    forward.seconds_by_stage, forward.rewrites = {"fuse": 0.5}, ["what"]
    forward.rows, forward.skipped_rows = [8], [3]
    fallback = fb.Fallback(fb.Reason.ALIASING, "add_", "why", "a.py", 3)
    check = fb.CheckReport("forward", "fault", "differs", op="sin", repro="repro.py")
    subgraph = fb.SubgraphReport(0, "supported", 2, [fallback], [forward], 8, checks=[check], repros=["r.py"])
    subgraph.work, place = 64, records.Place("a.py", 3, "model", "x.item()")
    subgraph.unskipped = losses = [fb.Finding("loss", place, "why", "what", 0.5)]
    graph = fb.GraphReport(0, "a.py", 3, [subgraph], {"nvfuser": "why"}, 0.25, 40, losses)
    breaks = [records.BreakReport(place, "why", "what")]
    traces = [
        records.TraceReport(outcome, 0.5, [0], breaks, "n == 1", place) for outcome in ("compiled", "limit")
    ]
    wait = records.WaitReport(records.Place("b.py", 1), ".item()", 9, 9, 9)
    kernel = records.KernelTime("matmul", "matmul", "forward", "a.py:3", place, 2.0, 0.5, 8.0, 8.0, 0.1, 0.2)
    profile = fb.Profile("H100", 1, 4, 0.75, 0.5, [kernel], [records.SavedMemory("a.py:3", "model", 64)])
    return Report([graph], [records.FrameReport("step", place, traces, 2)], [wait], profile)


def places(value, keys=()):
    """The keys that lead to each kind of value in the file. Advice and summary are never read."""
    items = (
        value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    )
    for key, item in items:
        if key not in ("advice", "summary"):
            yield (*keys, key)
            yield from places(item, (*keys, key))


def name_of(keys):
    steps = (
        f"[{key!r}]" if isinstance(key, int) or key in ("fuse", "nvfuser") else f".{key}" for key in keys
    )
    return "".join(steps).lstrip(".")


CONTENT = full_report().to_dict()
NULLABLE = ("microseconds", "gigabytes_per_second", "source", "repro", "profile")
NEVER_VALID = ["NaN", "Infinity", "-Infinity", "1e400", "1e300", str(2**63), "-" + "9" * 400, "9" * 5000]
NEVER_VALID += ["[[]]", '{"x": {}}', "[null]"]
SAMPLES = {str: '"7"', bool: "true", int: "7", float: "7.5", list: "[]", dict: "{}", type(None): "null"}


def is_nullable(keys):
    return keys[-1] in NULLABLE or keys[-3:] in (("losses", 0, "seconds"), ("unskipped", 0, "seconds"))


def value_at(keys, content=CONTENT):
    return functools.reduce(operator.getitem, keys, content)


def file_with(keys, literal, folder):
    content = copy.deepcopy(CONTENT)
    value_at(keys[:-1], content)[keys[-1]] = "HERE"
    (folder / "report.json").write_text(json.dumps(content).replace('"HERE"', literal))
    return folder / "report.json"


def refusal(path):
    with pytest.raises(FusionBackendError) as caught:
        Report.load(path)
    (line,) = str(caught.value).splitlines()
    assert len(line) < len(str(path)) + 320
    return line


def test_every_field_survives_the_file(tmp_path):
    full_report().save(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json") == full_report()
    assert fb.GraphReport.from_dict(CONTENT["graphs"][0]) == full_report().graphs[0]
    # A field that is empty in the sample would escape the tests below.
    assert [keys for keys in places(CONTENT) if value_at(keys) in (None, [], {})] == []


def test_a_value_of_another_type_is_named_in_every_field(tmp_path):
    for keys in places(CONTENT):
        kind = type(value_at(keys))
        valid = {kind, int if kind is float else kind, type(None) if is_nullable(keys) else kind}
        for literal in NEVER_VALID + [sample for other, sample in SAMPLES.items() if other not in valid]:
            line = refusal(file_with(keys, literal, tmp_path))
            assert f"in JSON: {name_of(keys)}" in line, literal[:20]


def test_whatever_is_read_can_be_shown_in_every_form(tmp_path, monkeypatch):
    extremes = {
        str: ['""', r'"\ud800"', r'"\u0000\n\u001b{}%s\u00b5"'],
        int: ["0", "-1", "2.0", str(2**63 - 1)],
        float: ["0", "-1", "5e-324", "9e18"],
        list: ["[]"],
    }
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    for keys in places(CONTENT):
        literals = extremes.get(type(value_at(keys)), []) + ["null"] * is_nullable(keys)
        for literal in literals * (keys[-1] not in ("version", "reason")):
            command = ["report", str(file_with(keys, literal, tmp_path))]
            outputs = [[], *(["-o", str(tmp_path / f"out{suffix}")] for suffix in SUFFIXES)]
            assert [main(command + output) for output in outputs] == [0] * 4, (keys, literal)
            assert value_at(keys, json.loads((tmp_path / "out.json").read_text())) == json.loads(literal)


def test_a_missing_field_or_an_unknown_reason_is_named(tmp_path):
    fallback = ("graphs", 0, "subgraphs", 0, "fallbacks", 0)
    line = refusal(file_with(fallback, '{"reason": "forced", "detail": ""}', tmp_path))
    assert line.endswith("graphs[0].subgraphs[0].fallbacks[0].op is missing")
    line = refusal(file_with((*fallback, "reason"), json.dumps("a\n" * 999), tmp_path))
    assert "fallbacks[0].reason must be one of unsupported_op, " in line
    with pytest.raises(FusionBackendError, match=r"^graph\.line must be a whole number, not '3'$"):
        fb.GraphReport.from_dict({"index": 0, "line": "3"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1 column 1"),
        ("null", "the top level must be an object, not null"),
        ('{"graphs": []}', "version is missing"),
        ('{"version": 1}', "graphs is missing"),
        (json.dumps(CONTENT)[:-9], "line 1 column"),
        ("[" * 200_000, "is not a report in JSON"),
    ],
    ids=["empty", "null", "no version", "no graphs", "cut short", "deep"],
)
def test_a_file_that_is_no_report(tmp_path, content, message):
    (tmp_path / "two\nlines.json").write_text(content)
    assert message in refusal(tmp_path / "two\nlines.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_that_windows_saved_again_opens(tmp_path, encoding):
    (tmp_path / "report.json").write_text(full_report().render(".json"), encoding, newline="\r\n")
    assert Report.load(tmp_path / "report.json") == full_report()


@dataclasses.dataclass
class BadFolder:
    path: str
    cause: str
    # Whether the text alone shows it, so that the option is refused.
    is_refused: bool = False


@pytest.fixture(params=["unknown user", "NUL", "unencodable", "too long", "loop", "in a file", "forbidden"])
def bad(request, tmp_path, monkeypatch):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "file").touch()

    def guarded(method):
        def call(path, *args, **kwargs):
            if tmp_path / "forbidden" in path.parents:
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
            return method(path, *args, **kwargs)

        return call

    if request.param == "forbidden":
        # A folder's mode would not stop root, who runs the tests in most containers.
        for name in ("stat", "mkdir", "open"):
            monkeypatch.setattr(Path, name, guarded(getattr(Path, name)))
    return {
        "unknown user": BadFolder("~nosuchuser_x/a", "no home folder for '~nosuchuser_x'", True),
        "NUL": BadFolder(f"{tmp_path}/a\0b", "NUL", True),
        "unencodable": BadFolder(f"{tmp_path}/\ud800", "can't encode", True),
        "too long": BadFolder(f"{tmp_path}/{'x' * 300}", os.strerror(errno.ENAMETOOLONG)),
        "loop": BadFolder(f"{tmp_path}/loop/a", os.strerror(errno.ELOOP)),
        "in a file": BadFolder(f"{tmp_path}/file/a\nb", os.strerror(errno.ENOTDIR)),
        "forbidden": BadFolder(f"{tmp_path}/forbidden/a", os.strerror(errno.EACCES)),
    }[request.param]


@pytest.mark.parametrize("option", ["report", "dump", "repro", "cache_dir"])
def test_a_bad_path_is_refused_or_costs_one_warning(cpu, bad, option):
    options = {option: bad.path + "/report.json" * (option == "report")}
    if bad.is_refused:
        with pytest.raises(OptionError, match=f"^option {option}=.*{bad.cause}"):
            read_options(options)
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cpu.check(lambda x: x.sin(), cpu.randn(3), **options)
    (line,) = "\n".join(str(each.message) for each in caught if each.category is UserWarning).splitlines()
    assert line.endswith(bad.cause)


@pytest.mark.parametrize("bad", ["unknown user", "too long", "loop", "in a file", "forbidden"], indirect=True)
@pytest.mark.parametrize("command", ["cache info", "cache clear", "doctor"])
def test_a_command_names_a_bad_cache_folder(bad, command, monkeypatch, capsys):
    monkeypatch.setenv("FUSIONBACKEND_CACHE_DIR", bad.path)
    # Compiling works without a cache, so the doctor only warns.
    assert main(command.split()) == (bad.is_refused or command != "doctor")
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "fusionbackend" in line)
    assert bad.cause in line


def test_the_report_command_names_a_bad_path(bad, tmp_path, capsys):
    full_report().save(tmp_path / "good.json")
    for words, message in (
        ([f"{bad.path}/r.json"], "cannot read"),
        ([str(tmp_path / "good.json"), "-o", f"{bad.path}/r.html"], "cannot write"),
    ):
        assert main(["report", *words]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line and (bad.is_refused or line.endswith(bad.cause))


def test_a_relative_path_in_a_deleted_folder_is_refused(tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    with pytest.raises(OptionError, match="the working folder cannot be found"):
        read_options({"dump": "dump"})


@pytest.mark.parametrize("name", [".json", "x" * 250 + ".json"], ids=["only an ending", "longest"])
def test_an_odd_but_valid_name_is_written(cpu, tmp_path, name):
    cpu.compile(lambda x: x.sin(), report=tmp_path / name)(torch.ones(3))
    assert Report.load(tmp_path / name).graphs == fb.reports()


def test_a_report_that_was_never_written_is_quiet_at_exit(tmp_path):
    script = "import torch; torch.compile(lambda x: x.sin(), backend='fusionbackend')(torch.ones(3))"
    output = run_python("-c", script, FUSIONBACKEND_REPORT=f"{tmp_path}/{'x' * 300}.json")
    assert output.count("fusionbackend could not write") == 1
    assert "Traceback" not in output
