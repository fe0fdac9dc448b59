"""The keypoint hint: COCO-WholeBody points drawn as OpenPose-134 skeletons."""

from __future__ import annotations

import colorsys
import itertools

import cv2
import numpy as np

from latentstore.layouts.cosmos.sizes import Size

_LEAST_SCORE = 0.6
_RADIUS = 2
_LINE_WIDTH = 4
_FARTHEST = 1 << 14  # pixels; OpenCV's fixed-point drawing overflows far outside the picture

# OpenPose has 18 body points, the neck second; then, as in COCO-WholeBody, 6 of the feet, 68 of the face, 21 a hand.
_NECK = 133
_FROM_WHOLE_BODY = [0, _NECK, 6, 8, 10, 5, 7, 9, 12, 14, 16, 11, 13, 15, 2, 1, 4, 3, *range(17, 133)]
_SHOULDERS = [5, 6]
_WRISTS = (92, 113)
_CHAINS = ((1, 2), (1, 5), (2, 3, 4), (5, 6, 7), (1, 8, 9, 10), (1, 11, 12, 13), (1, 0, 14, 16), (0, 15, 17))
_LIMBS = [limb for chain in _CHAINS for limb in itertools.pairwise(chain)]
_FINGERS = [bone for base in range(1, 21, 4) for bone in itertools.pairwise((0, *range(base, base + 4)))]


def _hues(count: int) -> list[tuple[int, ...]]:
    return [tuple(round(255 * part) for part in colorsys.hsv_to_rgb(at / count, 1, 1)) for at in range(count)]


_LINES = [
    *zip(_LIMBS, _hues(18), strict=False),
    *(((wrist + a, wrist + b), hue) for wrist in _WRISTS for (a, b), hue in zip(_FINGERS, _hues(20), strict=True)),
]
_POINT_COLOURS = [*_hues(18), *[(255, 255, 255)] * 74, *[(0, 0, 255)] * 42]


def draw_skeletons(people: np.ndarray, offsets: np.ndarray, size: Size) -> np.ndarray:
    """uint8 `[T, H, W, 3]`, from `[people, 133, 3]` (x and y in 0..1, and a score) and each frame's offsets."""
    points = people.astype(np.float64)
    shoulders = points[:, _SHOULDERS]
    neck = np.concatenate([shoulders[..., :2].mean(1), shoulders[..., 2:].min(1)], 1)
    points = np.concatenate([points, neck[:, None]], 1)[:, _FROM_WHOLE_BODY]
    shown = ((points[..., 2] >= _LEAST_SCORE) & np.isfinite(points).all(2)).tolist()
    pixels = np.nan_to_num(points[..., :2] * size[::-1]).clip(-_FARTHEST, _FARTHEST).astype(int).tolist()
    frames = np.zeros((len(offsets) - 1, *size, 3), np.uint8)
    for frame, (first, stop) in zip(frames, itertools.pairwise(offsets), strict=True):
        for at, seen in zip(pixels[first:stop], shown[first:stop], strict=True):
            for (a, b), colour in _LINES:
                if seen[a] and seen[b]:
                    cv2.line(frame, at[a], at[b], colour, _LINE_WIDTH)
            for centre, colour in itertools.compress(zip(at, _POINT_COLOURS, strict=True), seen):
                cv2.circle(frame, centre, _RADIUS, colour, cv2.FILLED)
    return frames
