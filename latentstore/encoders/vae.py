"""`kind = "vae"`: frames to latents, as continuous passes or as segments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, partial
from typing import Any, Literal, Protocol

import numpy as np

from latentstore.encoders import dct
from latentstore.encoders.base import EncoderPass, as_stored
from latentstore.encoders.checkpoints import VAE, Checkpoint, locate
from latentstore.encoders.families import FAMILIES, Geometry, recognise
from latentstore.encoders.runs import (
    ConditionRun,
    ContinuousRun,
    Frame,
    PerFrameRun,
    SegmentsRun,
    Starts,
    Window,
    split_frames,
)
from latentstore.encoders.settings import VaeSettings
from latentstore.errors import MediaError, UsageError
from latentstore.format.dtypes import numpy_dtype
from latentstore.timeline import Causal, Segments

# By default one model call takes as many windows as fit these: eight lone frames of 512x512, or one segment of them.
_BATCH_FRAME_PIXELS = 2**21
_BATCH_PIXELS = 2**24
_MAX_BATCH = 16


class Autoencoder(Protocol):
    """Latents are normalised float32 `[t, C, h, w]`."""

    def encode(self, windows: Sequence[Window]) -> np.ndarray:
        """Fresh encodes of windows of equal length, end to end."""

    def advance(self, frames: Window, state: dict[Any, Any]) -> np.ndarray:
        """A pass's next latent, from its first frame or its next `stride`. `state` starts empty."""

    def decode(self, latents: np.ndarray) -> np.ndarray:
        """uint8 `[T, H, W, 3]`."""


@dataclass(frozen=True)
class _VaeOrigin:
    family: str
    geometry: Geometry
    checkpoint: Checkpoint | None


