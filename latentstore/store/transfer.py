"""One range on its way into an output: where its bytes land, whether they are intact, and their decoding. No I/O."""

from __future__ import annotations

import itertools
import struct

import numpy as np

from latentstore.format.checksums import joined_crc32c
from latentstore.format.chunks import CHECKSUM_BYTES, crc32c, decode_chunk
from latentstore.format.plan import Fetch, ReadPlan

_FEWEST_TO_JOIN = 3


class Transfer:
    """`out` is uint8 `[rows, row_bytes]`. Give it `scratch_bytes` of memory with `lay_out`, then fill its `buffers`.

    Uncompressed chunks that are wanted whole land straight in the output, and all others in the scratch memory.
    """

    def __init__(self, plan: ReadPlan, fetch: Fetch, out: np.ndarray) -> None:
        self.plan, self.fetch, self._out = plan, fetch, out
        size, rows = fetch.chunk_rows, fetch.rows
        whole = range(-(-rows.start // size), rows.stop // size)
        self._whole = whole if whole and plan.spec.codec == "raw" and rows.step == 1 else range(0)
        self._body_bytes = size * out.shape[1]
        self.size = sum(fetch.sizes)
        self.scratch_bytes = self.size - len(self._whole) * self._body_bytes
        self._bodies = memoryview(b"")

    def lay_out(self, scratch: np.ndarray) -> None:
        """The scratch memory takes the range in order, less the bodies that land in the output."""
        self._scratch, view, whole = scratch, scratch.data, self._whole
        if not whole:
            self.buffers: list[memoryview] = [view]
            return
        fetch, size = self.fetch, self._body_bytes
        first = whole.start * fetch.chunk_rows - fetch.rows.start
        bodies = self._bodies = self._out[first : first + len(whole) * fetch.chunk_rows].reshape(-1).data
        at = self._checksums_at = sum(fetch.sizes[: whole.start])
        buffers = self.buffers = [view[:at]]
        for body in range(0, len(bodies), size):
            buffers += bodies[body : body + size], view[at : at + CHECKSUM_BYTES]
            at += CHECKSUM_BYTES
        buffers[-1] = view[at - CHECKSUM_BYTES :]

    def damaged(self) -> list[int]:
        """The numbers of the chunks that fail their checksums, ascending."""
        view, size, whole = self._scratch.data, self._body_bytes, self._whole
        failing = [
            n
            for n, first, stop in self._in_scratch()
            if crc32c(view[first:stop]) != int.from_bytes(view[stop : stop + CHECKSUM_BYTES], "little")
        ]
        if not whole:
            return failing
        expected = struct.unpack_from(f"<{len(whole)}I", view, self._checksums_at)
        if len(whole) >= _FEWEST_TO_JOIN and crc32c(self._bodies) == joined_crc32c(expected, size):
            return failing
        bodies = (self._bodies[at : at + size] for at in range(0, len(self._bodies), size))
        return sorted(
            failing + [n for n, body, crc in zip(whole, bodies, expected, strict=True) if crc32c(body) != crc]
        )

    def decode(self) -> None:
        size, rows, spec = self.fetch.chunk_rows, self.fetch.rows, self.plan.spec
        for n, first, stop in self._in_scratch():
            # The wanted rows that lie before this chunk, and before the next.
            before = len(range(rows.start, n * size, rows.step))
            if wanted := rows[before : len(range(rows.start, (n + 1) * size, rows.step))]:
                local = range(wanted.start - n * size, wanted[-1] - n * size + 1, wanted.step)
                decode_chunk(self._scratch[first:stop], spec, size, local, self._out[before : before + len(wanted)])

    def drop_memory(self) -> None:
        """So that it can be lent again as soon as its reader is done with it."""
        del self._out, self._scratch, self._bodies, self.buffers

    def _in_scratch(self) -> list[tuple[int, int, int]]:
        """The number of each chunk that lies in the scratch memory, and where its body begins and ends there."""
        sizes, whole, found, at = self.fetch.sizes, self._whole, [], 0
        for n in itertools.chain(range(whole.start), range(whole.stop, len(sizes))):
            if n == whole.stop:
                at += len(whole) * CHECKSUM_BYTES
            found.append((n, at, at + sizes[n] - CHECKSUM_BYTES))
            at += sizes[n]
        return found
