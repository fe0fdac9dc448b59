"""The `Footage` of a stored clip, read a few chunks at a time."""

from __future__ import annotations

import contextlib
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any, NamedTuple, NoReturn

import numpy as np
import soxr

from latentstore.errors import MediaError
from latentstore.format.plan import plan_rows
from latentstore.format.records import ClipRecord, StreamRecord
from latentstore.ingestion.clip_settings import ClipSettings
from latentstore.media import Framing, Waveform, limits
from latentstore.media.audio import BLOCK_SAMPLES
from latentstore.media.geometry import Placement, Size
from latentstore.media.grid import Grid
from latentstore.media.track import Timed
from latentstore.storage.scratch import temporary_space
from latentstore.store.reader import Reader
from latentstore.timeline import MAIN, pad_indices

_Read = Callable[[StreamRecord, int, int], np.ndarray]  # rows from a first to a stop
_Change = Callable[[np.ndarray], np.ndarray]


def timeline(clip: ClipRecord, settings: ClipSettings) -> tuple[Fraction, np.ndarray, int]:
    """The rate, the stored frame that each frame shows, and how many are not padding. Stored padding stays."""
    fps = settings.fps or clip.fps
    if fps == clip.fps and clip.num_frames >= (settings.min_frames or 0):
        return fps, np.arange(clip.num_frames), clip.valid_frames
    frames = (Timed(number / clip.fps, (number + 1) / clip.fps, number) for number in range(clip.valid_frames))
    placed = Grid(Fraction(0), fps, 1 / (2 * max(fps, clip.fps))).place(frames)
    numbers = np.array([frame.item for frame, slots in placed for _ in range(slots)])
    sound = math.floor(clip.num_frames * fps / clip.fps) if settings.pad_to_audio else 0
    total = max(len(numbers), settings.min_frames or 0, sound)
    return fps, numbers[pad_indices(len(numbers), total, settings.pad)], len(numbers)


def placement(size: Size, settings: ClipSettings, name: str) -> Placement:
    framing = Framing(sizes=() if size in settings.sizes else settings.sizes, fit=settings.fit)
    return Placement.plan(size, None, framing, name)


