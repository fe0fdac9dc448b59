"""How far the windows of a continuous pass are from fresh encodes of the same frames."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from latentstore.encoders.vae import VaeEncoder
from latentstore.errors import ModelError, UsageError
from latentstore.ingestion.kinds.frames import FramesStream
from latentstore.ingestion.kinds.masks import MasksStream
from latentstore.ingestion.kinds.vae import VaeStream
from latentstore.ingestion.recipe import Recipe
from latentstore.store.clip import Clip
from latentstore.store.internals import catalog_of, clip_at
from latentstore.store.store import Store
from latentstore.timeline import MAIN

_CLIPS_TRIED = 10_000


@dataclass(frozen=True)
class Drift:
    """Errors `[windows, latents]`: the norm of a latent's difference from the fresh one, over the fresh one's norm."""

    stream: str
    history: np.ndarray  # of a pass over the same pixels as the fresh encode: the effect of the mode alone
    stored: np.ndarray  # of the stored latents, which were encoded before the frames were compressed
    lossless: bool  # whether the frames are, so that the two agree


def measure_drift(
    store: Store, stream: str | None, length: int, windows: int, seed: int, model: str | None, device: str
) -> Drift:
    """Sample windows that do not begin a pass; those are exact. `model` says where the weights are now."""
    if (remembered := catalog_of(store).version.recipe) is None:
        raise UsageError(f"{store.url} was not made by `ingest`, so its VAE is unknown; drift needs one that was")
    recipe = Recipe.from_json(remembered)
    name, latents, frames = _streams(store, recipe, stream)
    encoder = VaeEncoder(
        latents.settings().model_copy(update={"model": model, "revision": None} if model else {}), device
    )
    stored_by, found = store.streams[name], encoder.provenance()
    if (found["model"].get("weights"), found["settings"]) != (stored_by["model"].get("weights"), stored_by["settings"]):
        raise ModelError(
            f"{found['model']['name']!r} is not the VAE that made stream {name!r} ({stored_by['model']['name']}); "
            "pass --model with the same weights"
        )
    needed = [name, frames, *([latents.mask] if latents.mask else [])]
    errors = []
    for clip, start in _sample(store, needed, length, windows, random.Random(seed)):
        timing = clip.streams[name].timing
        # A latent sees only so far back, so a pass that begins there gives what one from the clip's start would.
        before = min(start // timing.stride, found["settings"]["memory_frames"] // timing.stride + 2)
        lead = before * timing.stride
        pixels = clip.read(start - lead, lead + length, needed[1:])
        keep = _keep(clip, latents.mask, pixels)
        fresh = encoder.encode_window(pixels[frames][lead:], keep if keep is None or keep.ndim == 2 else keep[lead:])
        run = encoder.start(clip.fps)
        rows = [*run.push(pixels[frames], keep), *run.finish()]
        passed = np.concatenate([values for part, values in rows if part == MAIN])[before:]
        passed[0] = fresh[0]  # Its head.
        errors.append([_relative_errors(values, fresh) for values in (passed, clip.read(start, length, name)[name])])
    history, stored = np.moveaxis(np.array(errors), 1, 0)
    return Drift(name, history, stored, store.streams[frames]["settings"]["codec"] == "lossless")


def _streams(store: Store, recipe: Recipe, wanted: str | None) -> tuple[str, VaeStream, str]:
    held = {name: stream for name, stream in recipe.streams.items() if name in store.streams}

    def is_plain(stream: VaeStream) -> bool:
        """Whether it is the mean for the frames and masks as they are stored."""
        mask = recipe.streams.get(stream.mask or "")
        plain_mask = mask is None or isinstance(mask, MasksStream)
        return plain_mask and not (stream.flip or stream.logvar) and stream.framed(recipe).sizes == recipe.sizes

    continuous = {
        name: stream
        for name, stream in held.items()
        if isinstance(stream, VaeStream) and store.streams[name]["settings"].get("heads") and is_plain(stream)
    }
    name = wanted or next(iter(continuous), None)
    if name is None or name not in continuous:
        others = "only those can drift, since segments are exact"
        if name in held and isinstance(asked := held[name], VaeStream) and not is_plain(asked):
            others = "drift is measured on latents without flip, logvar, a size of their own or a custom mask"
        if continuous:
            others = f"choose one of {', '.join(continuous)}"
        raise UsageError(
            f"{store.url} has no continuous latents with heads{f' named {name!r}' if name else ''}; {others}"
        )
    frames = next((name for name, stream in held.items() if isinstance(stream, FramesStream) and not stream.flip), None)
    if frames is None:
        raise UsageError(f"{store.url} holds no frames to encode again; ingest a few clips with a frames stream")
    return name, continuous[name], frames


def _sample(
    store: Store, streams: list[str], length: int, windows: int, rng: random.Random
) -> Iterator[tuple[Clip, int]]:
    usable: list[tuple[Clip, list[int]]] = []
    for position in rng.sample(range(len(store)), min(len(store), _CLIPS_TRIED)):
        clip = clip_at(store, position)
        if all(name in clip.streams for name in streams):
            stride = clip.streams[streams[0]].timing.stride
            if starts := [start for start in clip.starts(length, streams) if start >= stride]:
                usable.append((clip, rng.sample(starts, len(starts))))
        if len(usable) == windows:
            break
    if not usable:
        raise UsageError(f"no clip has a window of {length} frames after its start; pass a shorter --length of 1 + 4k")
    rounds = [(clip, starts[turn]) for turn in range(windows) for clip, starts in usable if turn < len(starts)]
    yield from rounds[:windows]


def _keep(clip: Clip, mask: str | None, window: dict[str, np.ndarray]) -> np.ndarray | None:
    if mask is None:
        return None
    return window[mask] if clip.streams[mask].attrs["ones"] == "keep" else 1 - window[mask]


def _relative_errors(values: np.ndarray, fresh: np.ndarray) -> np.ndarray:
    ours, theirs = (array.astype(np.float64).reshape(len(array), -1) for array in (values, fresh))
    return np.linalg.norm(ours - theirs, axis=1) / np.maximum(np.linalg.norm(theirs, axis=1), 1e-30)
