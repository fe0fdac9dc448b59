"""Putting frames that have any timestamps onto an even grid. Exact arithmetic, no I/O."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction

from latentstore.media.track import Timed


@dataclass(frozen=True)
class Grid:
    """Slot `k` is at `origin + k / fps`. It shows the last source frame that begins before that time plus `slack`.

    With half a frame of slack that is the nearest frame of a steady source, and the frame on screen during a pause.
    """

    origin: Fraction
    fps: Fraction
    slack: Fraction
    max_frames: int | None = None

    def place(self, frames: Iterable[Timed]) -> Iterator[tuple[Timed, int]]:
        """Each source frame that is shown, with the number of slots it fills. Reads one frame past the last shown."""
        limit = math.inf if self.max_frames is None else self.max_frames
        filled, held = 0, None
        for frame in frames:
            if held is not None:
                stop = int(min(limit, math.floor((frame.time - self.slack - self.origin) * self.fps) + 1))
                if stop > filled:
                    yield held, stop - filled
                    filled = stop
                if filled == limit:
                    return
            held = frame
        if held is not None and held.end > self.origin:
            stop = int(min(limit, max(1, whole_frames(held.end - self.origin, self.fps))))
            if stop > filled:
                yield held, stop - filled


def whole_frames(seconds: Fraction, fps: Fraction) -> int:
    """`seconds` as a count of frames, rounded half up."""
    return math.floor(seconds * fps + Fraction(1, 2))
