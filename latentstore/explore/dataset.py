"""A clip as a lazy `xarray.Dataset`, and the `.latentstore` accessor that cuts all of its time axes at once."""

from __future__ import annotations

import json
import math
import numbers
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Generic, TypeVar

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from latentstore.errors import UsageError
from latentstore.explore.roles import frame_shape, role_of
from latentstore.explore.rows import read_rows, row_seconds
from latentstore.format.records import StreamRecord
from latentstore.store.clip import Clip
from latentstore.store.internals import catalog_of, reader_of, records_of
from latentstore.timeline import OFFSETS

Data = TypeVar("Data", xr.Dataset, xr.DataArray)
_SLACK_SECONDS = 1e-9  # `0.1 + 0.02` is still frame 3 at 25 fps


class LazyRows(BackendArray):
    """One part of a stream. It holds no catalog, so it is small when dask pickles it."""

    def __init__(self, clip: Clip, record: StreamRecord, part: str) -> None:
        self._source = (reader_of(clip), clip.id, record, part)
        spec = record.spec
        self.shape = (record.arrays[part].rows if spec.static_rows is None else spec.static_rows, *spec.row_shape)
        self.dtype = np.dtype("float32" if spec.dtype == "bfloat16" else spec.dtype)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[Any, ...]) -> np.ndarray:
        rows, *others = key
        values = read_rows(*self._source, range(self.shape[0])[rows] if isinstance(rows, slice) else np.ravel(rows))
        # One axis at a time, from the last: numpy would pair up two lists instead of crossing them.
        for axis, index in reversed(list(enumerate(others, 1))):
            values = values[(slice(None),) * axis + (index,)]
        return np.asarray(values[0] if isinstance(rows, numbers.Integral) else values, self.dtype)


class _Axes:
    """Names dimensions. Equal axes share a name, so that `frames * masks` lines up; no others do."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._names: dict[object, str] = {}

    def name(self, identity: object, wish: str) -> str:
        if identity not in self._names:
            while wish in self._taken:
                wish += "_"
            self._taken.add(wish)
            self._names[identity] = wish
        return self._names[identity]


def build_dataset(clip: Clip) -> xr.Dataset:
    """Reads the clip's catalog entry and no chunk."""
    records = list(records_of(clip, None))
    axes = _Axes(key for record in records for key in (record.name, record.spec.companion(record.name)) if key)
    variables: dict[str, dict[str, xr.Variable]] = {record.name: {} for record in records}
    coords: dict[str, xr.Variable] = {}
    chunks: dict[str, int] = {}  # for dask: along each time axis, whole stored chunks of every stream on it
    # The first to ask names a shared axis: the frames, and then `latents` before `masked_latents`.
    for record in sorted(records, key=lambda r: (not _is_frames(r), not r.spec.row_shape[2:], len(r.name), r.name)):
        spec, inner = record.spec, _inner_dims(record, axes)
        for part in (part for part in record.arrays if part != OFFSETS):
            name = axes.name((record.name, part), f"{record.name}_{part}") if part else record.name
            dims = inner if spec.static else (_time_dim(clip, record, part, name, axes, coords), *inner)
            lazy = indexing.LazilyIndexedArray(LazyRows(clip, record, part))
            variables[record.name][name] = xr.Variable(dims, lazy, _stream_attrs(clip, record))
            if not spec.static:
                chunks[dims[0]] = math.lcm(chunks.get(dims[0], 1), _dask_rows(record, part))
        if spec.padded:
            mask = np.arange(spec.static_rows or 0) < (record.tokens or 0)
            variables[record.name][f"{record.name}_mask"] = xr.Variable(inner[:1], mask)
    facts = {"clip_id": clip.id, "fps": str(clip.fps), "num_frames": clip.num_frames, "valid_frames": clip.valid_frames}
    origin = {"store": catalog_of(clip).location.url, "version": catalog_of(clip).version.number}
    data = {name: variable for group in variables.values() for name, variable in group.items()}
    for variable in (*data.values(), *coords.values()):
        variable.encoding["preferred_chunks"] = {dim: chunks[dim] for dim in chunks if dim in variable.dims}
    return xr.Dataset(data, coords, facts | origin | _flat(clip.meta, "meta."))


