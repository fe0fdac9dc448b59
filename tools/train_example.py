"""Train a small audio-conditioned model of latents from a store, by flow matching. It stops and resumes exactly.

    latentstore demo demo-store
    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 tools/train_example.py demo-store run --steps 20
    python tools/train_example.py demo-store run --steps 40      # goes on from step 20, on one rank

The model is a toy. The part to copy is how the loader is built, saved and restored.
"""

import argparse
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import latentstore as ls


class Denoiser(nn.Module):
    """Latents `[B, C, t, h, w]`, noise levels `[B]` and audio features `[B, T, D]` give a velocity like the latents."""

    def __init__(self, channels: int, audio_width: int, width: int = 32) -> None:
        super().__init__()
        self.enter = nn.Conv3d(channels, width, 3, padding=1)
        self.audio = nn.Sequential(nn.LayerNorm(audio_width), nn.Linear(audio_width, width))
        self.level = nn.Linear(1, width)
        self.leave = nn.Sequential(nn.SiLU(), nn.Conv3d(width, channels, 3, padding=1))

    def forward(self, latents: torch.Tensor, level: torch.Tensor, audio: torch.Tensor) -> torch.Tensor:
        sound = functional.adaptive_avg_pool1d(self.audio(audio).transpose(1, 2), latents.shape[2])
        condition = sound + self.level(level[:, None])[:, :, None]
        return self.leave(self.enter(latents) + condition[..., None, None])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store", help="a store with the streams latents and audio_emb")
    parser.add_argument("run", type=Path, help="a folder for the checkpoint and the log; a run found there goes on")
    parser.add_argument("--steps", type=int, default=100, help="the step to stop at")
    parser.add_argument("--global-batch", type=int, default=4, help="windows in a step, over all ranks")
    parser.add_argument("--length", type=int, default=17, help="frames in a window")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--save-every", type=int, default=50, help="steps between checkpoints")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.global_batch % int(os.environ.get("WORLD_SIZE", 1)):
        parser.error("--global-batch must be a multiple of the number of ranks")
    return arguments


def flow_loss(model: nn.Module, batch: dict, device: torch.device, seeds: range) -> torch.Tensor:
    """Each window's noise comes from its own seed, so that it does not depend on which rank has the window."""
    latents, audio = (batch[name].to(device, non_blocking=True) for name in ("latents", "audio_emb"))
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    noise = torch.stack([torch.randn(latents.shape[1:], generator=each) for each in generators]).to(device)
    level = torch.cat([torch.rand(1, generator=each) for each in generators]).to(device)
    noisy = torch.lerp(latents, noise, level.view(-1, 1, 1, 1, 1))
    return functional.mse_loss(model(noisy, level, audio), noise - latents)


def log_step(path: Path, step: int, batch: dict, loss: float) -> None:
    """Rank 0 appends the step's global batch and loss."""
    parts = [(list(zip(batch["clip_id"], batch["start"].tolist(), strict=True)), loss)]
    if dist.is_initialized():
        parts *= dist.get_world_size()
        dist.all_gather_object(parts, parts[0])
        if dist.get_rank():
            return
    loss = sum(each for _, each in parts) / len(parts)
    with path.open("a") as file:
        print(json.dumps({"step": step, "loss": loss, "windows": [w for part, _ in parts for w in part]}), file=file)
    print(f"step {step}: loss {loss:.4f}")


def main() -> None:
    arguments = parse_arguments()
    cuda = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if cuda else torch.device("cpu")
    if cuda:
        torch.cuda.set_device(device)
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("nccl" if cuda else "gloo")
    batch_size = arguments.global_batch // int(os.environ.get("WORLD_SIZE", 1))

    dataset = ls.WindowDataset(
        arguments.store,
        length=arguments.length,
        streams=["latents", "audio_emb"],
        sampling="window",
        seed=arguments.seed,
        channels_first=True,
        dtype=torch.float32,
    )
    loader = ls.WindowLoader(dataset, batch_size, num_workers=arguments.workers, pin_memory=True)

    torch.manual_seed(arguments.seed)
    example = dataset[0]
    model = Denoiser(example["latents"].shape[0], example["audio_emb"].shape[1]).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    arguments.run.mkdir(parents=True, exist_ok=True)
    checkpoint, step = arguments.run / "checkpoint.pt", 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    network = DistributedDataParallel(model) if dist.is_initialized() else model

    while step < arguments.steps:
        for batch in loader:  # Each pass is the next epoch.
            first = step * arguments.global_batch + loader.rank * batch_size
            loss = flow_loss(network, batch, device, range(first, first + batch_size))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            log_step(arguments.run / "log.jsonl", step, batch, loss.item())
            if loader.rank == 0 and (step % arguments.save_every == 0 or step == arguments.steps):
                partial = checkpoint.with_suffix(".partial")
                torch.save({name: part.state_dict() for name, part in parts.items()} | {"step": step}, partial)
                partial.replace(checkpoint)
            if step == arguments.steps:
                break
    if loader.rank == 0:
        print(f"{dataset}\nwaiting on: {loader.stats()['waiting_on']}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
