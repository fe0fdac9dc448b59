"""What a clip needs when its source is a store. No I/O.

A derived stream names the streams that it came from in its attribute `made_from`, and its `inputs` is a digest of
theirs. In the clip's `sources` it needs whatever files they need, so an ingest that finds one changed drops it too.
In another store it also needs a role `stream:NAME` for each, whose digest is that stream's `identity`.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from latentstore.format.provenance import digest
from latentstore.format.records import ClipRecord, StreamRecord
from latentstore.ingestion.clip_job import CAPTION, ClipJob

_SECTIONS = ("inputs", "needs", "lacks", "length")


def identity(clip: ClipRecord, stream: StreamRecord) -> str:
    """Changes whenever the stream's values may have. What ingest made keeps it when it is copied."""
    ingested = stream.inputs and stream.name in clip.sources.get("needs", {})
    sizes = hashlib.sha256(b"".join(array.sizes.tobytes() for array in stream.arrays.values())).hexdigest()
    return digest([stream.encoder, stream.inputs if ingested else stream.content or stream.group, sizes])


def stream_role(name: str) -> str:
    return f"stream:{name}"


def file_roles(clip: ClipRecord, names: Iterable[str]) -> list[str]:
    """The inputs that these streams were made from, as far as the clip knows."""
    needs = clip.sources.get("needs", {})
    roles = (role for name in names for role in needs.get(name, ()))
    return [role for role in dict.fromkeys(roles) if not role.startswith(stream_role(""))]


@dataclass(frozen=True)
class Derivation:
    """An item's payload: the source's `clip`, and for each stream to make, its `materials` or what to copy."""

    clip: ClipRecord
    materials: Mapping[str, tuple[StreamRecord, ...]] = field(default_factory=dict)
    attrs: Mapping[str, dict[str, Any]] = field(default_factory=dict)  # which say so
    copies: Mapping[str, StreamRecord] = field(default_factory=dict)


@dataclass(frozen=True)
class StoredClipJob(ClipJob):
    """`digests` are those of every input, and `needs` the roles behind each output. No file is involved."""

    in_place: bool = False
    digests: Mapping[str, str] = field(default_factory=dict)
    needs: Mapping[str, list[str]] = field(default_factory=dict)

    def known_digests(self) -> dict[str, str]:
        return dict(self.digests)

    def inputs_of(self, name: str, digests: Mapping[str, str]) -> str | None:
        work: Derivation = self.item.payload
        if copy := work.copies.get(name):
            return copy.inputs or identity(work.clip, copy)
        return super().inputs_of(name, digests)

    def stale(self, digests: Mapping[str, str]) -> list[str]:
        def fresh(name: str) -> bool:
            if self.is_dependent(name):
                return self._follows_its_streams(name, digests)
            return self._stored_inputs(name) == self.inputs_of(name, digests)

        return self.with_dependents(name for name in self.outputs if not fresh(name))

    def is_dependent(self, name: str) -> bool:
        return super().is_dependent(name) and name not in self.item.payload.copies

    def meta(self) -> dict[str, Any]:
        return dict(self.live.meta) if self.in_place and self.live else super().meta()

    def sources(self, digests: Mapping[str, str], lacks: Mapping[str, str]) -> dict[str, Any]:
        own, theirs = self.live.sources if self.live else {}, self.item.payload.clip.sources
        merged = {**own, **{key: {**own.get(key, {}), **theirs.get(key, {})} for key in _SECTIONS}}
        seen = merged["inputs"]
        seen |= {role: ["", value] for role, value in digests.items() if seen.get(role, ["", None])[1] != value}
        merged["needs"] = {**self.recorded("needs"), **self.needs}
        merged["lacks"] = {name: lack for name, lack in merged["lacks"].items() if name not in self.outputs}
        if self.in_place:
            return merged
        if self.item.caption is None:
            seen.pop(CAPTION, None)
        kept = {**self.recorded("kept"), **theirs.get("kept", {})}
        return merged | {"meta": sorted(self.item.meta)} | ({"kept": kept} if kept else {})

    def known_lacks(self, stale: list[str]) -> dict[str, str]:
        return {}
