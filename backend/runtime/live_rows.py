"""Counts the rows that matter in a call, and chooses the program for all rows or that for lists."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusionbackend.executors.runtime.plan import PassFunction
from fusionbackend.lowering.symbolic.sizes import evaluate
from fusionbackend.lowering.transforms.rows.skipping import RowFacts
from fusionbackend.reporting.records import PassReport
from fusionbackend.runtime.assumptions import read_later

# Gathering rows costs about this share of the matmul work.
_LEAST_GAIN = 0.05
# After this many calls in a row with nothing to skip, ever more calls go uncounted, up to the second number.
_PATIENCE, _LONGEST_PAUSE = 2, 15

# Waits for the counts, which are on their way to the host.
Counts = Callable[[], list[int]]


class RowChoice:
    def __init__(self, facts: RowFacts, symbols: Sequence[str], report: PassReport) -> None:
        self._facts, self._symbols, self._report = facts, symbols, report
        report.rows, report.skipped_rows = ([0] * len(facts.totals) for _ in range(2))
        self._misses = self._pause = 0
        # Whether each program has been used: that for all rows, and that for lists.
        self._is_compiled = [False, False]

    def start(self, counter: PassFunction, arguments: Sequence[Any], is_repeated: bool) -> Counts | None:
        """If the call `is_repeated`, or has to give the same bits, earlier calls must not sway the choice."""
        if self._facts.is_on_gpu and torch.cuda.is_current_stream_capturing():
            return None
        if self._pause > 0 and not is_repeated:
            self._pause -= 1
            return None
        return read_later(*counter(list(arguments)))

    def lengths(self, counts: Counts | None, arguments: Sequence[Any], is_repeated: bool) -> list[int]:
        """Those of the lists, in units. There are none if the call is to take all rows."""
        facts, sizes = self._facts, dict(zip(self._symbols[::-1], arguments[::-1]))
        totals, lengths = [evaluate(total, sizes) for total in facts.totals], []
        if counts:
            lengths = list(map(self._rounded_up, counts(), totals))
            gain = sum(share * (1 - n / total) for share, n, total in zip(facts.shares, lengths, totals))
            self._misses = 0 if gain >= max(_LEAST_GAIN, facts.wait) else self._misses + 1
            self._pause = min(2 ** min(max(self._misses - _PATIENCE, 0), 8) - 1, _LONGEST_PAUSE)
            # One batch without padding is not worth a compilation.
            is_rare = self._misses <= _PATIENCE and self._is_compiled == [False, True] and not is_repeated
            lengths = lengths if not self._misses or is_rare else []
        self._is_compiled[bool(lengths)] = True
        for position, (total, length) in enumerate(zip(totals, lengths or totals)):
            self._report.rows[position] += total
            self._report.skipped_rows[position] += max(total - length, 0)
        return [length // facts.unit for length in lengths]

    def _rounded_up(self, count: int, total: int) -> int:
        """Few different lengths let CUDA graphs be replayed, and the allocator use its blocks again."""
        unit = self._facts.unit
        step = unit * max(-(-total // (unit * self._facts.steps)), 1)
        return min(count + -count % step, total + -total % unit)
