"""`dct`: a block transform with Wan's geometry and no weights, for demos, tests and benchmarks. It is not a VAE.

Each block of 4 frames by 8x8 pixels keeps 16 of its lowest cosine coefficients. A first frame stands for all four.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from latentstore.encoders.families import Geometry
from latentstore.encoders.runs import Frame, Window
from latentstore.encoders.runtime import model_time

GEOMETRY = Geometry(stride=4, scale=8, channels=16, memory_frames=0)
# Stores recognise their encoder by "weights": change it with any change to the values.
IDENTITY = {"name": "dct", "revision": None, "weights": "dct-1"}
NOTE = "dct is a block transform with Wan's geometry, not a VAE; no pretrained model understands these latents"


def _cosines(count: int, size: int) -> np.ndarray:
    """`[count, size]`: orthogonal rows whose mean square is 1."""
    rows = np.cos(np.pi * np.arange(count)[:, None] * (np.arange(size) + 0.5) / size)
    return (rows / np.sqrt((rows**2).mean(axis=1, keepdims=True))).astype(np.float32)


_TIME = _cosines(4, 4)
_DOWN = _cosines(3, 8)
_BRIGHTNESS, *_COLOURS = _cosines(3, 3)
# Along a block's row of 8 RGB pixels: three cosines of brightness, then the mean of each colour difference.
_ACROSS = np.stack([np.kron(row, _BRIGHTNESS) for row in _DOWN] + [np.kron(_DOWN[0], colour) for colour in _COLOURS])
# Each channel's row of _TIME, _DOWN and _ACROSS, and a gain that brings ordinary footage near unit scale.
_CHANNELS = (
    (0, 0, 0, 2), (0, 0, 3, 8), (0, 0, 4, 16), (0, 0, 1, 16),
    (0, 1, 0, 16), (0, 1, 1, 32), (0, 0, 2, 32), (0, 2, 0, 32),
    (0, 1, 2, 64), (0, 2, 1, 64), (0, 2, 2, 64), (1, 0, 0, 32),
    (1, 0, 1, 64), (1, 1, 0, 64), (2, 0, 0, 64), (3, 0, 0, 64),
)  # fmt: skip
_T, _Y, _X, _GAIN = np.array(_CHANNELS).T
_SYNTHESIS = (_TIME[_T] / _GAIN[:, None]).astype(np.float32)
_ANALYSIS = (_TIME[_T] * _GAIN[:, None] / 4).astype(np.float32)


def _in_space(frame: Frame) -> np.ndarray:
    """One frame's coefficients, `[16, h, w]`."""
    height, width, _ = frame.pixels.shape
    pixels = np.subtract(frame.pixels, 127.5, dtype=np.float32)
    if frame.keep is not None:
        pixels[~frame.keep] = 0
    rows = _DOWN @ pixels.reshape(height // 8, 8, width * 3)
    blocks = (rows.reshape(-1, 24) @ _ACROSS.T).reshape(height // 8, 3, width // 8, 5)
    return blocks[:, _Y, :, _X] / np.float32(127.5 * 8 * 24)


def _latent(frames: Window) -> np.ndarray:
    if len(frames) == 1:
        return _in_space(frames[0]) * np.where(_T == 0, _GAIN, 0).astype(np.float32)[:, None, None]
    return np.sum([_in_space(frame) * _ANALYSIS[:, i, None, None] for i, frame in enumerate(frames)], axis=0)


class Dct:
    def encode(self, windows: Sequence[Window]) -> np.ndarray:
        with model_time:
            return np.stack([_latent(w[max(0, i - 3) : i + 1]) for w in windows for i in range(0, len(w), 4)])

    def advance(self, frames: Window, state: dict[Any, Any]) -> np.ndarray:
        with model_time:
            return _latent(frames)[None]

    def decode(self, latents: np.ndarray) -> np.ndarray:
        count, _, height, width = latents.shape
        patterns = np.einsum("ct,cy,cx->ctyx", _SYNTHESIS, _DOWN[_Y], _ACROSS[_X])
        frames = np.empty((count, 4, height, 8, width, 24), np.uint8)
        for latent, out in zip(latents, frames, strict=True):
            pixels = np.tensordot(latent, patterns, (0, 0)).transpose(2, 0, 3, 1, 4)
            out[...] = np.rint(np.clip(pixels + 1, 0, 2) * 127.5)
        return frames.reshape(count * 4, height * 8, width * 8, 3)[3:]
