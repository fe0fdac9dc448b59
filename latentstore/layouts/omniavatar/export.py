"""Writing clips back as sample folders."""

from __future__ import annotations

import io
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
import torch

from latentstore.errors import CorruptDataError, NotFoundError, UsageError, WindowError
from latentstore.format.provenance import digest
from latentstore.layouts.omniavatar.files import FILES, FRAMES, STREAMS, reference_start
from latentstore.layouts.tensor_files import as_tensor
from latentstore.storage.fanout import map_ahead
from latentstore.storage.location import Location
from latentstore.store.clip import Clip
from latentstore.store.internals import find_record, record_of, table_of
from latentstore.store.store import Store

LIST_FILE = "samples.txt"

_DATASET_FILES = {"empty_text_emb": "neg_text_emb.pt", "masks": "mask.png", "latent_mask": "latent_mask.png"}
_UNSAFE = re.compile(r"^[.\s]|[.\s]$|[/\\:\x00-\x1f\x7f-\x9f\u2028\u2029]")
_MAX_NAME_BYTES = 200
_VIDEO_BATCH = 64


def folder_name(clip_id: str) -> str:
    """The id itself if it is one ordinary folder name; otherwise a likeness of it, made unique by its digest."""
    taken = clip_id in (LIST_FILE, *_DATASET_FILES.values())
    if not taken and not _UNSAFE.search(clip_id) and len(clip_id.encode()) <= _MAX_NAME_BYTES:
        return clip_id
    return f"{_UNSAFE.sub('_', clip_id)[:40]}-{digest(clip_id)[:12]}"


def clips_to_export(store: Store, where: str | None, dest: Location, overwrite: bool) -> list[str]:
    """Their ids. Refuses what can be refused before any file is written."""
    if missing := [name for name in STREAMS if name not in store.streams]:
        raise UsageError(f"{store.url} has no stream {missing[0]!r}; export a store of this layout or its recipe")
    if not overwrite and dest.children():
        raise UsageError(f"{dest.url} is not empty; name a new folder, or pass --overwrite")
    return table_of(store).select(["id"], where)["id"].to_pylist()


def export(store: Store, ids: Sequence[str], dest: Location, raw: bool = True) -> Iterator[tuple[str, str | None]]:
    """Write each clip's folder, and yield its id with the cause of its failure, if any. The list file comes last.

    The mask and the empty prompt's embedding go at the top, and also into the folder of a clip whose own differ.
    """
    top: dict[str, str | None] = {}  # the content that each of those files has

    def write(clip_id: str) -> tuple[str, str | None]:
        clip, folder = store[clip_id], folder_name(clip_id)
        try:
            with tempfile.TemporaryDirectory(prefix="latentstore-export-") as scratch:
                # All are read before any is written, so that a damaged clip leaves no half of a folder.
                files = _tensor_files(clip) | (_raw_files(clip, Path(scratch)) if raw else {})
                named = {FILES[role][0]: data for role, data in files.items()}
                for stream, name in _DATASET_FILES.items():
                    if (content := _content(clip, stream)) and content != top.get(stream):
                        named[name] = _dataset_file(clip, stream)
                for name, data in named.items():
                    dest.put(f"{folder}/{name}", data)
        except (CorruptDataError, NotFoundError, WindowError) as error:
            return clip_id, str(error)
        return clip_id, None

    for stream, name in _DATASET_FILES.items():
        holders = (store[each] for each in ids if stream in store.streams and _content(store[each], stream))
        if first := next(holders, None):
            dest.put(name, _dataset_file(first, stream))
            top[stream] = _content(first, stream)
    written = []
    for clip_id, cause in map_ahead(write, ids, threads=4):
        if cause is None:
            written.append(dest.url_of(folder_name(clip_id)))
        yield clip_id, cause
    dest.put(LIST_FILE, "".join(f"{line}\n" for line in written).encode())


