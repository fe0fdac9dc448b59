"""Every family against its diffusers class and its pipeline's normalisation, with small seeded weights."""

import functools
import inspect
import json
import re
from concurrent.futures import ThreadPoolExecutor

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from latentstore.encoders.families import FAMILIES
from latentstore.errors import ModelError, UsageError
from latentstore.timeline import HEADS, MAIN, Causal, PerFrame
from tests.encoders.driving import FPS, noise, run_clip, vae, window
from tests.support.models import VAES

GEOMETRY = {  # stride, scale
    "wan21": (4, 8),
    "wan22": (4, 16),
    "ltx": (8, 32),
    "ltx095": (8, 32),
    "cogvideox": (4, 8),
    "hunyuan": (4, 8),
    "kl": (1, 8),
}
CAUSAL = ["wan21", "wan22", "ltx", "ltx095"]
close = functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=1e-4)


class Stock:
    def __init__(self, folder, family, dtype=torch.float32):
        self.family, self.dtype = family, dtype
        self.model = getattr(diffusers, VAES[family][0]).from_pretrained(folder / "vae", torch_dtype=dtype)
        config = self.model.config
        self.mean, self.gain = config.get("shift_factor") or 0, config.get("scaling_factor")
        if family.startswith("wan"):
            self.mean = torch.tensor(config.latents_mean, dtype=dtype)[:, None, None]
            self.gain = (1 / torch.tensor(config.latents_std)).to(dtype)[:, None, None]
        elif family.startswith("ltx"):
            self.mean, self.gain = self.model.latents_mean[:, None, None], 1 / self.model.latents_std[:, None, None]

    @torch.no_grad()
    def encode(self, frames, keep=1):
        video = ((torch.tensor(frames).permute(3, 0, 1, 2) / 127.5 - 1) * torch.tensor(keep)).to(self.dtype)
        if self.family == "kl":
            z = self.model.encode(video.transpose(0, 1)).latent_dist.mode()
        else:
            z = self.model.encode(video[None].contiguous()).latent_dist.mode()[0].transpose(0, 1)
        return ((z - self.mean) * self.gain).float().numpy()

    @torch.no_grad()
    def decode(self, latents):
        z = torch.tensor(latents) / self.gain + self.mean
        if self.family == "kl":
            video = self.model.decode(z).sample.transpose(0, 1)
        else:
            timestep = {"temb": torch.zeros(1)} if self.family == "ltx095" else {}
            video = self.model.decode(z.transpose(0, 1)[None], **timestep).sample[0]
        return (video.permute(1, 2, 3, 0).clamp(-1, 1).numpy() + 1) * 127.5


@pytest.fixture(scope="module")
def stock(vae_folder):
    return functools.cache(lambda family: Stock(vae_folder(family), family))


def clip(family, count, seed=0):
    return noise(count, 2 * GEOMETRY[family][1], GEOMETRY[family][1], seed)


