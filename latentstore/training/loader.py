"""Batches of windows in an exact order, sharded over ranks, read ahead, and resumable."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import multiprocessing
import os
import time
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import torch

from latentstore.errors import LatentStoreWarning, UsageError
from latentstore.format.provenance import digest
from latentstore.storage.sizes import parse_size
from latentstore.store.internals import reader_of
from latentstore.timeline import whole_number
from latentstore.training import ranks
from latentstore.training.arena import Arena
from latentstore.training.dataset import WindowDataset
from latentstore.training.devices import Copier, copy_ahead, parse_device
from latentstore.training.helper import HelperQueue, can_use_helper
from latentstore.training.options import count, one_of, optional_function
from latentstore.training.order import Order
from latentstore.training.prefetch import Delivery, LoaderSetup, Workspace, read_ahead
from latentstore.training.progress import Pass, Position, Progress
from latentstore.training.read_queue import LocalQueue, ReadQueue
from latentstore.training.stats import Stats
from latentstore.training.workers import Workers

_STATE_FORMAT = 1
_MOST_WINDOWS, _MOST_WORKERS = 1 << 20, 1024


class WindowLoader:
    """Iterates over one epoch of a `WindowDataset`; iterating to the end moves on to the next.

    Each step's global batch, the ranks' batches in rank order, has one shape, and is the same for any number of ranks
    and workers. Every rank gets `len(loader)` batches. Under torch.distributed all ranks must build their loaders
    together, as they adopt rank 0's version of the store.

    Args:
        batch_size: Windows for each rank; or, for a dataset of several lengths, a dict from each length to that.
        num_workers: Processes that read, transform and collate. With 0, a helper process reads and a thread of this
            one does the rest, which is best unless `transform` is slow.
        rank, world_size: By default those of torch.distributed.
        ranks_per_batch: This many neighbouring ranks get the same batch, for sequence or tensor parallelism.
        shuffle: By default true, except for a sweep.
        last_batch: What becomes of a bucket's last windows if they do not fill a global batch. `"drop"`, the default,
            leaves them out; `"fill"` adds repeats; `"short"`, the default for a sweep, serves them as they are, so
            that a rank's batch can have fewer rows, or none.
        memory_budget: The most that this rank holds in batches read ahead: bytes, or text such as `"2GB"`. One batch
            for each worker is always allowed.
        device: Deliver batches on this device, copied ahead of their use.
        pin_memory: Deliver page-locked tensors, if there is a CUDA device.
        collate_fn: From a list of samples to a batch. By default `dataset.collate`.
        persistent_workers, multiprocessing_context: As for a DataLoader.
    """

    def __init__(
        self,
        dataset: WindowDataset,
        batch_size: int | Mapping[int, int] = 1,
        *,
        num_workers: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        ranks_per_batch: int = 1,
        shuffle: bool | None = None,
        last_batch: str | None = None,
        memory_budget: int | str = "1GB",
        device: torch.device | str | int | None = None,
        pin_memory: bool = False,
        collate_fn: Callable[[Sequence[Any]], Any] | None = None,
        persistent_workers: bool = True,
        multiprocessing_context: Any = None,
    ) -> None:
        if not isinstance(dataset, WindowDataset):
            raise UsageError(f"a WindowLoader takes a WindowDataset, not a {type(dataset).__name__}; use a DataLoader")
        self.dataset = dataset
        self.batch_size = _parse_batch_size(batch_size)
        self.num_workers = count(num_workers, "num_workers", 0, _MOST_WORKERS)
        self.rank, self.world_size = ranks.find_rank(rank, world_size)
        group = whole_number(ranks_per_batch, "ranks_per_batch", 1)
        if self.world_size % group:
            raise UsageError(f"ranks_per_batch = {group} does not divide world_size = {self.world_size}; change either")
        sweep = dataset._sampling == "sweep"
        ending = one_of(last_batch, "last_batch", None, "drop", "fill", "short") or ("short" if sweep else "drop")
        shuffle = not sweep if shuffle is None else bool(shuffle)
        parts, part = self.world_size // group, self.rank // group
        self._template = Order((), (), dataset.seed, shuffle, parts, part, ending)
        self._budget = parse_size(memory_budget, "memory_budget")
        self._device = parse_device(device)
        self._pin = bool(pin_memory) and torch.cuda.is_available()
        self._collate = optional_function(collate_fn, "collate_fn") or dataset.collate
        if not isinstance(multiprocessing_context, multiprocessing.context.BaseContext):
            one_of(multiprocessing_context, "multiprocessing_context", None, *multiprocessing.get_all_start_methods())
        self._persistent, self._context = bool(persistent_workers), multiprocessing_context

        self._stats = Stats()
        self._passes: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        # What the last pass has left for the next, and the process and stores that it is good for.
        self._kept: tuple[Workers | Workspace, list[Any]] | None = None
        self._epochs_set = dataset._tallies.epochs_set
        self._progress = Progress(dataset.epoch)
        self._agreed = False
        self._agree()
        self._check_sizes()

    def __len__(self) -> int:
        """Batches in a whole epoch, on every rank."""
        return self._order().count()

    def __iter__(self) -> Iterator[Any]:
        """A pass from the start of the epoch, or from where `load_state_dict` put it. Any other goes on undisturbed."""
        self._agree()
        batches = self._batches()
        self._passes.add(batches)
        return batches

    @property
    def epoch(self) -> int:
        """The epoch under way, or the next one."""
        self._follow_dataset()
        return self._progress.now.epoch

    @property
    def sampler(self) -> WindowLoader:
        """The loader itself, for Lightning and other code that calls `loader.sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Make this the epoch of the next pass, as `dataset.set_epoch` does too. Naming a resumed epoch resumes it."""
        self._progress.name_epoch(whole_number(epoch, "epoch", 0))
        self._epochs_set = self.dataset._tallies.epochs_set

    def state_dict(self) -> dict[str, Any]:
        """JSON values that say where the run is, going by the batches delivered. They are the same on every rank."""
        self._follow_dataset()
        progress = self._progress.now
        return {
            "format": _STATE_FORMAT,
            "stores": ranks.versions(self.dataset),
            "seed": self.dataset.seed,
            "order": self._digest(),
            "epoch": progress.epoch,
            "batches": progress.batches,
            "taken": list(progress.taken),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on after the last batch delivered, with any ranks, workers and batch size.

        This reopens the dataset's stores at the versions that the state names.
        """
        progress, stores = _parse(state)
        self.close()
        self._agree()
        before = self.dataset.stores
        ranks.adopt(self.dataset, stores, "this state")
        if state["order"] != self._digest() or len(progress.taken) not in (0, len(self._order().sizes)):
            self.dataset._use(before)
            seeds = state["seed"], self.dataset.seed
            cause = "seed = {}, not {}".format(*seeds) if seeds[0] != seeds[1] else "other clips, windows or sampling"
            raise UsageError(
                f"this state was saved with {cause}; build the dataset and the loader as they were, and drop bad clips "
                "with exclude=, which moves no others"
            )
        self._progress.move(progress)
        self._epochs_set = self.dataset._tallies.epochs_set

    def stats(self, reset: bool = False) -> dict[str, Any]:
        """Totals for this rank. `"waiting_on"` is `"network"`, `"decode"` (transforms included) or `"nothing"`."""
        summary = self._stats.summary()
        if reset:
            self._stats = Stats()
        return summary

    def close(self) -> None:
        """Stop reading ahead, end the workers and free idle memory. The loader can still be used afterwards."""
        for batches in list(self._passes):
            batches.close()
        self._kept = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_passes": None, "_kept": None, "_progress": self._progress.without_passes()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _passes=weakref.WeakSet())

    def _batches(self) -> Generator[Any, None, None]:
        # The epoch is settled at the first batch, since Lightning names it after making the iterator.
        self._follow_dataset()
        order = self._order()
        this, skips = self._progress.begin(order), itertools.count(1)
        taken = this.start.taken or (0,) * len(order.sizes)
        try:
            with self._deliveries(order, this.start.epoch, taken) as deliveries:
                for _ in range(order.count(taken)):
                    held = [self._take(deliveries, this, skips, len(taken))]
                    given = time.perf_counter()
                    yield held.pop()  # The user's reference is the only one, so dropping it recycles the memory.
                    self._stats.trained(time.perf_counter() - given)
                next(deliveries, None)  # Lets workers see the end, and so stay for the next pass.
            self._progress.finished(this)
        finally:
            self._progress.abandoned(this)

    def _take(self, deliveries: Iterator[Delivery], this: Pass, skips: Iterator[int], buckets: int) -> Any:
        asked = time.perf_counter()
        batch, report, _ = next(deliveries)
        self._stats.waited(asked, report, first=this.now is this.start)
        for message in report.skips:
            self.dataset._report_skip(message, next(skips))
        self._progress.delivered(this, report.step, buckets)
        return batch

    @contextlib.contextmanager
    def _deliveries(self, order: Order, epoch: int, taken: Sequence[int]) -> Iterator[Iterator[Delivery]]:
        planes = self._device is not None and self.dataset._passes_through(self._collate)
        how = dataclasses.replace(self.dataset._presentation, stacked=True, planes=planes)
        work = LoaderSetup(self.dataset, order, how, self._collate, self._budget)
        good_for, kept, self._kept = [os.getpid(), *self.dataset.stores], self._kept, None
        if kept and kept[1] == good_for:
            maker = kept[0]
        else:
            maker = Workers(work, self.num_workers, self._context) if self.num_workers else _workspace(self.dataset)
        del kept
        if isinstance(maker, Workers):
            deliveries = maker.run(epoch, taken)
        else:
            deliveries = read_ahead(work, epoch, order.steps(epoch, taken), maker)
        if self._device or self._pin:
            deliveries = copy_ahead(deliveries, Copier(self._device, self._pin))
        try:
            yield deliveries
        finally:
            deliveries.close()
            if maker.idle and (self._persistent or not self.num_workers):
                self._kept = maker, good_for
            del maker, deliveries  # A traceback keeps this frame.

    def _order(self) -> Order:
        dataset, given = self.dataset, self.batch_size
        lengths = [length or dataset._sole_length for length in dataset._sampler.bucket_lengths]
        if isinstance(given, dict) and (lacking := sorted(set(lengths) - given.keys())):
            cause = (
                f"has no entry for the length(s) {lacking!s:.200}" if all(lacking) else "is a dict, but length is None"
            )
            raise UsageError(f"batch_size {cause}; give it one for each of the dataset's lengths, or pass one number")
        batch_sizes = tuple(given[length] if isinstance(given, dict) else given for length in lengths)
        return dataclasses.replace(self._template, sizes=tuple(dataset._sampler.bucket_sizes), batch_sizes=batch_sizes)

    def _digest(self) -> str:
        return digest([self.dataset._sampler.digest, self._template.shuffle])

    def _follow_dataset(self) -> None:
        if self._epochs_set != self.dataset._tallies.epochs_set:
            self.set_epoch(self.dataset.epoch)

    def _agree(self) -> None:
        """Once, as soon as torch.distributed is initialised."""
        if not self._agreed and ranks.spans_group(self.world_size):
            ranks.agree(self.dataset, [dataclasses.replace(self._template, part=0), self.batch_size])
            self._agreed = True

    def _check_sizes(self) -> None:
        order = self._order()
        small = [
            (size, order.global_size(at)) for at, size in enumerate(order.sizes) if 0 < size < order.global_size(at)
        ]
        if not small or order.last_batch != "drop":
            return
        remedy = "use a smaller batch, or pass last_batch='fill' or 'short'"
        largest, width = max(small)
        if not order.count():
            held = f"the largest of its {len(small)} shapes has" if len(small) > 1 else "it has"
            fault = f"the dataset cannot fill one global batch of {width} windows"
            raise UsageError(f"{fault}: {held} {largest}; {remedy}")
        message = f"{sum(size for size, _ in small)} windows are never served, as too few share their shape to fill"
        warnings.warn(f"{message} a global batch of {width}; {remedy}", LatentStoreWarning, stacklevel=3)


def _parse_batch_size(given: int | Mapping[int, int]) -> int | dict[int, int]:
    if not isinstance(given, Mapping):
        return count(given, "batch_size", most=_MOST_WINDOWS)
    return {
        count(length, "a length in batch_size"): count(size, f"batch_size[{length}]", most=_MOST_WINDOWS)
        for length, size in given.items()
    }


def _workspace(dataset: WindowDataset) -> Workspace:
    """Its memory goes back to the system when it is dropped, except for the tensors that the user still holds."""
    arena, readers, owner = Arena(), [reader_of(store) for store in dataset.stores], os.getpid()
    reads: ReadQueue = HelperQueue(arena.file, readers) if all(map(can_use_helper, readers)) else LocalQueue()

    def end() -> None:
        if os.getpid() == owner:
            reads.close()
            arena.file.retire()

    space = Workspace(arena, reads)
    weakref.finalize(space, end).atexit = False
    return space


def _parse(state: Mapping[str, Any]) -> tuple[Position, list[dict[str, Any]]]:
    try:
        if state["format"] != _STATE_FORMAT:
            raise UsageError(f"loader state format {state['format']!r} is unknown to this release; upgrade latentstore")
        stores = [{name: store[name] for name in ("url", "id", "version", *store)} for store in state["stores"]]
        epoch, batches, _, _ = (state[name] for name in ("epoch", "batches", "seed", "order"))
        taken = tuple(whole_number(count, "the state's taken", 0) for count in state["taken"])
    except (KeyError, TypeError):
        raise UsageError("this is not the state of a WindowLoader; pass what its state_dict() returned") from None
    return Position(whole_number(epoch, "the state's epoch", 0), whole_number(batches, "batches", 0), taken), stores
