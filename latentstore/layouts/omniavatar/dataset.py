"""OmniAvatar's training sample, from an imported store or from one made by the `omniavatar` recipe."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

import torch

from latentstore.errors import UsageError
from latentstore.layouts.omniavatar import files
from latentstore.layouts.tensor_files import as_tensor
from latentstore.layouts.views import general_keys, general_options, meta_value
from latentstore.store.internals import slot_of
from latentstore.store.store import Store
from latentstore.timeline import Rate, valid_starts
from latentstore.training.dataset import Window, WindowDataset
from latentstore.training.options import Stores
from latentstore.training.reading import Read
from latentstore.training.rule import ASSUMED_MEMORY_FRAMES
from latentstore.training.windows import ClipForm

_SAMPLES_PER_FRAME = files.AUDIO_RATE // files.FPS


class OmniAvatarDataset(WindowDataset):
    """Frames 0 to 80 of each clip, in bfloat16 unless said.

    A sample has `real`, `masked_video` and `ref_sequence`, `[16, 21, 64, 64]`; `audio_emb`, `[81, 10752]`;
    `text_embeds` and `neg_text_embeds`, `[1, 512, 4096]`; `mask`, float32 `[64, 64]`, where 1 keeps; and `audio_path`.
    `ref_sequence` is zeros for a clip that was imported without one, and `neg_text_embeds` if there is none to serve.

    Args:
        random_windows: Draws any stored window, with a reference that does not overlap it if the clip has one.
        load_ode_path: Adds `path`, `[4, 16, 21, 64, 64]`. Clips without one are left out.
        load_audio_waveform: Adds `audio_waveform`, float32 `[51840]`. Clips without sound are left out.
        mask_path: A mask picture to serve instead of the store's.
        neg_text_emb_path: A `.pt` file to serve instead of the store's `empty_text_emb`.
        options: Those of `WindowDataset` that choose clips and windows, such as `where`, `seed` and `on_error`.
    """

    def __init__(
        self,
        store: Stores,
        *,
        num_frames: int = files.FRAMES,
        random_windows: bool = False,
        load_ode_path: bool = False,
        load_audio_waveform: bool = False,
        mask_path: str | os.PathLike[str] | None = None,
        neg_text_emb_path: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        self._random_windows = self._draws_each_epoch = bool(random_windows)
        self._grey = None if mask_path is None else files.read_mask(mask_path)
        self._negative = None
        if neg_text_emb_path is not None:
            self._negative = as_tensor(files.read_text_emb(neg_text_emb_path)).to(torch.bfloat16)
        self._optional_streams = ["ref_latents", *["empty_text_emb"] * (self._negative is None)]
        self._narrowed_reason = "has no segment where the reference belongs; try random_windows=True"
        floats = [*files.STREAMS, *["ode_path"] * bool(load_ode_path)]
        streams = [*floats, *["audio"] * bool(load_audio_waveform), *["latent_mask"] * (self._grey is None)]
        casts = dict.fromkeys([*floats, *self._optional_streams], torch.bfloat16)
        super().__init__(store, num_frames, streams, dtype=casts, **general_options(self, options))

    def _use(self, stores: Sequence[Store]) -> None:
        for store in stores:
            if self._grey is None and "latents" in store.streams and "latent_mask" not in store.streams:
                raise UsageError(f"{store.url} has no mask; pass mask_path=, or import it again with --mask")
        super()._use(stores)

    def _options(self) -> Any:
        return self._random_windows

    def _kind_starts(self, kind: ClipForm, length: int, starts: Sequence[int]) -> Sequence[int]:
        if "audio" in kind.specs and (rate := kind.specs["audio"].timing) != Rate(files.AUDIO_RATE):
            raise UsageError(
                f"audio_waveform is at {files.AUDIO_RATE} Hz, but the stream 'audio' is stored as {rate}; "
                "store it at that rate, or leave out load_audio_waveform"
            )
        if self._random_windows:
            return starts
        timing = kind.specs["latents"].timing
        if not timing.length or starts[0]:
            return ()
        # One segment at 0 is what an import gives, whose reference is a stream of its own or absent.
        stored = timing.first_frames
        return starts[:1] if stored == (0,) or files.reference_start(kind.num_frames, timing.length) in stored else ()

    def _bucket_of(self, kind: ClipForm, length: int) -> Any:
        # Not the dtypes, which are cast.
        return [[kind.specs[name].static_rows, *kind.specs[name].row_shape] for name in self._rule.streams]

    def _reads(self, window: Window) -> list[Read]:
        specs, start = window.kind.specs, window.start
        reads = [Read([name for name in specs if name != "audio"], start, window.length)]
        if "audio" in specs:
            frames = math.ceil(window.length * window.kind.fps / files.FPS)
            reads.append(Read(["audio"], start, min(frames, window.kind.num_frames - start)))
        if "ref_latents" not in specs and not self._is_imported(window):
            other = self._reference_start(window)
            reads.append(Read(["latents"] * (other != start), other, window.length, under="reference"))
        return reads

    def _finish(self, sample: dict[str, Any], window: Window) -> Any:
        real, text = sample["latents"], sample["text_emb"]
        if "ref_latents" in sample:
            reference = sample["ref_latents"][: len(real)]
        elif "reference" in sample:
            reference = sample["reference"].get("latents", real)
        else:
            reference = torch.zeros_like(real)
        negative = sample.get("empty_text_emb") if self._negative is None else self._negative.clone()
        result = {
            "real": _channels_first(real),
            "masked_video": _channels_first(sample["masked_latents"]),
            "ref_sequence": _channels_first(reference),
            "audio_emb": sample["audio_emb"],
            "text_embeds": text[None],
            "neg_text_embeds": (torch.zeros_like(text) if negative is None else negative)[None],
            "mask": self._mask(sample, window),
            "audio_path": meta_value(self.stores[window.source], "audio_path", window.position) or "",
        }
        if "ode_path" in sample:
            result["path"] = sample["ode_path"].movedim(0, 2).contiguous()
        if "audio" in sample:
            missing = window.length * _SAMPLES_PER_FRAME - len(sample["audio"])
            result["audio_waveform"] = torch.nn.functional.pad(sample["audio"], (0, missing))
        return result | general_keys(sample)

    def _mask(self, sample: dict[str, Any], window: Window) -> torch.Tensor:
        if self._grey is not None:
            return torch.from_numpy(files.mask_at(self._grey, sample["latents"].shape[2:])).float()
        mask = sample["latent_mask"].float()
        return mask if window.kind.specs["latent_mask"].attrs.get("ones", "keep") == "keep" else 1 - mask

    def _is_imported(self, window: Window) -> bool:
        return slot_of(self.stores[window.source], "latents").provenance.get("kind") == "imported"

    def _reference_start(self, window: Window) -> int:
        spec, start, length = window.kind.specs["latents"], window.start, window.length
        stored = valid_starts(spec.timing, length, window.kind.num_frames, spec.heads)
        if not self._random_windows and spec.timing.length:
            return min(files.reference_start(window.kind.num_frames, spec.timing.length), stored[-1])
        # Continuous latents remember earlier frames, and padding repeats them.
        after = length + (ASSUMED_MEMORY_FRAMES if spec.timing.remembers else 0)
        apart = [other for other in stored if not -length < other - start < after]
        unpadded = [other for other in apart if other + length <= window.kind.valid_frames]
        if choices := unpadded or apart:
            return choices[window.rng.below(len(choices))]
        return max(stored[0], stored[-1], key=lambda other: abs(other - start))


def _channels_first(latents: torch.Tensor) -> torch.Tensor:
    # A copy rather than a view: code written for tensors from files may call `.view` on it.
    return latents.transpose(0, 1).clone(memory_format=torch.contiguous_format)
