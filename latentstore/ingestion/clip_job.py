"""What a clip still needs, from its item and its last write. No I/O.

A clip's record keeps, as `sources`: `inputs`, the stamp and digest of each role; `needs`, the roles behind each stream;
`lacks`, the streams that its files turned out not to give, so that a re-run need not look again; `length`, the digest
of each side file that its length was found with; `meta`, the metadata keys that came from a source; and, if there are
any, `kept`: the streams that were made with another `Output.extra` and found to be the same.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from latentstore.format.provenance import digest
from latentstore.format.records import ClipRecord, StreamRecord
from latentstore.ingestion.sources import Item
from latentstore.ingestion.sources.metadata import without_secrets
from latentstore.store.made_from import MADE_FROM, made_from
from latentstore.store.write.lineage import column_of, is_of_other_text, values_digest, without_outdated_dependents

# Inputs that are values in the item rather than files.
CAPTION, CUT = "caption", "cut"
FACE_TRACK = "face_track"  # the role of the file that a moving crop follows


@dataclass(frozen=True)
class Output:
    """A stream that an item should have. It is made again when one of `needs`, or `extra`, changes.

    `needs` holds roles of the item's files, `CAPTION` and `CUT`. `extra` is any JSON value. A `shared` stream is static
    and depends on no file, so clips that agree on the rest get the same stream, made once. `alike` holds other
    values of `extra` that give some clips the same stream; one stored with such a value stays if `Converter.unchanged`.
    A *dependent* stream is made from the stored `streams`, given by name and encoder, and again whenever one of them
    is. Its `needs` are theirs, and it reads none of those files.
    """

    needs: tuple[str, ...] = ()
    extra: Any = None
    shared: bool = False
    alike: tuple[Any, ...] = ()
    streams: tuple[tuple[str, str], ...] = ()

    def inputs(self, digests: Mapping[str, str]) -> str | None:
        """The digest of all that the stream is made from; None while a file's own is unknown."""
        return _inputs(self, self.extra, digests)


def _inputs(output: Output, extra: Any, digests: Mapping[str, str]) -> str | None:
    if any(role not in digests for role in output.needs):
        return None
    return digest([{role: digests[role] for role in output.needs}, extra])


