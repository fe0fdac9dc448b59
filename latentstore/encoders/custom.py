"""Stream kinds of the user's own: four small base classes, and their adapters to what ingest asks of an encoder."""

from __future__ import annotations

import importlib
import json
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from latentstore.encoders.base import Encoder, EncoderPass, Wave, as_stored, samples_of
from latentstore.encoders.runs import PerFrameRun, Window
from latentstore.encoders.runtime import model_time, resolve_device
from latentstore.errors import LatentStoreError, ModelError, UsageError
from latentstore.format.dtypes import FLOATS, numpy_dtype
from latentstore.timeline import PerFrame, Timing, whole_number


class _UserEncoder:
    #: Raise this when the values change; a store then knows that its stream came from another encoder.
    version: int | str = 1
    #: The stored type, as numpy names it, or "bfloat16".
    dtype: str = "float32"
    #: The shape of one row. If given, it is checked, and dry runs can estimate the stream's size.
    row_shape: tuple[int, ...] | None = None

    def load(self, device: str) -> None:
        """Load models here, not in `__init__`: this runs once, before the first `encode`, and only if there is work."""


class FrameEncoder(_UserEncoder, ABC):
    """Makes one row per frame. `encode` gets `batch` consecutive frames of one clip at a time, or the last few."""

    batch: int = 16

    @abstractmethod
    def encode(self, frames: np.ndarray) -> Any:
        """uint8 `[n, H, W, 3]` RGB to an array or tensor `[n, ...]`."""


class AudioEncoder(_UserEncoder, ABC):
    """Makes one row per video frame from a clip's whole sound, at `rate` samples a second."""

    rate: int = 16_000

    @abstractmethod
    def encode(self, wave: np.ndarray, num_frames: int, fps: Fraction) -> Any:
        """Mono float32, padded with zeros to the clip's span, to an array or tensor `[num_frames, ...]`."""


class TextEncoder(_UserEncoder, ABC):
    """Makes one array per distinct caption. Zero rows pad it to `max_tokens`, if that is set."""

    max_tokens: int | None = None

    @abstractmethod
    def encode(self, prompt: str) -> Any:
        """The caption, as written, to an array or tensor `[tokens, ...]`."""


class StreamEncoder(_UserEncoder, ABC):
    """Makes one row for each stored row of the streams that the recipe's `made_from` names, `batch` at a time."""

    batch: int = 64
    #: Store the mean of a clip's rows, as a static stream.
    pool: bool = False

    @abstractmethod
    def encode(self, *rows: Any, **_: Any) -> Any:
        """An array `[n, ...]` of each stream, with bfloat16 as float32, to an array or tensor `[n, ...]`."""


