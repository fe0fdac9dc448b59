"""Sample folders as OmniAvatar's preprocessing leaves them, with few channels and pixels, and a plain reader."""

import numpy as np
import soundfile
import torch
from PIL import Image

from tests.support.clips import write_video

LATENTS = (16, 21, 4, 6)


def write_sample(folder, seed, rows=81, extras=False, text=torch.bfloat16):
    torch.manual_seed(seed)
    folder.mkdir(parents=True)
    latents = {name: torch.randn(LATENTS).bfloat16() for name in ("input_latents", "masked_latents")}
    torch.save(latents, folder / "vae_latents_mask_all.pt")
    about = {"total_video_frames": rows, "seq_len": rows, "fps": 25, "feature_dim": 28}
    torch.save({"audio_emb": torch.randn(rows, 28), "metadata": about}, folder / "audio_emb_omniavatar.pt")
    torch.save(text_embedding(5 + seed).to(text), folder / "text_emb.pt")
    if extras:
        about = {"ref_start": min(81, rows - 81), "total_frames": rows}
        reference = {"ref_sequence_latents": torch.randn(LATENTS).bfloat16(), "metadata": about}
        torch.save(reference, folder / "ref_latents.pt")
        torch.save(torch.randn(4, *LATENTS).bfloat16(), folder / "ode_path.pt")
        write_video(folder / "sub_clip.mp4", rows - 3)
        soundfile.write(folder / "audio.wav", torch.rand(rows * 600).numpy() - 0.5, 16_000, "PCM_16")
        (folder / "prompt.txt").write_text(f"Café {seed} talks\n", "utf-8")
    return folder


def text_embedding(tokens):
    return torch.cat([torch.randn(1, tokens, 32), torch.zeros(1, 512 - tokens, 32)], dim=1)


def write_mask(path):
    """Soft edges, so that resizing before the threshold differs from resizing after it."""
    y, x = np.mgrid[:90, :70]
    Image.fromarray(np.clip(np.hypot(y - 61, x - 33) * 9 - 120, 0, 255).astype(np.uint8)).save(path)
    return path


def plain_mask(path, size):
    grey = torch.from_numpy(np.array(Image.open(path), np.float32) / 255)[None, None]
    return (torch.nn.functional.interpolate(grey, size, mode="bilinear", align_corners=False)[0, 0] > 0.5).float()


def plain_sample(folder, mask, negative=None, extras=False):
    latents = torch.load(folder / "vae_latents_mask_all.pt")
    text = torch.load(folder / "text_emb.pt")
    if isinstance(text, dict):
        text = next(value for value in text.values() if torch.is_tensor(value))
    reference = torch.zeros_like(latents["input_latents"])
    if (folder / "ref_latents.pt").exists():
        reference = torch.load(folder / "ref_latents.pt")["ref_sequence_latents"]
    sample = {
        "real": latents["input_latents"],
        "masked_video": latents["masked_latents"],
        "ref_sequence": reference,
        "audio_emb": torch.load(folder / "audio_emb_omniavatar.pt")["audio_emb"][:81].bfloat16(),
        "text_embeds": text.reshape(1, 512, -1).bfloat16(),
        "neg_text_embeds": (torch.load(negative) if negative else torch.zeros(1, 512, 32)).bfloat16(),
        "mask": plain_mask(mask, reference.shape[2:]),
        "audio_path": str(folder / "audio.wav") if (folder / "audio.wav").exists() else "",
        "clip_id": folder.name,
        "start": 0,
    }
    if extras:
        sample["path"] = torch.load(next(p for p in (folder / "ode_path.pt", folder / "path.pth") if p.exists()))
        wave = soundfile.read(folder / "audio.wav", dtype="float32")[0][:51_840]
        sample["audio_waveform"] = torch.from_numpy(np.pad(wave, (0, 51_840 - len(wave))))
    return sample