@dataclass(frozen=True)
class ClipJob:
    """One clip's work, as sent to a worker."""

    item: Item
    previous: ClipRecord | None  # may be a tombstone
    outputs: Mapping[str, Output]  # a dependent one after its streams
    lacking: Mapping[str, str]  # streams that the item has no input for, and why
    encoders: Mapping[str, str]  # of every stream that the converter knows
    stamps: Mapping[str, str]  # of the files that the outputs need
    length_roles: tuple[str, ...] = ()
    borrowed: Mapping[str, StreamRecord] = field(default_factory=dict)  # shared streams that exist already
    annotations: Mapping[str, Any] = field(default_factory=dict)  # which lie over the clip's own metadata
    outside: Mapping[str, StreamRecord] = field(default_factory=dict)  # another store's, which outputs depend on

    @property
    def live(self) -> ClipRecord | None:
        return self.previous if self.previous and not self.previous.deleted else None

    def recorded(self, section: str) -> Mapping[str, Any]:
        return self.live.sources.get(section, {}) if self.live else {}

    def known_digests(self) -> dict[str, str]:
        """The digest of every input that need not be read: values, and files whose stamp is as it was."""
        item, seen = self.item, self.recorded("inputs")
        follows = [FACE_TRACK] if FACE_TRACK in item.inputs else []  # A track that comes or goes changes the crop.
        known = {CUT: digest([str(item.start_seconds or 0), str(item.end_seconds), item.crop, *follows])}
        if item.caption is not None:
            known[CAPTION] = digest(item.caption)
        return known | {role: seen[role][1] for role, stamp in self.stamps.items() if seen.get(role, [""])[0] == stamp}

    def files_for(self, names: Iterable[str]) -> set[str]:
        """The roles of the files that these outputs are made from."""
        outputs = (self.outputs[name] for name in names if not self.is_dependent(name))
        return {role for output in outputs for role in output.needs if role in self.stamps}

    def is_dependent(self, name: str) -> bool:
        return bool(self.outputs[name].streams)

    def with_dependents(self, names: Iterable[str]) -> list[str]:
        """These outputs, and all that depend on them."""
        found = set(names)
        for name, output in self.outputs.items():
            if any(other in found for other, _ in output.streams):
                found.add(name)
        return [name for name in self.outputs if name in found]

    def held(self, name: str, encoder: str) -> StreamRecord | None:
        return self.outside.get(name) or (self.live.stream(name, encoder) if self.live else None)

    def without(self, name: str, reason: str) -> Self:
        """This job, less a dependent stream that cannot be made. One that the clip has outlives what it came from."""
        lacking = {} if self.held(name, self.encoders[name]) else {name: reason}
        outputs = {other: output for other, output in self.outputs.items() if other != name}
        return replace(self, outputs=outputs, lacking={**self.lacking, **lacking})

    def _follows_its_streams(self, name: str, digests: Mapping[str, str]) -> bool:
        """Whether a dependent output is true to the streams that the clip has now, or is known to lack one."""
        streams = [stream for pair in self.outputs[name].streams if (stream := self.held(*pair))]
        if len(streams) == len(self.outputs[name].streams):
            return self._stored_inputs(name) == values_digest(streams)
        return self.recorded("lacks").get(name, [None])[0] == self._lack(name, digests)

    def inputs_of(self, name: str, digests: Mapping[str, str]) -> str | None:
        return self.outputs[name].inputs(digests)

    def made_alike(self, digests: Mapping[str, str]) -> dict[str, Any]:
        """The stale outputs that were made from these same inputs with one of their `alike` values, and that value."""
        return {
            name: extra
            for name in self.stale(digests)
            for extra in self.outputs[name].alike
            if (inputs := self._stored_inputs(name)) and inputs == _inputs(self.outputs[name], extra, digests)
        }

    def keeping(self, names: Iterable[str], digests: Mapping[str, str]) -> ClipJob:
        """This job, with these streams of the last write known to be what it would make."""
        assert self.live is not None
        kept = {**self.recorded("kept"), **{name: self._sameness(name, digests) for name in names}}
        return replace(self, previous=replace(self.live, sources={**self.live.sources, "kept": kept}))

    def stale(self, digests: Mapping[str, str]) -> list[str]:
        """The outputs that are not known to be up to date."""

        def fresh(name: str) -> bool:
            if self.is_dependent(name):
                return self._follows_its_streams(name, digests)
            inputs = self.inputs_of(name, digests)
            if inputs is not None and self._stored_inputs(name) == inputs:
                return True
            if self.recorded("kept").get(name) == self._sameness(name, digests):
                return True
            if materials := self._made_from(name):
                # Derived from stored streams, and as true to the files as those are.
                seen = self.recorded("inputs")
                same = all(role in seen and seen[role][1] == digests.get(role) for role in self.outputs[name].needs)
                held = [other for other in materials if other in self.outputs and self._holds_original(other)]
                return same and all(map(fresh, held))
            return self.recorded("lacks").get(name, [None])[0] == self._lack(name, digests)

        return self.with_dependents(name for name in self.outputs if not fresh(name))

    def _made_from(self, name: str) -> list[str]:
        stream = self.live and self.live.stream(name, self.encoders[name])
        return stream.spec.attrs.get(MADE_FROM, []) if stream else []

    def _holds_original(self, name: str) -> bool:
        """Whether the clip has this stream of the run's, and it was not derived from another."""
        held = self.live and name in self.encoders and self.live.stream(name, self.encoders[name])
        return bool(held) and not self._made_from(name)

    def _stored_inputs(self, name: str) -> str | None:
        stream = self.live and self.live.stream(name, self.encoders[name])
        return stream.inputs if stream else None

    def _sameness(self, name: str, digests: Mapping[str, str]) -> str:
        """Stands for: this encoder makes the same of the stored stream's inputs as of the present ones."""
        return digest([self._stored_inputs(name), self.inputs_of(name, digests), self.encoders[name]])

    def _lack(self, name: str, digests: Mapping[str, str]) -> str:
        """Other settings may get a stream out of the same files."""
        return digest([self.inputs_of(name, digests), self.encoders[name]])

    def changed(self, digests: Mapping[str, str]) -> set[str]:
        """The inputs that are known to differ from the last write's."""
        seen = self.recorded("inputs")
        gone = {CAPTION} if self.item.caption is None and CAPTION in seen.keys() - digests.keys() else set()
        return gone | {role for role in digests if role in seen and seen[role][1] != digests[role]}

    def length_in_doubt(self, digests: Mapping[str, str]) -> bool:
        was = self.recorded("length")
        return any(
            was.get(role) != (digests.get(role, "unread") if role in self.stamps else None)
            for role in self.length_roles
        )

    def carried(self, digests: Mapping[str, str], remade: list[str]) -> list[StreamRecord]:
        """The streams of the last write that are still true to the inputs, other encoders' and other recipes' too."""
        needs, changed = self.recorded("needs"), self.changed(digests)
        going = set(filter(self._holds_original, [*remade, *(self.lacking.keys() & needs.keys())]))

        def stays(stream: StreamRecord) -> bool:
            name = stream.name
            if name in self.lacking and name in needs:
                return False
            if column_of(stream.provenance) and is_of_other_text(stream, self.shown_meta()):
                return False
            if name not in self.encoders and any(
                self.encoders.get(other, encoder) != encoder for other, encoder in made_from(stream.provenance)
            ):
                return False  # What it depends on is being replaced.
            if name not in self.outputs:
                outdated = going.intersection(stream.spec.attrs.get(MADE_FROM, ()))
                return not outdated and not changed.intersection(needs.get(name, ()))
            if stream.encoder == self.encoders[name]:
                return name not in remade
            # Another encoder's: readers keep it until the replacement is complete.
            return not changed.intersection(needs.get(name, ()))

        before = self.live.streams if self.live else ()
        return without_outdated_dependents(before, list(filter(stays, before)), remade)

    def lost(self, kept: Iterable[str]) -> list[str]:
        """The streams of the last write that are not among `kept`."""
        return sorted({stream.name for stream in (self.live.streams if self.live else ())}.difference(kept))

    def meta(self) -> dict[str, Any]:
        """Keys that the item does not name stay as they were. A blank clears only what a source had given."""
        cleared = set(self.item.blanks).intersection(self.recorded("meta"))
        meta = {key: value for key, value in self.live.meta.items() if key not in cleared} if self.live else {}
        if self.item.caption is None and CAPTION in self.recorded("inputs"):
            meta.pop("caption", None)
        caption = {} if self.item.caption is None else {"caption": self.item.caption}
        return meta | without_secrets({**self.item.meta, **caption})

    def shown_meta(self) -> dict[str, Any]:
        """What readers will see."""
        return self.meta() | dict(self.annotations)

    def sources(self, digests: Mapping[str, str], lacks: Mapping[str, str]) -> dict[str, Any]:
        """What the next run compares with. `lacks` gives the reason for each output that the files did not yield."""
        inputs = {role: seen for role, seen in self.recorded("inputs").items() if role != CAPTION}
        inputs |= {role: [self.stamps.get(role, ""), value] for role, value in digests.items()}
        needs = {name: roles for name, roles in self.recorded("needs").items() if name not in self.lacking}
        needs |= {name: list(output.needs) for name, output in self.outputs.items()}
        absent = {name: [self._lack(name, digests), reason] for name, reason in lacks.items()}
        length = {**self.recorded("length"), **{role: digests.get(role) for role in self.length_roles}}
        meta = sorted({*self.recorded("meta"), *self.item.meta}.difference(self.item.blanks))
        kept = {"kept": dict(self.recorded("kept"))} if self.recorded("kept") else {}
        return {"inputs": inputs, "needs": needs, "lacks": absent, "length": length, "meta": meta} | kept

    def known_lacks(self, stale: list[str]) -> dict[str, str]:
        lacks = self.recorded("lacks")
        return {name: lacks[name][1] for name in self.outputs if name in lacks and name not in stale}

    def is_done(self) -> bool:
        """Whether there is nothing to make, compare or record."""
        digests = self.known_digests()
        if not self.live or self.stale(digests) or self.length_in_doubt(digests):
            return False
        return len(self.carried(digests, [])) == len(self.live.streams) and self.meta() == self.live.meta


@dataclass(frozen=True)
class Outcome:
    """What became of a job: a record to commit, or the cause of its failure."""

    record: ClipRecord | None = None
    made: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    lost: tuple[str, ...] = ()  # streams that the clip had, and no longer has
    withdrawn: tuple[str, ...] = ()  # streams whose old encoder's data is out of step with the clip's new timeline
    refilmed: bool = False  # the id now stands for other pictures or sound
    flaws: tuple[tuple[str, str], ...] = ()  # by stream, like ("masks", "hides nothing")
    error: str | None = None
    fatal: Exception | None = None  # every other clip would fail the same way
    hung: bool = False  # a thread of the worker is stuck for good
    model_seconds: float = 0.0  # the worker's, since its last outcome
    findings: Any = None  # in place of a record, from work that stores nothing

    @property
    def succeeded(self) -> bool:
        return bool(self.record) or self.findings is not None
