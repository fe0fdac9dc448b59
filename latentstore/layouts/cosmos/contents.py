"""The three kinds of pickle, checked and turned into rows. `name` is the file, for messages."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from latentstore.errors import MediaError
from latentstore.layouts.cosmos import rle
from latentstore.layouts.tensor_files import shaped
from latentstore.media import limits

_NESTED_TEXT = ("pickle", "ground_truth", "embeddings", "t5_xxl")
_PERSON = (133, 3)
_WRONG = "check that it is the right file"


def text_rows(loaded: Any, name: str) -> np.ndarray:
    """Floats `[tokens, channels]`: the array itself, the first of a list, or the one under the driving sets' keys."""
    if isinstance(loaded, Mapping):
        for key in _NESTED_TEXT:
            if not isinstance(loaded, Mapping) or key not in loaded:
                raise MediaError(f"{name} holds a dict with nothing under {' > '.join(_NESTED_TEXT)}; {_WRONG}")
            loaded = loaded[key]
    if isinstance(loaded, list | tuple) and loaded:
        loaded = loaded[0]
    if not isinstance(loaded, np.ndarray) or loaded.dtype.kind != "f":
        held = f"an array of {loaded.dtype}" if isinstance(loaded, np.ndarray) else f"a {type(loaded).__name__}"
        raise MediaError(f"{name} holds {held} where an array of floats should be; {_WRONG}")
    return shaped(loaded, name, "tokens", "channels")


@dataclass(frozen=True)
class Objects:
    """`runs[i]` is object `i`'s int32 `[runs, 3]`, of which frame `f` owns `offsets[i][f]:offsets[i][f + 1]`."""

    phrases: list[str]
    shape: tuple[int, ...]  # frames, height and width; empty if there are no objects
    runs: list[np.ndarray]
    offsets: list[np.ndarray]

    def frames(self, count: int) -> Iterator[np.ndarray]:
        for frame in range(count):
            parts = (runs[at[frame] : at[frame + 1]] for runs, at in zip(self.runs, self.offsets, strict=True))
            yield np.concatenate([np.empty((0, 3), np.int32), *parts])


def read_objects(loaded: Any, name: str, num_frames: int) -> Objects:
    """The objects' runs in the first `num_frames` frames."""
    if not isinstance(loaded, list | tuple):
        raise MediaError(f"{name} holds a {type(loaded).__name__}, not a list of objects; {_WRONG}")
    phrases, shapes, runs, offsets = [], [], [], []
    for number, entry in enumerate(loaded):
        try:
            phrases.append(str(entry["phrase"]))
            shape, counts = _mask(entry["segmentation_mask_rle"], num_frames)
            shapes.append(shape)
            if shape != shapes[0]:
                raise ValueError(f"its mask_shape is {shape}, and the first object's is {shapes[0]}")
        except (KeyError, IndexError, TypeError, ValueError, OverflowError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise MediaError(f"{name}, object {number}: {cause}; {_WRONG}") from None
        frames, firsts, lengths = rle.frame_runs(counts, shape[1] * shape[2])
        runs.append(np.stack([np.full(len(frames), number), firsts, lengths], 1, dtype=np.int32))
        offsets.append(np.searchsorted(frames, np.arange(num_frames + 1)))
    return Objects(phrases, shapes[0] if shapes else (), runs, offsets)


def _mask(mask: Any, num_frames: int) -> tuple[tuple[int, ...], np.ndarray]:
    shape, data = tuple(map(operator.index, mask["mask_shape"])), mask["data"]
    if len(shape) != 3 or min(shape) < 1 or shape[1] * shape[2] > limits.MAX_PIXELS:
        raise ValueError(f"its mask_shape, {shape}, is not a video's frames, height and width")
    if not num_frames <= shape[0] <= limits.MAX_SECONDS * limits.MAX_FPS:
        raise ValueError(f"its mask has {shape[0]} frames, and the video has {num_frames}")
    total = math.prod(shape)
    if isinstance(data, Mapping):
        # COCO runs down the columns, which is C order only if there is one column or one row.
        if sorted(data.get("size", (1, total))) != [1, total]:
            raise ValueError(f"its RLE has the size {data['size']}, not that of the flattened video, [{total}, 1]")
        data = data["counts"]
    counts = rle.decode_counts(data) if isinstance(data, bytes | str) else np.array(data, np.int64).reshape(-1)
    if counts.min(initial=0) < 0 or counts.sum(dtype=object) != total:
        raise ValueError(f"its runs do not add up to the {total} pixels of its mask_shape")
    return shape, counts


def read_people(loaded: Any, name: str) -> dict[int, np.ndarray]:
    """`[people, 133, 3]` for each frame that has any."""
    if not isinstance(loaded, Mapping):
        raise MediaError(f"{name} holds a {type(loaded).__name__}, not a dict from frame to people; {_WRONG}")
    frames = {}
    for key, people in loaded.items():
        try:
            frame = int(key) if isinstance(key, str) else operator.index(key)
            points = [np.asarray(person["body-keypoints"]) for person in people or ()]
            if frame < 0:
                raise ValueError("frames count from 0")
            if odd := [each for each in points if each.shape != _PERSON or each.dtype.kind not in "fiu"]:
                raise ValueError(f"body-keypoints is {odd[0].dtype} {list(odd[0].shape)}, not numbers [133, 3]")
        except (KeyError, IndexError, TypeError, ValueError) as error:
            cause = f"a person has no {error}" if isinstance(error, KeyError) else error
            raise MediaError(f"{name}, frame {key!r:.40}: {cause}; {_WRONG}") from None
        if points:
            frames[frame] = np.stack(points)
    return frames


def people_by_frame(people: Mapping[int, np.ndarray], count: int) -> Iterator[np.ndarray]:
    """Every frame's people, in one dtype."""
    dtype = np.result_type(*{points.dtype for points in people.values()} or {np.dtype(np.float16)})
    nobody = np.empty((0, *_PERSON), dtype)
    return (people.get(frame, nobody).astype(dtype) for frame in range(count))
