"""The clip table that people see, a row per clip, and `where=` filters over it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latentstore.errors import NotFoundError, UsageError
from latentstore.format.catalog import Catalog
from latentstore.format.moments import SUMMARY
from latentstore.format.rows import meta_column
from latentstore.store.names import choices

# A filter is a user's text, and may come from a shared config: it must not reach files, the network or Python.
_SANDBOX = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "threads": 1,
    "lock_configuration": True,
}
_SYNTAX = "A filter is SQL, with AND, OR and 'text' in single quotes."


class ClipTable:
    """Columns by position (clips in the order of their ids), each fetched when first asked for."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    @functools.cached_property
    def _makers(self) -> dict[str, Callable[[], pa.ChunkedArray]]:
        def stored(name: str) -> Callable[[], pa.ChunkedArray]:
            return lambda: self._catalog.column(name)

        schema = self._catalog.schema
        own = {"id": stored("id"), "num_frames": stored("num_frames"), "valid_frames": stored("valid_frames")}
        own |= {"fps": self._fps, "duration": self._duration, "height": stored("height"), "width": stored("width")}
        own |= {"bytes": self._bytes, "loudness_db": stored("loudness_db")}
        if "caption" not in schema.columns:
            own["caption"] = lambda: pa.chunked_array([pa.nulls(len(self._catalog), pa.large_string())])
        figures = {
            f"{name}_{field}": stored(slot.column(field))
            for name, slot in schema.streams.items()
            for field in ("bytes", *SUMMARY)
        }
        # SQL ignores case. Metadata gives way to our names, so a filter keeps its meaning as the store grows.
        taken = {name.casefold() for name in (*own, *figures)}
        for key in schema.columns:
            name = key
            while not name or name.casefold() in taken:
                name = f"meta_{name}"
            taken.add(name.casefold())
            own[name] = stored(meta_column(key))
        return own | figures

    @property
    def names(self) -> list[str]:
        return list(self._makers)

    def column(self, name: str) -> pa.ChunkedArray:
        if name not in self._makers:
            raise NotFoundError(f"the clip table has no column {name!r}; {choices(name, self._makers)}")
        return self._makers[name]()

    def select(self, columns: Sequence[str] | None = None, where: str | None = None) -> pa.Table:
        table = pa.table({name: self.column(name) for name in (self.names if columns is None else columns)})
        return table if where is None else table.filter(self.matches(where))

    def matches(self, where: str) -> np.ndarray:
        """A bool per clip: whether the SQL expression holds. A missing value does not match."""
        import duckdb

        if not isinstance(where, str) or not where.strip():
            raise UsageError(f'where = {where!r} is not a filter; pass SQL such as "sync_c >= 8", or None')
        text = where.casefold()
        # Too many columns do no harm, and this spares fetching the captions of a million clips.
        table = self.select([name for name in self.names if name.casefold().replace('"', '""') in text] or ["id"])
        try:
            with duckdb.connect(config=_SANDBOX) as database:  # type: ignore[arg-type]
                result = database.from_arrow(table).select(duckdb.SQLExpression(where)).to_arrow_table()
        except duckdb.Error as error:
            cause, known = str(error).splitlines()[0], ", ".join(self.names)
            raise UsageError(f"where = {where!r} failed: {cause} {_SYNTAX} The columns are {known}") from None
        if result.shape != (len(table), 1) or result.schema[0].type != pa.bool_():
            raise UsageError(f"where = {where!r} is not true or false for each clip; write a comparison")
        return result[0].fill_null(False).to_numpy()

    def _fps(self) -> pa.ChunkedArray:
        rates = self._catalog.column("fps").combine_chunks()
        exact = pa.array([float(Fraction(text)) for text in rates.dictionary.to_pylist()], pa.float64())
        return pa.chunked_array([exact.take(rates.indices)])

    def _duration(self) -> pa.ChunkedArray:
        return pc.divide(self._catalog.column("num_frames").cast(pa.float64()), self._fps())

    def _bytes(self) -> pa.ChunkedArray:
        total = np.zeros(len(self._catalog), np.int64)
        for slot in self._catalog.schema.streams.values():
            total += self._catalog.column(slot.column("bytes")).fill_null(0).to_numpy()
        return pa.chunked_array([total])
