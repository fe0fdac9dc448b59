"""The driver: it decides what each clip needs, keeps the workers fed, and is the run's only committer."""

from __future__ import annotations

import collections
import contextlib
import signal
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Protocol

from latentstore.errors import ConflictError
from latentstore.format.catalog import Catalog
from latentstore.format.commit import create_store
from latentstore.ingestion.clip_job import ClipJob, Outcome
from latentstore.ingestion.conversion import Conversion
from latentstore.ingestion.request import IngestRequest, Observer
from latentstore.ingestion.sharing import Sharing
from latentstore.ingestion.sources import Item
from latentstore.ingestion.summary import Summary
from latentstore.ingestion.survey import survey
from latentstore.ingestion.workers.placement import local_pool
from latentstore.ingestion.workers.pool import WorkerPool
from latentstore.ingestion.workers.worker import Setup
from latentstore.store.write.commit_queue import CommitQueue

_MOST_WAITING = 256  # clips held back for a prompt that another is encoding
_POLL_SECONDS = 0.25


def ingest(request: IngestRequest, observer: Observer) -> Summary:
    """Bring the store up to date with the source. However it ends, what was finished is committed."""
    began = time.monotonic()
    _, summary = request.begin()
    create_store(request.store)
    if request.converter.columns:
        with CommitQueue(request.store, request.action) as first:
            first.add_columns(request.converter.columns)
    queue = CommitQueue(request.store, request.action, replace=request.replace, recipe=request.recipe, polls=True)
    with queue, contextlib.ExitStack() as resources:
        driver = _Driver(request, queue, summary, observer, resources)
        with stopping_on_signals(summary):
            try:
                driver.work()
            finally:
                driver.wind_up()
        if not summary.stopped:
            if not summary.failed or queue.catalog.version.recipe is None:
                queue.record_recipe()
            summary.replacing = queue.promote()
        summary.withheld = _withheld(queue.catalog)
        summary.version = queue.catalog.version.number
    summary.seconds = time.monotonic() - began
    return summary


def _withheld(catalog: Catalog) -> dict[str, int]:
    """For each stream that is being replaced, the clips that have it from the new encoder alone."""
    counts = {}
    for name, slot in catalog.schema.incoming.items():
        old, new = (catalog.column(each.column("bytes")) for each in (catalog.schema.streams[name], slot))
        if clips := old.filter(new.is_valid()).null_count:
            counts[name] = clips
    return counts


class Stoppable(Protocol):
    stopped: str | None


@contextlib.contextmanager
def stopping_on_signals(summary: Stoppable) -> Iterator[None]:
    """The first Ctrl-C or SIGTERM asks for a commit and a stop; a second one acts as it usually does."""
    ours = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()

    def stop(number: int, _: object) -> None:
        summary.stopped = signal.Signals(number).name
        restore()

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    before = {number: signal.signal(number, stop) for number in ours}
    try:
        yield
    finally:
        restore()