class _RowFeed:
    """The rows with these `numbers`, each put through `change`. As `SideRows`, it may be one static picture."""

    def __init__(self, read: _Read, stream: StreamRecord, numbers: np.ndarray, change: _Change) -> None:
        self._read, self._stream, self._numbers, self._change = read, stream, numbers, change
        array = stream.arrays[MAIN]
        # Whole chunks, or one would be fetched and decoded twice.
        self._span = array.chunk_rows * max(1, limits.batch_length(stream.spec.row_bytes) // array.chunk_rows)
        self._first, self._held, self._taken = 0, np.empty(0), 0
        self.static = np.ascontiguousarray(change(read(stream, 0, array.rows))) if stream.spec.static else None
        self.num_frames = None if stream.spec.static else len(numbers)
        self.notes: list[str] = []

    def take(self, count: int) -> np.ndarray:
        numbers = self._numbers[self._taken : self._taken + count].tolist()
        self._taken += count
        return np.stack([self._change(self._row(number)) for number in numbers])

    def finish(self) -> None:
        pass

    def _row(self, number: int) -> np.ndarray:
        if not 0 <= number - self._first < len(self._held):
            self._first = number - number % self._span
            stop = min(self._first + self._span, self._stream.arrays[MAIN].rows)
            self._held = self._read(self._stream, self._first, stop)
        return self._held[number - self._first]


class _StoredFrames:
    def __init__(self, rows: _RowFeed, fps: Fraction, size: Size, damaged_frames: int) -> None:
        self._rows, self.fps, self.size, self.damaged_frames = rows, fps, size, damaged_frames
        self.notes: list[str] = []

    def batches(self) -> Iterator[np.ndarray]:
        count = limits.batch_length(3 * math.prod(self.size))
        return (self._rows.take(count) for _ in range(0, self._rows.num_frames or 0, count))


class StoredSide(NamedTuple):
    """A stored stream of masks or labels, and the size that is wanted, if not the frames'."""

    stream: StreamRecord
    size: Size | None
    is_labels: bool


class StoredFootage:
    """`sides` gives, for each masks or labels stream of the recipe, the stored one to read."""

    def __init__(
        self,
        reader: Reader,
        clip: ClipRecord,
        settings: ClipSettings,
        held: contextlib.ExitStack,
        frames: StreamRecord | None = None,
        sides: Mapping[str, StoredSide] | None = None,
        sound: StreamRecord | None = None,
    ) -> None:
        self._reader, self._clip, self._settings, self._held = reader, clip, settings, held
        self._sides, self._sound = sides or {}, sound
        self.frames: _StoredFrames | None = None
        if frames is not None:
            fps, self._numbers, _ = timeline(clip, settings)
            height, width, _ = frames.spec.row_shape
            self._placement = placed = placement((height, width), settings, frames.name)
            rows = _RowFeed(
                self._read, frames, self._numbers, lambda frame: placed.apply(frame, settings.interpolation)
            )
            self.frames = _StoredFrames(rows, fps, placed.size, clip.meta.get("damaged_frames", 0))

    def seconds(self) -> Fraction:
        return self._clip.num_frames / self._clip.fps

    def finished_side(self, name: str) -> _RowFeed:
        stream, size, is_labels = self._sides[name]
        placed = self._placement.at_size(size or self._placement.size)

        def change(plane: np.ndarray) -> np.ndarray:
            if is_labels:
                return placed.apply(plane, "nearest")
            return (placed.apply(_zero_or_one(plane, stream.name), "linear") > 0.5).astype(np.uint8)

        return _RowFeed(self._read, stream, self._numbers, change)

    def picture_box(self, size: Size | None) -> tuple[int, int, int, int]:
        return self._placement.at_size(size or self._placement.size).target

    def sound(self, rate: int | None, max_seconds: Fraction | None) -> Waveform | None:
        if (stream := self._sound) is None:
            return None
        stored_rate, rows = round(stream.spec.timing.hz or 0), stream.arrays[MAIN].rows
        blocks = (self._read(stream, at, min(rows, at + BLOCK_SAMPLES)) for at in range(0, rows, BLOCK_SAMPLES))
        wave = self._spooled(map(self._mono, blocks), stored_rate)
        wave = wave.cut(self._unpadded_length(wave))
        if rate not in (None, stored_rate):
            wave = self._spooled(_resampled(wave, rate), rate)
        return wave if max_seconds is None else wave.cut(math.ceil(max_seconds * wave.rate))

    def masks(self, *_: Any, **__: Any) -> NoReturn:
        raise MediaError("a store has no files to read masks or labels from")

    lip_masks = mouth_masks = crop_transforms = labels = masks

    def _read(self, stream: StreamRecord, first: int, stop: int) -> np.ndarray:
        return self._reader.read([plan_rows(self._clip.id, stream, [(MAIN, range(first, stop))])])[0]

    def _mono(self, block: np.ndarray) -> np.ndarray:
        channels = block.reshape(len(block), -1).astype(np.float64) / (32768 if block.dtype == np.int16 else 1)
        chosen = self._settings.audio_channel
        if not isinstance(chosen, int) or channels.shape[1] == 1:  # Ingest stores only the chosen one.
            return channels.mean(axis=1)
        if chosen >= channels.shape[1]:
            raise MediaError(
                f"audio_channel = {chosen}, but its stored sound has only {channels.shape[1]}, counted from 0; choose "
                "one that it has"
            )
        return channels[:, chosen]

    def _spooled(self, blocks: Iterator[np.ndarray], rate: int) -> Waveform:
        with temporary_space():
            file = self._held.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        for block in blocks:
            with temporary_space():
                file.write(block.astype(np.float32).tobytes())
                file.flush()
        return Waveform(file, file.tell() // 4, rate, [])

    def _unpadded_length(self, wave: Waveform) -> int:
        """Ingest pads short sound with zeros, which an encoder that normalises its input must not hear.

        They look like silence, but the clip's loudness was measured without them, and so gives the length back.
        """
        clip, energy, audible, at = self._clip, 0.0, 0, 0
        for block in wave.blocks():
            energy += float(np.square(block, dtype=np.float64).sum())
            audible = at + int(found[-1]) + 1 if len(found := np.flatnonzero(block)) else audible
            at += len(block)
        if energy and clip.loudness_db is not None:
            length = energy / 10 ** (clip.loudness_db / 10)
            if abs(length - round(length)) < 1e-3 and audible <= round(length) <= len(wave):
                return round(length)
        return max(audible, math.floor(clip.valid_frames * wave.rate / clip.fps))


def _zero_or_one(plane: np.ndarray, name: str) -> np.ndarray:
    """A mask from `Writer` may be 0 and 255."""
    top = int(plane.max())
    if top > 1 and ((plane != 0) & (plane != 255)).any():
        raise MediaError(f"stream {name!r} holds values up to {top}, and a mask holds 0 and 1, or 0 and 255")
    return (plane != 0).astype(np.float32)


def _resampled(wave: Waveform, rate: int) -> Iterator[np.ndarray]:
    resampler = soxr.ResampleStream(wave.rate, rate, 1, quality="HQ")
    count = 0
    for block in map(resampler.resample_chunk, wave.blocks()):
        count += len(block)
        yield block
    rest = resampler.resample_chunk(np.empty(0, np.float32), last=True)
    yield np.pad(rest, (0, max(0, math.ceil(Fraction(len(wave) * rate, wave.rate)) - count - len(rest))))
