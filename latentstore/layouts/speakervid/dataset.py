"""SpeakerVid's training sample."""

from __future__ import annotations

import json
import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import soxr
import torch

from latentstore.errors import UsageError
from latentstore.layouts.speakervid import energy, pixels
from latentstore.layouts.speakervid.scores import (
    MAX_SYNC_D,
    MIN_SYNC_C,
    SCORES,
    SyncFilter,
    number,
    summarise,
    sync_scores,
)
from latentstore.layouts.views import general_keys, general_options, meta_value, meta_values
from latentstore.store.clip import Clip
from latentstore.store.internals import catalog_of, find_record, record_of, table_of
from latentstore.store.store import Store
from latentstore.timeline import whole_number
from latentstore.training.dataset import Window, WindowDataset
from latentstore.training.options import Stores, name_list, one_of
from latentstore.training.reading import Read
from latentstore.training.windows import ClipForm

_STREAMS = ("frames", "masks", "audio")
_WAV2VEC_EPSILON = 1e-7


class SpeakerVidDataset(WindowDataset):
    """A random window of each clip, among those that are not silent.

    A sample has `pixel_values_vid`, float32 `[F, 3, H, W]`; `face_mask`, float32 `[F, 1, H, W]`, 1 inside the lip box;
    `audio_input_values`, float32 `[samples]` of zero mean and unit variance; `audio_sample_rate`, `audio_num_samples`,
    `video_length`, `caption_content`, `prompt`, `json_name`, `mp4_key`, `wav_key`, `sync`, `sync_c`, `sync_d`, `dover`
    and `audio_clip`. What is missing is None, so give a DataLoader `collate_fn=dataset.collate`.

    Args:
        size: Height and width, if not the stored ones. `audio_sample_rate` likewise. Both cost CPU for every sample.
        pixel_range: What black and white become.
        return_audio_clip: Fills `audio_clip` with the window's samples before they are normalised.
        pad_audio: Where a wav ends within the window, zeros follow its samples, after they have been normalised. False
            leaves the window's sound short.
        original_types: `audio_clip` is a numpy array, not a tensor, and a missing `sync` is `{}`, not None.
        min_rms: Windows below this level are never drawn; 0 serves them too.
        sync_filter: Leaves out clips with `sync_d > max_sync_d` or `sync_c < min_sync_c`. A missing score passes.
        sync_person: With `sync_entry`, which pair in `sync` counts. By default, the one that the import chose.
        placeholder: A text to serve instead of every caption.
        video_length: Whether that key counts the frames of the `"window"` or of the whole `"clip"`.
        extra_streams: Further streams, such as latents, to add under their own names, time first.
        options: Those of `WindowDataset` that choose clips and windows, such as `where`, `seed` and `on_error`.
    """

    def __init__(
        self,
        store: Stores,
        *,
        num_frames: int = 49,
        size: tuple[int, int] | None = None,
        pixel_range: tuple[float, float] = (-1.0, 1.0),
        audio_sample_rate: int | None = None,
        return_audio_clip: bool = False,
        pad_audio: bool = True,
        original_types: bool = False,
        min_rms: float = 0.001,
        sync_filter: bool = False,
        min_sync_c: float = MIN_SYNC_C,
        max_sync_d: float = MAX_SYNC_D,
        sync_person: str | int | None = None,
        sync_entry: int | None = None,
        placeholder: str | None = None,
        video_length: str = "window",
        extra_streams: str | Iterable[str] = (),
        **options: Any,
    ) -> None:
        self._size = None if size is None else tuple(whole_number(side, "size", 1) for side in _two(size, "size"))
        self._black, self._white = map(float, _two(pixel_range, "pixel_range"))
        if not 0 < abs(self._white - self._black) < math.inf:
            raise UsageError(f"pixel_range = {pixel_range!r} is not a range; pass two finite numbers, such as (0, 1)")
        self._rate = None if audio_sample_rate is None else whole_number(audio_sample_rate, "audio_sample_rate", 1)
        if (level := number(min_rms)) is None or level < 0:
            raise UsageError(f"min_rms = {min_rms!r} is not a level; pass a number from 0 up")
        self._min_rms, self._raw_audio, self._placeholder = level, bool(return_audio_clip), placeholder
        self._pad_audio, self._original_types = bool(pad_audio), bool(original_types)
        if not sync_filter and (min_sync_c, max_sync_d) != (MIN_SYNC_C, MAX_SYNC_D):
            raise UsageError("min_sync_c and max_sync_d have no effect without sync_filter; pass sync_filter=True")
        self._sync_filter = SyncFilter(min_sync_c, max_sync_d) if sync_filter else None
        self._pair: tuple[str, int] | None = None
        if sync_person is not None or sync_entry is not None:
            self._pair = str(sync_person or 0), whole_number(sync_entry or 0, "sync_entry", 0)
        self._video_length = one_of(video_length, "video_length", "window", "clip")
        self._extra = name_list(extra_streams, "extra_streams")
        self._served = tuple(dict.fromkeys((*_STREAMS, *self._extra)))
        self._narrowed_reason = f"has no window with an RMS of {self._min_rms:g} or more"
        streams = [*self._served, *[energy.STREAM] * bool(level)]
        super().__init__(store, num_frames, streams, **general_options(self, options))

    def statistics(self) -> dict[str, dict[str, Any]]:
        """Clips, hours and each score's count, min, max and mean, `"before"` and `"after"` clips are left out."""
        parts, served = [], []
        for store, selection in zip(self.stores, self._sampler.selections, strict=True):
            parts.append(self._scores(store) | {"duration": table_of(store).column("duration").to_numpy()})
            served.append(np.zeros(len(store), bool))
            served[-1][np.delete(selection.positions, selection.rows_of(self._exclude))] = True
        columns, kept = {name: np.concatenate([p[name] for p in parts]) for name in parts[0]}, np.concatenate(served)
        return {"before": summarise(columns, np.ones_like(kept)), "after": summarise(columns, kept)}

    def collate(self, samples: Sequence[Any]) -> Any:
        """Scores become float64 tensors, NaN where missing. `sync` stays a list, as its form differs between clips."""
        if not all(isinstance(sample, dict) for sample in samples):  # After a transform.
            return super().collate(samples)
        scores = [{name: math.nan for name in SCORES if sample.get(name, 0) is None} for sample in samples]
        rest = [{k: v for k, v in (s | nans).items() if k != "sync"} for s, nans in zip(samples, scores, strict=True)]
        return super().collate(rest) | ({"sync": [s["sync"] for s in samples]} if "sync" in samples[0] else {})

    def _use(self, stores: Sequence[Store]) -> None:
        for store in stores:
            if self._min_rms and "audio" in store.streams and energy.STREAM not in store.streams:
                raise UsageError(
                    f"{store.url} does not say where its clips are silent; make it with `latentstore import "
                    "speakervid`, or pass min_rms=0 to serve silent windows too"
                )
        super()._use(stores)

    def _options(self) -> Any:
        limits = self._sync_filter and [float(self._sync_filter.min_sync_c), float(self._sync_filter.max_sync_d)]
        return [self._size, self._rate, self._min_rms, repr(limits), self._pair, self._placeholder is None]

    def _drops(self, store: Store, kept: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        if self._sync_filter:
            scores = self._scores(store)
            yield self._sync_filter.reason, self._sync_filter.drops(scores["sync_c"], scores["sync_d"])
        if self._placeholder is None:
            yield "has no caption", meta_values(store, "caption").is_null().to_numpy()

    def _clip_starts(self, clip: Clip, length: int, starts: Sequence[int]) -> Any:
        if not self._min_rms:
            return starts
        timing = record_of(clip, "audio").spec.timing
        assert timing.hz
        levels, all_starts = clip.read(streams=energy.STREAM)[energy.STREAM], np.asarray(starts)
        return all_starts[energy.window_rms(levels, all_starts, length, int(timing.hz), clip.fps) >= self._min_rms]

    def _bucket_of(self, kind: ClipForm, length: int) -> Any:
        shapes = dict(zip(self._rule.streams, self._rule.shapes(kind, length)[0], strict=True))
        pictures = self._size or [kind.specs[name].row_shape for name in ("frames", "masks")]
        sound = length * self._rate // kind.fps if self._rate else shapes["audio"]
        return [pictures, sound, [shapes[name] for name in self._extra]]

    def _reads(self, window: Window) -> list[Read]:
        return [Read(self._served, window.start, window.length)]

    def _finish(self, sample: dict[str, Any], window: Window) -> Any:
        def meta(key: str) -> Any:
            return meta_value(self.stores[window.source], key, window.position)

        masks = sample["masks"].expand(window.length, -1, -1)  # Labels that are one picture give a static mask.
        if window.kind.specs["masks"].attrs.get("ones") == "keep":  # A recipe's mask files are 0 on the mouth.
            masks = (masks == 0).to(torch.uint8)
        wave, rate, total = self._sound(sample["audio"], window)
        values = (wave - wave.mean()) / torch.sqrt(wave.var(correction=0) + _WAV2VEC_EPSILON) if len(wave) else wave
        if self._pad_audio:
            wave, values = (torch.nn.functional.pad(each, (0, total - len(each))) for each in (wave, values))
        raw = wave.numpy() if self._original_types else wave
        sync = json.loads(meta("sync") or "null")
        c, d = sync_scores(sync, meta("conf"), *self._pair) if self._pair else (meta("sync_c"), meta("sync_d"))
        caption = meta("caption") if self._placeholder is None else self._placeholder
        extra = [key for name in self._extra for key in (name, window.kind.specs[name].companion(name)) if key]
        return {
            "pixel_values_vid": pixels.float_frames(sample["frames"].numpy(), self._size, self._black, self._white),
            "face_mask": pixels.float_masks(masks.numpy(), self._size),
            "audio_input_values": values,
            "audio_sample_rate": rate,
            "audio_num_samples": len(wave),
            "video_length": window.length if self._video_length == "window" else window.kind.num_frames,
            "caption_content": caption,
            "prompt": caption,
            **{key: meta(key) for key in ("json_name", "mp4_key", "wav_key")},
            "sync": {} if sync is None and self._original_types else sync,
            "sync_c": c,
            "sync_d": d,
            "dover": meta("dover"),
            "audio_clip": raw if self._raw_audio else None,
            **{key: sample[key] for key in extra},
        } | general_keys(sample)

    def _sound(self, wave: torch.Tensor, window: Window) -> tuple[torch.Tensor, int, int]:
        """The window's samples as far as its wav goes, their rate, and how many a whole window has."""
        timing, fps = window.kind.specs["audio"].timing, window.kind.fps
        assert timing.hz
        stored = int(timing.hz)
        rate = self._rate or stored
        total = len(wave) if rate == stored else window.length * rate // fps
        if not wave[-1:].any() and (end := self._wav_samples(window)) is not None:
            heard = len(np.trim_zeros(wave.numpy(), "b"))  # `end` is about the wav that was imported.
            wave = wave[: max(heard, end - window.start * stored // fps)]
        if rate != stored:
            wave = torch.from_numpy(soxr.resample(wave.numpy(), stored, rate))
        return wave[:total], rate, total

    def _wav_samples(self, window: Window) -> int | None:
        """Where the clip's wav ends and the zeros that pad its stream begin; None for a clip that was not imported."""
        store = self.stores[window.source]
        if (known := meta_value(store, energy.WAV_SAMPLES, window.position)) is not None:
            return int(known)
        if energy.STREAM not in store.streams or not find_record(window.clip, energy.STREAM):
            return None
        levels = window.clip.read(streams=energy.STREAM)[energy.STREAM]
        return energy.wav_samples(levels, catalog_of(store).column("loudness_db")[window.position].as_py())

    def _scores(self, store: Store) -> dict[str, np.ndarray]:
        """Each of `SCORES` by position, NaN where missing."""
        scores = {name: meta_values(store, name).cast(pa.float64()).to_numpy() for name in SCORES}
        if self._pair:
            rows = zip(meta_values(store, "sync"), meta_values(store, "conf"), strict=True)
            pairs = [sync_scores(json.loads(sync.as_py() or "null"), conf.as_py(), *self._pair) for sync, conf in rows]
            scores["sync_c"], scores["sync_d"] = np.array(pairs, float).reshape(-1, 2).T
        return scores


def _two(value: Any, what: str) -> tuple[Any, Any]:
    if not (isinstance(value, Sequence) and len(value) == 2 and all(isinstance(n, numbers.Real) for n in value)):
        raise UsageError(f"{what} = {value!r} is not a pair of numbers; pass one")
    return value[0], value[1]
