"""What the benchmark asks of a reader."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from tools.benchmark.bucket import BUCKET
from tools.benchmark.data import Source
from tools.benchmark.fidelity import jpeg_psnr
from tools.benchmark.loads import Arrays, Load, Sizes, Window


@dataclass(frozen=True)
class Place:
    """One copy of a load's data. With an `endpoint`, it is read from the bucket rather than from `folder`."""

    load: Load
    compressed: bool
    sizes: Sizes
    footage: str
    jpeg_quality: int | None  # if the reader keeps these frames as JPEG
    folder: Path
    endpoint: str | None
    device: str | None = None  # a GPU on which batches must end

    @property
    def url(self) -> str:
        return f"s3://{BUCKET}/{self.folder.name}" if self.endpoint else str(self.folder)

    @property
    def clips(self) -> int:
        return self.load.clips(self.sizes, self.compressed)


class Setting(NamedTuple):
    concurrency: int = 1  # windows in flight
    variant: str = ""


class Batch(NamedTuple):
    windows: list[Window]
    arrays: dict[str, Any]  # stacked, and tensors if on a device; valid until the next batch is asked for
    finished: list[float]  # the `time.perf_counter()` by which each window was whole


class Reader:
    """The class describes and writes a format; an instance has one copy of it open."""

    title: ClassVar[str]
    method: ClassVar[str]  # how it is set up, for the report
    packages: ClassVar[dict[str, str]] = {}  # from module to distribution
    variants: ClassVar[tuple[str, ...]] = ("",)  # ways to call it, of which the sweep keeps the best
    lone_variants: ClassVar[tuple[str, ...]] = ()  # further ones for one window at a time
    slow: ClassVar[bool] = False  # gets fewer windows, and one run
    stores_jpeg: ClassVar[bool] = False  # where frames are compressed

    @classmethod
    def absent(cls) -> list[str]:
        return [name for module, name in cls.packages.items() if importlib.util.find_spec(module) is None]

    @classmethod
    def compresses(cls, load: Load) -> bool:
        return True

    @classmethod
    def serves(cls, load: Load, link: str, compressed: bool) -> bool:
        return True

    @classmethod
    def concurrencies(cls, load: Load, link: str) -> tuple[int, ...]:
        """For the sweep, in rising order."""
        if link != "s3like":
            return (2, 4, 8)
        return (4, 12) if load.name == "B" else (8, 24, 64)

    @classmethod
    def folder(cls, load: Load, compressed: bool) -> str:
        """The name of its copy. Loads and readers that give the same name share it."""
        raise NotImplementedError

    @classmethod
    def write(cls, place: Place, source: Source) -> None:
        raise NotImplementedError

    @classmethod
    def make_copy(cls, place: Place, source: Source) -> float | None:
        """Write, and return the frames' PSNR in dB if the format has changed them."""
        cls.write(place, source)
        return jpeg_psnr(source, place.jpeg_quality) if place.jpeg_quality else None

    @classmethod
    def recipe(cls, place: Place) -> str:
        """The choices behind its copy, which is written again when they change."""
        return str(place.jpeg_quality or "")

    @classmethod
    def stored_as(cls, place: Place) -> str:
        """For the report."""
        return f"JPEG {place.jpeg_quality}" if place.jpeg_quality else "compressed" if place.compressed else "raw"

    @classmethod
    def stored_bytes(cls, place: Place) -> int:
        return sum(path.stat().st_size for path in place.folder.rglob("*") if path.is_file())

    def __init__(self, place: Place) -> None:
        self.place = place

    def batches(self, count: int, seed: int, setting: Setting) -> Iterator[Batch]:
        """`count` random windows, in order and read ahead, as a training job takes them.

        Only iterating is timed, so nothing may be read before that.
        """
        raise NotImplementedError

    def warm(self, count: int, setting: Setting) -> None:
        """Read a few windows, so that connections which were idle during the others' turns are open again."""
        for _ in self.batches(count, 1, setting):
            pass

    def read(self, window: Window, setting: Setting) -> Arrays:
        """One window, in new arrays."""
        raise NotImplementedError

    def close(self) -> None:
        """End the threads that it started."""
