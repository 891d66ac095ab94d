"""The workers' processes, as the benchmark's own process sees them."""

import multiprocessing
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarking import worker
from benchmarking.table import Row


class Contender:
    """A worker process and its results. After a failure it ignores further requests."""

    def __init__(self, setup: worker.Setup, caches: str) -> None:
        self.row: Row = {"workload": setup.workload, "backend": setup.backend}
        self.times: list[float] = []
        self.pauses: list[tuple[float, float]] = []
        self._started = time.monotonic()
        self._owes_answer = False
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        cache = str(Path(caches, setup.workload, setup.backend))
        self._process = context.Process(target=worker.serve, args=(theirs, setup, cache))
        self._process.start()
        theirs.close()

    def send(self, *request: Any) -> None:
        if "failure" not in self.row:
            try:
                self._connection.send(request)
                self._owes_answer = True
            except OSError:
                self.receive(0)

    def receive(self, seconds: float) -> Any:
        self._owes_answer = False
        if "failure" in self.row:
            return None
        try:
            ok, result = (
                self._connection.recv() if self._connection.poll(seconds) else (False, "ran out of time")
            )
        except (EOFError, OSError):
            ok, result = False, "the process died"
        if not ok:
            self.row["failure"] = result
            self._process.kill()
        elif isinstance(result, worker.Span):
            self.row["first_step_s"] = self.seconds_awake(*result)
        elif isinstance(result, dict):
            self.row |= result
        return result if ok else None

    def ask(self, seconds: float, *request: Any) -> Any:
        self.send(*request)
        return self.receive(seconds)

    def is_idle(self, deadline: float) -> bool:
        """Takes an answer that has come, and gives up on one once the process has run for `deadline` s."""
        is_late = self.seconds_awake(self._started, time.monotonic()) > deadline
        if self._owes_answer and (is_late or self._connection.poll()):
            self.receive(0)
        return not self._owes_answer

    def seconds_awake(self, start: float, end: float) -> float:
        return end - start - sum(max(min(end, last) - max(start, first), 0) for first, last in self.pauses)

    def processes(self) -> Iterator[psutil.Process]:
        """The worker, and then what it has started, such as Inductor's compilers."""
        with suppress(psutil.NoSuchProcess):
            if self._process.is_alive():
                yield (process := psutil.Process(self._process.pid))
                yield from process.children(recursive=True)

    def dismiss(self) -> None:
        self._connection.close()

    def close(self) -> None:
        self.dismiss()
        self._process.join(5)
        self._process.kill()


@contextmanager
def paused(contenders: Iterable[Contender]) -> Iterator[None]:
    """Leaves the cores and the GPU to the others. The pause is not counted in a first step."""
    contenders, stopped, started = list(contenders), [], time.monotonic()
    try:
        for process in (process for contender in contenders for process in contender.processes()):
            with suppress(psutil.NoSuchProcess):
                process.suspend()
                stopped.append(process)
        yield
    finally:
        for contender in contenders:
            contender.pauses.append((started, time.monotonic()))
        for process in stopped:
            with suppress(psutil.NoSuchProcess):
                process.resume()
