"""Target sizes, and scaling and padding frames to them. Sizes are `(height, width)`; frames uint8 `[T, H, W, 3]`."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np
import torch

Size = tuple[int, int]

_RATIOS = {"1,1": Fraction(1), "4,3": Fraction(4, 3), "3,4": Fraction(3, 4)}
_RATIOS |= {"16,9": Fraction(16, 9), "9,16": Fraction(9, 16)}
# Square, 4:3 and 16:9. The upright ones are these turned over.
RESOLUTIONS: dict[str, tuple[Size, Size, Size]] = {
    "1080": ((1024, 1024), (1056, 1440), (1056, 1920)),
    "720": ((960, 960), (704, 960), (704, 1280)),
    "512": ((512, 512), (512, 640), (384, 640)),
    "480": ((480, 480), (480, 640), (432, 768)),
    "256": ((256, 256), (256, 320), (192, 320)),
}
_PIXELS_AT_ONCE = 1 << 21


def size_of(frames: np.ndarray) -> Size:
    return frames.shape[1], frames.shape[2]


def aspect_label(size: Size) -> str:
    return min(_RATIOS, key=lambda label: abs(_RATIOS[label] - Fraction(size[1], size[0])))


def target_size(resolution: str, label: str) -> Size:
    square, standard, wide = RESOLUTIONS[resolution]
    return {"1,1": square, "4,3": standard, "3,4": standard[::-1], "16,9": wide, "9,16": wide[::-1]}[label]


def fitted(size: Size, target: Size) -> Size:
    """The largest size of this shape inside `target`, its sides rounded half up."""
    scale = min(Fraction(target[0], size[0]), Fraction(target[1], size[1]))
    height, width = (max(1, math.floor(side * scale + Fraction(1, 2))) for side in size)
    return height, width


def resized(frames: np.ndarray, size: Size, mode: str = "bicubic") -> np.ndarray:
    """Antialiased, and through float32 as torchvision does it: torch's own uint8 path rounds between the two axes."""
    if size_of(frames) == size:
        return frames
    result = np.empty((len(frames), *size, 3), np.uint8)
    step = max(1, _PIXELS_AT_ONCE // max(math.prod(size), math.prod(size_of(frames))))
    for at in range(0, len(frames), step):
        some = torch.from_numpy(frames[at : at + step]).permute(0, 3, 1, 2).float()
        some = torch.nn.functional.interpolate(some, size, mode=mode, antialias=True)
        torch.from_numpy(result[at : at + step]).copy_(some.clamp_(0, 255).round_().permute(0, 2, 3, 1))
    return result


def padded(frames: np.ndarray, target: Size) -> np.ndarray:
    size = size_of(frames)
    if size == target:
        return frames
    margins = _margins(size, target)
    reflects = all(after < side for (_, after), side in zip(margins, size, strict=True))
    return np.pad(frames, ((0, 0), *margins, (0, 0)), "reflect" if reflects else "edge")


def padding_mask(size: Size, target: Size) -> torch.Tensor:
    """float32 `[1, H, W]`, 1 on what `padded` adds."""
    return torch.from_numpy(np.pad(np.zeros(size, np.float32), _margins(size, target), constant_values=1))[None]


def _margins(size: Size, target: Size) -> list[tuple[int, int]]:
    return [((whole - side) // 2, (whole - side + 1) // 2) for side, whole in zip(size, target, strict=True)]
