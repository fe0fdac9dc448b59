"""`kind = "whisper"`: the states of Whisper's encoder."""

from __future__ import annotations

from typing import Any, Literal

from latentstore.encoders.settings import WhisperSettings
from latentstore.encoders.whisper import WhisperEncoder
from latentstore.ingestion.kinds.base import Producer, ProducerContext, StreamRecipe
from latentstore.ingestion.kinds.encoded import EncodedSound


class WhisperStream(WhisperSettings, StreamRecipe):
    """`[rows, states, width]`, at 50 Hz."""

    kind: Literal["whisper"]

    def producer(self, context: ProducerContext) -> Producer[Any]:
        return WhisperProducer(self, context, WhisperEncoder(self._plain(WhisperSettings), context.device))


class WhisperProducer(EncodedSound[WhisperStream]):
    def storage(self) -> dict[str, Any]:
        return super().storage() | {"dims": ("time", "state", "channel")}


KIND = WhisperStream
