"""Drive an encoder of frames as ingest does, and read windows back as a store does."""

from fractions import Fraction

import numpy as np

from latentstore.encoders.registry import make_encoder
from latentstore.timeline import HEADS

FPS = Fraction(25)


def noise(count, height=16, width=24, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, height, width, 3), np.uint8)


def vae(model, **settings):
    return make_encoder("vae", {"model": str(model), "dtype": "float32", **settings}, "cpu")


def run_clip(encoder, frames, keep=None, step=7):
    """The clip's parts and timing."""
    run, rows = encoder.start(FPS), []
    for at in range(0, len(frames), step):
        rows += run.push(frames[at : at + step], keep if keep is None or keep.ndim == 2 else keep[at : at + step])
    rows += run.finish()
    parts = {part: np.concatenate([r.values for r in rows if r.part == part]) for part in {r.part for r in rows}}
    assert {part: len(values) for part, values in parts.items()} == run.timing.rows(len(frames), FPS, HEADS in parts)
    return parts, run.timing


def window(parts, timing, start, length):
    spans = timing.spans(start, length, FPS, HEADS in parts)
    return np.concatenate([parts[span.part][span.first : span.stop] for span in spans])