class VaeEncoder:
    """`with_logvar`, rows have twice the channels: the mean's, and then the log-variance's."""

    takes: Literal["frames"] = "frames"

    def __init__(self, settings: VaeSettings, device: str = "auto", with_logvar: bool = False) -> None:
        self.settings, self.device, self.with_logvar = settings, device, with_logvar

    @property
    def geometry(self) -> Geometry:
        return self._source.geometry

    @cached_property
    def _source(self) -> _VaeOrigin:
        if self.settings.model == "dct":
            source = _VaeOrigin("dct", dct.GEOMETRY, None)
        else:
            checkpoint = locate(self.settings, VAE)
            family, geometry = recognise(checkpoint.name, checkpoint.config, self.settings.family)
            source = _VaeOrigin(family.name, geometry, checkpoint)
        self._check(source)
        return source

    def _check(self, source: _VaeOrigin) -> None:
        """Refuse settings that this VAE cannot honour."""
        settings, geometry = self.settings, source.geometry
        if settings.condition:
            self._check_condition(source)
        if source.family == "kl":
            if settings.mask is not None and not settings.mask_first_frame:
                raise UsageError("mask_first_frame = false needs a video VAE: here any frame can be a window's first")
        elif settings.mode == "segments":
            Segments(settings.length, [0], geometry.stride)
        elif geometry.memory_frames is None:
            cause = "is not causal" if source.family == "ltx" else "normalises across time"
            raise UsageError(
                f"mode = 'continuous' is impossible with {source.family}: this VAE {cause}, so a latent depends on "
                "later frames and a slice of one pass is no window's encoding; use mode = 'segments'"
            )
        else:
            Causal(geometry.stride, settings.phases)

    def _check_condition(self, source: _VaeOrigin) -> None:
        settings, stride = self.settings, source.geometry.stride
        if source.family not in ("wan21", "wan22", "dct"):
            raise UsageError(
                f"condition = 'first_frame' is what Wan's image-to-video models take, and this is a {source.family} "
                "VAE, whose models take the first frame's own latent; read that with first=[STREAM] instead"
            )
        Segments(settings.length, [0], stride)
        grid = Causal(stride, settings.phases).hop
        if settings.mode == "continuous" and settings.hop and settings.hop % grid:
            raise UsageError(
                f"hop = {settings.hop} would put conditions where continuous latents have no start; use a multiple of "
                f"{grid}, or set mode = 'segments'"
            )

    @property
    def starts(self) -> Starts:
        """Where the stream's windows begin."""
        settings = self.settings
        if self._mode != "continuous":
            return Starts(self._hop, settings.length) if self._mode == "segments" else Starts(1)
        stride, grid = self.geometry.stride, Causal(self.geometry.stride, settings.phases).hop
        if settings.condition:
            return Starts(settings.hop or max(grid, settings.length - 1), settings.length, grid)
        return Starts(grid, 1, grid, None if settings.heads else stride)

    @property
    def _mode(self) -> str:
        return "per_frame" if self._source.family == "kl" else self.settings.mode

    @property
    def _hop(self) -> int:
        return self.settings.hop or self.settings.length

    @cached_property
    def _identity(self) -> dict[str, Any]:
        checkpoint = self._source.checkpoint
        return checkpoint.identity(FAMILIES[self._source.family].defaults) if checkpoint else dct.IDENTITY

    def provenance(self) -> dict[str, Any]:
        given, source, memory = self.settings, self._source, self.geometry.memory_frames
        settings: dict[str, Any] = {"family": source.family, "mode": self._mode, "stride": self.geometry.stride}
        exact = "every window equals a fresh encode"
        if given.condition:
            hop, length, grid, _ = self.starts
            settings |= {"condition": given.condition, "length": length, "hop": hop, "grid": grid}
            exact = "every window equals a fresh encode of its first frame followed by zeros"
        elif self._mode == "segments":
            settings |= {"length": given.length, "hop": self._hop}
        elif self._mode == "continuous":
            settings |= {"phases": given.phases, "heads": given.heads, "memory_frames": memory}
            if memory and given.heads:
                exact = (
                    "a window's first latent equals a fresh encode, as do whole windows at the start of a pass; "
                    f"other latents saw up to {memory} earlier frames"
                )
        if source.checkpoint:
            settings["precision"] = given.precision
        if given.mask is not None:
            settings |= {"masked": True, "mask_first_frame": given.mask_first_frame}
        record = {"kind": "vae", "model": dict(self._identity), "settings": settings, "dtype": given.dtype}
        return record | {"exact": exact} | ({} if source.checkpoint else {"note": dct.NOTE})

    def estimate_bytes(self, num_frames: int, fps: Fraction, size: tuple[int, int]) -> int:
        settings, geometry = self.settings, self.geometry
        rows = num_frames
        if settings.condition or self._mode == "segments":
            length = min(settings.length, num_frames) if settings.condition else settings.length
            rows = len(self.starts.of(num_frames)) * (1 + (length - 1) // geometry.stride)
        elif self._mode == "continuous":
            rows = sum(Causal(geometry.stride, settings.phases).rows(num_frames, fps, settings.heads).values())
        values = geometry.channels * (size[0] // geometry.scale) * (size[1] // geometry.scale)
        return rows * values * numpy_dtype(settings.dtype).itemsize

    def load(self) -> None:
        self._autoencoder()

    def start(self, fps: Fraction) -> EncoderPass:
        settings, geometry = self.settings, self.geometry
        if settings.condition:
            return ConditionRun(self._encode, partial(self._batch_size, settings.length), self.starts, geometry.stride)
        if self._mode == "segments":
            batch_size, causal = partial(self._batch_size, settings.length), geometry.memory_frames is not None
            return SegmentsRun(self._encode, batch_size, settings.length, self._hop, geometry.stride, causal)
        if self._mode == "per_frame":
            return PerFrameRun(self._encode, partial(self._batch_size, 1))
        timing = Causal(geometry.stride, settings.phases)
        return ContinuousRun(self._encode, partial(self._batch_size, 1), self._advance, timing, settings.heads)

    def encode_window(self, frames: np.ndarray, keep: np.ndarray | None = None) -> np.ndarray:
        """A fresh encode of uint8 `[1 + stride*k, H, W, 3]`, as `[1 + k, C, h, w]` in the stored dtype."""
        window = split_frames(frames, keep)
        Segments(len(window), [0], self.geometry.stride)  # The VAEs would drop the odd frames without a word.
        if self._mode != "per_frame":
            self._check_size(frames.shape[1:3])
            return self._encode([window])
        run = self.start(Fraction(1))
        return np.concatenate([rows.values for rows in run.push(frames, keep) + run.finish()])

    def decode(self, latents: np.ndarray) -> np.ndarray:
        """One window's latents `[t, C, h, w]` as uint8 `[1 + stride*(t - 1), H, W, 3]`."""
        if latents.ndim != 4 or latents.shape[1] != self.geometry.channels or not latents.size:
            raise UsageError(f"latents are {list(latents.shape)}; this VAE decodes [t, {self.geometry.channels}, h, w]")
        return self._autoencoder().decode(latents.astype(np.float32))

    def _autoencoder(self) -> Autoencoder:
        source = self._source
        if source.checkpoint is None:
            return dct.Dct()
        from latentstore.encoders.autoencoders import shared_vae

        family, digest = FAMILIES[source.family], self._identity["weights"]
        vae = shared_vae(source.checkpoint, digest, family, source.geometry, self.settings.precision, self.device)
        return replace(vae, with_logvar=self.with_logvar)

    def _check_size(self, size: tuple[int, ...]) -> None:
        scale = self.geometry.scale
        if any(side % scale or not side for side in size):
            below = [max(scale, side // scale * scale) for side in size]
            above = [max(scale, -(-side // scale) * scale) for side in size]
            nearest = f"{below}" if below == above else f"{below} or {above}"
            raise MediaError(
                f"frames of {list(size)} (height, width) do not fit {self._identity['name']!r}, which takes multiples "
                f"of {scale}; set size = {nearest} in the recipe"
            )

    def _batch_size(self, length: int, size: tuple[int, int]) -> int:
        self._check_size(size)
        fitting = min(_BATCH_FRAME_PIXELS, _BATCH_PIXELS // length) // (size[0] * size[1])
        return self.settings.batch or max(1, min(_MAX_BATCH, fitting))

    def _opening(self, window: Window) -> Window:
        return window if self.settings.mask_first_frame else [Frame(window[0].pixels, None), *window[1:]]

    def _encode(self, windows: Sequence[Window]) -> np.ndarray:
        return as_stored(self._autoencoder().encode([self._opening(w) for w in windows]), self.settings.dtype)

    def _advance(self, frames: Window, state: dict[Any, Any]) -> np.ndarray:
        frames = self._opening(frames) if len(frames) == 1 else frames
        return as_stored(self._autoencoder().advance(frames, state), self.settings.dtype)
