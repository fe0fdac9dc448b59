"""The VAE families, and the geometry that a config gives each. No model library is needed to work it out."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from latentstore.errors import ModelError

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Geometry:
    """`1 + stride*k` frames of `H x W` become `1 + k` latents of `[channels, H/scale, W/scale]`.

    `memory_frames` is how far a latent sees before its own frames, rounded up to whole latents. It is None for a VAE
    whose latents also depend on later frames.
    """

    stride: int
    scale: int
    channels: int
    memory_frames: int | None


@dataclass(frozen=True)
class Family:
    """`defaults` stand in for the keys that a config leaves out, as the diffusers class has them."""

    name: str
    class_name: str
    defaults: Config
    measure: Callable[[Config], Geometry]


def _whole_latents(frames: int, stride: int) -> int:
    return -(-frames // stride) * stride


# In both walks `step` is the frames per position at the current depth. A causal convolution of 3 looks 2 positions
# back (1 if it halves time), and a residual block holds two of them.
def _wan(config: Config) -> Geometry:
    levels, step, reach = len(config["dim_mult"]), 1, 2
    for level in range(levels):
        reach += 4 * step * config["num_res_blocks"]
        if level < levels - 1 and config["temperal_downsample"][level]:
            reach, step = reach + step, 2 * step
    reach += (2 * 4 + 2) * step
    if step != 4:
        raise ValueError("diffusers encodes Wan only with a stride of 4 frames")
    scale = 2 ** (levels - 1) * (config["patch_size"] or 1)
    return Geometry(step, scale, config["z_dim"], _whole_latents(reach, step))


def _ltx(config: Config) -> Geometry:
    if config["patch_size_t"] != 1:
        raise ValueError("patch_size_t is not 1")
    widths, layers = config["block_out_channels"], config["layers_per_block"]
    newer = config["down_block_types"][-1] == "LTXVideo095DownBlock3D"
    scale, step, reach = config["patch_size"], 1, 2
    for level in range(len(widths) - newer):
        reach += 4 * step * layers[level]
        if config["spatio_temporal_scaling"][level]:
            how = config["downsample_type"][level] if newer else "conv"
            reach += step if how == "conv" else 2 * step
            step *= 1 if how == "spatial" else 2
            scale *= 1 if how == "temporal" else 2
        if not newer and widths[level] != widths[min(level + 1, len(widths) - 1)]:
            reach += 4 * step
    reach += (4 * layers[-1] + 2) * step
    memory = _whole_latents(reach, step) if config["encoder_causal"] else None
    return Geometry(step, scale, config["latent_channels"], memory)


def _normalised_across_time(config: Config) -> Geometry:
    scale = config.get("spatial_compression_ratio") or 2 ** (len(config["block_out_channels"]) - 1)
    return Geometry(int(config["temporal_compression_ratio"]), scale, config["latent_channels"], None)


def _per_frame(config: Config) -> Geometry:
    return Geometry(1, 2 ** (len(config["block_out_channels"]) - 1), config["latent_channels"], 0)


_WAN = {
    "z_dim": 16,
    "dim_mult": [1, 2, 4, 4],
    "num_res_blocks": 2,
    "temperal_downsample": [False, True, True],
    "is_residual": False,
    "in_channels": 3,
    "out_channels": 3,
    "patch_size": None,
    "scale_factor_temporal": 4,
    "scale_factor_spatial": 8,
}
_LTX = {
    "latent_channels": 128,
    "block_out_channels": [128, 256, 512, 512],
    "down_block_types": ["LTXVideoDownBlock3D"] * 4,
    "layers_per_block": [4, 3, 3, 3, 4],
    "spatio_temporal_scaling": [True, True, True, False],
    "downsample_type": ["conv"] * 4,
    "patch_size": 4,
    "patch_size_t": 1,
    "encoder_causal": True,
}
_COGVIDEOX = {"latent_channels": 16, "block_out_channels": [128, 256, 256, 512], "temporal_compression_ratio": 4}
_HUNYUAN = {"latent_channels": 16, "spatial_compression_ratio": 8, "temporal_compression_ratio": 4}

FAMILIES = {
    family.name: family
    for family in (
        Family("wan21", "AutoencoderKLWan", _WAN, _wan),
        Family("wan22", "AutoencoderKLWan", _WAN, _wan),
        Family("ltx", "AutoencoderKLLTXVideo", _LTX, _ltx),
        Family("cogvideox", "AutoencoderKLCogVideoX", _COGVIDEOX, _normalised_across_time),
        Family("hunyuan", "AutoencoderKLHunyuanVideo", _HUNYUAN, _normalised_across_time),
        Family("kl", "AutoencoderKL", {"latent_channels": 4, "block_out_channels": [64]}, _per_frame),
    )
}


def recognise(model: str, config: Config, stated: str | None) -> tuple[Family, Geometry]:
    """The family that `config` names. `stated` is the recipe's word, which counts only where the config is silent."""
    class_name = config.get("_class_name")
    if not config:
        if stated not in (None, "wan21"):
            raise ModelError(
                f"model {model!r} is a bare checkpoint, which lacks the geometry and statistics of a {stated} VAE; "
                "name its Diffusers repository or folder instead"
            )
        name = "wan21"
    elif class_name == "AutoencoderKLWan":
        name = "wan22" if config.get("is_residual") else "wan21"
    else:
        named = (family.name for family in FAMILIES.values() if family.class_name == class_name)
        name = next(named, "") if class_name else stated or ""
    if not name:
        known = ", ".join(dict.fromkeys(family.class_name for family in FAMILIES.values()))
        found = f"is a {class_name}" if class_name else "has a config that names no class (`family` can)"
        raise ModelError(f"model {model!r} {found}; the supported VAEs are {known}")
    if stated not in (None, name):
        raise ModelError(f"model {model!r} is of family {name!r}, not {stated!r}; remove `family` or change `model`")
    family = FAMILIES[name]
    try:
        return family, family.measure({**family.defaults, **config})
    except (LookupError, TypeError, ValueError) as error:
        raise ModelError(f"model {model!r}: its config is not that of a usable {name} VAE ({error})") from error
