"""The reports of several graphs, and the files that hold them."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fusionbackend.errors import FusionBackendError
from fusionbackend.report import GraphReport
from fusionbackend.reporting.page import page
from fusionbackend.splitter import Fallback

JSON_VERSION = 1
SUFFIXES = (".txt", ".json", ".html")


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
        Path(path).write_text(self.render(Path(path).suffix), encoding="utf-8", errors="backslashreplace")

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Report:
        try:
            content = json.loads(Path(path).read_bytes())
            version = content["version"]
            if version != JSON_VERSION:
                raise FusionBackendError(
                    f"{path} has version {version!r}; this release reads version {JSON_VERSION}"
                )
            report = Report(list(map(GraphReport.from_dict, content["graphs"])))
            report.render(".html")  # Finds fields of the wrong type.
        except OSError as error:
            raise FusionBackendError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise FusionBackendError(
                f"{path} is not a report in JSON: {type(error).__name__}: {error}"
            ) from None
        return report
