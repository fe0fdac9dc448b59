"""Running a group of cells: open, check, find the best setting, then take turns."""

from __future__ import annotations

import contextlib
import dataclasses
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tools.benchmark.cells import Cell
from tools.benchmark.link import Link
from tools.benchmark.loads import BATCH, LOADS
from tools.benchmark.measure import Run
from tools.benchmark.readers import ALL_OURS, READERS, Setting
from tools.benchmark.worker import Foreground, ReaderError, Worker
from tools.benchmark.workspace import Workspace

# The fast links are steady, so their runs need less time.
_FAST_LINK_SHARE = 0.35
_SWEEP_SHARE = 0.5
_GUESS_SHARE = 0.06
_SLOW_SINGLE_WINDOWS = 6
_BEGAN = time.monotonic()


@dataclass(frozen=True)
class Effort:
    runs: int
    seconds: float  # of a run on the S3-like link
    windows: int  # read one at a time, over all runs
    resweep: bool = False
    foreground: bool = False


@dataclass
class _Entry:
    cell: Cell
    setting: Setting = field(default_factory=Setting)
    count: int = 0
    runs: list[dict[str, Any]] = field(default_factory=list)
    error: str | None = None


def say(line: str) -> None:
    print(f"[{time.monotonic() - _BEGAN:4.0f} s] {line}", file=sys.stderr, flush=True)


class Schedule:
    def __init__(self, space: Workspace, effort: Effort, endpoints: dict[str, str], link: Link | None) -> None:
        self._space, self._effort, self._endpoints, self._link = space, effort, endpoints, link
        self._workers: dict[tuple[str, bool], Worker | Foreground] = {}

    def measure(self, group: list[Cell]) -> list[dict[str, Any]]:
        """A JSON record for each cell. A reader that fails gets an `"error"`, and the others go on."""
        entries = [_Entry(cell) for cell in group]
        for worker in [self._worker(cell) for cell in group]:  # They start side by side, and before any timing.
            worker.call("close")
        for entry in entries:
            with self._guard(entry):
                self._prepare(entry)
        for number in range(self._effort.runs):
            first = number * len(entries) // self._effort.runs
            for entry in entries[first:] + entries[:first]:
                if entry.error is None:
                    with self._guard(entry):
                        entry.runs.append(self._timed(entry, seed=100 + number))
        for entry in entries:
            if entry.error is None:
                say(f"{entry.cell.name}: " + ", ".join(f"{run['rate']:.1f}" for run in entry.runs) + " windows/s")
                with self._guard(entry):
                    self._call(entry.cell, "close")
        return [self._record(entry) for entry in entries]

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].stop()

    def _prepare(self, entry: _Entry) -> None:
        cell, space, reader = entry.cell, self._space, READERS[entry.cell.reader]
        space.warm(cell)
        self._call(cell, "open", cell.reader, space.place(cell, self._endpoints.get(cell.link)), cell.mode)
        known = None if self._effort.resweep else space.setting(cell)
        entry.setting = Setting(*known["setting"]) if known else Setting(BATCH, reader.variants[0])
        self._call(cell, "check", space.source.folder, entry.setting)
        if known:
            rate = known["rate"]
        else:
            checked = entry.setting
            entry.setting, rate = self._sweep(cell)
            if entry.setting.variant != checked.variant:
                self._call(cell, "check", space.source.folder, entry.setting)
            if cell.reader not in ALL_OURS:  # Ours changes between runs, and has nothing to choose.
                space.remember(cell, {"setting": entry.setting, "rate": rate})
        entry.count = self._count(cell, rate, entry.setting, 1.0)
        if cell.mode == "single" and cell.link == "s3like":
            windows = min(self._effort.windows, _SLOW_SINGLE_WINDOWS) if reader.slow else self._effort.windows
            entry.count = -(-windows // self._effort.runs)
        elif cell.link != "s3like" and (cell.reader in ALL_OURS or known) and not reader.slow:
            self._run(cell, entry.count, entry.setting)  # Faults in its buffers, as a sweep would have.

    def _sweep(self, cell: Cell) -> tuple[Setting, float]:
        """The best setting, and its windows per second."""
        reader = READERS[cell.reader]
        if cell.mode == "single":
            count = 1 if reader.slow else 2 * BATCH
            settings = [Setting(1, variant) for variant in (*reader.variants, *reader.lone_variants)]
            rates = {s: 1 / statistics.median(self._run(cell, count, s).waits) for s in settings}
            return max(rates.items(), key=lambda pair: pair[1])
        levels = reader.concurrencies(LOADS[cell.load], cell.link) or (0,)
        settings = [Setting(level, reader.variants[0]) for level in levels]
        rate = 0.0 if reader.slow else self._guess(cell, settings[-1])
        rates = {}
        for setting in settings:
            rates[setting] = self._run(cell, self._count(cell, rate, setting, _SWEEP_SHARE), setting).rate
            rate = max(rate, rates[setting])
        best = max(rates, key=rates.__getitem__)
        for setting in (best._replace(variant=variant) for variant in reader.variants[1:]):
            rates[setting] = self._run(cell, self._count(cell, rate, setting, _SWEEP_SHARE), setting).rate
        return max(rates.items(), key=lambda pair: pair[1])

    def _guess(self, cell: Cell, setting: Setting) -> float:
        """A rate by which to size the sweep's runs. Nothing stalls, as one stall would decide so short a run."""
        count = 4 * BATCH
        while (run := self._run(cell, count, setting, stalls=False)).seconds < _GUESS_SHARE * self._effort.seconds:
            count *= 4
        return run.rate

    def _count(self, cell: Cell, rate: float, setting: Setting, share: float) -> int:
        seconds = self._effort.seconds * share * (1 if cell.link == "s3like" else _FAST_LINK_SHARE)
        return BATCH * max(1, round(rate * seconds / BATCH), -(-setting.concurrency // BATCH))

    def _run(self, cell: Cell, count: int, setting: Setting, seed: int = 1, stalls: bool = True) -> Run:
        if self._link:
            self._link.reset(seed if stalls else None)
        return self._call(cell, "run", count, seed, setting)

    def _timed(self, entry: _Entry, seed: int) -> dict[str, Any]:
        run = dataclasses.asdict(self._run(entry.cell, entry.count, entry.setting, seed))
        return run | (self._link.counts()._asdict() if self._link and entry.cell.link == "s3like" else {})

    def _record(self, entry: _Entry) -> dict[str, Any]:
        cell, place = entry.cell, self._space.place(entry.cell)
        return dataclasses.asdict(cell) | {
            "usual": cell.usual,
            **entry.setting._asdict(),
            "stored_bytes_per_clip": READERS[cell.reader].stored_bytes(place) / place.clips,
            "payload_bytes": place.load.payload(place.sizes),
            "runs": [] if entry.error else entry.runs,
            "error": entry.error,
        }

    def _call(self, cell: Cell, method: str, *args: Any) -> Any:
        return self._worker(cell).call(method, *args)

    def _worker(self, cell: Cell) -> Worker | Foreground:
        if (key := (cell.reader, cell.usual)) not in self._workers:
            self._workers[key] = Foreground() if self._effort.foreground else Worker()
        return self._workers[key]

    @contextlib.contextmanager
    def _guard(self, entry: _Entry) -> Iterator[None]:
        try:
            yield
        except ReaderError as error:
            say(f"{entry.cell.name} FAILED: {error}")
            entry.error = str(error).strip().splitlines()[-1]
            self._workers.pop((entry.cell.reader, entry.cell.usual)).stop()
