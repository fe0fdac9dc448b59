"""A sample's arrays as lossless files, so that they are framed, resampled and aligned by the code that reads files."""

from __future__ import annotations

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from latentstore.errors import UsageError
from latentstore.format.dtypes import FLOATS, as_array
from latentstore.media import limits
from latentstore.media.audio import BLOCK_SAMPLES
from latentstore.storage.scratch import temporary_space
from latentstore.timeline import exact_rate, whole_number

_MOST_CHANNELS = 8
_MOST_LEVEL = 32  # 30 dB over full scale


def write_input(role: str, values: Any, rate: Any, folder: Path) -> Path:
    """`rate` is the video's `fps`, or the audio's `sample_rate`."""
    if isinstance(values, list) and values and all(hasattr(row, "shape") for row in values):
        values = [as_array(row, f"the sample's {role}") for row in values]
    array = as_array(values, f"the sample's {role}")
    if not array.size:
        raise UsageError(f"the sample's {role} is empty, of shape {list(array.shape)}")
    with temporary_space():
        if role == "video":
            return _write_video(_frames(array), rate, folder / "video array.nut")
        if role == "audio":
            return _write_sound(_channels(array), rate, folder / "audio array.wav")
        if array.ndim == 4 and 1 in (array.shape[1], array.shape[3]):
            array = array[:, 0] if array.shape[1] == 1 else array[..., 0]
        np.save(path := folder / f"{role} array.npy", array.astype(np.float32) if array.dtype.name in FLOATS else array)
        return path


def _frames(array: np.ndarray) -> np.ndarray:
    frames = array[None] if array.ndim == 3 else array
    if frames.ndim == 4 and frames.shape[3] != 3 and frames.shape[1] == 3:
        frames = frames.transpose(0, 2, 3, 1)
    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] != 3:
        raise UsageError(
            f"the sample's video is {array.dtype} {list(array.shape)}; give uint8 RGB from 0 to 255, as "
            "[frames, height, width, 3] or [frames, 3, height, width]"
        )
    limits.check_size(frames.shape[1], frames.shape[2], "the sample's video")
    return frames


def _channels(array: np.ndarray) -> np.ndarray:
    """float32 `[samples, channels]`. The longer axis is time."""
    sound = array[:, None] if array.ndim == 1 else array.T if array.shape[0] < array.shape[-1] else array
    if sound.ndim != 2 or sound.shape[1] > _MOST_CHANNELS or sound.dtype.name not in (*FLOATS, "int16"):
        raise UsageError(
            f"the sample's audio is {array.dtype} {list(array.shape)}; give floats from -1 to 1 or int16, as [samples] "
            f"or with an axis of up to {_MOST_CHANNELS} channels"
        )
    sound = sound.astype(np.float32) / (32768 if sound.dtype == np.int16 else 1)
    if _MOST_LEVEL < (peak := float(np.abs(sound).max())) < np.inf:
        raise UsageError(
            f"the sample's audio reaches {peak:g}, and floats run from -1 to 1; if they are int16 values, pass them as "
            "int16, or divide by 32768"
        )
    return sound


def _write_video(frames: np.ndarray, fps: Any, path: Path) -> Path:
    if fps is None and len(frames) > 1:
        raise UsageError("the sample's video is an array, which has no rate; add one to the sample, as in 'fps': 25")
    rate = Fraction(25) if fps is None else exact_rate(fps)
    if rate > limits.MAX_FPS or rate.denominator >= 2**31 // limits.MAX_FPS:
        raise UsageError(f"the sample's fps = {fps!r} is not a frame rate; use up to {limits.MAX_FPS}, or '30000/1001'")
    with av.open(f"file:{path}", "w") as container:
        stream: Any = container.add_stream("rawvideo", rate)
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], "rgb24"
        _mux(container, stream, (av.VideoFrame.from_ndarray(np.ascontiguousarray(each), "rgb24") for each in frames))
    return path


def _write_sound(sound: np.ndarray, rate: Any, path: Path) -> Path:
    if rate is None:
        raise UsageError(
            "the sample's audio is an array, which has no rate; add one to the sample, as in 'sample_rate': 16000"
        )
    rate = whole_number(rate, "the sample's sample_rate", 1000)
    if rate > limits.MAX_SAMPLE_RATE:
        raise UsageError(f"the sample's sample_rate = {rate} is past the limit of {limits.MAX_SAMPLE_RATE}")
    layout = {1: "mono", 2: "stereo"}.get(sound.shape[1], f"{sound.shape[1]}c")

    def frame(first: int) -> av.AudioFrame:
        block = np.ascontiguousarray(sound[first : first + BLOCK_SAMPLES]).reshape(1, -1)
        made = av.AudioFrame.from_ndarray(block, "flt", layout)
        made.sample_rate = rate
        return made

    with av.open(f"file:{path}", "w") as container:
        stream = container.add_stream("pcm_f32le", rate, layout=layout)
        _mux(container, stream, map(frame, range(0, len(sound), BLOCK_SAMPLES)))
    return path


def _mux(container: Any, stream: Any, frames: Iterable[Any]) -> None:
    for frame in frames:
        container.mux(stream.encode(frame))
    container.mux(stream.encode(None))
