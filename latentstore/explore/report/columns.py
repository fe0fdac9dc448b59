"""The chosen clips' columns as arrays. Whatever the report says about all clips is array arithmetic on these."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from latentstore.format.moments import SUMMARY
from latentstore.format.segment import GROUP_ROWS
from latentstore.store.internals import catalog_of, table_of
from latentstore.store.store import Store

_SAMPLE_BLOCKS = 32


class Columns:
    """`positions` are the store's positions of the clips that match `where`; an *index* counts among those."""

    def __init__(self, store: Store, where: str | None) -> None:
        self.store, self.where, self._table = store, where, table_of(store)
        self.positions = np.arange(len(store)) if where is None else np.flatnonzero(self._table.matches(where))
        # Metadata under the names that a filter uses. The table lists it in order, just before the streams' figures.
        kinds = catalog_of(store).schema.columns
        names = self._table.names[: len(self._table.names) - len(store.streams) * (1 + len(SUMMARY))]
        self.meta = dict(zip(names[len(names) - len(kinds) :], kinds.values(), strict=True))
        self.scores = [name for name, kind in self.meta.items() if kind in ("int", "float")]

    def __len__(self) -> int:
        return len(self.positions)

    def arrow(self, name: str) -> pa.ChunkedArray:
        column = self._table.column(name)
        return column if self.where is None else column.take(self.positions)

    def numbers(self, name: str) -> np.ndarray:
        """float64, NaN where a clip has no value."""
        return self.arrow(name).cast(pa.float64(), safe=False).to_numpy()

    def values(self, name: str, indices: np.ndarray) -> list:
        return self._table.column(name).take(self.positions[indices]).to_pylist()

    def blocks(self) -> np.ndarray:
        """For each clip, a number for the row group of the catalog that describes it."""
        segments, rows = (part[self.positions].astype(np.int64) for part in catalog_of(self.store).index())
        return segments << 32 | rows // GROUP_ROWS


def draw_sample(blocks: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Random indices from a few random blocks: reading any clip fetches its whole block, which is megabytes."""
    rng = np.random.default_rng(seed)
    names, sizes = np.unique(blocks, return_counts=True)
    order = rng.permutation(len(names))
    needed = int(np.searchsorted(np.cumsum(sizes[order]), 100 * count)) + 1  # so that tiny blocks cannot fill it
    pool = np.flatnonzero(np.isin(blocks, names[order[: max(_SAMPLE_BLOCKS, needed)]]))
    return rng.choice(pool, min(count, len(pool)), replace=False)
