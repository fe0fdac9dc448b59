"""Reading ahead across batches on two threads: one plans and starts reads, the other finishes and collates."""

from __future__ import annotations

import atexit
import collections
import dataclasses
import math
import os
import threading
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from latentstore.storage import process
from latentstore.storage.failures import drop_tracebacks
from latentstore.training.buffers import Allocate
from latentstore.training.collation import batch_memory, without_rows
from latentstore.training.dataset import WindowDataset
from latentstore.training.job import Job
from latentstore.training.order import Order, Step
from latentstore.training.stats import Report

# Enough to hide the link's latency. More would only make the next batch share network and cores with later ones.
_NEAR_WINDOWS, _WINDOWS_PER_SECOND, _MOST_WINDOWS = 8, 2000, 96
_BYTES_IN_FLIGHT = 128 << 20
_POLL_SECONDS = 0.01
_MIN_BATCHES_IN_FLIGHT = 2
_BATCHES_AHEAD = 64
_JOIN_SECONDS = 2.0


@dataclass(frozen=True)
class Work:
    """What is the same for all of a loader's batches. `budget` is in bytes."""

    dataset: WindowDataset
    order: Order
    collate: Callable[[Sequence[Any]], Any]
    budget: int


class Delivery(NamedTuple):
    batch: Any
    report: Report


class _Started(NamedTuple):
    step: Step
    job: Job
    windows: int
    began: float
    nbytes: int


def read_ahead(
    work: Work, epoch: int, steps: Iterable[Step], allocate: Allocate, scratch: Allocate, in_worker: bool = False
) -> Generator[Delivery, None, None]:
    """This rank's batch of each step, in order. An error comes in the place of the batch that it befell.

    A batch counts against the budget until it is yielded; in a worker, until the parent has taken it and asks again.
    """
    pipeline = _Pipeline(work, epoch, steps, allocate, scratch)
    try:
        while (nbytes := pipeline.wait()) is not None:
            if not in_worker:
                pipeline.release(nbytes)
            # No variable here may refer to the batch, or its memory could not be recycled when the user drops it.
            yield pipeline.pop()
            if in_worker:
                pipeline.release(nbytes)
    finally:
        pipeline.close()


