"""Where a clip's frames, sound and masks come from: the seam between a source and the stream kinds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from latentstore.ingestion.clip_settings import MaskCovers

if TYPE_CHECKING:
    from latentstore.media import MaskRule, Waveform


class FrameFeed(Protocol):
    """A clip's pictures, at the recipe's rate and `(height, width)`. `notes` may grow while they are read."""

    fps: Fraction
    size: tuple[int, int]
    damaged_frames: int  # among those read so far
    notes: list[str]

    def batches(self) -> Iterator[np.ndarray]:
        """uint8 RGB `[n, H, W, 3]`, in order."""


class SideRows(Protocol):
    """Masks or labels: one `static` picture `[H, W]`, or else one for each of the clip's first `num_frames`."""

    static: np.ndarray | None
    num_frames: int | None
    notes: list[str]

    def take(self, count: int) -> np.ndarray:
        """The next `[count, H, W]`."""

    def finish(self) -> None:
        """Raise `MediaError` if there were more or fewer than were taken."""


class Footage(Protocol):
    """One clip's material. What it hands out stays open as long as it does. A `size` of None is the frames'."""

    @property
    def frames(self) -> FrameFeed | None:
        """None if the clip has only sound."""

    def seconds(self) -> Fraction:
        """About how long the clip is, without decoding it."""

    def sound(self, rate: int | None, max_seconds: Fraction | None) -> Waveform | None:
        """Mono from the clip's start, at `rate` Hz or at its own; None if there is no sound."""

    def finished_side(self, name: str) -> SideRows | None:
        """The rows of the recipe's masks or labels stream of this name, if they need not be read from a file."""

    def masks(self, size: tuple[int, int] | None, covers: MaskCovers, rule: MaskRule) -> SideRows: ...

    def lip_masks(self, size: tuple[int, int] | None, face: int, nose: int, scale: float) -> SideRows: ...

    def mouth_masks(self, size: tuple[int, int] | None, scale: float) -> SideRows:
        """Asked only of a clip that has a face track, as is the next."""

    def crop_transforms(self) -> SideRows: ...

    def labels(self, any_length: bool) -> SideRows: ...

    def picture_box(self, size: tuple[int, int] | None) -> tuple[int, int, int, int]:
        """x, y, width and height of what is not padding in a frame of `size`."""


class FrameBatch(NamedTuple):
    """Consecutive frames, uint8 `[n, H, W, 3]`, with their `sides` `[n, H, W]` and `stills` `[H, W]` by stream."""

    pixels: np.ndarray
    sides: Mapping[str, np.ndarray]
    stills: Mapping[str, np.ndarray]
    padding: int = 0  # how many of the last frames were added to lengthen the clip

    def side(self, name: str) -> np.ndarray:
        return self.stills[name] if name in self.stills else self.sides[name]
