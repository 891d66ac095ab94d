"""The reports of several graphs, and the files that hold them."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fusionbackend.errors import FusionBackendError
from fusionbackend.reporting.findings import summarise
from fusionbackend.reporting.page import page
from fusionbackend.reporting.reading import parse, read, read_field
from fusionbackend.reporting.records import Finding, FrameReport, GraphReport, Profile, Summary, WaitReport
from fusionbackend.reporting.text import describe_frames, one_line
from fusionbackend.splitter import Fallback

# New fields have defaults, and readers ignore those that they do not know. So they need no new version.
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
    frames: list[FrameReport] = field(default_factory=list)
    waits: list[WaitReport] = field(default_factory=list)
    profile: Profile | None = None

    @property
    def fallbacks(self) -> list[Fallback]:
        return [fallback for graph in self.graphs for fallback in graph.fallbacks]

    @property
    def summary(self) -> Summary:
        return summarise(self.graphs, self.frames, self.waits)

    @property
    def findings(self) -> list[Finding]:
        return self.summary.findings

    def __str__(self) -> str:
        profile = [str(self.profile)] if self.profile else []
        return "\n\n".join([str(self.summary), *profile, *describe_frames(self.graphs, self.frames)])

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": JSON_VERSION,
            "summary": asdict(self.summary),
            "graphs": [graph.to_dict() for graph in self.graphs],
            "frames": list(map(asdict, self.frames)),
            "waits": list(map(asdict, self.waits)),
            "profile": self.profile and asdict(self.profile),
        }

    def render(self, suffix: str) -> str:
        if suffix.lower() not in SUFFIXES:
            raise FusionBackendError(
                f"a report's file name must end in {', '.join(SUFFIXES)}, not {suffix!r}"
            )
        if suffix.lower() == ".json":
            return json.dumps(self.to_dict(), indent=2) + "\n"
        is_page = suffix.lower() == ".html"
        return (page(self.summary, self.profile, self.graphs, self.frames) if is_page else str(self)) + "\n"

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
                return read(Report, content, "")
        except (FusionBackendError, ValueError, RecursionError) as error:
            raise FusionBackendError(f"{name} is not a report in JSON: {error}") from None
        raise FusionBackendError(f"{name} has version {version}; this release reads version {JSON_VERSION}")
