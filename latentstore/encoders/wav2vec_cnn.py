"""wav2vec2's convolutions, run on a piece of the sound at a time.

In one pass their first layer alone holds 1 GB for a minute of sound. Pieces give the same features, to rounding.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.functional import pad

_PIECE_SAMPLES = 32_000


def reach(config: Any) -> tuple[int, int]:
    """How many samples one step of the features sees, and how many lie between steps."""
    field = hop = 1
    for kernel, stride in zip(config.conv_kernel, config.conv_stride, strict=True):
        field, hop = field + (kernel - 1) * hop, hop * stride
    return field, hop


def features(model: Any, sound: torch.Tensor) -> torch.Tensor:
    """`model.feature_extractor(sound[None])`: `[1, channels, steps]`, and at least one step."""
    field, hop = reach(model.config)
    sound = pad(sound, (0, max(0, field - len(sound))))
    first, *others = model.feature_extractor.conv_layers
    if model.config.feat_extract_norm == "group":
        first = _normalised_over(first, sound)
    results = []
    for piece in _pieces(sound, field, hop):
        for layer in (first, *others):
            piece = layer(piece)
        results.append(piece)
    return torch.cat(results, dim=-1)


def _pieces(sound: torch.Tensor, field: int, hop: int) -> list[torch.Tensor]:
    """`[1, 1, samples]` each. They overlap so that every step falls in exactly one."""
    stride = max(1, _PIECE_SAMPLES // hop) * hop
    return [sound[None, None, at : at + stride - hop + field] for at in range(0, len(sound) - field + 1, stride)]


def _normalised_over(layer: Any, sound: torch.Tensor) -> Any:
    """The base models' first layer normalises each channel over time. This gives it the figures of the whole sound."""
    conv, norm = layer.conv, layer.layer_norm
    # A channel is a weighted sum of a few samples, so its mean and variance follow from theirs.
    taps = sound.cpu().double().unfold(0, conv.kernel_size[0], conv.stride[0]).T
    weights = conv.weight[:, 0].cpu().double()
    mean = weights @ taps.mean(1) + (0 if conv.bias is None else conv.bias.cpu())
    variance = (weights @ torch.cov(taps, correction=0) * weights).sum(1)
    scale = norm.weight.cpu() / (variance + norm.eps).sqrt()
    scale, shift = (values[:, None].to(sound) for values in (scale, norm.bias.cpu() - mean * scale))
    return lambda piece: layer.activation(conv(piece).mul_(scale).add_(shift))
