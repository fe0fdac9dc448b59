"""The recipe `wan21` on a GPU, with its full-size architectures and random weights: speed, memory and rounding.

    python tools/bench_gpu.py [--clips 8] [--seconds 8] [--card-gb 24]

The peer is a plain loop over diffusers' own `encode`, on frames that are decoded already. The models take 23 GB in a
temporary folder.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

import latentstore as ls
from latentstore.encoders.runtime import quiet
from latentstore.ingestion.demo import draw_clips
from latentstore.media import open_video
from tests.support.models import save_umt5
from tools.bench_ingest import manifest, write_clip

GB = 10**9


def save_models(folder: Path) -> None:
    from diffusers import AutoencoderKLWan
    from transformers import UMT5Config, UMT5EncoderModel, Wav2Vec2Config, Wav2Vec2Model

    save_umt5(folder)  # For its tokenizer.
    (folder / "text_encoder/model.safetensors").unlink()
    torch.manual_seed(0)
    xxl = UMT5Config(vocab_size=256_384, d_model=4096, d_ff=10_240, num_layers=24, num_heads=64)
    with quiet("transformers"), quiet("diffusers"):
        AutoencoderKLWan().save_pretrained(folder / "vae")
        Wav2Vec2Model(Wav2Vec2Config()).save_pretrained(folder / "wav2vec")
        with torch.device("cuda"):
            UMT5EncoderModel(xxl).save_pretrained(folder / "text_encoder")
    torch.cuda.empty_cache()


@torch.inference_mode()
def plain_encodes(folder: Path, clip: Path) -> tuple[float, np.ndarray, np.ndarray]:
    """Seconds for the clip, and its normalised latents with TF32 and without."""
    from diffusers import AutoencoderKLWan

    vae = AutoencoderKLWan.from_pretrained(folder / "vae").cuda()
    mean, std = (torch.tensor(vae.config[name]).view(-1, 1, 1) for name in ("latents_mean", "latents_std"))
    with open_video(clip) as video:
        frames = torch.from_numpy(np.concatenate(list(video.batches())))

    def encode(count: int) -> np.ndarray:
        pixels = frames[:count].cuda().permute(3, 0, 1, 2)[None].contiguous().float() / 127.5 - 1
        return ((vae.encode(pixels).latent_dist.mean[0].transpose(0, 1).cpu() - mean) / std).numpy()

    encode(9)
    began = time.perf_counter()
    rounded = encode(len(frames))
    seconds = time.perf_counter() - began
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return seconds, rounded, encode(17)


def difference(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found[: len(expected)] - expected) / np.linalg.norm(expected))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clips", type=int, default=8)
    parser.add_argument("--seconds", type=int, default=8, help="of each clip")
    parser.add_argument("--card-gb", type=float, default=24, help="the rest of the card is occupied during the ingest")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_models(folder)
        clip = write_clip(folder / "clip.mp4", draw_clips(folder / "demo").with_name("amber.mp4"), args.seconds, 512)
        plain_seconds, rounded, exact = plain_encodes(folder, clip)
        torch.cuda.empty_cache()
        spare = torch.cuda.mem_get_info()[0] - int(args.card_gb * GB)
        ballast = torch.empty(max(0, spare), dtype=torch.uint8, device="cuda")

        changes = {f"streams.{stream}.model": name for stream in ("latents", "text_emb", "empty_text_emb")}
        changes |= {"streams.audio_emb.model": f"{name}/wav2vec", "streams.latents.dtype": "float32"}
        free = least = torch.cuda.mem_get_info()[0]
        with ThreadPoolExecutor(1) as pool:
            source, began = manifest(clip, args.clips), time.perf_counter()
            running = pool.submit(ls.ingest, source, folder / "store", "wan21", set=changes, progress=False)
            while wait([running], 0.02).not_done:
                least = min(least, torch.cuda.mem_get_info()[0])
        summary, seconds = running.result(), time.perf_counter() - began
        del ballast
        if summary.failed:
            raise SystemExit(f"failed: {summary.failures}")
        stored = ls.open(folder / "store")["c0"]
        frames, latents = stored.num_frames, stored.read(0, 4 * len(rounded) - 3, ["latents"])["latents"]
    print(f"{torch.cuda.get_device_name()} with {free / GB:.1f} GB free; {args.clips} clips of {frames} frames")
    print(f"ingest: {seconds:.1f} s with its start, of which {summary.model_seconds:.1f} s in model calls")
    print(f"  {args.clips * frames / summary.model_seconds:.1f} frames/s in those, for all streams and the heads")
    print(f"  at most {(free - least) / GB:.1f} GB of the card, with CUDA's context and torch's cache")
    print(f"diffusers: {frames / plain_seconds:.1f} frames/s, for one pass of the VAE")
    print(f"stored latents differ from diffusers' by {difference(latents, rounded):.1e} of their norm")
    print(f"TF32 changes them by {difference(rounded, exact):.1e}")


if __name__ == "__main__":
    main()