@pytest.mark.parametrize("family", CAUSAL)
def test_a_streamed_pass_matches_one_encode_of_the_whole_clip(family, vae_folder, stock):
    stride = GEOMETRY[family][0]
    frames, hop = clip(family, 4 * stride + 3), stride // 2
    encoder = vae(vae_folder(family), phases=2, batch=4)
    parts, timing = run_clip(encoder, frames)
    assert timing == Causal(stride, 2)
    close(parts[MAIN], stock(family).encode(frames[: 4 * stride + 1]))
    close(parts["phase1"], stock(family).encode(frames[hop:][: 1 + (len(frames) - hop - 1) // stride * stride]))
    # The comparison has teeth: forgetting the history moves a latent by far more than the tolerance.
    assert np.abs(parts[MAIN][2] - stock(family).encode(frames[stride : 2 * stride + 1])[1]).max() > 2e-3
    close(parts[HEADS], np.concatenate([stock(family).encode(frame[None]) for frame in frames[::hop]]))
    assert sum(part.nbytes for part in parts.values()) == encoder.estimate_bytes(len(frames), FPS, frames.shape[1:3])


@pytest.mark.parametrize("family", GEOMETRY)
def test_masked_segments_match_fresh_encodes(family, vae_folder, stock):
    stride = GEOMETRY[family][0]
    length = 21 if family == "hunyuan" else 1 + 3 * stride  # Past 16 frames, HunyuanVideo's class tiles in time.
    frames = clip(family, length + 3)
    keep = clip(family, length + 3, seed=1)[..., 0] % 2
    encoder = vae(vae_folder(family), mode="segments", length=length, hop=2, batch=2, mask="masks")
    parts, timing = run_clip(encoder, frames, keep)
    for start in (0, 2, 3):
        cut = slice(start, start + length)
        close(window(parts, timing, start, length), stock(family).encode(frames[cut], keep[cut]))
    if family == "kl":
        assert timing == PerFrame()
        close(encoder.encode_window(frames, keep), parts[MAIN])
        return
    # Prefixes are offered exactly where they are right.
    prefix = stock(family).encode(frames[: 1 + stride], keep[: 1 + stride])
    assert timing.prefixes == np.allclose(parts[MAIN][:2], prefix, atol=1e-4) == (family in CAUSAL)


@pytest.mark.parametrize("family", GEOMETRY)
def test_decoding_undoes_the_normalisation(family, vae_folder, stock):
    frames, encoder = clip(family, 1 + 2 * GEOMETRY[family][0]), vae(vae_folder(family))
    latents = stock(family).encode(frames)
    if family in ("cogvideox", "hunyuan"):
        encoder = vae(vae_folder(family), mode="segments")
    pixels = encoder.decode(latents)
    assert (pixels.shape, pixels.dtype) == (frames.shape, np.uint8)
    np.testing.assert_allclose(pixels, stock(family).decode(latents), atol=0.51)
    assert len(encoder.decode(latents[:2])) == 1 + GEOMETRY[family][0]


@pytest.mark.parametrize("family", CAUSAL)
def test_memory_frames_is_how_far_the_model_really_sees(family, vae_folder, stock):
    stride, scale = GEOMETRY[family]
    memory = vae(vae_folder(family)).provenance()["settings"]["memory_frames"]
    frames = noise(1 + memory + 3 * stride, scale, scale).astype(np.float32)
    frames[stride] = np.nan  # The last frame of latent 1: NaN reaches every latent that sees it, however faintly.
    touched = np.isnan(stock(family).encode(frames)).any(axis=(1, 2, 3))
    assert list(np.flatnonzero(touched)) == list(range(1, 2 + memory // stride))
    assert family != "wan21" or memory == 112


def test_bfloat16_has_the_bits_of_the_stock_model_in_bfloat16(vae_folder):
    frames = clip("wan21", 9)
    encoder = vae(vae_folder("wan21"), precision="bfloat16", dtype="bfloat16")
    expected = Stock(vae_folder("wan21"), "wan21", torch.bfloat16).encode(frames)
    np.testing.assert_array_equal(encoder.encode_window(frames).astype(np.float32), expected)
    np.testing.assert_allclose(run_clip(encoder, frames)[0][MAIN].astype(np.float32), expected, atol=0.02)


def test_the_first_frame_can_be_spared(vae_folder, stock):
    frames, keep = clip("wan21", 5), np.zeros((5, 16, 8), np.uint8)
    parts, _ = run_clip(vae(vae_folder("wan21"), mask="masks", mask_first_frame=False), frames, keep)
    close(parts[HEADS][1:], stock("wan21").encode(frames[4:]))
    keep[0] = 1
    close(parts[MAIN], stock("wan21").encode(frames, keep))


@pytest.mark.parametrize("family", ["wan21", "ltx095"])
def test_neither_threads_nor_push_sizes_change_a_bit(family, vae_folder):
    encoder, clips = vae(vae_folder(family), batch=2), [clip(family, 17, seed) for seed in range(3)]
    alone = [run_clip(encoder, frames, step=17)[0] for frames in clips]
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda frames, step: run_clip(encoder, frames, step=step)[0], clips, (1, 2, 5)))
    np.testing.assert_equal(together, alone)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("cogvideox", {}, "normalises across time.*segments"),
        ("hunyuan", {}, "normalises across time.*segments"),
        ("wan21", {"phases": 3}, "does not divide"),
        ("ltx", {"mode": "segments", "length": 13}, "9 and 17"),
        ("kl", {"mask": "masks", "mask_first_frame": False}, "video VAE"),
    ],
)
def test_impossible_settings_are_refused_before_any_work(family, settings, message, vae_folder):
    with pytest.raises(UsageError, match=message):
        vae(vae_folder(family), **settings).provenance()


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_our_defaults_are_those_of_diffusers(family):
    parameters = inspect.signature(getattr(diffusers, family.class_name).__init__).parameters
    assert json.loads(json.dumps({key: parameters[key].default for key in family.defaults})) == family.defaults


def original_key(key):
    """The name that Wan's own code gives a weight."""
    for pattern, replacement in [
        (r"^quant_conv", "conv1"),
        (r"^post_quant_conv", "conv2"),
        (r"(resnets|down_blocks)\.(\d+)\.(norm|conv)([12])", lambda m: f"{m[1]}.{m[2]}.residual.{LAYERS[m[3] + m[4]]}"),
        (r"mid_block\.resnets\.(\d)", lambda m: f"middle.{2 * int(m[1])}"),
        (r"mid_block\.attentions\.0", "middle.1"),
        (r"up_blocks\.(\d)\.resnets\.(\d)", lambda m: f"upsamples.{4 * int(m[1]) + int(m[2])}"),
        (r"up_blocks\.(\d)\.upsamplers\.0", lambda m: f"upsamples.{4 * int(m[1]) + 3}"),
        ("down_blocks", "downsamples"),
        ("conv_shortcut", "shortcut"),
        ("conv_in", "conv1"),
        ("norm_out", "head.0"),
        ("conv_out", "head.2"),
    ]:
        key = re.sub(pattern, replacement, key)
    return key


LAYERS = {"norm1": 0, "conv1": 2, "norm2": 3, "conv2": 6}


@pytest.fixture
def original(stock):
    return {original_key(key): value for key, value in stock("wan21").model.state_dict().items()}


@pytest.mark.parametrize("form", ["prefixed", "model_state", "safetensors", "folder"])
def test_wans_original_checkpoint_gives_the_same_latents(form, original, stock, tmp_path):
    path = tmp_path / ("vae.safetensors" if form == "safetensors" else "Wan2.1_VAE.pth")
    forms = {"prefixed": {f"model.{k}": v for k, v in original.items()}, "model_state": {"model_state": original}}
    (save_file if form == "safetensors" else torch.save)(forms.get(form, original), path)
    frames = clip("wan21", 5)
    close(vae(tmp_path if form == "folder" else path).encode_window(frames), stock("wan21").encode(frames))


class NotATensor:
    pass


def test_a_bare_file_must_be_all_of_wan_21_and_nothing_else(original, tmp_path):
    partial = {key: value for key, value in original.items() if key != "encoder.head.2.bias"}
    for number, (content, message) in enumerate(
        [
            (partial, "missing.*encoder.conv_out.bias"),
            ({"weight": torch.zeros(1)}, "not Wan 2.1's original VAE"),
            (original | {"extra": NotATensor()}, "not safe to load"),
        ]
    ):
        torch.save(content, path := tmp_path / f"{number}.pth")
        with pytest.raises(ModelError, match=message):
            vae(path).encode_window(noise(1))
    with pytest.raises(ModelError, match="Diffusers repository"):
        vae(path, family="wan22").provenance()
