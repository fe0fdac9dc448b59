"""The memory that windows are decoded into: recycled, pinned, or shared with the parent process."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from latentstore.store.recycler import Recycler

Allocate = Callable[[int], torch.Tensor]  # from a number of bytes to that many uint8


def recycled(recycler: Recycler) -> Allocate:
    return lambda size: torch.from_numpy(recycler(size))


def pinned(size: int) -> torch.Tensor:
    """Torch recycles pinned memory itself, and alone knows when an asynchronous copy from it has finished."""
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


def shared(size: int) -> torch.Tensor:
    """Memory that reaches the parent process without a copy. `share_memory_()` would first make one."""
    return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(size))


def empty(allocate: Allocate, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    return allocate(size).view(dtype).view(shape) if size else torch.empty(shape, dtype=dtype)
