"""Small models with seeded random weights, saved as Diffusers repositories. They prove structure, not quality."""

import json
import string
from pathlib import Path

# Class and config by family. Wan keeps its real depth, and so its real memory of 112 frames.
VAES = {
    "wan21": ("AutoencoderKLWan", {"base_dim": 4}),
    "wan22": (
        "AutoencoderKLWan",
        {
            "base_dim": 4,
            "z_dim": 48,
            "num_res_blocks": 1,
            "is_residual": True,
            "patch_size": 2,
            "in_channels": 12,
            "out_channels": 12,
            "scale_factor_spatial": 16,
            "latents_mean": [i / 50 - 0.5 for i in range(48)],
            "latents_std": [0.5 + i / 40 for i in range(48)],
        },
    ),
    "ltx": (
        "AutoencoderKLLTXVideo",
        {
            "latent_channels": 8,
            "block_out_channels": (4, 8, 8, 8),
            "decoder_block_out_channels": (8, 8, 8, 8),
            "layers_per_block": (1, 1, 1, 1, 1),
            "decoder_layers_per_block": (1, 1, 1, 1, 1),
        },
    ),
    "ltx095": (
        "AutoencoderKLLTXVideo",
        {
            "latent_channels": 8,
            "block_out_channels": (4, 8, 16, 32, 32),
            "down_block_types": ("LTXVideo095DownBlock3D",) * 4,
            "downsample_type": ("spatial", "temporal", "spatiotemporal", "spatiotemporal"),
            "spatio_temporal_scaling": (True, True, True, True),
            "layers_per_block": (1, 1, 1, 1, 1),
            "decoder_block_out_channels": (8, 16, 32),
            "decoder_layers_per_block": (1, 1, 1, 1),
            "decoder_spatio_temporal_scaling": (True, True, True),
            "decoder_inject_noise": (False,) * 4,
            "upsample_residual": (True,) * 3,
            "upsample_factor": (2, 2, 2),
            "timestep_conditioning": True,
            "spatial_compression_ratio": 32,
            "temporal_compression_ratio": 8,
        },
    ),
    "cogvideox": (
        "AutoencoderKLCogVideoX",
        {"block_out_channels": (8,) * 4, "layers_per_block": 1, "norm_num_groups": 2},
    ),
    "hunyuan": (
        "AutoencoderKLHunyuanVideo",
        {"block_out_channels": (8,) * 4, "layers_per_block": 1, "norm_num_groups": 2},
    ),
    "kl": (
        "AutoencoderKL",
        {
            "block_out_channels": (8,) * 4,
            "down_block_types": ("DownEncoderBlock2D",) * 4,
            "up_block_types": ("UpDecoderBlock2D",) * 4,
            "norm_num_groups": 2,
            "scaling_factor": 0.3611,
            "shift_factor": 0.1159,
        },
    ),
}


def save_vae(folder, family="wan21", seed=0, **config) -> Path:
    """Write `folder/vae` and return `folder`, which a recipe can name as its model."""
    import torch

    from latentstore.encoders.runtime import quiet

    class_name, defaults = VAES[family]
    with quiet("diffusers"), torch.random.fork_rng():
        import diffusers

        torch.manual_seed(seed)
        vae = getattr(diffusers, class_name)(**defaults | config)
        if family.startswith("ltx"):
            vae.latents_mean.normal_()
            vae.latents_std.uniform_(0.5, 2)
        vae.save_pretrained(Path(folder) / "vae")
    return Path(folder)


def save_umt5(folder, seed=0, width=32, **save_options) -> Path:
    """Write `folder/text_encoder` and `folder/tokenizer`, which has one token per character, and return `folder`."""
    import torch

    from latentstore.encoders.runtime import quiet

    pieces = ["<pad>", "</s>", "<unk>", "\N{LOWER ONE EIGHTH BLOCK}", *string.printable.strip(), "é"]
    with quiet("transformers"), torch.random.fork_rng():
        from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

        torch.manual_seed(seed)
        config = UMT5Config(vocab_size=len(pieces), d_model=width, d_kv=8, d_ff=64, num_layers=2, num_heads=4)
        UMT5EncoderModel(config).save_pretrained(Path(folder) / "text_encoder", **save_options)
        T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0).save_pretrained(Path(folder) / "tokenizer")
    return Path(folder)


def save_wan(folder, seed=0) -> Path:
    """A Wan 2.1 repository, with both the VAE and the text encoder."""
    return save_umt5(save_vae(folder, "wan21", seed), seed)


def save_wav2vec(folder, seed=0, **config) -> Path:
    """A wav2vec2 with the real CNN's timing and two layers of 16, so rows of 64."""
    import torch

    from latentstore.encoders.runtime import quiet

    small = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    small |= {"conv_dim": (16,) * 7, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    with quiet("transformers"), torch.random.fork_rng():
        from transformers import Wav2Vec2Config, Wav2Vec2Model

        torch.manual_seed(seed)
        Wav2Vec2Model(Wav2Vec2Config(**small | config)).save_pretrained(folder)
    return Path(folder)


def save_whisper(folder, seed=0) -> Path:
    """A Whisper of two layers of 16."""
    import torch

    from latentstore.encoders.runtime import quiet

    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    small = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    with quiet("transformers"), torch.random.fork_rng():
        from transformers import WhisperConfig, WhisperModel

        torch.manual_seed(seed)
        WhisperModel(WhisperConfig(d_model=16, **small)).save_pretrained(folder)
    return Path(folder)


def save_vision(folder, family="clip", seed=0, processor_folder=None) -> Path:
    """A vision model of 17 tokens (16 for SigLIP) by 16 values, from crops of 32x32, with its image processor."""
    import torch

    from latentstore.encoders.runtime import quiet

    small = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
    tower = small | {"image_size": 32, "patch_size": 8}
    text = small | {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
    with quiet("transformers"), torch.random.fork_rng():
        import transformers as tf

        torch.manual_seed(seed)
        model = {
            "clip": lambda: tf.CLIPModel(tf.CLIPConfig(text_config=text, vision_config=tower, projection_dim=12)),
            "clip_vision": lambda: tf.CLIPVisionModelWithProjection(tf.CLIPVisionConfig(**tower, projection_dim=12)),
            "clip_bare": lambda: tf.CLIPVisionModel(tf.CLIPVisionConfig(**tower)),
            "siglip": lambda: tf.SiglipModel(tf.SiglipConfig(text_config=text, vision_config=tower)),
        }[family]()
        model.save_pretrained(folder)
    square = {"height": 32, "width": 32}
    processor = {"size": square} if family == "siglip" else {"size": {"shortest_edge": 32}, "crop_size": square}
    processor |= {"image_processor_type": "SiglipImageProcessor" if family == "siglip" else "CLIPImageProcessor"}
    processor_folder = Path(processor_folder or folder)
    processor_folder.mkdir(exist_ok=True)
    (processor_folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return Path(folder)


def save_wan_i2v(folder, seed=0) -> Path:
    """A Wan 2.1 repository for image-to-video, which also has CLIP's vision half."""
    save_vision(Path(folder) / "image_encoder", "clip_vision", seed, Path(folder) / "image_processor")
    return save_wan(folder, seed)
