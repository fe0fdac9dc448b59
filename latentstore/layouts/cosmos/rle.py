"""COCO's compressed run-length text, and the runs of ones that it stands for.

The counts alternate between zeros and ones, zeros first. From the fourth on, each is written as its difference from the
one two before, in signed groups of five bits, lowest first; bit 5 says that more follow, and 48 is added.
"""

from __future__ import annotations

import numpy as np

_MOST_GROUPS = 12  # 60 bits


def decode_counts(text: bytes | str) -> np.ndarray:
    """int64 counts. Raises `ValueError` if the text is not of this form."""
    codes = np.frombuffer(text.encode() if isinstance(text, str) else text, np.uint8).astype(np.int64) - 48
    if not len(codes) or codes.min() < 0 or codes.max() > 63 or codes[-1] & 32:
        raise ValueError("its counts are not COCO's compressed text")
    lasts = np.flatnonzero(codes & 32 == 0)
    groups = np.diff(lasts, prepend=-1)
    if groups.max() > _MOST_GROUPS:
        raise ValueError("one of its counts is too large")
    firsts = lasts - groups + 1
    counts = np.add.reduceat((codes & 31) << 5 * (np.arange(len(codes)) - np.repeat(firsts, groups)), firsts)
    counts -= (codes[lasts] >> 4 & 1) << 5 * groups
    counts[1::2], counts[2::2] = np.cumsum(counts[1::2]), np.cumsum(counts[2::2])
    return counts


def encode_counts(counts: np.ndarray) -> bytes:
    values = counts.astype(np.int64)
    values[3:] -= counts[1:-2]
    magnitudes = np.where(values < 0, ~values, values)
    groups = 1 + np.searchsorted(16 << 5 * np.arange(_MOST_GROUPS), magnitudes, "right")[:, None]
    places = np.arange(groups.max())
    codes = (values[:, None] >> 5 * places & 31) + 32 * (places + 1 < groups) + 48
    return codes[places < groups].astype(np.uint8).tobytes()


def frame_runs(counts: np.ndarray, frame_pixels: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The runs of ones, cut where a frame ends: each one's frame, its first pixel in that frame, and its length."""
    edges = np.cumsum(counts)
    stops = edges[1::2]
    starts = edges[::2][: len(stops)]
    starts, stops = starts[starts < stops], stops[starts < stops]
    pieces = (stops - 1) // frame_pixels - starts // frame_pixels + 1
    frames = np.repeat(starts // frame_pixels - (np.cumsum(pieces) - pieces), pieces) + np.arange(pieces.sum())
    firsts = np.maximum(np.repeat(starts, pieces) - frames * frame_pixels, 0)
    return frames, firsts, np.minimum(np.repeat(stops, pieces) - frames * frame_pixels, frame_pixels) - firsts


def counts_of(starts: np.ndarray, lengths: np.ndarray, total: int) -> np.ndarray:
    """The counts of `total` pixels with ones in these ascending runs, which may touch."""
    edges, repeats = np.unique(np.concatenate([starts, starts + lengths]), return_counts=True)
    return np.diff(edges[(repeats == 1) & (edges < total)], prepend=0, append=total)
