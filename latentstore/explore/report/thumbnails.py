"""One small picture of a clip, for about one chunk of each stream in it."""

from __future__ import annotations

import io
from collections.abc import Mapping

import numpy as np
from PIL import Image

from latentstore.explore.panels import has_pictures, make_panels
from latentstore.explore.tracks import envelope, read_sound
from latentstore.explore.window import ShownWindow
from latentstore.store.clip import Clip
from latentstore.store.internals import find_record
from latentstore.timeline import MAIN

HEIGHT, WIDEST = 96, 172
_PREFERENCE = ("frames", "latents", "labels", "map", "mask", "waveform")
_SOUND_SECONDS = 2


def thumbnail(clip: Clip, roles: Mapping[str, str]) -> bytes | None:
    """A JPEG from the middle of the clip: a frame, or else a latent, or else a stretch of sound."""
    for name in (name for wanted in _PREFERENCE for name, role in roles.items() if role == wanted):
        record, middle = find_record(clip, name), clip.valid_frames // 2
        if record is not None and has_pictures(record):
            if record.spec.lossy:
                middle -= middle % record.arrays[MAIN].chunk_rows  # The first frame of a chunk decodes alone.
            elif firsts := record.spec.timing.first_frames:
                middle = firsts[len(firsts) // 2]
            [panel] = make_panels(ShownWindow(clip, middle, 1), [record], {})
            width = max(1, min(WIDEST, round(HEIGHT * panel.aspect)))
            return _jpeg(panel.draw([middle], (max(1, min(HEIGHT, round(width / panel.aspect))), width))[0])
        if record is not None and roles[name] == "waveform" and record.spec.timing.hz:
            length = max(1, min(clip.num_frames, int(_SOUND_SECONDS * clip.fps)))
            samples = read_sound(ShownWindow(clip, (clip.num_frames - length) // 2, length), record).samples
            return _jpeg(_wave(samples)) if len(samples) else None
    return None


def _wave(samples: np.ndarray) -> np.ndarray:
    _, low, high = envelope(samples, WIDEST)
    reach = max(float(np.abs(samples).max()), 0.01)
    levels = np.linspace(1.1 * reach, -1.1 * reach, HEIGHT)[:, None]
    inside = (low - reach / 80 <= levels) & (levels <= high + reach / 80)
    return np.where(inside[..., None], (47, 111, 179), (240, 243, 247)).astype(np.uint8)


def _jpeg(picture: np.ndarray) -> bytes:
    Image.fromarray(picture).save(file := io.BytesIO(), "jpeg", quality=80, optimize=True)
    return file.getvalue()
