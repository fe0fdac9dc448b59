"""A batch's arrays: their plans, the rows of its tensors that they are decoded into, and the samples that result."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from latentstore.format.plan import ReadPlan, as_planes, plan_rows
from latentstore.store.clip import Clip
from latentstore.store.context import Context
from latentstore.store.internals import plan_stream, reader_of, record_of
from latentstore.timeline import MAIN, pad_indices
from latentstore.training import buffers
from latentstore.training.colour import PlanarFrames
from latentstore.training.read_queue import WindowRead
from latentstore.training.windows import channel_axis


class Read(NamedTuple):
    """Streams to read for one window. With `under`, they go into a dict of that name, along with their `"start"`.

    `streams` are the names to deliver. `chosen` has the stored name of any that has another.
    """

    streams: Sequence[str]
    start: int
    length: int
    step: int = 1
    under: str | None = None
    chosen: Mapping[str, str] = {}
    context: Mapping[str, Context] = {}


@dataclass(frozen=True)
class Presentation:
    """How arrays turn into a sample's tensors.

    With `stacked`, arrays of one name and shape are the rows of one tensor. Otherwise each has memory of its own.
    With `planes` too, frames are left as YUV planes where their codec has them; `BatchRead.planar` says which.
    """

    pad: str | None
    channels_first: bool
    casts: Mapping[str | None, torch.dtype]
    stacked: bool = False
    planes: bool = False


class _Piece:
    """One array of one window."""

    def __init__(self, under: str | None, key: str, is_stream: bool, plan: ReadPlan, frames: np.ndarray | None) -> None:
        self.under, self.key, self.is_stream, self.plan = under, key, is_stream, plan
        self.frames = frames  # at a clip's edge: the row of the plan that each row of the result repeats
        self.shape = plan.shape if frames is None else (len(frames), *plan.shape[1:])
        self.planar = False
        self.tensor: torch.Tensor
        self.rows: np.ndarray  # the same memory, before any cast
        self.source: np.ndarray | None = None  # where the values arrive, if not in `rows`


class BatchRead:
    """Planned on construction, which costs no request once the clips' offsets are loaded. Then `start` and `take`."""

    def __init__(self, windows: Sequence[tuple[Clip, Sequence[Read]]], how: Presentation) -> None:
        self._windows, self._how = windows, how
        self._pieces = [[piece for read in reads for piece in _plan(clip, read, how.pad)] for clip, reads in windows]
        groups: dict[Any, list[_Piece]] = collections.defaultdict(list)
        for at, pieces in enumerate(self._pieces):
            for piece in pieces:
                groups[piece.under, piece.key, piece.shape, piece.plan.dtype, how.stacked or at].append(piece)
        self.planar = [frames for group in groups.values() if how.planes and (frames := self._to_planes(group))]
        self._groups = [(group, *self._types(group[0])) for group in groups.values()]
        self.nbytes = sum(
            len(group) * math.prod(group[0].shape) * sum(dtype.itemsize for dtype in {stored, wanted})
            for group, stored, wanted in self._groups
        )
        self.tensors: list[torch.Tensor] = []
        self.fetched_bytes = sum([sum(f.sizes) for pieces in self._pieces for p in pieces for f in p.plan.fetches])
        self._casts: list[tuple[torch.Tensor, torch.Tensor]] = []

    def start(self, allocate: buffers.Allocate) -> list[WindowRead]:
        """Allocates the tensors, and returns the reads that will fill them."""
        for group, stored, wanted in self._groups:
            shape = (len(group), *group[0].shape)
            result = raw = buffers.empty(allocate, shape, wanted)
            if wanted != stored:
                raw = buffers.empty(allocate, shape, stored)
                self._casts.append((result, raw))
            self.tensors.append(result)
            array = (raw.view(torch.int16) if stored == torch.bfloat16 else raw).numpy()
            for piece, tensor, rows in zip(group, result.unbind(), array, strict=True):
                piece.tensor, piece.rows = tensor, rows

        fetched: dict[Any, np.ndarray] = {}
        reads = []
        for (clip, _), pieces in zip(self._windows, self._pieces, strict=True):
            plans, outputs = [], []
            for piece in pieces:
                plan, out = piece.plan, piece.rows
                if piece.frames is not None:
                    piece.source = out = allocate(plan.nbytes).view(out.dtype).reshape(plan.shape)
                elif plan.spec.static and plan.fetches:
                    # Clips with one prompt share its embedding.
                    first = fetched.setdefault((id(reader_of(clip)), plan.fetches[0].key, plan.shape), out)
                    if first is not out:
                        piece.source = first
                        continue
                if out.size:
                    plans.append(plan)
                    outputs.append(out)
            reads.append(WindowRead(reader_of(clip), plans, outputs))
        return reads

    def take(self) -> list[dict[str, Any]]:
        """Each window's tensors, once its reads have ended well."""
        for pieces in self._pieces:
            for piece in pieces:
                if piece.source is not None:
                    piece.rows[...] = piece.source if piece.frames is None else piece.source[piece.frames]
        for result, raw in self._casts:
            result.copy_(raw)
        samples = []
        for (_, reads), pieces in zip(self._windows, self._pieces, strict=True):
            sample: dict[str, Any] = {read.under: {"start": read.start} for read in reads if read.under}
            for piece in pieces:
                axis = channel_axis(piece.plan.spec) if self._how.channels_first and piece.is_stream else 0
                tensor = piece.tensor.movedim(axis, 0) if axis else piece.tensor
                (sample[piece.under] if piece.under else sample)[piece.key] = tensor
            samples.append(sample)
        return samples

    def _to_planes(self, group: Sequence[_Piece]) -> PlanarFrames | None:
        """Only if they will be one tensor of the batch, and every window's codec has planes."""
        first, plans = group[0], [as_planes(piece.plan) for piece in group]
        if len(group) < len(self._windows) or first.plan.spec.timing.ragged:
            return None
        if any(plan is piece.plan for plan, piece in zip(plans, group, strict=True)):
            return None
        axis = channel_axis(first.plan.spec) if self._how.channels_first else 0
        frames = PlanarFrames(first.under, first.key, first.shape[1:3], self._types(first)[1], axis)
        for plan, piece in zip(plans, group, strict=True):
            piece.plan, piece.shape, piece.planar = plan, (piece.shape[0], *plan.shape[1:]), True
        return frames

    def _types(self, piece: _Piece) -> tuple[torch.dtype, torch.dtype]:
        """As stored, and as delivered."""
        stored = getattr(torch, piece.plan.spec.dtype if piece.is_stream else piece.plan.dtype.name)
        casts = self._how.casts
        default = casts.get(None, stored) if stored.is_floating_point else stored
        return stored, stored if piece.planar else casts.get(piece.key, default)


