"""Sums kept while a stream is written, so that its statistics never need its data."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

# Wider streams keep their moments beside their array: 10752 channels would be 200 KB of catalog per clip.
CATALOG_CHANNELS = 256
COUNT, MEAN, VARIANCE, MIN, MAX = range(5)
SUMMARY = ("mean", "std", "min", "max")


@dataclass(frozen=True, eq=False)
class Figures:
    """Statistics of the finite values in a stream's main array."""

    summary: tuple[float | None, ...]  # as in SUMMARY, over all channels; None if there are no values
    moments: np.ndarray | None  # float32 [5, channels]; None if they lie beside the array

    def to_json(self) -> dict[str, Any]:
        return {"summary": self.summary, "moments": None if self.moments is None else self.moments.tobytes().hex()}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Figures:
        return cls(tuple(data["summary"]), data["moments"] and unpack_moments(bytes.fromhex(data["moments"])))


def unpack_moments(packed: bytes) -> np.ndarray:
    return np.frombuffer(packed, "<f4").reshape(5, -1)


def pool(moments: np.ndarray) -> np.ndarray:
    """Merge moments `[n, 5, ...]` along their first axis into float64 `[5, ...]`."""
    count, mean, variance, low, high = np.moveaxis(moments.astype(np.float64), 1, 0)
    total = count.sum(0)
    with np.errstate(all="ignore"):
        weight = count / np.maximum(total, 1)
        centre = (weight * mean).sum(0)
        spread = (weight * (variance + (mean - centre) ** 2)).sum(0)
    return np.stack([total, centre, spread, low.min(0), high.max(0)])


class Accumulator:
    """Running moments along one axis of the rows it is given, or of all their values if that is None."""

    def __init__(self, row_shape: tuple[int, ...], channel_axis: int | None) -> None:
        shape = (0, *row_shape)
        # Summing long rows and folding them into channels afterwards is many times faster than a strided sum.
        split = max(1, min(channel_axis or len(shape), len(shape) - 2))
        self._columns = math.prod(shape[split:])
        self._channels = shape[channel_axis] if channel_axis else 1
        self._after = math.prod(shape[channel_axis + 1 :]) if channel_axis else 1
        self._sums = np.zeros((3, self._channels))
        self._low = np.full(self._channels, np.inf)
        self._high = np.full(self._channels, -np.inf)

    def add(self, rows: np.ndarray) -> None:
        table = rows.reshape(-1, self._columns)
        step = max(1, min(65_536, (1 << 19) // self._columns))  # fits the CPU's cache, and uint32 sums of squares
        with np.errstate(all="ignore"):
            for at in range(0, len(table), step):
                self._add_block(table[at : at + step])

    def _add_block(self, block: np.ndarray) -> None:
        count = np.full(self._columns, len(block))
        if block.dtype == np.uint8:
            low, high = block.min(0), block.max(0)
            total, squares = block.sum(0, np.uint32), np.multiply(block, block, dtype=np.uint16).sum(0, np.uint32)
        else:
            block = block.astype(np.float64)
            low, high = block.min(0), block.max(0)
            if not (np.isfinite(low).all() and np.isfinite(high).all()):
                finite = np.isfinite(block)
                low, high = block.min(0, where=finite, initial=np.inf), block.max(0, where=finite, initial=-np.inf)
                count, block = finite.sum(0), np.where(finite, block, 0)
            total, squares = block.sum(0), np.einsum("ij,ij->j", block, block)
        folded = (-1, self._channels, self._after)
        self._sums += [column.reshape(folded).sum((0, 2), np.float64) for column in (count, total, squares)]
        self._low = np.minimum(self._low, low.reshape(folded).min((0, 2)))
        self._high = np.maximum(self._high, high.reshape(folded).max((0, 2)))

    def result(self) -> tuple[Figures, np.ndarray]:
        """The figures for the catalog, and the float32 `[5, channels]` moments whether or not they are among them."""
        count, total, squares = self._sums
        with np.errstate(all="ignore"):
            mean = total / np.maximum(count, 1)
            variance = np.maximum(squares / np.maximum(count, 1) - mean**2, 0)
            exact = np.stack([count, mean, variance, self._low, self._high])
            moments = exact.astype("<f4")
        whole = pool(exact.T)
        summary = (whole[MEAN], np.sqrt(whole[VARIANCE]), whole[MIN], whole[MAX])
        known = tuple(float(value) if whole[COUNT] and np.isfinite(value) else None for value in summary)
        return Figures(known, moments if self._channels <= CATALOG_CHANNELS else None), moments
