"""HDR (PQ or HLG, in BT.2020) to ordinary 8-bit BT.709, by one fixed curve, so that frames do not flicker."""

from functools import cache

import cv2
import numpy as np

TRANSFERS = {16: "PQ", 18: "HLG"}  # By their numbers in H.273.

_WHITE_NITS = 203  # HDR's reference white (BT.2408).
_HLG_PEAK_NITS = 1000
_KNEE = 0.5  # Light below this share of white is kept as it is.
_LUMINANCE = np.array([[0.2627, 0.6780, 0.0593]], np.float32)
_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32)


def tone_map(signal: np.ndarray, transfer: str, wide_gamut: bool) -> np.ndarray:
    """uint16 RGB `[H, W, 3]` to uint8."""
    light = _to_light(transfer)[signal]
    if transfer == "HLG":
        light *= (cv2.transform(light, _LUMINANCE) ** 0.2 * (_HLG_PEAK_NITS / _WHITE_NITS))[..., None]
    if wide_gamut:
        light = np.maximum(cv2.transform(light, _TO_BT709), 0)
    # One gain for all three channels keeps the hue.
    peak = np.maximum(np.maximum(light[..., 0], light[..., 1]), np.maximum(light[..., 2], _KNEE))
    excess = (peak - _KNEE) / (1 - _KNEE)
    light *= ((_KNEE + (1 - _KNEE) * excess / (1 + excess)) / peak)[..., None]
    return (light ** (1 / 2.4) * 255 + 0.5).astype(np.uint8)


@cache
def _to_light(transfer: str) -> np.ndarray:
    """Each 16-bit code as light: for PQ in units of white, for HLG as scene light from 0 to 1."""
    code = np.linspace(0, 1, 65536)
    if transfer == "HLG":
        light = np.where(code <= 0.5, code**2 / 3, (np.exp((code - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    else:
        root = code ** (1 / 78.84375)
        ratio = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
        light = ratio ** (1 / 0.1593017578125) * (10_000 / _WHITE_NITS)
    return light.astype(np.float32)
