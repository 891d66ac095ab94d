"""The log, and the line that shows on a terminal while a compile takes long."""

import contextlib
import functools
import logging
import sys
import threading
import time
from collections.abc import Iterator

log = logging.getLogger("fusionbackend")
log.addHandler(logging.NullHandler())

QUIET_SECONDS = 2.0
_ERASE = "\r\x1b[K"


@functools.cache
def _handler() -> logging.Handler:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("fusionbackend %(levelname)s: %(message)s"))
    return handler


def start_logging(level: int) -> None:
    """The records go to the program's own handlers if it has any, and otherwise to stderr."""
    log.setLevel(level)
    if not logging.getLogger().handlers:
        log.addHandler(_handler())


@contextlib.contextmanager
def progress(task: str) -> Iterator[None]:
    log.debug(task)
    stream = sys.stderr
    if stream is None or not stream.isatty():
        yield
        return
    started, done = time.monotonic(), threading.Event()

    def show() -> None:
        if done.wait(QUIET_SECONDS):
            return
        while True:
            print(
                f"{_ERASE}fusionbackend: {task} ({time.monotonic() - started:.0f} s)",
                end="",
                file=stream,
                flush=True,
            )
            if done.wait(0.5):
                print(_ERASE, end="", file=stream, flush=True)
                return

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
