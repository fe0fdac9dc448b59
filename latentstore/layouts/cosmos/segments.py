"""The seg hint: a window's objects as colours, and as COCO RLEs."""

from __future__ import annotations

import colorsys
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from latentstore.layouts.cosmos import rle
from latentstore.layouts.cosmos.sizes import Size
from latentstore.training.draws import Draws

MOST_OBJECTS = 100

Colour = tuple[int, int, int]


def all_objects(count: int) -> dict[int, Colour]:
    """Every object, in colours that depend on nothing but its number."""
    return {number: _colour(Draws(number)) for number in range(count)}


def drawn_objects(count: int, rng: Draws) -> dict[int, Colour]:
    """A random number of objects, in random order and colours."""
    left = list(range(count))
    chosen = [left.pop(rng.below(len(left))) for _ in range(rng.below(min(count, MOST_OBJECTS) + 1))]
    return {number: _colour(rng) for number in chosen}


def _colour(rng: Draws) -> Colour:
    """Never so dark as to pass for the background."""
    red, green, blue = colorsys.hsv_to_rgb(rng.random(), 0.1 + 0.9 * rng.random(), 0.2 + 0.8 * rng.random())
    return int(255 * red), int(255 * green), int(255 * blue)


@dataclass(frozen=True)
class Runs:
    """A window of the seg stream: `[runs, 3]`, each frame's offsets into them, and the size of the masks."""

    rows: np.ndarray
    offsets: np.ndarray
    size: Size

    def painted(self, colours: dict[int, Colour]) -> np.ndarray:
        """uint8 `[T, H, W, 3]`. Objects that are larger over the window go first, so that small ones show on them."""
        objects = self.rows[:, 0]
        areas = np.bincount(objects, self.rows[:, 2], max(colours, default=0) + 1)
        order = sorted(colours, key=lambda number: -areas[number])
        palette = np.array([(0, 0, 0), *(colours[number] for number in order)], np.uint8)
        layer_of = np.zeros(len(areas), np.int32)
        layer_of[order] = np.arange(1, len(order) + 1)
        frames = np.empty((len(self.offsets) - 1, *self.size, 3), np.uint8)
        for frame, (first, stop) in zip(frames, itertools.pairwise(self.offsets), strict=True):
            runs = np.column_stack([layer_of[objects[first:stop]], self.rows[first:stop, 1:]])
            runs = runs[runs[:, 0] > 0]
            layers = np.zeros(frame.size // 3, np.min_scalar_type(len(order)))
            for layer, pixel, length in runs[np.argsort(runs[:, 0])].tolist():
                layers[pixel : pixel + length] = layer
            palette.take(layers.reshape(self.size), axis=0, out=frame, mode="clip")
        return frames

    def objects(self, phrases: Sequence[str]) -> list[dict[str, Any]]:
        """Those that show in the window, in the form of the pickle, with masks of just these frames."""
        count, pixels = len(self.offsets) - 1, self.size[0] * self.size[1]
        starts = np.repeat(np.arange(count) * pixels, np.diff(self.offsets)) + self.rows[:, 1]
        found = []
        for number in np.unique(self.rows[:, 0]).tolist():
            own = self.rows[:, 0] == number
            counts = rle.encode_counts(rle.counts_of(starts[own], self.rows[own, 2], count * pixels))
            mask = {"data": {"size": [count * pixels, 1], "counts": counts}, "mask_shape": (count, *self.size)}
            found.append({"phrase": phrases[number], "segmentation_mask_rle": mask})
        return found
