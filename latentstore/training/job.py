"""One batch on its way from indices to samples, with stand-ins for damaged windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from latentstore.errors import CorruptDataError
from latentstore.training.buffers import Allocate
from latentstore.training.reading import BatchRead
from latentstore.training.sampling import Pick

if TYPE_CHECKING:
    from latentstore.training.dataset import WindowDataset


class Job:
    """Planned on construction; then `start` and `finish`. `skips` holds the message of each damaged window."""

    def __init__(self, dataset: WindowDataset, epoch: int, indices: Sequence[int], stacked: bool) -> None:
        self._dataset, self._epoch, self._indices, self._stacked = dataset, epoch, indices, stacked
        self._failed: list[list[Pick]] = [[] for _ in indices]
        self.skips: list[str] = []
        self._plan()

    def _plan(self) -> None:
        dataset = self._dataset
        slots = zip(self._indices, self._failed, strict=True)
        self._picks = [dataset._sampler.pick(self._epoch, index, failed) for index, failed in slots]
        self._windows = dataset._windows(self._picks)
        reads = [(window.clip, dataset._reads(window)) for window in self._windows]
        self.read = BatchRead(reads, dataset._presentation, self._stacked)

    def start(self, allocate: Allocate, scratch: Allocate) -> None:
        self._memory = allocate, scratch
        self.read.start(allocate, scratch)

    def finish(self) -> list[Any]:
        while damage := self.read.wait():
            for at, error in damage.items():
                if self._dataset._on_error == "raise":
                    raise error
                self._failed[at].append(self._picks[at])
                self.skips.append(str(error))
            if len(self.skips) > self._dataset._max_skips:
                raise too_many_skips(self._dataset._max_skips, self.skips[-1])
            # Damage is rare, so the whole batch is read again: its rows may have shared a read with the damaged one.
            self._plan()
            self.read.start(*self._memory)
        return [self._dataset._sample(*pair) for pair in zip(self.read.take(), self._windows, strict=True)]


def too_many_skips(limit: int, last: str) -> CorruptDataError:
    return CorruptDataError(
        f"gave up after more than max_skips = {limit} damaged windows in one epoch; the last: {last}"
    )
