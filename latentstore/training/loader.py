"""Batches of windows in an exact order, sharded over ranks, read ahead, and resumable."""

from __future__ import annotations

import contextlib
import dataclasses
import multiprocessing
import time
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from latentstore.errors import LatentStoreWarning, UsageError
from latentstore.format.provenance import digest
from latentstore.storage.sizes import parse_size
from latentstore.store.recycler import Recycler
from latentstore.timeline import whole_number
from latentstore.training import buffers, ranks
from latentstore.training.dataset import WindowDataset
from latentstore.training.options import one_of, optional_function
from latentstore.training.order import Order
from latentstore.training.prefetch import Delivery, Work, read_ahead
from latentstore.training.stats import Stats
from latentstore.training.workers import Workers

_STATE_FORMAT = 1


@dataclass(frozen=True)
class _Progress:
    epoch: int
    batches: int = 0  # delivered in this epoch
    taken: tuple[int, ...] = ()  # the samples of each bucket that they held, over all ranks; empty for none


class WindowLoader:
    """Iterates over one epoch of a `WindowDataset`; iterating to the end moves on to the next.

    Each step's global batch, the ranks' batches in rank order, has one shape, and is the same for any number of ranks
    and workers. Every rank gets `len(loader)` batches. Under torch.distributed all ranks must build their loaders
    together, as they adopt rank 0's version of the store.

    Args:
        batch_size: Windows for each rank.
        num_workers: Processes. With 0, threads of this process read ahead, which is best unless `transform` is slow.
        rank, world_size: By default those of torch.distributed.
        ranks_per_batch: This many neighbouring ranks get the same batch, for sequence or tensor parallelism.
        shuffle: By default true, except for a sweep.
        last_batch: What becomes of a bucket's last windows if they do not fill a global batch. `"drop"`, the default,
            leaves them out; `"fill"` adds repeats; `"short"`, the default for a sweep, serves them as they are, so
            that a rank's batch can have fewer rows, or none.
        memory_budget: The most that this rank holds in batches read ahead: bytes, or text such as `"2GB"`. One batch
            for each worker is always allowed.
        pin_memory: Deliver page-locked tensors, if there is a CUDA device.
        collate_fn: From a list of samples to a batch. By default `dataset.collate`.
        persistent_workers, multiprocessing_context: As for a DataLoader.
    """

    def __init__(
        self,
        dataset: WindowDataset,
        batch_size: int = 1,
        *,
        num_workers: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        ranks_per_batch: int = 1,
        shuffle: bool | None = None,
        last_batch: str | None = None,
        memory_budget: int | str = "1GB",
        pin_memory: bool = False,
        collate_fn: Callable[[Sequence[Any]], Any] | None = None,
        persistent_workers: bool = True,
        multiprocessing_context: Any = None,
    ) -> None:
        if not isinstance(dataset, WindowDataset):
            raise UsageError(f"a WindowLoader takes a WindowDataset, not a {type(dataset).__name__}; use a DataLoader")
        self.dataset = dataset
        self.batch_size = whole_number(batch_size, "batch_size", 1)
        self.num_workers = whole_number(num_workers, "num_workers", 0)
        self.rank, self.world_size = ranks.find_rank(rank, world_size)
        group = whole_number(ranks_per_batch, "ranks_per_batch", 1)
        if self.world_size % group:
            raise UsageError(f"ranks_per_batch = {group} does not divide world_size = {self.world_size}; change either")
        sweep = dataset._sampling == "sweep"
        ending = one_of(last_batch, "last_batch", None, "drop", "fill", "short") or ("short" if sweep else "drop")
        shuffle = not sweep if shuffle is None else bool(shuffle)
        parts, part = self.world_size // group, self.rank // group
        self._template = Order((), dataset.seed, shuffle, self.batch_size, parts, part, ending)
        self._budget = parse_size(memory_budget, "memory_budget")
        self._pin = bool(pin_memory) and torch.cuda.is_available()
        self._collate = optional_function(collate_fn, "collate_fn") or dataset.collate
        if not isinstance(multiprocessing_context, multiprocessing.context.BaseContext):
            one_of(multiprocessing_context, "multiprocessing_context", None, *multiprocessing.get_all_start_methods())
        self._worker_options = bool(persistent_workers), multiprocessing_context

        self._stats = Stats()
        self._pass: weakref.ref[Generator[Any, None, None]] | None = None
        self._workers: Workers | None = None
        self._recycler: buffers.Allocate | None = None
        self._versions = ranks.versions(dataset)
        self._epochs_set = dataset._epochs_set
        # A pass begins at `_origin`. `_asked` is whether the user named its epoch.
        self._origin = self._progress = _Progress(dataset.epoch)
        self._asked = self._agreed = False
        self._agree()
        self._check_sizes()

    def __len__(self) -> int:
        """Batches in a whole epoch, on every rank."""
        return self._order().count()

    def __iter__(self) -> Iterator[Any]:
        """A pass that was abandoned begins again: at the start of its epoch, or where `load_state_dict` put it."""
        self._end_pass()
        self._agree()
        batches = self._batches()
        self._pass = weakref.ref(batches)
        return batches

    @property
    def epoch(self) -> int:
        """The epoch under way, or the next one."""
        self._follow_dataset()
        return self._progress.epoch

    @property
    def sampler(self) -> WindowLoader:
        """The loader itself, for Lightning and other code that calls `loader.sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Make this the epoch of the next pass, as `dataset.set_epoch` does too. Naming a resumed epoch resumes it."""
        epoch = whole_number(epoch, "epoch", 0)
        self._epochs_set = self.dataset._epochs_set
        if epoch != self._origin.epoch:
            self._origin = _Progress(epoch)
        self._progress, self._asked = self._origin, True

    def state_dict(self) -> dict[str, Any]:
        """JSON values that say where the run is, going by the batches delivered. They are the same on every rank."""
        self._follow_dataset()
        progress = self._progress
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
        self._origin = self._progress = progress
        self._epochs_set, self._asked = self.dataset._epochs_set, False

    def stats(self, reset: bool = False) -> dict[str, Any]:
        """Totals for this rank. `"waiting_on"` is `"network"`, `"decode"` (transforms included) or `"nothing"`."""
        summary = self._stats.summary()
        if reset:
            self._stats = Stats()
        return summary

    def close(self) -> None:
        """Stop reading ahead, end the workers and free idle memory. The loader can still be used afterwards."""
        self._end_pass()
        self._workers = self._recycler = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_pass": None, "_workers": None, "_recycler": None}

    def _batches(self) -> Generator[Any, None, None]:
        # The epoch is settled at the first batch, since Lightning names it after making the iterator.
        self._follow_dataset()
        order = self._order()
        if not self._asked and not order.count(self._progress.taken):
            self._origin = _Progress(self._progress.epoch + 1)  # Its last batch was delivered.
        self._progress, self._asked = self._origin, False
        start = now = self._progress
        taken, skips = list(start.taken or [0] * len(order.sizes)), 0

        def hand_over(delivery: Delivery, since: float) -> Any:
            nonlocal now, skips
            report = delivery.report
            self._stats.waited(since, report, first=now is start)
            for message in report.skips:
                skips += 1
                self.dataset._report_skip(message, skips)
            taken[report.step.bucket] = report.step.stop
            now = _Progress(start.epoch, now.batches + 1, tuple(taken))
            if not self._asked:  # Otherwise `set_epoch` has already said where the next pass begins.
                self._progress = now
            return delivery.batch

        with contextlib.closing(self._deliveries(order, start.epoch, tuple(taken))) as deliveries:
            for _ in range(order.count(taken)):
                asked = time.perf_counter()
                held = [hand_over(next(deliveries), asked)]
                given = time.perf_counter()
                yield held.pop()  # The user's reference is the only one, so dropping it recycles the memory.
                self._stats.trained(time.perf_counter() - given)
            next(deliveries, None)  # Lets workers see the end, and so stay for the next pass.
        if not self._asked:
            self._origin = self._progress = _Progress(start.epoch + 1)
        elif self._origin is start:
            self._origin = self._progress = _Progress(start.epoch)

    def _deliveries(self, order: Order, epoch: int, taken: Sequence[int]) -> Generator[Delivery, None, None]:
        work = Work(self.dataset, order, self._collate, self._budget)
        if self.num_workers:
            if self._workers is None or self._versions != ranks.versions(self.dataset):
                self._workers = Workers(work, self.num_workers, self._pin, *self._worker_options)
                self._versions = ranks.versions(self.dataset)
            return self._workers.run(epoch, taken)
        recycler = self._recycler = self._recycler or buffers.recycled(Recycler(self._budget))
        return read_ahead(work, epoch, order.steps(epoch, taken), buffers.pinned if self._pin else recycler, recycler)

    def _order(self) -> Order:
        return dataclasses.replace(self._template, sizes=tuple(self.dataset._sampler.bucket_sizes))

    def _digest(self) -> str:
        return digest([self.dataset._sampler.digest, self._template.shuffle])

    def _follow_dataset(self) -> None:
        if self._epochs_set != self.dataset._epochs_set:
            self.set_epoch(self.dataset.epoch)

    def _end_pass(self) -> None:
        if self._pass and (batches := self._pass()):
            batches.close()

    def _agree(self) -> None:
        """Once, as soon as torch.distributed is initialised."""
        if not self._agreed and ranks.spans_group(self.world_size):
            ranks.agree(self.dataset, dataclasses.replace(self._template, part=0))
            self._agreed = True

    def _check_sizes(self) -> None:
        order = self._order()
        small = [size for size in order.sizes if 0 < size < order.global_size]
        if not small or order.last_batch != "drop":
            return
        remedy = "use a smaller batch, or pass last_batch='fill' or 'short'"
        if not order.count():
            held = f"the largest of its {len(small)} shapes has" if len(small) > 1 else "it has"
            fault = f"the dataset cannot fill one global batch of {order.global_size} windows"
            raise UsageError(f"{fault}: {held} {max(small)}; {remedy}")
        message = f"{sum(small)} windows are never served, as too few share their shape to fill a global batch"
        warnings.warn(f"{message} of {order.global_size}; {remedy}", LatentStoreWarning, stacklevel=3)


def _parse(state: Mapping[str, Any]) -> tuple[_Progress, list[dict[str, Any]]]:
    try:
        if state["format"] != _STATE_FORMAT:
            raise UsageError(f"loader state format {state['format']!r} is unknown to this release; upgrade latentstore")
        stores = [{name: store[name] for name in ("url", "id", "version")} for store in state["stores"]]
        epoch, batches, _, _ = (state[name] for name in ("epoch", "batches", "seed", "order"))
        taken = tuple(whole_number(count, "the state's taken", 0) for count in state["taken"])
    except (KeyError, TypeError):
        raise UsageError("this is not the state of a WindowLoader; pass what its state_dict() returned") from None
    return _Progress(whole_number(epoch, "the state's epoch", 0), whole_number(batches, "batches", 0), taken), stores
