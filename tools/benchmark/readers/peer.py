"""The loader that peers lack. It has the means of ours: read-ahead within the same memory, into recycled batches."""

from __future__ import annotations

import collections
import contextlib
import queue
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch

from tools.benchmark.loads import BATCH, TEXT, TEXT_MASK, Arrays, Window, draw_windows
from tools.benchmark.readers.base import Batch, Place, Reader, Setting

BUDGET_BYTES = 10**9
LANES = 8
_BATCHES_AHEAD = 64

T = TypeVar("T")


class Lanes:
    """Separate handles on one object, each lent to one read at a time.

    Lance and TensorStore merge the reads that are in flight on a handle. Among so few clips that would act as a data
    cache, or make one window wait for another, and in a real dataset it would do neither.
    """

    def __init__(self, handles: Iterable[Any]) -> None:
        self._free: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for handle in handles:
            self._free.put(handle)

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Any]:
        handle = self._free.get()
        try:
            yield handle
        finally:
            self._free.put(handle)


class Peer(Reader):
    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self._shapes = place.load.shapes(place.sizes)
        self._idle: list[Arrays] = []
        self._parts = ThreadPoolExecutor(256)

    def fill(self, window: Window, out: Arrays, variant: str) -> None:
        """Write the window's values into `out`, except for the text's padding. Called from many threads."""
        raise NotImplementedError

    def together(self, function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        """Call `function` on all items at once."""
        others = [self._parts.submit(function, item) for item in items[1:]]
        return [function(items[0]), *(future.result() for future in others)]

    def read(self, window: Window, setting: Setting) -> Arrays:
        out = self._allocate()
        self._complete(window, out, setting.variant)
        return out

    def batches(self, count: int, seed: int, setting: Setting) -> Iterator[Batch]:
        place = self.place
        windows = draw_windows(place.load, place.sizes, place.clips, count, seed)
        depth = max(1, min(_BATCHES_AHEAD, BUDGET_BYTES // (BATCH * place.load.nbytes(place.sizes))))
        memory: dict[int, Arrays] = {}

        def read(index: int) -> float:
            # Memory is taken when a batch is begun, so that a reader that keeps up never holds its whole budget.
            number, row = divmod(index, BATCH)
            if number not in memory:
                spare = self._take()
                if memory.setdefault(number, spare) is not spare:
                    self._idle.append(spare)
            self._complete(windows[index], {name: rows[row] for name, rows in memory[number].items()}, setting.variant)
            return time.perf_counter()

        started: collections.deque[Future[float]] = collections.deque()
        pool = ThreadPoolExecutor(setting.concurrency)
        try:
            for first in range(0, count, BATCH):
                ahead = range(first + len(started), min(count, first + (depth + 1) * BATCH))
                started.extend(pool.submit(read, index) for index in ahead)
                finished = [started.popleft().result() for _ in range(BATCH)]
                arrays = memory.pop(first // BATCH)
                with self._delivered(arrays) as delivered:
                    yield Batch(windows[first : first + BATCH], delivered, finished)
                self._idle.append(arrays)
        finally:
            pool.shutdown(cancel_futures=True)

    def close(self) -> None:
        self._parts.shutdown()

    @contextlib.contextmanager
    def _delivered(self, arrays: Arrays) -> Iterator[dict[str, Any]]:
        """They were read straight into pinned memory, so the copy to a device costs the host next to nothing."""
        if not self.place.device:
            yield arrays
            return
        tensors = {name: torch.from_numpy(a).to(self.place.device, non_blocking=True) for name, a in arrays.items()}
        copied = torch.cuda.current_stream().record_event()
        yield tensors
        copied.synchronize()

    def _take(self) -> Arrays:
        try:
            return self._idle.pop()
        except IndexError:
            arrays = self._allocate(BATCH)
        if not self.place.device:
            return arrays
        return {name: torch.empty_like(torch.from_numpy(a), pin_memory=True).numpy() for name, a in arrays.items()}

    def _allocate(self, *outer: int) -> Arrays:
        return {name: np.empty((*outer, *shape), dtype) for name, (shape, dtype) in self._shapes.items()}

    def _complete(self, window: Window, out: Arrays, variant: str) -> None:
        self.fill(window, out, variant)
        if TEXT in out:
            tokens = self.place.sizes.tokens(window.clip)
            out[TEXT][tokens:], out[TEXT_MASK][:tokens], out[TEXT_MASK][tokens:] = 0, True, False
