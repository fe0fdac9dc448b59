"""`kind = "wav2vec"`: one row per video frame, holding wav2vec2's last state and then all of its hidden states."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from latentstore.encoders.base import Wave, as_stored
from latentstore.encoders.checkpoints import WAV2VEC, Checkpoint, locate
from latentstore.encoders.runtime import Model, load_pretrained, shared_model
from latentstore.encoders.settings import Wav2VecSettings
from latentstore.errors import MediaError, ModelError
from latentstore.format.dtypes import numpy_dtype
from latentstore.timeline import PerFrame, Timing

_BLOCK_SAMPLES = 2**20
# The model has 50 steps a second; far above that, rows are tens of KB of interpolation each.
_MAX_FPS = 240


class _ModelSpan(NamedTuple):
    """Frames `[first, stop)` go through the model together, and the rows of `[keep_first, keep_stop)` are kept."""

    first: int
    stop: int
    keep_first: int
    keep_stop: int


def _spans(num_frames: int, length: int, overlap: int) -> list[_ModelSpan]:
    """Spans of full length, the last flush with the end. Neighbours change over in the middle of what they share."""
    firsts = [*range(0, num_frames - length, length - overlap), max(0, num_frames - length)]
    seams = [0, *((a + length + b) // 2 for a, b in itertools.pairwise(firsts)), num_frames]
    return [
        _ModelSpan(first, min(first + length, num_frames), seams[i], seams[i + 1]) for i, first in enumerate(firsts)
    ]


def _mean_and_spread(wave: Wave, count: int) -> tuple[float, float]:
    """Of the first `count` samples, with the epsilon of wav2vec2's own processor."""
    total = squares = 0.0
    for first in range(0, count, _BLOCK_SAMPLES):
        block = np.asarray(wave[first : min(count, first + _BLOCK_SAMPLES)], np.float64)
        if not np.isfinite(block).all():
            raise MediaError("the sound holds samples that are not finite; repair or replace the audio")
        total, squares = total + float(block.sum()), squares + float(np.square(block).sum())
    mean = total / max(1, count)
    return mean, math.sqrt(max(0.0, squares / max(1, count) - mean**2) + 1e-7)


class Wav2VecEncoder:
    takes: Literal["audio"] = "audio"
    rate = 16_000
    timing: Timing = PerFrame()

    def __init__(self, settings: Wav2VecSettings, device: str = "auto") -> None:
        self.settings, self.device = settings, device

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        checkpoint = locate(self.settings, WAV2VEC)
        if checkpoint.config.get("model_type") != "wav2vec2" or checkpoint.config.get("add_adapter"):
            raise ModelError(
                f"model {checkpoint.name!r} is not a plain wav2vec2 model with its config.json; name a repository or "
                "folder such as facebook/wav2vec2-base-960h"
            )
        return checkpoint

    def provenance(self) -> dict[str, Any]:
        settings = self.settings.model_dump(include={"span_seconds", "overlap_seconds"}) | {"rate": self.rate}
        model = self._checkpoint.identity()
        return {"kind": "wav2vec", "model": model, "settings": settings, "dtype": self.settings.dtype}

    def estimate_bytes(self, num_frames: int, fps: Fraction, size: tuple[int, int]) -> int:
        config = self._checkpoint.config
        width = (config.get("num_hidden_layers", 12) + 2) * config.get("hidden_size", 768)
        return num_frames * width * numpy_dtype(self.settings.dtype).itemsize

    def encode(self, wave: Wave, num_frames: int, fps: Fraction, squeeze: bool = False) -> Iterator[np.ndarray]:
        """Blocks of `[t, D]`, `num_frames` rows in all, from 16 kHz sound normalised as a whole, then padded.

        Sound past the last frame is not heard, unless `squeeze` spreads all of it evenly over the rows.
        """
        if fps > _MAX_FPS:
            raise MediaError(
                f"wav2vec makes one row per frame, and this clip has {fps} a second (the limit is {_MAX_FPS}); "
                "give the recipe an fps such as 25 or 50"
            )
        if num_frames < 1:
            raise MediaError("the clip has no frames to encode")
        per_frame = self.rate / Fraction(fps)
        if squeeze:
            per_frame = max(per_frame, Fraction(len(wave), num_frames))
        heard = min(len(wave), math.floor(num_frames * per_frame))
        mean, spread = _mean_and_spread(wave, heard)
        length = max(1, round(self.settings.span_seconds * fps))
        for span in _spans(num_frames, length, min(length // 2, round(self.settings.overlap_seconds * fps))):
            first, stop = math.floor(span.first * per_frame), math.floor(span.stop * per_frame)
            samples = np.zeros(stop - first, np.float32)
            if first < heard:
                samples[: heard - first] = (np.asarray(wave[first : min(stop, heard)], np.float64) - mean) / spread
            yield as_stored(self._embed(samples, span), self.settings.dtype)

    def load(self) -> None:
        self._model()

    def _model(self) -> Model:
        return shared_model(self._checkpoint.identity()["weights"], self._checkpoint.name, self.device, self._load)

    def _load(self, device: str) -> Any:
        folder, own = self._checkpoint.download().parent, ("encoder.", "feature_", "wav2vec2.encoder.")
        return load_pretrained("transformers", "Wav2Vec2Model", self._checkpoint.name, folder, own).to(device)

    def _embed(self, samples: np.ndarray, span: _ModelSpan) -> np.ndarray:
        model = self._model()
        import torch
        from torch.nn.functional import interpolate

        from latentstore.encoders.wav2vec_cnn import features, reach

        with model.call("lower the stream's span_seconds, or use fewer --workers") as module:
            sound = torch.from_numpy(samples).to(model.device)
            steps = interpolate(features(module, sound), size=span.stop - span.first, mode="linear", align_corners=True)
            # The stock model does the rest. Its own CNN gets one step of silence, and the hook puts ours in its place.
            with module.feature_extractor.register_forward_hook(lambda *_: steps):
                silence = sound.new_zeros(1, reach(module.config)[0])
                output = module(silence, output_hidden_states=True, return_dict=True)
            # Releases of transformers differ on whether the last hidden state has had the large models' final norm.
            states = (output.last_hidden_state, *output.hidden_states[:-1], output.last_hidden_state)
            kept = slice(span.keep_first - span.first, span.keep_stop - span.first)
            return torch.cat([state[0, kept] for state in states], dim=-1).cpu().numpy()