def _is_frames(record: StreamRecord) -> bool:
    return role_of(record) == "frames"


def _inner_dims(record: StreamRecord, axes: _Axes) -> tuple[str, ...]:
    """Names for the axes other than time."""
    spec = record.spec
    dims, shape = spec.dims if spec.static else spec.dims[1:], frame_shape(record)
    sizes = dict(zip(dims, shape, strict=True))
    return tuple(
        axes.name((dim, sizes.get("y"), sizes.get("x")), dim if _is_frames(record) else f"{record.name}_{dim}")
        if dim in ("y", "x")
        else axes.name((dim, dims, shape), f"{record.name}_{dim}")
        for dim in dims
    )


def _time_dim(
    clip: Clip, record: StreamRecord, part: str, name: str, axes: _Axes, coords: dict[str, xr.Variable]
) -> str:
    """The name of a part's time axis, whose coordinates are added to `coords`."""
    timing = record.spec.timing
    identity = (timing, part, record.arrays[part].rows, record.name if timing.ragged else None)
    dim = axes.name(identity, "time" if timing.per_frame else f"{name}_time")
    if dim not in coords:
        about = {"units": "s", "long_name": "time", "axis": "T"}
        coords[dim] = xr.Variable(dim, row_seconds(record, part, clip.fps), about)
        if timing.per_frame:
            coords[axes.name("frame", "frame")] = xr.Variable(dim, np.arange(clip.num_frames))
        elif timing.first_frames:
            firsts = np.repeat(timing.first_frames, record.arrays[part].rows // len(timing.first_frames))
            starts = xr.Variable(dim, firsts, {"long_name": "first frame of the segment"})
            coords[axes.name((identity, "segment"), f"{name}_segment")] = starts
    return dim


def _dask_rows(record: StreamRecord, part: str) -> int:
    """A stored chunk; but a waveform's are so small that a task for each would cost more than its read."""
    return record.arrays[part].chunk_rows * (16 if record.spec.timing.hz else 1)


def _stream_attrs(clip: Clip, record: StreamRecord) -> dict[str, Any]:
    spec = record.spec
    own = {"timing": repr(spec.timing), "stored_dtype": spec.dtype, "codec": spec.codec}
    return _flat(spec.attrs, "") | own | _flat(clip.streams[record.name].provenance, "provenance.")


def _flat(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Dotted keys with text and numbers, which is what `to_netcdf` can keep."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= _flat(value, f"{prefix}{key}.")
        elif value is not None:
            flat[prefix + key] = value if type(value) in (str, int, float) else json.dumps(value, ensure_ascii=False)
    return flat


@xr.register_dataarray_accessor("latentstore")
@xr.register_dataset_accessor("latentstore")
class TimeAccessor(Generic[Data]):
    def __init__(self, data: Data) -> None:
        self._data: Data = data

    def between(self, start_seconds: float = 0.0, stop_seconds: float = math.inf) -> Data:
        """The rows whose time lies in `[start_seconds, stop_seconds)`, on every time axis. Nothing is fetched."""
        numeric = all(isinstance(value, numbers.Real) for value in (start_seconds, stop_seconds))
        if not numeric or not start_seconds <= stop_seconds:
            raise UsageError(
                f"between({start_seconds!r}, {stop_seconds!r}) is not a span; pass two numbers of seconds, in order"
            )
        first, stop = float(start_seconds) - _SLACK_SECONDS, float(stop_seconds) - _SLACK_SECONDS
        chosen: dict[Hashable, Any] = {}
        for dim in self._data.dims:
            if self._data[dim].attrs.get("axis") == "T":
                times = self._data[dim].to_numpy()
                rows = np.flatnonzero((first <= times) & (times < stop))
                contiguous = len(rows) and rows[-1] - rows[0] == len(rows) - 1
                chosen[dim] = slice(rows[0], rows[-1] + 1) if contiguous else rows
        return self._data.isel(chosen)
