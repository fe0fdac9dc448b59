"""Windows of a store's clips as a map-style torch dataset."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import logging
import math
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import Dataset, get_worker_info

from latentstore.errors import LatentStoreWarning, UsageError
from latentstore.store.clip import Clip
from latentstore.store.context import ContextLike
from latentstore.store.internals import catalog_of, clip_at, find_record, table_of
from latentstore.store.recycler import common_recycler
from latentstore.store.store import Store
from latentstore.timeline import whole_number
from latentstore.training import choices, options
from latentstore.training.collation import collate
from latentstore.training.draws import Draws
from latentstore.training.job import BatchJob, too_many_skips
from latentstore.training.posterior import draw_from_means
from latentstore.training.read_queue import LocalQueue
from latentstore.training.reading import Presentation, Read
from latentstore.training.sampling import Pick, Sampler
from latentstore.training.selection import Selection, unserved
from latentstore.training.tallies import Tallies
from latentstore.training.windows import ClipForm, Window, WindowStarts, every

log = logging.getLogger("latentstore.training")

_KINDS_KEPT = 4096
_EPOCHS_TO_NOTICE = 1.5  # More than one, since a look at the first batch reads several ahead.


class WindowDataset(Dataset):
    """Windows of `length` frames. `dataset[i]` is a function of the seed, the epoch and `i`.

    A sample is `{stream: tensor, "clip_id": str, "start": int}`, time first, with `"<stream>_mask"` for padded text and
    `"<stream>_offsets"` for a ragged stream.

    Args:
        store: A `Store` or URL; a list of them; or a dict from each to its share of the samples. With several, a
            sample's `"store"` is the number of its own.
        length: Frames in a window, or a list of such lengths. `"longest"` serves each clip's longest valid window, and
            None whole clips.
        fit: With several lengths, a clip is served at the `"longest"` that fits, or at `"any"`: once at each.
        streams: By default, every stream that all the stores have. A clip that lacks one is left out.
        where: A SQL filter over the columns of `store.table()`.
        ids: Serve only these clips.
        sampling: `"clip"`: a random window of each clip. `"window"`: every window equally likely. `"sweep"`: the same
            windows in the same order in every epoch, `hop` frames apart (by default, without overlap).
        step: Frames between the rows of per-frame streams.
        reference: Streams of a second window, of `reference_length` frames, that cannot leak the first. Adds
            `"reference": {stream: tensor, "start": int}`.
        first: Streams to read at the window's first frame alone. Adds `"first": {stream: tensor, "start": int}`.
        context: For a per-frame or rate stream, the frames to add before and after, repeating the clip's edge.
        choose: From a name to the streams, with their weights, of which one is drawn for each sample and delivered
            under it. Tuples of names draw together. Adds `"chosen": {name: stream}`.
        logvar: From a stream of means to that of their log-variances. The first is delivered as a draw from both.
        pad: `"repeat"` or `"pingpong"` serves clips shorter than a window, and adds `"valid"`, bool `[length]`.
        split: `"train"` or `"val"`, by a hash of the clip's id or of its `split_by` column.
        weights: A column that says how likely each clip is.
        epoch_size: Samples in an epoch, instead of the number of clips or windows.
        exclude: Ids of clips whose turns go to stand-ins, so that every other sample stays where it was.
        channels_first: Gives `[C, T, H, W]` views of four-dimensional streams.
        dtype: A type for all floating-point streams, or a dict from stream to type.
        meta: Columns of `store.table()` to add under `"meta"`. A missing number is NaN, and missing text is empty.
        transform: Called on each sample; also with a seeded `random.Random` if it has a parameter named `rng`.
        on_error: `"skip"` serves a stand-in for a damaged window, up to `max_skips` times in an epoch.
    """

    # For subclasses, which set what these and the methods below need before they call `__init__`.
    _optional_streams: Sequence[str] = ()  # read where a clip has them; then they constrain its starts too
    _narrowed_reason = "has no window that this dataset serves"  # for clips that `_kind_starts` or `_clip_starts` empty
    _draws_each_epoch = True  # False if every epoch has the same samples anyway

    def __init__(
        self,
        store: options.Stores,
        length: options.Lengths,
        streams: str | Iterable[str] | None = None,
        *,
        fit: str = "longest",
        where: str | None = None,
        ids: str | Iterable[str] | None = None,
        seed: int = 0,
        sampling: str = "clip",
        hop: int | None = None,
        step: int = 1,
        reference: str | Iterable[str] | None = None,
        reference_length: int | None = None,
        first: str | Iterable[str] | None = None,
        context: ContextLike = None,
        choose: choices.ChooseLike = None,
        logvar: Mapping[str, str] | None = None,
        pad: str | None = None,
        split: str | None = None,
        val_fraction: float = 0.05,
        split_by: str | None = None,
        weights: str | None = None,
        epoch_size: int | None = None,
        exclude: str | Iterable[str] | None = None,
        channels_first: bool = False,
        dtype: options.Casts = None,
        meta: str | Iterable[str] | None = None,
        transform: Callable[..., Any] | None = None,
        on_error: str = "raise",
        max_skips: int = 100,
    ) -> None:
        self._lengths, self._fit = options.parse_lengths(length), options.one_of(fit, "fit", "longest", "any")
        self._mixes_lengths = isinstance(length, str) or len(self._lengths) > 1
        self._sole_length = self._lengths[0] if len(self._lengths) == 1 else 0
        self.length: Any = self._sole_length or list(self._lengths) or length
        self.seed = whole_number(seed, "seed")
        self._sampling = options.one_of(sampling, "sampling", "clip", "window", "sweep")
        self._hop, self._epoch_size = _optional_count(hop, "hop"), _optional_count(epoch_size, "epoch_size")
        listed = None if ids is None else options.name_list(ids, "ids")
        self._filters = options.Filters(where, split, val_fraction, split_by, weights, listed)
        self._on_error = options.one_of(on_error, "on_error", "raise", "skip")
        self._max_skips = whole_number(max_skips, "max_skips", 0)
        exclude = list(exclude) if isinstance(exclude, Mapping) else exclude  # such as from each id to the reason
        self._exclude, self._meta = options.name_list(exclude, "exclude"), options.name_list(meta, "meta")
        self._transform = options.optional_function(transform, "transform")
        self._transform_takes_rng = transform is not None and _takes_rng(transform)
        self.stores, self._shares = options.open_stores(store)
        self._rule = rule = options.make_rule(
            self.stores,
            streams,
            optional=self._optional_streams,
            reference=reference,
            reference_length=_optional_count(reference_length, "reference_length"),
            step=step,
            pad=pad,
            first=first,
            context=context,
            choose=choose,
            logvar=logvar,
        )
        casts = options.parse_casts(dtype, [*rule.required, *rule.optional])
        self._presentation = Presentation(pad, bool(channels_first), casts)
        self._check_together()
        self._narrows_clips = type(self)._clip_starts is not WindowDataset._clip_starts
        self._tallies = Tallies()
        self._use(self.stores)
        for message in unserved(self._sampler.selections, listed or (), self._exclude):
            warnings.warn(message, LatentStoreWarning, stacklevel=2)

    def __len__(self) -> int:
        return self._sampler.size

    def __getitem__(self, index: int) -> Any:
        if get_worker_info():  # A ConcatDataset asks for one sample at a time.
            self._notice_repeats(1)
        return self._read([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Several samples, with all their ranges in flight together. A DataLoader calls this for each batch."""
        self._notice_repeats(len(indices))
        return self._read(indices)

    @property
    def epoch(self) -> int:
        return self._tallies.epoch

    def set_epoch(self, epoch: int) -> None:
        """Draw other windows. Running workers see this too, persistent or not."""
        self._tallies.set_epoch(options.count(epoch, "epoch", 0))

    @property
    def left_out(self) -> dict[str, int]:
        """How many clips are not served, by reason. A clip counts under the first reason that applies."""
        return dict(self._sampler.left_out)

    @property
    def skipped(self) -> int:
        """Damaged windows that indexing has replaced since `set_epoch`, in all workers. See also `loader.stats`."""
        return self._tallies.skipped

    def collate(self, samples: Sequence[Any]) -> Any:
        """A `WindowLoader`'s collation. Unlike torch's, it copes with ragged streams and None: they stay lists."""
        return collate(samples)

    def __repr__(self) -> str:
        left_out = "".join(f"; left out {count} x {reason}" for reason, count in self.left_out.items())
        return f"<{type(self).__name__}: {len(self)} windows an epoch from {self._sampler.clips} clips{left_out}>"

    def __getstate__(self) -> dict[str, Any]:
        # The copy maps the machine's tables again rather than carry them.
        return self.__dict__ | {"_built": None, "_kinds": {}, "_columns": {}}

    # What subclasses override. The first five run when the dataset is built, and their results are kept on the
    # machine's disk under `_options`, so they may depend on nothing else but the store and `__init__`'s arguments.

    def _drops(self, store: Store, kept: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Further reasons to leave clips out, each with a bool per position. `kept` marks those still in."""
        return iter(())

    def _length_of(self, kind: ClipForm) -> int:
        """The length of this kind of clip's windows."""
        if self.length == "longest":
            return self._rule.longest(kind)
        return self._sole_length or max(1, len(range(0, kind.num_frames, self._rule.step)))

    def _kind_starts(self, kind: ClipForm, length: int, starts: Sequence[int]) -> Sequence[int]:
        """Some of the valid `starts`, ascending. Runs once for each kind of clip, so it costs nothing at scale."""
        return starts

    def _clip_starts(self, clip: Clip, length: int, starts: Sequence[int]) -> Sequence[int]:
        """The same for one clip; an array will do. Runs for every clip once per machine, and then for each sample."""
        return starts

    def _bucket_of(self, kind: ClipForm, length: int) -> Any:
        """A JSON value. Clips share a batch only if theirs are equal; by default, if their required streams stack."""
        return self._rule.shapes(kind, length)

    def _options(self) -> Any:
        """A JSON value with every option of the subclass that the five methods above depend on."""
        return None

    def _reads(self, window: Window) -> list[Read]:
        """What to read for a sample. Name only streams of the dataset, whose offsets are already loaded."""
        rule, chosen = self._rule, window.chosen
        names = [*rule.streams, *(name for name in rule.optional if name in window.kind.specs)]
        reads = [Read(rule.with_logvars(names), window.start, window.length, rule.step, None, chosen, rule.context)]
        if rule.reference:
            starts, length = window.placement.references_for(window.start), rule.reference_length or window.length
            start = starts[window.rng.below(len(starts))]
            reads.append(Read(rule.with_logvars(rule.reference), start, length, rule.step, "reference", chosen))
        if rule.first:
            reads.append(Read(rule.with_logvars(rule.first), window.start, 1, 1, "first", chosen))
        return reads

    def _finish(self, sample: dict[str, Any], window: Window) -> Any:
        """The final sample, from the usual one. Runs in the worker, before `transform`.

        The tensors may be changed in place. Renamed, permuted or unsqueezed, they still reach a batch without a copy.
        """
        return sample

    # For the selection, the job and the loader.

    def _use(self, stores: Sequence[Store]) -> None:
        """Serve these versions of the stores. If they cannot, nothing changes."""
        if any(map(len, stores)):  # Otherwise "no such stream" would hide that there are no clips.
            options.check_streams(stores, [name for name in self._rule.required if name not in self._rule.chosen])
            options.check_streams(stores, [name for each in self._rule.choices for name in each.streams], in_all=False)
        sampler = self._build(stores)
        columns = {(at, name): table_of(each).column(name) for at, each in enumerate(stores) for name in self._meta}
        self.stores, self._columns = list(stores), columns
        self._built: Sampler | None = sampler
        self._kinds: dict[tuple[int, int], tuple[ClipForm, WindowStarts, Sequence[int]]] = {}

    def _build(self, stores: Sequence[Store]) -> Sampler:
        selections = [Selection(store, self) for store in stores]
        return Sampler(selections, self._shares, self._sampling, self.seed, self._epoch_size, self._exclude)

    @property
    def _sampler(self) -> Sampler:
        if self._built is None:
            self._built = self._build(self.stores)
        return self._built

    def _passes_through(self, collate_fn: Callable[..., Any]) -> bool:
        """Whether streams reach a batch with no code of the user's, or of a subclass, seeing their values."""
        our_collation = getattr(collate_fn, "__func__", None) is WindowDataset.collate
        return our_collation and type(self)._finish is WindowDataset._finish and self._transform is None

    def _key(self) -> Any:
        owner = f"{type(self).__module__}.{type(self).__qualname__}"
        return [owner, self.length, self._fit, self._sampling == "sweep", self._hop, self._options()]

    def _place(self, store: Store, kind: ClipForm, which: int) -> WindowStarts:
        """For length number `which`, if there are several. Only the shortest is ever padded to."""
        length = self._lengths[which] if len(self._lengths) > 1 else self._length_of(kind)
        placement = self._rule.place(kind, length, store.streams, may_pad=not which)
        if not len(placement.starts):
            return placement
        starts = self._kind_starts(kind, placement.length, placement.starts)
        return dataclasses.replace(placement, starts=starts, reason=self._narrowed_reason)

    def _starts(self, clip: Clip | None, placement: WindowStarts) -> Sequence[int]:
        starts = placement.starts if clip is None else self._clip_starts(clip, placement.length, placement.starts)
        return every(starts, self._hop or self._rule.span(placement.length)) if self._sampling == "sweep" else starts

    def _windows(self, picks: Sequence[Pick]) -> list[Window]:
        selections, names = self._sampler.selections, self._rule.names
        positions = [int(selections[pick.source].positions[pick.row]) for pick in picks]
        for source in {pick.source for pick in picks}:
            catalog = catalog_of(self.stores[source])
            rows = [catalog.row_at(at) for at, pick in zip(positions, picks, strict=True) if pick.source == source]
            catalog.preload(rows, [slot for name, slot in catalog.schema.streams.items() if name in names])
        return [self._window(pick, position) for pick, position in zip(picks, positions, strict=True)]

    def _window(self, pick: Pick, position: int) -> Window:
        store = self.stores[pick.source]
        clip = clip_at(store, position)
        records = {name: find_record(clip, name) for name in self._rule.names}
        key = pick.source, int(self._sampler.selections[pick.source].kinds[pick.row])
        if (known := self._kinds.get(key)) is None:
            specs = {name: record.spec for name, record in records.items() if record}
            kind = ClipForm(
                specs, clip.num_frames, catalog_of(store).column("valid_frames")[position].as_py(), clip.fps
            )
            placement = self._place(store, kind, key[1] % max(1, len(self._lengths)))
            if len(self._kinds) >= _KINDS_KEPT:
                self._kinds.clear()
            known = self._kinds[key] = kind, placement, self._starts(None, placement)
        kind, placement, starts = known
        if self._narrows_clips:
            starts = self._starts(clip, placement)
        rng = Draws(pick.key)
        start = int(starts[rng.below(len(starts)) if pick.nth is None else pick.nth])
        chosen = choices.draw(self._rule.choices, kind.specs, pick.key)
        return Window(clip, start, placement.length, rng, kind, placement, pick.source, position, pick.key, chosen)

    def _sample(self, sample: dict[str, Any], window: Window) -> Any:
        sample |= {"clip_id": window.clip.id, "start": window.start}
        if self._rule.logvar:
            draw_from_means(sample, window, self._rule, self._presentation.channels_first)
        if window.chosen:
            sample["chosen"] = dict(window.chosen)
        if self._rule.pad:
            frames = window.start + self._rule.step * torch.arange(window.length)
            sample["valid"] = frames < window.kind.valid_frames
        if self._meta:
            sample["meta"] = {name: self._cell(window, name) for name in self._meta}
        if len(self.stores) > 1:
            sample["store"] = window.source
        result = self._finish(sample, window)
        if self._transform is None:
            return result
        result = self._transform(result, rng=window.rng) if self._transform_takes_rng else self._transform(result)
        if result is None:
            raise UsageError(f"transform returned None for clip {window.clip.id!r}; it must return the sample")
        return result

    def _cell(self, window: Window, name: str) -> Any:
        """Never None, and of one type for the whole column, so that torch's own collation takes it."""
        if (window.source, name) not in self._columns:
            self._columns[window.source, name] = table_of(self.stores[window.source]).column(name)
        column = self._columns[window.source, name]
        value = column[window.position].as_py()
        if not column.null_count:
            return value
        if pa.types.is_large_string(column.type):
            return value or ""
        return math.nan if value is None else float(value)

    def _read(self, indices: Sequence[int]) -> list[Any]:
        job = BatchJob(self, self.epoch, [self._checked(index) for index in indices], self._presentation)
        reads, samples = LocalQueue(), None
        with contextlib.closing(reads):
            while samples is None:
                reads.submit(0, job.read.start(common_recycler()))
                outcome = reads.receive(wait=True)
                assert outcome is not None, "nothing wakes this queue"
                samples = job.finish(outcome.errors)
        for message in job.skips:
            self._report_skip(message, self._tallies.count_skip())
        return samples

    def _notice_repeats(self, served: int) -> None:
        """For samples that a DataLoader has asked for."""
        if self._sampling == "sweep" or not self._draws_each_epoch:
            return
        if self._tallies.first_past(served, _EPOCHS_TO_NOTICE * len(self) / max(1, options.group_size())):
            message = (
                "every epoch of this DataLoader serves the same windows; call dataset.set_epoch(epoch) before each to "
                "draw new ones, or use a WindowLoader. If the same ones are wanted, call dataset.set_epoch(0) once"
            )
            warnings.warn(message, LatentStoreWarning, stacklevel=3)

    def _report_skip(self, message: str, so_far: int) -> None:
        if so_far > self._max_skips:
            raise too_many_skips(self._max_skips, message)
        log.warning("served another window in place of a damaged one (%d this epoch): %s", so_far, message)

    def _checked(self, index: int) -> int:
        try:
            index, size = operator.index(index), len(self)
        except TypeError:
            raise UsageError(
                f"a dataset takes one whole number as its index, not {index!r:.60}; for a clip by its id, use the store"
            ) from None
        if not -size <= index < size:
            raise IndexError(f"index {index} is outside this dataset's {size} windows")
        return index % size

    def _check_together(self) -> None:
        rule, sweep = self._rule, self._sampling == "sweep"
        if not rule.streams and not rule.optional and any(map(len, self.stores)):
            raise UsageError("there is no stream to read; pass streams=[...], from those in `store.streams`")
        if self._hop and not sweep:
            raise UsageError("hop has no effect on random windows; pass sampling='sweep' with it")
        if sweep and (self._filters.weights or self._shares or self._epoch_size):
            raise UsageError("a sweep serves every window once, so it takes no weights and no epoch_size")
        if self.length == "longest" and rule.reference:
            raise UsageError("length='longest' leaves no room for a reference; pass a list of lengths")
        if rule.reference_length and not rule.reference:
            raise UsageError("reference_length has no effect without reference; pass the streams to read for it")


def _optional_count(value: int | None, what: str) -> int | None:
    return None if value is None else options.count(value, what)


def _takes_rng(function: Callable[..., Any]) -> bool:
    try:
        return "rng" in inspect.signature(function).parameters
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return False
