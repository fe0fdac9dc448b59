"""Stream kinds for ingest tests. Each call leaves a line in the file `log`, so that worker processes can be watched."""

import os
import time
from pathlib import Path

import numpy as np

from latentstore.encoders import FrameEncoder, StreamEncoder, TextEncoder


def calls(log):
    return Path(log).read_text().splitlines() if Path(log).exists() else []


class _Logging:
    def __init__(self, log, scale=1):
        self.log, self.scale = log, scale

    def record(self, line):
        with open(self.log, "a") as file:
            file.write(f"{line}\n")

    def load(self, device):
        self.record("load")


class Brightness(_Logging, FrameEncoder):
    """Each frame's mean. White frames give infinity."""

    batch = 1000

    def encode(self, frames):
        self.record(f"frames {len(frames)}")
        means = frames.mean(axis=(1, 2))
        return np.where(means > 250, np.inf, means) * self.scale


class Letters(_Logging, TextEncoder):
    max_tokens = 32

    def encode(self, prompt):
        self.record(f"text {prompt}")
        return np.array([[ord(letter)] for letter in f"<{prompt}"]) * self.scale


class Gated(_Logging, FrameEncoder):
    """Waits in clips of 13 frames for as long as the file `log`.gate exists."""

    batch = 1000

    def encode(self, frames):
        self.record(f"frames {len(frames)} {os.getpid()}")
        while len(frames) == 13 and os.path.exists(f"{self.log}.gate"):
            time.sleep(0.02)
        return frames.mean(axis=(1, 2))


class BadDecoder(_Logging, FrameEncoder):
    """Breaks its process's video decoder for the files `crash.mp4` and `hang.mp4`."""

    def load(self, device):
        from latentstore.media import Video

        working = Video.batches

        def batches(video):
            if video.name.endswith("crash.mp4"):
                os.abort()
            while video.name.endswith("hang.mp4"):
                time.sleep(1)
            return working(video)

        Video.batches = batches

    def encode(self, frames):
        return frames.mean(axis=(1, 2))


class Dark(_Logging, FrameEncoder):
    """A mask that keeps the dark pixels. Its batches line up with nobody else's."""

    batch, dtype = 5, "uint8"

    def encode(self, frames):
        self.record(f"frames {len(frames)}")
        return (frames[..., 0] < 128) * self.scale


class Sums(_Logging, StreamEncoder):
    """The sum of each row of each stream."""

    batch = 3

    def __init__(self, log, scale=1, pool=False):
        super().__init__(log, scale)
        self.pool = pool

    def encode(self, *streams):
        self.record(f"rows {len(streams[0])} {streams[0].dtype}")
        return np.stack([rows.reshape(len(rows), -1).sum(axis=1, dtype="float64") for rows in streams], 1) * self.scale
