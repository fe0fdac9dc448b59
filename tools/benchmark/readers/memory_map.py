"""The floor on a local disk: copying a window out of files that are already mapped."""

from __future__ import annotations

from typing import ClassVar

from tools.benchmark.loads import Arrays, Load, Window
from tools.benchmark.readers.base import Place
from tools.benchmark.readers.whole_files import WholeFiles


class MemoryMap(WholeFiles):
    title = "memory-map copy"
    method = "The same bytes copied from the `.pt` files, mapped once and with every page touched. Nothing is checked."
    packages: ClassVar = {}
    slow = False

    @classmethod
    def serves(cls, load: Load, link: str, compressed: bool) -> bool:
        return load.name == "A" and link == "local"

    @classmethod
    def concurrencies(cls, load: Load, link: str) -> tuple[int, ...]:
        return (1, 2, 4)

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self._maps = {
            (clip, name): values
            for clip in range(place.clips)
            for stream in place.load.streams
            for name, values in self.load(clip, stream).items()
        }
        for values in self._maps.values():
            values.reshape(-1)[::1024].max()

    def fill(self, window: Window, out: Arrays, variant: str) -> None:
        for span in self.place.load.spans(self.place.sizes, window):
            span.target(out)[...] = self._maps[window.clip, span.array][span.first : span.stop]
