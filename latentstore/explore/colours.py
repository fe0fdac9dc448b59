"""From numbers to uint8 RGB pictures."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from PIL import Image

MASK_COLOURS = ((255, 40, 160), (0, 200, 255), (255, 214, 0), (118, 255, 3))
# The first component is brightness and the next two are hues, which the eye reads far better than three primaries.
_COMPONENT_RGB = np.array([[0.42, 0.42, 0.42], [0.26, -0.04, -0.26], [-0.14, 0.2, -0.14]], np.float32)
_FIT_SAMPLES = 20_000


def finite(values: np.ndarray) -> np.ndarray:
    """float32 that is safe to square, with 0 for NaN and infinity."""
    with np.errstate(all="ignore"):
        return np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0).clip(-1e15, 1e15)


def not_finite_note(values: np.ndarray) -> str:
    """The end of a label, so that what `finite` hides is not taken for real zeros."""
    return "" if np.isfinite(values).all() else "; HAS NaN OR INFINITY, drawn as 0"


def principal_axes(centred: np.ndarray, count: int) -> np.ndarray:
    """`[count, D]` for samples `[n, D]`, each with its largest entry positive; zeros past the samples' rank."""
    samples = centred.astype(np.float64)
    wide = samples.shape[1] > len(samples)  # 81 rows of 10752: the small Gram matrix has the same spectrum
    power, vectors = np.linalg.eigh(samples @ samples.T if wide else samples.T @ samples)
    vectors = vectors[:, power > power[-1] * 1e-10][:, ::-1][:, :count].T
    axes = np.zeros((count, samples.shape[1]), np.float32)
    for axis, vector in zip(axes, vectors @ samples if wide else vectors, strict=False):
        axis[:] = vector / np.linalg.norm(vector) * np.sign(vector[np.abs(vector).argmax()])
    return axes


@dataclass(frozen=True, eq=False)
class Palette:
    """Three principal components of the channels, as colour."""

    mean: np.ndarray  # [C]
    to_rgb: np.ndarray  # [C, 3]

    @classmethod
    def fit(cls, latents: np.ndarray) -> Palette:
        """`latents` is `[n, h, w, C]`."""
        samples = latents.reshape(-1, latents.shape[-1])
        samples = finite(samples[:: len(samples) // _FIT_SAMPLES | 1])
        mean = samples.mean(axis=0)
        axes = principal_axes(samples - mean, 3)
        reach = np.percentile(np.abs((samples - mean) @ axes.T), 98, axis=0)
        return cls(mean, (axes.T / np.maximum(reach, max(reach.max() / 8, 1e-12))) @ _COMPONENT_RGB)

    def paint(self, latents: np.ndarray) -> np.ndarray:
        return ((0.5 + (finite(latents) - self.mean) @ self.to_rgb).clip(0, 1) * 255).astype(np.uint8)


def paint_labels(labels: np.ndarray) -> np.ndarray:
    """Class 0 is dark, and every other class keeps its colour from frame to frame."""
    from matplotlib import colormaps

    order = np.arange(20).reshape(10, 2).T.ravel()
    colours = colormaps["tab20"](order, bytes=True)[:, :3][(labels.astype(np.int64) - 1) % 20]
    return np.where(labels[..., None] == 0, np.uint8(32), colours)


def paint_map(values: np.ndarray, low: float, high: float) -> np.ndarray:
    from matplotlib import colormaps

    return colormaps["viridis"]((finite(values) - low) / (high - low or 1), bytes=True)[..., :3]


def resized(picture: np.ndarray, size: tuple[int, int], smooth: bool = True) -> np.ndarray:
    """`size` is (height, width)."""
    method = Image.Resampling.BICUBIC if smooth else Image.Resampling.NEAREST
    return np.array(Image.fromarray(np.ascontiguousarray(picture)).resize(size[::-1], method))


def overlay(picture: np.ndarray, marked: np.ndarray, colour: tuple[int, int, int], tint: float) -> None:
    """Tint and outline, in place, where the bool `[h, w]` is true. It is stretched over the picture."""
    inside = resized(marked.astype(np.uint8) * 255, (picture.shape[0], picture.shape[1])) > 127
    around = np.pad(inside, 1, mode="edge")
    core = inside & around[:-2, 1:-1] & around[2:, 1:-1] & around[1:-1, :-2] & around[1:-1, 2:]
    picture[core] = picture[core] * (1 - tint) + np.multiply(colour, tint)
    picture[inside & ~core] = colour