def _tensor_files(clip: Clip) -> dict[str, bytes | Path]:
    timing = record_of(clip, "latents").spec.timing
    length = timing.length or FRAMES
    first = clip.read(0, length, ["latents", "masked_latents", "text_emb"])
    rows = clip.read(streams="audio_emb")["audio_emb"]
    about = {
        "total_video_frames": clip.valid_frames,
        "seq_len": len(rows),
        "fps": int(clip.fps) if clip.fps.denominator == 1 else float(clip.fps),
        "feature_dim": rows.shape[1],
    }
    text = first["text_emb"]
    files: dict[str, Any] = {
        "latents": {"input_latents": _latents(first["latents"]), "masked_latents": _latents(first["masked_latents"])},
        "audio_emb": {"audio_emb": as_tensor(rows), "metadata": clip.meta.get("audio_metadata") or about},
        "text_emb": as_tensor(text[None] if clip.streams["text_emb"].attrs.get("batch_axis", True) else text),
    }
    if "ref_latents" in clip.streams:
        values = clip.read(0, length, "ref_latents")["ref_latents"]
        files["ref_latents"] = {"ref_sequence_latents": _latents(values), "metadata": clip.meta.get("ref_metadata", {})}
    elif clip.streams["latents"].provenance.get("kind") != "imported" and timing.length:
        start = reference_start(clip.num_frames, length)
        files["ref_latents"] = {
            "ref_sequence_latents": _latents(clip.read(start, length, "latents")["latents"]),
            "metadata": {"ref_start": start, "total_frames": clip.valid_frames},
        }
    if "ode_path" in clip.streams:
        files["ode_path"] = as_tensor(np.moveaxis(clip.read(0, length, "ode_path")["ode_path"], 0, 2))
    return {role: _saved(value) for role, value in files.items()}


def _raw_files(clip: Clip, scratch: Path) -> dict[str, bytes | Path]:
    files: dict[str, bytes | Path] = {}
    if isinstance(caption := clip.meta.get("caption"), str):
        files["prompt"] = caption.encode()
    if "audio" in clip.streams and (hz := clip.streams["audio"].timing.hz):
        files["audio"] = _write_wav(scratch / "audio.wav", clip.read(streams="audio")["audio"], int(hz))
    if "frames" in clip.streams:
        files["video"] = _write_video(scratch / "video.mp4", clip)
    return files


def _write_wav(path: Path, samples: np.ndarray, rate: int) -> Path:
    """As 16-bit integers if that is exact, else as floats."""
    whole = np.clip(samples * 32768, -32768, 32767).astype(np.int16)
    exact = np.array_equal(whole / np.float32(32768), samples)
    codec, kind, values = ("pcm_s16le", "s16", whole) if exact else ("pcm_f32le", "flt", samples)
    with av.open(str(path), "w") as container:
        stream: Any = container.add_stream(codec, rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(values[None], format=kind, layout="mono")
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def _write_video(path: Path, clip: Clip) -> Path:
    height, width = clip.streams["frames"].shape[1:3]
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=clip.fps, options={"crf": "12", "preset": "veryfast"})
        stream.width, stream.height, stream.pix_fmt = width, height, "yuv444p" if (height | width) % 2 else "yuv420p"
        stream.codec_context.colorspace = 6  # BT.601, which the conversion from RGB uses
        for start in range(0, clip.valid_frames, _VIDEO_BATCH):
            for pixels in clip.read(start, min(_VIDEO_BATCH, clip.valid_frames - start), "frames")["frames"]:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode(None))
    return path


def _content(clip: Clip, stream: str) -> str | None:
    """The digest of a static stream; None if the clip has no such stream."""
    record = find_record(clip, stream)
    return record.content if record else None


def _dataset_file(clip: Clip, stream: str) -> bytes:
    values = clip.read(0, 1, stream)[stream]
    if stream == "empty_text_emb":
        return _saved(as_tensor(values[None]))
    keeps = clip.streams[stream].attrs.get("ones", "keep") == "keep"
    return cv2.imencode(".png", (values if keeps else 1 - values) * np.uint8(255))[1].tobytes()


def _latents(values: np.ndarray) -> torch.Tensor:
    return as_tensor(values.swapaxes(0, 1))


def _saved(value: Any) -> bytes:
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()
