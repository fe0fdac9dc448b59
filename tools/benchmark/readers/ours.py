"""latentstore, through its public API and with its default settings."""

from __future__ import annotations

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar

import ml_dtypes
import numpy as np

import latentstore as ls
from tools.benchmark.data import Source
from tools.benchmark.loads import BATCH, CAUSAL, FPS, LOADS, RATE, STRIDE, TEXT, Arrays, Load, Window
from tools.benchmark.readers.base import Batch, Place, Reader, Setting

_BF16 = np.dtype(ml_dtypes.bfloat16)


class OurArrays(Reader):
    """The store, which other Zarr readers use too."""

    chunk_frames: ClassVar[int | None] = None  # of H.264, when the store is written

    @classmethod
    def frame_options(cls) -> dict[str, Any]:
        """How compressed frames are stored."""
        return {"codec": "h264", "chunk_rows": cls.chunk_frames}

    @classmethod
    def folder(cls, load: Load, compressed: bool) -> str:
        return f"latentstore-{'pixels' if load.pixels else 'latents'}-{'compressed' if compressed else 'raw'}"

    @classmethod
    def write(cls, place: Place, source: Source) -> None:
        pixels = (*LOADS["B"].streams, "audio_emb") if place.compressed else LOADS["C"].streams
        names = pixels if place.load.pixels else LOADS["A"].streams

        def add(clip: int) -> None:
            streams = {name: _stream(source, clip, name, place.compressed, cls.frame_options()) for name in names}
            writer.add(str(clip), streams, fps=FPS)

        with ls.Writer(place.folder) as writer, ThreadPoolExecutor(2) as pool:
            list(pool.map(add, range(place.clips)))

    @classmethod
    def stored_bytes(cls, place: Place) -> int:
        store = ls.open(place.folder)
        return sum(store[clip].streams[name].nbytes for clip in store for name in place.load.streams)

    def array_paths(self) -> dict[tuple[int, str], str]:
        """Each of the load's arrays by clip and name, relative to the store."""
        store, paths = ls.open(self.place.folder), {}
        for clip in store:
            for name in self.place.load.streams:
                path = paths[int(clip), name] = str(Path(store[clip].url(name)).relative_to(self.place.folder))
                if name in CAUSAL:
                    paths[int(clip), f"{name}_heads"] = f"{path}_heads"
        return paths


class Latentstore(OurArrays):
    title = "latentstore"
    method = (
        "`WindowLoader(WindowDataset(...), batch_size=4)` and `clip.read`, with default settings and checksums on. "
        "Compressed: Blosc, and H.264 for frames. Raw: `compress=False`."
    )
    packages: ClassVar = {"latentstore": "latentstore"}

    @classmethod
    def concurrencies(cls, load: Load, link: str) -> tuple[int, ...]:
        return ()  # The loader chooses.

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self._store = ls.open(place.url, storage_options={"endpoint_url": place.endpoint} if place.endpoint else None)
        self._clips = {int(clip): self._store[clip] for clip in self._store}
        for clip in self._clips.values():
            clip.starts(place.load.length, place.load.streams)  # Loads its offsets.
        self._loader: Any = None

    def batches(self, count: int, seed: int, setting: Setting) -> Iterator[Batch]:
        load = self.place.load
        if self._loader is None or len(self._loader.dataset) != count:
            self.close()
            dataset = ls.WindowDataset(self._store, load.length, load.streams, epoch_size=count)
            self._loader = ls.WindowLoader(dataset, batch_size=BATCH)
        self._loader.set_epoch(seed)
        return self._epoch()

    def _epoch(self) -> Iterator[Batch]:
        import torch

        names = list(self.place.load.shapes(self.place.sizes))
        for batch in self._loader:
            windows = [Window(int(c), s) for c, s in zip(batch["clip_id"], batch["start"].tolist(), strict=True)]
            tensors = {n: batch[n].view(torch.uint16) if batch[n].dtype == torch.bfloat16 else batch[n] for n in names}
            yield Batch(windows, {n: tensor.numpy() for n, tensor in tensors.items()}, [time.perf_counter()] * BATCH)

    def read(self, window: Window, setting: Setting) -> Arrays:
        arrays = self._clips[window.clip].read(window.start, self.place.load.length, self.place.load.streams)
        return {name: values.view(np.uint16) if values.dtype == _BF16 else values for name, values in arrays.items()}

    def close(self) -> None:
        if self._loader is not None:
            self._loader.close()


class LatentstoreJpeg(Latentstore):
    title = "latentstore, JPEG"
    method = 'As latentstore, but with `codec="jpeg"` (quality 95) for frames, which is not the default.'
    packages: ClassVar = {**Latentstore.packages, "simplejpeg": "simplejpeg"}

    @classmethod
    def serves(cls, load: Load, link: str, compressed: bool) -> bool:
        return load.pixels and compressed

    @classmethod
    def folder(cls, load: Load, compressed: bool) -> str:
        return "latentstore-pixels-jpeg"

    @classmethod
    def frame_options(cls) -> dict[str, Any]:
        return {"codec": "jpeg"}


def _stream(source: Source, clip: int, name: str, compressed: bool, frames: dict[str, Any]) -> ls.Stream:
    values = source.array(clip, name)
    options: dict[str, Any] = {} if compressed else {"compress": False}
    if name in CAUSAL:
        heads = source.array(clip, f"{name}_heads").view(_BF16)
        return ls.Stream(values.view(_BF16), ls.Causal(STRIDE), heads=heads, **options)
    if name == TEXT:
        padded = np.pad(values, ((0, source.sizes.text[0] - len(values)), (0, 0)))
        return ls.Stream(padded.view(_BF16), ls.Static(), **options)
    if name == "frames" and compressed:
        return ls.Stream(values, **frames)
    return ls.Stream(values, ls.Rate(RATE) if name == "audio" else None, **options)