class _Adapter:
    _unit = "frame"

    def __init__(self, kind: str, options: dict[str, Any], device: str, user: Any) -> None:
        self._kind, self._options, self._device, self._user = kind, options, device, user
        self._lock, self._loaded = threading.Lock(), False
        self._row_shape = None if user.row_shape is None else tuple(user.row_shape)
        self._dtype = numpy_dtype(user.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return make_custom, (self._kind, self._options, self._device)

    def provenance(self) -> dict[str, Any]:
        version = str(self._user.version)
        model = {"name": type(self._user).__name__, "revision": version, "weights": f"version:{version}"}
        options = json.loads(json.dumps(self._options, default=str))  # TOML has dates, and JSON has not.
        return {"kind": self._kind, "model": model, "settings": options, "dtype": self._dtype.name}

    def estimate_bytes(self, num_frames: int, fps: Fraction, size: tuple[int, int]) -> int:
        return (
            0 if self._user.row_shape is None else num_frames * math.prod(self._user.row_shape) * self._dtype.itemsize
        )

    @contextmanager
    def _users_code(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except LatentStoreError:
                raise
            except Exception as error:
                raise ModelError(f"kind {self._kind!r} failed: {type(error).__name__}: {error}") from error

    def load(self) -> None:
        with self._users_code():
            # Resolving a device imports torch, which a class with nothing to load should not pay for.
            if not self._loaded and type(self._user).load is not _UserEncoder.load:
                self._user.load(resolve_device(self._device))
            self._loaded = True

    def _call(self, rows: int | None, *arguments: Any) -> np.ndarray:
        self.load()
        with self._users_code(), model_time:
            values = self._to_numpy(self._user.encode(*arguments))
        if not values.ndim or (rows is not None and len(values) != rows):
            wanted = "[tokens, ...]" if rows is None else f"one row per {self._unit}, [{rows}, ...]"
            raise ModelError(f"kind {self._kind!r}: encode returned shape {list(values.shape)}; return {wanted}")
        if self._row_shape is not None and values.shape[1:] != self._row_shape:
            found, declared = list(values.shape[1:]), list(self._row_shape)
            raise ModelError(f"kind {self._kind!r}: encode returned rows of {found}, but its row_shape is {declared}")
        return values

    def _to_numpy(self, result: Any) -> np.ndarray:
        if hasattr(result, "detach"):
            result = result.detach().cpu()
            result = (result.float() if str(result.dtype) == "torch.bfloat16" else result).numpy()
        values = np.array(result)  # A copy: the user may fill the same buffer again.
        if values.dtype.kind not in "biuf" and values.dtype.name != "bfloat16":
            raise ModelError(
                f"kind {self._kind!r}: encode returned {type(result).__name__}; return an array of numbers"
            )
        with np.errstate(invalid="ignore"):
            stored = as_stored(values, self._dtype.name)
        if self._dtype.kind in "biu" and not np.array_equal(stored, values):
            raise ModelError(f"kind {self._kind!r}: its values do not fit dtype {self._dtype.name}; widen `dtype`")
        return stored


class _Frames(_Adapter):
    takes: Literal["frames"] = "frames"

    def start(self, fps: Fraction) -> EncoderPass:
        return PerFrameRun(self._encode, lambda _: whole_number(self._user.batch, f"{self._kind}.batch", 1))

    def _encode(self, windows: Sequence[Window]) -> np.ndarray:
        frames = np.stack([window[0].pixels for window in windows])
        for pixels, (frame,) in zip(frames, windows, strict=True):
            if frame.keep is not None:
                pixels[~frame.keep] = 128
        return self._call(len(frames), frames)


class _Audio(_Adapter):
    takes: Literal["audio"] = "audio"
    timing: Timing = PerFrame()

    def __init__(self, kind: str, options: dict[str, Any], device: str, user: Any) -> None:
        super().__init__(kind, options, device, user)
        self.rate = whole_number(user.rate, f"{kind}.rate", 1)

    def encode(self, wave: Wave, num_frames: int, fps: Fraction) -> Iterator[np.ndarray]:
        samples = samples_of(wave, 0, math.floor(num_frames * self.rate / Fraction(fps)))
        yield self._call(num_frames, samples, num_frames, fps)


class _Text(_Adapter):
    takes: Literal["text"] = "text"

    def estimate_bytes(self, num_frames: int, fps: Fraction, size: tuple[int, int]) -> int:
        return super().estimate_bytes(self._user.max_tokens or 0, fps, size)

    def encode(self, prompt: str) -> tuple[np.ndarray, int]:
        values = self._call(None, prompt)
        limit = self._user.max_tokens or len(values)
        if len(values) > limit:
            raise ModelError(
                f"kind {self._kind!r}: encode returned {len(values)} rows; cut them to max_tokens = {limit}"
            )
        padded = np.zeros((limit, *values.shape[1:]), values.dtype)
        padded[: len(values)] = values
        return padded, len(values)


class _Streams(_Adapter):
    takes: Literal["streams"] = "streams"
    _unit = "row that it is given"

    def __init__(self, kind: str, options: dict[str, Any], device: str, user: Any) -> None:
        super().__init__(kind, options, device, user)
        self.batch, self.pool = whole_number(user.batch, f"{kind}.batch", 1), bool(user.pool)
        if self.pool and self._dtype.name not in FLOATS:
            raise UsageError(f"pool takes a mean, which {self._dtype.name} cannot hold; use a float `dtype`")

    def estimate_bytes(self, num_frames: int, fps: Fraction, size: tuple[int, int]) -> int:
        return super().estimate_bytes(1 if self.pool else num_frames, fps, size)

    def encode(self, *rows: np.ndarray) -> np.ndarray:
        return self._call(len(rows[0]), *rows)


_ADAPTERS: dict[type, type] = {FrameEncoder: _Frames, AudioEncoder: _Audio, TextEncoder: _Text, StreamEncoder: _Streams}


def make_custom(kind: str, options: dict[str, Any], device: str) -> Encoder:
    """Import "package.module:Class" and make it, with `options` as keyword arguments."""
    module_name, _, class_name = kind.partition(":")
    try:
        user_class = getattr(importlib.import_module(module_name), class_name)
    except Exception as error:
        raise UsageError(
            f"kind {kind!r} cannot be imported ({type(error).__name__}: {error}); check its spelling, and install the "
            "module or put its folder on PYTHONPATH"
        ) from error
    for base, adapter in _ADAPTERS.items():
        if isinstance(user_class, type) and issubclass(user_class, base):
            try:
                return adapter(kind, options, device, user_class(**options))
            except Exception as error:
                raise UsageError(f"kind {kind!r} cannot be made with the keys {sorted(options)}: {error}") from error
    raise UsageError(
        f"kind {kind!r} must subclass FrameEncoder, AudioEncoder, TextEncoder or StreamEncoder of latentstore.encoders"
    )
