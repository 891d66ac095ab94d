"""The switches. Each is an environment variable and a key of `options=`, and the key wins."""

import difflib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from fusionbackend.errors import OptionError
from fusionbackend.executors import EXECUTORS

PREFIX = "FUSIONBACKEND_"
# The switches that each of `torch.compile`'s modes sets.
_MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "lite": {},
    "reduce-overhead": {"cudagraphs": "on"},
    "max-autotune": {"autotune": True},
    "max-autotune-no-cudagraphs": {"autotune": True, "cudagraphs": "off"},
}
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


def _executors(value: Any) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    names = [name for item in items if (name := str(item).strip().lower())]
    for name in names:
        if name not in EXECUTORS:
            raise ValueError(_unknown("executor", name, EXECUTORS))
    # Only torch runs every primitive, so it is always the last resort.
    return tuple(dict.fromkeys([*names, "torch"]))


def _path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("expected a path.")
    return Path(os.fspath(value).strip()).expanduser().absolute()


def _folder(value: Any) -> Path:
    path = _path(value)
    if path.exists() and not path.is_dir():
        raise ValueError("expected a folder, but this is a file.")
    return path


def _report_target(value: Any) -> str | Path:
    if str(value).strip().lower() == "stderr":
        return "stderr"
    if not str(value).strip().lower().endswith((".txt", ".json")):
        raise ValueError("expected 'stderr', or a path that ends in .txt or .json.")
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
    # Replay passes as CUDA graphs: "auto" does where the host would be the bottleneck.
    cudagraphs: str = _switch(_automatic_flag, lambda: "auto")
    # Time the ways to run each region, and keep the fastest.
    autotune: bool = _switch(_flag, lambda: False)
    # Where to write the report.
    report: str | Path | None = _switch(_report_target, lambda: None)
    # A folder for every stage and kernel.
    dump: Path | None = _switch(_folder, lambda: None)
    # A folder for compiled passes and kernels.
    cache_dir: Path = _switch(_folder, _default_cache_dir)


def read_options(given: Mapping[str, Any] | None = None, mode: str | None = None) -> Options:
    if mode is not None and mode not in _MODES:
        raise OptionError(_unknown("mode", mode, _MODES))
    parsers = {switch.name: switch.metadata["parse"] for switch in fields(Options)}
    settings = {
        name: (variable, os.environ.get(variable)) for name in parsers for variable in [PREFIX + name.upper()]
    }
    for key, value in (given or {}).items():
        name = str(key).lower().removeprefix(PREFIX.lower())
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
