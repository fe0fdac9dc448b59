"""A dataset's arguments, checked and put into one form."""

from __future__ import annotations

import math
import numbers
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from latentstore.errors import LatentStoreWarning, UsageError
from latentstore.store.context import ContextLike, parse_context
from latentstore.store.internals import slot_of
from latentstore.store.names import choices, stream_list
from latentstore.store.store import Store, StoreLike, open
from latentstore.timeline import whole_number
from latentstore.training.choices import ChooseLike, parse_choices
from latentstore.training.rule import WindowRule

Stores = StoreLike | Sequence[StoreLike] | Sequence[tuple[StoreLike, float]] | Mapping[Any, float]
Names = str | Iterable[str] | None
Lengths = int | Sequence[int] | str | None
Casts = torch.dtype | str | Mapping[str, torch.dtype | str] | None


@dataclass(frozen=True)
class Filters:
    """Which clips count, and for how much, going by the clip table alone."""

    where: str | None
    split: str | None
    val_fraction: float
    split_by: str | None
    weights: str | None
    ids: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        one_of(self.split, "split", None, "train", "val")
        if not (_is_number(self.val_fraction) and 0 < self.val_fraction < 1):
            raise UsageError(f"val_fraction = {self.val_fraction!r} is not between 0 and 1; pass one such as 0.05")
        object.__setattr__(self, "val_fraction", float(self.val_fraction))
        if self.split_by is not None and self.split is None:
            raise UsageError("split_by has no effect without split; pass split='train' or split='val'")
        for name, wanted in (("where", "a SQL filter"), ("split_by", "a column name"), ("weights", "a column name")):
            if not isinstance(value := getattr(self, name), str | None):
                raise UsageError(f"{name} = {value!r:.60} is not text; pass {wanted}")


def count(value: Any, what: str, least: int = 1, most: int = 1 << 62) -> int:
    if (number := whole_number(value, what, least)) > most:
        raise UsageError(f"{what} = {number} is too large; use at most {most:,}")
    return number


def group_size() -> int:
    """The ranks of torch.distributed; 0 until it is initialised."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0


def one_of(value: Any, what: str, *allowed: Any) -> Any:
    if value not in allowed:
        raise UsageError(f"{what} = {value!r} is unknown; use {' or '.join(map(repr, allowed))}")
    return value


def optional_function(value: Any, what: str) -> Any:
    if value is not None and not callable(value):
        raise UsageError(f"{what} = {value!r:.60} cannot be called; pass a function")
    return value


def name_list(value: str | Iterable[str] | None, what: str, stores: Sequence[Store] = ()) -> tuple[str, ...]:
    """With `stores`, these are streams, and a dict of them passes if it is part of some store's `streams`."""
    if not isinstance(value, Mapping) or not stores:
        return () if value is None else tuple(stream_list(value, what))
    known = {name: each for store in stores for name, each in store.streams.items() if each == value.get(name)}
    return tuple(stream_list(value, what, known))


def open_stores(given: Stores) -> tuple[list[Store], list[float] | None]:
    """The stores, and their weights if they have any."""
    entries: list[Any] = [given]
    if isinstance(given, Mapping):
        entries = list(given.items())
    elif isinstance(given, list | tuple):
        entries = list(given)
    weighted = bool(entries) and all(isinstance(entry, list | tuple) and len(entry) == 2 for entry in entries)
    stores = [entry[0] for entry in entries] if weighted else entries
    if not stores or not all(isinstance(store, Store | str | os.PathLike) for store in stores):
        raise UsageError("store must be a Store or a URL, a list of them, or a dict from each to its weight")
    if weighted and (odd := [w for _, w in entries if not (_is_number(w) and 0 < w < math.inf)]):
        raise UsageError(f"a store's weight is {odd[0]!r:.60}; use numbers above zero")
    opened = [store if isinstance(store, Store) else open(store) for store in stores]
    return opened, [float(weight) for _, weight in entries] if weighted else None


