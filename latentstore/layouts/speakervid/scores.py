"""Sync scores: finding a clip's pair, filtering on it, and summing up a set of clips."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from latentstore.errors import UsageError

SCORES = ("sync_c", "sync_d", "dover")
MIN_SYNC_C = 8.0
MAX_SYNC_D = 6.0


def number(value: Any) -> float | None:
    """A finite number, which may be written as text; else None."""
    try:
        result = None if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return result if result is not None and math.isfinite(result) else None


def sync_scores(sync: Any, conf: Any, person: str = "0", entry: int = 0) -> tuple[float | None, float | None]:
    """`sync_c` and `sync_d`. `sync` is `[c, d, ...]`, a list of those, or a dict from person to either."""
    if isinstance(sync, Mapping):
        pairs = [_pair(sync.get(person), entry), *(_pair(other, 0) for other in sync.values())]
    else:
        pairs = [_pair(sync, entry)]
    return next(filter(None, pairs), (number(conf), None))


def _pair(entries: Any, entry: int) -> tuple[float, float] | None:
    if isinstance(entries, list) and entries and isinstance(entries[0], list):
        entries = entries[entry] if entry < len(entries) else None
    if not isinstance(entries, list) or len(entries) < 2:
        return None
    c, d = number(entries[0]), number(entries[1])
    return None if c is None or d is None else (c, d)


@dataclass(frozen=True)
class SyncFilter:
    min_sync_c: float = MIN_SYNC_C
    max_sync_d: float = MAX_SYNC_D

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, numbers.Real) or math.isnan(value):
                raise UsageError(f"{name} = {value!r} is not a number; pass one")

    @property
    def reason(self) -> str:
        return f"has sync_d > {self.max_sync_d:g} or sync_c < {self.min_sync_c:g}"

    def drops(self, sync_c: np.ndarray, sync_d: np.ndarray) -> np.ndarray:
        """A missing score is NaN, and so passes."""
        return (sync_d > self.max_sync_d) | (sync_c < self.min_sync_c)


def summarise(columns: Mapping[str, np.ndarray], kept: np.ndarray) -> dict[str, Any]:
    """The clips, hours and scores at `kept`. `columns` are `SCORES` and `duration` in seconds, NaN where missing."""
    chosen = {name: values[kept] for name, values in columns.items()}
    summary: dict[str, Any] = {"clips": len(chosen["duration"]), "hours": float(np.nansum(chosen["duration"])) / 3600}
    for name in SCORES:
        known = chosen[name][~np.isnan(chosen[name])]
        figures = {key: float(getattr(known, key)()) if len(known) else None for key in ("min", "max", "mean")}
        summary[name] = {"count": len(known), **figures}
    return summary
