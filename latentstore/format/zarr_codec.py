"""The frame codecs as stock zarr sees them, through the `zarr.codecs` entry points that bear their names."""

from __future__ import annotations

import asyncio
import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from zarr.abc.codec import ArrayBytesCodec

from latentstore.errors import CorruptDataError, FormatError, UsageError
from latentstore.format import h264, jpeg


@dataclass(frozen=True)
class _FrameCodec(ArrayBytesCodec):
    """Serialises a uint8 RGB chunk `[frames, H, W, 3]`. A subclass has one field, which sets its quality."""

    is_fixed_size = False
    name: ClassVar[str]
    colour: ClassVar[dict[str, str]]

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        colour = dict(data["configuration"])
        settings = {field.name: colour.pop(field.name) for field in dataclasses.fields(cls)}
        if colour != cls.colour:
            raise FormatError(f"{cls.name} with {colour} is unknown to this release; upgrade latentstore")
        return cls(**settings)

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, "configuration": dataclasses.asdict(self) | self.colour}

    def evolve_from_array_spec(self, array_spec: Any) -> Self:
        dtype, shape = array_spec.dtype.to_native_dtype(), array_spec.shape
        if dtype != np.uint8 or len(shape) != 4 or shape[3] != 3:
            raise UsageError(f"{self.name} takes uint8 [frames, height, width, 3], not {dtype} {list(shape)}")
        return self

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        raise NotImplementedError(f"a chunk of {self.name} has no fixed size")

    async def _encode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        data = await asyncio.to_thread(self._to_bytes, chunk_data.as_numpy_array())
        return chunk_spec.prototype.buffer.from_bytes(data)

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        frames = np.zeros(chunk_spec.shape, np.uint8)
        await asyncio.to_thread(self._fill, chunk_data.to_bytes(), frames)
        return chunk_spec.prototype.nd_buffer.from_numpy_array(frames)

    def _to_bytes(self, frames: np.ndarray) -> bytes:
        raise NotImplementedError

    def _fill(self, data: bytes, frames: np.ndarray) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class H264Codec(_FrameCodec):
    """Frames that a last chunk lacks read as black."""

    name = "latentstore.h264"
    colour = h264.COLOUR

    crf: int = h264.DEFAULT_CRF

    def __post_init__(self) -> None:
        object.__setattr__(self, "crf", h264.check_crf(self.crf))

    def _to_bytes(self, frames: np.ndarray) -> bytes:
        return h264.encode(frames, self.crf)

    def _fill(self, data: bytes, frames: np.ndarray) -> None:
        count = h264.count_frames(data)
        if not 1 <= count <= len(frames):
            raise CorruptDataError(f"an H.264 chunk holds {count} frames, but should have 1 to {len(frames)}")
        h264.decode_into(data, frames[:count], range(count))


@dataclass(frozen=True)
class JpegCodec(_FrameCodec):
    """A chunk is one frame."""

    name = "latentstore.jpeg"
    colour = jpeg.COLOUR

    quality: int = jpeg.DEFAULT_QUALITY

    def __post_init__(self) -> None:
        object.__setattr__(self, "quality", jpeg.check_quality(self.quality))

    def _to_bytes(self, frames: np.ndarray) -> bytes:
        return jpeg.encode(frames, self.quality)

    def _fill(self, data: bytes, frames: np.ndarray) -> None:
        jpeg.check_chunk_rows(len(frames))
        jpeg.decode_into(data, frames, frames.shape[1:])


SERIALIZERS: dict[str, type[H264Codec | JpegCodec]] = {"h264": H264Codec, "jpeg": JpegCodec}
