"""Turns JSON into the reports' dataclasses, and holds each field to its annotation."""

import dataclasses
import enum
import functools
import json
import reprlib
import types
import typing
from typing import Any

from fusionbackend.errors import FusionBackendError

# Far above any count or time, and small enough that sums of them can be printed.
_LARGEST = 2**63
_NAMES = {
    str: "a string",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    list: "a list",
    dict: "an object",
}
_annotations = functools.cache(typing.get_type_hints)


def parse(data: bytes) -> Any:
    # Python refuses an integer of thousands of digits, but does not say where. A float reaches `read`.
    return json.loads(data, parse_int=lambda digits: int(digits) if len(digits) < 30 else float(digits))


def read(kind: Any, value: Any, where: str) -> Any:
    """`value` as a `kind`. `where` is its place in the file, such as "graphs[0].line"."""
    container, items = typing.get_origin(kind), typing.get_args(kind)
    if container is types.UnionType:
        (present,) = set(items) - {types.NoneType}
        return None if value is None else read(present, value, where)
    if container is list:
        return [read(items[0], x, f"{where}[{i}]") for i, x in enumerate(_plain(list, value, where))]
    if container is dict:
        pairs = _plain(dict, value, where).items()
        return {key: read(items[1], x, f"{where}[{reprlib.repr(key)}]") for key, x in pairs}
    if dataclasses.is_dataclass(kind):
        return _record(kind, _plain(dict, value, where), where)
    if issubclass(kind, enum.Enum):
        choices = [member.value for member in kind]
        if value not in choices:
            raise _mismatch(where, f"one of {', '.join(choices)}", value)
        return kind(value)
    return _plain(kind, value, where)


def read_field(kind: Any, record: Any, name: str, where: str = "") -> Any:
    place = f"{where}.{name}" if where else name
    if name not in _plain(dict, record, where or "the top level"):
        raise FusionBackendError(f"{place} is missing")
    return read(kind, record[name], place)


def _record(kind: Any, given: dict[str, Any], where: str) -> Any:
    """Fields that an older release did not write get their defaults, and those of a newer one are ignored."""
    names = [
        each.name
        for each in dataclasses.fields(kind)
        if each.name in given or each.default is each.default_factory is dataclasses.MISSING
    ]
    return kind(**{name: read_field(_annotations(kind)[name], given, name, where) for name in names})


def _plain(kind: type, value: Any, where: str) -> Any:
    is_number = type(value) in (int, float)
    # NaN fails the comparison too.
    if kind in (int, float) and is_number and not abs(value) < _LARGEST:
        raise _mismatch(where, "finite and smaller than 2**63", value)
    # JSON has one type of number, so a tool that rewrites the file may turn 2.0 into 2, or 2 into 2.0.
    if is_number and (kind is float or (kind is int and value % 1 == 0)):
        return kind(value)
    if type(value) is not kind:
        raise _mismatch(where, _NAMES[kind], value)
    return value


def _mismatch(where: str, expected: str, value: Any) -> FusionBackendError:
    if type(value) in (list, dict):
        found = _NAMES[type(value)]
    elif value is None or isinstance(value, bool | float):
        found = json.dumps(value)
    elif isinstance(value, int) and abs(value) >= _LARGEST:
        found = f"a number of {value.bit_length()} bits"
    else:
        found = reprlib.repr(value)
    return FusionBackendError(f"{where} must be {expected}, not {found}")
