"""Carries read plans out: all ranges in flight together, each chunk checked, rows decoded into their output."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING

import numpy as np

from latentstore.errors import CorruptDataError, LatentStoreError, NotFoundError, StorageError, UsageError
from latentstore.format.dtypes import byte_view
from latentstore.format.log import Version, raise_if_collected
from latentstore.format.plan import ReadPlan
from latentstore.storage.failures import drop_tracebacks
from latentstore.storage.location import Location
from latentstore.storage.machine import usable_cores
from latentstore.storage.pools import waiting_threads, working_threads
from latentstore.storage.scatter import cut
from latentstore.store.recycler import common_recycler
from latentstore.store.transfer import Transfer

if TYPE_CHECKING:
    from latentstore.storage.cache import ChunkCache

# Decoding less than this takes no longer than handing it to another thread.
_LIGHT_BYTES = 512 << 10
_MOST_DISK_THREADS = 16
_TRIES = 2  # Bytes that fail their checksum may have been damaged only on their way.

_Step = Callable[["Pending", Transfer], bool]  # True if it has finished the transfer, False if it has passed it on


class Pending:
    """Reads under way. Once they are done, `arrived` is the `time.perf_counter()` at which the last byte came."""

    def __init__(self, reader: Reader, outputs: list[np.ndarray], transfers: list[Transfer]) -> None:
        self._reader, self._outputs, self._transfers = reader, outputs, transfers
        self._ended = itertools.count(1)
        self._errors: dict[Transfer, BaseException] = {}
        self._cancelled = False
        self._under_way = threading.Lock()
        self.done = not transfers
        self.bytes_left = sum([transfer.size for transfer in transfers])
        self.arrived = 0.0
        if transfers:
            self._under_way.acquire()

    def cancel(self) -> None:
        """Drop the work that has not begun. The rest still writes to its outputs."""
        self._cancelled = True

    def result(self) -> list[np.ndarray]:
        """One array per plan. Even when it raises, nothing writes to the outputs afterwards."""
        with self._under_way:
            if not self._errors:
                return self._outputs
        transfer = next(transfer for transfer in self._transfers if transfer in self._errors)
        raise self._reader._explained(transfer, self._errors[transfer]) from None

    def _run(self, step: _Step, transfer: Transfer) -> None:
        try:
            if self._cancelled:
                raise CancelledError
            if not step(self, transfer):
                return
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            if isinstance(error, LatentStoreError | CancelledError):
                drop_tracebacks(error)
            self._errors[transfer] = error
        transfer.drop_memory()
        self.bytes_left -= transfer.size
        if next(self._ended) == len(self._transfers):
            self.done = True
            self._under_way.release()

    def _run_all(self, step: _Step, transfers: collections.deque[Transfer]) -> None:
        """Several threads may share `transfers`."""
        with contextlib.suppress(IndexError):
            while True:
                self._run(step, transfers.popleft())


class Reader:
    """Picklable, and safe across threads and forks. `latency` is its quickest request so far, in seconds."""

    def __init__(self, location: Location, version: Version, cache: ChunkCache | None = None) -> None:
        self._location, self._cache = location, cache
        self._store, self._version = version.store, version.number
        self.latency = math.inf

    def read(self, plans: Sequence[ReadPlan]) -> list[np.ndarray]:
        return self._submit(plans, [_allocate(plan) for plan in plans], alone=True).result()

    def submit(self, plans: Sequence[ReadPlan], outputs: Sequence[np.ndarray]) -> Pending:
        """Start reading into `outputs`: one C-ordered array per plan, of its shape and item size."""
        return self._submit(plans, list(outputs), alone=False)

    def _submit(self, plans: Sequence[ReadPlan], outputs: list[np.ndarray], alone: bool) -> Pending:
        transfers, padding = _prepare(plans, outputs)
        pending = Pending(self, outputs, transfers)
        queue = collections.deque(sorted(transfers, key=lambda transfer: -transfer.size))
        if not self._location.local_path:
            pending._run_all(self._start, queue)
        elif queue:
            self._share_out(pending, queue, alone)
        for rows in padding:
            rows.fill(0)
        if alone:
            pending._run_all(self._load, queue)
        return pending

    def _share_out(self, pending: Pending, queue: collections.deque[Transfer], alone: bool) -> None:
        """Start the threads that read from a disk. A lone read has its caller too; any other has company already."""
        # Copies from the page cache need a core each, and further threads would only queue for the GIL.
        copying = self._location.in_memory
        threads = min(len(queue), usable_cores() if copying else _MOST_DISK_THREADS) - 1 if alone else 1
        for _ in range(threads):
            (working_threads() if copying else waiting_threads()).submit(pending._run_all, self._load, queue)

    def _start(self, pending: Pending, transfer: Transfer) -> bool:
        """Ask for the bytes, with no thread to wait for them if the location can do that."""
        began, fetch, start = time.perf_counter(), transfer.fetch, self._location.start_read

        def ended(error: Exception | None) -> None:
            pending._run(functools.partial(self._arrived, began, error), transfer)

        if self._cache or not start(fetch.key, fetch.offset, transfer.buffers, transfer.size, ended):
            waiting_threads().submit(pending._run, self._load, transfer)
        return False

    def _load(self, pending: Pending, transfer: Transfer) -> bool:
        """Wait for the bytes on this thread."""
        if self._cache:
            return self._load_checked(_TRIES, pending, transfer)
        began, fetch = time.perf_counter(), transfer.fetch
        self._location.read_into(fetch.key, fetch.offset, transfer.buffers, transfer.size)
        return self._arrived(began, None, pending, transfer)

    def _arrived(self, began: float, error: Exception | None, pending: Pending, transfer: Transfer) -> bool:
        """Never blocks."""
        if error:
            raise error
        pending.arrived = time.perf_counter()
        self.latency = min(self.latency, pending.arrived - began)
        return _here_or_on_a_core(self._check, pending, transfer)

    def _check(self, pending: Pending, transfer: Transfer) -> bool:
        if not transfer.damaged():
            return _decode(pending, transfer)
        waiting_threads().submit(pending._run, functools.partial(self._load_checked, _TRIES - 1), transfer)
        return False

    def _load_checked(self, tries: int, pending: Pending, transfer: Transfer) -> bool:
        """Take what is intact from the cache, and fetch the rest until it is intact too."""
        fetch, cache = transfer.fetch, self._cache
        offset, buffers, name = fetch.offset, transfer.buffers, f"{self._store}/{fetch.key}"
        lacking: Sequence[int] = range(len(fetch.sizes))
        if cache and cache.read_into(name, offset, buffers) and (lacking := transfer.damaged()):
            first, stop = sum(fetch.sizes[: lacking[0]]), sum(fetch.sizes[: lacking[-1] + 1])
            offset, buffers = offset + first, cut(buffers, first, stop)
        while lacking:
            if not tries:
                at, url = fetch.offset + sum(fetch.sizes[: lacking[0]]), self._location.url_of(fetch.key)
                raise CorruptDataError(f"the chunk at byte {at} of {url} fails its checksum")
            tries, began = tries - 1, time.perf_counter()
            self._location.read_into(fetch.key, offset, buffers)
            self.latency = min(self.latency, time.perf_counter() - began)
            if not (lacking := transfer.damaged()) and cache:
                cache.write(name, offset, buffers)
        pending.arrived = time.perf_counter()
        return _here_or_on_a_core(_decode, pending, transfer)

    def _explained(self, transfer: Transfer, error: BaseException) -> BaseException:
        where = f"clip {transfer.plan.clip_id!r}, stream {transfer.plan.key!r}"
        if not isinstance(error, NotFoundError | CorruptDataError):
            return StorageError(f"{where}: {error}") if isinstance(error, StorageError) else error
        cause = str(error)
        if isinstance(error, NotFoundError):
            raise_if_collected(self._location, self._version)
            cause = f"{self._location.url_of(transfer.fetch.key)} is missing"
        remedy = "`latentstore verify --deep` lists the damage and says how to redo it"
        return CorruptDataError(f"{where}: {cause}; {remedy}")


def _here_or_on_a_core(step: _Step, pending: Pending, transfer: Transfer) -> bool:
    spec = transfer.plan.spec
    if spec.codec == "raw" or (not spec.lossy and transfer.out_bytes < _LIGHT_BYTES):
        return step(pending, transfer)
    working_threads().submit(pending._run, step, transfer)
    return False


def _decode(_: Pending, transfer: Transfer) -> bool:
    transfer.decode()
    return True


def _prepare(plans: Sequence[ReadPlan], outputs: Sequence[np.ndarray]) -> tuple[list[Transfer], list[np.ndarray]]:
    """Write the rows that need no request. Returns the transfers, and the rows that are to be zeros."""
    transfers, padding = [], []
    for plan, out in zip(plans, outputs, strict=True):
        if (out.shape, out.itemsize) != (plan.shape, plan.dtype.itemsize) or not out.flags.c_contiguous:
            raise UsageError(f"{plan.key!r} needs a C-ordered {plan.dtype} output of shape {plan.shape}")
        if not out.size:
            continue
        rows = byte_view(out).reshape(len(out), -1)
        for at, values in plan.known:
            rows[at : at + len(values)] = byte_view(np.ascontiguousarray(values)).reshape(-1, rows.shape[1])
        if plan.filled is not None and plan.filled < len(rows):
            padding.append(rows[plan.filled :])
        transfers += [Transfer(plan, fetch, rows[fetch.at : fetch.at + len(fetch.rows)]) for fetch in plan.fetches]
    scratch, at = common_recycler()(sum([transfer.scratch_bytes for transfer in transfers])), 0
    for transfer in transfers:
        transfer.lay_out(scratch[at : at + transfer.scratch_bytes])
        at += transfer.scratch_bytes
    return transfers, padding


def _allocate(plan: ReadPlan) -> np.ndarray:
    return common_recycler()(plan.nbytes).view(plan.dtype).reshape(plan.shape)
