"""Parquet files too large to download: their small columns in one pass, and their audio by row group."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from latentstore.errors import LatentStoreError, MediaError
from latentstore.ingestion.sources import Input
from latentstore.ingestion.sources.parquet import parquet_rows
from latentstore.ingestion.sources.rows import ManifestRow
from latentstore.layouts.turns.forms import BULKY
from latentstore.storage.location import locate, redact

_GROUPS_KEPT = 2  # A worker's threads may be on either side of a group's end.


@dataclass(frozen=True)
class BulkyCells:
    """The bulky `columns` of one row, counted from 0, of a file that had `file.stamp` when it was listed."""

    file: Input
    row: int
    columns: tuple[str, ...]


def small_rows(url: str, options: Mapping[str, Any]) -> Iterator[tuple[ManifestRow, BulkyCells]]:
    """Each row's numbers and text, with the place of the rest. Raises `MediaError` if the file cannot be read."""
    with _opened(url, options) as (file, stamp):
        parquet, listed = pq.ParquetFile(file), Input(url, stamp)
        bulky = tuple(name for name in parquet.schema_arrow.names if name in BULKY)
        small = [field.name for field in parquet.schema_arrow if field.name not in bulky and _is_small(field.type)]
        bare = (ManifestRow(f"{redact(url)}, row {number + 1}", {}) for number in range(parquet.metadata.num_rows))
        for number, row in enumerate(parquet_rows(file, redact(url), small) if small else bare):
            yield row, BulkyCells(listed, number, bulky)


class RowGroups:
    """Reads cells, and keeps the last row groups for the rows that follow. Thread-safe; a copy starts empty."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._lock = threading.Lock()
        self._footer: tuple[Input, Any, list[int]] | None = None  # the file, its metadata, each group's first row
        self._groups: list[tuple[Input, int, pa.Table]] = []  # each with its first row

    def __reduce__(self) -> tuple[Any, ...]:
        return RowGroups, (self._options,)

    def read(self, cell: BulkyCells) -> dict[str, Any]:
        """Lists come as numpy arrays of the file's own type."""
        with self._lock:
            held = (each for each in self._groups if each[0] == cell.file and 0 <= cell.row - each[1] < len(each[2]))
            _, first, table = next(held, None) or self._load(cell)
        return {name: _value(table[name][cell.row - first]) for name in cell.columns}

    def _load(self, cell: BulkyCells) -> tuple[Input, int, pa.Table]:
        del self._groups[: 1 - _GROUPS_KEPT]
        with _opened(cell.file.url, self._options) as (file, stamp):
            if stamp != cell.file.stamp:
                raise MediaError(f"{redact(cell.file.url)} has changed since its labels were read; import it again")
            if self._footer is None or self._footer[0] != cell.file:
                found = pq.read_metadata(file)
                sizes = (found.row_group(number).num_rows for number in range(found.num_row_groups))
                self._footer = cell.file, found, list(itertools.accumulate(sizes, initial=0))
            _, metadata, firsts = self._footer
            number = bisect.bisect_right(firsts, cell.row) - 1
            parquet = pq.ParquetFile(file, metadata=metadata, page_checksum_verification=True)
            table = parquet.read_row_group(number, list(cell.columns), use_threads=False)
        self._groups.append((cell.file, firsts[number], table))
        return self._groups[-1]


@contextlib.contextmanager
def _opened(url: str, options: Mapping[str, Any]) -> Iterator[tuple[IO[bytes], str]]:
    """The file and its stamp. Whatever goes wrong with it costs only its rows."""
    try:
        location, key = locate(url, options)
        info = location.stat(key)
        if info is None:
            raise MediaError(f"{redact(url)} does not exist; check the path, and --source-root")
        with location.open(key) as file:
            # Reading ahead would fetch the audio that lies between the small columns.
            yield file if location.local_path else getattr(file, "raw", file), info.stamp
    except LatentStoreError as error:
        raise MediaError(str(error)) from None
    except (pa.ArrowException, OSError) as error:
        raise MediaError(f"{redact(url)} cannot be read as Parquet ({error}); copy or write it again") from None


def _is_small(kind: pa.DataType) -> bool:
    return not (kind.num_fields or isinstance(kind, pa.BaseExtensionType) or "binary" in str(kind))


def _value(scalar: Any) -> Any:
    if not scalar.is_valid:
        return None
    if isinstance(scalar, pa.ExtensionScalar):
        return _value(scalar.value)
    if isinstance(scalar, pa.StructScalar):
        return {name: _value(child) for name, child in scalar.items()}
    if not isinstance(scalar, pa.ListScalar):
        return scalar.as_py()
    if not scalar.values.type.num_fields:
        return scalar.values.to_numpy(zero_copy_only=False)
    rows = [_value(row) for row in scalar.values]
    # Uneven rows stay a list, which whoever uses it refuses.
    return np.array(rows) if len({getattr(row, "shape", None) for row in rows}) == 1 else rows
