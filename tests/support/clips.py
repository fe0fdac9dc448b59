"""Small media files whose frames carry their number and whose sound has pulses at known times."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np

GRID = 4  # A frame's number is GRID x GRID black or white cells, one bit each.
PULSE_SECONDS = 0.01
AUDIO_CODECS = {
    ".wav": "pcm_s16le",
    ".flac": "flac",
    ".mp3": "libmp3lame",
    ".m4a": "aac",
    ".mp4": "aac",
    ".ts": "aac",
    ".opus": "libopus",
    ".webm": "libopus",
    ".mkv": "pcm_s16le",
    ".mov": "pcm_s16le",
    ".avi": "pcm_s16le",
}


def numbered_frames(numbers, size=(64, 64)):
    """uint8 `[n, H, W, 3]` showing `numbers` (or `range(numbers)`), each below 65536. `size` is (height, width).

    Numbers survive H.264 and any stretch, but not a crop or a pad: keep the aspect ratio, or fit by "stretch".
    """
    numbers = np.arange(numbers) if isinstance(numbers, int) else np.asarray(numbers, int)
    cells = (numbers[:, None] >> np.arange(GRID * GRID) & 1).reshape(-1, GRID, GRID).astype(np.uint8) * 200 + 28
    rows, columns = (np.arange(side) * GRID // side for side in size)
    return np.repeat(cells[:, rows][:, :, columns][..., None], 3, axis=3)


def frame_numbers(frames):
    """The numbers in uint8 frames `[n, H, W, 3]` or `[n, H, W]`, or in 0/1 masks made from them."""
    frames = np.asarray(frames)
    rows, columns = ((2 * np.arange(GRID) + 1) * side // (2 * GRID) for side in frames.shape[1:3])
    cells = frames[:, rows][:, :, columns].reshape(len(frames), GRID * GRID, -1).mean(axis=2)
    bits = cells > (0.5 if frames.max() <= 1 else 127)
    return (bits @ (1 << np.arange(GRID * GRID))).tolist()


def pulses(frames, num_frames, fps=25, rate=16_000):
    """float32 `[samples]` lasting `num_frames`: silence, and a 10 ms tone from the start of each of `frames`."""
    wave = np.zeros(int(num_frames * rate / Fraction(fps)), np.float32)
    tone = 0.8 * np.sin(2 * np.pi * 1000 * np.arange(int(PULSE_SECONDS * rate)) / rate)
    for frame in frames:
        part = wave[round(frame * rate / Fraction(fps)) :][: len(tone)]
        part[:] = tone[: len(part)]
    return wave


def pulse_seconds(wave, rate=16_000):
    """When each pulse in `wave` begins."""
    loud = np.flatnonzero(np.abs(np.asarray(wave)) > 0.25)
    return (loud[np.diff(loud, prepend=-rate) > PULSE_SECONDS * rate] / rate).tolist()


def pulse_frames(wave, fps=25, rate=16_000):
    """The frame at which each pulse in `wave` begins."""
    return [round(seconds * Fraction(fps)) for seconds in pulse_seconds(wave, rate)]


def write_video(
    path,
    frames,
    fps=25,
    size=(64, 64),
    *,
    audio=None,
    audio_rate=16_000,
    audio_codec=None,
    audio_start=0,
    times=None,
    codec=None,
    pix_fmt="yuv420p",
    options=None,
    container_options=None,
    configure=None,
):
    """Write a video, in the container that `path`'s extension names, and return its `Path`.

    `frames`: a count of numbered frames of `size`, RGB `[n, H, W, 3]`, grey `[n, H, W]`, or `av.VideoFrame`s.
    `audio`: float32 `[samples]` or `[channels, samples]`, or a list of the frames that get a pulse. It begins at
    `audio_start` seconds; a dict from seconds to samples writes a track with gaps.
    `times`: each frame's time in seconds, for a variable rate or a late start. `configure(stream)` sets tags.
    """
    path, fps = Path(path), Fraction(fps)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(frames, int):
        frames = numbered_frames(frames, size)
    if isinstance(audio, list | tuple | range):
        audio = pulses(audio, len(frames), fps, audio_rate)
    codec = codec or ("libvpx-vp9" if path.suffix.lower() == ".webm" else "libx264")
    if options is None:
        options = {"crf": "12", "preset": "veryfast", "g": "25"} if codec == "libx264" else {}
    with av.open(f"file:{path}", "w", options=container_options) as container:
        stream = container.add_stream(codec, rate=fps, options=options)
        first = _video_frame(frames[0])
        stream.width, stream.height, stream.pix_fmt = first.width, first.height, pix_fmt
        stream.codec_context.thread_count = 1
        tick = stream.codec_context.time_base = 1 / fps if times is None else Fraction(1, 60_000)
        if configure:
            configure(stream)
        sound = [] if audio is None else _audio_packets(container, path, audio, audio_rate, audio_codec, audio_start)
        scaler, pictures = av.video.reformatter.VideoReformatter(), []
        for number, pixels in enumerate(frames):
            frame = _video_frame(pixels)
            if frame.format.name != pix_fmt:
                frame = scaler.reformat(frame, format=pix_fmt, threads=1)
            frame.pts, frame.time_base = number if times is None else round(times[number] / tick), tick
            pictures += stream.encode(frame)
        pictures += stream.encode(None)
        for packet in pictures:
            packet.duration = packet.duration or round(1 / fps / packet.time_base)
        container.mux(sorted(pictures + sound, key=lambda packet: (packet.dts or 0) * float(packet.time_base)))
    return path


def write_lossless(path, frames, fps=25):
    """Write grey uint8 or uint16 `[n, H, W]` exactly, as FFV1; use `.mkv`."""
    pix_fmt = "gray" if frames.dtype == np.uint8 else "gray16le"
    return write_video(path, frames, fps, codec="ffv1", pix_fmt=pix_fmt)


def write_audio(path, wave, rate=16_000, codec=None):
    """Write float32 `[samples]` or `[channels, samples]` in the format that `path`'s extension names."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(f"file:{path}", "w") as container:
        container.mux(_audio_packets(container, path, wave, rate, codec, 0))
    return path


def read_clip(path, cut=None, **framing):
    """All frames of a video through the media layer, and the closed `Video`."""
    from latentstore.media import Framing, open_video

    with open_video(path, Framing(**framing), cut) as video:
        return np.concatenate(list(video.batches())), video


def _video_frame(pixels):
    if isinstance(pixels, av.VideoFrame):
        return pixels
    name = "rgb24" if pixels.ndim == 3 else "gray" if pixels.dtype == np.uint8 else "gray16le"
    return av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format=name)


def _audio_packets(container, path, audio, rate, codec, start):
    pieces = audio if isinstance(audio, dict) else {start: audio}
    pieces = {seconds: np.atleast_2d(np.asarray(wave, np.float32)) for seconds, wave in pieces.items()}
    channels = len(next(iter(pieces.values())))
    layout = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}.get(channels, f"{channels} channels")
    stream = container.add_stream(codec or AUDIO_CODECS[path.suffix.lower()], rate=rate, layout=layout)
    packets = []
    for seconds, wave in pieces.items():
        for first in range(0, wave.shape[1], 1024):
            packed = np.ascontiguousarray(wave[:, first : first + 1024].T).reshape(1, -1)
            frame = av.AudioFrame.from_ndarray(packed, format="flt", layout=layout)
            frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), round(seconds * rate) + first
            packets += stream.encode(frame)
    return packets + stream.encode(None)
