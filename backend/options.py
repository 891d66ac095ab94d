"""The switches. Each is an environment variable and a key of `options=`, and the key wins."""

import difflib
import functools
import logging
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from fusionbackend.errors import OptionError
from fusionbackend.executors import EXECUTORS
from fusionbackend.lowering import torch_internals
from fusionbackend.reporting.document import SUFFIXES
from fusionbackend.splitter.forcing import known_op_names, plain_op_name

PREFIX = "FUSIONBACKEND_"
# The switches that each of `torch.compile`'s modes sets.
_MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "lite": {},
    "reduce-overhead": {"cudagraphs": "on"},
    "max-autotune": {"autotune": True},
    "max-autotune-no-cudagraphs": {"autotune": True, "cudagraphs": "off"},
}
_RUNNERS = ("eager", "inductor", "auto")
_RECIPES = ("tensor", "row")
_LEVELS = ("debug", "info", "warning", "error")
_FLAGS = dict.fromkeys(("1", "true", "on", "yes"), True) | dict.fromkeys(("0", "false", "off", "no"), False)


def _unknown(kind: str, name: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    close = difflib.get_close_matches(name, choices, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return f"unknown {kind} {name!r}.{guess} The choices are {', '.join(choices)}."


def _flag(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in _FLAGS:
        raise ValueError(f"expected one of {', '.join(_FLAGS)}.")
    return _FLAGS[word]


def _automatic_flag(value: Any) -> str:
    word = str(value).strip().lower()
    if word != "auto" and word not in _FLAGS:
        raise ValueError("expected auto, on or off.")
    return word if word == "auto" else "on" if _FLAGS[word] else "off"


def _items(value: Any) -> list[str]:
    items = value if isinstance(value, list | tuple | set) else str(value).split(",")
    return [text for item in items if (text := str(item).strip())]


def _words(value: Any) -> list[str]:
    return [item.lower() for item in _items(value)]


def _runner(value: Any) -> str:
    word = str(value).strip().lower()
    if word not in _RUNNERS:
        raise ValueError(_unknown("runner", word, _RUNNERS))
    return word


def _recipe(value: Any) -> str | None:
    word = str(value).strip().lower()
    if word in _FLAGS:
        return "default" if _FLAGS[word] else None
    if word not in _RECIPES:
        raise ValueError(_unknown("recipe", word, [*_RECIPES, "on", "off"]))
    return word


def _names(value: Any) -> tuple[str, ...]:
    return tuple(sorted(set(_items(value))))


def _ops(value: Any) -> frozenset[str]:
    names = {word: plain_op_name(word) for word in _words(value)}
    for word, name in names.items():
        # A name with a namespace of its own is a custom op's.
        if name not in known_op_names() and not ("." in word or "::" in word):
            close = difflib.get_close_matches(name, known_op_names(), n=3)
            raise ValueError(
                f"torch has no op {word!r}." + f" Did you mean {' or '.join(close)}?" * bool(close)
            )
    return frozenset(names.values())


def _log_level(value: Any) -> int | None:
    word = str(value).strip().lower()
    if word in _FLAGS:
        return logging.INFO if _FLAGS[word] else None
    if word not in _LEVELS:
        raise ValueError(_unknown("level", word, [*_LEVELS, "on", "off"]))
    return getattr(logging, word.upper())


def _share(value: Any) -> float:
    try:
        share = float(value)
    except (TypeError, ValueError):
        share = math.nan
    if not 0 <= share <= 1:
        raise ValueError("expected a number from 0 to 1.")
    return share


def _torchs_budget() -> float:
    try:
        return _share(budget := torch_internals.activation_memory_budget())
    except ValueError as error:
        raise OptionError(f"torch's activation_memory_budget={budget!r}: {error}") from None


def _executors(value: Any) -> tuple[str, ...]:
    names = _words(value)
    for name in names:
        if name not in EXECUTORS:
            raise ValueError(_unknown("executor", name, EXECUTORS))
    # Only torch runs every primitive, so it is always the last resort.
    return tuple(dict.fromkeys([*names, "torch"]))


def _path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("expected a path.")
    text = os.fsdecode(value).strip()
    if b"\0" in os.fsencode(text):
        raise ValueError("a path cannot hold a NUL character.")
    try:
        return Path(text).expanduser().absolute()
    except RuntimeError:
        raise ValueError(f"there is no home folder for {Path(text).parts[0]!r}.") from None
    except OSError as error:
        raise ValueError(f"the working folder cannot be found: {error.strerror}.") from None


def _folder(value: Any) -> Path:
    path = _path(value)
    # Unlike Path's methods, these never raise. A folder that is out of reach costs a warning when it is used.
    if os.path.exists(path) and not os.path.isdir(path):
        raise ValueError("expected a folder, but this is a file.")
    return path


def _report_target(value: Any) -> str | Path | None:
    if str(value).strip().lower() == "stderr":
        return "stderr"
    if str(value).strip().lower() in _FLAGS:
        return "stderr" if _flag(value) else None
    if not str(value).strip().lower().endswith(SUFFIXES):
        raise ValueError("expected 'stderr', or a path that ends in .txt or .json or .html.")
    return _path(value)


def _default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "fusionbackend"


def _switch(parse: Callable[[Any], Any], default: Callable[[], Any]) -> Any:
    return field(default_factory=default, metadata={"parse": parse})


@dataclass(frozen=True)
class Options:
    """The table of switches: `strict` here is `FUSIONBACKEND_STRICT` in the environment."""

    # Run Dynamo's graph as it is.
    disable: bool = _switch(_flag, lambda: False)
    # Raise on a fallback subgraph or an executor's failure.
    strict: bool = _switch(_flag, lambda: False)
    # Executors in order of priority.
    executors: tuple[str, ...] = _switch(_executors, lambda: ("cudnn", "triton", "torch"))
    # Who runs fallback subgraphs: "auto" gives Inductor a graph in which they are heavy, and eager the rest.
    fallback: str = _switch(_runner, lambda: "auto")
    # Ops to leave out of compiled subgraphs.
    fallback_ops: frozenset[str] = _switch(_ops, frozenset)
    # Compare each subgraph's first calls with eager, and search every call for NaN.
    check: bool = _switch(_flag, lambda: False)
    # The level from which on to log.
    log: int | None = _switch(_log_level, lambda: None)
    # A folder for a standalone script of every subgraph and region.
    repro: Path | None = _switch(_folder, lambda: None)
    # Save the real inputs beside a repro.
    repro_tensors: bool = _switch(_flag, lambda: False)
    # Replay passes as CUDA graphs: "auto" does where the host would be the bottleneck.
    cudagraphs: str = _switch(_automatic_flag, lambda: "auto")
    # Time the ways to run each region, and keep the fastest.
    autotune: bool = _switch(_flag, lambda: False)
    # Leave out the rows, such as padding, whose gradients are zero or that no result needs.
    skip_rows: bool = _switch(_flag, lambda: True)
    # Add large gradients into an existing `.grad` in the kernels that make them.
    add_into_grad: bool = _switch(_flag, lambda: True)
    # The recipe by which large linear layers run in FP8.
    fp8: str | None = _switch(_recipe, lambda: None)
    # Modules that keep their precision under `fp8`.
    fp8_exclude: tuple[str, ...] = _switch(_names, tuple)
    # Where to write the report.
    report: str | Path | None = _switch(_report_target, lambda: None)
    # Time a few steps, and write the report with their profile there.
    profile: str | Path | None = _switch(_report_target, lambda: None)
    # A folder for every stage and kernel.
    dump: Path | None = _switch(_folder, lambda: None)
    # A folder for compiled passes and kernels.
    cache_dir: Path = _switch(_folder, _default_cache_dir)
    # The share of the usual bytes that forward may save for backward, which computes the rest again.
    memory_budget: float = _switch(_share, _torchs_budget)


def _switch_name(key: object) -> str:
    return str(key).lower().removeprefix(PREFIX.lower())


def is_switch(key: object) -> bool:
    return _switch_name(key) in {switch.name for switch in fields(Options)}


def is_switched_on(variable: str) -> bool:
    try:
        return _flag(os.environ.get(variable, "").strip() or "off")
    except ValueError as error:
        raise OptionError(f"{variable}={os.environ[variable]!r}: {error}") from None


@functools.cache
def _warn_of_unknown(variable: str) -> None:
    choices = [PREFIX + switch.name.upper() for switch in fields(Options)]
    warnings.warn(f"fusionbackend: {_unknown('variable', variable, choices)}", stacklevel=2)


def read_options(given: Mapping[str, Any] | None = None, mode: str | None = None) -> Options:
    if mode is not None and mode not in _MODES:
        raise OptionError(_unknown("mode", mode, _MODES))
    for variable in list(os.environ):
        if variable.upper().startswith(PREFIX) and not (variable.isupper() and is_switch(variable)):
            _warn_of_unknown(variable)
    parsers = {switch.name: switch.metadata["parse"] for switch in fields(Options)}
    settings = {
        name: (variable, os.environ.get(variable)) for name in parsers for variable in [PREFIX + name.upper()]
    }
    for key, value in (given or {}).items():
        name = _switch_name(key)
        if name not in parsers:
            raise OptionError(_unknown("option", str(key), parsers))
        settings[name] = (f"option {key}", value)
    parsed = dict(_MODES[mode or "default"])
    for name, (label, value) in settings.items():
        if value is not None and str(value).strip():
            try:
                parsed[name] = parsers[name](value)
            except ValueError as error:
                raise OptionError(f"{label}={value!r}: {error}") from None
    return Options(**parsed)
