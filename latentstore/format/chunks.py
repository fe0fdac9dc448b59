"""One chunk's bytes: its rows, encoded, followed by their crc32c."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from fastcrc import crc32

from latentstore.errors import CorruptDataError
from latentstore.format import h264, jpeg
from latentstore.format.dtypes import FLOATS, byte_view, numpy_dtype
from latentstore.format.records import StreamSpec

# Twice as fast as google-crc32c, and it releases the GIL. It takes arrays too, which its annotations do not say.
crc32c: Callable[[Any], int] = crc32.iscsi
CHECKSUM_BYTES = 4
_SHUFFLES = {"noshuffle": 0, "shuffle": 1, "bitshuffle": 2}
_FRAME_ENCODERS: dict[str, Callable[[np.ndarray, int], bytes]] = {"h264": h264.encode, "jpeg": jpeg.encode}


@functools.cache
def _blosc() -> Any:
    from numcodecs import blosc

    blosc.use_threads = False  # Its own threads share one global context; our callers bring theirs.
    return blosc


def blosc_settings(dtype: str) -> dict[str, Any]:
    """Floats gain only in their exponent bits, so they get the fastest decoder; masks and labels shrink far more."""
    size = numpy_dtype(dtype).itemsize
    if dtype in FLOATS:
        return {"cname": "lz4", "clevel": 5, "shuffle": "bitshuffle", "typesize": size}
    return {"cname": "zstd", "clevel": 2, "shuffle": "shuffle" if size > 1 else "noshuffle", "typesize": size}


def with_checksum(data: bytes) -> bytes:
    return data + crc32c(data).to_bytes(CHECKSUM_BYTES, "little")


def is_intact(chunk: np.ndarray) -> bool:
    """Whether uint8 `chunk` ends in the checksum of the bytes before it."""
    return crc32c(chunk[:-CHECKSUM_BYTES]) == int.from_bytes(chunk[-CHECKSUM_BYTES:].tobytes(), "little")


def encode_chunk(rows: np.ndarray, chunk_rows: int, codec: str, level: int) -> bytes:
    """`level` is a lossy codec's `crf` or `quality`."""
    if codec in _FRAME_ENCODERS:
        return with_checksum(_FRAME_ENCODERS[codec](rows, level))
    if len(rows) < chunk_rows:  # Zarr's last chunk is as long as the others.
        rows = np.concatenate([rows, np.zeros((chunk_rows - len(rows), *rows.shape[1:]), rows.dtype)])
    if codec == "raw":
        return with_checksum(byte_view(rows).tobytes())
    settings = blosc_settings(rows.dtype.name)
    elements = byte_view(rows).view(f"u{settings['typesize']}")
    name, shuffle = settings["cname"].encode(), _SHUFFLES[settings["shuffle"]]
    return with_checksum(_blosc().compress(elements, name, settings["clevel"], shuffle))


def decode_chunk(data: np.ndarray, spec: StreamSpec, chunk_rows: int, wanted: range, out: np.ndarray) -> None:
    """Write rows `wanted` of a chunk, given without its checksum, into `out`: uint8 `[len(wanted), row_bytes]`."""
    if spec.codec == "jpeg":
        if chunk_rows != 1:
            raise CorruptDataError(f"a JPEG chunk is one frame, and the catalog says {chunk_rows}")
        if wanted:
            jpeg.decode_into(data, out, spec.row_shape)
        return
    if spec.codec == "h264":
        h264.decode_into(data, out.reshape(len(out), *spec.row_shape), wanted)
        return
    if spec.codec == "blosc":
        whole = len(wanted) == chunk_rows
        plain = out if whole else np.empty(chunk_rows * spec.row_bytes, np.uint8)
        if int.from_bytes(data[4:8].tobytes(), "little") != plain.nbytes:
            raise CorruptDataError("a chunk holds another number of bytes than the catalog says")
        try:
            _blosc().decompress(data, plain)
        except RuntimeError:
            raise CorruptDataError("a chunk does not decompress") from None
        if whole:
            return
        data = plain
    out[:] = data.reshape(chunk_rows, -1)[wanted.start : wanted.stop : wanted.step]