class _Pipeline:
    """Both queues end with None, or with an exception."""

    def __init__(self, work: Work, epoch: int, steps: Iterable[Step], allocate: Allocate, scratch: Allocate) -> None:
        self._work, self._epoch, self._memory = work, epoch, (allocate, scratch)
        self._lock = threading.RLock()
        # One for each thread, since waking the others in vain would have them all queue for the GIL.
        self._planner, self._collator, self._user = (threading.Condition(self._lock) for _ in range(3))
        self._started: collections.deque[_Started | BaseException | None] = collections.deque()
        self._ready: collections.deque[tuple[Delivery, int] | BaseException | None] = collections.deque()
        self._bytes = self._batches = 0
        self._closed = self._out_of_room = False
        self._pid = os.getpid()
        self._traffic = dataclasses.asdict(process.counters())
        self._threads = [
            threading.Thread(target=self._start_all, args=(steps,), name="latentstore-plan", daemon=True),
            threading.Thread(target=self._finish_all, name="latentstore-collate", daemon=True),
        ]
        # A daemon thread that is inside torch when the interpreter ends aborts the process.
        atexit.register(self.close)
        for thread in self._threads:
            thread.start()

    def wait(self) -> int | None:
        """The bytes of the next batch, once it is ready; None at the end."""
        with self._lock:
            self._user.wait_for(lambda: self._ready or self._closed)
            entry = self._ready[0] if self._ready else None
        if isinstance(entry, BaseException):
            raise entry
        return None if entry is None else entry[1]

    def pop(self) -> Delivery:
        entry = self._ready.popleft()
        assert isinstance(entry, tuple), "`wait` came first"
        return entry[0]

    def release(self, nbytes: int) -> None:
        with self._lock:
            self._bytes -= nbytes
            self._batches -= 1
            if self._out_of_room:
                self._planner.notify()

    def close(self) -> None:
        if os.getpid() != self._pid:
            return  # A forked child has none of the threads, and may have inherited the lock held.
        atexit.unregister(self.close)
        with self._lock:
            self._closed = True
            started = list(self._started)
            self._started.clear()
            self._ready.clear()
            for waiting in (self._planner, self._collator, self._user):
                waiting.notify()
        for entry in started:
            if isinstance(entry, _Started):
                entry.job.read.cancel()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(_JOIN_SECONDS)  # One that waits on a stalled request ends by itself later.

    def _start_all(self, steps: Iterable[Step]) -> None:
        end = None
        try:
            for step in steps:
                if not self._start(step):
                    break
        except BaseException as error:
            end = error
        with self._lock:
            self._started.append(end)
            self._collator.notify()

    def _start(self, step: Step) -> bool:
        began, order = time.perf_counter(), self._work.order
        places = order.share(step)
        # A rank with no window reads one all the same, to learn what an empty batch looks like.
        indices = order.indices(self._epoch, step.bucket, places or [step.first])
        job = Job(self._work.dataset, self._epoch, indices, stacked=True)
        nbytes = job.read.nbytes
        with self._lock:
            self._out_of_room = True
            self._planner.wait_for(lambda: self._closed or self._has_room(nbytes))
            self._out_of_room = False
            # Nobody tells of a batch that arrives behind a slow one, so this looks for itself.
            while not self._closed and self._link_is_full():
                self._planner.wait(_POLL_SECONDS)
            if self._closed:
                return False
            self._bytes += nbytes
            self._batches += 1
        job.start(*self._memory)
        with self._lock:
            if self._closed:
                job.read.cancel()
            self._started.append(_Started(step, job, len(places), began, nbytes))
            self._collator.notify()
        return True

    def _has_room(self, nbytes: int) -> bool:
        if not self._batches:
            return True
        return self._bytes + nbytes <= self._work.budget and self._batches < _BATCHES_AHEAD

    def _link_is_full(self) -> bool:
        reading = [each for each in self._started if isinstance(each, _Started) and not each.job.read.done()]
        if len(reading) < _MIN_BATCHES_IN_FLIGHT:
            return False
        known = [store._reader.latency for store in self._work.dataset.stores if store._reader.latency < math.inf]
        most = min(_MOST_WINDOWS, _NEAR_WINDOWS + int(_WINDOWS_PER_SECOND * max(known, default=0)))
        windows = (len(reading) + 1) * self._work.order.batch_size
        return windows > most or sum(each.job.read.bytes_left() for each in reading) >= _BYTES_IN_FLIGHT

    def _finish_all(self) -> None:
        end = None
        try:
            while self._finish_next():
                pass
        except BaseException as error:
            end = error
            if self._closed:  # Nobody will see it.
                drop_tracebacks(error)
        with self._lock:
            self._ready.append(end)
            self._user.notify()

    def _finish_next(self) -> bool:
        with self._lock:
            self._collator.wait_for(lambda: self._started or self._closed)
            entry = None if self._closed else self._started[0]
        if isinstance(entry, BaseException):
            raise entry
        if entry is None:
            return False
        ready = self._deliver(entry), entry.nbytes
        with self._lock:
            if self._closed:
                return False
            self._started.popleft()
            self._ready.append(ready)
            del entry, ready  # Before the user can have the batch, so that theirs is the last reference.
            self._user.notify()
            if not self._out_of_room:
                self._planner.notify()
        return True

    def _deliver(self, entry: _Started) -> Delivery:
        job = entry.job
        samples = job.finish()
        with batch_memory(job.read.tensors, self._memory[0]):
            batch = self._work.collate(samples)
        before, self._traffic = self._traffic, dataclasses.asdict(process.counters())
        traffic = {name: total - before[name] for name, total in self._traffic.items()}
        report = Report(entry.step, entry.windows, entry.began, job.read.arrived, job.skips, traffic)
        return Delivery(batch if entry.windows else without_rows(batch), report)
