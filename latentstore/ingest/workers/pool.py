"""Handing jobs to workers, a bounded number each, and finding out which clip it was that killed one."""

from __future__ import annotations

import collections
import contextlib
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from latentstore.errors import LatentStoreError
from latentstore.ingest.work import Job, Outcome
from latentstore.ingest.workers.hosts import Host, WorkerDied
from latentstore.ingest.workers.worker import Setup

_DEATHS_IN_A_ROW = 12  # With no clip finished in between, it is not the clips.


@dataclass(eq=False)
class _Task:
    job: Job
    deaths: int = 0


@dataclass(eq=False)
class _Seat:
    setup: Setup
    host: Host | None = None
    tasks: dict[Future[Outcome], _Task] = field(default_factory=dict)

    @property
    def room(self) -> int:
        """A clip that was in a worker when it died runs alone, so that a second death has only one suspect."""
        return 0 if any(task.deaths for task in self.tasks.values()) else self.setup.lanes - len(self.tasks)


class Pool:
    """One seat per setup; a seat's worker starts with its first job. A clip fails when it has seen `deaths` deaths."""

    def __init__(self, start: Callable[[Setup], Host], setups: Sequence[Setup], deaths: int = 2) -> None:
        self._start, self._deaths = start, deaths
        self._seats = [_Seat(setup) for setup in setups]
        self._waiting: collections.deque[_Task] = collections.deque()
        self._events: queue.SimpleQueue[tuple[_Seat, Future[Outcome]]] = queue.SimpleQueue()
        self._deaths_in_a_row = 0

    @property
    def has_room(self) -> bool:
        return not self._waiting and any(seat.room for seat in self._seats)

    @property
    def busy(self) -> bool:
        return bool(self._waiting) or any(seat.tasks for seat in self._seats)

    def submit(self, job: Job) -> None:
        self._waiting.append(_Task(job))
        self._dispatch()

    def collect(self, timeout: float = 0) -> list[tuple[Job, Outcome]]:
        """The jobs that have ended, waiting up to `timeout` seconds for the first."""
        ended: list[tuple[Job, Outcome]] = []
        with contextlib.suppress(queue.Empty):
            event = self._events.get(timeout > 0, timeout or None)
            while True:
                ended += self._settle(*event)
                event = self._events.get_nowait()
        self._dispatch()
        return ended

    def close(self) -> list[tuple[Job, Outcome]]:
        """Stop the workers. Returns the jobs that were finished but not yet collected."""
        finished = [pair for seat in self._seats for pair in self._vacate(seat)[0]]
        self._waiting.clear()
        return finished

    def _dispatch(self) -> None:
        while self._waiting:
            seat = max(self._seats, key=lambda seat: seat.room)
            if not seat.room or (self._waiting[0].deaths and seat.tasks):
                return
            seat.host = seat.host or self._start(seat.setup)
            task = self._waiting.popleft()
            future = seat.host.submit(task.job)
            seat.tasks[future] = task
            future.add_done_callback(lambda done, seat=seat: self._events.put((seat, done)))  # type: ignore[misc]

    def _settle(self, seat: _Seat, future: Future[Outcome]) -> list[tuple[Job, Outcome]]:
        if future not in seat.tasks:  # Its worker has been replaced since.
            return []
        death = future.exception()
        if death is None:
            self._deaths_in_a_row = 0
            ended = [(seat.tasks.pop(future).job, future.result())]
            if future.result().hung:
                finished, innocent = self._vacate(seat)
                self._waiting.extendleft(innocent)
                ended += finished
            return ended
        assert isinstance(death, WorkerDied), death
        ended, suspects = self._vacate(seat)
        self._deaths_in_a_row += 1
        for task in suspects:
            task.deaths += 1
            if self._deaths_in_a_row >= max(_DEATHS_IN_A_ROW, 3 * len(self._seats)):
                cause = f"workers keep dying ({death}), whatever the clip; run with --workers 0 to see why"
                ended.append((task.job, Outcome(fatal=LatentStoreError(cause))))
            elif task.deaths >= self._deaths:
                cause = f"it crashed its worker ({death}), also when run alone; check or re-encode its files"
                ended.append((task.job, Outcome(error=cause)))
            else:
                self._waiting.appendleft(task)
        return ended

    def _vacate(self, seat: _Seat) -> tuple[list[tuple[Job, Outcome]], list[_Task]]:
        """Stop a seat's worker. Returns its finished jobs, and its other tasks."""
        tasks, host, seat.tasks, seat.host = seat.tasks, seat.host, {}, None
        done = {future for future in tasks if future.done() and not future.exception()}
        if host:
            host.stop()
        others = [task for future, task in tasks.items() if future not in done]
        return [(tasks[future].job, future.result()) for future in done], others
