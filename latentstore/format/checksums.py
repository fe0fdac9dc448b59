"""Checking a run of chunks with one call, since each call gives up the GIL and may wait long to get it back."""

from __future__ import annotations

import array
import functools
from collections.abc import Sequence

from fastcrc import crc32

_ZEROS = memoryview(bytes(1 << 16))


def joined_crc32c(checksums: Sequence[int], size: int) -> int:
    """The crc32c of pieces of `size` bytes laid end to end, from the crc32c of each."""
    if len(checksums) == 1:
        return checksums[0]
    first, second, third, fourth = _shift_tables(size)
    crc = 0
    for piece in checksums:
        crc = first[crc & 255] ^ second[crc >> 8 & 255] ^ third[crc >> 16 & 255] ^ fourth[crc >> 24] ^ piece
    return crc


@functools.lru_cache(maxsize=64)
def _shift_tables(size: int) -> list[array.array[int]]:
    """What `size` further bytes do to a checksum is linear in its bits, so a table for each of its bytes holds it."""

    def after_zeros(crc: int) -> int:
        for at in range(0, size, len(_ZEROS)):
            crc = crc32.iscsi(_ZEROS[: size - at], crc)
        return crc

    offset, tables = after_zeros(0), []
    for byte in range(4):
        table = [0]
        for bit in range(8):
            image = after_zeros(1 << 8 * byte + bit) ^ offset
            table += [entry ^ image for entry in table]
        tables.append(array.array("I", table))
    return tables
