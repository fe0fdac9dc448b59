"""The memory that windows are decoded into: recycled, pinned, or shared with the parent process."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import torch

Allocate = Callable[[int], torch.Tensor]  # from a number of bytes to that many uint8

_SMALL_BYTES = 64 << 10  # malloc recycles these by itself.
_MIN_BLOCKS = 3


class Recycler:
    """Lends out memory whose pages are already faulted in. Keeps `capacity` idle bytes, or a few blocks if larger.

    A block comes back when the storage of its tensor dies, which is after the last view of it, in torch or numpy.
    That may happen on any thread, in the middle of anything, so there are no locks: only atomic dict operations.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._idle: dict[int, np.ndarray] = {}

    def __call__(self, size: int) -> torch.Tensor:
        if size < _SMALL_BYTES:
            return torch.empty(size, dtype=torch.uint8)
        # Through a memoryview, since numpy would make a view of a plain slice refer to the block, not to the loan.
        block = self._take(size)
        loan = np.frombuffer(block.data, np.uint8, size)
        weakref.finalize(loan, _give_back, weakref.ref(self), block).atexit = False
        return torch.from_numpy(loan)

    def _take(self, size: int) -> np.ndarray:
        grain = 1 << (size.bit_length() - 4)
        rounded = -(-size // grain) * grain
        self._capacity = max(self._capacity, _MIN_BLOCKS * rounded)
        # The latest to come back is the likeliest to be in the processor's cache.
        for key, block in reversed(self._idle.copy().items()):
            if len(block) == rounded and self._idle.pop(key, None) is not None:
                return block
        return np.empty(rounded, np.uint8)

    def _keep(self, block: np.ndarray) -> None:
        idle = self._idle.copy()
        excess = sum(map(len, idle.values())) + len(block) - self._capacity
        for key, old in idle.items():
            if excess <= 0:
                break
            self._idle.pop(key, None)
            excess -= len(old)
        if excess <= 0:
            self._idle[id(block)] = block


def _give_back(owner: weakref.ref[Recycler], block: np.ndarray) -> None:
    if recycler := owner():
        recycler._keep(block)


def pinned(size: int) -> torch.Tensor:
    """Torch recycles pinned memory itself, and alone knows when an asynchronous copy from it has finished."""
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


def shared(size: int) -> torch.Tensor:
    """Memory that reaches the parent process without a copy. `share_memory_()` would first make one."""
    return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(size))


def empty(allocate: Allocate, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    return allocate(size).view(dtype).view(shape) if size else torch.empty(shape, dtype=dtype)
