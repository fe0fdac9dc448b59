"""Log-mel features as Whisper computes them."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

from latentstore.timeline import whole_number
from latentstore.training.options import one_of


@dataclass(frozen=True)
class LogMelFrontend:
    """`TurnCollator`'s default. `pad_side` is where a short waveform's zeros are."""

    sample_rate: int = 16_000
    n_fft: int = 400
    hop_length: int = 160
    n_mels: int = 80
    pad_side: str = "left"

    def __post_init__(self) -> None:
        for name in ("sample_rate", "n_fft", "hop_length", "n_mels"):
            whole_number(getattr(self, name), name, 1)
        one_of(self.pad_side, "pad_side", "left", "right")

    @property
    def config(self) -> LogMelFrontend:
        return self

    def __call__(self, padded: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """From float32 `[B, samples]` and the samples that are not padding: `[B, mels, frames]`, bool `[B, frames]`.

        A frame counts as sound if the sample at its centre does.
        """
        window = torch.hann_window(self.n_fft, device=padded.device)
        spectrum = torch.stft(padded, self.n_fft, self.hop_length, window=window, return_complex=True)[..., :-1]
        filters = _mel_filters(self.sample_rate, self.n_fft, self.n_mels).to(padded.device)
        levels = (filters @ spectrum.abs().square()).clamp(min=1e-10).log10()
        levels = torch.maximum(levels, levels.amax((1, 2), keepdim=True) - 8)
        centres = torch.arange(levels.shape[2], device=lengths.device) * self.hop_length
        mask = centres >= padded.shape[1] - lengths[:, None] if self.pad_side == "left" else centres < lengths[:, None]
        return (levels + 4) / 4, mask


@functools.cache
def _mel_filters(sample_rate: int, n_fft: int, n_mels: int) -> torch.Tensor:
    from librosa.filters import mel

    return torch.from_numpy(mel(sr=sample_rate, n_fft=n_fft, n_mels=n_mels))
