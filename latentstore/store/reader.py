"""Carries read plans out: all ranges in flight together, each chunk checked, rows decoded into their output."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
from google_crc32c import value as crc32c

from latentstore.errors import CorruptDataError, NotFoundError, StorageError, UsageError
from latentstore.format.chunks import CHECKSUM_BYTES, decode_chunk
from latentstore.format.dtypes import byte_view
from latentstore.format.log import Version, raise_if_collected
from latentstore.format.plan import Fetch, ReadPlan
from latentstore.storage import process
from latentstore.storage.location import Location
from latentstore.storage.machine import usable_cores

if TYPE_CHECKING:
    from latentstore.storage.cache import ChunkCache

THREADS = 128  # Requests in flight per process. Threads start only when all others are busy.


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
    """Picklable, and safe across threads and forks."""

    def __init__(self, location: Location, version: Version, cache: ChunkCache | None = None) -> None:
        self._location, self._cache = location, cache
        self._store, self._version = version.store, version.number

    def read(self, plans: Sequence[ReadPlan]) -> list[np.ndarray]:
        return self.submit(plans).result()

    def submit(self, plans: Sequence[ReadPlan], outputs: Sequence[np.ndarray] | None = None) -> Pending:
        """Start reading, into `outputs` if given: one C-ordered array per plan, of its shape and item size."""
        arrays = [np.empty(plan.shape, plan.dtype) for plan in plans] if outputs is None else list(outputs)
        jobs = []
        for plan, out in zip(plans, arrays, strict=True):
            if (out.shape, out.itemsize) != (plan.shape, plan.dtype.itemsize) or not out.flags.c_contiguous:
                raise UsageError(f"{plan.key!r} needs a C-ordered {plan.dtype} output of shape {plan.shape}")
            if not out.size:
                continue
            rows = byte_view(out).reshape(len(out), -1)
            for at, values in plan.known:
                rows[at : at + len(values)] = byte_view(np.ascontiguousarray(values)).reshape(-1, rows.shape[1])
            if plan.filled is not None and plan.filled < len(rows):
                rows[plan.filled :] = 0
            jobs += [(plan, fetch, rows[fetch.at : fetch.at + len(fetch.rows)]) for fetch in plan.fetches]
        pool = _pool()
        return Pending(arrays, [pool.submit(self._run, *job) for job in jobs])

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
        size, rows = fetch.chunk_rows, fetch.rows
        # How many wanted rows lie before each chunk.
        before = [len(range(rows.start, min(rows.stop, n * size), rows.step)) for n in range(len(fetch.sizes) + 1)]
        # Uncompressed chunks that are wanted whole go from the socket straight into the output.
        direct = [plan.spec.codec == "raw" and b - a == size for a, b in itertools.pairwise(before)]
        scratch = np.empty(sum(n for n, in_place in zip(fetch.sizes, direct, strict=True) if not in_place), np.uint8)
        bodies, at = [], 0
        for n, in_place in enumerate(direct):
            if in_place:
                bodies.append(out[before[n] : before[n + 1]].reshape(-1))
            else:
                bodies.append(scratch[at : at + fetch.sizes[n] - CHECKSUM_BYTES])
                at += fetch.sizes[n]
        self._load(fetch, bodies)
        arrived = time.perf_counter()
        with _decoders() if plan.spec.codec == "h264" else contextlib.nullcontext():
            for n, body in enumerate(bodies):
                if not direct[n] and (wanted := rows[before[n] : before[n + 1]]):
                    local = range(wanted.start - n * size, wanted[-1] - n * size + 1, wanted.step)
                    decode_chunk(body, plan.spec, size, local, out[before[n] : before[n + 1]])
        return arrived

    def _load(self, fetch: Fetch, bodies: list[np.ndarray]) -> None:
        """Fill each body with its chunk's checked bytes, from the cache where it has them."""
        checksums = np.empty((len(bodies), CHECKSUM_BYTES), np.uint8)
        buffers = [piece for pair in zip(bodies, checksums, strict=True) for piece in pair]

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
            self._location.read_into(fetch.key, offset, pieces)
            if not (lacking := failing(span)):
                if self._cache:
                    self._cache.write(name, offset, pieces)
                return
        at = fetch.offset + sum(fetch.sizes[: lacking[0]])
        raise CorruptDataError(f"the chunk at byte {at} of {self._location.url_of(fetch.key)} fails its checksum")
