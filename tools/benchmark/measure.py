"""Checking and timing one reader, inside the process that holds it."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tools.benchmark import trainer
from tools.benchmark.data import Source
from tools.benchmark.loads import BATCH, Arrays, Window, draw_windows
from tools.benchmark.readers import READERS, Place, Setting
from tools.benchmark.usage import child_pids, cpu_seconds, memory_bytes

_TAIL = 0.1
_MEMORY_EVERY_SECONDS = 0.25
_BATCHES_TO_SPARE = 1024  # More than any reader reads ahead.


@dataclass(frozen=True)
class Run:
    windows: int
    seconds: float
    rate: float  # windows per second
    cpu_seconds: float
    peak_bytes: int
    waits: list[float]  # seconds for each batch but the first, or for each lone window


def steady_rate(finished: Sequence[float]) -> float:
    """Windows per second, given the seconds from the start of a run to each window's end.

    The clock may stop anywhere in the last tenth of the windows. Otherwise a stall at the end of a short run would be
    charged in full, where a long job would have had other windows to read. Only finished windows count, so the result
    never exceeds what the reader did.
    """
    times = sorted(finished)
    return max(count / times[count - 1] for count in range(len(times) - int(_TAIL * len(times)), len(times) + 1))


def _on_host(values: Any) -> np.ndarray:
    return values if isinstance(values, np.ndarray) else values.cpu().numpy()


class Meter:
    """Holds one cell."""

    def __init__(self) -> None:
        import torch  # noqa: F401  A trainer has it loaded, so it is in every reader's memory.

        # In the foreground, MinIO and the proxy are children too.
        self._servers = child_pids()

    def open(self, reader: str, place: Place, mode: str, truth: Source, setting: Setting) -> float:
        """Open it, and compare windows with the source arrays, through the path that is timed.

        Returns the seconds to its first values, with its imports and any process that it starts.
        """
        began, first = time.perf_counter(), math.inf
        self._place, self._single = place, mode == "single"
        self._reader = READERS[reader](place)
        for window, arrays in self._samples(setting):
            first = min(first, time.perf_counter())
            truth.check(place.load, window, arrays, place.compressed)
        return first - began

    def run(self, count: int, seed: int, setting: Setting) -> Run:
        """Read exactly `count` windows, so that all the CPU, bytes and requests spent belong to them."""
        finished, waits, peak = [], [], 0
        if self._single:
            steps = self._one_by_one(count, seed, setting)
        else:
            batches = self._reader.batches(count, seed, setting)
            steps = (batch.finished for batch in batches)
        children = self._children()
        cpu, began = cpu_seconds(children), time.perf_counter()
        asked = weigh_at = began
        for times in steps:
            waits.append((now := time.perf_counter()) - asked)
            finished += times
            if now >= weigh_at:
                peak, weigh_at = max(peak, memory_bytes(children)), now + _MEMORY_EVERY_SECONDS
            asked = time.perf_counter()
        seconds, cpu = time.perf_counter() - began, cpu_seconds(children) - cpu
        if late := self._children() - children:
            cpu += cpu_seconds(late) - cpu_seconds(set())
        peak = max(peak, memory_bytes(children | late))
        if len(finished) != count:
            raise RuntimeError(f"the reader gave {len(finished)} windows, not {count}")
        if self._single:
            return Run(count, seconds, count / sum(waits), cpu, peak, waits)
        return Run(count, seconds, steady_rate([at - began for at in finished]), cpu, peak, waits[1:] or waits)

    def warm(self, count: int, setting: Setting) -> None:
        self._reader.warm(count, setting)

    def calibrate(self) -> int:
        return trainer.calibrate(self._place.device)

    def begin_training(self, steps: int, setting: Setting) -> None:
        """Start a pass that lasts for all the runs, and let the reader fill its queue."""
        self._end_training()
        self._batches = self._reader.batches(BATCH * (steps + _BATCHES_TO_SPARE), 100, setting)
        for _ in range(2):  # A reader may hold back until its first batch has been taken.
            next(self._batches)
            trainer.wait_for_rest(self._children())

    def train(self, steps: int, rounds: int) -> trainer.TrainerRun:
        return trainer.train(self._batches, steps, rounds, self._children(), self._place.device)

    def write_copy(self, reader: str, place: Place, source: Source) -> float | None:
        return READERS[reader].make_copy(place, source)

    def close(self) -> None:
        self._end_training()
        if reader := self.__dict__.pop("_reader", None):
            reader.close()

    def _samples(self, setting: Setting) -> Iterator[tuple[Window, Arrays]]:
        """Some of every clip, which also warms every handle."""
        place, reader = self._place, self._reader
        load, count = place.load, BATCH if reader.slow else -(-place.clips // BATCH) * BATCH
        if self._single:
            starts = load.starts(place.sizes)
            edges = [Window(0, starts[0]), Window(place.clips - 1, starts[-1])]
            for window in edges + ([] if reader.slow else draw_windows(load, place.sizes, place.clips, count, 0)):
                yield window, reader.read(window, setting)
            return
        for batch in reader.batches(count, 0, setting):
            for row, window in enumerate(batch.windows):
                yield window, {name: _on_host(rows[row]) for name, rows in batch.arrays.items()}

    def _children(self) -> set[int]:
        return child_pids() - self._servers

    def _end_training(self) -> None:
        if batches := self.__dict__.pop("_batches", None):
            batches.close()

    def _one_by_one(self, count: int, seed: int, setting: Setting) -> Iterator[list[float]]:
        place = self._place
        for window in draw_windows(place.load, place.sizes, place.clips, count, seed):
            held = self._reader.read(window, setting)
            yield [time.perf_counter()]
            del held
