"""Checking and timing one reader, inside the process that holds it."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import resource
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from tools.benchmark.data import Source
from tools.benchmark.loads import BATCH, Window, draw_windows
from tools.benchmark.readers import READERS, Place, Setting

_TAIL = 0.1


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


class Meter:
    """Has one cell open at a time."""

    def __init__(self) -> None:
        import torch  # noqa: F401  A trainer has it loaded, so it is in every reader's memory.

        # In the foreground, MinIO and the proxy are children too.
        self._servers = {child.pid for child in psutil.Process().children(recursive=True)}

    def open(self, reader: str, place: Place, mode: str) -> None:
        self._place, self._single = place, mode == "single"
        self._reader = READERS[reader](place)

    def check(self, source: Path, setting: Setting) -> None:
        """Compare windows with the source arrays, through the path that is timed. This also warms every handle."""
        place, reader, truth = self._place, self._reader, Source(source)
        load, count = place.load, BATCH if reader.slow else -(-place.clips // BATCH) * BATCH
        if self._single:
            starts = load.starts(place.sizes)
            edges = [Window(0, starts[0]), Window(place.clips - 1, starts[-1])]
            for window in edges + ([] if reader.slow else draw_windows(load, place.sizes, place.clips, count, 0)):
                truth.check(load, window, reader.read(window, setting), place.compressed)
            return
        for batch in reader.batches(count, 0, setting):
            for row, window in enumerate(batch.windows):
                truth.check(load, window, {name: rows[row] for name, rows in batch.arrays.items()}, place.compressed)

    def run(self, count: int, seed: int, setting: Setting) -> Run:
        """Read exactly `count` windows, so that all the CPU, bytes and requests spent belong to them."""
        finished, waits, peak = [], [], 0
        if self._single:
            steps = self._one_by_one(count, seed, setting)
        else:
            batches = self._reader.batches(count, seed, setting)
            steps = (batch.finished for batch in batches)
        cpu, began = _cpu_seconds(self._servers), time.perf_counter()
        asked = began
        for times in steps:
            waits.append(time.perf_counter() - asked)
            finished += times
            peak = max(peak, _private_bytes())
            asked = time.perf_counter()
        seconds, cpu = time.perf_counter() - began, _cpu_seconds(self._servers) - cpu
        if len(finished) != count:
            raise RuntimeError(f"the reader gave {len(finished)} windows, not {count}")
        if self._single:
            return Run(count, seconds, count / sum(waits), cpu, peak, waits)
        return Run(count, seconds, steady_rate([at - began for at in finished]), cpu, peak, waits[1:] or waits)

    def close(self) -> None:
        """Give memory back, so that it does not count against the next cell."""
        if reader := self.__dict__.pop("_reader", None):
            reader.close()
        del reader
        gc.collect()
        with contextlib.suppress(AttributeError):  # Only glibc has it.
            ctypes.CDLL(None).malloc_trim(0)

    def _one_by_one(self, count: int, seed: int, setting: Setting) -> Iterator[list[float]]:
        place = self._place
        for window in draw_windows(place.load, place.sizes, place.clips, count, seed):
            held = self._reader.read(window, setting)
            yield [time.perf_counter()]
            del held


def _cpu_seconds(others: set[int]) -> float:
    """Of all threads of this process, and of its children, ended or alive, except for those in `others`."""
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    alive = 0.0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            alive += 0.0 if child.pid in others else sum(child.cpu_times()[:4])
    return time.process_time() + ended.ru_utime + ended.ru_stime + alive


def _private_bytes() -> int:
    """Resident memory, without mapped files, which belong to the page cache."""
    with open("/proc/self/statm", "rb", buffering=0) as file:
        _, resident, mapped, *_ = map(int, file.read().split())
    return (resident - mapped) * os.sysconf("SC_PAGE_SIZE")
