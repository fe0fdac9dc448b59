"""The frame codec as stock zarr sees it, through the `zarr.codecs` entry point `latentstore.h264`."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from zarr.abc.codec import ArrayBytesCodec

from latentstore.errors import CorruptDataError, FormatError, UsageError
from latentstore.format import h264

NAME = "latentstore.h264"


@dataclass(frozen=True)
class H264Codec(ArrayBytesCodec):
    """Serialises a uint8 RGB chunk `[frames, H, W, 3]`. Frames that a last chunk lacks read as black."""

    is_fixed_size = False

    crf: int = 12

    def __post_init__(self) -> None:
        object.__setattr__(self, "crf", h264.check_crf(self.crf))

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        colour = dict(data["configuration"])
        crf = colour.pop("crf")
        if colour != h264.COLOUR:
            raise FormatError(f"{NAME} with {colour} is unknown to this release; upgrade latentstore")
        return cls(crf)

    def to_dict(self) -> dict[str, Any]:
        return {"name": NAME, "configuration": {"crf": self.crf, **h264.COLOUR}}

    def evolve_from_array_spec(self, array_spec: Any) -> Self:
        dtype, shape = array_spec.dtype.to_native_dtype(), array_spec.shape
        if dtype != np.uint8 or len(shape) != 4 or shape[3] != 3:
            raise UsageError(f"{NAME} takes uint8 [frames, height, width, 3], not {dtype} {list(shape)}")
        return self

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        raise NotImplementedError("an H.264 chunk has no fixed size")

    async def _encode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        data = await asyncio.to_thread(h264.encode, chunk_data.as_numpy_array(), self.crf)
        return chunk_spec.prototype.buffer.from_bytes(data)

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        frames = await asyncio.to_thread(_decode_padded, chunk_data.to_bytes(), chunk_spec.shape)
        return chunk_spec.prototype.nd_buffer.from_numpy_array(frames)


def _decode_padded(data: bytes, shape: tuple[int, ...]) -> np.ndarray:
    count = h264.count_frames(data)
    if not 1 <= count <= shape[0]:
        raise CorruptDataError(f"an H.264 chunk holds {count} frames, but should have 1 to {shape[0]}")
    frames = np.zeros(shape, np.uint8)
    h264.decode_into(data, frames[:count], range(count))
    return frames
