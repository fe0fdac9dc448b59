"""The frames that a preview covers."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from latentstore.errors import WindowError
from latentstore.explore.rows import Numbers, read_rows
from latentstore.format.records import StreamRecord
from latentstore.store.clip import Clip
from latentstore.store.internals import reader_of
from latentstore.timeline import MAIN, PerFrame, check_window, whole_number

MAX_VIDEO_FPS = 240  # A clip that ticks faster is sound, and its "frames" are samples.
_DEFAULT_FRAMES = 81
_DEFAULT_SOUND_SECONDS = 4


@dataclass(frozen=True)
class ShownWindow:
    clip: Clip
    start: int
    length: int

    @classmethod
    def of(cls, clip: Clip, start: int, length: int | None) -> ShownWindow:
        """Any frames inside the clip will do, also those that its latents could not serve for training."""
        start = whole_number(start, "start")
        if length is None:
            usual = _DEFAULT_FRAMES if clip.fps <= MAX_VIDEO_FPS else int(_DEFAULT_SOUND_SECONDS * clip.fps)
            length = max(1, min(usual, clip.num_frames - max(start, 0)))
        length = whole_number(length, "length", 1)
        try:
            check_window(PerFrame(), start, length, clip.num_frames, False)
        except WindowError as error:
            raise WindowError(f"clip {clip.id!r}: {error}") from None
        return cls(clip, start, length)

    @property
    def stop(self) -> int:
        return self.start + self.length

    @property
    def seconds(self) -> tuple[float, float]:
        return float(self.start / self.clip.fps), float(self.stop / self.clip.fps)

    def spread(self, count: int) -> np.ndarray:
        """The middle frame of each of `count` equal parts, or every frame if there are fewer."""
        count = min(count, self.length)
        return self.start + (2 * np.arange(count) + 1) * self.length // (2 * count)

    def span(self, record: StreamRecord) -> range:
        """The window's rows of a stream that has one per frame, or a rate of its own."""
        timing = record.spec.timing
        if not timing.hz:
            return range(self.start, self.stop)
        [(_, first, stop)] = timing.spans(self.start, self.length, self.clip.fps, False)
        return range(first, stop)

    def read(self, record: StreamRecord, rows: Numbers, part: str = MAIN) -> np.ndarray:
        return read_rows(reader_of(self.clip), self.clip.id, record, part, rows)
