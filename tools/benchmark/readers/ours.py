"""latentstore, through its public API: with its defaults, tuned for a load, and at an earlier commit."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import ml_dtypes
import numpy as np

import latentstore as ls
from tools.benchmark.data import TAKES, Source
from tools.benchmark.fidelity import psnr, sample
from tools.benchmark.loads import BATCH, CAUSAL, FPS, LOADS, RATE, STRIDE, TEXT, Arrays, Load, Window
from tools.benchmark.readers.base import Batch, Place, Reader, Setting

_BF16 = np.dtype(ml_dtypes.bfloat16)
_CODECS = {"h264": "H.264", "mpeg2": "MPEG-2", "jpeg": "JPEG"}


def _spelt(keywords: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in keywords.items())


class Tuning(NamedTuple):
    streams: dict[str, dict[str, Any]]  # keywords for `ls.Stream`
    pack: tuple[str, ...] = ()  # streams for `ls.pack`

    def describe(self) -> str:
        parts = [f"`{_spelt(keywords)}` for {name}" for name, keywords in self.streams.items()]
        return ", ".join(parts + ([f"a pack of {', '.join(self.pack)}"] if self.pack else []))


DEFAULT = Tuning({"frames": {"codec": "h264"}})
# A load's tuned store, and no other, is written again when its `streams` or `pack` change.
TUNINGS = {
    "B": Tuning({"frames": {"codec": "mpeg2", "quality": 80, "chunk_rows": 8}}, pack=("frames", "masks", "audio")),
    "C": Tuning(
        {"frames": {"codec": "mpeg2", "quality": 80, "chunk_rows": 4}, "audio_emb": {"chunk_rows": 1}},
        pack=("frames", "audio_emb"),
    ),
    "C-latent": Tuning({"audio_emb": {"chunk_rows": 1}}, pack=(*CAUSAL, "audio_emb")),
}
# The peers' JPEG has the PSNR of these frames, so no store above may fall below it. A change rewrites the peers' data.
PEERS_MATCH = {"B": {"codec": "mpeg2", "chunk_rows": 8}, "C": {"codec": "mpeg2", "chunk_rows": 4}}


def trial_psnr(source: Source, keywords: dict[str, Any]) -> float:
    """Of frames stored with these keywords."""
    with tempfile.TemporaryDirectory() as folder:
        with ls.Writer(folder) as writer:
            for take in range(TAKES):
                writer.add(str(take), {"frames": ls.Stream(sample(source, take), **keywords)}, fps=FPS)
        return _stored_psnr(Path(folder), source)


class OurArrays(Reader):
    """The default store, which other Zarr readers use too."""

    prefix: ClassVar[str] = "latentstore"

    @classmethod
    def tuning(cls, load: Load) -> Tuning:
        return DEFAULT

    @classmethod
    def streams(cls, place: Place) -> tuple[str, ...]:
        """Those of all the loads that share the store."""
        pixels = (*LOADS["B"].streams, "audio_emb") if place.compressed else LOADS["C"].streams
        return pixels if place.load.pixels else LOADS["A"].streams

    @classmethod
    def folder(cls, load: Load, compressed: bool) -> str:
        return f"{cls.prefix}-{'pixels' if load.pixels else 'latents'}-{'compressed' if compressed else 'raw'}"

    @classmethod
    def recipe(cls, place: Place) -> str:
        tuning = cls.tuning(place.load)
        return repr((tuning.streams, tuning.pack))

    @classmethod
    def stored_as(cls, place: Place) -> str:
        if not place.compressed:
            return "raw"
        tuning = cls.tuning(place.load)
        codec = _CODECS[tuning.streams["frames"]["codec"]] if place.load.pixels else "compressed"
        return f"{codec}, packed" if tuning.pack else codec

    @classmethod
    def write(cls, place: Place, source: Source) -> None:
        tuning, names = cls.tuning(place.load), cls.streams(place)
        keywords = {name: tuning.streams.get(name, {}) if place.compressed else {"compress": False} for name in names}

        def add(clip: int) -> None:
            writer.add(str(clip), {name: _stream(source, clip, name, keywords[name]) for name in names}, fps=FPS)

        with ls.Writer(place.folder) as writer, ThreadPoolExecutor(2) as pool:
            list(pool.map(add, range(place.clips)))
        if tuning.pack:
            ls.pack(str(place.folder), list(tuning.pack))

    @classmethod
    def make_copy(cls, place: Place, source: Source) -> float | None:
        cls.write(place, source)
        return _stored_psnr(place.folder, source) if place.load.pixels and place.compressed else None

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
    method = "`WindowLoader` and `clip.read` with their defaults, checksums on. Raw is `compress=False`."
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
            self._loader = ls.WindowLoader(
                dataset, BATCH, **({"device": self.place.device} if self.place.device else {})
            )
        self._loader.set_epoch(seed)
        return self._epoch()

    def warm(self, count: int, setting: Setting) -> None:
        """On a loader of its own, which leaves the timed one its memory."""
        timed, self._loader = self._loader, None
        super().warm(count, setting)
        self.close()
        self._loader = timed

    def _epoch(self) -> Iterator[Batch]:
        import torch

        names = list(self.place.load.shapes(self.place.sizes))
        for batch in self._loader:
            windows = [Window(int(c), s) for c, s in zip(batch["clip_id"], batch["start"].tolist(), strict=True)]
            tensors = {n: batch[n].view(torch.uint16) if batch[n].dtype == torch.bfloat16 else batch[n] for n in names}
            arrays = tensors if self.place.device else {n: tensor.numpy() for n, tensor in tensors.items()}
            yield Batch(windows, arrays, [time.perf_counter()] * BATCH)

    def read(self, window: Window, setting: Setting) -> Arrays:
        arrays = self._clips[window.clip].read(window.start, self.place.load.length, self.place.load.streams)
        return {name: values.view(np.uint16) if values.dtype == _BF16 else values for name, values in arrays.items()}

    def close(self) -> None:
        if self._loader is not None:
            self._loader.close()


class Tuned(Latentstore):
    title = "latentstore, tuned"
    method = "A store made for the load; its size includes any pack. " + " ".join(
        f"{load}: {tuning.describe()}." for load, tuning in TUNINGS.items()
    )

    @classmethod
    def serves(cls, load: Load, link: str, compressed: bool) -> bool:
        return compressed and load.name in TUNINGS

    @classmethod
    def tuning(cls, load: Load) -> Tuning:
        return TUNINGS[load.name]

    @classmethod
    def streams(cls, place: Place) -> tuple[str, ...]:
        return place.load.streams

    @classmethod
    def folder(cls, load: Load, compressed: bool) -> str:
        return f"tuned-{load.name}"

    @classmethod
    def stored_bytes(cls, place: Place) -> int:
        return Reader.stored_bytes(place)


class Baseline(Latentstore):
    """Its worker imports another `latentstore`."""

    title = "latentstore at"
    method = "That commit's code with its defaults, on stores that it wrote."
    prefix = "baseline"


def _stored_psnr(folder: Path, source: Source) -> float:
    store = ls.open(folder)
    return psnr(source, lambda take, frames: store[str(take)].read(0, len(frames), ["frames"])["frames"])


def _stream(source: Source, clip: int, name: str, options: dict[str, Any]) -> ls.Stream:
    values = source.array(clip, name)
    if name in CAUSAL:
        heads = source.array(clip, f"{name}_heads").view(_BF16)
        return ls.Stream(values.view(_BF16), ls.Causal(STRIDE), heads=heads, **options)
    if name == TEXT:
        padded = np.pad(values, ((0, source.sizes.text[0] - len(values)), (0, 0)))
        return ls.Stream(padded.view(_BF16), ls.Static(), **options)
    return ls.Stream(values, ls.Rate(RATE) if name == "audio" else None, **options)
