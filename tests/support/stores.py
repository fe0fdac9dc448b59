"""Small stores whose values say where they belong, and ways to compare and damage them."""

from pathlib import Path

import ml_dtypes
import numpy as np

import latentstore as ls

BF16 = np.dtype(ml_dtypes.bfloat16)


def same_bits(actual, expected):
    expected = np.asarray(expected)
    return (actual.dtype, actual.shape) == (expected.dtype, expected.shape) and actual.tobytes() == expected.tobytes()


def random_bits(rng, shape, dtype):
    """Every bit pattern, so also NaNs, infinities and -0.0."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    return rng.integers(0, 256, int(np.prod(shape)) * dtype.itemsize, np.uint8).view(dtype).reshape(shape)


def talking_clip(seed, frames=41, **options):
    """The streams of a typical clip at 25 fps, with random values."""
    rng = np.random.default_rng(seed)
    latents = 1 + (frames - 1) // 4
    text = np.zeros((16, 8), np.float32)
    text[:5] = rng.normal(size=(5, 8))
    return {
        "audio_emb": ls.Stream(rng.normal(size=(frames, 300)).astype(np.float32), **options),
        "latents": ls.Stream(
            rng.normal(size=(latents, 4, 8, 8)).astype(BF16),
            ls.Causal(4),
            heads=rng.normal(size=(latents, 4, 8, 8)).astype(BF16),
            **options,
        ),
        "audio": ls.Stream(rng.normal(size=frames * 640).astype(np.float32) / 10, ls.Rate(16_000), **options),
        "text_emb": ls.Stream(text, ls.Static()),
    }


def write_rows(url, ids, value=0, storage_options=None, **add):
    """One commit of clips with one stream, `x`, of four frames that all hold `value`."""
    with ls.Writer(url, storage_options=storage_options) as writer:
        for clip_id in ids:
            writer.add(clip_id, {"x": np.full((4, 2), value, np.int32)}, fps=25, **add)


def shard_file(clip, stream):
    """The first shard of a stream in a local store."""
    return min(path for path in (Path(clip.url(stream)) / "c").rglob("*") if path.is_file())


def flip_byte(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x10
    path.write_bytes(data)
