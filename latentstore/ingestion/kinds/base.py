"""What a stream kind is: the keys of its `[streams.NAME]` table, and a producer that makes the stream of each clip.

A producer is fed pictures, sound, text or other streams, and is never told where those come from.
"""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, StrictBool

from latentstore.encoders.settings import Count
from latentstore.ingestion.clip_job import CUT, FACE_TRACK, Output
from latentstore.ingestion.clip_settings import ClipSettings, Sizes
from latentstore.ingestion.footage import Footage, FrameBatch, SideRows
from latentstore.ingestion.pending_clip import PendingClip, WritableClip
from latentstore.ingestion.sound import ClipSound
from latentstore.ingestion.sources import Item
from latentstore.store.write.sink import StreamSink
from latentstore.timeline import MAIN, PerFrame

if TYPE_CHECKING:
    from latentstore.media import Waveform

S = TypeVar("S", bound=BaseModel)
R = TypeVar("R", bound="StreamRecipe")

_SIDE_BYTES = 0.005  # per pixel


class StreamRecipe(BaseModel):
    """What every kind takes. `chunk_rows` is the rows in one stored chunk; None leaves it to the store."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: str
    compress: StrictBool = True
    chunk_rows: Count | None = None

    @property
    def needs(self) -> tuple[str, ...]:
        """The other streams that this one is made from."""
        return ()

    @property
    def needs_stored_rows(self) -> bool:
        """Whether its producer is a `DependentProducer`. What it `needs` may then be a store's, not the recipe's."""
        return False

    def check(self, name: str, clip: ClipSettings, streams: Mapping[str, StreamRecipe]) -> None:
        """Raise `ValueError` if this stream does not go with the rest of its recipe."""

    def framed(self, clip: ClipSettings) -> ClipSettings:
        """The settings by which this stream, and what it needs, sees a clip."""
        return clip

    @abc.abstractmethod
    def producer(self, context: ProducerContext) -> Producer[Any]:
        """Loads no model."""

    def _default_to(self, key: str, value: Any) -> None:
        """A default that follows from another key. It stays unset, so that it follows a later override as well."""
        if key not in self.model_fields_set or getattr(self, key) is None:
            object.__setattr__(self, key, value)

    def _refuse_unused(self, keys: tuple[str, ...], needs: str) -> None:
        for key in keys:
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} has no effect without {needs}; set that too, or remove {key}")

    def _plain(self, settings: type[S]) -> S:
        return settings(**{key: getattr(self, key) for key in settings.model_fields if key in self.model_fields_set})


class FlippableStream(StreamRecipe):
    """`flip` mirrors the finished frames left to right."""

    flip: StrictBool = False


@dataclass(frozen=True)
class ProducerContext:
    """A stream's place in its recipe.

    Of the streams that it `needs`, `needed` has the producers of the recipe's, and `stored` the provenance of the rest.
    """

    name: str
    clip: ClipSettings
    needed: Mapping[str, Producer[Any]]
    device: str
    stored: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


class Extent(NamedTuple):
    """About how much there is of a clip, going by its header. `size` is (0, 0) if it has no pictures."""

    seconds: Fraction
    num_frames: int
    fps: Fraction
    size: tuple[int, int]

    @property
    def pixels(self) -> int:
        return self.num_frames * math.prod(self.size)


class Producer(abc.ABC, Generic[R]):
    """Makes one stream. A worker's threads share it, so it keeps nothing about any one clip."""

    uses_model = False
    # The roles of files, besides the video, that decide a clip's length.
    length_roles: tuple[str, ...] = ()

    def __init__(self, stream: R, context: ProducerContext) -> None:
        self.stream, self.context, self.name = stream, context, context.name

    def provenance(self) -> dict[str, Any]:
        """Everything that changes the values. How they are chunked and compressed does not."""
        return self.own_provenance()

    def own_provenance(self) -> dict[str, Any]:
        """The part that comes from the stream's own table."""
        settings = self.stream.model_dump(mode="json", exclude=set(FlippableStream.model_fields))
        return {"kind": self.stream.kind, "settings": settings}

    def storage(self) -> dict[str, Any]:
        """Fields of `Encoding`."""
        return {"compress": self.stream.compress, "chunk_rows": self.stream.chunk_rows}

    @abc.abstractmethod
    def output(self, item: Item) -> Output | str:
        """What the item's stream would be made from, or why it can have none. Reads no file."""

    @abc.abstractmethod
    def estimate_bytes(self, extent: Extent) -> float:
        """Before the compression of floats."""

    def estimate_arrays(self) -> int:
        return 1

    def _timeline_provenance(self) -> dict[str, Any]:
        clip = self.context.clip
        padding = {"min_frames": clip.min_frames, "pad": clip.pad, "pad_to_audio": clip.pad_to_audio}
        return {"fps": str(clip.fps or "source")} | (padding if clip.min_frames or clip.pad_to_audio else {})


class Recipient(Protocol):
    """Is given all of one clip's frames, in order."""

    def push(self, batch: FrameBatch) -> None: ...
    def finish(self) -> None: ...


