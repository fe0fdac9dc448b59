"""The hints that are computed from the video: edge, vis and upscale. Frames are uint8 `[T, H, W, 3]`.

Each is a value that holds one sample's settings. Its defaults are the fixed ones, and `drawn` gives random ones.
"""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np

from latentstore.layouts.cosmos.sizes import Size, aspect_label, fitted, resized, size_of, target_size
from latentstore.training.draws import Draws


@dataclass(frozen=True)
class Edge:
    low: int = 100
    high: int = 200

    @classmethod
    def drawn(cls, rng: Draws) -> Edge:
        low = _between(rng, 20, 99)
        return cls(low, low + _between(rng, 50, 149))

    def control(self, frames: np.ndarray) -> np.ndarray:
        edges = np.stack([cv2.Canny(frame, self.low, self.high) for frame in _within_720(frames)])
        return np.repeat(edges[..., None], 3, axis=3)


@dataclass(frozen=True)
class Vis:
    shrink: int = 1
    bilateral: tuple[int, int, int, int] | None = (30, 150, 100, 1)  # diameter, colour sigma, space sigma, passes
    gaussian: tuple[int, float] | None = None  # kernel, sigma
    down: int = 10

    @classmethod
    def drawn(cls, rng: Draws) -> Vis:
        bilateral = _between(rng, 15, 49), _between(rng, 100, 299), _between(rng, 50, 149), _between(rng, 1, 3)
        gaussian = _between(rng, 21, 29) | 1, 10.5 + 4 * rng.random()
        tenth = rng.below(10)  # five for bilateral, two for both, three for Gaussian
        shrink, down = _between(rng, 1, 4), _between(rng, 4, 17)
        return cls(shrink, bilateral if tenth < 7 else None, gaussian if tenth >= 5 else None, down)

    def control(self, frames: np.ndarray) -> np.ndarray:
        blurred = np.stack([self._blurred(frame) for frame in _within_720(frames)])
        size = size_of(blurred)
        return resized(resized(blurred, _divided(size, self.down)), size)

    def _blurred(self, frame: np.ndarray) -> np.ndarray:
        size = frame.shape[0], frame.shape[1]
        frame = cv2.resize(frame, _divided(size, self.shrink)[::-1], interpolation=cv2.INTER_AREA)
        if self.bilateral:
            *settings, passes = self.bilateral
            for _ in range(passes):
                frame = cv2.bilateralFilter(frame, *settings)
        if self.gaussian:
            kernel, sigma = self.gaussian
            frame = cv2.GaussianBlur(frame, (kernel, kernel), sigma)
        return cv2.resize(frame, size[::-1], interpolation=cv2.INTER_LINEAR)


@dataclass(frozen=True)
class Upscale:
    down: int = 3
    place: tuple[float, float] | None = None  # the crop's top and left, in [0, 1) of their ranges; None is the centre

    @classmethod
    def drawn(cls, rng: Draws) -> Upscale:
        return cls((6, 6, 6, 3, 3, 3, 3, 3, 2, 2)[rng.below(10)], (rng.random(), rng.random()))

    def crop(self, frames: np.ndarray) -> np.ndarray:
        """The "720" size, or on an axis that is shorter, all of it."""
        size = size_of(frames)
        height, width = np.minimum(size, _size_720(size))
        spare = size[0] - height, size[1] - width
        if self.place is None:
            top, left = spare[0] // 2, spare[1] // 2
        else:
            top, left = (int(share * (room + 1)) for share, room in zip(self.place, spare, strict=True))
        return frames[:, top : top + height, left : left + width]

    def control(self, crop: np.ndarray) -> np.ndarray:
        return resized(resized(crop, _divided(size_of(crop), self.down)), size_of(crop), "bilinear")


def _between(rng: Draws, low: int, high: int) -> int:
    return low + rng.below(high - low + 1)


def _divided(size: Size, factor: int) -> Size:
    return max(1, size[0] // factor), max(1, size[1] // factor)


def _size_720(size: Size) -> Size:
    return target_size("720", aspect_label(size))


def _within_720(frames: np.ndarray) -> list[np.ndarray]:
    size = size_of(frames)
    smaller = fitted(size, _size_720(size))
    if smaller >= size:
        return list(frames)
    return [cv2.resize(frame, smaller[::-1], interpolation=cv2.INTER_AREA) for frame in frames]
