"""`kind = "image"`: what a vision model makes of the frames."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from latentstore.encoders.image import ImageEncoder
from latentstore.encoders.settings import ImageSettings
from latentstore.ingestion.clip_settings import ClipSettings
from latentstore.ingestion.footage import FrameBatch
from latentstore.ingestion.kinds.base import FlippableStream, Producer, ProducerContext, StreamRecipe
from latentstore.ingestion.kinds.encoded import EncodedPictures
from latentstore.ingestion.kinds.vae import VaeProducer, VaeStream
from latentstore.ingestion.recipe_errors import suggest


class ImageStream(ImageSettings, FlippableStream):
    """A row for each frame, or for each valid start of the stream `at`; with `pool`, their static mean."""

    kind: Literal["image"]
    at: str | None = None

    @property
    def needs(self) -> tuple[str, ...]:
        return () if self.at is None else (self.at,)

    def check(self, name: str, clip: ClipSettings, streams: Mapping[str, StreamRecipe]) -> None:
        latents = [other for other, stream in streams.items() if isinstance(stream, VaeStream)]
        if self.at is not None and self.at not in latents:
            advice = suggest(self.at, latents) if latents else "remove it, to encode every frame"
            raise ValueError(f"streams.{name}.at = {self.at!r} names no vae stream; {advice}")
        if self.pool and self.chunk_rows:
            raise ValueError(f"streams.{name}.chunk_rows has no effect with pool = true; remove it")

    def producer(self, context: ProducerContext) -> Producer[Any]:
        starts = next((each.encoder.starts for each in context.needed.values() if isinstance(each, VaeProducer)), None)
        return ImageProducer(self, context, ImageEncoder(self._plain(ImageSettings), context.device, starts))


class ImageProducer(EncodedPictures[ImageStream]):
    def storage(self) -> dict[str, Any]:
        row = ("channel",) if self.stream.output == "embedding" else ("token", "channel")
        return super().storage() | {"dims": row if self.stream.pool else ("time", *row)}

    def pixels(self, batch: FrameBatch) -> np.ndarray:
        """Padding repeats frames, which must not count twice in a mean."""
        return batch.pixels[: len(batch.pixels) - batch.padding] if self.stream.pool else batch.pixels


KIND = ImageStream
