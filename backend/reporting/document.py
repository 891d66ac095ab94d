"""The reports of several graphs, and the files that hold them."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fusionbackend.errors import FusionBackendError
from fusionbackend.reporting.page import page
from fusionbackend.reporting.reading import parse, read_field
from fusionbackend.reporting.records import GraphReport
from fusionbackend.reporting.text import one_line
from fusionbackend.splitter import Fallback

JSON_VERSION = 1
SUFFIXES = (".txt", ".json", ".html")


def suffix_of(path: Path) -> str:
    """Unlike `Path.suffix`, it also finds the ending of a file that is named just ".json"."""
    return Path(f"_{path.name}").suffix


def cause_of(error: Exception) -> str:
    """Why a file could not be used, without its name. A NUL in the name is a `ValueError`."""
    return getattr(error, "strerror", None) or str(error)


@dataclass
class Report:
    graphs: list[GraphReport]

    @property
    def fallbacks(self) -> list[Fallback]:
        return [fallback for graph in self.graphs for fallback in graph.fallbacks]

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.graphs))

    def to_dict(self) -> dict[str, Any]:
        return {"version": JSON_VERSION, "graphs": [graph.to_dict() for graph in self.graphs]}

    def render(self, suffix: str) -> str:
        if suffix.lower() not in SUFFIXES:
            raise FusionBackendError(
                f"a report's file name must end in {', '.join(SUFFIXES)}, not {suffix!r}"
            )
        if suffix.lower() == ".json":
            return json.dumps(self.to_dict(), indent=2) + "\n"
        return (page(self.graphs) if suffix.lower() == ".html" else str(self)) + "\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        """As text, JSON or HTML, by the path's ending."""
        Path(path).write_text(self.render(suffix_of(Path(path))), encoding="utf-8", errors="backslashreplace")

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Report:
        name = one_line(str(path))
        try:
            data = Path(path).read_bytes()
        except (OSError, ValueError) as error:
            raise FusionBackendError(f"cannot read {name}: {cause_of(error)}") from None
        try:
            content = parse(data)
            if (version := read_field(int, content, "version")) == JSON_VERSION:
                return Report(read_field(list[GraphReport], content, "graphs"))
        except (FusionBackendError, ValueError, RecursionError) as error:
            raise FusionBackendError(f"{name} is not a report in JSON: {error}") from None
        raise FusionBackendError(f"{name} has version {version}; this release reads version {JSON_VERSION}")
