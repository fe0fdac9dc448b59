"""What a store's clips have in common: one encoder per stream name, and one type per metadata column."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from latentstore.errors import ConflictError
from latentstore.format.provenance import differences, encoder_id

MAX_COLUMNS = 1000


@dataclass(frozen=True)
class Slot:
    """One encoder's use of a stream name. A name's slots are numbered, and a number is never used again."""

    name: str
    number: int
    encoder: str
    provenance: Mapping[str, Any]
    companion: str | None = None  # the second key that the stream adds to a sample

    def column(self, field: str) -> str:
        """The name of one of this slot's columns in a catalog segment."""
        return f"{field}:{self.name}@{self.number}"


@dataclass(frozen=True)
class Schema:
    streams: Mapping[str, Slot] = field(default_factory=dict)  # what readers get
    incoming: Mapping[str, Slot] = field(default_factory=dict)  # replacements that are not complete yet
    columns: Mapping[str, str] = field(default_factory=dict)  # "bool", "int", "float" or "text"

    @property
    def slots(self) -> list[Slot]:
        return [*self.streams.values(), *self.incoming.values()]

    def slot(self, name: str, encoder: str) -> Slot | None:
        both = (self.streams.get(name), self.incoming.get(name))
        return next((slot for slot in both if slot and slot.encoder == encoder), None)

    def with_stream(
        self, name: str, provenance: Mapping[str, Any], companion: str | None = None, may_replace: bool = False
    ) -> Schema:
        """This schema with a place for the stream. Raises `ConflictError` if that would mix two encoders."""
        encoder = encoder_id(provenance)
        slot, current = self.slot(name, encoder), self.streams.get(name)
        if slot and companion in (None, slot.companion):
            return self
        for other in self.slots:
            if name == other.companion or companion == other.name:
                owner, taken = (other.name, name) if name == other.companion else (name, companion)
                raise ConflictError(
                    f"stream {taken!r} collides with the key that stream {owner!r} adds to a sample; rename one of them"
                )
        if slot:
            slot = replace(slot, companion=companion)
        elif current is None:
            slot = Slot(name, 0, encoder, provenance, companion)
        elif may_replace:
            slot = Slot(name, self.incoming.get(name, current).number + 1, encoder, provenance, companion)
        else:
            raise ConflictError(
                f"stream {name!r} was made by another encoder ({'; '.join(differences(current.provenance, provenance))}"
                f"); use a new stream name, or replace it in every clip with `--replace {name}` or "
                f"`Writer(..., replace=[{name!r}])`"
            )
        if current is None or current.encoder == encoder:
            return replace(self, streams={**self.streams, name: slot})
        return replace(self, incoming={**self.incoming, name: slot})

    def promoted(self, name: str) -> Schema:
        """This schema with the stream's replacement made current."""
        waiting = {other: slot for other, slot in self.incoming.items() if other != name}
        return replace(self, streams={**self.streams, name: self.incoming[name]}, incoming=waiting)

    def with_meta(self, meta: Mapping[str, Any]) -> Schema:
        """This schema with columns for `meta`. Whole numbers widen to floats, and a text column takes anything.

        A number or flag column never turns into text, because that would break every filter on it.
        """
        changed = {}
        for key, value in meta.items():
            known, kind = self.columns.get(key), column_type(value)
            if kind is None or known in (kind, "text") or (known, kind) == ("float", "int"):
                continue
            if known is not None and (known, kind) != ("int", "float"):
                held = "true or false" if known == "bool" else "numbers"
                raise ConflictError(
                    f"metadata {key!r} is {value!r:.60}, but the store's column holds {held}; "
                    "correct the value, leave it empty, or give it another name"
                )
            changed[key] = kind
        if not changed:
            return self
        columns = {**self.columns, **changed}
        if len(columns) > MAX_COLUMNS:
            raise ConflictError(f"a store has at most {MAX_COLUMNS} metadata columns; nest the rest under one key")
        return replace(self, columns=columns)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Schema:
        streams, incoming = ({name: Slot(**slot) for name, slot in data[k].items()} for k in ("streams", "incoming"))
        return cls(streams, incoming, data["columns"])


def column_type(value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int):
        return "int" if -(2**63) <= value < 2**63 else "text"
    return "float" if isinstance(value, float) else "text"