def _plan(clip: Clip, read: Read, pad: str | None) -> list[_Piece]:
    short = pad is not None and not read.start and (read.length - 1) * read.step >= clip.num_frames
    pieces = []
    for name in read.streams:
        stored, context = read.chosen.get(name, name), read.context.get(name)
        if short and pad:
            main, *others = _plan_padded(clip, stored, read, pad, context)
        else:
            main, *others = plan_stream(clip, stored, read.start, read.length, read.step, context)
        pieces.append(_Piece(read.under, name, True, *main))
        pieces += [_Piece(read.under, name + plan.key[len(stored) :], False, plan, None) for plan, _ in others]
    return pieces


def _plan_padded(
    clip: Clip, name: str, read: Read, pad: str, context: Context | None
) -> list[tuple[ReadPlan, np.ndarray | None]]:
    record, span = record_of(clip, name), (read.length - 1) * read.step + 1
    if record.spec.static:
        return plan_stream(clip, name, 0, 1, 1, None)
    have, want = (record.spec.timing.rows(n, clip.fps, False)[MAIN] for n in (clip.num_frames, span))
    wanted = (context or Context(0, 0)).rows(record.spec, clip.fps, 0, read.length, read.step)
    rows = np.arange(wanted.start, wanted.stop, wanted.step).clip(0, want - 1)
    if record.spec.timing.per_frame:
        return [(plan_rows(clip.id, record, [(MAIN, range(have))]), np.array(pad_indices(have, want, pad))[rows])]
    return [(plan_rows(clip.id, record, [(MAIN, range(have))], want), rows if context else None)]
