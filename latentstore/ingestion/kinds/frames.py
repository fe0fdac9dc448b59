"""`kind = "frames"`: the pictures themselves."""

from __future__ import annotations

from fractions import Fraction
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from latentstore.format import codecs
from latentstore.ingestion.footage import FrameBatch
from latentstore.ingestion.kinds.base import (
    Extent,
    FlippableStream,
    PictureProducer,
    Producer,
    ProducerContext,
    Recipient,
    RowWriter,
)
from latentstore.ingestion.pending_clip import WritableClip
from latentstore.store.write.sink import Encoding


class FramesStream(FlippableStream):
    """uint8 `[T, H, W, 3]`, RGB."""

    kind: Literal["frames"]
    codec: str = "h264"
    crf: Annotated[int, Field(ge=0, le=51, strict=True)] | None = None
    quality: Annotated[int, Field(ge=1, le=100, strict=True)] | None = None

    @model_validator(mode="after")
    def _by_codec(self) -> Self:
        codec = codecs.choose(self.codec, self.compress)
        if codec.lossy:
            self._refuse_unused(("compress",), 'codec = "lossless"')
        elif self.quality is None:
            return self  # `crf` is ignored, so that --set can make a recipe that has one lossless.
        settings = codecs.settings(self.codec, quality=self.quality, crf=self.crf)
        assert codec.level is not None, "a lossless codec has refused `quality`"
        self._default_to(codec.level.key, settings[codec.level.key])
        self._default_to("chunk_rows", codec.chunk_rows)
        codec.check_chunk_rows(self.chunk_rows or 1)
        return self

    def codec_settings(self) -> dict[str, Any]:
        """The codec, and the one of `crf` and `quality` that it heeds."""
        level = codecs.choose(self.codec).level
        return {"codec": self.codec} | ({level.key: getattr(self, level.key)} if level else {})

    def producer(self, context: ProducerContext) -> Producer[Any]:
        return FramesProducer(self, context)


class FramesProducer(PictureProducer[FramesStream]):
    def own_provenance(self) -> dict[str, Any]:
        return {"kind": self.stream.kind, "settings": self.stream.codec_settings()}

    def storage(self) -> dict[str, Any]:
        return super().storage() | self.stream.codec_settings()

    def estimate_bytes(self, extent: Extent) -> float:
        return frames_bytes(extent.pixels, compress=self.stream.compress, **self.stream.codec_settings())

    def start(self, clip: WritableClip, fps: Fraction, shared: dict[str, Any]) -> Recipient:
        return _PixelWriter(clip, self)


class _PixelWriter(RowWriter):
    def push(self, batch: FrameBatch) -> None:
        self.append(self.producer.oriented(batch.pixels, 2))


def frames_bytes(pixels: float, **storage: Any) -> float:
    """About what so many pixels take. `storage` holds fields of `Encoding`."""
    encoding = Encoding(**storage)
    return pixels * encoding.stored_as.bytes_per_pixel(encoding.level)


KIND = FramesStream