class PictureProducer(Producer[R]):
    """Is fed by the one pass over a clip's frames."""

    @property
    def sides(self) -> list[SideProducer[Any]]:
        """The streams whose rows it wants in each batch."""
        return [other for other in self.context.needed.values() if isinstance(other, SideProducer)]

    @property
    def flips(self) -> bool:
        """It is fed unflipped frames and sides all the same."""
        return isinstance(self.stream, FlippableStream) and self.stream.flip

    def oriented(self, values: np.ndarray, x_axis: int) -> np.ndarray:
        return np.flip(values, x_axis) if self.flips else values

    def provenance(self) -> dict[str, Any]:
        clip = self.context.clip
        framing: dict[str, Any] = {"size": [list(size) for size in clip.sizes] or "source"}
        if clip.sizes:
            framing |= {"fit": clip.fit, "interpolation": clip.interpolation}
        framing |= clip.model_dump(include={"follow", "face_scale"}, exclude_defaults=True)
        framing |= {"flip": True} if self.flips else {}
        return self.own_provenance() | {"clip": self._timeline_provenance() | framing}

    def output(self, item: Item) -> Output | str:
        roles = ["video", *(side.role for side in self.sides)]
        if missing := [role for role in roles if role not in item.inputs]:
            return f"no {missing[0]}"
        if FACE_TRACK in item.inputs and FACE_TRACK not in roles:
            roles.append(FACE_TRACK)
        output = Output((*roles, CUT))
        for side in self.sides:
            output = side.amend(output, item)
        return output

    @abc.abstractmethod
    def start(self, clip: WritableClip, fps: Fraction, shared: dict[str, Any]) -> Recipient:
        """Begin this clip's stream. The streams of one pass may leave work for each other in `shared`."""


def by_framing(producers: Iterable[PictureProducer[Any]]) -> list[tuple[ClipSettings, list[PictureProducer[Any]]]]:
    """Those that one pass can feed, with the settings of its footage."""
    groups: dict[Sizes, list[PictureProducer[Any]]] = {}
    for producer in producers:
        groups.setdefault(producer.context.clip.sizes, []).append(producer)
    return [(group[0].context.clip, group) for group in groups.values()]


class RowWriter:
    """Appends to a producer's stream, which is opened by its first rows."""

    def __init__(self, clip: WritableClip, producer: PictureProducer[Any]) -> None:
        self.clip, self.producer = clip, producer

    @functools.cached_property
    def sink(self) -> StreamSink:
        return self.clip.open(self.producer.name, PerFrame(), **self.producer.storage())

    def append(self, values: np.ndarray, part: str = MAIN) -> None:
        self.sink.append(np.ascontiguousarray(values), part)

    def finish(self) -> None:
        pass


class SideProducer(PictureProducer[R]):
    """A stream that is read beside the frames, and padded with them. Other streams may need it."""

    @property
    @abc.abstractmethod
    def role(self) -> str:
        """The input that it is read from."""

    @property
    def sides(self) -> list[SideProducer[Any]]:
        return [self]

    @abc.abstractmethod
    def open(self, clip: PendingClip, footage: Footage, any_length: bool) -> SideRows:
        """With `any_length`, the clip is being cut to the length of a side."""

    def amend(self, output: Output, item: Item) -> Output:
        """The `output` of a stream that uses these rows, with whatever else decides them as its `extra`."""
        return output

    def reads_alike(self, clip: PendingClip, footage: Footage, earlier: Any) -> bool:
        """Whether the rows were the same under `earlier`, one of the values that `amend` called `alike`."""
        return False

    def inspector(self, clip: PendingClip, footage: Footage) -> Recipient | None:
        """What looks the rows over whenever they are used, for this stream or for another."""
        return None

    def start(self, clip: WritableClip, fps: Fraction, shared: dict[str, Any]) -> Recipient:
        return _SideWriter(clip, self)

    def estimate_bytes(self, extent: Extent) -> float:
        return extent.pixels * _SIDE_BYTES


class _SideWriter(RowWriter):
    _still: np.ndarray | None = None

    def push(self, batch: FrameBatch) -> None:
        self._still = batch.stills.get(self.producer.name)
        if self._still is None:
            self.append(self.producer.oriented(batch.sides[self.producer.name], -1))

    def finish(self) -> None:
        if self._still is not None:
            still = np.ascontiguousarray(self.producer.oriented(self._still, -1))
            self.clip.static(self.producer.name, still, **self.producer.storage())


class SoundProducer(Producer[R]):
    """Runs after the pictures, when the clip's timeline is known."""

    # Whether a clip without pictures ticks at this stream's `rate`.
    sets_clock = False

    @property
    @abc.abstractmethod
    def rate(self) -> int | None:
        """The sample rate that it hears, in Hz; None for the source's."""

    def provenance(self) -> dict[str, Any]:
        channel = self.context.clip.audio_channel
        chosen = {} if channel == "auto" else {"audio_channel": channel}
        return self.own_provenance() | {"clip": self._timeline_provenance() | chosen}

    def output(self, item: Item) -> Output | str:
        roles = [role for role in ("video", "audio") if role in item.inputs]
        return Output((*roles, CUT)) if roles else "no sound"

    @abc.abstractmethod
    def write(self, clip: WritableClip, wave: Waveform, sound: ClipSound) -> None:
        """`wave` is the `sound` at this stream's rate, cut to the clip."""


class TextProducer(Producer[R]):
    """Needs neither pictures nor sound."""

    @abc.abstractmethod
    def write(self, clip: WritableClip) -> None: ...
