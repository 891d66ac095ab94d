"""The disk cache: one checksummed file for each entry, in a folder that only this user can touch."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import os
import pickle
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch

import fusionbackend
from fusionbackend import executors, lowering, splitter
from fusionbackend.errors import OptionError
from fusionbackend.reporting.text import one_line

MOST_BYTES = 1 << 30
_CHECKSUM_BYTES = 32


@functools.cache
def _installation() -> bytes:
    """What every entry depends on: Python, torch and the compiler's own source."""
    digest = hashlib.sha256(f"{sys.version} {torch.__version__} {torch.version.git_version}".encode())
    for path in source_files():
        digest.update(path.read_bytes())
    return digest.digest()


def source_files() -> list[Path]:
    """In a checkout the four packages lie side by side, and once installed one holds the others."""
    folders = (Path(each.__path__[0]) for each in (fusionbackend, executors, lowering, splitter))
    return sorted({path.resolve() for folder in folders for path in folder.rglob("*.py")})


class DiskCache:
    """Entries are replaced in one step, so processes share the folder without locks."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._warned = False
        # Bytes since the last trim. The first write trims.
        self._written = MOST_BYTES

    def _open(self) -> Path:
        """Make the folder. Entries hold code, so one that someone else could write to is never read."""
        user = os.getuid() if hasattr(os, "getuid") else None
        folder = self._root / f"user-{user}"
        try:
            # To `mkdir`, a loop of links is only something that exists. This names the cause.
            with contextlib.suppress(FileNotFoundError):
                folder.stat()
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, exist_ok=True)
            status = folder.stat()
        except OSError as error:
            raise self._unusable(error.strerror) from None
        if user is not None and (status.st_uid != user or status.st_mode & 0o022):
            raise self._unusable(f"other users can write to {folder.name}")
        return folder

    @functools.cached_property
    def _folder(self) -> Path | None:
        try:
            return self._open()
        except OptionError as error:
            self._warn(error)
            return None

    def _unusable(self, why: str | None) -> OptionError:
        return OptionError(one_line(f"cannot keep kernels in {self._root}: {why}"))

    def _warn(self, error: OptionError) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(f"fusionbackend {error}", stacklevel=2)

    def _path(self, key: str) -> Path | None:
        name = hashlib.sha256(_installation() + key.encode(errors="backslashreplace")).hexdigest()
        return self._folder and self._folder / name

    def entries(self) -> list[tuple[float, int, Path]]:
        """The time of last use, the size and the file of each. An unusable folder is an `OptionError`."""
        try:
            self._root.stat()
            return _entries(self._open())
        except FileNotFoundError:
            return []
        except OSError as error:
            raise self._unusable(error.strerror) from None

    def get(self, key: str) -> Any:
        """None if the entry is missing or damaged."""
        if (path := self._path(key)) is None:
            return None
        try:
            data = path.read_bytes()
            if _checksum(path, data[_CHECKSUM_BYTES:]) != data[:_CHECKSUM_BYTES]:
                return None
            reader = _Reader(io.BytesIO(data[_CHECKSUM_BYTES:]))
            reader.cache = self
            value = reader.load()
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return None
        with contextlib.suppress(OSError):
            path.touch()
        return value

    def put(self, key: str, value: Any) -> None:
        if (path := self._path(key)) is None:
            return
        stream = io.BytesIO()
        _Writer(stream).dump(value)
        data = stream.getvalue()
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            handle, draft = tempfile.mkstemp(dir=path.parent)
            try:
                with open(handle, "wb") as file:
                    file.write(_checksum(path, data) + data)
                os.replace(draft, path)
            finally:
                Path(draft).unlink(missing_ok=True)
            self._written += len(data)
            if self._written > MOST_BYTES // 16:
                self._written = 0
                _trim(path.parent)
        except OSError as error:
            self._warn(self._unusable(error.strerror))


class _Writer(pickle.Pickler):
    """Kernels refer to the cache that they came from, which may have moved by the time they are read."""

    def persistent_id(self, value: Any) -> str | None:
        return "cache" if type(value) is DiskCache else None


class _Reader(pickle.Unpickler):
    cache: DiskCache

    def persistent_load(self, _: Any) -> DiskCache:
        return self.cache


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def _entries(folder: Path) -> list[tuple[float, int, Path]]:
    entries = []
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    return entries


def _trim(folder: Path) -> None:
    """Delete the entries that were used longest ago, and leave room to grow until the next trim."""
    kept = 0
    for _, size, path in sorted(_entries(folder), reverse=True):
        kept += size
        if kept > MOST_BYTES - MOST_BYTES // 16:
            with contextlib.suppress(OSError):
                path.unlink()


cache_in = functools.cache(DiskCache)
