"""Clips of every timing, whose values say where they belong."""

import numpy as np

import latentstore as ls
from tests.support.clips import numbered_frames, pulses
from tests.support.stores import BF16

FRAMES = 101
PULSE_FRAME = 50
AWKWARD = '<img src=x onerror="document.title=1"></script></td>&amp; $\\nope{$ \x1b[2J\u202e 漢字 😀'


def stamped(last_frames, kind=0):
    """Latents whose channel 0 is the last frame that each covers, and channel 1 is `kind`."""
    values = np.random.default_rng(kind).normal(size=(len(last_frames), 4, 8, 8))
    values[:, 0], values[:, 1] = np.reshape(last_frames, (-1, 1, 1)), kind
    return values.astype(BF16)


def talk():
    masks = np.ones((FRAMES, 64, 64), np.uint8)
    masks[:, 40:60, 16:48] = 0
    text = np.zeros((16, 8), np.float32)
    text[:5] = 1 + np.arange(40).reshape(5, 8)
    raw = {"compress": False}
    return {
        "frames": ls.Stream(numbered_frames(range(FRAMES)), chunk_rows=4, **raw),
        "masks": ls.Stream(masks, attrs={"ones": "keep"}, chunk_rows=4, **raw),
        "audio": ls.Stream(pulses([PULSE_FRAME], FRAMES).astype(np.float32), ls.Rate(16_000), **raw),
        "audio_emb": ls.Stream(np.random.default_rng(0).normal(size=(FRAMES, 300)).astype(np.float32), **raw),
        "latents": ls.Stream(
            stamped(range(0, FRAMES, 4)),
            ls.Causal(4),
            heads=stamped(range(0, FRAMES, 4), 1),
            provenance={"model": {"name": "someone/vae", "weights": "abc"}, "settings": {"heads": True}},
            chunk_rows=2,
            **raw,
        ),
        "text_emb": ls.Stream(text, ls.Static()),
    }


def timings():
    """No pixels, and every other timing."""
    starts = (0, 12, 60)
    return {
        "phased": ls.Stream(
            [stamped(range(phase, FRAMES, 4), 2 + phase) for phase in range(4)],
            ls.Causal(4, phases=4),
            heads=stamped(range(FRAMES), 1),
        ),
        "headless": ls.Stream(stamped(range(0, FRAMES, 4)), ls.Causal(4)),
        "segments": ls.Stream(
            [stamped(range(start, start + 17, 4), start) for start in starts], ls.Segments(17, starts, 4, True)
        ),
        "boxes": ls.Stream([np.full((frame % 3, 4), frame, np.float32) for frame in range(FRAMES)], ls.Ragged()),
        "mel": ls.Stream(np.random.default_rng(1).random((FRAMES * 4, 40), np.float32), ls.Rate(100)),
        "time": np.arange(FRAMES, dtype=np.float32),
        "labels": (np.indices((FRAMES, 16, 16)).sum(0) // 6 % 5).astype(np.uint8),
        "depth": np.indices((FRAMES, 16, 16)).sum(0).astype(np.float16),
        "lip_mask": ls.Stream(np.eye(8, dtype=np.uint8), ls.Static()),
    }


def write_samples(url, storage_options=None, only=None):
    wave = np.sin(np.arange(80_000, dtype=np.float32) / 9) * np.linspace(0, 0.5, 80_000, dtype=np.float32)
    broken = {"frames": ls.Stream(numbered_frames([0], (33, 47))), "audio_emb": np.full((1, 300), np.nan, np.float32)}
    clips = {
        "talk": (talk(), 25, {"caption": "A person talks.", "sync_c": 8.5}),
        "timings": (timings(), 25, {}),
        "sound": ({"audio": ls.Stream(wave, ls.Rate(16_000))}, 16_000, {}),
        AWKWARD: (broken, "30000/1001", {"caption": AWKWARD, AWKWARD: AWKWARD}),
    }
    with ls.Writer(url, storage_options=storage_options) as writer:
        for clip_id, (streams, fps, meta) in clips.items():
            if only in (None, clip_id):
                writer.add(clip_id, streams, fps=fps, meta=meta)