def parse_lengths(given: Lengths) -> tuple[int, ...]:
    """Ascending. None of them if each clip has its own."""
    if given is None or isinstance(given, str):
        if given not in (None, "longest"):
            raise UsageError(f"length = {given!r:.60} is unknown; use a number, a list of them, 'longest' or None")
        return ()
    listed: Any = given if isinstance(given, list | tuple | set | range) or np.ndim(given) else [given]
    if not (lengths := sorted({count(each, "length") for each in listed})):
        raise UsageError("length is an empty list; pass at least one, as in [1, 17, 49]")
    return tuple(lengths)


def make_rule(
    stores: Sequence[Store],
    streams: Names,
    *,
    optional: Sequence[str],
    reference: Names,
    reference_length: int | None,
    step: int,
    pad: str | None,
    first: Names,
    context: ContextLike,
    choose: ChooseLike,
    logvar: Mapping[str, str] | None,
) -> WindowRule:
    drawn = parse_choices(choose)
    chosen = [name for choice in drawn for name in choice.names]
    other, lone = name_list(reference, "reference", stores), name_list(first, "first", stores)
    logvars = _parse_logvar(logvar)
    if streams is None:
        hidden = {*(name for choice in drawn for name in choice.streams), *logvars.values()}
        shared = [name for name in stores[0].streams if all(name in each.streams for each in stores)]
        streams = [name for name in dict.fromkeys((*shared, *chosen)) if name in chosen or name not in hidden]
        streams = [name for name in streams if name not in logvars.values()]
    target = name_list(streams, "streams", stores)
    delivered = [*target, *other, *lone]
    for what, names, known in (("choose", chosen, [*delivered, *logvars.values()]), ("logvar", logvars, delivered)):
        if unread := [name for name in names if name not in known]:
            raise UsageError(f"{what} names {unread[0]!r}, which this dataset does not deliver; add it to streams")
    for option, key, used in (("first", "first", lone), ("choose", "chosen", drawn)):
        if used and key in target:
            raise UsageError(f"{option}= adds the key {key!r}, which is also a stream's name; leave out one of them")
    padding = one_of(pad, "pad", None, "repeat", "pingpong")
    around = parse_context(context, target)
    around |= {logvars[name]: frames for name, frames in around.items() if name in logvars}
    steps = count(step, "step")
    return WindowRule(target, tuple(optional), other, reference_length, steps, padding, lone, around, drawn, logvars)


def _parse_logvar(given: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(given, Mapping | None) or not all(isinstance(name, str) for name in (given or {}).values()):
        raise UsageError(f"logvar = {given!r:.60} is not a dict of names; pass one such as {{'latents': 'logvar'}}")
    logvars = dict(given or {})
    if both := logvars.keys() & logvars.values():
        raise UsageError(f"logvar has {min(both)!r} as a mean and as a log-variance; name each stream once")
    return logvars


def check_streams(stores: Sequence[Store], names: Iterable[str], in_all: bool = True) -> None:
    """Each name is a stream of all the stores, or else of at least one."""
    for name in names:
        having = stores if in_all else [store for store in stores if name in store.streams] or stores
        if len({slot_of(store, name).encoder for store in having}) > 1:
            message = f"the stores' streams {name!r} come from different encoders; compare their `store.streams`"
            warnings.warn(message, LatentStoreWarning, stacklevel=3)


def parse_casts(given: Casts, streams: Sequence[str]) -> dict[str | None, torch.dtype]:
    """The type for each stream; under None, the type for every floating-point stream."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        if not _dtype(given).is_floating_point:
            raise UsageError(f"dtype = {given} would truncate every float stream; pass a dict from stream to type")
        return {None: _dtype(given)}
    for name in given:
        if name not in streams:
            raise UsageError(f"dtype names {name!r}, which is not a stream of this dataset; {choices(name, streams)}")
    return {name: _dtype(value) for name, value in given.items()}


def _dtype(value: Any) -> torch.dtype:
    dtype = getattr(torch, value, None) if isinstance(value, str) else value
    if not isinstance(dtype, torch.dtype):
        raise UsageError(f"dtype = {value!r} is not a torch type; pass one such as torch.bfloat16 or 'float32'")
    return dtype


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
