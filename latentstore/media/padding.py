"""Lengthening a clip while it streams past."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

import numpy as np

from latentstore.errors import UsageError
from latentstore.media import limits
from latentstore.storage.scratch import temporary_space
from latentstore.timeline import pad_indices

_LOOKAHEAD_FRAMES = 256


def padded(
    batches: Iterable[np.ndarray], target_for: Callable[[int], int], mode: Literal["repeat", "pingpong"]
) -> Iterator[np.ndarray]:
    """Pass on `batches` (`[n, ...]`, of any dtype), then pad their `count` frames to `target_for(count)`. Never cuts.

    "repeat" holds the last frame; "pingpong" plays back and forth. `target_for` must be pure: it is also asked about
    lengths that the clip might have, so that only frames which the padding can reach are set aside, on disk.
    """
    if mode not in ("repeat", "pingpong"):
        raise UsageError(f"padding mode {mode!r} is unknown; use repeat or pingpong")
    count, last = 0, None
    slots: dict[int, int] = {}  # Frame number to its place in the spool, in ascending order.
    free: list[int] = []
    with tempfile.TemporaryFile(buffering=1 << 16) as spool:
        for batch in batches:
            count += len(batch)
            if len(batch):
                last = np.array(batch[-1:])
            if mode == "pingpong":
                reach = _earliest_needed(count, target_for)
                while slots and (oldest := next(iter(slots))) < reach:
                    free.append(slots.pop(oldest))
                for number in range(max(reach, count - len(batch)), count):
                    slots[number] = free.pop() if free else len(slots)
                    frame = batch[number - count]
                    with temporary_space():
                        spool.seek(slots[number] * frame.nbytes)
                        spool.write(frame.tobytes())
                        spool.flush()
            yield batch
        if last is None or target_for(count) <= count:
            return
        target = target_for(count)
        numbers = pad_indices(count, target, mode)[count - target :]
        step = limits.batch_length(last.nbytes)
        for first in range(0, len(numbers), step):
            wanted = numbers[first : first + step]
            batch = np.repeat(last, len(wanted), axis=0)
            for row, number in enumerate(wanted):
                if number == count - 1:
                    continue
                if number not in slots:
                    raise UsageError(f"cannot play {count} frames back and forth to {target}; pad by repeating instead")
                spool.seek(slots[number] * last.nbytes)
                batch[row] = np.frombuffer(spool.read(last.nbytes), last.dtype).reshape(last.shape[1:])
            yield batch


def _earliest_needed(count: int, target_for: Callable[[int], int]) -> int:
    """The first frame that playing backwards can reach, if the clip ends at `count` frames or soon after."""
    lengths = range(max(1, count), count + _LOOKAHEAD_FRAMES)
    return max(0, min(length - 1 - max(0, target_for(length) - length) for length in lengths))
