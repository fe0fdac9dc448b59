"""Carries read plans out: all ranges in flight together, each chunk checked, rows decoded into their output."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from latentstore.errors import CorruptDataError, NotFoundError, StorageError, UsageError
from latentstore.format.chunks import CHECKSUM_BYTES, crc32c, decode_chunk
from latentstore.format.dtypes import byte_view
from latentstore.format.log import Version, raise_if_collected
from latentstore.format.plan import Fetch, ReadPlan
from latentstore.storage import process
from latentstore.storage.location import Location
from latentstore.storage.machine import usable_cores
from latentstore.store.recycler import common_recycler

if TYPE_CHECKING:
    from latentstore.storage.cache import ChunkCache

THREADS = 256  # Requests in flight per process. Threads start only when all others are busy.


_Job = tuple[ReadPlan, Fetch, np.ndarray]


def _pool() -> ThreadPoolExecutor:
    return process.shared("read threads", lambda: ThreadPoolExecutor(THREADS, "latentstore-read"))


def _decoders() -> threading.Semaphore:
    """More video decoders than cores would only make every window finish late."""
    return process.shared("video decoders", lambda: threading.Semaphore(usable_cores()))


class Pending:
    """Reads under way. Once they are done, `arrived` is the `time.perf_counter()` at which the last byte came."""

    def __init__(self, outputs: list[np.ndarray], futures: list[Future[float]]) -> None:
        self._outputs, self._futures = outputs, futures
        self.arrived = 0.0

    def done(self) -> bool:
        return all(future.done() for future in self._futures)

    def cancel(self) -> None:
        """Drop the requests that have not begun. The others still write to their outputs."""
        for future in self._futures:
            future.cancel()

    def result(self) -> list[np.ndarray]:
        """One array per plan. Even when it raises, nothing writes to the outputs afterwards."""
        for future in self._futures:
            future.exception()
        self.arrived = max((future.result() for future in self._futures), default=0.0)
        return self._outputs


class Reader:
    """Picklable, and safe across threads and forks. `latency` is its quickest request so far, in seconds."""

    def __init__(self, location: Location, version: Version, cache: ChunkCache | None = None) -> None:
        self._location, self._cache = location, cache
        self._store, self._version = version.store, version.number
        self.latency = math.inf

    def read(self, plans: Sequence[ReadPlan]) -> list[np.ndarray]:
        return self.submit(plans).result()

    def submit(self, plans: Sequence[ReadPlan], outputs: Sequence[np.ndarray] | None = None) -> Pending:
        """Start reading, into `outputs` if given: one C-ordered array per plan, of its shape and item size."""
        arrays = [_allocate(plan) for plan in plans] if outputs is None else list(outputs)
        jobs: list[_Job] = []
        padding = []
        for plan, out in zip(plans, arrays, strict=True):
            if (out.shape, out.itemsize) != (plan.shape, plan.dtype.itemsize) or not out.flags.c_contiguous:
                raise UsageError(f"{plan.key!r} needs a C-ordered {plan.dtype} output of shape {plan.shape}")
            if not out.size:
                continue
            rows = byte_view(out).reshape(len(out), -1)
            for at, values in plan.known:
                rows[at : at + len(values)] = byte_view(np.ascontiguousarray(values)).reshape(-1, rows.shape[1])
            if plan.filled is not None and plan.filled < len(rows):
                padding.append(rows[plan.filled :])
            jobs += [(plan, fetch, rows[fetch.at : fetch.at + len(fetch.rows)]) for fetch in plan.fetches]
        # A disk has no round trip to hide, and a caller with outputs has other windows under way. Waking a thread for
        # each range would then only cost time.
        together = self._location.local_path and outputs is not None and jobs
        futures = [_pool().submit(self._run_all, some) for some in ([jobs] if together else [[job] for job in jobs])]
        for rows in padding:
            rows.fill(0)
        return Pending(arrays, futures)

    def _run_all(self, jobs: list[_Job]) -> float:
        """Empties `jobs`, so that an output's memory can be lent again as soon as its reader has dropped it."""
        try:
            return max([self._run(*job) for job in jobs])
        finally:
            jobs.clear()

    def _run(self, plan: ReadPlan, fetch: Fetch, out: np.ndarray) -> float:
        try:
            return self._fill(plan, fetch, out)
        except (NotFoundError, CorruptDataError) as error:
            cause = str(error)
            if isinstance(error, NotFoundError):
                raise_if_collected(self._location, self._version)
                cause = f"{self._location.url_of(fetch.key)} is missing"
            raise CorruptDataError(
                f"clip {plan.clip_id!r}, stream {plan.key!r}: {cause}; "
                "`latentstore verify --deep` lists the damage and says how to redo it"
            ) from None
        except StorageError as error:
            raise StorageError(f"clip {plan.clip_id!r}, stream {plan.key!r}: {error}") from None

    def _fill(self, plan: ReadPlan, fetch: Fetch, out: np.ndarray) -> float:
        """`out` is uint8 `[rows, row_bytes]`. Returns the time at which the bytes had arrived."""
        size, rows, count = fetch.chunk_rows, fetch.rows, len(fetch.sizes)
        # Uncompressed chunks that are wanted whole go from the socket straight into the output.
        first, stop = -(-rows.start // size), rows.stop // size
        if plan.spec.codec != "raw" or rows.step != 1 or first >= stop:
            first = stop = 0
        others = [*range(first), *range(stop, count)]
        scratch, bodies, at = common_recycler()(sum([fetch.sizes[n] for n in others])), [], 0
        for n in others:
            bodies.append(scratch[at : at + fetch.sizes[n] - CHECKSUM_BYTES])
            at += fetch.sizes[n]
        bodies[first:first] = out[first * size - rows.start :][: (stop - first) * size].reshape(-1, size * out.shape[1])
        self._load(fetch, bodies)
        arrived = time.perf_counter()
        with _decoders() if plan.spec.codec == "h264" else contextlib.nullcontext():
            for n in others:
                # The wanted rows that lie before this chunk, and before the next.
                before = len(range(rows.start, n * size, rows.step))
                if wanted := rows[before : len(range(rows.start, (n + 1) * size, rows.step))]:
                    local = range(wanted.start - n * size, wanted[-1] - n * size + 1, wanted.step)
                    decode_chunk(bodies[n], plan.spec, size, local, out[before : before + len(wanted)])
        return arrived

    def _load(self, fetch: Fetch, bodies: list[np.ndarray]) -> None:
        """Fill each body with its chunk's checked bytes, from the cache where it has them."""
        checksums = np.empty((len(bodies), CHECKSUM_BYTES), np.uint8)
        buffers = bodies * 2
        buffers[::2], buffers[1::2] = bodies, checksums

        def failing(chunks: Sequence[int]) -> list[int]:
            expected = checksums.view("<u4")[:, 0].tolist()
            return [n for n in chunks if crc32c(bodies[n]) != expected[n]]

        lacking: Sequence[int] = range(len(bodies))
        name = f"{self._store}/{fetch.key}"
        if self._cache and self._cache.read_into(name, fetch.offset, buffers) and not (lacking := failing(lacking)):
            return
        span = range(lacking[0], lacking[-1] + 1)
        offset, pieces = fetch.offset + sum(fetch.sizes[: span.start]), buffers[2 * span.start : 2 * span.stop]
        for _ in range(2):  # Once more, in case the bytes were damaged on their way.
            began = time.perf_counter()
            self._location.read_into(fetch.key, offset, pieces)
            self.latency = min(self.latency, time.perf_counter() - began)
            if not (lacking := failing(span)):
                if self._cache:
                    self._cache.write(name, offset, pieces)
                return
        at = fetch.offset + sum(fetch.sizes[: lacking[0]])
        raise CorruptDataError(f"the chunk at byte {at} of {self._location.url_of(fetch.key)} fails its checksum")


def _allocate(plan: ReadPlan) -> np.ndarray:
    return common_recycler()(plan.nbytes).view(plan.dtype).reshape(plan.shape)
