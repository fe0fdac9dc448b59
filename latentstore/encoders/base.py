"""What ingest asks of an encoder. Arrays go in and come out as numpy, time first.

Making an encoder, `provenance` and `estimate_bytes` load no model. Several threads may share an encoder, one clip each.
"""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from latentstore.format.dtypes import numpy_dtype
from latentstore.timeline import Timing


class Rows(NamedTuple):
    """Rows to append to one part of a stream: `MAIN`, `HEADS` or `phase_part(p)`."""

    part: str
    values: np.ndarray


class Wave(Protocol):
    """Mono sound that need not fit in memory; a slice of it is a float32 array."""

    def __len__(self) -> int: ...

    def __getitem__(self, samples: slice, /) -> np.ndarray: ...


class EncoderPass(Protocol):
    """One clip's way through an encoder of frames. The rows do not depend on how the frames are split into pushes."""

    def push(self, frames: np.ndarray, keep: np.ndarray | None = None) -> list[Rows]:
        """Take uint8 `[n, H, W, 3]` RGB frames, with a 0/1 mask `[n, H, W]` or `[H, W]` in which 0 hides a pixel."""

    def finish(self) -> list[Rows]:
        """The rows still owed."""

    @property
    def timing(self) -> Timing:
        """The stream's timing, once the run has finished."""


class _Common(Protocol):
    def provenance(self) -> dict[str, Any]:
        """Everything that decides the values, and no path, device, batch size or library version."""

    def estimate_bytes(self, num_frames: int, fps: Fraction, size: tuple[int, int]) -> int:
        """The stream's bytes before compression, for frames of `size` = (height, width); 0 if unknown."""

    def load(self) -> None:
        """Load the model now, not on first need. A `ModelError` from here would fail every clip."""


class TakesFrames(_Common, Protocol):
    takes: Literal["frames"]

    def start(self, fps: Fraction) -> EncoderPass: ...


class TakesAudio(_Common, Protocol):
    takes: Literal["audio"]
    rate: int

    @property
    def timing(self) -> Timing: ...

    def encode(self, wave: Wave, num_frames: int, fps: Fraction) -> Iterator[np.ndarray]:
        """Blocks of rows, as many in all as `timing` wants. `wave` is cut to the clip's span but not padded to it."""


class TakesText(_Common, Protocol):
    takes: Literal["text"]

    def encode(self, prompt: str) -> tuple[np.ndarray, int]:
        """`[max_tokens, D]`, and how many of its rows the mask marks. Trailing rows of +0.0 are not stored."""


class TakesStreams(_Common, Protocol):
    takes: Literal["streams"]
    batch: int
    pool: bool

    def encode(self, *rows: np.ndarray) -> np.ndarray:
        """`[n, ...]` of each of the streams that it is made from, to `[n, ...]`."""


Encoder = TakesFrames | TakesAudio | TakesText | TakesStreams


def samples_of(wave: Wave, first: int, stop: int) -> np.ndarray:
    """Samples `[first, stop)`, with zeros before the sound and after it."""
    samples, low, high = np.zeros(stop - first, np.float32), max(0, first), min(len(wave), stop)
    if low < high:
        samples[low - first : high - first] = wave[low:high]
    return samples


def as_stored(values: np.ndarray, dtype: str) -> np.ndarray:
    """`values` in the stored type. An overflow becomes infinity, which fails the clip when it is written."""
    with np.errstate(over="ignore"):
        return values.astype(numpy_dtype(dtype), order="C", copy=False)
