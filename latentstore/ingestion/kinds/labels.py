"""`kind = "labels"`: a class id for each pixel."""

from __future__ import annotations

from typing import Any, Literal

from latentstore.ingestion.footage import Footage, SideRows
from latentstore.ingestion.kinds.base import (
    Producer,
    ProducerContext,
    SideProducer,
    StreamRecipe,
)
from latentstore.ingestion.pending_clip import PendingClip


class LabelsStream(StreamRecipe):
    """Exact class ids `[T, H, W]` from the labels input."""

    kind: Literal["labels"]

    def producer(self, context: ProducerContext) -> Producer[Any]:
        return LabelsProducer(self, context)


class LabelsProducer(SideProducer[LabelsStream]):
    role = "labels"

    def open(self, clip: PendingClip, footage: Footage, any_length: bool) -> SideRows:
        return footage.labels(any_length)


KIND = LabelsStream
