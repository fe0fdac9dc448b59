"""The chosen clips' columns as arrays. Whatever the report says about all clips is array arithmetic on these."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from latentstore.format.moments import SUMMARY
from latentstore.store.store import Store


class Columns:
    """`positions` are the store's positions of the clips that match `where`; an *index* counts among those."""

    def __init__(self, store: Store, where: str | None) -> None:
        self.store, self.where, self._table = store, where, store._table
        self.positions = np.arange(len(store)) if where is None else np.flatnonzero(self._table.matches(where))
        # Metadata under the names that a filter uses. The table lists it in order, just before the streams' figures.
        kinds = store._catalog.schema.columns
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
