"""Which reader is measured on which load and link."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tools.benchmark.loads import LOADS
from tools.benchmark.readers import OURS, READERS

LINKS = {"s3like": "S3-like link", "loopback": "MinIO on loopback", "local": "local disk"}
MODES = {"batches": "batches of 4", "single": "one window at a time"}
_SINGLE = {("A", "s3like"): tuple(READERS), ("A", "local"): (OURS, "mmap")}


@dataclass(frozen=True)
class Cell:
    load: str
    link: str
    mode: str
    reader: str
    compressed: bool

    @property
    def name(self) -> str:
        return "/".join((self.load, self.link, self.mode, self.reader, "compressed" if self.compressed else "raw"))

    @property
    def usual(self) -> bool:
        """False for latentstore's second row, which shows the other choice of `compress`."""
        return self.reader != OURS or self.compressed == wants_compression(self.load, self.link)


def wants_compression(load: str, link: str) -> bool:
    """Where bytes are dear. On the fast links the cost is CPU, and only B's 81 frames are too large to keep raw."""
    return link == "s3like" or load == "B"


def plan(links: Sequence[str], loads: Sequence[str], modes: Sequence[str], readers: Sequence[str]) -> list[list[Cell]]:
    """Groups of cells that are compared with each other, and whose runs are therefore interleaved."""
    groups = [_group(load, link, mode, readers) for link in links for load in loads for mode in modes]
    return [group for group in groups if group]


def _group(name: str, link: str, mode: str, readers: Sequence[str]) -> list[Cell]:
    load, wanted, cells = LOADS[name], wants_compression(name, link), []
    if name == "C-latent" and link != "s3like":
        return []
    for key in readers:
        reader = READERS[key]
        compressed = wanted and reader.compresses(load)
        if reader.serves(load, link, compressed) and (mode == "batches" or key in _SINGLE.get((name, link), ())):
            cells.append(Cell(name, link, mode, key, compressed))
            if key == OURS and name == "A" and mode == "batches":
                cells.append(Cell(name, link, mode, key, not compressed))
    return cells
