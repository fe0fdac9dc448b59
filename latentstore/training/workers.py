"""Worker processes, each reading ahead through every n-th step. Torch's DataLoader starts, watches and stops them."""

from __future__ import annotations

import dataclasses
import gc
import itertools
import pickle
import traceback
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from latentstore.store.recycler import Recycler
from latentstore.training import buffers
from latentstore.training.draws import Purpose, mix
from latentstore.training.prefetch import Delivery, Work, read_ahead


@dataclass(frozen=True)
class _Failure:
    """An error as a value, since the DataLoader would replace its message with a traceback."""

    error: Exception


class _Steps(IterableDataset):
    def __init__(self, work: Work) -> None:
        self.work = work
        # The epoch, and then the samples taken from each bucket. Shared, so that running workers can begin a new pass.
        self.cursor = torch.zeros(1 + len(work.order.sizes), dtype=torch.int64).share_memory_()

    def __iter__(self) -> Iterator[Delivery | _Failure]:
        worker = get_worker_info()
        assert worker is not None, "only workers iterate this"
        epoch, *taken = self.cursor.tolist()
        steps = itertools.islice(self.work.order.steps(epoch, taken), worker.id, None, worker.num_workers)
        scratch = buffers.recycled(Recycler(self.work.budget))
        try:
            yield from read_ahead(self.work, epoch, steps, buffers.shared, scratch, in_worker=True)
        except Exception as error:
            yield _Failure(_portable(error, worker.id))


def _portable(error: Exception, worker: int) -> Exception:
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"In worker {worker}:\n{trace}")
    return error


def _freeze(worker: int) -> None:
    """A collection writes to every object that it visits, which would make a forked worker copy the parent's heap."""
    gc.freeze()


def _unchanged(value: Any) -> Any:
    return value


class Workers:
    """With `persistent`, the processes outlive a pass that ran to its end. They never outlive an abandoned one."""

    def __init__(self, work: Work, count: int, pin: bool, persistent: bool, context: Any) -> None:
        self._work = dataclasses.replace(work, budget=work.budget // count)
        self._options: dict[str, Any] = {"num_workers": count, "pin_memory": pin, "persistent_workers": persistent}
        self._options["multiprocessing_context"] = context
        self._loader: DataLoader | None = None

    def run(self, epoch: int, taken: Sequence[int]) -> Generator[Delivery, None, None]:
        # Taken out of `self` for the pass: dropping the last reference is the public way to stop the processes.
        loader: Any
        loader, self._loader = self._make() if self._loader is None else self._loader, None
        order = self._work.order
        loader.dataset.cursor.copy_(torch.tensor([epoch, *taken]))
        # This seeds the workers' global generators, and leaves the training process's alone.
        loader.generator.manual_seed(mix(order.seed, Purpose.WORKERS, epoch, order.part, sum(taken)) >> 1)
        deliveries: Any = iter(loader)
        try:
            for delivery in deliveries:
                if isinstance(delivery, _Failure):
                    raise delivery.error
                yield delivery
            self._loader = loader
        finally:
            del loader, deliveries  # A traceback keeps this frame.

    def _make(self) -> DataLoader:
        return DataLoader(
            _Steps(self._work),
            batch_size=None,
            collate_fn=_unchanged,
            prefetch_factor=1,
            worker_init_fn=_freeze,
            generator=torch.Generator(),
            **self._options,
        )
