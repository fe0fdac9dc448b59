"""`latentstore.annotate`. It lies here, above the store, to read a table as ingest reads a manifest."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Collection, Iterator, Mapping
from typing import IO, TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from latentstore.errors import UsageError
from latentstore.ingestion.sources.metadata import json_value, without_secrets
from latentstore.ingestion.sources.rows import column_name
from latentstore.ingestion.sources.tables import is_table, table_rows
from latentstore.ingestion.sources.text import check_encoding
from latentstore.lazy import if_imported
from latentstore.storage.location import locate
from latentstore.storage.redaction import redact
from latentstore.store.commands import opened
from latentstore.store.internals import at_version, catalog_of, table_of
from latentstore.store.store import StoreLike
from latentstore.store.upkeep.annotate import Annotated, annotate_columns
from latentstore.store.upkeep.annotation_columns import Cells, TypedColumn, typed_column, typed_ids

if TYPE_CHECKING:
    import pandas

log = logging.getLogger("latentstore")


def annotate(
    store: StoreLike,
    table: pandas.DataFrame | pa.Table | str | os.PathLike[str],
    *,
    storage_options: Mapping[str, Any] | None = None,
    source_options: Mapping[str, Any] | None = None,
    encoding: str | None = None,
) -> Annotated:
    """Add or change metadata columns, from a DataFrame or a CSV, JSON Lines or Parquet file with an `id` column.

    It makes one commit, on the latest version; open the store again to see it. A blank cell takes that annotation away.
    Ids that the store lacks are passed over, and listed in the result's `unknown`. `source_options` are the file's
    storage options if they are not the store's, and `encoding` that of its text.
    """
    if encoding is not None:
        check_encoding(encoding)
    latest = at_version(opened(store, storage_options), None)
    location = catalog_of(latest).location
    protocol = location.url.partition("://")[0]
    if source_options is None and isinstance(table, str) and table.startswith(f"{protocol}://"):
        source_options = location.storage_options
    notes: list[str] = []
    ids, columns, names = [], {}, []
    for name, cells in _columns(table, source_options, encoding, notes):
        if not isinstance(name, str) or not name.strip() or name in names:
            raise UsageError(f"column {name!r} of the table needs a name of its own, in text; rename or drop it")
        names.append(name)
        if column_name(name) == "id":
            ids.append(typed_ids(cells))
        else:
            columns[name] = _without_secrets(typed_column(name, cells))
    if len(ids) != 1 or not columns:
        held = ", ".join(repr(redact(name)[:60]) for name in names[:30]) or "no rows"
        raise UsageError(f"the table needs one `id` column and at least one other; it has {held}")
    for note in notes:
        log.warning("%s", note)
    done = annotate_columns(location, ids[0], _as_spelt(columns, table_of(latest).meta_keys))
    if done.unknown:
        shown = ", ".join(map(repr, done.unknown[:5]))
        log.warning("the store lacks %s of the table's ids, such as %s", f"{len(done.unknown):,}", shown)
    for stream, count in done.outdated.items():
        message = "stream %r of %s clip(s) was made from the text that this replaces; run ingest again to update it"
        log.warning(message, stream, f"{count:,}")
    return done


def _as_spelt(columns: Mapping[str, TypedColumn], known: Collection[str]) -> dict[str, TypedColumn]:
    """`Sync C` and `sync_c` are one column, since reading a CSV file makes the one into the other."""

    def spelling(name: str) -> str:
        theirs, ours = ([n for n in names if column_name(n) == column_name(name)] for names in (known, columns))
        return theirs[0] if len(theirs) == len(ours) == 1 else name

    return {spelling(name): column for name, column in columns.items()}


def _columns(
    table: Any, options: Mapping[str, Any] | None, encoding: str | None, notes: list[str]
) -> Iterator[tuple[Any, Cells]]:
    if isinstance(table, pa.Table):
        yield from zip(table.column_names, table.columns, strict=True)
    elif (frame := if_imported("pandas", "DataFrame")) and isinstance(table, frame):
        if table.index.name == "id" and "id" not in table.columns:
            table = table.reset_index()
        for name, series in table.items():
            plain = series.dtype.kind in "biuf"
            yield name, pa.chunked_array([pa.array(series, from_pandas=True)]) if plain else _cells(series.tolist())
    elif isinstance(table, str | os.PathLike):
        name = redact(os.fspath(table)).rpartition("/")[2]
        if not is_table(name):
            raise UsageError(f"{name} is not a table by its name; give a .csv, .tsv, .jsonl, .json or .parquet file")
        folder, key = locate(table, options)
        with folder.open(key) as file:
            parquet = name.lower().endswith((".parquet", ".pq"))
            yield from _parquet_columns(file, name) if parquet else _row_columns(file, name, encoding, notes)
    else:
        raise UsageError(f"table is a {type(table).__name__}; pass a DataFrame, an Arrow table or the path of a file")


def _parquet_columns(file: IO[bytes], name: str) -> Iterator[tuple[str, Cells]]:
    try:
        table = pq.ParquetFile(file).read(use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise UsageError(f"{name} cannot be read as Parquet ({error}); copy or write it again") from None
    columns = zip(table.column_names, table.columns, strict=True)
    return (column for column in columns if not column[0].startswith("__index_level_"))  # pandas' row numbers


def _row_columns(file: IO[bytes], name: str, encoding: str | None, notes: list[str]) -> Iterator[tuple[str, Cells]]:
    columns: dict[str, list[Any]] = {}
    count = 0
    for row in table_rows(file, name, notes, {"id"}, encoding=encoding):
        if row.problem:
            raise UsageError(f"{row.origin}: {row.problem}")
        values = dict.fromkeys(row.blanks) | row.values
        if "id" in row.blanks:
            raise UsageError(f"{row.origin}: the row has no id; add one, or delete the row")
        for key, value in values.items():
            cells = columns.setdefault(key, [])
            cells += [None] * (count - len(cells))
            cells.append(json_value(value))
        count += 1
    for key in list(columns):
        cells = columns.pop(key)
        if key == "column_1" and all(type(cell) is int for cell in cells) and len(set(cells)) == count:
            notes.append(f"{name}: its first column has no name and looks like row numbers, so it is left out")
            continue
        yield key, _cells(cells + [None] * (count - len(cells)))


def _cells(values: list[Any]) -> Cells:
    """In Arrow if they are all of one plain type, since they are then checked without a loop in Python."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds in ({str}, {float}, {int}, {bool}):
        try:
            return pa.chunked_array([pa.array(values, pa.large_string() if kinds == {str} else None)])
        except (OverflowError, UnicodeEncodeError):
            pass  # Such a number is kept as text, and such text is refused by name.
    return values


def _without_secrets(column: TypedColumn) -> TypedColumn:
    if column.kind != "text" or not pc.any(pc.match_substring(column.values, "://")).as_py():
        return column
    flags = [None] * len(column.values) if column.is_json is None else column.is_json.to_pylist()
    texts = [
        json.dumps(without_secrets(json.loads(text)), ensure_ascii=False) if is_json else without_secrets(text)
        for text, is_json in zip(column.values.to_pylist(), flags, strict=True)
    ]
    return column._replace(values=pa.chunked_array([pa.array(texts, column.values.type)]))
