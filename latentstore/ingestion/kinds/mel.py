"""`kind = "mel"`: a mel spectrogram."""

from __future__ import annotations

from typing import Any, Literal

from latentstore.encoders.mel import MelEncoder
from latentstore.encoders.settings import MelSettings
from latentstore.ingestion.kinds.base import Producer, ProducerContext, StreamRecipe
from latentstore.ingestion.kinds.encoded import EncodedSound


class MelStream(MelSettings, StreamRecipe):
    """`[rows, n_mels]`, at `rate / hop_length` Hz."""

    kind: Literal["mel"]

    def producer(self, context: ProducerContext) -> Producer[Any]:
        producer = EncodedSound(self, context, MelEncoder(self._plain(MelSettings)))
        producer.uses_model = False
        return producer


KIND = MelStream