class _Driver:
    def __init__(
        self,
        request: IngestRequest,
        queue: CommitQueue,
        summary: Summary,
        observer: Observer,
        resources: contextlib.ExitStack,
    ) -> None:
        self._request, self._queue, self._summary, self._observer = request, queue, summary, observer
        self._resources = resources
        self._sharing = Sharing()
        self._pool: WorkerPool | None = None
        self._released: collections.deque[ClipJob] = collections.deque()
        self._finished: list[tuple[ClipJob, Outcome]] = []
        self._told_of_withdrawal = False
        self._warned: set[str] = set()

    def work(self) -> None:
        request = self._request
        jobs = survey(request.items(), request.converter, lambda: self._queue.catalog, request.source_options)
        self._resources.callback(jobs.close)
        more = True
        while not self._summary.stopped:
            pool, wait = self._pool, 0.0
            room = pool is None or pool.has_room
            if room and self._released:
                self._start(self._released.popleft())
            elif room and more and self._sharing.waiting < _MOST_WAITING:
                surveyed = next(jobs, None)
                more = surveyed is not None
                if surveyed:
                    self._consider(*surveyed)
            elif pool and pool.busy:
                wait = _POLL_SECONDS
            else:
                return
            self._take(self._pool.collect(wait) if self._pool else [])
            if self._queue.is_due:
                self._commit()
            self._observer.progress(self._summary)

    def wind_up(self) -> None:
        self._take([pair for pair in (self._pool.close() if self._pool else []) if pair[1].record])
        self._summary.retired = self._pool.retired if self._pool else {}
        self._commit()

    def _consider(self, item: Item, job: ClipJob | str) -> None:
        if isinstance(job, str):
            self._fail(item, job)
        elif job.is_done():
            self._summary.skipped += 1
            self._summary.lacking.update([*job.lacking.items(), *job.known_lacks([]).items()])
            self._observer.done(item)
        else:
            try:
                self._queue.reserve(job.meta())
            except ConflictError as error:
                self._fail(item, str(error))
            else:
                self._start(job)

    def _start(self, job: ClipJob) -> None:
        if admitted := self._sharing.admit(job, self._queue.catalog):
            self._pool = self._pool or self._make_pool()
            self._pool.submit(admitted)

    def _make_pool(self) -> WorkerPool:
        request = self._request
        self._queue.claim()
        work = Conversion(request.converter, self._queue.catalog, uuid.uuid4().hex)
        setup = Setup(work, request.source_options, request.decode_timeout, request.device)
        if request.ray is None:
            return local_pool(setup, request.workers)
        from latentstore.ingestion.workers.ray_hosts import ray_pool

        return self._resources.enter_context(ray_pool(setup, request.ray, request.workers))

    def _take(self, ended: list[tuple[ClipJob, Outcome]]) -> None:
        for warning in self._pool.take_warnings() if self._pool else []:
            if warning not in self._warned:
                self._warned.add(warning)
                self._observer.warned(warning)
        for job, outcome in ended:
            self._released += self._sharing.finish(job, outcome)
            self._summary.model_seconds += outcome.model_seconds
            for note in outcome.notes:
                self._observer.noted(job.item, note)
            if outcome.withdrawn and not self._told_of_withdrawal:
                self._told_of_withdrawal = True
                self._observer.noted(
                    job.item,
                    f"its rate or length changes, so readers get no {', '.join(outcome.withdrawn)} from it, or from "
                    "other clips like it, until the replacement is complete; earlier versions keep the old ones",
                )
            if outcome.error is not None:
                self._fail(job.item, outcome.error)
            elif outcome.record:
                try:
                    self._queue.add(outcome.record, job.previous)
                except ConflictError as error:
                    self._fail(job.item, str(error))
                else:
                    self._finished.append((job, outcome))
                    self._count(job, outcome, 1)
        for _, outcome in ended:
            if outcome.fatal:
                raise outcome.fatal

    def _commit(self) -> None:
        if not self._finished:
            return
        refused = self._queue.commit()
        finished, self._finished = self._finished, []
        self._sharing.committed()
        for job, outcome in finished:
            if job.item.id in refused:
                self._count(job, outcome, -1)
                self._fail(job.item, refused[job.item.id])
            else:
                self._observer.done(job.item)
        if not self._summary.stopped:
            self._queue.tidy()

    def _count(self, job: ClipJob, outcome: Outcome, sign: int) -> None:
        summary, record = self._summary, outcome.record
        assert record is not None
        summary.stored += sign * bool(outcome.made)
        summary.updated += sign * (not outcome.made)
        summary.refilmed += sign * (outcome.refilmed and bool(outcome.made))
        summary.removed += collections.Counter(dict.fromkeys(outcome.lost, sign))
        summary.bytes += sign * sum(s.nbytes for s in record.streams if s.new and s.name not in job.borrowed)
        summary.streams += collections.Counter(dict.fromkeys(outcome.made, sign))
        summary.flaws += collections.Counter(dict.fromkeys(outcome.flaws, sign))
        lacks = [(name, reason) for name, (_, reason) in record.sources["lacks"].items()]
        summary.lacking += collections.Counter(dict.fromkeys([*job.lacking.items(), *lacks], sign))

    def _fail(self, item: Item, cause: str) -> None:
        self._summary.failed += 1
        self._observer.failed(item, cause)
