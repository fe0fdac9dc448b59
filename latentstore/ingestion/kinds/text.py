"""`kind = "text"`: a T5 embedding."""

from __future__ import annotations

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from latentstore.encoders.registry import make_encoder
from latentstore.encoders.settings import TextSettings
from latentstore.ingestion.clip_job import CAPTION, Output
from latentstore.ingestion.kinds.base import (
    Producer,
    ProducerContext,
    StreamRecipe,
)
from latentstore.ingestion.kinds.encoded import EncodedText
from latentstore.ingestion.sources import Item


class TextStream(TextSettings, StreamRecipe):
    """A static `[tokens, D]` embedding of the caption, of another metadata `column`, or of a fixed `prompt`."""

    kind: Literal["text"]
    column: str = Field(default=CAPTION, min_length=1)

    @model_validator(mode="after")
    def _one_text(self) -> Self:
        if self.prompt is not None and self.column != CAPTION:
            raise ValueError("column and prompt both say what to encode; keep one of them")
        return self

    def settings(self) -> TextSettings:
        return self._plain(TextSettings)

    def producer(self, context: ProducerContext) -> Producer[Any]:
        producer = EncodedText if self.column == CAPTION else ColumnProducer
        return producer(self, context, make_encoder(self.kind, self.settings(), context.device))


class ColumnProducer(EncodedText[TextStream]):
    """`store.write.lineage` knows its streams by their provenance and `Output`."""

    def provenance(self) -> dict[str, Any]:
        return super().provenance() | {"column": self.stream.column}

    def output(self, item: Item) -> Output | str:
        column = self.stream.column
        text = item.meta.get(column)
        if isinstance(text, str):
            return Output(extra=text, shared=True)
        return f"no value in the column {column!r}" if text is None else f"a value in {column!r} that is not text"


KIND = TextStream
