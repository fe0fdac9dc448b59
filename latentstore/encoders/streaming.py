"""Causal passes in constant memory, where diffusers' `encode` wants the whole clip at once.

A step takes `[1, 3, T, H, W]`, one frame at first and `stride` after that, and returns one latent's moments. What the
convolutions must remember lives in `state`, so passes can take turns on one model. This is the only code that leans on
the inside of diffusers' encoders; the tests compare it with `encode`.
"""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch


def wan_step(vae: Any, video: torch.Tensor, state: dict[Any, Any]) -> torch.Tensor:
    from diffusers.models.autoencoders.autoencoder_kl_wan import patchify

    if not state:
        state["cache"] = [None for module in vae.encoder.modules() if isinstance(module, torch.nn.Conv3d)]
    if vae.config.patch_size is not None:
        video = patchify(video, patch_size=vae.config.patch_size)
    return vae.quant_conv(vae.encoder(video, feat_cache=state["cache"], feat_idx=[0]))


def ltx_step(vae: Any, video: torch.Tensor, state: dict[Any, Any]) -> torch.Tensor:
    """LTX pads each convolution's input with copies of its first frame; hooks put the real history in their place."""
    from diffusers.models.autoencoders.autoencoder_kl_ltx import LTXVideoDownsampler3d

    modules = list(vae.encoder.modules())
    with ExitStack() as hooks:
        # These repeat their first frame to make pairs. In mid-pass they get a spare frame, whose pair is then dropped.
        pairing = [m for m in modules if state and isinstance(m, LTXVideoDownsampler3d) and m.stride[0] == 2]
        for module in pairing:
            hooks.enter_context(module.register_forward_pre_hook(lambda _, x: torch.cat([x[0][:, :, :1], x[0]], 2)))
            hooks.enter_context(module.register_forward_hook(lambda _, x, y: y[:, :, 1:]))
        spare = {module.conv.conv: 2 for module in pairing}
        for conv in modules:
            if isinstance(conv, torch.nn.Conv3d) and conv.kernel_size[0] > 1:
                hooks.enter_context(conv.register_forward_pre_hook(partial(_with_history, state, spare.get(conv, 0))))
        return vae.encoder(video)


def _with_history(state: dict[Any, Any], spare: int, conv: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    (x,) = inputs
    if conv in state:
        x = torch.cat([x[:, :, :spare], state[conv], x[:, :, spare + conv.kernel_size[0] - 1 :]], 2)
    state[conv] = x[:, :, conv.stride[0] - conv.kernel_size[0] :].clone()
    return x
